//! What a signal, a cancel and a "run now" make of a job's record.

use std::time::Duration;

use crate::base::{Error, Result, Timestamp};
use crate::ledger::record::{
    CANCEL, COPY_DUE, LEASE_END, REOPEN, SIGNAL, STATE, STEP_DONE, TOKEN, UNFINISHED_TTL,
};
use crate::ledger::transition::unchanged;
use crate::ledger::waiting::{NOT_BEFORE, PARK};
use crate::ledger::{Condition, Ending, Record, State, WaitsFor, Write, field};
use crate::message::RecordId;

/// For all of a job's signals that it has yet to take, which live in its record.
pub(crate) const MAX_SIGNALS_BYTES: usize = 16 * 1024;
/// What a wait stores as its step's result when it times out. A signal is stored as `[payload]`.
pub(crate) const TIMED_OUT: &str = "[]";

/// The errors that a cancelled job is left with.
pub(crate) const CANCELLED: &str = "it was cancelled";
pub(crate) const CANCELLED_WHILE_RUNNING: &str =
    "it was cancelled while running, so its work may have been done";

/// What became of a signal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Signalled {
    /// The job was waiting for it, and goes on.
    Delivered,
    /// The job has yet to wait for it, or has not started. It will find it there.
    Kept,
    /// The job already has a signal of this name, which is the one that counts.
    Repeated,
    /// The job's wait has timed out, or the job has ended.
    TooLate,
}

/// What a cancel did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cancelled {
    /// It was scheduled or waiting, its lease had lapsed, or it had been cancelled already. It will not run.
    Stopped,
    /// No worker has seen it. If it is in a queue, or is sent while its key is remembered, it will
    /// not run.
    Forestalled,
    /// It is running, and has been asked to stop. If it succeeds first, it is done.
    Requested,
    /// It had already ended: done, discarded or dead.
    TooLate,
}

/// A write to make, if any, and the answer once it has been made. If it is refused, the table is asked
/// again about the record that came back.
pub(crate) type Step<T> = Result<(Option<Write>, T)>;

/// Who is asking, and when.
pub(crate) struct Request<'a> {
    pub id: &'a RecordId,
    pub token: &'a str,
    pub now: Timestamp,
}

