//! Whether a job may start now: the time left, pauses, isolation, its concurrency, its breaker, its
//! permits and its rate limits.
//!
//! A job is admitted whole or not at all. While it waits it has nothing that another job could use,
//! and what it took and did not use is given back.

mod breaker;
mod gates;
mod isolation;
mod keyed;
mod lines;
mod rate;
mod shared_breaker;
#[cfg(test)]
mod tests;
mod waiter;
mod window;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub(crate) use gates::Obstacle;
pub(crate) use isolation::{Isolation, Presence};
pub(crate) use rate::next_start;
pub(crate) use window::{Deadline, Window};

use self::gates::{Ask, Gates, NotYet, Now, Taken};
use self::lines::Rank;
use self::rate::micros;
use self::waiter::Waiter;
use crate::app::{Permits, Registry, Services, Spec};
use crate::base::{Result, Timestamp};
use crate::job::Verdict;
use crate::ledger::{Pauses, Write};
use crate::message::RecordId;

/// How long after its turn under a rate limit a job may still start.
const SLOWEST_CLAIM: Duration = Duration::from_millis(250);

pub(crate) struct Admission {
    pub isolation: Isolation,
    app: String,
    services: Arc<Services>,
    gates: Mutex<Gates>,
}

/// A job that wants to start.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    /// Its position in the registry.
    pub job: usize,
    pub spec: &'a Spec,
    pub id: &'a RecordId,
    pub permits: &'a [Permits],
    /// Is told if a rate limit will keep the job from its permits for some time.
    pub forgoes_permits: &'a (dyn Fn() + Sync),
    /// The positions of the rate limits for its keys.
    pub keyed: &'a [usize],
    pub pauses: &'a Mutex<Pauses>,
    /// How many like it may wait in their slots. That holds polling back, which spends no receives.
    pub seats: &'a Semaphore,
    /// The same for jobs that wait at any lock or limit by key.
    pub seats_at_locks: &'a Semaphore,
    pub window: &'a Window,
}

/// All that an admitted job needs of this process. End it with [`Pass::leave`].
pub(crate) struct Pass<'a> {
    admission: &'a Admission,
    candidate: Candidate<'a>,
    /// `None` for the pass that only renews another's starts.
    presence: Option<Presence<'a>>,
    taken: Taken,
    /// What it moved a shared breaker's next probe to, until the job's outcome is known.
    next_probe: Option<Timestamp>,
    at: Instant,
    /// Whether its permits stood idle while it waited to be the next to start.
    pub has_idled: bool,
}

impl Candidate<'_> {
    fn last_moment(&self, is_claimed: bool) -> Option<Instant> {
        let (deadline, timeout) = (self.window.deadline?, self.spec.policy.timeout);
        Some(if is_claimed {
            deadline.last_start(timeout)
        } else {
            deadline.last_admission(timeout)
        })
    }
}

impl Admission {
    pub fn new(registry: &Registry, services: Arc<Services>) -> Result<Self> {
        let gates = Mutex::new(Gates::new(registry, Instant::now())?);
        Ok(Self { isolation: Isolation::new(), app: registry.name.clone(), services, gates })
    }

