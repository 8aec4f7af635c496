//! The polls that keep one queue's slots full.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use metrics::{counter, gauge};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::pace::Pace;
use crate::admission::Window;
use crate::base::aws::DEADLINE;
use crate::base::measure::record;
use crate::base::{Error, ErrorKind, GiveUp, Result, Timestamp, unless};
use crate::executor::{Executor, Source};
use crate::ledger::presence::QueueSlots;
use crate::message::Delivery;
use crate::message::limits::{LONG_POLL, MAX_BATCH};

const MAX_POLLS: usize = 64;
/// Under a backlog, however busy our thread is. With fewer, jobs move in such small bunches that
/// waking threads for them costs a fifth more.
const BACKLOG_POLLS: usize = 4;
/// What a small pool needs in hand beyond its slots for its requests to be full. In a large one, more
/// than a share of its size only costs memory.
const SPARE: usize = 2 * MAX_BATCH;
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
    /// Messages that have a slot or want one, and those that open polls are asking for. A FIFO group
    /// counts as one, however many it holds.
    taken: usize,
    /// Messages whose jobs have run, and that are being recorded and deleted.
    settling: usize,
    pace: Pace,
    open_polls: usize,
    /// Grows while polls come back full and our thread has time to spare, and falls to one when the queue
    /// is idle. With no time to spare, more messages would only wait, and crowd the processor's cache.
    wanted_polls: usize,
    has_received: bool,
    /// The error of the latest poll.
    failure: Option<Error>,
    /// When the newest poll was opened. `None` while there is a reason not to poll.
    polled_at: Option<Instant>,
    is_resting: bool,
    /// When a poll last found the queue empty.
    caught_up_at: Instant,
    /// When the oldest message received lately was sent.
    oldest: Option<Timestamp>,
}

impl Load {
    fn first_denial(&self) -> Option<&Error> {
        self.failure.as_ref().filter(|it| it.kind() == ErrorKind::Denied && !self.has_received)
    }
}

/// Places in a pool's load, which it gives back on every path, a panic included.
struct Places {
    pool: Arc<Pool>,
    count: usize,
    is_settling: AtomicBool,
}

impl Places {
    fn new(pool: &Arc<Pool>, count: usize) -> Self {
        Self { pool: pool.clone(), count, is_settling: AtomicBool::new(false) }
    }

    /// Makes room for another message, unless settling has fallen behind.
    fn begin_settling(&self, received_at: Instant) {
        let mut load = self.pool.load.lock();
        load.pace.note_end(received_at, Instant::now());
        let capacity = self.pool.source.capacity;
        if load.settling < capacity.saturating_mul(2).min(capacity / 2 + SPARE + MAX_BATCH) {
            (load.taken, load.settling) = (load.taken - self.count, load.settling + self.count);
            self.is_settling.store(true, Relaxed);
            self.pool.changed.notify_waiters();
        }
    }
}

