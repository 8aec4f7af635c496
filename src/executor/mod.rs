//! Takes one delivery from receipt to its end. Workers, Lambda and tests all run this.
//!
//! This file is the list of steps. Each step is a part that owns its state and makes its requests;
//! what to do is decided by [`crate::protocol`] and [`crate::admission`].

mod attempt;
mod backlog;
mod chains;
mod chunks;
mod claim;
mod commit;
mod decode;
mod dispose;
mod endings;
mod follow_up;
mod heartbeat;
mod holds;
mod lines;
mod members;
mod notes;
pub(crate) mod parked_gauges;
mod parking;
mod permits;
mod report;
mod settle;
mod slots;
mod source;
mod startup;
mod task;
mod unrunnable;
mod waits;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::Instrument;

pub(crate) use backlog::Backlog;
pub(crate) use parking::{HORIZON, Parking};
pub(crate) use slots::Slots;
pub(crate) use source::{InFlight, Source};
pub(crate) use startup::Backends;

use self::attempt::{Ran, Runner};
use self::backlog::{Backlogs, Contender};
use self::chunks::Share;
use self::claim::{Claim, Claimed, Claims, Obstruction};
use self::decode::{Decoded, Decoder};
use self::dispose::Disposer;
use self::holds::Holds;
use self::members::Members;
use self::permits::Permit;
use self::settle::{Outcome, Settlement, Settler};
use self::slots::Slot;
use self::task::{Runnable, Task};
use self::unrunnable::Triage;
use crate::admission::{Admission, Candidate, Obstacle, Pass, Window};
use crate::app::{Registry, Services};
use crate::base::{Error, FAR_FUTURE, Runtime, Timestamp};
use crate::job::{Class, Verdict};
use crate::message::RecordId;
use crate::protocol::fate::{Fate, Why};
use crate::protocol::settle::bars_start;
use crate::queue::Queues;
use crate::recurring::Recurring;
use crate::settings::Routes;

/// How stale a worker's knowledge of pauses may be.
pub(crate) const PAUSE_CHECK: Duration = Duration::from_secs(3);

/// With no jitter, so that its jobs come back together.
const AFTER_A_FAILED_CHUNK: Duration = Duration::from_secs(1);
/// A longer wait that a whole chunk asks for may be one job's alone.
const LONGEST_WAIT_IN_COMPANY: Duration = Duration::from_secs(60);

pub(crate) struct Executor {
    pub registry: Arc<Registry>,
    pub services: Arc<Services>,
    pub queues: Arc<dyn Queues>,
    pub routes: Routes,
    pub lease: Duration,
    pub recurring: Recurring,
    pub park_after: Duration,
    pub parking: Arc<Parking>,
    /// Why this process cannot wake parked messages, if it cannot.
    pub cannot_wake: Option<Error>,
    decoder: Decoder,
    triage: Triage,
    admission: Admission,
    claims: Claims,
    runner: Runner,
    settler: Settler,
    disposer: Disposer,
    members: Arc<Members>,
    holds: Holds,
    /// Of each queue that has been opened.
    backlogs: Mutex<Vec<Arc<Backlogs>>>,
}

/// Is told when a chain's last job has left its slot, and only needs to be recorded and deleted.
pub(crate) type HasRun<'a> = Option<&'a (dyn Fn() + Sync)>;

/// How a job's try for a start turned out.
#[expect(
    clippy::large_enum_variant,
    reason = "nearly every turn is ours, and a box would cost each"
)]
enum Turn<'a> {
    Ours { pass: Pass<'a>, permits: Vec<Permit>, claim: Box<Claim> },
    NotOurs(Obstruction),
    NotYet(Obstacle),
}

