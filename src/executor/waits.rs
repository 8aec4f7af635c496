//! The driver's steps for a job that does not run now: it is scheduled, not admitted, unrunnable or
//! another's.

use super::claim::{Claim, Claimed, Obstruction};
use super::members::CheckIn;
use super::settle::{Outcome, Settlement};
use super::task::{Arrival, Named, Scheduled, Task, Unrunnable};
use super::unrunnable::Finding;
use super::{Executor, InFlight, report};
use crate::admission::{Candidate, Obstacle, Window};
use crate::app::{Needs, Permits};
use crate::batch::End;
use crate::job::{Policy, Reason};
use crate::ledger::{Record, State, WaitsFor};
use crate::message::Membership;
use crate::protocol::claim::{Standing, standing};
use crate::protocol::fate::{Fate, Wait, Why};
use crate::protocol::settle::bars_start;

impl Executor {
    pub(super) async fn schedule(&self, message: &InFlight, scheduled: Scheduled) -> Fate {
        let Scheduled { identity, at } = scheduled;
        let (record, names, hash) = &identity;
        match self.members.check_in(message, (record, hash), || names.clone()).await {
            CheckIn::Go => {
                self.parking.park(message, identity, (WaitsFor::Schedule, None), at).await
            }
            CheckIn::CalledOff => {
                let end = || Some(End::cancelled(record, self.now()));
                self.members.count(message, &[], end, Fate::Delete).await
            }
            CheckIn::Over(fate) => fate,
        }
    }

    /// The fate of a job that has no need to wait for its turn, since it will not run.
    pub(super) async fn spare(
        &self,
        message: &InFlight,
        task: &Task,
        needs: &Needs,
        window: &Window,
    ) -> Option<Fate> {
        match self.members.check_in(message, (&task.id, &task.hash), || task.names()).await {
            CheckIn::Over(fate) => Some(fate),
            CheckIn::CalledOff => Some(Box::pin(self.call_off(message, task, window)).await),
            CheckIn::Go if needs.has_a_zero() => {
                let cause = "the job's limit must be above zero";
                let end = |_: &Claim| Outcome::Barred(Reason::Permanent, cause.into());
                Some(Box::pin(self.claim_without_running(message, task, end, window)).await)
            }
            CheckIn::Go => None,
        }
    }

    /// Cancels a member of a cancelled batch, even if another message has started its job.
    async fn call_off(&self, message: &InFlight, task: &Task, window: &Window) -> Fate {
        match self.claims.claim(task, true, window).await {
            Claimed::NotOurs(Obstruction::Record(record)) if End::of(&record).is_none() => {
                match self.services.producer.batches().cancel_job(&task.id, &task.spec.name).await {
                    Ok(()) => self.follow(message, task, Obstruction::Fault).await,
                    Err(error) => self.members.try_later(message, &error),
                }
            }
            claimed => {
                let end = |claim: &Claim| {
                    claim.renewed.lease.ask_to_stop();
                    Outcome::Released(self.now())
                };
                self.end_unrun(message, task, claimed, end, window).await
            }
        }
    }

    pub(super) fn wait_for(
        &self,
        message: &InFlight,
        obstacle: &Obstacle,
        window: &Window,
    ) -> Wait {
        // These concern this process alone, so another can start the job at once.
        if window.stopping.is_cancelled()
            || matches!(obstacle, Obstacle::NoTime | Obstacle::Isolation)
        {
            return Wait::deferral(self.now());
        }
        message.for_a_while(self.runtime())
    }

    /// Sends a job that was not admitted to wait in SQS, or in a line if it would be long there. If it
    /// cannot wait, it dies with a record.
    pub(super) async fn defer(
        &self,
        message: &InFlight,
        task: &Task,
        obstacle: &Obstacle,
        candidate: &Candidate<'_>,
    ) -> Fate {
        self.held_at(obstacle);
        let window = candidate.window;
        let age = task.arrival.age(&task.spec);
        let line = self.long_line_at(obstacle, message).filter(|_| !window.stopping.is_cancelled());
        let why = if line.is_some() { Why::Line } else { Why::Deferral };
        let wait = Wait { why, age: Some(age), ..self.wait_for(message, obstacle, window) };
        match (wait.fate(&message.bounds_to_park(task.is_only_job), self.now()), line) {
            (Fate::Expire(_), _) => {}
            _ if age.is_over(self.now()) => {}
            (Fate::Park(_), Some(line)) => {
                if let Some(record) = self.record_of_a_duplicate(task).await {
                    return self.follow(message, task, Obstruction::Record(record)).await;
                }
                let is_full =
                    |it: &&Permits| matches!(obstacle, Obstacle::Lock(name) if *name == it.name);
                let permits = candidate.permits.iter().find(is_full).map_or(0, |it| it.count);
                let is_paced = !self.admission.rate_limits(candidate).is_empty();
                return self.join_line(message, task, line, permits, is_paced).await;
            }
            (fate, _) => return fate,
        }
        // The record has the last word on its age, since it may have been reopened.
        let end = |claim: &Claim| match bars_start(&task.spec.policy, &claim.tally, self.now()) {
            Some((reason, cause)) => Outcome::Barred(reason, cause),
            None => Outcome::Released(wait.until),
        };
        self.claim_without_running(message, task, end, window).await
    }

