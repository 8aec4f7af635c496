//! `jobs show`.

use std::time::SystemTime;

use anyhow::{Context as _, bail, ensure};
use serde::Serialize;

use super::pick::{Candidate, Named};
use crate::base::text::one_line;
use crate::cli::inbox::Desk;
use crate::cli::inbox::read::{ERROR_WIDTH, say_facts, section};
use crate::cli::inbox::terminal::{say, say_json, stop_on_interrupt};
use crate::dead::words::{failures, indented, moment, peculiarity};
use crate::dead::{DeadJob, Inbox};
use crate::jobs::{JobStatus, Jobs, Phase, WaitsFor};
use crate::ledger::{KnownJob, Record};
use crate::message::RecordId;

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    status: &'a JobStatus,
    /// Other messages with its key, such as a copy with another payload.
    dead_messages: &'a [DeadJob],
}

pub(super) async fn run(named: Named, jobs: &Jobs, inbox: Inbox) -> anyhow::Result<()> {
    let candidates = named.candidates(jobs, true).await?;
    let mut found: Vec<_> = candidates.iter().filter_map(|it| it.status.clone()).collect();
    let progress = stop_on_interrupt();
    let desk = Desk { inbox: inbox.with_progress(&progress), progress };
    let mut messages = Vec::new();
    let searched = search_inbox(&desk, &named, jobs, &mut found, &mut messages).await;
    for (position, status) in found.iter().enumerate() {
        let is_its = |message: &mut DeadJob| message.job() == Some(&status.job);
        let mut dead_messages: Vec<_> = messages.extract_if(.., is_its).collect();
        let record = record_of(status, &desk.inbox).await?;
        if let Some(record) = record.as_ref().filter(|_| status.is_silent)
            && let Some(moved) = moved_message(&desk, record).await
        {
            messages.retain(|it| it.id() != moved.id());
            dead_messages.retain(|it| it.id() != moved.id());
            dead_messages.push(moved);
        }
        if named.plain.json {
            say_json(&Line { status, dead_messages: &dead_messages })?;
        } else {
            (position > 0).then(|| say("")).transpose()?;
            say_job(status, record.as_ref())?;
            say_messages(&dead_messages)?;
        }
    }
    match named.plain.json {
        true => messages.iter().try_for_each(|message| say_json(&stray(message)))?,
        false => say_messages(&messages)?,
    }
    searched.context("the inbox may have more under this key")?;
    if found.is_empty() && messages.is_empty() {
        bail!(nothing_found(&named, &candidates));
    }
    Ok(())
}

/// The record that the status was made from, which explains it.
async fn record_of(status: &JobStatus, inbox: &Inbox) -> anyhow::Result<Option<Record>> {
    let record = inbox.look_up(&status.app, &status.job, &status.key).await?;
    let is_only_parked = |it: &Record| status.is_parked && (it.is_replayed || !it.has_started());
    Ok(record.map(|it| it.0).filter(|it| !is_only_parked(it)))
}

/// SQS may have moved a stalled job's message, and that need not show the job's key.
async fn moved_message(desk: &Desk, record: &Record) -> Option<DeadJob> {
    if let Err(error) = desk.watch(desk.inbox.catch_up()).await {
        eprintln!("warning: the dead-letter queue may have its message: {error:#}");
    }
    let moved = desk.inbox.moved_message(record).await;
    moved.inspect_err(|error| eprintln!("warning: the inbox may have its message: {error}")).ok()?
}

/// Adds the dead jobs whose workers recorded no names, and the messages that died apart from a job.
async fn search_inbox(
    desk: &Desk,
    named: &Named,
    jobs: &Jobs,
    found: &mut Vec<JobStatus>,
    messages: &mut Vec<DeadJob>,
) -> anyhow::Result<()> {
    let mut dead = desk.watch(desk.inbox.find(&named.key)).await?;
    if found.is_empty() && dead.is_empty() && desk.watch(desk.inbox.catch_up()).await?.kept > 0 {
        dead = desk.watch(desk.inbox.find(&named.key)).await?;
    }
    let known = jobs.directory().await?;
    let namesakes = named.job.as_ref().map_or(Vec::new(), |job| KnownJob::namesakes(&known, job));
    for entry in dead {
        let id = RecordId(entry.id().to_owned());
        match id.job_parts() {
            None if named.admits(&namesakes, None, entry.job()) => messages.push(entry),
            Some([app, job, _]) if named.admits(&namesakes, Some(app), entry.job()) => {
                let renamed = known.iter().filter(|it| it.app == app && it.name_in_keys == job);
                let names =
                    Vec::from_iter(renamed.map(|it| &*it.job).chain([job]).chain(entry.job()));
                if !found.iter().any(|it| it.app == app && names.contains(&&*it.job)) {
                    found.extend(jobs.job(job, &named.key).app(app).status().await?);
                }
            }
            _ => {}
        }
    }
    ensure!(!desk.progress.is_stopped(), "interrupted");
    Ok(())
}