impl Drop for Places {
    fn drop(&mut self) {
        let Load { taken, settling, .. } = &mut *self.pool.load.lock();
        *if *self.is_settling.get_mut() { settling } else { taken } -= self.count;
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
            taken: 0,
            settling: 0,
            pace: Pace::new(Instant::now()),
            open_polls: 0,
            wanted_polls: 1,
            has_received: false,
            failure: None,
            polled_at: None,
            is_resting: false,
            caught_up_at: Instant::now(),
            oldest: None,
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

    /// Polls until the window closes, then waits for every message to be dealt with.
    pub async fn serve(self: Arc<Self>) -> Result<()> {
        let polled = tokio::select! {
            biased;
            () = self.window.stopping.cancelled() => Ok(()),
            error = self.keep_polling() => Err(error),
        };
        self.until(|load| (load.taken + load.settling + load.open_polls == 0).then_some(())).await;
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

    pub fn slots(&self) -> QueueSlots {
        let (slots, busy) = (self.source.slots.count, self.source.slots.busy());
        QueueSlots { queue: self.source.name.to_string(), slots, busy }
    }

    pub fn measure(&self) {
        let QueueSlots { queue, slots, busy } = self.slots();
        let queue = [("queue", queue)];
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
        let is_full = load.taken >= self.source.capacity && load.open_polls == 0;
        let is_overdue = load.polled_at.is_some_and(|at| at.elapsed() > LONG_POLL + DEADLINE * 2);
        is_overdue && !is_full && !self.window.stopping.is_cancelled()
    }

    /// Whether the queue is missing or the credentials are not accepted, which waiting will not mend.
    pub fn is_refused(&self) -> bool {
        self.load.lock().failure.as_ref().is_some_and(Error::needs_a_person)
    }

    /// How long it is since the queue was found empty, and when the oldest message received since the
    /// last call was sent.
    pub fn take_lag(&self) -> (Duration, Option<Timestamp>) {
        let mut load = self.load.lock();
        (load.caught_up_at.elapsed(), load.oldest.take())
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
        loop {
            let asked = self.until(|load| {
                if let Some(denial) = load.first_denial() {
                    return Some(Err(denial.clone()));
                }
                let count = self.next_poll(load)?;
                load.taken += count;
                load.open_polls += 1;
                load.polled_at = Some(Instant::now());
                Some(Ok(count))
            });
            match asked.await {
                Ok(count) => {
                    self.executor.runtime().spawn(self.clone().poll(Places::new(self, count)));
                }
                Err(denial) => {
                    return denial.context(format_args!("cannot use queue `{}`", self.source.name));
                }
            }
        }
    }

    /// How many messages to ask for, if it is time for a poll.
    fn next_poll(&self, load: &Load) -> Option<usize> {
        let capacity = self.source.capacity;
        let most_ahead =
            if self.source.may_receive_ahead() { capacity.min(SPARE.max(capacity / 4)) } else { 0 };
        let ahead = load.pace.ahead(Instant::now()).min(most_ahead);
        let room = capacity.saturating_add(ahead).saturating_sub(load.taken);
        // A lone free slot is filled at once, unless an open poll or a waiting message will do that.
        let needed = if load.open_polls == 0 { (ahead / 2).clamp(1, MAX_BATCH) } else { MAX_BATCH };
        (load.open_polls < load.wanted_polls && room >= needed).then_some(room.min(MAX_BATCH))
    }

    /// One request, once there is no reason not to make it. Gives the messages and when it was made.
    ///
    /// It is not abandoned at shutdown, or it could still take messages and leave them hidden.
    async fn receive(&self, count: usize) -> Result<(Vec<Delivery>, Instant)> {
        let (executor, url) = (&self.executor, &self.source.queue.url);
        self.load.lock().polled_at = None;
        let ready = async {
            self.until(|load| (!load.is_resting).then_some(())).await;
            executor.ready_for(&self.source).await;
        };
        unless(self.window.stopping.cancelled(), ready).await;
        let asked_at = *self.load.lock().polled_at.insert(Instant::now());
        if self.window.stopping.is_cancelled() {
            return Ok((Vec::new(), asked_at));
        }
        let receive = executor.queues.receive(url, count, LONG_POLL, executor.lease);
        let reply = unless(self.abandon_polls.cancelled(), receive).await.unwrap_or(Ok(Vec::new()));
        let mut load = self.load.lock();
        load.has_received |= reply.is_ok();
        if let Ok(deliveries) = &reply {
            load.oldest = deliveries.iter().map(|it| it.sent_at).chain(load.oldest).min();
            if deliveries.is_empty() {
                load.caught_up_at = Instant::now();
            }
        }
        load.failure = reply.as_ref().err().cloned();
        reply.map(|deliveries| (deliveries, asked_at))
    }

    /// Of the polls that fail together, only the last keeps trying.
    fn tries_again(&self, error: &Error) -> bool {
        let load = self.load.lock();
        let tries_again = load.open_polls == 1 && load.first_denial().is_none();
        drop(load);
        if tries_again {
            tracing::warn!(%error, queue = &*self.source.name, "could not poll; trying again");
        }
        tries_again && !self.window.stopping.is_cancelled()
    }

    async fn poll(self: Arc<Self>, mut places: Places) {
        let (asked, executor) = (places.count, &self.executor);
        let tries_again = |error: &Error| self.tries_again(error);
        let rests = executor.runtime().rests();
        let polled = executor.runtime().retry(GiveUp::Never, tries_again, || self.receive(asked));
        let polled = polled.await;
        let has_rested = rests.is_none() || executor.runtime().rests() > rests;
        let is_empty = polled.as_ref().is_ok_and(|(deliveries, _)| deliveries.is_empty());
        let (deliveries, asked_at) = polled.unwrap_or_else(|_| (Vec::new(), Instant::now()));
        let (received, received_at) = (deliveries.len(), Instant::now());
        for chain in executor.accept(&self.source, deliveries, asked_at, executor.lease) {
            let place = Places::new(&self, places.count.min(1));
            places.count -= place.count;
            executor.runtime().spawn(async move {
                let has_run = || place.begin_settling(received_at);
                place.pool.executor.run_chain(&chain, &place.pool.window, Some(&has_run)).await;
                drop((chain, place));
            });
        }
        if is_empty {
            tokio::time::sleep_until(asked_at + SHORTEST_EMPTY_POLL).await;
        }
        let mut load = self.load.lock();
        load.open_polls -= 1;
        let may_grow = has_rested || load.wanted_polls < BACKLOG_POLLS;
        load.wanted_polls = match received {
            0 => 1,
            _ if received * 2 < asked => (load.wanted_polls - 1).max(1),
            _ if may_grow => (load.wanted_polls + 1).min(MAX_POLLS),
            _ => (load.wanted_polls - 1).max(BACKLOG_POLLS),
        };
        drop(load);
    }
}
