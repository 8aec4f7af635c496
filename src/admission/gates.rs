//! The one decision on whether a job may start. Pure: the time comes in as an argument.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::breaker::{Circuit, Ticket};
use super::keyed::Keys;
use super::lines::{Lines, Rank};
use super::rate::{Starts, Turn, micros};
use crate::app::{Permits, Registry, Spec};
use crate::base::{Error, Result, Timestamp};
use crate::job::RateLimit;
use crate::ledger::Write;
use crate::message::{RecordId, check_name};

/// All that this process's jobs compete for.
pub(super) struct Gates {
    /// One for each of the registry's jobs.
    pub jobs: Vec<JobGate>,
    pub limits: Vec<Starts>,
    pub lines: Lines,
    pub keys: Keys,
    /// How many of each limit's permits jobs here have, or are asking the ledger for.
    permits: BTreeMap<String, u32>,
}

pub(super) struct JobGate {
    free_places: usize,
    pub circuit: Option<Circuit>,
    pub breaker_id: RecordId,
    /// Positions in [`Gates::limits`], strictest first.
    pub limits: Vec<usize>,
}

/// One job's wish to start, and what its surroundings say at this moment.
#[derive(Clone, Copy)]
pub(super) struct Ask<'a> {
    pub job: usize,
    pub permits: &'a [Permits],
    /// Positions in [`Gates::limits`] of the rate limits for its keys.
    pub keyed: &'a [usize],
    pub has_time: bool,
    pub is_paused: bool,
    /// Whether a suspect has the process.
    pub is_shut_out: bool,
    /// One that is claimed was admitted, but so long ago that it needs a new start under its limits.
    pub rank: Rank,
    /// Whether it has reserved starts since it last met any other obstacle.
    pub has_reserved: bool,
    /// How much longer it will wait here.
    pub patience: Duration,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    NoTime,
    /// A suspect has this process.
    Isolation,
    /// It is a suspect, and could not have this process.
    NotAlone,
    Pause,
    Concurrency(usize),
    Breaker(usize),
    Lock(String),
    Rate(usize),
}

#[derive(Debug, PartialEq)]
pub(super) enum NotYet {
    /// Until something changes, or for this long at most.
    Wait(Obstacle, Option<Duration>),
    /// Only this rate limit stands in the way, and it is time to ask the ledger.
    Reserve(usize),
}

/// What an admitted job has taken.
#[derive(Default)]
pub(super) struct Taken {
    pub ticket: Option<Ticket>,
    /// Each limit's position and the start taken from it, until the job does start.
    pub starts: Vec<(usize, i64)>,
}

/// Both clocks: a breaker is this process's own, and a rate limit is the fleet's.
#[derive(Clone, Copy)]
pub(super) struct Now(pub Instant, pub Timestamp);

impl Gates {
    /// The first obstacle decides. Rate limits come last, since waiting for one reserves starts.
    pub fn decide(&self, ask: &Ask<'_>, now: Now) -> Result<(), NotYet> {
        let (gate, wait) = (&self.jobs[ask.job], |obstacle| Err(NotYet::Wait(obstacle, None)));
        let is_behind = |obstacle: Obstacle| self.lines.has_one_ahead(ask.rank, &obstacle);
        let open_breaker = gate.circuit.as_ref().filter(|circuit| !circuit.admits(now.0));
        let is_full = |permits: &&Permits| {
            self.is_full(permits) || is_behind(Obstacle::Lock(permits.name.clone()))
        };
        if !ask.has_time {
            wait(Obstacle::NoTime)
        } else if !ask.rank.is_unclaimed {
            self.decide_rates(ask, micros(now.1))
        } else if ask.is_paused {
            wait(Obstacle::Pause)
        } else if ask.is_shut_out {
            wait(Obstacle::Isolation)
        } else if gate.free_places == 0 || is_behind(Obstacle::Concurrency(ask.job)) {
            wait(Obstacle::Concurrency(ask.job))
        } else if is_behind(Obstacle::Breaker(ask.job)) {
            wait(Obstacle::Breaker(ask.job))
        } else if let Some(circuit) = open_breaker {
            Err(NotYet::Wait(Obstacle::Breaker(ask.job), circuit.next_look().map(|at| at - now.0)))
        } else if let Some(permits) = ask.permits.iter().find(is_full) {
            wait(Obstacle::Lock(permits.name.clone()))
        } else {
            self.decide_rates(ask, micros(now.1))
        }
    }

    /// Whether the job has failed a probe, and another is waiting for the next. If such jobs had seats,
    /// a few dozen bad ones would fill the slots, and no good one would be received.
    pub fn has_had_its_probe(&self, job: usize, id: &RecordId) -> bool {
        self.jobs[job].circuit.as_ref().is_some_and(|circuit| circuit.doubts(id))
            && self.lines.length(&Obstacle::Breaker(job)) > 0
    }

    pub fn is_full(&self, Permits { name, count }: &Permits) -> bool {
        self.permits.get(name) >= Some(count)
    }