    /// A duplicate that waited in a line for longer than its key is remembered would run again. With the
    /// usual two weeks, that is not worth a read for each job.
    async fn record_of_a_duplicate(&self, task: &Task) -> Option<Box<Record>> {
        let is_brief = task.spec.policy.remember_for < Policy::default().remember_for;
        (is_brief && task.arrival.marker.is_none()).then_some(())?;
        let record = self.glance_at_record(task).await?;
        let is_ours = record.expires > self.now() && record.hash.as_ref() == Some(&task.hash);
        let has_no_use_for_it = match standing(&record) {
            Standing::Finished => !record.reopens,
            Standing::BusyUntil(time) => time > self.now(),
            Standing::Dead(_) => false,
        };
        (is_ours && has_no_use_for_it).then(|| Box::new(record))
    }

    /// For a decision that can do without the record, so a failed read is as good as none.
    pub(super) async fn glance_at_record(&self, task: &Task) -> Option<Record> {
        Record::read(&self.services.ledger.store.read(&task.id).await.ok()??).ok()
    }

    /// Ends a message that cannot be run, unless a deploy may yet help.
    pub(super) async fn turn_away(
        &self,
        message: &InFlight,
        arrival: &Arrival,
        unrunnable: Unrunnable,
        window: &Window,
    ) -> Fate {
        let Unrunnable { reason, cause, job, identity } = &unrunnable;
        match self.triage.examine(message, arrival, &unrunnable, window).await {
            Finding::Wait(fate) => fate,
            Finding::Started(task) => {
                self.decoder.close_earlier_death(arrival).await;
                let end = |_: &Claim| Outcome::Barred(*reason, cause.clone());
                self.claim_without_running(message, &task, end, window).await
            }
            Finding::NeverStarted => {
                let job = if let Named::Known(spec) = job { &spec.name } else { "" };
                let key = identity.as_ref().map(|(key, _)| key);
                self.settler.endings.bury(message, (job, key), *reason, cause).await
            }
        }
    }

    async fn claim_without_running(
        &self,
        message: &InFlight,
        task: &Task,
        end: impl FnOnce(&Claim) -> Outcome,
        window: &Window,
    ) -> Fate {
        let claimed = self.claims.claim(task, true, window).await;
        self.end_unrun(message, task, claimed, end, window).await
    }

    async fn end_unrun(
        &self,
        message: &InFlight,
        task: &Task,
        claimed: Claimed,
        end: impl FnOnce(&Claim) -> Outcome,
        window: &Window,
    ) -> Fate {
        match claimed {
            Claimed::Ours(claim) => {
                let (outcome, is_in_doubt) = (end(&claim), claim.steps.unknown().next().is_some());
                let settlement = Settlement { message, task, claim, is_in_doubt };
                self.settler.settle(settlement, outcome, window).await
            }
            Claimed::NotOurs(obstruction) => self.follow(message, task, obstruction).await,
            Claimed::Suspect(_) => self.follow(message, task, Obstruction::Fault).await,
        }
    }

    /// For a message whose job's record is not ours.
    pub(super) async fn follow(
        &self,
        message: &InFlight,
        task: &Task,
        obstruction: Obstruction,
    ) -> Fate {
        let (job, endings) = ((&*task.spec.name, Some(&task.key)), &self.settler.endings);
        let fate = match obstruction {
            Obstruction::Record(record) => {
                if matches!(record.state, State::Done | State::Discarded) {
                    report::duplicate(task);
                }
                let fate = self.parking.follow(message, task, &record).await;
                self.members.follow(message, &record, fate).await
            }
            Obstruction::Corrected(record) if !owes_its_batch(message, &record) => {
                report::duplicate(task);
                self.members.follow(message, &record, Fate::Delete).await
            }
            Obstruction::Fault | Obstruction::Corrected(_) => message.later(self.runtime()),
            Obstruction::Mismatch => {
                let cause =
                    format!("key `{}` was first used with another payload", task.key.as_str());
                return endings.bury(message, job, Reason::PayloadMismatch, &cause).await;
            }
        };
        match fate {
            Fate::Expire(limit) => endings.bury(message, job, Reason::Expired, &limit).await,
            fate => fate,
        }
    }
}

/// Whether only this message can bring the end of a live job to its batch.
fn owes_its_batch(message: &InFlight, record: &Record) -> bool {
    let member = Membership::of(&message.delivery.message);
    matches!(record.state, State::Running | State::Waiting)
        && member.is_some_and(|member| !record.memberships.contains(&member))
}
