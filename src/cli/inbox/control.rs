//! `lookup`, `forget`, `stats`, `pause` and `resume`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::Context as _;

use super::Plain;
use super::read::{say_facts, say_history, section};
use super::terminal::{confirm, printable, say, say_json, say_table};
use crate::cli::options::{Aws, Target};
use crate::dead::pauses::Switch;
use crate::dead::words::{self, at_least, number, utc};
use crate::dead::{Filter, Inbox, Progress, QueueStats, Status};
use crate::jobs::ParkedStats;
use crate::ledger::JobRecord;

#[derive(clap::Args)]
struct Identity {
    /// The name given to `App::new`
    app: String,
    /// The job's name, or its first name if it was renamed
    job: String,
    /// The job's key
    key: String,
    /// The ledger's DynamoDB table
    #[arg(long, env = "STEADFAST_TABLE")]
    table: String,
    /// A key belongs to no queue. This is accepted so that one set of options serves every command.
    #[arg(long = "queue", hide = true)]
    _queue: Option<String>,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Lookup {
    #[command(flatten)]
    identity: Identity,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Forget {
    #[command(flatten)]
    identity: Identity,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

#[derive(clap::Args)]
pub(in crate::cli) struct Pause {
    #[command(flatten)]
    target: Target,
    /// One job, in place of the whole queue
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
}

impl Identity {
    async fn look_up(&self, aws: &Aws) -> anyhow::Result<(Inbox, JobRecord)> {
        let Self { app, job, key, table, .. } = self;
        let inbox = Inbox::new(aws.settings("").await?.table(table.trim())).await?;
        if let Some(record) = inbox.look_up(app, job, key).await? {
            return Ok((inbox, record));
        }
        let others = inbox.search(key, false).await?.jobs;
        let others =
            Vec::from_iter(others.iter().map(|it| format!("{} ({})", it.id, it.status.state)));
        let advice = match others.is_empty() {
            true => "Names and keys are case-sensitive, records expire, and a job that no worker has started has none".into(),
            false => format!("The ledger does have {}", others.join(", ")),
        };
        anyhow::bail!("app `{app}` has no record of job `{job}` with key `{key}`. {advice}")
    }
}

pub(super) async fn look_up(args: Lookup, aws: &Aws) -> anyhow::Result<()> {
    let (inbox, record) = args.identity.look_up(aws).await?;
    let peculiarity = words::peculiarity(&record.0, SystemTime::now());
    let original = inbox.original(&record).await?;
    if args.json {
        return Ok(say_json(&serde_json::json!({
            "id": record.0.id,
            "state": record.state(),
            "attempts": record.failures(),
            "crashes": record.crashes(),
            "reason": record.reason(),
            "error": record.error(),
            "next_try": record.next_try().map(utc),
            "ended_at": record.ended_at().map(utc),
            "steps": record.steps().collect::<BTreeMap<_, _>>(),
            "result": record.result(),
            "note": peculiarity.map(|(_, why)| why),
            "original_body": original,
        }))?);
    }
    let state = record.state().as_str();
    let state = peculiarity
        .map_or(state.into(), |(name, why)| format!("{name} (recorded as {state}). {why}"));
    let mut facts = vec![("Id", record.0.id.to_string()), ("State", state)];
    facts.extend(words::record_facts(&record, SystemTime::now()));
    say_facts(facts)?;
    say_history(&record)?;
    Ok(section("Body before it was corrected", original.as_deref().map(words::indented))?)
}

pub(super) async fn forget(args: Forget, aws: &Aws) -> anyhow::Result<()> {
    let (inbox, record) = args.identity.look_up(aws).await?;
    let (id, state) = (&record.0.id, record.state().as_str());
    if !args.yes {
        let question = format!("Forget {id}, which is {state}, so that it can run again?");
        confirm(&question, &Progress::new()).await?;
    }
    let Identity { app, job, key, .. } = &args.identity;
    inbox.forget(app, job, key).await?;
    Ok(say(format!("Forgot {id}."))?)
}

pub(super) async fn stats(args: Plain, aws: &Aws) -> anyhow::Result<()> {
    #[derive(serde::Serialize)]
    struct Line {
        #[serde(flatten)]
        stats: QueueStats,
        dead: u64,
        retried: u64,
        #[serde(flatten)]
        parked: ParkedStats,
        #[serde(skip)]
        switches: Vec<Switch>,
        apps_down: Vec<String>,
    }
    let inbox = Inbox::new(args.target.settings(aws).await?).await?;
    let (mut lines, mut outages) = (Vec::new(), BTreeSet::new());
    for stats in inbox.stats().await? {
        let filter = Filter::new().queue(&stats.queue);
        let dead = inbox.census(&filter).await?.total;
        let retried = inbox.census(&filter.status(Status::Retried)).await?.total;
        let parked = inbox.jobs.count_parked(&stats.queue).await?;
        let switches = inbox.switches(&stats.queue).await?;
        let apps_down = inbox.apps_down(&stats.queue).await?;
        outages.extend(apps_down.iter().map(|hold| words::app_down(hold, SystemTime::now())));
        let apps_down = apps_down.into_iter().map(|hold| hold.name).collect();
        lines.push(Line { stats, dead, retried, parked, switches, apps_down });
    }
    if args.json {
        return Ok(lines.iter().try_for_each(say_json)?);
    }
    let header = [
        "QUEUE",
        "READY",
        "IN FLIGHT",
        "DELAYED",
        "DEAD LETTERS",
        "DEAD",
        "RETRIED",
        "PARKED",
        "OUTBOX",
        "OVERDUE",
        "PAUSED",
    ];
    let rows =
        lines.into_iter().map(|Line { stats, dead, retried, parked, switches, apps_down }| {
            [
                stats.queue.clone(),
                number(stats.ready),
                number(stats.in_flight),
                number(stats.delayed),
                number(stats.dead_letters),
                number(dead),
                number(retried),
                at_least(parked.parked, parked.parked_is_partial),
                at_least(parked.outbox, parked.outbox_is_partial),
                words::span(parked.overdue_seconds),
                what_is_paused(&switches, &apps_down),
            ]
        });
    say_table(Some(header), rows)?;
    outages.iter().for_each(|outage| eprintln!("warning: {}", printable(outage)));
    Ok(())
}

fn what_is_paused(switches: &[Switch], apps_down: &[String]) -> String {
    let paused = switches.iter().filter(|it| it.paused_since.is_some());
    let mut paused =
        Vec::from_iter(paused.map(|Switch { name, doubt, is_former, .. }| match doubt {
            _ if name.is_empty() => "the whole queue".to_owned(),
            _ if *is_former => format!("job {name} (the newest worker has no such job)"),
            Some(_) => format!("job {name} (no worker has recorded that name)"),
            None => format!("job {name}"),
        }));
    paused.extend(apps_down.iter().map(|origin| format!("the jobs of {origin} (it is down)")));
    if paused.is_empty() { "nothing".to_owned() } else { paused.join(", ") }
}

pub(super) async fn pause(args: Pause, pauses: bool, aws: &Aws) -> anyhow::Result<()> {
    let inbox = Inbox::new(args.target.settings(aws).await?).await?;
    for queue in inbox.queues() {
        match pauses {
            true => inbox.pause(queue, args.job.as_deref()).await?,
            false => inbox.resume(queue, args.job.as_deref()).await?,
        }
    }
    let mut doubts = Vec::new();
    for queue in inbox.queues() {
        let switches = inbox.switches(queue).await;
        let switches =
            switches.context("the change was made, but what is paused cannot be read")?;
        // The change is made, and this only adds to the report.
        let down = inbox.apps_down(queue).await.unwrap_or_default();
        let down = Vec::from_iter(down.into_iter().map(|hold| hold.name));
        say(format!("Paused on {queue}: {}.", what_is_paused(&switches, &down)))?;
        let named = switches.into_iter().filter(|it| Some(&it.name) == args.job.as_ref());
        for Switch { name, paused_as, doubt, .. } in named {
            for other in paused_as.into_iter().filter(|_| !pauses) {
                let (name, other) = (printable(&name), printable(&other));
                eprintln!("warning: `{name}` is still paused as `{other}`; resume that name too");
            }
            doubts.push(doubt);
        }
    }
    // A job need only be on one of the queues.
    if let Some([doubt, ..]) = doubts.into_iter().collect::<Option<Vec<_>>>().as_deref() {
        eprintln!("warning: {}", printable(doubt));
    }
    Ok(())
}
