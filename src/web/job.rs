//! One job, in the inbox or not, and the form that looks one up.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect};

use super::Site;
use super::page::{Frame, Page, missing, render};
use super::params::{Params, link};
use crate::dead::words::{Facts, indented, job_facts, record_facts};
use crate::dead::{DeadJob, job_id};
use crate::ledger::JobRecord;
use crate::message::RecordId;

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage<'a> {
    frame: Frame,
    job: &'a DeadJob,
    record: &'a JobRecord,
    facts: Facts,
    payload: Option<String>,
    hazard: Option<String>,
    confirm: String,
    same_cause: String,
}

#[derive(Template)]
#[template(path = "record.html")]
struct RecordPage<'a> {
    frame: Frame,
    record: &'a JobRecord,
    facts: Facts,
}

#[derive(Template)]
#[template(path = "lookup.html")]
struct LookupPage {
    frame: Frame,
    params: Params,
    found_nothing: bool,
}

pub(super) async fn show(State(site): State<Arc<Site>>, params: Params) -> Page {
    let id = params.require("id")?;
    if let Some(job) = &site.inbox.get(id).await? {
        let same_cause = Params::default().with("status", job.status()).with("cause", job.cause());
        return Ok(render(&JobPage {
            frame: site.frame("jobs", job.key()),
            job,
            record: job.record(),
            facts: job_facts(job, site.now()),
            payload: job.body().map(indented),
            hazard: job.hazard(true, site.inbox.now()),
            confirm: link("confirm", "id", id),
            same_cause: same_cause.link("jobs"),
        }));
    }
    let record = match id.split_once('#') {
        Some(("job" | "message", _)) => site.inbox.record(&RecordId(id.to_owned())).await?,
        _ => None,
    };
    let record = &record.ok_or_else(|| missing("the ledger has no such job"))?;
    let key = id.splitn(4, '#').last().unwrap_or(id);
    let mut facts = vec![("Id", id.to_owned())];
    facts.extend(record_facts(record, site.now()));
    Ok(render(&RecordPage { frame: site.frame("lookup", key), record, facts }))
}

pub(super) async fn look_up(State(site): State<Arc<Site>>, params: Params) -> Page {
    let mut found_nothing = false;
    if let [Some(app), Some(job), Some(key)] = ["app", "job", "key"].map(|name| params.get(name)) {
        let id = job_id(app.trim(), job.trim(), key)?;
        if site.inbox.record(&id).await?.is_some() {
            return Ok(Redirect::to(&link("job", "id", id)).into_response());
        }
        found_nothing = true;
    }
    Ok(render(&LookupPage { frame: site.frame("lookup", "Look up a job"), params, found_nothing }))
}
