//! Moving a waiting message from SQS into the ledger. Its SQS message is deleted only after a write of
//! its own has put all of it there.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::InFlight;
use super::task::Task;
use crate::app::Services;
use crate::base::{Error, Result, Timestamp};
use crate::job::Reason;
use crate::ledger::record::UNFINISHED_TTL;
use crate::ledger::transition::unchanged;
use crate::ledger::{Ending, Names, Parked, Record, State, Waiting, WaitsFor, Write, Written};
use crate::message::{Marker, RecordId};
use crate::protocol::claim::standing;
use crate::protocol::fate::{Fate, Wait, Why};

/// How far ahead workers look in the index. What is parked for less than twice this is also woken by
/// its id, since the index may not show it in time.
pub(crate) const HORIZON: Duration = Duration::from_secs(35);
const MOST_ALARMS: usize = 50_000;

pub(crate) struct Parking {
    services: Arc<Services>,
    /// Parked items that will soon be due, each with its queue.
    alarms: Mutex<BTreeSet<(Timestamp, Arc<str>, RecordId)>>,
    pub alarm_set: Notify,
}

impl Parking {
    pub(super) fn new(services: Arc<Services>) -> Self {
        Self { services, alarms: Mutex::default(), alarm_set: Notify::new() }
    }

    fn now(&self) -> Timestamp {
        self.services.runtime.now()
    }

    /// Says whether there was room. What is left out is found in the index.
    pub fn set_alarm(&self, due: Timestamp, queue: &Arc<str>, id: RecordId) -> bool {
        let mut alarms = self.alarms.lock();
        let has_room = alarms.len() < MOST_ALARMS;
        if has_room && due < self.now() + HORIZON * 2 {
            alarms.insert((due, queue.clone(), id));
            self.alarm_set.notify_one();
        }
        has_room
    }

    pub fn first_alarm(&self) -> Option<Timestamp> {
        self.alarms.lock().first().map(|(due, ..)| *due)
    }

    pub fn take_alarm(&self, due_by: Timestamp) -> Option<(Arc<str>, RecordId)> {
        let mut alarms = self.alarms.lock();
        alarms.first().filter(|(due, ..)| *due <= due_by)?;
        alarms.pop_first().map(|(_, queue, id)| (queue, id))
    }

    /// What a record keeps of a job that waits with this message, so that others can hurry it.
    pub(super) fn describe(&self, message: &InFlight, task: &Task, parks: bool) -> Waiting {
        let copy = message.copy();
        let is_copied = copy.is_some();
        let original = || Some(message.delivery.message.clone()).filter(Ending::can_hold);
        Waiting {
            names: task.names(),
            message: copy.or_else(original),
            receipts: if is_copied { Vec::new() } else { message.receipts_for(&task.id) },
            park: parks.then(|| self.services.runtime.token()),
            ..Waiting::default()
        }
    }

    /// For a message whose job's record is another's, or has ended.
    ///
    /// If the job is waiting, this message may be the only one that it has. So the record is pointed at
    /// it, when it is to be parked or when only its receipt can bring it back early.
    pub(super) async fn follow(&self, message: &InFlight, task: &Task, record: &Record) -> Fate {
        let now = self.now();
        let Some(waiting) = record.waiting.as_ref().filter(|_| record.not_before > now) else {
            return Fate::following(standing(record), || message.bounds(), now);
        };
        let why = match (waiting.why, &waiting.park) {
            (WaitsFor::Retry, None) => Why::Deferral,
            _ => Why::Schedule,
        };
        let wait = Wait { why, until: record.not_before, age: None };
        let fate = wait.fate(&message.bounds_to_park(task.is_only_job), now);
        let parks = matches!(fate, Fate::Park(_));
        let Waiting { names, message: copy, receipts, park, .. } =
            self.describe(message, task, parks);
        if !parks && (waiting.park.is_some() || receipts.is_empty()) {
            return fate;
        }
        let waiting = Waiting { names, message: copy, receipts, park, ..waiting.clone() };
        match self.services.ledger.write(waiting.replace(record)).await {
            Ok(Written::Applied(_)) if parks => {
                self.set_alarm(record.not_before, &task.arrival.queue, record.id.clone());
                Fate::Delete
            }
            Ok(Written::Applied(_)) => fate,
            // It may just have been signalled, cancelled or hurried.
            Ok(Written::Refused(_)) => Wait::deferral(now).fate(&message.bounds(), now),
            Err(error) => self.not_parked(message, &error),
        }
    }

