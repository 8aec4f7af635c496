//! Live jobs: find one by its key, follow it, signal it, cancel it or run it now.
//!
//! `steadfast jobs` is a front for this module.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! # #[derive(serde::Serialize, serde::Deserialize)] struct Ship;
//! # impl steadfast::Job for Ship { const NAME: &str = "ship"; }
//! # async fn example(producer: steadfast::Producer) -> Result<(), steadfast::Error> {
//! let job = producer.job::<Ship>("order-1");
//! job.signal("paid", &1999).await?;
//! let label: Option<String> = job.wait(Duration::from_secs(60)).await?;
//! # Ok(())
//! # }
//! ```

#[cfg(feature = "web")]
pub(crate) mod browse;
mod control;
mod count;
mod handle;
mod holds;
mod list;
mod signal_job;
mod status;

use std::sync::Arc;

use futures_util::future::try_join_all;

pub(crate) use count::Effort;
pub use count::ParkedStats;
pub use handle::JobHandle;
pub use holds::{Hold, HoldKind};
pub(crate) use signal_job::add_signal_job;
pub use status::{JobStatus, Phase};

use crate::base::Result;
use crate::job::Job;
pub use crate::ledger::WaitsFor;
use crate::ledger::{Item, KnownJob, Store};
use crate::message::{Key, RecordId};
use crate::producer::Producer;
pub use crate::protocol::control::{Cancelled, Signalled};
use crate::settings::Settings;

/// The jobs of one table. Clones share their connections.
#[derive(Debug, Clone)]
pub struct Jobs(Producer);

impl Producer {
    /// A handle on the `J` with this key, whether or not it has been sent. It needs the table.
    pub fn job<J: Job>(&self, key: &str) -> JobHandle {
        self.jobs().job(J::NAME, key)
    }

    /// The jobs of this producer's table.
    pub fn jobs(&self) -> Jobs {
        Jobs(self.clone())
    }
}

impl Jobs {
    /// The jobs of `STEADFAST_TABLE`, on the queues in `STEADFAST_QUEUE`.
    pub async fn from_env() -> Result<Self> {
        Self::new(Settings::from_env()?).await
    }

    /// Lists need the queues. All else needs only the table.
    pub async fn new(settings: Settings) -> Result<Self> {
        let (backend, here) = (settings.connect().await?, tokio::runtime::Handle::current());
        backend.store()?;
        Producer::on(backend, &settings, crate::base::Runtime::system(here)).map(Self)
    }

    /// A handle on the job with this name and key.
    pub fn job(&self, name: &str, key: &str) -> JobHandle {
        JobHandle { jobs: self.clone(), app: None, name: name.to_owned(), key: Key::new(key) }
    }

    /// A handle for this key under each job that a worker of these queues has ever had a handler for.
    /// Workers of the first release do not say which those are.
    pub async fn candidates(&self, key: &str) -> Result<Vec<JobHandle>> {
        let mut known = self.directory().await?;
        known.retain(|it| self.serves(&it.queue));
        KnownJob::dedup(&mut known);
        Ok(known.iter().map(|known| self.job(&known.job, key).app(&known.app)).collect())
    }

    /// Each of the [candidates](Self::candidates) that the ledger knows of, and any other job of their
    /// apps that may have come on these queues. A job that is still in its queue, and has never been
    /// started or parked, is not among them.
    pub async fn find(&self, key: &str) -> Result<Vec<JobStatus>> {
        let mut found = Vec::new();
        for candidates in self.candidates(key).await?.chunks(16) {
            found.extend(
                try_join_all(candidates.iter().map(JobHandle::status)).await?.into_iter().flatten(),
            );
        }
        found.extend(self.strays(key).await?);
        Ok(found)
    }

    /// The jobs with this key that belong on their apps' other queues, but may have been sent to ours.
    pub(crate) async fn strays(&self, key: &str) -> Result<Vec<JobStatus>> {
        let (mut strays, others) = (Vec::new(), self.on_other_queues().await?);
        for others in others.chunks(16) {
            let handles =
                Vec::from_iter(others.iter().map(|it| self.job(&it.job, key).app(&it.app)));
            let found = try_join_all(handles.iter().map(JobHandle::status)).await?;
            strays.extend(found.into_iter().flatten());
        }
        strays.retain(|it| it.queue.as_deref().is_none_or(|queue| self.serves(queue)));
        Ok(strays)
    }

    /// The jobs that the apps of these queues have only on others.
    pub(crate) async fn on_other_queues(&self) -> Result<Vec<KnownJob>> {
        let known = KnownJob::of_apps_on(&self.directory().await?, |queue| self.serves(queue));
        let (ours, mut others): (Vec<_>, Vec<_>) =
            known.into_iter().partition(|it| self.serves(&it.queue));
        others.retain(|other| !ours.iter().any(|it| it.shares_records_with(other)));
        KnownJob::dedup(&mut others);
        Ok(others)
    }

    pub(crate) fn serves(&self, queue: &str) -> bool {
        let routes = &self.0.0.routes.0;
        routes.is_empty() || routes.iter().any(|route| route.address.name == queue)
    }

    fn store(&self) -> Result<&Arc<dyn Store>> {
        self.0.0.backend.store()
    }

    pub(crate) async fn directory(&self) -> Result<Vec<KnownJob>> {
        Ok(KnownJob::all_in(self.read(&KnownJob::directory()).await?.as_ref()))
    }

    /// See [`KnownJob::namesakes`]. It reads nothing if no job is named.
    #[cfg(feature = "web")]
    pub(crate) async fn namesakes(&self, name: Option<&str>) -> Result<Vec<KnownJob>> {
        let Some(name) = name else { return Ok(Vec::new()) };
        Ok(KnownJob::namesakes(&self.directory().await?, name))
    }

    pub(crate) async fn read(&self, id: &RecordId) -> Result<Option<Item>> {
        let store = self.store()?;
        self.in_table(|| store.read(id)).await
    }

    async fn in_table<T, Request>(&self, request: impl Fn() -> Request) -> Result<T>
    where
        Request: Future<Output = Result<T>>,
    {
        let store = self.store()?;
        self.0.0.runtime.patiently(request).await.map_err(|error| store.blame(error))
    }
}
