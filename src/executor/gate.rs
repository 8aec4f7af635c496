//! What a job must wait for before it is claimed: pauses, its concurrency, its breaker, its rate.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{poll_immediate, select};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::Instant;

use super::breaker::{Circuit, Ticket};
use super::decode::Task;
use super::lock::Turn;
use super::rate::Limiter;
use super::{Disposition, Executor, Held, Window};
use crate::app::Registry;
use crate::base::{Error, Result, unless};
use crate::message::{RecordId, check_name};

/// A message waits in its slot no longer than this, so that SQS's limits are checked now and then.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// How long after its turn under a rate limit a job may still start.
const SLOWEST_CLAIM: Duration = Duration::from_millis(250);

pub(super) struct Gate {
    slots: Option<Semaphore>,
    circuit: Option<Circuit>,
    pub limiter: Option<Arc<Limiter>>,
    /// Lines jobs up, so that each takes its turn as the breaker's probe.
    turnstile: Mutex<()>,
}

#[derive(Default)]
pub(super) struct Pass<'a> {
    _slot: Option<SemaphorePermit<'a>>,
    turn_for_lock: Option<Turn<'a>>,
    pub ticket: Option<Ticket<'a>>,
}

pub(super) fn build(registry: &Registry) -> Result<Vec<Gate>> {
    let mut limiters: BTreeMap<RecordId, Arc<Limiter>> = BTreeMap::new();
    let mut gates = Vec::new();
    for spec in registry.jobs.iter().map(|job| &job.spec) {
        let mut gate = Gate {
            slots: spec.concurrency.map(|jobs| Semaphore::new(jobs.min(Semaphore::MAX_PERMITS))),
            circuit: spec.breaker.clone().map(|breaker| Circuit::new(breaker, spec.name.clone())),
            limiter: None,
            turnstile: Mutex::new(()),
        };
        if let Some(limit) = &spec.rate_limit {
            let id = match &limit.name {
                Some(name) => {
                    check_name("rate limit", name).map(|()| RecordId::of("rate", "", name))?
                }
                None => RecordId::of("rate", &registry.name, spec.name_in_keys()),
            };
            let limiter = limiters
                .entry(id.clone())
                .or_insert_with(|| Arc::new(Limiter::new(id, limit.clone())));
            if limiter.limit != *limit {
                return Err(Error::invalid(format!(
                    "job `{}` shares a rate limit's name with another job, but not its settings",
                    spec.name
                )));
            }
            gate.limiter = Some(limiter.clone());
        }
        gates.push(gate);
    }
    Ok(gates)
}

impl Gate {
    pub fn may_wait(&self) -> bool {
        self.slots.is_some() || self.circuit.is_some() || self.limiter.is_some()
    }

    async fn pass(&self, executor: &Executor) -> Pass<'_> {
        let slot = match &self.slots {
            Some(slots) => slots.acquire().await.ok(),
            None => None,
        };
        let _in_line = self.limiter.as_ref().map(|limiter| limiter.join_line());
        let _turn = self.turnstile.lock().await;
        loop {
            if let Some(circuit) = &self.circuit {
                circuit.ready().await;
            }
            if let Some(limiter) = &self.limiter {
                limiter.take(&executor.services).await;
            }
            // The breaker may have opened during the wait for the rate limit.
            match self.circuit.as_ref().map(Circuit::admit) {
                Some(None) => {}
                ticket => {
                    return Pass { _slot: slot, turn_for_lock: None, ticket: ticket.flatten() };
                }
            }
        }
    }
}

impl Executor {
    pub(super) async fn pass_gate(
        &self,
        task: &Task<'_>,
        window: &Window,
    ) -> Result<Pass<'_>, Disposition> {
        let (gate, source, spec) = (&self.gates[task.position], &task.held.source, &task.job.spec);
        let may_start = || {
            if !window.admits(spec.policy.timeout) {
                Err(Disposition::Postpone(self.now()))
            } else if source.pauses.lock().covers(&spec.name) {
                Err(self.step_aside(task.held))
            } else {
                Ok(())
            }
        };
        may_start()?;
        let turn_for_lock = self.line_up_for_lock(task).await?;
        if !gate.may_wait() {
            return Ok(Pass { turn_for_lock, ..Pass::default() });
        }
        // Waiting in the slot holds polling back, which spends no receives.
        let mut passing = Box::pin(gate.pass(self));
        let mut pass = poll_immediate(&mut passing).await;
        if pass.is_none()
            && let Ok(_seat) = source.waiting_rooms[task.position].try_acquire()
        {
            let (stopping, too_long) =
                (pin!(window.stopping.cancelled()), pin!(tokio::time::sleep(LONGEST_WAIT)));
            pass = unless(select(stopping, too_long), passing).await;
        }
        may_start()?;
        let mut pass = pass.ok_or_else(|| self.step_aside(task.held))?;
        pass.turn_for_lock = turn_for_lock;
        Ok(pass)
    }

    /// Takes a late start again, or the jobs that a slow ledger held up would all begin together.
    pub(super) async fn keep_pace(&self, task: &Task<'_>, passed_at: Instant, window: &Window) {
        if let Some(limiter) = &self.gates[task.position].limiter
            && passed_at.elapsed() > limiter.limit.spacing.max(SLOWEST_CLAIM)
        {
            let _in_line = limiter.join_line();
            unless(window.stopping.cancelled(), Box::pin(limiter.take(&self.services))).await;
        }
    }

    /// Sends a message back for a while: about a second at first, up to a minute as it keeps returning.
    pub(super) fn step_aside(&self, held: &Held) -> Disposition {
        let longest = Duration::from_secs(held.delivery.receive_count.clamp(1, 60).into());
        Disposition::Postpone(self.now() + longest.mul_f64(0.5 + self.runtime().fraction() / 2.0))
    }
}