    /// Waits here for a short while if it must. An obstacle means that the job should wait in SQS.
    pub async fn admit<'a>(
        &'a self,
        candidate: &Candidate<'a>,
        mut alone: Option<Presence<'a>>,
    ) -> Result<Pass<'a>, Obstacle> {
        let at_once = self.try_admit(candidate, &mut alone, Rank::NEWCOMER, false, Duration::ZERO);
        // Boxed, so that the wait does not enlarge every delivery's future.
        let wait = || {
            Box::pin(async {
                let admitted = Waiter::new(self, candidate, false).wait(alone).await;
                if admitted.is_err() {
                    self.give_back(candidate).await;
                }
                admitted
            })
        };
        let mut pass = match at_once {
            Ok(pass) => pass,
            Err(_) => wait().await?,
        };
        if pass.may_go().await {
            return Ok(pass);
        }
        Box::pin(pass.leave()).await;
        Err(Obstacle::Breaker(candidate.job))
    }

    /// The limit's id, and the time between its starts.
    pub fn rate_limit(&self, position: usize) -> (RecordId, Duration) {
        let starts = &self.gates.lock().limits[position];
        (starts.id.clone(), starts.limit.spacing)
    }

    /// The positions of all the job's rate limits.
    pub fn rate_limits(&self, candidate: &Candidate<'_>) -> Vec<usize> {
        [candidate.keyed, &self.gates.lock().jobs[candidate.job].limits].concat()
    }

    /// What jobs here are waiting at, but for locks, where none waits for more than a moment.
    pub fn obstacles(&self) -> Vec<Obstacle> {
        let lasts = |obstacle: &&Obstacle| !matches!(obstacle, Obstacle::Lock(_));
        self.gates.lock().lines.obstacles().filter(lasts).cloned().collect()
    }

    pub fn has_a_waiter_at(&self, obstacle: &Obstacle) -> bool {
        self.gates.lock().lines.length(obstacle) > 0
    }

    /// Whether jobs here have all of these permits.
    pub fn is_full(&self, permits: &Permits) -> bool {
        self.gates.lock().is_full(permits)
    }

    /// The job has its permits, so if it comes again it is a newcomer.
    pub fn forget_place(&self, job: &RecordId) {
        self.gates.lock().lines.forget_place(job);
    }

    fn now(&self) -> Now {
        Now(Instant::now(), self.services.runtime.now())
    }

    fn try_admit<'a>(
        &'a self,
        candidate: &Candidate<'a>,
        alone: &mut Option<Presence<'a>>,
        rank: Rank,
        has_reserved: bool,
        patience: Duration,
    ) -> Result<Pass<'a>, NotYet> {
        let is_claimed = !rank.is_unclaimed;
        let (now, needs_company) = (self.now(), alone.is_none() && !is_claimed);
        let shared = needs_company.then(|| self.isolation.share()).flatten();
        let ask = Ask {
            job: candidate.job,
            permits: candidate.permits,
            keyed: candidate.keyed,
            has_time: !candidate.window.stopping.is_cancelled()
                && candidate.last_moment(is_claimed).is_none_or(|last| now.0 <= last),
            is_paused: candidate.spec.is_paused(&candidate.pauses.lock()),
            is_shut_out: needs_company && shared.is_none(),
            rank,
            has_reserved,
            patience,
        };
        let mut gates = self.gates.lock();
        gates.decide(&ask, now)?;
        let (taken, presence) = (gates.enter(&ask, now), alone.take().or(shared));
        Ok(Pass {
            admission: self,
            candidate: *candidate,
            presence,
            taken,
            next_probe: None,
            at: now.0,
            has_idled: false,
        })
    }

    /// Returns to the fleet the starts under this job's limits that nothing here is waiting for.
    async fn give_back(&self, candidate: &Candidate<'_>) {
        for limit in self.rate_limits(candidate) {
            let write = self.gates.lock().give_back(limit, micros(self.now().1));
            if let Some(write) = write {
                self.tell_the_fleet(write, "could not give back unused starts").await;
                self.gates.lock().limits[limit].given_back();
                self.gates.lock().lines.wake_fronts();
            }
        }
    }

    /// Makes one job's `Retry-After` stop every job under those of its limits that ask for that.
    async fn obey_retry_after(&self, candidate: &Candidate<'_>, wait: Duration) {
        for limit in self.rate_limits(candidate) {
            let writes = self.gates.lock().limits[limit].obey_retry_after(wait, self.now().1);
            for write in writes {
                self.tell_the_fleet(write, "could not pass a Retry-After on to other workers")
                    .await;
            }
        }
    }

    async fn tell_the_fleet(&self, write: Write, failure: &str) {
        if let Err(error) = Box::pin(self.services.ledger.write(write)).await {
            tracing::warn!(%error, "{failure}");
        }
    }
}

