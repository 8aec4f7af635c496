//! One job's circuit breaker, within one process. Pure: the time comes in as an argument.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::time::Instant;

use crate::job::Breaker;
use crate::message::RecordId;

/// Among a few jobs and several workers, the same job often has a few probes running by chance.
const FREE_REPEATS: u32 = 10;
/// If more jobs than this have failed probes, it is an outage, and looking for a good one only costs requests.
const MOST_BAD_JOBS: usize = 200;

pub(super) struct Circuit {
    pub breaker: Breaker,
    /// The jobs that have failed since the last success. One job counts once, so it cannot open the
    /// breaker by itself.
    failed: BTreeSet<RecordId>,
    pub last_failed: Option<LastFailed>,
    /// Whether more than one job has failed since the last success.
    has_company: bool,
    probes: FailedProbes,
    /// Whether the latest outcome was a success.
    is_proven: bool,
    pub is_open: bool,
    is_probing: bool,
    running: usize,
    /// When the next probe may go or, while closed but unproven, the next few jobs.
    next_look: Instant,
    started_since_look: usize,
}

#[derive(Clone)]
pub(super) struct LastFailed {
    pub id: RecordId,
    /// The probes that it has failed since, with no other job's failure in between.
    pub repeats: u32,
}

/// Since the last success.
#[derive(Default)]
struct FailedProbes {
    count: usize,
    jobs: BTreeSet<RecordId>,
    rounds: usize,
}

impl FailedProbes {
    /// Gives how many intervals the job must stay away. While the same few jobs take every probe that
    /// grows, until another gets its turn. It never falls, or a newcomer would take several running.
    fn add(&mut self, id: &RecordId) -> u32 {
        self.count += 1;
        self.jobs.insert(id.clone());
        self.rounds = self.rounds.max(self.count / self.jobs.len());
        u32::try_from(self.rounds).unwrap_or(u32::MAX)
    }
}

/// Leave to run, to be given back with [`Circuit::leave`].
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    pub is_probe: bool,
}

impl Circuit {
    pub fn new(breaker: Breaker, now: Instant) -> Self {
        Self {
            breaker,
            failed: BTreeSet::new(),
            last_failed: None,
            has_company: false,
            probes: FailedProbes::default(),
            is_proven: false,
            is_open: false,
            is_probing: false,
            running: 0,
            next_look: now,
            started_since_look: 0,
        }
    }

    pub fn admits(&self, now: Instant) -> bool {
        let looks_again = now >= self.next_look;
        if self.is_open {
            return looks_again && !self.is_probing;
        }
        // Until a job succeeds, start no more than it takes to open. Slow jobs get company in time.
        let under_way = self.running.min(self.started_since_look);
        self.is_proven
            || looks_again
            || under_way + self.failed.len() < self.breaker.threshold as usize
    }

    /// Whether the job may be one of a few bad ones that hold the breaker open.
    pub fn doubts(&self, id: &RecordId) -> bool {
        self.probes.jobs.contains(id) && self.probes.jobs.len() <= MOST_BAD_JOBS
    }

    /// When it will admit a job even if none ends.
    pub fn next_look(&self) -> Option<Instant> {
        (!self.is_probing).then_some(self.next_look)
    }

    pub fn enter(&mut self, now: Instant) -> Ticket {
        if self.is_open {
            self.is_probing = true;
        } else if now >= self.next_look {
            (self.next_look, self.started_since_look) = (now + self.breaker.probe_every, 0);
        }
        self.running += 1;
        self.started_since_look += 1;
        Ticket { is_probe: self.is_open }
    }

    pub fn leave(&mut self, ticket: Ticket) {
        self.running -= 1;
        self.is_probing &= !ticket.is_probe;
    }

    /// Takes the fleet's word: it is open for this much longer or, with `None`, closed.
    pub fn follow(&mut self, until_the_probe: Option<Duration>, now: Instant) {
        if self.is_open || until_the_probe.is_some() {
            match until_the_probe {
                Some(_) => self.failed.clear(),
                None => self.forget_failures(),
            }
            (self.is_open, self.is_proven) = (until_the_probe.is_some(), false);
            self.next_look =
                now + until_the_probe.unwrap_or_default().min(self.breaker.probe_every);
        }
    }

    /// The other side answered, if only to refuse.
    pub fn succeeded(&mut self, ticket: Ticket) {
        // A job that started before the breaker opened is old news.
        if !self.is_open || ticket.is_probe {
            self.forget_failures();
            (self.is_proven, self.is_open) = (true, false);
        }
    }

    fn forget_failures(&mut self) {
        self.failed.clear();
        (self.last_failed, self.has_company, self.probes) = Default::default();
    }

    /// Takes note of the latest failure, here or in the fleet.
    pub fn note(&mut self, latest: LastFailed) {
        self.has_company |= self.last_failed.as_ref().is_some_and(|it| it.id != latest.id);
        self.last_failed = Some(latest);
    }

    /// Gives the time to try again if the failure is put down to the outage, and not to the job.
    /// `time_left` is until the job's age limit.
    ///
    /// A probe is charged if its job seems to be alone: with nobody else to ask, it may be the cause.
    pub fn failed(
        &mut self,
        ticket: Ticket,
        id: &RecordId,
        time_left: Duration,
        now: Instant,
    ) -> Option<Duration> {
        let Breaker { threshold, probe_every, .. } = self.breaker;
        let same = self.last_failed.as_ref().filter(|it| it.id == *id);
        let repeats = same.map_or(0, |it| it.repeats.saturating_add(ticket.is_probe.into()));
        self.note(LastFailed { id: id.clone(), repeats });
        let free_repeats = if self.has_company || threshold > 1 { FREE_REPEATS } else { 0 };
        let was_open = self.is_open;
        self.is_proven = false;
        if !was_open {
            self.failed.insert(id.clone());
            self.is_open = self.failed.len() >= threshold as usize;
        }
        if self.is_open && (ticket.is_probe || !was_open) {
            self.next_look = now + probe_every;
        }
        let intervals = if ticket.is_probe { self.probes.add(id).max(repeats) } else { 1 };
        let wait = probe_every.saturating_mul(intervals).min(time_left / 2).max(probe_every);
        (was_open && !(ticket.is_probe && repeats > free_repeats)).then_some(wait)
    }
}
