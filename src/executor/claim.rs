//! Taking a job's record.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::heartbeat::{Heartbeat, Listing, Renewed};
use super::permits::HeldHere;
use super::task::Task;
use crate::admission::Window;
use crate::app::Services;
use crate::base::{Error, ErrorKind, GiveUp, Result, Timestamp};
use crate::job::Tally;
use crate::ledger::{Owner, Record, Steps, Write, Written};
use crate::message::Membership;
use crate::protocol::claim::{Claimant, Move, next_move};

pub(super) struct Claims {
    pub app: String,
    pub services: Arc<Services>,
    pub heartbeat: Arc<Heartbeat>,
    pub lease: Duration,
    pub held_here: Arc<HeldHere>,
}

/// A job that is ours to run, or to end.
pub(super) struct Claim {
    pub renewed: Renewed,
    /// With this start counted.
    pub tally: Tally,
    pub errors: Vec<String>,
    pub steps: Steps,
    pub has_steps: bool,
    /// Whether its handler was stopped part of the way through: in this attempt, or by a crash before it.
    pub was_under_way: bool,
    /// The tags of the children that this attempt sent outside any step, with those stored before.
    pub children: Option<String>,
    pub is_followed_up: bool,
    /// Whether this start follows a snooze, a sleep or a wait for a signal.
    pub has_woken: bool,
    pub memberships: Vec<Membership>,
    copy_due: Timestamp,
}

impl Claim {
    /// How long its key stays taken if it ends now. That outlasts any copy of our own making.
    pub fn remembered_for(&self, task: &Task, now: Timestamp) -> Duration {
        task.spec.policy.remember_for.saturating_add(now.until(self.copy_due))
    }

    pub fn downstream_key_expires(&self, task: &Task) -> Option<Timestamp> {
        task.spec.policy.downstream_key_lifetime.map(|lifetime| self.tally.first_due + lifetime)
    }
}

pub(super) enum Claimed {
    Ours(Box<Claim>),
    NotOurs(Obstruction),
    /// It has crashed workers, so it may be claimed only in isolation. It has been ready this long.
    Suspect(Duration),
}

pub(super) enum Obstruction {
    /// It is another's, is not due, or has ended.
    Record(Box<Record>),
    Mismatch,
    /// The message has a payload that an operator has corrected since.
    Corrected(Box<Record>),
    /// The ledger cannot be used for this job just now.
    Fault,
}

/// Makes a write that takes something, waiting out an outage but not a shutdown. `None` if there is
/// no answer. The write may have landed all the same, and would then look like a crash, so it is
/// undone as far as the ledger allows.
pub(super) async fn acquire<W: Into<Arc<Write>>>(
    services: &Services,
    window: &Window,
    write: impl Fn() -> W,
    undo: impl Fn() -> Write,
) -> Option<Written> {
    let Services { ledger, runtime, .. } = services;
    match ledger.insist(|| !window.stopping.is_cancelled(), || ledger.write(write())).await {
        Ok(written) => return Some(written),
        Err(error) if error.kind() == ErrorKind::Invalid => report_fault(&error),
        Err(_) => {
            let give_up = GiveUp::After(Duration::from_secs(2));
            let undone = runtime.retry(give_up, Error::is_unavailable, || ledger.write(undo()));
            if let Err(error) = Box::pin(undone).await {
                tracing::warn!(%error, "a claim got no answer, and may later count as a crash");
            }
        }
    }
    None
}

/// A fault of one request or record is no outage: other jobs go on.
fn report_fault(error: &Error) {
    tracing::error!(%error, "the ledger cannot be used for this job, which waits");
}

impl Claims {
    /// A claim erases the message that is parked in the record. If ours is the one that it was copied
    /// from, whoever parked it may yet delete ours, and the job would have none.
    async fn send_parked_copy(&self, task: &Task, record: Option<&Record>) -> Result<()> {
        let waiting = record.and_then(|record| record.waiting.as_ref());
        // Another worker may have had it before us or, if we were frozen, since.
        let may_be_shared = || {
            task.arrival.was_received_before || task.arrival.received_at.elapsed() >= self.lease / 2
        };
        match waiting.filter(|it| it.park.is_some() && may_be_shared()) {
            Some(waiting) => {
                let ids = std::slice::from_ref(&task.id);
                Box::pin(self.services.producer.wake_by_id(
                    &waiting.names.queue,
                    ids,
                    Duration::ZERO,
                ))
                .await
                .map(drop)
            }
            None => Ok(()),
        }
    }

