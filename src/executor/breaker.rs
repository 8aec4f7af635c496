//! One job's circuit breaker, within one process.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::base::unless;
use crate::job::Breaker;
use crate::message::RecordId;

pub(super) struct Circuit {
    breaker: Breaker,
    job: Arc<str>,
    state: Mutex<State>,
    changed: Notify,
}

struct State {
    /// The jobs that have failed since the last success. One job counts once, so it cannot open the
    /// breaker by itself.
    failed: BTreeSet<RecordId>,
    last_failed: Option<RecordId>,
    /// Whether the latest outcome was a success.
    is_proven: bool,
    is_open: bool,
    is_probing: bool,
    running: usize,
    /// When the next probe may go or, while closed but unproven, the next few jobs.
    next_look: Instant,
    started_since_look: usize,
}

/// Leave to run. Dropping it unreported says nothing about the other side.
pub(super) struct Ticket<'a> {
    circuit: &'a Circuit,
    is_probe: bool,
}

impl Circuit {
    pub fn new(breaker: Breaker, job: Arc<str>) -> Self {
        let state = State {
            failed: BTreeSet::new(),
            last_failed: None,
            is_proven: false,
            is_open: false,
            is_probing: false,
            running: 0,
            next_look: Instant::now(),
            started_since_look: 0,
        };
        Self { breaker, job, state: Mutex::new(state), changed: Notify::new() }
    }

    fn would_admit(&self, state: &State) -> bool {
        let looks_again = Instant::now() >= state.next_look;
        if state.is_open {
            return looks_again && !state.is_probing;
        }
        // Until a job succeeds, start no more than it takes to open. Slow jobs get company in time.
        let under_way = state.running.min(state.started_since_look);
        state.is_proven
            || looks_again
            || under_way + state.failed.len() < self.breaker.threshold as usize
    }

    /// Returns once [`Circuit::admit`] would succeed.
    pub async fn ready(&self) {
        loop {
            let changed = self.changed.notified();
            let next_look = {
                let state = self.state.lock();
                if self.would_admit(&state) {
                    return;
                }
                (!state.is_probing).then_some(state.next_look)
            };
            match next_look {
                Some(time) => drop(unless(tokio::time::sleep_until(time), changed).await),
                None => changed.await,
            }
        }
    }

    pub fn admit(&self) -> Option<Ticket<'_>> {
        let mut state = self.state.lock();
        if !self.would_admit(&state) {
            return None;
        }
        if state.is_open {
            state.is_probing = true;
        } else if Instant::now() >= state.next_look {
            (state.next_look, state.started_since_look) =
                (Instant::now() + self.breaker.probe_every, 0);
        }
        state.running += 1;
        state.started_since_look += 1;
        Some(Ticket { circuit: self, is_probe: state.is_open })
    }
}

impl Ticket<'_> {
    /// The other side answered, if only to refuse.
    pub fn succeeded(self) {
        let mut state = self.circuit.state.lock();
        // A job that started before the breaker opened is old news.
        if state.is_open && !self.is_probe {
            return;
        }
        if state.is_open {
            tracing::info!(job = &*self.circuit.job, "the circuit breaker has closed");
        }
        state.failed.clear();
        (state.last_failed, state.is_proven, state.is_open) = (None, true, false);
    }

    /// Gives the time to try again if the failure is put down to the outage, and not to the job.
    ///
    /// A probe by the job that failed last is charged: with nobody else to ask, it may be the cause.
    pub fn failed(self, id: &RecordId) -> Option<std::time::Duration> {
        let Breaker { threshold, probe_every } = self.circuit.breaker;
        let mut state = self.circuit.state.lock();
        let failed_last = state.last_failed.replace(id.clone()).as_ref() == Some(id);
        let was_open = state.is_open;
        state.is_proven = false;
        if !was_open {
            state.failed.insert(id.clone());
            state.is_open = state.failed.len() >= threshold as usize;
        }
        if state.is_open && !was_open {
            tracing::warn!(job = &*self.circuit.job, "the circuit breaker has opened");
        }
        if state.is_open && (self.is_probe || !was_open) {
            state.next_look = Instant::now() + probe_every;
        }
        (was_open && !(self.is_probe && failed_last)).then_some(probe_every)
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let mut state = self.circuit.state.lock();
        state.running -= 1;
        state.is_probing &= !self.is_probe;
        self.circuit.changed.notify_waiters();
    }
}