impl Pass<'_> {
    pub fn is_alone(&self) -> bool {
        self.presence.as_ref().is_some_and(Presence::is_alone)
    }

    /// Whether its breaker has opened since it was admitted.
    pub fn has_met_an_outage(&self) -> bool {
        let is_open = || {
            self.admission.gates.lock().jobs[self.candidate.job]
                .circuit
                .as_ref()
                .is_some_and(|it| it.is_open)
        };
        self.taken.ticket.is_some_and(|ticket| !ticket.is_probe && is_open())
    }

    /// Uses the job's starts, or says that it may not start after all. If its claim was slow it
    /// takes new ones, or the jobs that a slow ledger held up would all begin together.
    pub async fn start(&mut self) -> Result<(), Obstacle> {
        let is_late = |(limit, _): &(usize, i64)| {
            let spacing = self.admission.gates.lock().limits[*limit].limit.spacing;
            self.at.elapsed() > spacing.max(SLOWEST_CLAIM)
        };
        if std::mem::take(&mut self.taken.starts).iter().any(is_late) {
            Box::pin(Waiter::new(self.admission, &self.candidate, true).wait(None)).await?;
        }
        Ok(())
    }

    /// Tells the breaker that the other side answered.
    pub async fn succeeded(&mut self) {
        self.with_circuit(breaker::Circuit::succeeded).await;
    }

    /// Tells the breaker and the rate limits of a failure. Gives the wait if the breaker puts it down
    /// to an outage. `blamed` is the job, and the time until its age limit. A whole chunk's failure has
    /// none: one job may be the cause, so the breaker is not told.
    pub async fn failed(
        &mut self,
        blamed: Option<(&RecordId, Duration)>,
        verdict: &Verdict,
    ) -> Option<Duration> {
        let retry_after = match verdict {
            Verdict::Transient { retry_after, .. } => *retry_after,
            Verdict::Permanent => {
                self.succeeded().await;
                return None;
            }
            Verdict::Snooze(_) | Verdict::Dead(_) => return None,
        };
        let excused = match blamed {
            Some((id, left)) => {
                self.with_circuit(|it, ticket| it.failed(ticket, id, left, Instant::now())).await
            }
            None => None,
        };
        if let Some(wait) = retry_after {
            self.admission.obey_retry_after(&self.candidate, wait).await;
        }
        excused.flatten().map(|wait| wait.max(retry_after.unwrap_or_default()))
    }

    async fn with_circuit<T>(
        &mut self,
        tell: impl FnOnce(&mut breaker::Circuit, breaker::Ticket) -> T,
    ) -> Option<T> {
        let (ticket, job) = (self.taken.ticket?, &*self.candidate.spec.name);
        self.next_probe = None;
        let (was_open, answer, is_open, last_failed) = {
            let mut gates = self.admission.gates.lock();
            gates.lines.wake_fronts();
            let circuit = gates.jobs[self.candidate.job].circuit.as_mut()?;
            (circuit.is_open, tell(circuit, ticket), circuit.is_open, circuit.last_failed.clone())
        };
        match (was_open, is_open) {
            (false, true) => tracing::warn!(job, "the circuit breaker has opened"),
            (true, false) => tracing::info!(job, "the circuit breaker has closed"),
            _ => {}
        }
        if was_open != is_open || ticket.is_probe {
            let last_failed = last_failed.filter(|_| is_open);
            Box::pin(self.admission.share_breaker(self.candidate.job, last_failed)).await;
        }
        Some(answer)
    }

    /// Gives back all that the job took, and to the fleet any starts or probe that it did not use.
    pub async fn leave(self) {
        if let Some(next_probe) = self.next_probe {
            Box::pin(self.admission.give_back_probe(self.candidate.job, next_probe)).await;
        }
        let (admission, candidate, has_starts) =
            (self.admission, self.candidate, !self.taken.starts.is_empty());
        drop(self);
        if has_starts {
            Box::pin(admission.give_back(&candidate)).await;
        }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        let Candidate { job, permits, .. } = self.candidate;
        if self.presence.is_some() {
            self.admission.gates.lock().leave(job, permits, std::mem::take(&mut self.taken));
        }
    }
}
