//! Running the handler, and stopping it in time.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::Instrument;

use super::claim::Claim;
use super::decode::Task;
use super::keeper::Leased;
use super::{Executor, Window, report};
use crate::app::{Attempt, Handover, Run, Start};
use crate::base::text::panic_message;
use crate::job::{JobError, Panicked, Reason, TimedOut};

/// How an attempt ended.
pub(super) enum Stop {
    Succeeded(Handover),
    Failed(JobError),
    /// By a shutdown, or for want of a renewal.
    Cancelled,
    /// The job had no right to start.
    Barred(Reason, String),
}

impl Executor {
    pub(super) async fn attempt(
        &self,
        task: &Task<'_>,
        start: Start,
        claim: &mut Claim<'_>,
        lock: Option<&Leased>,
        window: &Window,
    ) -> Stop {
        let (policy, now, started) = (&task.job.spec.policy, self.now(), Instant::now());
        if let Some((reason, cause)) = policy.bars_start(&claim.tally, now) {
            return Stop::Barred(reason, cause);
        }
        if !window.still_admits(policy.timeout)
            || !claim.lease.is_safe()
            || lock.is_some_and(|lock| !lock.is_safe())
        {
            return Stop::Cancelled;
        }
        let time_left = window
            .deadline
            .map_or(Duration::MAX, |deadline| deadline.at.saturating_duration_since(started));
        let timeout = policy.timeout.min(time_left);
        let attempt = Attempt {
            job: task.job.spec.name.clone(),
            key: task.key.clone(),
            owner: claim.lease.owner.clone(),
            number: claim.tally.attempts().saturating_add(1),
            deadline: now + timeout,
            message: task.message.clone(),
            stopping: window.stopping.child_token(),
        };
        report::started(task, &claim.tally, now);
        let run = Run::new(attempt, std::mem::take(&mut claim.steps), self.services.clone());
        let handler = AssertUnwindSafe(self.registry.wrap(start, run.clone())).catch_unwind();
        let (cancel, cancelled) = oneshot::channel::<()>();
        let until_cancelled = async move {
            tokio::select! {
                biased;
                _ = cancelled => None,
                outcome = handler => Some(outcome),
            }
        };
        let mut stopped = self.runtime().on_handlers(until_cancelled.in_current_span());
        let lock_ended = async {
            match lock {
                Some(lock) => lock.ended().await,
                None => std::future::pending().await,
            }
        };
        let (outcome, interruption) = tokio::select! {
            biased;
            outcome = &mut stopped => (Some(outcome), Stop::Cancelled),
            () = claim.lease.ended() => (None, Stop::Cancelled),
            () = lock_ended => (None, Stop::Cancelled),
            () = tokio::time::sleep_until(started + timeout) => (None, Stop::Failed(TimedOut(timeout).into())),
            () = window.cancelling.cancelled() => (None, Stop::Cancelled),
        };
        let outcome = match outcome {
            Some(outcome) => outcome,
            None => {
                drop(cancel);
                run.attempt.stopping.cancel();
                self.wait_for_cancelled(stopped).await
            }
        };
        report::ran_for(task, started.elapsed());
        let handover = run.finish().await;
        match outcome {
            Ok(Some(Ok(Ok(())))) => Stop::Succeeded(handover),
            Ok(Some(Ok(Err(error)))) => Stop::Failed(error),
            Ok(Some(Err(panic))) => Stop::Failed(Panicked(panic_message(&*panic)).into()),
            Ok(None) | Err(_) => interruption,
        }
    }

    /// A handler that is blocking its thread runs on, so the lease is kept until it stops.
    async fn wait_for_cancelled<F: Future + Unpin>(&self, mut stopped: F) -> F::Output {
        if let Ok(outcome) = tokio::time::timeout(self.lease, &mut stopped).await {
            return outcome;
        }
        tracing::error!("the handler was cancelled but has not stopped; it is blocking its thread");
        self.stuck_handlers.fetch_add(1, Ordering::Relaxed);
        let outcome = stopped.await;
        self.stuck_handlers.fetch_sub(1, Ordering::Relaxed);
        outcome
    }
}
