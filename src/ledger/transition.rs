//! The protocol: which write follows from which record. Pure; time comes in as an argument.

use std::time::Duration;

use super::item::{Condition, Item, Write, field};
use super::record::{
    DEATH, Ending, HASH, LEASE_END, Record, STATE, STEP_BEGUN, STEP_DONE, State, TOKEN,
    UNFINISHED_TTL,
};
use crate::base::Timestamp;
use crate::job::{Reason, Tally};
use crate::message::{Marker, RecordId};

/// A delivery that wants to run its job.
pub(crate) struct Claimant<'a> {
    pub id: &'a RecordId,
    pub token: &'a str,
    pub hash: &'a str,
    pub checks_payload: bool,
    /// The death that the message's marker names.
    pub death: Option<&'a str>,
    /// When the job became due.
    pub since: Timestamp,
}

/// What a delivery should do about the record that it found.
#[derive(Debug, PartialEq)]
pub(crate) enum Move {
    /// `write` still needs [`Write::leased_until`]. A takeover gives the new count of crashes.
    Claim {
        write: Write,
        crashed: Option<u32>,
    },
    /// Our own claim, whose reply was lost.
    Owned,
    Mismatch,
    Follow(Standing),
}

/// What a record asks of a message whose holder does not own it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Standing {
    Finished,
    Dead(Box<Marker>),
    BusyUntil(Timestamp),
}

pub(crate) fn standing(record: &Record) -> Standing {
    match (record.state, record.marker()) {
        (State::Done | State::Discarded, _) => Standing::Finished,
        (State::Dead, Some(marker)) => Standing::Dead(Box::new(marker)),
        (State::Running, _) => Standing::BusyUntil(record.lease_end),
        (State::Waiting | State::Dead, _) => Standing::BusyUntil(record.not_before),
    }
}

pub(crate) fn next_move(found: Option<&Record>, claimant: &Claimant<'_>, now: Timestamp) -> Move {
    let running = |write: Write, starts: u32| {
        write
            .set(STATE, State::Running)
            .set(TOKEN, claimant.token)
            .set(HASH, claimant.hash)
            .set("starts", starts)
            .expire_at(now + UNFINISHED_TTL)
    };
    let afresh = || running(Write::put(claimant.id), 1).set("since", claimant.since);
    let Some(record) = found else {
        return Move::Claim { write: afresh().when(Condition::Absent(field::ID)), crashed: None };
    };
    if record.is_owned_by(claimant.token) {
        return Move::Owned;
    }
    if record.expires <= now {
        return Move::Claim { write: unchanged(afresh(), record), crashed: None };
    }
    if claimant.checks_payload && record.hash.as_ref().is_some_and(|hash| hash != claimant.hash) {
        return Move::Mismatch;
    }
    // An update that reads back, because the last owner may have finished a step since we read.
    let resume =
        |starts| unchanged(running(Write::update(claimant.id), starts), record).read_back();
    let starts = record.tally.starts.saturating_add(1);
    match (record.state, &record.ending) {
        (State::Running, _) if record.lease_end <= now => {
            let crashes = record.tally.crashes.saturating_add(1);
            Move::Claim { write: resume(starts).set("crashes", crashes), crashed: Some(crashes) }
        }
        (State::Waiting, _) if record.not_before <= now => {
            Move::Claim { write: resume(starts), crashed: None }
        }
        (State::Dead | State::Discarded, Some(ending))
            if record.reopens || claimant.death == Some(&ending.death) =>
        {
            // Whoever replays a parked job has decided that its unknown step may run.
            let forgiven =
                record.steps.unknown().filter(|_| ending.reason == Reason::UnknownOutcome);
            let write = resume(1)
                .set("reopened", now)
                .remove(Ending::FIELDS)
                .remove([field::AT, "failures", "crashes"])
                .remove(forgiven.map(|step| format!("{STEP_BEGUN}{step}")));
            Move::Claim { write, crashed: None }
        }
        _ => Move::Follow(standing(record)),
    }
}

impl Write {
    /// Set anew for each try of a claim, or one that landed after an outage would look like a crash.
    pub fn leased_until(self, lease_end: Timestamp) -> Self {
        self.set(LEASE_END, lease_end)
    }
}

/// Makes `write` depend on the record being as it was read.
pub(crate) fn unchanged(write: Write, read: &Record) -> Write {
    write.when_is(TOKEN, &*read.token).when_is(STATE, read.state).when_is(LEASE_END, read.lease_end)
}

