//! One job's wait in the worker, from its first obstacle until it starts or gives up.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, SemaphorePermit};
use tokio::time::{Instant, sleep_until};

use super::gates::{NotYet, Now};
use super::lines::Rank;
use super::rate::{LOOKAHEAD, micros};
use super::{Admission, Candidate, Obstacle, Pass, Presence};
use crate::base::{Timestamp, unless};

/// A job with a seat waits no longer than this, so that its message's bounds are checked now and then.
const SEATED_WAIT: Duration = Duration::from_secs(60);
/// Long enough for a burst of short jobs on one lock, too short for them to clog the pool.
const MOMENT: Duration = Duration::from_secs(1);
/// For a job that others wait on: one that is claimed already, or that has the process to itself.
const URGENT_WAIT: Duration = Duration::from_secs(10);
/// A job that has left the front of a line this often is losing each thing while it waits for the
/// other. From then on it keeps its places through short waits.
const MOVES_BEFORE_STARVING: u32 = 4;
/// Longer than it takes to reserve a start that is free.
const IDLING: Duration = Duration::from_millis(100);
/// Its patience depends on its line and its obstacle on its patience, which could go round for ever.
const MOST_MOVES_AT_ONCE: u32 = 8;

pub(super) struct Waiter<'a, 'b> {
    admission: &'a Admission,
    candidate: &'b Candidate<'a>,
    rank: Rank,
    is_urgent: bool,
    began: Instant,
    wake: Arc<Notify>,
    seat: Option<SemaphorePermit<'a>>,
    seat_at_lock: Option<SemaphorePermit<'a>>,
    /// The lines that it is in. It joined the last, which is its obstacle, at `moved_at`.
    lines: Vec<Obstacle>,
    moved_at: Instant,
    moves: u32,
    /// In its obstacle's line, at its last look.
    is_first: bool,
    has_reserved: bool,
}

impl<'a, 'b> Waiter<'a, 'b> {
    pub fn new(admission: &'a Admission, candidate: &'b Candidate<'a>, is_claimed: bool) -> Self {
        let mut gates = admission.gates.lock();
        let may_sit = !gates.has_had_its_probe(candidate.job, candidate.id);
        Self {
            admission,
            candidate,
            rank: gates.lines.next_rank(is_claimed, candidate.id),
            is_urgent: is_claimed,
            began: Instant::now(),
            wake: Arc::default(),
            seat: candidate.seats.try_acquire().ok().filter(|_| may_sit),
            seat_at_lock: None,
            lines: Vec::new(),
            moved_at: Instant::now(),
            moves: 0,
            is_first: true,
            has_reserved: false,
        }
    }