impl Request<'_> {
    /// A record for a job that has none, or only one that has expired.
    fn create(&self, found: Option<&Record>, state: State) -> Write {
        let write = Write::put(self.id).set(STATE, state).set(TOKEN, self.token);
        let write = write.set(LEASE_END, self.now).set("since", self.now);
        match found {
            Some(expired) => unchanged(write, expired),
            None => write.when(Condition::Absent(field::ID)),
        }
    }

    /// A renewal may come in between, so this does not depend on the lease's end.
    fn update(&self, record: &Record) -> Write {
        Write::update(self.id).when_is(TOKEN, &*record.token).when_is(STATE, record.state)
    }

    /// Makes a waiting job due. A fresh park token defeats the mark of a send that is under way.
    fn make_due(&self, write: Write, record: &Record) -> Write {
        let write = write.set(NOT_BEFORE, self.now);
        match &record.waiting {
            None => write,
            Some(waiting) => match &waiting.park {
                Some(park) => {
                    write.set(field::AT, self.now).set(PARK, self.token).when_is(PARK, &**park)
                }
                None => (write.set(field::AT, self.now).when(Condition::Absent(PARK)))
                    .set(COPY_DUE, record.copy_due.max(record.not_before)),
            },
        }
    }

    /// `due` is when the job is scheduled for, if it is.
    pub fn signal(
        &self,
        found: Option<&Record>,
        name: &str,
        json: &str,
        due: Timestamp,
    ) -> Step<Signalled> {
        let live = found.filter(|record| record.expires > self.now);
        let others = live.iter().flat_map(|it| &it.steps.signals).filter(|(it, _)| *it != name);
        let size = others.map(|(name, json)| name.len() + json.len()).sum::<usize>();
        if size + name.len() + json.len() > MAX_SIGNALS_BYTES {
            return Err(Error::invalid(format!(
                "a job's unread signals may come to {MAX_SIGNALS_BYTES} bytes; store the data elsewhere and send its id"
            )));
        }
        let (signal, step) = (format!("{SIGNAL}{name}"), format!("{STEP_DONE}{name}"));
        let Some(record) = live else {
            let write = self.create(found, State::Waiting).set(signal, json);
            return Ok((
                Some(write.expire_at(self.now.max(due) + UNFINISHED_TTL)),
                Signalled::Kept,
            ));
        };
        let keep = self.update(record).set(signal.clone(), json).when(Condition::Lacks(step));
        let is_awaited = record.waiting.iter().flat_map(|it| &it.signals).any(|it| it == name);
        Ok(match (record.steps.done.get(name), record.state) {
            (Some(result), _) if result == TIMED_OUT => (None, Signalled::TooLate),
            (Some(_), _) => (None, Signalled::Repeated),
            (None, State::Done | State::Discarded) if !record.is_replayed => {
                (None, Signalled::TooLate)
            }
            // The signal that it has may be what it died of.
            (None, State::Dead) => (Some(keep), Signalled::Kept),
            _ if record.steps.signals.contains_key(name) => (None, Signalled::Repeated),
            _ if is_awaited => (
                Some(self.make_due(keep.when(Condition::Lacks(signal)), record)),
                Signalled::Delivered,
            ),
            _ => (Some(keep.when(Condition::Lacks(signal))), Signalled::Kept),
        })
    }

    /// `ending` has the job's message if a parked one was found, and the key is kept until `keep_until`.
    pub fn cancel(
        &self,
        found: Option<&Record>,
        ending: &Ending,
        keep_until: Timestamp,
    ) -> Step<Cancelled> {
        let end = |write: Write, ending: &Ending| {
            let write =
                ending.write_to(write, self.now).remove(["wait", PARK]).expire_at(keep_until);
            // With no message it could not be retried, so the inbox does not list it.
            if ending.message.body.is_empty() { write.remove([field::SHARD]) } else { write }
        };
        let unstarted = match ending.message.body.is_empty() {
            true => Cancelled::Forestalled,
            false => Cancelled::Stopped,
        };
        let Some(record) = found.filter(|record| record.expires > self.now) else {
            return Ok((Some(end(self.create(found, State::Discarded), ending)), unstarted));
        };
        let stop = || self.update(record).set(STATE, State::Discarded).set(TOKEN, self.token);
        Ok(match record.state {
            // The replay names the old death, so a new one turns it away.
            _ if record.is_replayed => {
                let replayed = record.ending.clone().unwrap_or_else(|| ending.clone());
                let Ending { job, queue, message, details, .. } = replayed;
                let mut ending = Ending { job, queue, message, ..ending.clone() };
                ending.details.downstream_key_expires = details.downstream_key_expires;
                ending.details.was_cut_short = details.was_cut_short;
                (Some(end(stop().remove([REOPEN]), &ending)), Cancelled::Stopped)
            }
            State::Discarded if record.token == self.token && !record.has_started() => {
                (None, unstarted)
            }
            State::Discarded if record.is_cancelled() => (None, Cancelled::Stopped),
            State::Done | State::Discarded | State::Dead => (None, Cancelled::TooLate),
            // No worker may ever come to it. One in doubt must die, and that takes its message.
            State::Running
                if record.lease_end < self.now && record.steps.unknown().count() == 0 =>
            {
                let mut ending = Ending { error: CANCELLED_WHILE_RUNNING.into(), ..ending.clone() };
                ending.details.was_cut_short = true;
                if let Some(names) = &record.names {
                    (ending.job, ending.queue) = (names.job.clone(), names.queue.clone());
                }
                let write = stop().when_is(LEASE_END, record.lease_end).remove([CANCEL]);
                (Some(end(write, &ending)), Cancelled::Stopped)
            }
            State::Running => {
                (Some(self.update(record).set(CANCEL, self.now)), Cancelled::Requested)
            }
            State::Waiting => {
                let mut ending = ending.clone();
                if let Some(waiting) = &record.waiting {
                    (ending.job, ending.queue) =
                        (waiting.names.job.clone(), waiting.names.queue.clone());
                    ending.message = waiting.message.clone().unwrap_or(ending.message);
                    ending.details.downstream_key_expires = waiting.downstream_key_expires;
                }
                let answer = if record.has_started() { Cancelled::Stopped } else { unstarted };
                (Some(end(stop(), &ending)), answer)
            }
        })
    }

    /// For a schedule that is hurried ahead of its other copies: its key must be remembered as if it
    /// had run when it was `due`.
    pub fn remember_from(&self, found: Option<&Record>, due: Timestamp) -> Step<()> {
        let write = match found.filter(|record| record.expires > self.now) {
            Some(record) => self.update(record).set(COPY_DUE, record.copy_due.max(due)),
            None => {
                let write = self.create(found, State::Waiting).set(COPY_DUE, due);
                write.expire_at(due + UNFINISHED_TTL)
            }
        };
        Ok((Some(write), ()))
    }

    /// For a job that has started and is waiting. Its sleeps are cut short.
    pub fn run_now(&self, record: &Record) -> Step<()> {
        let refuse = |why: &str| Err(Error::invalid(why));
        match (record.state, &record.waiting) {
            _ if record.is_replayed => refuse("it has been retried, and should be in its queue"),
            (State::Running, _) => refuse("it is running"),
            (State::Done, _) => refuse("it is done"),
            _ if record.is_cancelled() => refuse("it has been cancelled"),
            (State::Dead | State::Discarded, _) => refuse("it has ended; retry it from the inbox"),
            (State::Waiting, _) if record.not_before <= self.now => Ok((None, ())),
            (State::Waiting, None) => refuse(
                "the worker that left it waiting did not record its message, so it cannot be hurried",
            ),
            (State::Waiting, Some(waiting))
                if waiting.why == WaitsFor::Signal && waiting.sleeps.is_empty() =>
            {
                refuse(&format!(
                    "it is waiting for the signal `{}`; send that",
                    waiting.signals.join("`, `")
                ))
            }
            (State::Waiting, Some(waiting)) => {
                let wake = |write: Write, name| write.set(format!("{STEP_DONE}{name}"), "null");
                Ok((
                    Some(
                        self.make_due(
                            waiting.sleeps.iter().fold(self.update(record), wake),
                            record,
                        ),
                    ),
                    (),
                ))
            }
        }
    }
}

/// How long a key that is cancelled from outside stays taken, since only a worker knows the job's own
/// `remember_for`.
pub(crate) const CANCEL_REMEMBERED_FOR: Duration = Duration::from_secs(14 * 86_400);
