//! Workers on virtual time whose every request is counted, and takes a round trip.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_dynamodb::types::TransactWriteItem;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::base::{Clock, Result, unless};
use crate::ledger::{Committed, Item, Page, Query, Store, Write, Written};
use crate::message::{Delivery, RecordId};
use crate::queue::{Address, Outgoing, PerEntry, QueueInfo, Queues};
use crate::settings::Backend;
use crate::testing::{Process, TestKit};
use crate::worker::Supervisor;
use crate::{App, Enqueue, Handler};

pub(super) const SECOND: Duration = Duration::from_secs(1);
pub(super) const MINUTE: Duration = Duration::from_secs(60);
pub(super) const HOUR: Duration = Duration::from_secs(3600);
pub(super) const DAY: Duration = Duration::from_secs(86_400);

/// The services in memory, with every request counted and given a round trip's time.
pub(super) struct Metered {
    pub backend: Backend,
    pub requests: AtomicU64,
    pub job_writes: AtomicU64,
    /// It dies as soon as a transaction has been made.
    pub dies_at_commit: Mutex<Option<Process>>,
}

impl Metered {
    async fn request(&self) -> &Backend {
        self.requests.fetch_add(1, Relaxed);
        sleep(Duration::from_millis(10)).await;
        &self.backend
    }

    fn note(&self, write: &Write) {
        self.job_writes.fetch_add(write.id.job_parts().is_some().into(), Relaxed);
    }
}

#[async_trait]
impl Queues for Metered {
    async fn locate(&self, address: &Address) -> Result<String> {
        self.request().await.queues.locate(address).await
    }

    async fn describe(&self, url: &str) -> Result<QueueInfo> {
        self.request().await.queues.describe(url).await
    }

    async fn receive(
        &self,
        url: &str,
        max: usize,
        wait: Duration,
        hide_for: Duration,
    ) -> Result<Vec<Delivery>> {
        self.request().await.queues.receive(url, max, wait, hide_for).await
    }

    async fn send(&self, url: &str, messages: &[Outgoing]) -> PerEntry<String> {
        self.request().await.queues.send(url, messages).await
    }

    async fn delete(&self, url: &str, receipts: &[String]) -> PerEntry<()> {
        self.request().await.queues.delete(url, receipts).await
    }

    async fn hide(&self, url: &str, changes: &[(String, u32)]) -> PerEntry<()> {
        self.request().await.queues.hide(url, changes).await
    }
}

#[async_trait]
impl Store for Metered {
    fn table(&self) -> &str {
        self.backend.store().unwrap().table()
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Item>> {
        self.request().await.store()?.read(id).await
    }

    async fn write(&self, write: &Write) -> Result<Written> {
        self.note(write);
        self.request().await.store()?.write(write).await
    }

    async fn write_many(&self, writes: &[Arc<Write>]) -> Vec<bool> {
        writes.iter().for_each(|write| self.note(write));
        self.request().await.store().unwrap().write_many(writes).await
    }

    async fn commit(&self, ours: &Write, theirs: &[TransactWriteItem]) -> Result<Committed> {
        let committed = self.request().await.store()?.commit(ours, theirs).await;
        self.dies_at_commit.lock().take().inspect(Process::kill);
        committed
    }

    async fn write_together(&self, writes: &[Write]) -> Result<Vec<(usize, Option<Item>)>> {
        self.request().await.store()?.write_together(writes).await
    }

    async fn query(&self, query: &Query) -> Result<Page> {
        self.request().await.store()?.query(query).await
    }
}

/// Workers on one kit's queues and ledger, whose index lags.
pub(super) struct Rig {
    pub app: App,
    pub kit: TestKit,
    pub clock: Clock,
    seed: AtomicU64,
    pub metered: Arc<Metered>,
    starts: Arc<Mutex<Vec<(String, Instant)>>>,
}

impl Rig {
    pub fn new(app: impl Fn() -> App) -> Self {
        let (kit, starts) = (TestKit::new(app()), Arc::<Mutex<Vec<_>>>::default());
        kit.store.lag_index(SECOND / 2);
        let metered = Arc::new(Metered {
            backend: kit.backend(),
            requests: AtomicU64::new(0),
            job_writes: AtomicU64::new(0),
            dies_at_commit: Mutex::default(),
        });
        let noted = starts.clone();
        let app = app().around(move |context, next| {
            noted.lock().push((context.job().to_owned(), Instant::now()));
            next.run()
        });
        let clock = Clock::starting_at(kit.now().into());
        Self { app, kit, clock, seed: AtomicU64::new(1 << 32), metered, starts }
    }

    pub async fn work_in(&self, process: Process, end: impl Future) {
        self.work_with(&self.app, process, end).await;
    }

    pub async fn work_with(&self, app: &App, process: Process, end: impl Future) {
        let runtime = process.runtime(self.clock, self.seed.fetch_add(1, Relaxed));
        let (queues, store) = (self.metered.clone(), self.metered.clone());
        let backend = Backend { queues, store: Some(store), payloads: None };
        let (registry, settings) = (app.registry.clone(), self.kit.worker_settings());
        let supervisor = Supervisor::prepare(registry, &settings, backend.into(), runtime.clone());
        let served = runtime.on_engine(supervisor.await.unwrap().serve());
        unless(async { drop(end.await) }, served).await;
        process.kill();
    }

    pub async fn work_until(&self, end: impl Future) {
        self.work_in(Process::default(), end).await;
    }

    pub async fn enqueue(&self, job: &str, count: usize) {
        for number in 0..count {
            self.kit.enqueue(numbered(job, number)).await;
        }
    }

    pub fn starts_of(&self, job: &str) -> Vec<Instant> {
        self.starts.lock().iter().filter(|(name, _)| name == job).map(|(_, at)| *at).collect()
    }

    pub async fn started(&self, job: &str, count: usize, within: Duration) {
        let began = Instant::now();
        while self.starts_of(job).len() < count {
            let so_far = self.starts_of(job).len();
            assert!(began.elapsed() < within, "only {so_far} of {count} have started");
            sleep(SECOND * 5).await;
        }
    }
}

pub(super) fn numbered(job: &str, number: usize) -> Enqueue {
    Enqueue::json(&number).job(job).key(number.to_string())
}

pub(super) fn app() -> App {
    App::new("shop", ())
}

pub(super) fn taking(name: &str, time: Duration) -> Handler<usize, ()> {
    Handler::named(name, move |_, _| async move {
        sleep(time).await;
        Ok(())
    })
}

pub(super) fn failing(name: &str) -> Handler<usize, ()> {
    Handler::named(name, |_, _| async { Err("503".into()) })
}
