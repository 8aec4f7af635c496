//! The overview, and its causes and queues in full.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use futures_util::future::try_join3;

use super::Site;
use super::chart::{Chart, SPANS, Span};
use super::counts::Counted;
use super::page::{Frame, Page, render};
use super::params::Params;
use crate::dead::words::{number, relative};
use crate::dead::{Census, QueueStats, Status};

const CAUSES_ON_OVERVIEW: usize = 6;
const CAUSES_IN_FULL: usize = 200;

#[derive(Template)]
#[template(path = "overview.html")]
struct Overview {
    frame: Frame,
    tiles: [Tile; 4],
    span: Span,
    chart: Option<Chart>,
    causes: Causes,
    queues: Vec<QueueRow>,
}

struct Tile {
    label: &'static str,
    link: &'static str,
    value: String,
    is_alarming: bool,
}

#[derive(Template)]
#[template(path = "causes.html")]
struct CausesPage {
    frame: Frame,
    causes: Causes,
}

struct Causes {
    status: Status,
    rows: Vec<CauseRow>,
    left_out: usize,
    total: u64,
    is_counted: bool,
}

struct CauseRow {
    job: String,
    reason: &'static str,
    error: String,
    share: u64,
    count: String,
    last_hour: Option<String>,
    latest: String,
    jobs_link: String,
    retry_link: String,
}

#[derive(Template)]
#[template(path = "queues.html")]
struct QueuesPage {
    frame: Frame,
    queues: Vec<QueueRow>,
}

struct QueueRow {
    stats: QueueStats,
    depths: [String; 4],
}

impl From<QueueStats> for QueueRow {
    fn from(stats: QueueStats) -> Self {
        let depths = [stats.ready, stats.in_flight, stats.delayed, stats.dead_letters].map(number);
        Self { stats, depths }
    }
}

impl Causes {
    fn new(site: &Site, counted: &Counted, status: Status, limit: usize) -> Self {
        let all = counted.census.as_ref().map_or(&[][..], |census| &census.causes);
        let rows = all.iter().take(limit).map(|cause| {
            let filter = Params::default().with("status", status).with("cause", &cause.id);
            CauseRow {
                job: cause.job.clone(),
                reason: cause.reason.as_str(),
                error: cause.error.clone(),
                share: cause.count,
                count: number(cause.count),
                last_hour: (cause.last_hour > 0).then(|| number(cause.last_hour)),
                latest: relative(cause.last, site.now()),
                jobs_link: filter.link("jobs"),
                retry_link: filter.with("all", 1).with("action", "retry").link("confirm"),
            }
        });
        Self {
            status,
            rows: rows.collect(),
            left_out: all.len().saturating_sub(limit),
            total: counted.census.as_ref().map_or(0, |census| census.total),
            is_counted: counted.census.is_some(),
        }
    }
}

fn refresh(counted: &Counted) -> Option<u32> {
    Some(if counted.is_behind { 2 } else { 15 })
}

pub(super) async fn overview(State(site): State<Arc<Site>>, params: Params) -> Page {
    site.catch_up_soon();
    let (dead, retried, stats) =
        try_join3(site.count(Status::Dead), site.count(Status::Retried), site.inbox.stats())
            .await?;
    let span = SPANS.into_iter().find(|span| span.name == params.text("span")).unwrap_or(SPANS[1]);
    let tile = |label, link, count: Option<u64>, is_bad| Tile {
        label,
        link,
        value: count.map_or("…".to_owned(), number),
        is_alarming: is_bad && count > Some(0),
    };
    let last_hour = |census: &Census| census.causes.iter().map(|cause| cause.last_hour).sum();
    let queued = stats.iter().map(|queue| queue.ready + queue.in_flight + queue.delayed).sum();
    let census = dead.census.as_deref();
    Ok(render(&Overview {
        frame: Frame { refresh: refresh(&dead), ..site.frame("overview", "Overview") },
        tiles: [
            tile("Dead jobs", "jobs", census.map(|census| census.total), true),
            tile("Died in the last hour", "jobs?since=1h", census.map(last_hour), false),
            tile(
                "Retried, not yet started",
                "jobs?status=retried",
                retried.census.map(|it| it.total),
                false,
            ),
            tile("In the queues", "queues", Some(queued), false),
        ],
        span,
        chart: census.map(|census| Chart::new(census, span, site.now())),
        causes: Causes::new(&site, &dead, Status::Dead, CAUSES_ON_OVERVIEW),
        queues: stats.into_iter().map(QueueRow::from).collect(),
    }))
}

pub(super) async fn causes(State(site): State<Arc<Site>>, params: Params) -> Page {
    site.catch_up_soon();
    let status = params.status()?;
    let counted = site.count(status).await?;
    Ok(render(&CausesPage {
        frame: Frame { refresh: refresh(&counted), ..site.frame("causes", "Causes") },
        causes: Causes::new(&site, &counted, status, CAUSES_IN_FULL),
    }))
}

pub(super) async fn queues(State(site): State<Arc<Site>>) -> Page {
    let queues = site.inbox.stats().await?.into_iter().map(QueueRow::from).collect();
    Ok(render(&QueuesPage { frame: site.frame("queues", "Queues"), queues }))
}