    /// Writes, and acts on what comes back, until the job is ours or plainly is not. A suspect is
    /// claimed only if it `is_isolated`.
    pub async fn claim(&self, task: &Task, is_isolated: bool, window: &Window) -> Claimed {
        let (runtime, policy) = (&self.services.runtime, &task.spec.policy);
        let owner = Owner { id: task.id.clone(), token: runtime.token() };
        let claimant = Claimant {
            id: &task.id,
            token: &owner.token,
            hash: &task.hash,
            checks_payload: policy.checks_payload,
            marker: task.arrival.marker.as_deref(),
            since: task.arrival.due_at,
            suspects: if is_isolated { 0..0 } else { policy.suspects() },
        };
        let (first_sent, mut found, mut has_woken) = (Instant::now(), None::<Box<Record>>, false);
        let tally = loop {
            let now = runtime.now();
            let (write, tally) = match next_move(found.as_deref(), &claimant, now) {
                Move::Claim { write, tally } => (write, tally),
                Move::Owned => break Tally::default(),
                Move::Isolate { since } => return Claimed::Suspect(since.until(now)),
                Move::Mismatch => return Claimed::NotOurs(Obstruction::Mismatch),
                Move::Corrected => {
                    let record = found.map(Obstruction::Corrected);
                    return Claimed::NotOurs(record.unwrap_or(Obstruction::Fault));
                }
                Move::Follow(_) => {
                    let record = found.map(Obstruction::Record);
                    return Claimed::NotOurs(record.unwrap_or(Obstruction::Fault));
                }
            };
            if let Err(error) = self.send_parked_copy(task, found.as_deref()).await {
                tracing::warn!(%error, "could not wake the job's parked message, so the job waits");
                return Claimed::NotOurs(Obstruction::Fault);
            }
            has_woken = found.as_ref().is_some_and(|record| record.has_woken(now));
            // Without an age limit, the bounds on snoozes and outages count from the latest wait's end.
            let woke = found.as_ref().and_then(|record| record.woke_at(now));
            let write = write.set_some("reopened", woke.filter(|_| policy.max_age.is_none()));
            let write = Mutex::new(Arc::new(write));
            let write = || {
                let mut write = write.lock();
                Arc::make_mut(&mut write).lease_until(runtime.now() + self.lease);
                write.clone()
            };
            let undo = || owner.unclaim(tally.starts, runtime.now());
            let Some(written) = acquire(&self.services, window, write, undo).await else {
                return Claimed::NotOurs(Obstruction::Fault);
            };
            let (Written::Applied(item) | Written::Refused(item)) = &written;
            let record = item.as_ref().map(|item| Record::read(item).map(Box::new));
            match record.transpose().inspect_err(report_fault) {
                Ok(record) => found = record,
                Err(_) => return Claimed::NotOurs(Obstruction::Fault),
            }
            if let Written::Applied(_) = written {
                break tally;
            }
        };
        // A first claim reads nothing back, since there is nothing more to know.
        let is_asked_to_stop = found.as_ref().is_some_and(|record| record.is_asked_to_stop);
        let (is_followed_up, copy_due) =
            found.as_ref().map(|it| (it.is_followed_up, it.copy_due)).unwrap_or_default();
        let (tally, errors, steps, memberships) = match found {
            Some(record) => (record.tally, record.errors, record.steps, record.memberships),
            None => (tally, Vec::new(), Steps::default(), Vec::new()),
        };
        let listing = Listing {
            job: task.spec.name.clone(),
            queue: task.arrival.queue.clone(),
            began: runtime.now(),
        };
        let renewed = self.heartbeat.keep(owner, Some(listing), first_sent).await;
        if is_asked_to_stop {
            renewed.lease.ask_to_stop();
        }
        Claimed::Ours(Box::new(Claim {
            has_steps: !steps.is_empty(),
            was_under_way: tally.crashes_in_a_row() > 0,
            children: None,
            renewed,
            tally,
            errors,
            steps,
            is_followed_up,
            has_woken,
            memberships,
            copy_due,
        }))
    }
}
