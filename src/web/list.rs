//! The list of jobs.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::SystemTime;

use askama::Template;
use axum::extract::State;

use super::Site;
use super::page::{Frame, Page, capitalized, render};
use super::params::{Params, link};
use crate::base::Timestamp;
use crate::dead::words::{relative, utc};
use crate::dead::{DeadJob, Status};

const ROWS: usize = 40;

#[derive(Template)]
#[template(path = "jobs.html")]
struct JobsPage<'a> {
    frame: Frame,
    status: Status,
    filters: Params,
    is_filtered: bool,
    queues: Vec<&'a str>,
    rows: Vec<Row>,
    /// The link that a bulk action on every match extends.
    confirm_all: String,
    newest: Option<String>,
    older: Option<String>,
}

pub(super) struct Row {
    pub id: String,
    pub link: String,
    pub job: String,
    pub key: String,
    pub reason: &'static str,
    pub error: String,
    pub ended: String,
    pub ended_utc: String,
}

impl Row {
    pub fn new(job: &DeadJob, now: SystemTime) -> Self {
        Self {
            id: job.id().to_owned(),
            link: link("job", "id", job.id()),
            job: job.job().unwrap_or_default().to_owned(),
            key: job.key().to_owned(),
            reason: job.reason().as_str(),
            error: job.error().to_owned(),
            ended: relative(job.ended_at(), now),
            ended_utc: utc(job.ended_at()),
        }
    }
}

pub(super) async fn jobs(State(site): State<Arc<Site>>, params: Params) -> Page {
    site.catch_up_soon();
    let (now, status, filters) = (site.now(), params.status()?, params.filters());
    let from = params.time("from", now)?;
    let filter = from.into_iter().fold(params.filter(now)?, |filter, from| filter.until(from));
    let (mut rows, mut last, mut older) = (Vec::new(), None, None);
    // Pages are cut by time, so one takes in all the jobs of its last millisecond.
    let listed = site.inbox.list(&filter, |job| {
        if rows.len() >= ROWS && last != Some(job.ended_at()) {
            older =
                Some(filters.clone().with("from", Timestamp::from(job.ended_at())).link("jobs"));
            return ControlFlow::Break(());
        }
        last = Some(job.ended_at());
        rows.push(Row::new(&job, now));
        ControlFlow::Continue(())
    });
    let _ = listed.await?;
    Ok(render(&JobsPage {
        frame: site.frame("jobs", format!("{} jobs", capitalized(status.as_str()))),
        status,
        is_filtered: filters.0.iter().any(|(name, _)| name != "status"),
        queues: site.inbox.queues().collect(),
        rows,
        confirm_all: filters.clone().with("all", 1).link("confirm"),
        newest: from.map(|_| filters.link("jobs")),
        older,
        filters,
    }))
}