    /// Parks a message in an item of its own: until `at` or, with a `line`, until its turn there.
    pub(super) async fn park(
        &self,
        message: &InFlight,
        (record, names, hash): (RecordId, Names, String),
        (why, line): (WaitsFor, Option<RecordId>),
        at: Timestamp,
    ) -> Fate {
        let parked = Parked {
            id: Parked::id_of(&record),
            token: self.services.runtime.token(),
            message: message.delivery.successor(),
            latest: at,
            record,
            names,
            why,
            at,
            line,
            hash,
        };
        let stored = async {
            let parked = self.store(parked).await?;
            if parked.line.is_none() {
                self.set_alarm(at, &message.source.name, parked.id.clone());
                self.meet_record(message, &parked).await?;
            }
            Ok(Fate::Delete)
        };
        stored.await.unwrap_or_else(|error| self.not_parked(message, &error))
    }

    /// A job's first message to be due takes the place where its key finds it, and any others go aside.
    async fn store(&self, mut ours: Parked) -> Result<Parked> {
        let ledger = &self.services.ledger;
        let mut first = None::<Parked>;
        loop {
            let write = match &first {
                Some(first) if first.token == ours.token => return Ok(ours),
                Some(first) if !first.is_twin_of(&ours) && first.at <= ours.at => {
                    ledger.write(first.note_latest(ours.at)).await?;
                    let aside = ours.aside();
                    return ledger.write(aside.put()).await.map(|_| aside);
                }
                Some(first) => {
                    if !first.is_twin_of(&ours) {
                        ledger.write(first.aside().put()).await?;
                    } else {
                        // A duplicate must not cost the job its place in line.
                        ours.at = ours.at.min(first.at);
                    }
                    ours.latest = ours.latest.max(first.latest);
                    ours.put_over(Some(first))
                }
                None => ours.put_over(None),
            };
            let unreadable = || Error::invalid(format!("`{}` is not a parked message", ours.id));
            first = match ledger.write(write).await? {
                Written::Applied(_) => return Ok(ours),
                Written::Refused(None) => None,
                Written::Refused(Some(item)) => Some(Parked::read(&item).ok_or_else(unreadable)?),
            };
        }
    }

    /// A cancel writes the record and then looks for a parked message, and this is the other way round,
    /// so one always sees the other. Otherwise a long schedule could outlast its cancelled key.
    /// Likewise it could outlast a signal that came early.
    async fn meet_record(&self, message: &InFlight, parked: &Parked) -> Result<()> {
        let ledger = &self.services.ledger;
        let record = ledger.store.read(&parked.record).await?.and_then(|it| Record::read(&it).ok());
        let keeps_signals = |it: &&Record| it.state == State::Waiting && !it.has_started();
        let keep_until = parked.latest + UNFINISHED_TTL;
        if let Some(record) = record.as_ref().filter(keeps_signals)
            && (self.now()..keep_until).contains(&record.expires)
        {
            ledger
                .write(unchanged(Write::update(&record.id), record).expire_at(keep_until))
                .await?;
        }
        let marker = Marker::of(&message.delivery.message);
        let is_deleted = record.as_ref().is_some_and(|record| {
            let is_its_replay = marker.as_ref().is_some_and(|it| it.record == record.id);
            is_its_replay && record.state == State::Discarded && record.ending.is_none()
        });
        let replays = marker.map(|marker| marker.death);
        let is_cancelled = record.is_some_and(|record| {
            let was_sent_before = record.ended_at >= Some(message.delivery.origin().1);
            let cancel = record.ending.filter(|ending| ending.reason == Reason::Cancelled);
            was_sent_before && cancel.is_some_and(|cancel| Some(cancel.death) != replays)
        });
        if is_cancelled {
            self.services.producer.batches().count_unparked(parked).await?;
        }
        if is_cancelled || is_deleted {
            ledger.write(parked.delete()).await?;
        }
        Ok(())
    }

    /// The write may have landed, and then the message is a duplicate.
    pub(super) fn not_parked(&self, message: &InFlight, error: &Error) -> Fate {
        tracing::warn!(%error, "could not park a message; it will be tried again");
        message.later(&self.services.runtime)
    }
}
