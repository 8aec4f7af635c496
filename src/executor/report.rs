//! Logs, spans and metrics. Labels come only from the app and its settings, never from a message.

use std::time::Duration;

use metrics::{counter, histogram};
use tracing::Span;

use super::decode::Task;
use crate::base::Timestamp;
use crate::job::{Reason, Ruling, Tally};
use crate::ledger::{Ending, State};

pub(super) fn job_span(task: &Task<'_>) -> Span {
    tracing::info_span!(
        "job",
        job = &*task.job.spec.name,
        key = task.key.as_str(),
        queue = task.message.queue(),
        message_id = task.message.id(),
        attempt = tracing::field::Empty,
    )
}

pub(super) fn started(task: &Task<'_>, tally: &Tally, now: Timestamp) {
    Span::current().record("attempt", tally.attempts().saturating_add(1));
    if tally.starts == 1 {
        let waited = tally.since.until(now);
        histogram!("steadfast_queue_latency_seconds", "job" => task.job.spec.name.clone(), "queue" => task.held.source.name.clone()).record(waited);
    }
}

pub(super) fn ran_for(task: &Task<'_>, duration: Duration) {
    histogram!("steadfast_job_duration_seconds", "job" => task.job.spec.name.clone(), "queue" => task.held.source.name.clone()).record(duration);
}

pub(super) fn done(task: &Task<'_>) {
    tracing::debug!("done");
    count(task, "done");
}

pub(super) fn waiting(task: &Task<'_>, ruling: Ruling, wait: Duration, error: &str) {
    if let Ruling::Snooze(_) = ruling {
        tracing::debug!(?wait, "snoozed");
        count(task, "snoozed");
    } else {
        tracing::warn!(error, ?wait, "failed; it will be retried");
        count(task, "retried");
    }
}

pub(super) fn released(task: &Task<'_>) {
    tracing::info!("released, at no cost in attempts");
    count(task, "released");
}

fn count(task: &Task<'_>, outcome: &'static str) {
    let (job, queue) = (task.job.spec.name.clone(), task.held.source.name.clone());
    counter!("steadfast_jobs_total", "job" => job, "queue" => queue, "outcome" => outcome, "reason" => "none").increment(1);
}

pub(super) fn ended(message_id: &str, state: State, ending: &Ending, attempts: u32) {
    let Ending { job, key, queue, reason, error, .. } = ending;
    let error = if *reason == Reason::Undecodable { without_values(error) } else { error.clone() };
    let reason = reason.as_str();
    if state == State::Dead {
        tracing::error!(job, key, queue, message_id, reason, attempts, error, "dead");
    } else {
        tracing::warn!(job, key, queue, message_id, reason, attempts, error, "discarded");
    }
    let job = if job.is_empty() { "none".to_owned() } else { job.clone() };
    counter!("steadfast_jobs_total", "job" => job, "queue" => queue.clone(), "outcome" => state.as_str(), "reason" => reason).increment(1);
}

/// serde quotes the value that it could not read, and payloads stay out of logs.
fn without_values(error: &str) -> String {
    let quotes_a_value = ["invalid type", "invalid value", "unknown variant", "panicked"];
    match quotes_a_value.iter().filter_map(|phrase| Some(error.find(phrase)? + phrase.len())).min()
    {
        Some(end) => error[..end].to_owned(),
        None => error.to_owned(),
    }
}

pub(super) fn duplicate(task: &Task<'_>) {
    tracing::debug!("suppressed a duplicate");
    counter!("steadfast_duplicates_total", "job" => task.job.spec.name.clone(), "queue" => task.held.source.name.clone()).increment(1);
}

pub(super) fn lost_lease(task: &Task<'_>) {
    tracing::warn!(
        "the lease passed to another worker, so this attempt's outcome was not recorded"
    );
    counter!("steadfast_leases_lost_total", "job" => task.job.spec.name.clone(), "queue" => task.held.source.name.clone()).increment(1);
}
