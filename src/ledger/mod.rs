//! The idempotency ledger: records, their transitions, and the stores that hold them.

pub(crate) mod dynamodb;
mod expression;
mod item;
#[cfg(any(test, feature = "testing"))]
pub(crate) mod memory;
pub(crate) mod operator;
mod pause;
pub(crate) mod record;
pub(crate) mod transition;
mod view;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use aws_sdk_dynamodb::types::TransactWriteItem;
use tokio::sync::Notify;

#[cfg(any(test, feature = "testing"))]
pub(crate) use item::Value;
pub(crate) use item::{
    Action, Condition, FORMAT_VERSION, Item, Page, Query, Write, Written, field,
};
pub(crate) use pause::Pauses;
pub use record::JobState;
pub(crate) use record::{Details, Ending, Record, State, Steps};
pub(crate) use transition::Owner;
pub use view::JobRecord;

use crate::base::batch::Batcher;
use crate::base::{Backoff, ErrorKind, Result, Runtime};
use crate::message::RecordId;

/// DynamoDB's limit on statements in one call.
const MAX_BATCH: usize = 25;

/// A table. Every method but `read_many` is one request, which may take effect and still fail.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    fn table(&self) -> &str;

    /// A strongly consistent read.
    async fn read(&self, id: &RecordId) -> Result<Option<Item>>;

    /// Strongly consistent reads of distinct ids: the items that exist, in any order.
    async fn read_many(&self, ids: &[RecordId]) -> Result<Vec<Item>> {
        let mut items = Vec::with_capacity(ids.len());
        for id in ids {
            items.extend(self.read(id).await?);
        }
        Ok(items)
    }

    async fn write(&self, write: &Write) -> Result<Written>;

    /// For each write, whether it plainly succeeded. No id may appear twice.
    async fn write_many(&self, writes: &[Arc<Write>]) -> Vec<bool>;

    /// `ours` and a user's writes, all or nothing.
    async fn commit(&self, ours: &Write, theirs: &[TransactWriteItem]) -> Result<Committed>;

    /// Reads the index, which may lag behind the table.
    async fn query(&self, query: &Query) -> Result<Page>;
}

#[derive(Debug, PartialEq)]
pub(crate) enum Committed {
    Ours(Written),
    /// The condition of the user's write at this index was false.
    TheirsRefused(usize),
    /// Another write to one of the items got in the way.
    Conflict,
}

/// A store with batching, and with patience through outages.
pub(crate) struct Ledger {
    pub store: Arc<dyn Store>,
    runtime: Arc<Runtime>,
    batcher: Batcher<Arc<Write>, bool>,
    waiting_out_outage: AtomicUsize,
    recovered: Notify,
}

impl Ledger {
    pub fn new(store: Arc<dyn Store>, runtime: Arc<Runtime>) -> Self {
        let batched = store.clone();
        let batcher = Batcher::start(&runtime, MAX_BATCH, move |writes| {
            write_distinct(batched.clone(), writes)
        });
        Self {
            store,
            runtime,
            batcher,
            waiting_out_outage: AtomicUsize::new(0),
            recovered: Notify::new(),
        }
    }

    /// One try. It shares a call with other writes if it can; failing that, the single write decides.
    pub async fn write(&self, write: Write) -> Result<Written> {
        let write = Arc::new(write);
        if expression::fits_a_statement(&write)
            && self.batcher.submit(write.clone()).await == Some(true)
        {
            return Ok(Written::Applied(None));
        }
        self.store.write(&write).await
    }

    /// Writes until the table answers.
    pub async fn insist_on(&self, write: &Write) -> Result<Written> {
        self.insist(|| self.write(write.clone())).await
    }

    /// Repeats `request` until the table answers, and holds polling back meanwhile.
    /// Only a request that is itself at fault fails.
    pub async fn insist<T, Request>(&self, mut request: impl FnMut() -> Request) -> Result<T>
    where
        Request: Future<Output = Result<T>>,
    {
        let mut backoff = Backoff::default();
        let mut outage = None;
        loop {
            match request().await {
                Err(error) if error.kind() != ErrorKind::Invalid => {
                    outage.get_or_insert_with(|| Outage::join(self, &error));
                    backoff.pause(&self.runtime).await;
                }
                answer => return answer,
            }
        }
    }

    /// Returns once no request is waiting out an outage.
    pub async fn available(&self) {
        loop {
            let recovered = self.recovered.notified();
            if self.waiting_out_outage.load(Ordering::SeqCst) == 0 {
                return;
            }
            recovered.await;
        }
    }
}

struct Outage<'a>(&'a Ledger);

impl<'a> Outage<'a> {
    fn join(ledger: &'a Ledger, error: &crate::base::Error) -> Self {
        if ledger.waiting_out_outage.fetch_add(1, Ordering::SeqCst) == 0 {
            tracing::warn!(%error, "the ledger is failing; polling waits until it answers");
        }
        Self(ledger)
    }
}

impl Drop for Outage<'_> {
    fn drop(&mut self) {
        if self.0.waiting_out_outage.fetch_sub(1, Ordering::SeqCst) == 1 {
            self.0.recovered.notify_waiters();
        }
    }
}

/// A repeated id would fail the whole call, and a batch of one saves nothing: both go singly.
async fn write_distinct(store: Arc<dyn Store>, writes: Vec<Arc<Write>>) -> Vec<bool> {
    let mut ids = BTreeSet::new();
    let is_first: Vec<bool> = writes.iter().map(|write| ids.insert(&write.id)).collect();
    if ids.len() < 2 {
        return vec![false; writes.len()];
    }
    let distinct: Vec<_> = writes
        .iter()
        .zip(&is_first)
        .filter(|(_, first)| **first)
        .map(|(write, _)| write.clone())
        .collect();
    let mut succeeded = store.write_many(&distinct).await.into_iter();
    is_first.into_iter().map(|first| first && succeeded.next() == Some(true)).collect()
}
