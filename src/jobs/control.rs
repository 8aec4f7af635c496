//! Signalling, cancelling and hurrying a job, by the table in [`crate::protocol::control`].
//!
//! The ledger is changed first and the message is fetched after. If that fails, the job goes on when it
//! would have anyway, and the same call can be made again.

use std::time::Duration;

use futures_util::future::try_join;
use serde::Serialize;

use super::handle::Place;
use super::{Cancelled, JobHandle, Signalled};
use crate::base::aws::probe;
use crate::base::{Error, ErrorKind, Result};
use crate::batch::End;
use crate::job::Reason;
use crate::ledger::transition::unchanged;
use crate::ledger::{Details, Ending, Parked, Record, State, Waiting, Write, Written};
use crate::message::{RecordId, attribute, check_name};
use crate::protocol::control::{CANCEL_REMEMBERED_FOR, CANCELLED, Request, Step};
use crate::queue::{Outgoing, send_all};

const MESSENGER_LEAVES_AFTER: Duration = Duration::from_secs(60);

impl JobHandle {
    /// Gives the job the signal that [`wait_for`](crate::Context::wait_for) waits for. One that comes
    /// early is kept, for 30 days if the job has not started, and only the first of a name counts.
    ///
    /// A job's unread signals may come to 16 KiB of JSON. After an error, send it again.
    pub async fn signal(
        &self,
        name: &str,
        payload: &(impl Serialize + ?Sized),
    ) -> Result<Signalled> {
        let json = serde_json::to_string(payload).map_err(|error| {
            Error::invalid(format!("the signal cannot be written as JSON: {error}"))
        })?;
        self.signal_json(name, &json).await
    }

    pub(super) async fn signal_json(&self, name: &str, json: &str) -> Result<Signalled> {
        check_name("signal", name)?;
        let place = self.place().await?;
        let (record, parked) = self.record_and_parked(&place).await?;
        let due = parked.map(|parked| parked.latest).unwrap_or_default();
        let signal =
            |request: &Request<'_>, found: Option<&Record>| request.signal(found, name, json, due);
        let (answer, _, record) = self.change(&place, record, signal).await?;
        // A repeat finishes what an interrupted signal began.
        let awaits_it = |record: &Record| {
            let is_awaited = record.waiting.iter().flat_map(|it| &it.signals).any(|it| it == name);
            is_awaited && record.not_before <= self.now()
        };
        if let Some(record) = record.filter(awaits_it) {
            let stuck = "the job has the signal, but may not go on before its wait times out";
            self.fetch(&record).await.map_err(|error| error.context(stuck))?;
        }
        Ok(answer)
    }