fn nothing_found(named: &Named, candidates: &[Candidate]) -> String {
    let target = &named.plain.target;
    let names: Vec<_> = candidates.iter().map(Candidate::name).collect();
    let (under, advice) = match names.is_empty() {
        true => (String::new(), format!(" Also, {}", named.no_such_job())),
        false => {
            (format!(", and in table `{}` under {}", target.table, names.join(", ")), "".into())
        }
    };
    format!(
        "found no job with the key `{}`. It may still be queued, since the ledger learns of a job when a worker starts or parks it; or its record has expired. Looked in the inbox of queue `{}`{under}.{advice}",
        named.shown_key(),
        target.queue,
    )
}

/// A message that has no job in the ledger, and so no app.
fn stray(message: &DeadJob) -> serde_json::Value {
    serde_json::json!({
        "app": "",
        "job": message.job().unwrap_or_default(),
        "key": message.key(),
        "state": message.record().state(),
        "queue": message.queue(),
        "reason": message.reason(),
        "error": message.error(),
        "payload": message.body(),
        "dead_messages": [message],
    })
}

/// Its state, with what it waits for or what is odd about it.
pub(super) fn condition(job: &JobStatus) -> String {
    let detail = match (job.state, job.waits_for) {
        (Phase::Running, _) if job.is_silent && job.is_cancelling => {
            "its lease has lapsed; asked to stop".to_owned()
        }
        (Phase::Running, _) if job.is_silent => "its lease has lapsed".to_owned(),
        (Phase::Running, _) if job.is_cancelling => "asked to stop".to_owned(),
        (Phase::Waiting, Some(why)) if why != WaitsFor::Unknown => {
            format!("{} {}", why.as_str(), job.waits_on.join(", ")).trim_end().to_owned()
        }
        _ => return job.state.to_string(),
    };
    format!("{} ({detail})", job.state)
}

fn say_job(job: &JobStatus, record: Option<&Record>) -> std::io::Result<()> {
    let when = |time: Option<SystemTime>| time.map(|time| moment(time, SystemTime::now()));
    let next = if job.waits_for == Some(WaitsFor::Signal) { "Waits until" } else { "Next try" };
    let note = record.and_then(|record| peculiarity(record, SystemTime::now()));
    let facts = [
        ("App", Some(job.app.clone())),
        ("Job", Some(job.job.clone())),
        ("Key", Some(job.key.clone())),
        ("State", Some(condition(job))),
        ("Note", note.map(|(_, why)| why.into())),
        ("Queue", job.queue.clone()),
        ("Parked", job.is_parked.then(|| "its message is in the ledger".into())),
        (next, when(job.next_try)),
        ("Reason", job.reason.map(|reason| reason.to_string())),
        ("Ended", when(job.ended_at)),
        ("Failed attempts", Some(record.map_or(job.attempts.to_string(), failures))),
        ("Last error", job.error.clone()),
        ("Progress", job.progress.clone()),
        ("Result", job.result.clone()),
        ("Also scheduled for", when(job.also_scheduled_for)),
    ];
    say_facts(facts.into_iter().filter_map(|(label, value)| Some((label, value?))).collect())?;
    section("Payload", [job.payload.as_deref().map_or("(not in the ledger)".into(), indented)])
}

fn say_messages(messages: &[DeadJob]) -> std::io::Result<()> {
    let describe = |message: &DeadJob| {
        let (status, error) = (message.status(), one_line(message.error(), ERROR_WIDTH));
        format!(
            "{status}, {}: {error}\nsee `steadfast dead show '{}'`",
            message.reason(),
            message.id().replace('\'', r"'\''")
        )
    };
    section("Messages in the inbox under this key", messages.iter().map(describe))
}