    /// Decides again at each change, until the job has its pass or should wait in SQS instead.
    pub async fn wait(mut self, mut alone: Option<Presence<'a>>) -> Result<Pass<'a>, Obstacle> {
        let (admission, candidate) = (self.admission, self.candidate);
        self.is_urgent |= alone.is_some();
        let (mut moves_at_once, mut has_forgone) = (0, !self.rank.is_unclaimed);
        loop {
            let asked = admission.try_admit(
                candidate,
                &mut alone,
                self.rank,
                self.has_reserved,
                self.patience(),
            );
            let (obstacle, pause, reserves) = match asked {
                Ok(mut pass) => {
                    let was_at_a_rate = matches!(self.lines.last(), Some(Obstacle::Rate(_)));
                    pass.has_idled =
                        was_at_a_rate && !has_forgone && self.moved_at.elapsed() >= IDLING;
                    return Ok(pass);
                }
                Err(NotYet::Reserve(limit)) => (Obstacle::Rate(limit), None, Some(limit)),
                Err(NotYet::Wait(obstacle, pause)) => (obstacle, pause, None),
            };
            match obstacle {
                // Time that ran out in a line would run out there again.
                Obstacle::NoTime => return Err(self.lines.last().cloned().unwrap_or(obstacle)),
                Obstacle::Pause | Obstacle::Isolation => return Err(obstacle),
                _ => {}
            }
            let is_short = match obstacle {
                Obstacle::Rate(_) => {
                    pause.is_none_or(|it| micros(Timestamp::default() + it) <= LOOKAHEAD)
                }
                _ => matches!(obstacle, Obstacle::Lock(_)),
            };
            let has_moved = self.stand_at(&obstacle);
            self.is_first = !self.is_behind(&obstacle);
            // Behind another at a rate limit, its turn may be any way off.
            let ends_soon = is_short && (self.is_first || matches!(obstacle, Obstacle::Lock(_)));
            let is_at_a_rate = matches!(obstacle, Obstacle::Rate(_));
            // Its permits may be taken when its start comes. It must not be last again when they are free.
            if has_moved && is_at_a_rate && self.rank.is_unclaimed && !candidate.permits.is_empty()
            {
                admission.gates.lock().lines.keep_place(candidate.id, self.rank);
            }
            // One that is about to start passes no permit on, or it might never find both free together.
            if is_at_a_rate && !ends_soon && !std::mem::replace(&mut has_forgone, true) {
                (candidate.forgoes_permits)();
            }
            if reserves.is_none() && !(ends_soon && self.moves >= MOVES_BEFORE_STARVING) {
                self.leave_lines(1);
            }
            self.has_reserved &= is_short;
            let patience = self.patience();
            moves_at_once = if has_moved { moves_at_once + 1 } else { 0 };
            if moves_at_once > MOST_MOVES_AT_ONCE {
                return Err(obstacle);
            } else if has_moved {
                // Its patience is now this line's, so it decides again.
                if !is_short {
                    admission.give_back(candidate).await;
                }
            } else if patience.is_zero() || (!self.is_seated() && pause > Some(patience)) {
                return Err(obstacle);
            } else if let Some(limit) = reserves {
                self.reserve(limit, patience).await;
            } else {
                let until =
                    sleep_until(Instant::now() + pause.map_or(patience, |it| it.min(patience)));
                unless(candidate.window.stopping.cancelled(), unless(until, self.wake.notified()))
                    .await;
            }
        }
    }

    /// One key's jobs have no seats, or they would fill the slots that other keys' jobs could use.
    fn is_seated(&self) -> bool {
        self.seat.is_some() && !self.lines.last().is_some_and(|line| self.is_by_key(line))
    }

    fn is_by_key(&self, obstacle: &Obstacle) -> bool {
        match obstacle {
            Obstacle::Rate(limit) => self.candidate.keyed.contains(limit),
            obstacle => matches!(obstacle, Obstacle::Lock(_)),
        }
    }

    fn is_behind(&self, line: &Obstacle) -> bool {
        self.admission.gates.lock().lines.has_one_ahead(self.rank, line)
    }

    fn patience(&self) -> Duration {
        let give_up_at = match self.lines.last() {
            _ if self.is_urgent => self.began + URGENT_WAIT,
            Some(Obstacle::Lock(_)) if self.seat_at_lock.is_none() => self.began,
            Some(Obstacle::Lock(_)) => (self.moved_at + MOMENT).min(self.began + SEATED_WAIT),
            _ if self.is_seated() => self.began + SEATED_WAIT,
            // With no seat, only the front of a line may wait: it is the one that moves the line on.
            Some(line) if self.seat_at_lock.is_none() && self.is_behind(line) => self.began,
            _ => (self.moved_at + MOMENT).min(self.began + MOMENT * 2),
        };
        let last_moment = self.candidate.last_moment(!self.rank.is_unclaimed);
        last_moment
            .map_or(give_up_at, |last| last.min(give_up_at))
            .saturating_duration_since(Instant::now())
    }

    /// Says whether that is a move.
    fn stand_at(&mut self, obstacle: &Obstacle) -> bool {
        if self.lines.last() == Some(obstacle) {
            return false;
        }
        self.admission.gates.lock().lines.join(obstacle.clone(), self.rank, self.wake.clone());
        self.lines.retain(|line| line != obstacle);
        self.lines.push(obstacle.clone());
        (self.moved_at, self.moves, self.seat_at_lock) =
            (Instant::now(), self.moves + u32::from(self.is_first), None);
        if self.is_by_key(obstacle) {
            self.seat_at_lock = self.candidate.seats_at_locks.try_acquire().ok();
        }
        true
    }

    fn leave_lines(&mut self, all_but_the_last: usize) {
        let (lines, count) =
            (&mut self.admission.gates.lock().lines, self.lines.len() - all_but_the_last);
        self.lines.drain(..count).for_each(|line| lines.leave(&line, self.rank));
    }

    /// One try, which is never abandoned: a block that we did not know of could not be given back.
    async fn reserve(&mut self, limit: usize, patience: Duration) {
        let (Admission { gates, services, .. }, Now(_, now)) =
            (self.admission, self.admission.now());
        let write = gates.lock().reserve(
            limit,
            services.runtime.token(),
            micros(now),
            micros(now + patience),
        );
        let id = write.id.clone();
        let written = services.ledger.write(write).await;
        if let Err(error) = &written {
            tracing::warn!(%error, "cannot reserve starts under the rate limit");
        }
        let now = services.runtime.now();
        let first_start = {
            let mut gates = gates.lock();
            gates.lines.wake_fronts();
            let starts = &mut gates.limits[limit];
            starts.learn(written.as_ref().ok(), micros(now));
            starts.first_reserved().filter(|_| starts.limit.holds_on_retry_after)
        };
        self.has_reserved = true;
        // Another worker may be told to wait between now and then.
        if let Some(start) = first_start.filter(|start| *start > micros(now)) {
            self.leave_lines(1);
            let until = tokio::time::sleep(now.until(Timestamp::from(start / 1000)));
            unless(self.candidate.window.stopping.cancelled(), until).await;
            if let Ok(Some(item)) = services.ledger.store.read(&id).await {
                gates.lock().limits[limit].see_retry_after(&item);
            }
        }
    }
}

impl Drop for Waiter<'_, '_> {
    fn drop(&mut self) {
        self.leave_lines(0);
    }
}
