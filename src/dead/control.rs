//! What concerns live jobs too: look-ups, forgetting, pauses and queue depths.

use futures_util::future::{try_join, try_join_all};

use super::sweep::size;
use super::{Inbox, Watched};
use crate::base::{Error, Result};
use crate::ledger::{JobRecord, KnownJob, Pauses, Record, State, Written, operator};
use crate::message::{Key, RecordId, check_name};

/// A queue's approximate depths, and what is paused on it.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct QueueStats {
    /// Its name in SQS.
    pub queue: String,
    /// Messages that a worker could receive now.
    pub ready: u64,
    /// Messages that are running, or hidden until their next try.
    pub in_flight: u64,
    /// Messages sent with a delay that has not passed.
    pub delayed: u64,
    /// Messages in its dead-letter queue.
    pub dead_letters: u64,
    /// Whether the whole queue is paused.
    pub paused: bool,
    /// The jobs that are paused by name.
    pub paused_jobs: Vec<String>,
}

impl Inbox {
    /// What the ledger knows of a key, in any state. `None` if it has no record under these very
    /// names. A renamed job is known by its first name, and by any other that its workers have recorded.
    pub async fn look_up(&self, app: &str, job: &str, key: &str) -> Result<Option<JobRecord>> {
        if let Some(record) = self.record(&job_id(app, job, key)?).await? {
            return Ok(Some(record));
        }
        let is_renamed =
            |it: &KnownJob| it.app == app && it.name_in_keys != job && it.answers_to(job);
        match self.jobs.directory().await?.into_iter().find(is_renamed) {
            Some(known) => self.record(&job_id(app, &known.name_in_keys, key)?).await,
            None => Ok(None),
        }
    }

    pub(crate) async fn record(&self, id: &RecordId) -> Result<Option<JobRecord>> {
        let record = self.read(id).await?.as_ref().map(Record::read).transpose()?;
        Ok(record.filter(|record| record.expires > self.now()).map(JobRecord))
    }

    /// Deletes a key's record, so that **the job runs again** if it is sent again. Gives the record.
    ///
    /// It refuses a running job, and a dead one, which must be retried or deleted first.
    pub async fn forget(&self, app: &str, job: &str, key: &str) -> Result<Option<JobRecord>> {
        let Some(found) = self.look_up(app, job, key).await? else { return Ok(None) };
        let refusal = match found.state() {
            State::Running if found.0.lease_end >= self.now() => "it is running",
            State::Running if !found.0.is_asked_to_stop => {
                "it is running or stalled, so cancel it first"
            }
            State::Waiting if found.0.waiting.as_ref().is_some_and(|it| it.park.is_some()) => {
                "its record has its only message, so cancel it first"
            }
            State::Dead => "it is dead, so retry or delete it first",
            _ => match self.write(operator::forget(&found.0)).await? {
                Written::Applied(_) | Written::Refused(None) => return Ok(Some(found)),
                Written::Refused(Some(_)) => "it has just changed",
            },
        };
        Err(Error::invalid(format!("cannot forget `{}`: {refusal}", found.0.id)))
    }

    /// Stops every worker from starting `job`, or with `None` any job, from the queue. Workers
    /// notice within a few seconds. Running jobs finish, and no attempt is charged.
    pub async fn pause(&self, queue: &str, job: Option<&str>) -> Result<()> {
        self.change_pause(queue, job, true).await
    }

    /// Undoes the [`pause`](Self::pause) that had the same arguments.
    pub async fn resume(&self, queue: &str, job: Option<&str>) -> Result<()> {
        self.change_pause(queue, job, false).await
    }

    async fn change_pause(&self, queue: &str, job: Option<&str>, pauses: bool) -> Result<()> {
        job.map(|job| check_name("job", job)).transpose()?;
        let queue = &self.queue(queue)?.name;
        let error = match self.write(Pauses::change(queue, job, pauses.then(|| self.now()))).await {
            Err(error) if error.is_unavailable() => error,
            written => return written.map(drop),
        };
        // Only the replies may have been lost.
        match self.ledger.store.read(&Pauses::id(queue)).await {
            Ok(item) if Pauses::since(item.as_ref(), job).is_some() == pauses => Ok(()),
            _ => {
                Err(error
                    .context("the change may or may not have been made, and is safe to repeat"))
            }
        }
    }

    /// One for each queue.
    pub async fn stats(&self) -> Result<Vec<QueueStats>> {
        try_join_all(self.queues.iter().map(|queue| self.stats_of(queue))).await
    }

    async fn stats_of(&self, queue: &Watched) -> Result<QueueStats> {
        let name = &queue.name;
        let ([ready, in_flight, delayed, dead_letters], pauses) =
            try_join(self.depths(name), self.read(&Pauses::id(name))).await?;
        let Pauses { whole_queue: paused, jobs } = Pauses::read(pauses.as_ref());
        let (queue, paused_jobs) = (name.clone(), jobs.into_iter().collect());
        Ok(QueueStats { queue, ready, in_flight, delayed, dead_letters, paused, paused_jobs })
    }

    /// SQS's part of the [`QueueStats`], in their order.
    pub(crate) async fn depths(&self, queue: &str) -> Result<[u64; 4]> {
        let queue = self.queue(queue)?;
        let url = &self.open(queue).await?.info.url;
        let describe = self.runtime.patiently(|| self.sqs.describe(url));
        let (info, dead_letters) = try_join(describe, self.describe_dead_letters(queue)).await?;
        let dead_letters = dead_letters.as_ref().map_or(0, size) as u64;
        Ok([info.depth.visible, info.depth.hidden, info.depth.delayed, dead_letters])
    }
}

pub(crate) fn job_id(app: &str, job: &str, key: &str) -> Result<RecordId> {
    check_name("app", app)?;
    check_name("job", job)?;
    Ok(RecordId::job(app, job, &Key::new(key)))
}
