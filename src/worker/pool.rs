//! One queue's slots, and the polls that fill them.

use std::sync::Arc;
use std::time::Duration;

use metrics::{counter, gauge};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::base::aws::DEADLINE;
use crate::base::measure::record;
use crate::base::{Backoff, Error, ErrorKind, Result, unless};
use crate::executor::{Executor, Source, Window};
use crate::message::Delivery;
use crate::message::limits::{LONG_POLL, MAX_BATCH};

const MAX_POLLS: usize = 64;
/// Keeps an endpoint that does not long-poll from being asked in a tight loop.
const SHORTEST_EMPTY_POLL: Duration = Duration::from_millis(100);

pub(super) struct Pool {
    pub source: Arc<Source>,
    executor: Arc<Executor>,
    window: Window,
    abandon_polls: CancellationToken,
    load: Mutex<Load>,
    changed: Notify,
}

struct Load {
    /// Slots with no job and no poll asking for one. A FIFO group takes one, however many it holds.
    free: usize,
    open_polls: usize,
    /// Grows while polls come back full, and falls to one when the queue is idle.
    wanted_polls: usize,
    has_received: bool,
    failure: Option<Error>,
    /// Slots that open polls are asking for.
    asked_for: usize,
    /// When the newest poll was opened. `None` while there is a reason not to poll.
    polled_at: Option<Instant>,
    is_resting: bool,
}

/// Gives its slots back on every path, a panic included.
struct Slots {
    pool: Arc<Pool>,
    count: usize,
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.pool.load.lock().free += self.count;
        self.pool.changed.notify_waiters();
    }
}

impl Pool {
    pub fn new(
        executor: Arc<Executor>,
        source: Arc<Source>,
        window: Window,
        abandon_polls: CancellationToken,
    ) -> Arc<Self> {
        let load = Load {
            free: source.concurrency,
            open_polls: 0,
            wanted_polls: 1,
            has_received: false,
            failure: None,
            asked_for: 0,
            polled_at: None,
            is_resting: false,
        };
        Arc::new(Self {
            source,
            executor,
            window,
            abandon_polls,
            load: Mutex::new(load),
            changed: Notify::new(),
        })
    }

    /// Polls until the window closes, then waits for every slot to be free.
    pub async fn serve(self: Arc<Self>) -> Result<()> {
        let polled = tokio::select! {
            biased;
            () = self.window.stopping.cancelled() => Ok(()),
            error = self.keep_polling() => Err(error),
        };
        self.until(|load| {
            (load.free == self.source.concurrency && load.open_polls == 0).then_some(())
        })
        .await;
        polled
    }

    pub async fn polls_closed(&self) {
        self.until(|load| (load.open_polls == 0).then_some(())).await;
    }

    /// Opens no more polls, or opens them again.
    pub fn rest(&self, is_resting: bool) {
        self.load.lock().is_resting = is_resting;
        self.changed.notify_waiters();
    }

    pub fn measure(&self) {
        let (slots, queue) = (self.source.concurrency, [("queue", self.source.name.to_string())]);
        let load = self.load.lock();
        let busy = slots.saturating_sub(load.free + load.asked_for);
        drop(load);
        record(|| {
            gauge!("steadfast_slots", &queue).set(slots as f64);
            gauge!("steadfast_slots_busy", &queue).set(busy as f64);
            // Prometheus sees no increase in a series that starts at one.
            counter!("steadfast_deaths_total", &queue).increment(0);
        });
    }

    /// Whether polls have stopped for no reason. One that fails still counts as a poll.
    pub fn has_stalled(&self) -> bool {
        let load = self.load.lock();
        let is_full = load.free == 0 && load.open_polls == 0;
        let is_overdue = load.polled_at.is_some_and(|at| at.elapsed() > LONG_POLL + DEADLINE * 2);
        is_overdue && !is_full && !self.window.stopping.is_cancelled()
    }

    async fn until<T>(&self, mut check: impl FnMut(&mut Load) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = check(&mut self.load.lock()) {
                return value;
            }
            changed.await;
        }
    }

    /// Returns only if the very first poll is denied, which is a fault in the deployment.
    async fn keep_polling(self: &Arc<Self>) -> Error {
        let mut backoff = Backoff::default();
        loop {
            // A lone free slot is filled at once, unless a poll that is already open will do that.
            self.until(|load| {
                let needed = if load.open_polls == 0 { 1 } else { MAX_BATCH };
                (load.open_polls < load.wanted_polls && load.free >= needed).then_some(())
            })
            .await;
            let (failure, has_received) = {
                let mut load = self.load.lock();
                (load.failure.take(), load.has_received)
            };
            match failure {
                Some(error) if error.kind() == ErrorKind::Denied && !has_received => {
                    return error.context(format_args!("cannot use queue `{}`", self.source.name));
                }
                Some(error) => {
                    tracing::warn!(%error, queue = &*self.source.name, "could not poll; trying again");
                    backoff.pause(self.executor.runtime()).await;
                }
                None => backoff = Backoff::default(),
            }
            self.load.lock().polled_at = None;
            self.until(|load| (!load.is_resting).then_some(())).await;
            self.source.unpaused().await;
            self.executor.ledger().available().await;
            let mut load = self.load.lock();
            let count = load.free.min(MAX_BATCH);
            load.free -= count;
            load.asked_for += count;
            load.open_polls += 1;
            load.polled_at = Some(Instant::now());
            drop(load);
            self.executor.runtime().spawn(self.clone().poll(Slots { pool: self.clone(), count }));
        }
    }

    /// A poll is not abandoned at shutdown, or it could still take messages and leave them hidden.
    async fn poll(self: Arc<Self>, mut slots: Slots) {
        let (asked, asked_at, executor) = (slots.count, Instant::now(), &self.executor);
        let receive = executor.backend.queues.receive(
            &self.source.queue.url,
            asked,
            LONG_POLL,
            executor.lease,
        );
        let reply = unless(self.abandon_polls.cancelled(), receive).await.unwrap_or(Ok(Vec::new()));
        let (deliveries, failure): (Vec<Delivery>, _) = match reply {
            Ok(deliveries) => (deliveries, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let received = deliveries.len();
        for chain in executor.hold(&self.source, deliveries, asked_at, executor.lease) {
            let count = slots.count.min(1);
            slots.count -= count;
            let slot = Slots { pool: self.clone(), count };
            executor.runtime().spawn(async move {
                slot.pool.executor.run_chain(&chain, &slot.pool.window).await;
                drop((chain, slot));
            });
        }
        if received == 0 && failure.is_none() {
            tokio::time::sleep_until(asked_at + SHORTEST_EMPTY_POLL).await;
        }
        let mut load = self.load.lock();
        load.open_polls -= 1;
        load.asked_for -= asked;
        load.wanted_polls = match received {
            0 => 1,
            _ if received * 2 >= asked => (load.wanted_polls + 1).min(MAX_POLLS),
            _ => (load.wanted_polls - 1).max(1),
        };
        load.has_received |= failure.is_none();
        load.failure = failure;
        drop(load);
    }
}