impl Executor {
    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.services.runtime
    }

    fn now(&self) -> Timestamp {
        self.runtime().now()
    }

    /// Whether a handler that was cancelled a lease ago is still blocking its thread.
    pub fn has_stuck_handlers(&self) -> bool {
        self.runner.stuck_handlers.load(Ordering::Relaxed) > 0
    }

    /// Whether a job in this process has this permit.
    pub fn holds_permit(&self, permit: &RecordId) -> bool {
        self.claims.is_held_here(permit)
    }

    /// Returns once a message from `source` would have a chance to start here.
    pub async fn ready_for(&self, source: &Source) {
        source.unpaused().await;
        self.services.ledger.outages.over().await;
        self.admission.isolation.ended().await;
    }

    /// Runs a chain in order, and says how many of its messages ended. The rest are hidden for later.
    pub async fn run_chain(
        &self,
        chain: &[InFlight],
        window: &Window,
        has_run: HasRun<'_>,
    ) -> usize {
        for (position, message) in chain.iter().enumerate() {
            let has_run = has_run.filter(|_| position + 1 == chain.len());
            let fate = self.deliver(message, window, has_run).await;
            if !self.disposer.dispose(&chain[position..], fate).await {
                return position;
            }
        }
        chain.len()
    }

    async fn deliver(&self, message: &InFlight, window: &Window, has_run: HasRun<'_>) -> Fate {
        match self.decoder.decode(message, &self.admission.isolation, window).await {
            (_, Decoded::Later(wait)) => wait.fate(&message.bounds(), self.now()),
            (_, Decoded::Scheduled(scheduled)) => {
                Box::pin(self.schedule(message, *scheduled)).await
            }
            (arrival, Decoded::Unrunnable(unrunnable)) => {
                Box::pin(self.turn_away(message, &arrival, *unrunnable, window)).await
            }
            (_, Decoded::Jobs(jobs)) => {
                let (mut fate, count) = (Fate::Delete, jobs.len());
                for (position, job) in jobs.into_iter().enumerate() {
                    let span = report::job_span(&job.task, &job.message);
                    let run = self.run_job(
                        message,
                        job,
                        window,
                        has_run.filter(|_| position + 1 == count),
                    );
                    fate = fate.and(run.instrument(span).await);
                }
                fate
            }
        }
    }

    /// The protocol: take a slot, admit, take permits, claim, attempt, settle.
    async fn run_job(
        &self,
        message: &InFlight,
        job: Box<Runnable>,
        window: &Window,
        has_run: HasRun<'_>,
    ) -> Fate {
        if let Some(fate) = self.spare(message, &job.task, &job.needs, window).await {
            return fate;
        }
        let (task, source) = (&job.task, &*message.source);
        let needs_a_slot = task.spec.chunking.is_none() || source.chunks.is_none();
        let mut slot = if needs_a_slot { source.take_slot(window).await } else { None };
        let keyed = self.admission.rates_by_key(task.spec.name_in_keys(), job.needs.rates);
        let forgoes_permits = || self.forgo(&task.id, &job.needs.permits);
        let candidate = Candidate {
            job: job.position,
            spec: &task.spec,
            id: &task.id,
            permits: &job.needs.permits,
            forgoes_permits: &forgoes_permits,
            keyed: &keyed.positions,
            pauses: &source.pauses,
            seats: &source.seats[job.position],
            seats_at_locks: &source.seats_at_locks,
            window,
        };
        let at_limits = self.contend(source, &candidate);
        let turn = match self.line_that_it_would_jump(message, task, &candidate).await {
            _ if needs_a_slot && slot.is_none() => Turn::NotYet(Obstacle::NoTime),
            Some(obstacle) => Turn::NotYet(obstacle),
            None => self.take_turn(source, task, &candidate, &mut slot).await,
        };
        let (mut pass, permits, mut claim) = match turn {
            Turn::Ours { pass, permits, claim } => (pass, permits, claim),
            Turn::NotOurs(obstruction) => {
                drop(slot);
                return Box::pin(self.follow(message, task, obstruction)).await;
            }
            Turn::NotYet(obstacle) => {
                drop(slot);
                at_limits.into_iter().for_each(|mut it| it.is_turned_away = true);
                return Box::pin(self.defer(message, task, &obstacle, &candidate)).await;
            }
        };
        if claim.has_woken {
            source.backlogs.note_a_wait(job.position);
        }
        let mut is_in_doubt = claim.steps.unknown().next().is_some();
        let outcome = if let Some(outcome) = self.bars(message, task, &claim).await {
            outcome
        } else if let Err(obstacle) = pass.start().await {
            Outcome::Released(self.wait_for(message, &obstacle, window).until)
        } else {
            at_limits.into_iter().for_each(Contender::start);
            let share = match &source.chunks {
                Some(chunks) => {
                    Box::pin(chunks.join(&candidate, &pass, &claim, &source.slots)).await
                }
                None => None,
            };
            let place = share.as_ref().map(|share| share.place.clone());
            let start = (job.message, job.start, place);
            // It may have grown too old while it waited for a new start or for its chunk.
            let begins = share.as_ref().is_none_or(Share::has_begun)
                && bars_start(&task.spec.policy, &claim.tally, self.now()).is_none();
            let ran = match begins {
                true => self.runner.attempt(task, start, &mut claim, &permits, window).await,
                false => (Ran::Cancelled, is_in_doubt),
            };
            let was_in_company = match share {
                Some(share) => Box::pin(share.place.leave()).await,
                None => false,
            };
            is_in_doubt = ran.1;
            self.tell_admission(task, claim.tally.since, &mut pass, ran.0, was_in_company).await
        };
        drop(slot);
        has_run.inspect(|tell| tell());
        if let Outcome::Suspended(_) | Outcome::Failed { verdict: Verdict::Snooze(_), .. } = outcome
        {
            source.backlogs.note_a_wait(job.position);
        }
        let settlement = Settlement { message, task, claim, is_in_doubt };
        let fate = self.settler.settle(settlement, outcome, window).await;
        self.leave(pass, permits).await;
        fate
    }

    /// A job that turns out to be a suspect gives everything back, and starts over in isolation.
    async fn take_turn<'a>(
        &'a self,
        source: &Source,
        task: &Task,
        candidate: &Candidate<'a>,
        slot: &mut Option<Slot>,
    ) -> Turn<'a> {
        let (window, mut alone) = (candidate.window, None);
        loop {
            let pass = match self.admission.admit(candidate, alone.take()).await {
                Ok(pass) => pass,
                Err(obstacle) => return self.found_no_room(source, obstacle),
            };
            let permits = match candidate.permits {
                [] => Ok(Vec::new()),
                limits => Box::pin(self.claims.take_permits(&task.id, limits, window)).await,
            };
            let permits = match permits {
                Ok(permits) => permits,
                Err(full) => {
                    pass.leave().await;
                    return self.found_no_room(source, Obstacle::Lock(full.name.clone()));
                }
            };
            if !permits.is_empty() {
                self.admission.forget_place(&task.id);
            }
            let claimed = match self.claims.claim(task, pass.is_alone(), window).await {
                Claimed::Ours(claim) => return Turn::Ours { pass, permits, claim },
                Claimed::NotOurs(obstruction) => Err(obstruction),
                Claimed::Suspect(ready_for) => Ok(ready_for),
            };
            self.leave(pass, permits).await;
            let ready_for = match claimed {
                Ok(ready_for) => ready_for,
                Err(obstruction) => return Turn::NotOurs(obstruction),
            };
            tracing::warn!("the job has crashed workers before, so it waits to run alone");
            // The jobs that it waits for may need the slot, and once it is alone it needs none.
            *slot = None;
            alone = Box::pin(self.admission.isolation.isolate(ready_for, window)).await;
            if alone.is_none() {
                return Turn::NotYet(Obstacle::NotAlone);
            }
        }
    }

    /// What becomes of a job that is claimed and must not start.
    async fn bars(&self, message: &InFlight, task: &Task, claim: &Claim) -> Option<Outcome> {
        if let Some((reason, cause)) = bars_start(&task.spec.policy, &claim.tally, self.now()) {
            return Some(Outcome::Barred(reason, cause));
        }
        match self.members.is_called_off(message).await {
            Ok(true) => claim.renewed.lease.ask_to_stop(),
            Ok(false) => {}
            Err(error) => {
                tracing::warn!(%error, "could not reach the job's batch, so the job waits");
                return Some(Outcome::Released(message.for_a_while(self.runtime()).until));
            }
        }
        claim.renewed.lease.asked_to_stop_at().map(|_| Outcome::Released(self.now()))
    }

    fn found_no_room(&self, source: &Source, obstacle: Obstacle) -> Turn<'_> {
        if let Obstacle::Lock(name) = &obstacle {
            source.backlogs.found_full(&self.claims.lock_id(name));
        }
        Turn::NotYet(obstacle)
    }

    /// The ledger's permits go first, so that the next job here finds them free.
    async fn leave(&self, pass: Pass<'_>, permits: Vec<Permit>) {
        if !permits.is_empty() {
            // The next in line takes longer to come than they take to give back.
            self.pass_on(&permits);
            if pass.has_idled {
                permits.iter().for_each(|it| self.pass_on_unused(&it.limit, it.number, &it.of));
            }
            Box::pin(self.claims.give_back(permits)).await;
        }
        pass.leave().await;
    }

    async fn tell_admission(
        &self,
        task: &Task,
        due_at: Timestamp,
        pass: &mut Pass<'_>,
        ran: Ran,
        was_in_company: bool,
    ) -> Outcome {
        match ran {
            Ran::Succeeded(handover) => {
                pass.succeeded().await;
                Outcome::Succeeded(handover)
            }
            Ran::Failed(error) => {
                let mut verdict = task.spec.policy.classify(&error);
                let time_left =
                    self.now().until(due_at + task.spec.policy.max_age.unwrap_or(FAR_FUTURE));
                let blamed = (!was_in_company).then_some((&task.id, time_left));
                let mut excused =
                    pass.failed(blamed, &verdict).await.map(|wait| (Why::Outage, wait));
                if was_in_company {
                    let wait = match std::mem::replace(&mut verdict, Class::transient().0) {
                        Verdict::Snooze(wait)
                        | Verdict::Transient { retry_after: Some(wait), .. } => wait,
                        _ => AFTER_A_FAILED_CHUNK,
                    };
                    excused = Some((Why::Retry, wait.min(LONGEST_WAIT_IN_COMPANY)));
                }
                Outcome::Failed { excused, error, verdict }
            }
            Ran::Suspended(suspension) => Outcome::Suspended(suspension),
            Ran::Cancelled => Outcome::Released(self.now()),
        }
    }
}