    /// Stops the job from running, or from running again. Its key stays taken for 14 days after it was
    /// due, and its [follow-up](crate::Handler::on_failure) is not sent.
    ///
    /// A running job is asked to stop: [`stopping`](crate::Context::stopping) returns at its next
    /// renewal, and the handler is dropped within a lease of the request. One whose lease has lapsed
    /// ends at once.
    pub async fn cancel(&self) -> Result<Cancelled> {
        let place = self.place().await?;
        let (record, parked) = self.record_and_parked(&place).await?;
        let names = parked.as_ref().map_or(&place.names, |parked| &parked.names).clone();
        let ending = Ending {
            job: names.job,
            key: names.key,
            queue: names.queue,
            reason: Reason::Cancelled,
            death: self.jobs.0.0.runtime.token(),
            error: CANCELLED.into(),
            details: Details::default(),
            message: parked.as_ref().map(|parked| parked.message.clone()).unwrap_or_default(),
        };
        // Other copies of its message come back when they are due, and must find it cancelled.
        let due = parked.iter().map(|it| it.latest).chain(record.iter().map(|it| it.not_before));
        let keep_until = due.fold(self.now(), Ord::max) + CANCEL_REMEMBERED_FOR;
        let cancel = |request: &Request<'_>, found: Option<&Record>| {
            request.cancel(found, &ending, keep_until)
        };
        let messenger = self.leave_a_messenger(record.as_ref()).await?;
        let (answer, before, after) = self.change(&place, record, cancel).await?;
        if let Some((record, end)) = after.as_ref().and_then(|it| Some((it, End::of(it)?))) {
            let stuck = "the job has ended, but its batch may not know yet; cancel it again";
            let counted = self.jobs.0.batches().count_in(&record.memberships, &end).await;
            counted.map_err(|error| error.context(stuck))?;
        }
        if let Some(messenger) = messenger {
            // One that stays does no harm.
            let _ = self.jobs.store()?.write(&messenger.delete()).await;
        }
        let stuck = match answer {
            Cancelled::Requested => {
                "the job has been asked to stop, but a parked copy of it may remain"
            }
            Cancelled::TooLate => "the job had already ended, and a parked copy of it may remain",
            _ => "the job is cancelled, but a parked copy of it may remain; cancel it again",
        };
        let mut was_parked = false;
        for id in [&place.id].into_iter().chain(&place.other_ids) {
            was_parked |=
                self.unpark(&place, id, answer).await.map_err(|error| error.context(stuck))?;
        }
        let waiting = before.and_then(|record| record.waiting).filter(|it| !it.receipts.is_empty());
        if let Some(waiting) = waiting.filter(|it| crate::queue::is_fifo(&it.names.queue)) {
            let stuck = "the job is cancelled, but its FIFO group stays blocked until its wait would have ended";
            self.release(&waiting).await.map_err(|error| error.context(stuck))?;
        }
        Ok(if was_parked { Cancelled::Stopped } else { answer })
    }

    /// A cancel takes away a parked member's only message. If we then crash, this copy brings its end
    /// to its batch, and otherwise it is only a duplicate.
    async fn leave_a_messenger(&self, record: Option<&Record>) -> Result<Option<Parked>> {
        let waiting =
            record.filter(|it| !it.memberships.is_empty()).and_then(|it| it.waiting.as_ref());
        let Some(Waiting { names, message: Some(message), .. }) =
            waiting.filter(|it| it.receipts.is_empty())
        else {
            return Ok(None);
        };
        let (producer, store) = (&self.jobs.0, self.jobs.store()?);
        let copy = producer.parked(&names.queue, message.clone(), producer.0.runtime.token());
        let messenger = Parked { at: self.now() + MESSENGER_LEAVES_AFTER, ..copy };
        let put = messenger.put();
        self.jobs.in_table(|| store.write(&put)).await.map(|_| Some(messenger))
    }

    /// Removes the job's message that is parked under `id`, and says whether it would have run.
    async fn unpark(&self, place: &Place, id: &RecordId, answer: Cancelled) -> Result<bool> {
        let store = self.jobs.store()?;
        // Looked for afresh, since a worker may have parked it while the record was being written.
        let (record, parked) = try_join(self.record(&place.id), self.parked(id)).await?;
        let Some(parked) = parked else { return Ok(false) };
        // A running job's copy may be all that is left of it after a crash.
        let expires = record.as_ref().map(|record| record.expires).unwrap_or_default();
        let would_run = answer != Cancelled::TooLate || parked.latest >= expires;
        if answer != Cancelled::Requested && would_run {
            // Its other parked messages cannot be found, so they must find its key still taken.
            if let Some(record) =
                record.filter(|it| parked.latest > parked.at && it.expires <= parked.latest)
            {
                let keep = unchanged(Write::update(&record.id), &record);
                let keep = keep.expire_at(parked.latest + CANCEL_REMEMBERED_FOR);
                self.jobs.in_table(|| store.write(&keep)).await?;
            }
            self.jobs.0.batches().count_unparked(&parked).await?;
            let delete = parked.delete();
            self.jobs.in_table(|| store.write(&delete)).await?;
        }
        Ok(answer != Cancelled::Requested && would_run)
    }

    /// Makes a scheduled, retrying, snoozing or sleeping job due now. It keeps its attempts, its steps
    /// and its place in a FIFO group, and must still wait for a pause, its lock and its limits.
    ///
    /// It refuses a job in any other state, and one that waits for a signal.
    pub async fn run_now(&self) -> Result<()> {
        let place = self.place().await?;
        let refused = |error: Error| error.context(format_args!("cannot run {place} now"));
        let (record, parked) = self.record_and_parked(&place).await?;
        let record = record.filter(|it| it.expires > self.now());
        let record = record.filter(|it| it.has_started() || it.state != State::Waiting);
        let record = record.filter(|it| !it.is_replayed || parked.is_none());
        let is_in_line = parked.as_ref().is_some_and(|parked| parked.line.is_some());
        match (record.filter(|it| !is_in_line || it.not_before > self.now()), parked) {
            (Some(record), _) => {
                let Some(due) = self.hurry(&place, record).await.map_err(refused)? else {
                    return Ok(());
                };
                let stuck = "the job is due in the ledger, but its message may not come before its wait would have ended";
                self.fetch(&due).await.map_err(|error| error.context(stuck))
            }
            (None, Some(parked)) => {
                let due = self.bring_forward(&place, parked).await.map_err(refused)?;
                let (queue, ids) = (&due.names.queue, [due.id]);
                let sent = self.jobs.0.wake_by_id(queue, &ids, Duration::ZERO).await;
                let stuck = "the job is due, but it is left to a worker to send it";
                sent.map(drop).map_err(|error| error.context(stuck))
            }
            (None, None) => Err(refused(Error::new(
                ErrorKind::Missing,
                "the ledger does not know it; if it was sent, it may still be in its queue",
            ))),
        }
    }

    /// Makes a job that has started due, and gives its record.
    async fn hurry(&self, place: &Place, record: Record) -> Result<Option<Record>> {
        if let Some(waiting) = &record.waiting {
            self.check_permission(&waiting.names.queue, !waiting.receipts.is_empty()).await?;
        }
        let run_now = |request: &Request<'_>, found: Option<&Record>| match found {
            Some(record) => request.run_now(record),
            None => Err(Error::new(ErrorKind::Missing, "its record has gone")),
        };
        self.change(place, Some(record), run_now).await.map(|((), _, record)| record)
    }

    /// The same for a parked message.
    async fn bring_forward(&self, place: &Place, parked: Parked) -> Result<Parked> {
        if parked.line.is_some() {
            return Err(Error::invalid(
                "it is due already, and waits for its turn at a lock or a rate limit",
            ));
        }
        self.check_permission(&parked.names.queue, false).await?;
        if parked.latest > parked.at {
            let remember = |request: &Request<'_>, found: Option<&Record>| {
                request.remember_from(found, parked.at)
            };
            self.change(place, None, remember).await?;
        }
        let mut due =
            Parked { at: self.now(), token: self.jobs.0.0.runtime.token(), ..parked.clone() };
        due.message.set(attribute::RUN_AT, due.at.to_string());
        let (store, write) = (self.jobs.store()?, due.put_over(Some(&parked)));
        match self.jobs.in_table(|| store.write(&write)).await? {
            Written::Refused(item)
                if item.as_ref().and_then(Parked::read).as_ref() != Some(&due) =>
            {
                Err(Error::invalid("it has just changed; look at it again"))
            }
            _ => Ok(due),
        }
    }

    /// So that a refusal changes nothing.
    async fn check_permission(&self, queue: &str, by_receipt: bool) -> Result<()> {
        let (url, queues) =
            (&self.jobs.0.open_by_name(queue).await?.url, &self.jobs.0.0.backend.queues);
        match by_receipt {
            true => probe(queues.hide(url, &[("probe".into(), 0)])).await,
            false => probe(queues.send(url, &[])).await,
        }
    }

    /// Asks the table about the record and makes its write, until one is not refused. Gives the answer,
    /// and the record before and after.
    async fn change<T>(
        &self,
        place: &Place,
        mut found: Option<Record>,
        decide: impl Fn(&Request<'_>, Option<&Record>) -> Step<T>,
    ) -> Result<(T, Option<Record>, Option<Record>)> {
        let (store, token) = (self.jobs.store()?, self.jobs.0.0.runtime.token());
        let mut before = found.clone();
        loop {
            let request = Request { id: &place.id, token: &token, now: self.now() };
            let (write, answer) = decide(&request, found.as_ref())?;
            let Some(write) = write.map(|write| write.read_back()) else {
                return Ok((answer, before, found));
            };
            before = found;
            let written = self.jobs.in_table(|| store.write(&write)).await?;
            let (Written::Applied(item) | Written::Refused(item)) = &written;
            found = item.as_ref().map(Record::read).transpose()?;
            if let Written::Applied(_) = written {
                return Ok((answer, before, found));
            }
        }
    }

    /// Brings the message of a job that has just been made due back to its queue.
    async fn fetch(&self, record: &Record) -> Result<()> {
        let (producer, Some(waiting)) = (&self.jobs.0, &record.waiting) else { return Ok(()) };
        let queue = &waiting.names.queue;
        match (&waiting.park, &waiting.message) {
            (Some(_), _) => producer
                .wake_by_id(queue, std::slice::from_ref(&record.id), Duration::ZERO)
                .await
                .map(drop),
            // The message that it waited with comes later, as a duplicate.
            (None, Some(message)) if waiting.receipts.is_empty() => {
                let copy = Outgoing {
                    message: message.clone(),
                    delay: Some(Duration::ZERO),
                    deduplication_id: None,
                };
                let (url, shared) = (&producer.open_by_name(queue).await?.url, &producer.0);
                let sent =
                    send_all(&*shared.backend.queues, url, vec![copy], &shared.runtime).await;
                sent.into_iter().try_for_each(|sent| sent.map(drop))
            }
            (None, _) => self.release(waiting).await,
        }
    }

    /// In one call, head first, so that no FIFO successor is seen apart from its head.
    async fn release(&self, waiting: &Waiting) -> Result<()> {
        let (queue, shared) =
            (self.jobs.0.open_by_name(&waiting.names.queue).await?, &self.jobs.0.0);
        let seconds = u32::from(waiting.receipts.len() > 1);
        let changes =
            Vec::from_iter(waiting.receipts.iter().map(|receipt| (receipt.clone(), seconds)));
        let release = || async {
            let mut results = shared.backend.queues.hide(&queue.url, &changes).await?.into_iter();
            // A receipt that has lapsed means that the message is back already, as after an earlier call.
            let is_live =
                |head: &Result<()>| !head.as_ref().is_err_and(|it| it.kind() == ErrorKind::Invalid);
            let head = results.next().filter(is_live).unwrap_or(Ok(()));
            results.find(|it| it.as_ref().is_err_and(Error::is_unavailable)).unwrap_or(head)
        };
        shared.runtime.patiently(release).await
    }
}
