//! Long operations, which go on whether or not anyone is watching their page.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use askama::Template;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect};
use parking_lot::Mutex;

use super::Site;
use super::page::{Frame, Page, missing, render};
use super::params::{Params, link};
use crate::base::{Error, Result};
use crate::dead::words::number;
use crate::dead::{Inbox, Progress};

const MOST_RUNNING: usize = 4;
const MOST_KEPT: usize = 50;

#[derive(Default)]
pub(super) struct Tasks(Mutex<BTreeMap<u64, Arc<Task>>>);

struct Task {
    title: &'static str,
    progress: Progress,
    outcome: OnceLock<Result<Outcome>>,
}

pub(super) struct Outcome {
    pub lines: Vec<String>,
    pub problems: Vec<String>,
}

#[derive(Template)]
#[template(path = "task.html")]
struct TaskPage<'a> {
    frame: Frame,
    id: u64,
    outcome: Option<&'a Result<Outcome>>,
    is_stopped: bool,
    stage: String,
    done: u64,
    total: u64,
    fraction: String,
}

impl Tasks {
    pub fn running(&self) -> Vec<(String, String)> {
        let tasks = self.0.lock();
        let running = tasks.iter().filter(|(_, task)| task.outcome.get().is_none());
        running.map(|(id, task)| (link("task", "id", id), task.title.to_owned())).collect()
    }

    fn add(&self, task: Arc<Task>) -> Result<u64> {
        let mut tasks = self.0.lock();
        if tasks.values().filter(|task| task.outcome.get().is_none()).count() >= MOST_RUNNING {
            return Err(Error::invalid(format!("{MOST_RUNNING} operations are running already")));
        }
        let id = tasks.last_key_value().map_or(1, |(last, _)| last + 1);
        tasks.retain(|older, task| older + MOST_KEPT as u64 > id || task.outcome.get().is_none());
        tasks.insert(id, task);
        Ok(id)
    }

    fn find(&self, params: &Params) -> Result<(u64, Arc<Task>)> {
        let id = params.require("id")?.parse().unwrap_or(0);
        let task = self.0.lock().get(&id).cloned();
        Ok((id, task.ok_or_else(|| missing("this server knows of no such operation"))?))
    }
}

impl Site {
    /// Starts `work`, and sends the browser to its page.
    pub(super) fn start<Work>(
        self: Arc<Self>,
        title: &'static str,
        work: impl FnOnce(Inbox) -> Work,
    ) -> Page
    where
        Work: Future<Output = Result<Outcome>> + Send + 'static,
    {
        let task = Arc::new(Task { title, progress: Progress::new(), outcome: OnceLock::new() });
        let id = self.tasks.add(task.clone())?;
        let work = work(self.inbox.with_progress(&task.progress));
        tokio::spawn(async move {
            let outcome = work.await;
            self.counts.expire();
            task.outcome.get_or_init(|| outcome);
        });
        Ok(Redirect::to(&link("task", "id", id)).into_response())
    }
}

pub(super) async fn show(State(site): State<Arc<Site>>, params: Params) -> Page {
    let (id, task) = site.tasks.find(&params)?;
    let (outcome, (stage, done, total)) = (task.outcome.get(), task.progress.position());
    let refresh = outcome.is_none().then_some(1);
    Ok(render(&TaskPage {
        frame: Frame { refresh, running: Vec::new(), ..site.frame("", task.title) },
        id,
        outcome,
        is_stopped: task.progress.is_stopped(),
        stage: stage.to_string(),
        done,
        total,
        fraction: format!("{} of {}", number(done), number(total)),
    }))
}

pub(super) async fn stop(State(site): State<Arc<Site>>, params: Params) -> Page {
    let (id, task) = site.tasks.find(&params)?;
    task.progress.stop();
    Ok(Redirect::to(&link("task", "id", id)).into_response())
}
