//! Counting takes a walk of the whole index, so pages share a recent count and wait only briefly
//! for a newer one.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Site;
use crate::base::Result;
use crate::dead::{Census, Filter, Status};

const LONGEST_WAIT: Duration = Duration::from_millis(400);
/// A count is reused for this many times as long as it took, which bounds the table's load.
const REUSE: u32 = 5;
const CATCH_UP_EVERY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Counts {
    by_status: [Counter; Status::ALL.len()],
    caught_up: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Counter {
    latest: watch::Sender<Option<Count>>,
    counting: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone)]
struct Count {
    census: Result<Arc<Census>>,
    good_until: Instant,
}

pub(super) struct Counted {
    /// `None` until the first count ends.
    pub census: Option<Arc<Census>>,
    /// Whether a newer count is under way.
    pub is_behind: bool,
}

impl Counts {
    /// For when jobs have been retried, deleted or taken in.
    pub fn expire(&self) {
        for counter in &self.by_status {
            counter.latest.send_if_modified(|latest| {
                latest.iter_mut().for_each(|count| count.good_until = Instant::now());
                false
            });
        }
    }
}

impl Site {
    pub(super) async fn count(self: &Arc<Self>, status: Status) -> Result<Counted> {
        let counter = &self.counts.by_status[status as usize];
        let mut latest = counter.latest.subscribe();
        let mut is_behind =
            latest.borrow().as_ref().is_none_or(|it| it.good_until <= Instant::now());
        if is_behind {
            if let Ok(counting) = counter.counting.clone().try_lock_owned() {
                let (inbox, publish) = (self.inbox.clone(), counter.latest.clone());
                tokio::spawn(async move {
                    let started = Instant::now();
                    let census = inbox.census(&Filter::new().status(status)).await.map(Arc::new);
                    let good_until = Instant::now() + started.elapsed() * REUSE;
                    publish.send_replace(Some(Count { census, good_until }));
                    drop(counting);
                });
            }
            is_behind = timeout(LONGEST_WAIT, latest.changed()).await.is_err();
        }
        let census = latest.borrow().clone().map(|count| count.census).transpose()?;
        Ok(Counted { census, is_behind })
    }

    /// While someone is looking, takes in what SQS has moved.
    pub(super) fn catch_up_soon(self: &Arc<Self>) {
        let mut caught_up = self.counts.caught_up.lock();
        if self.guard.read_only || caught_up.is_some_and(|last| last.elapsed() < CATCH_UP_EVERY) {
            return;
        }
        *caught_up = Some(Instant::now());
        let site = self.clone();
        tokio::spawn(async move {
            match site.inbox.catch_up().await {
                Ok(synced) if synced.taken_in > 0 => site.counts.expire(),
                Ok(_) => {}
                Err(error) => tracing::warn!(%error, "could not check the dead-letter queue"),
            }
        });
    }
}