    /// Of several limits the longest wait comes first, so that no start is reserved only to lapse.
    fn decide_rates(&self, ask: &Ask<'_>, now: i64) -> Result<(), NotYet> {
        let latest = now + micros(Timestamp::default() + ask.patience);
        let (mut to_reserve, mut longest) = (None, None);
        for &limit in ask.keyed.iter().chain(&self.jobs[ask.job].limits) {
            let starts = &self.limits[limit];
            if self.lines.has_one_ahead(ask.rank, &Obstacle::Rate(limit)) {
                return Err(NotYet::Wait(Obstacle::Rate(limit), None));
            }
            match starts.turn(now, latest, ask.has_reserved) {
                Turn::Now => {}
                Turn::At(time) => longest = longest.max(Some((time, limit))),
                Turn::Reserve => to_reserve = to_reserve.or(Some(limit)),
            }
        }
        match (longest, to_reserve) {
            (Some((time, limit)), _) => {
                let wait = Duration::from_millis((time - now).unsigned_abs().div_ceil(1000));
                Err(NotYet::Wait(Obstacle::Rate(limit), Some(wait)))
            }
            (None, Some(limit)) => Err(NotYet::Reserve(limit)),
            (None, None) => Ok(()),
        }
    }

    /// Takes all that the job needs. [`Gates::decide`] must have just allowed it.
    pub fn enter(&mut self, ask: &Ask<'_>, now: Now) -> Taken {
        let gate = &mut self.jobs[ask.job];
        let take = |&limit: &usize| (limit, self.limits[limit].take(micros(now.1)));
        let starts = ask.keyed.iter().chain(&gate.limits).map(take).collect();
        let mut taken = Taken { starts, ticket: None };
        if ask.rank.is_unclaimed {
            gate.free_places -= 1;
            taken.ticket = gate.circuit.as_mut().map(|circuit| circuit.enter(now.0));
            for permits in ask.permits {
                *self.permits.entry(permits.name.clone()).or_default() += 1;
            }
        }
        taken
    }

    pub fn leave(&mut self, job: usize, permits: &[Permits], taken: Taken) {
        let gate = &mut self.jobs[job];
        gate.free_places += 1;
        if let Some((circuit, ticket)) = gate.circuit.as_mut().zip(taken.ticket) {
            circuit.leave(ticket);
        }
        for Permits { name, .. } in permits {
            match self.permits.get_mut(name) {
                Some(taken @ 2..) => *taken -= 1,
                _ => drop(self.permits.remove(name)),
            }
        }
        taken.starts.into_iter().for_each(|(limit, start)| self.limits[limit].put_back(start));
        self.lines.wake_fronts();
    }

    /// A reservation is as large as the limit's line.
    pub fn reserve(&mut self, limit: usize, token: String, now: i64, latest: i64) -> Write {
        let wanted = self.lines.length(&Obstacle::Rate(limit)).try_into().unwrap_or(i64::MAX);
        self.limits[limit].reserve(token, wanted, now, latest)
    }

    pub fn give_back(&mut self, limit: usize, now: i64) -> Option<Write> {
        let is_wanted = self.lines.length(&Obstacle::Rate(limit)) > 0;
        if is_wanted { None } else { self.limits[limit].give_back(now) }
    }

    pub fn new(registry: &Registry, now: Instant) -> Result<Self> {
        let mut gates = Self {
            jobs: Vec::new(),
            limits: Vec::new(),
            lines: Lines::default(),
            keys: Keys::default(),
            permits: BTreeMap::new(),
        };
        for spec in registry.jobs.iter().map(|job| &job.spec) {
            let limits = distinct_limits(spec).map(|limit| gates.add(&registry.name, spec, limit));
            let limits = limits.collect::<Result<_>>()?;
            gates.jobs.push(JobGate {
                free_places: spec.concurrency.unwrap_or(usize::MAX),
                circuit: spec.breaker.clone().map(|breaker| Circuit::new(breaker, now)),
                breaker_id: RecordId::of("breaker", &registry.name, spec.name_in_keys()),
                limits,
            });
        }
        Ok(gates)
    }

    /// The position of the limit, which jobs that share its name have in common.
    fn add(&mut self, app: &str, spec: &Spec, limit: RateLimit) -> Result<usize> {
        let id = match &limit.name {
            Some(name) => {
                check_name("rate limit", name).map(|()| RecordId::of("rate", "", name))?
            }
            None => RecordId::of("rate", app, spec.name_in_keys()),
        };
        let Some(known) = self.limits.iter().position(|starts| starts.id == id) else {
            self.limits.push(Starts::new(id, limit));
            return Ok(self.limits.len() - 1);
        };
        (self.limits[known].limit == limit).then_some(known).ok_or_else(|| {
            Error::invalid(format!(
                "job `{}` shares a rate limit's name with another job, but not its settings",
                spec.name
            ))
        })
    }
}

/// Starts are evenly spaced, so of the limits with one name (or none) the strictest keeps them all.
fn distinct_limits(spec: &Spec) -> impl Iterator<Item = RateLimit> + use<> {
    let mut strictest_first = spec.rate_limits.clone();
    strictest_first.sort_by_key(|limit| std::cmp::Reverse(limit.spacing));
    let mut distinct: Vec<RateLimit> = Vec::new();
    for limit in strictest_first {
        match distinct.iter_mut().find(|stricter| stricter.name == limit.name) {
            Some(stricter) => stricter.holds_on_retry_after |= limit.holds_on_retry_after,
            None => distinct.push(limit),
        }
    }
    distinct.into_iter()
}
