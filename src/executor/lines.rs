//! The driver's steps at the lines in which messages are parked, behind a limit.

use std::time::Duration;

use tokio::time::Instant;

use super::backlog::Contender;
use super::permits::Permit;
use super::task::Task;
use super::{Executor, InFlight, Source};
use crate::admission::{Candidate, Obstacle};
use crate::app::Permits;
use crate::base::Timestamp;
use crate::ledger::{Line, WaitsFor};
use crate::message::RecordId;
use crate::protocol::fate::{Fate, Wait, Why};

/// From a producer's own time on a message to SQS's.
const SENDING_TAKES: Duration = Duration::from_millis(250);

impl Executor {
    /// The job's presence at those of its rate limits that have lines.
    pub(super) fn contend(&self, source: &Source, candidate: &Candidate<'_>) -> Option<Contender> {
        source.backlogs.contend(|| {
            self.admission.rate_limits(candidate).into_iter().map(|position| {
                let (id, spacing) = self.admission.rate_limit(position);
                (id, if candidate.keyed.contains(&position) { spacing } else { Duration::ZERO })
            })
        })
    }

    /// Earns the next in each permit's line its release.
    pub(super) fn pass_on(&self, permits: &[Permit]) {
        for Permit { limit, number, of, .. } in permits {
            self.pass_on_lane(limit, *number, of);
        }
    }

    /// Where several queues have a line, they take turns.
    fn pass_on_lane(&self, limit: &RecordId, lane: u32, of: &Permits) {
        let mut lines = Vec::from_iter(self.backlogs.lock().iter().cloned());
        lines.retain(|backlogs| backlogs.has_a_line(limit));
        if let Some(backlogs) = lines.get(self.runtime().below(lines.len() as u32) as usize) {
            let is_awaited = self.admission.has_a_waiter_at(&Obstacle::Lock(of.name.clone()));
            backlogs.pass_on(limit, lane, of.count, is_awaited);
        }
    }

    /// For a job that a rate limit holds back.
    pub(super) fn forgo(&self, job: &RecordId, permits: &[Permits]) {
        for of in permits.iter().filter(|of| !self.admission.is_full(of)) {
            self.pass_on_unused(&self.claims.lock_id(&of.name), job.lane(of.count), of);
        }
    }

    /// A job with no rate limit could be using the permit. Any other would only be turned away again.
    pub(super) fn pass_on_unused(&self, limit: &RecordId, lane: u32, of: &Permits) {
        if self.backlogs.lock().iter().any(|backlogs| backlogs.has_an_unpaced_job(limit)) {
            self.pass_on_lane(limit, lane, of);
        }
    }

    /// Where one key's limit has a line that the job can join, and has not released it for this turn.
    /// Otherwise newcomers, or jobs that keep snoozing, would take every turn.
    pub(super) async fn line_that_it_would_jump(
        &self,
        message: &InFlight,
        task: &Task,
        candidate: &Candidate<'_>,
    ) -> Option<Obstacle> {
        let locks = candidate.permits.iter().map(|permits| Obstacle::Lock(permits.name.clone()));
        let mut obstacles = locks.chain(candidate.keyed.iter().copied().map(Obstacle::Rate));
        let backlogs = &message.source.backlogs;
        let obstacle = obstacles.find(|obstacle| {
            // If new jobs queued behind a drained line, a trickle would keep it going for ever. Any
            // others could take every turn from the last job that it released.
            let may_pass = matches!(obstacle, Obstacle::Lock(_)) && is_new(message, task);
            self.limit_at(obstacle).is_some_and(|limit| {
                backlogs.has_a_line(&limit) && !(may_pass && backlogs.is_drained(&limit))
            })
        })?;
        let (now, age) = (self.now(), Some(task.arrival.age(&task.spec)));
        let fate = Wait { why: Why::Line, until: now, age }
            .fate(&message.bounds_to_park(task.is_only_job), now);
        matches!(fate, Fate::Park(_)).then_some(())?;
        let is_back_from_a_wait = async || {
            (task.arrival.was_received_before || backlogs.has_waited(candidate.job))
                && Box::pin(self.last_due_at(task)).await + SENDING_TAKES > message.delivery.sent_at
        };
        (!was_sent_again(message, task) || is_back_from_a_wait().await).then_some(obstacle)
    }

    /// Only a worker that keeps running can tend a line.
    pub(super) fn long_line_at(
        &self,
        obstacle: &Obstacle,
        message: &InFlight,
    ) -> Option<(WaitsFor, RecordId)> {
        let (source, receives) = (&message.source, message.delivery.receive_count);
        let why = match obstacle {
            Obstacle::Lock(_) => WaitsFor::Lock,
            Obstacle::Rate(_) => WaitsFor::RateLimit,
            _ => return None,
        };
        let limit = self.limit_at(obstacle)?;
        (source.is_woken_here() && source.backlogs.is_long(&limit, receives))
            .then_some((why, limit))
    }

    /// The line's entry comes first, or nothing would lead a worker to the message.
    pub(super) async fn join_line(
        &self,
        message: &InFlight,
        task: &Task,
        (why, name): (WaitsFor, RecordId),
        permits: u32,
        is_paced: bool,
    ) -> Fate {
        let backlog = message.source.backlogs.know(&name);
        if backlog.state.lock().needs_touch() {
            let (sent, touch) =
                (Instant::now(), Line::touch(&task.arrival.queue, &name, self.now()));
            match self.services.ledger.write(touch).await {
                Ok(_) => backlog.state.lock().touched_at = Some(sent),
                Err(error) => return self.parking.not_parked(message, &error),
            }
        }
        let identity = (task.id.clone(), task.names(), task.hash.clone());
        let due_at = match is_new(message, task) {
            true => task.arrival.due_at,
            false => self.last_due_at(task).await,
        };
        let fate = self.parking.park(message, identity, (why, Some(name)), due_at).await;
        let mut state = backlog.state.lock();
        (state.is_empty, state.is_drained, state.joined_at) = (false, false, Some(Instant::now()));
        state.permits = permits;
        if !is_paced {
            state.unpaced_joined_at = state.joined_at;
        }
        fate
    }

    /// A job can snooze, sleep or wait without end, so each time it goes behind those that were due
    /// before. A retry keeps its place, since its attempts run out.
    async fn last_due_at(&self, task: &Task) -> Timestamp {
        let record = self.glance_at_record(task).await.filter(|it| it.has_woken(self.now()));
        task.arrival.due_at.max(record.map(|it| it.not_before).unwrap_or_default())
    }
}

fn is_new(message: &InFlight, task: &Task) -> bool {
    !task.arrival.was_received_before && !was_sent_again(message, task)
}

/// As it is when a line releases it, or a parked wait ends.
fn was_sent_again(message: &InFlight, task: &Task) -> bool {
    message.delivery.sent_at > task.arrival.due_at + SENDING_TAKES
}
