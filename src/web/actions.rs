//! The requests that change something, and the confirmation before a retry or a delete.

use std::ops::ControlFlow;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect};

use super::Site;
use super::list::Row;
use super::page::{Frame, Page, missing, render};
use super::params::Params;
use super::tasks::Outcome;
use crate::base::{Error, Result};
use crate::dead::{Bulk, DeadJob, Inbox, Selection, Stage, words};

const SAMPLES: usize = 5;
/// Several pages' worth of ticked boxes.
const MOST_NAMED: usize = 500;

#[derive(Template)]
#[template(path = "confirm.html")]
struct Confirm {
    frame: Frame,
    is_delete: bool,
    count: usize,
    /// The label of the button.
    command: String,
    samples: Vec<Row>,
    fields: Params,
}

/// A retry or a delete, as a form asks for it.
struct Order {
    action: Stage,
    fields: Params,
}

impl Order {
    fn read(params: &Params) -> Result<Self> {
        let action = match params.require("action")? {
            "retry" => Stage::Retrying,
            "delete" => Stage::Deleting,
            _ => return Err(Error::invalid("the action must be `retry` or `delete`")),
        };
        match (params.all("id").count(), params.get("all")) {
            (0, None) => return Err(Error::invalid("no job is selected")),
            (..=MOST_NAMED, _) => {}
            _ => {
                return Err(Error::invalid(format!("select at most {MOST_NAMED} jobs, or filter")));
            }
        }
        let mut fields = params.filters();
        fields.0.extend(params.only(&["action", "id", "all"]).0);
        Ok(Self { action, fields })
    }

    fn verb(&self) -> &'static str {
        if self.action == Stage::Deleting { "Delete" } else { "Retry" }
    }

    /// The jobs, and a few of them to show.
    async fn select(&self, inbox: &Inbox) -> Result<(Selection, Vec<DeadJob>)> {
        let now = inbox.now().into();
        let mut jobs = Vec::new();
        if self.fields.get("id").is_some() {
            let until = self.fields.time("until", now)?.unwrap_or(now);
            for id in self.fields.all("id") {
                jobs.extend(inbox.get(id).await?.filter(|job| job.ended_at() <= until));
            }
            return Ok((Selection::of(&jobs), jobs));
        }
        let filter = self.fields.filter(now)?;
        let sample = |job| {
            jobs.push(job);
            if jobs.len() < SAMPLES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let _ = inbox.list(&filter, sample).await?;
        Ok((inbox.select(&filter).await?, jobs))
    }

    async fn carry_out(self, inbox: Inbox, bulk: Bulk, is_dry_run: bool) -> Result<Outcome> {
        let (selection, _) = self.select(&inbox).await?;
        let report = match self.action {
            Stage::Deleting => inbox.delete(&selection, bulk.dry_run(is_dry_run)).await?,
            _ => inbox.retry(&selection, bulk.dry_run(is_dry_run)).await?,
        };
        let lines = words::outcome(&report, self.action, is_dry_run);
        Ok(Outcome { lines, problems: report.problems })
    }
}

pub(super) async fn confirm(State(site): State<Arc<Site>>, params: Params) -> Page {
    let (mut order, now) = (Order::read(&params)?, site.now());
    // Fixed times, so that what is done is what was shown, and not jobs that die meanwhile.
    let until = params.time("until", now)?.map_or(now, |until| until.min(now));
    for (name, time) in [("since", params.time("since", now)?), ("until", Some(until))] {
        if let Some(time) = time {
            order.fields = order.fields.with(name, crate::base::Timestamp::from(time));
        }
    }
    let (selection, jobs) = order.select(&site.inbox).await?;
    let command = format!("{} {}", order.verb(), words::jobs(selection.len() as u64));
    Ok(render(&Confirm {
        frame: site.frame("jobs", format!("{command}?")),
        is_delete: order.action == Stage::Deleting,
        count: selection.len(),
        command,
        samples: jobs.iter().take(SAMPLES).map(|job| Row::new(job, now)).collect(),
        fields: order.fields,
    }))
}

pub(super) async fn run(State(site): State<Arc<Site>>, params: Params) -> Page {
    let (order, is_dry_run) = (Order::read(&params)?, params.get("dry_run").is_some());
    // A bad filter is refused now, not on the task's page.
    let _ = order.fields.filter(site.now())?;
    let rate = params.get("rate").map(|rate| rate.trim().parse::<f64>()).transpose();
    let rate = rate.map_err(|_| Error::invalid("the rate must be a number of jobs a second"))?;
    let bulk = rate.into_iter().fold(Bulk::new().force(params.get("force").is_some()), Bulk::rate);
    let title = if is_dry_run { "Dry run" } else { order.verb() };
    site.start(title, move |inbox| order.carry_out(inbox, bulk, is_dry_run))
}

/// Corrects a payload or finishes a step, and asks whether to retry.
pub(super) async fn amend(State(site): State<Arc<Site>>, params: Params) -> Page {
    let job = site.inbox.get(params.require("id")?).await?;
    let job = job.ok_or_else(|| missing("the job is no longer in the inbox"))?;
    let job = match params.get("step") {
        Some(step) => site.inbox.finish_step(&job, step, params.require("result")?).await?,
        // Browsers send every line break as CRLF.
        None => {
            let payload = params.require("payload")?.replace("\r\n", "\n");
            site.inbox.correct_payload(&job, &payload).await?
        }
    };
    let retry = Params::default().with("id", job.id()).with("action", "retry");
    Ok(Redirect::to(&retry.link("confirm")).into_response())
}

pub(super) async fn sync(State(site): State<Arc<Site>>) -> Page {
    site.start("Sync", |inbox| async move {
        let line = words::synced(&inbox.sync().await?);
        let lines = vec![line.unwrap_or("The dead-letter queues are empty.".into())];
        Ok(Outcome { lines, problems: Vec::new() })
    })
}

pub(super) async fn pause(State(site): State<Arc<Site>>, params: Params) -> Page {
    let (queue, job) = (params.require("queue")?, params.get("job").map(str::trim));
    match params.require("action")? {
        "pause" => site.inbox.pause(queue, job).await?,
        "resume" => site.inbox.resume(queue, job).await?,
        _ => return Err(Error::invalid("the action must be `pause` or `resume`").into()),
    }
    Ok(Redirect::to("queues").into_response())
}