/// Whoever holds a lease, on a job or on a lock.
#[derive(Debug, Clone)]
pub(crate) struct Owner {
    pub id: RecordId,
    pub token: String,
}

impl Owner {
    fn guard(&self, write: Write) -> Write {
        write.when_is(TOKEN, &*self.token).when_is(STATE, State::Running)
    }

    /// Whether `item`, from a refusal, shows the lease to be ours.
    pub fn holds(&self, item: Option<&Item>) -> bool {
        item.is_some_and(|item| {
            State::of(item) == Some(State::Running) && item.text(TOKEN) == Some(&self.token)
        })
    }

    fn update(&self) -> Write {
        self.guard(Write::update(&self.id))
    }

    pub fn renew(&self, lease_end: Timestamp) -> Write {
        self.update()
            .set(LEASE_END, lease_end)
            .when(Condition::Below(LEASE_END, lease_end.millis()))
    }

    pub fn done(&self, result: Option<&str>, now: Timestamp, remember_for: Duration) -> Write {
        self.update()
            .set(STATE, State::Done)
            .set(field::AT, now)
            .set_some("result", result)
            .expire_at(now + remember_for)
    }

    pub fn wait(&self, tally: &Tally, errors: &[String], not_before: Timestamp) -> Write {
        self.stop(State::Waiting, tally, errors)
            .set("not_before", not_before)
            .expire_at(not_before + UNFINISHED_TTL)
    }

    pub fn end(
        &self,
        state: State,
        tally: &Tally,
        errors: &[String],
        ending: &Ending,
        now: Timestamp,
        keep: Duration,
    ) -> Write {
        ending.write_to(self.stop(state, tally, errors), now).expire_at(now + keep)
    }

    fn stop(&self, state: State, tally: &Tally, errors: &[String]) -> Write {
        self.update()
            .set(STATE, state)
            .set("starts", tally.starts)
            .set_json("failures", &tally.failures)
            .set_json("errors", &errors)
    }

    pub fn begin_step(&self, name: &str, now: Timestamp) -> Write {
        self.update().set(format!("{STEP_BEGUN}{name}"), now)
    }

    /// The step reported that it did not happen, so it may be tried again.
    pub fn abandon_step(&self, name: &str) -> Write {
        self.update().remove([format!("{STEP_BEGUN}{name}")])
    }

    pub fn finish_step(&self, name: &str, result: String) -> Write {
        self.update().set(format!("{STEP_DONE}{name}"), result)
    }

    /// A lock is leased and renewed just as a running job is.
    pub fn lock(&self, now: Timestamp, lease: Duration) -> Write {
        let free = [Condition::Absent(field::ID), Condition::Below(LEASE_END, now.millis())];
        Write::put(&self.id)
            .set(STATE, State::Running)
            .set(TOKEN, &*self.token)
            .set(LEASE_END, now + lease)
            .expire_at(now + UNFINISHED_TTL)
            .when(Condition::Any(free.into()))
    }

    pub fn unlock(&self) -> Write {
        self.guard(Write::delete(&self.id))
    }
}

/// Records a message that died without a job, unless it is dead already. `replaces` is the death
/// that it came back from.
pub(crate) fn bury_message(
    id: &RecordId,
    ending: &Ending,
    replaces: Option<&str>,
    now: Timestamp,
) -> Write {
    let mut vacant =
        vec![Condition::Absent(DEATH), Condition::Below(field::TTL, now.millis() / 1000)];
    vacant.extend(replaces.map(|death| Condition::Is(DEATH, death.into())));
    let write =
        Write::put(id).set(STATE, State::Dead).set(TOKEN, &*ending.death).set(LEASE_END, now);
    ending.write_to(write, now).expire_at(now + UNFINISHED_TTL).when(Condition::Any(vacant))
}

/// Takes a death out of the inbox. What remains shows that its dead-letter copies are obsolete.
pub(crate) fn close(id: &RecordId, death: &str, state: State) -> Write {
    Write::update(id).set(STATE, state).remove(Ending::FIELDS).when_is(DEATH, death)
}

/// Where the marker of a dead-letter copy that had no room for it is kept, in the attribute `marker`.
pub(crate) fn copy_note_id(queue: &str, copy_id: &str) -> RecordId {
    RecordId::of("copy", queue, copy_id)
}

pub(crate) fn note_copy(marker: &Marker, copy_id: &str, now: Timestamp) -> Write {
    Write::put(&copy_note_id(&marker.queue, copy_id))
        .set_json("marker", marker)
        .expire_at(now + UNFINISHED_TTL)
}
