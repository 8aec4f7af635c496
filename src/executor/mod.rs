//! Takes one delivery from receipt to its end. Workers, Lambda and tests all run this.
//!
//! A delivery goes through `decode`, `gate`, `lock`, `claim`, `attempt`, `settle` and `dispose`, in that
//! order, while `keeper` keeps its message hidden and its leases alive.

mod attempt;
mod breaker;
mod claim;
mod decode;
mod dispose;
mod gate;
mod keeper;
mod lock;
mod rate;
mod report;
mod settle;
mod source;
mod startup;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use tokio::sync::RwLock;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub(crate) use keeper::Held;
pub(crate) use source::Source;

use self::decode::Task;
use self::gate::Gate;
use self::keeper::Keeper;
use crate::app::{Registry, Services, Start};
use crate::base::{Runtime, Timestamp};
use crate::ledger::Ledger;
use crate::ledger::transition::Standing;
use crate::message::{Delivery, Marker};
use crate::settings::{Backend, Routes};

/// How stale a worker's knowledge of pauses may be.
pub(crate) const PAUSE_CHECK: Duration = Duration::from_secs(3);

pub(crate) struct Executor {
    pub registry: Registry,
    pub services: Arc<Services>,
    pub backend: Backend,
    pub routes: Routes,
    pub lease: Duration,
    /// Handlers that were cancelled a lease ago and are still blocking their threads.
    pub stuck_handlers: AtomicUsize,
    keeper: Arc<Keeper>,
    /// One for each of the registry's jobs.
    gates: Vec<Gate>,
    lines: lock::Lines,
    /// Shared by ordinary jobs; held alone by one that keeps crashing workers.
    process: RwLock<()>,
}

/// The time that a worker, or one Lambda invocation, has for its jobs.
#[derive(Clone, Default)]
pub(crate) struct Window {
    /// Start nothing more.
    pub stopping: CancellationToken,
    /// Cancel what is running, at no cost to it.
    pub cancelling: CancellationToken,
    pub deadline: Option<Deadline>,
}

/// A window's end, when that is known from its start.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub at: Instant,
    /// A job that starts by now has had the whole window, so it may start even if its timeout does
    /// not fit, and is charged if it runs out. A later one starts only if its timeout fits.
    pub whole_until: Instant,
}

impl Window {
    fn admits(&self, timeout: Duration) -> bool {
        let now = Instant::now();
        let fits = |deadline: Deadline| now <= deadline.whole_until || now + timeout <= deadline.at;
        !self.stopping.is_cancelled() && self.deadline.is_none_or(fits)
    }

    /// Whether an admitted job may still start, its claim having perhaps waited out an outage.
    fn still_admits(&self, timeout: Duration) -> bool {
        let fits =
            |end: Deadline| Instant::now() + timeout.min(end.at - end.whole_until) / 2 <= end.at;
        !self.stopping.is_cancelled() && self.deadline.is_none_or(fits)
    }
}

/// What is to become of a message, once the ledger has had its say.
#[derive(Debug)]
enum Disposition {
    Delete,
    DeadLetter(Vec<Marker>),
    /// Until a time already known to be within SQS's limits.
    Hide(Timestamp),
    /// Through no fault of the job's, so the message may be sent again to outlast those limits.
    Postpone(Timestamp),
}

impl Disposition {
    /// For a message with several jobs: it stays while any needs it, and comes back for the first due.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Hide(one), Self::Hide(other)) => Self::Hide(one.min(other)),
            (Self::Hide(one) | Self::Postpone(one), Self::Hide(other) | Self::Postpone(other)) => {
                Self::Postpone(one.min(other))
            }
            (Self::DeadLetter(one), Self::DeadLetter(other)) => {
                Self::DeadLetter([one, other].concat())
            }
            (Self::Delete, stronger)
            | (stronger, Self::Delete | Self::DeadLetter(_))
            | (Self::DeadLetter(_), stronger) => stronger,
        }
    }
}

impl From<Standing> for Disposition {
    fn from(standing: Standing) -> Self {
        match standing {
            Standing::Finished => Self::Delete,
            Standing::Dead(marker) => Self::DeadLetter(vec![*marker]),
            Standing::BusyUntil(time) => Self::Postpone(time),
        }
    }
}

impl Executor {
    pub fn runtime(&self) -> &Arc<Runtime> {
        &self.services.runtime
    }

    pub fn ledger(&self) -> &Ledger {
        &self.services.ledger
    }

    fn now(&self) -> Timestamp {
        self.runtime().now()
    }

    /// Starts keeping what one receive brought hidden, and splits it into chains that may run side by
    /// side: one per FIFO group, else one per message. `asked_at` is no later than the receive, and
    /// the messages have `hidden_for` left.
    pub fn hold(
        &self,
        source: &Arc<Source>,
        deliveries: Vec<Delivery>,
        asked_at: Instant,
        hidden_for: Duration,
    ) -> Vec<Vec<Held>> {
        let mut chains: Vec<Vec<Held>> = Vec::with_capacity(deliveries.len());
        for mut delivery in deliveries {
            Marker::unfold(&mut delivery.message);
            let held = self.keeper.hold(source.clone(), delivery, asked_at, hidden_for);
            let same_group = |chain: &&mut Vec<Held>| {
                chain[0].delivery.message.group == held.delivery.message.group
            };
            match source.queue.is_fifo().then(|| chains.iter_mut().find(same_group)).flatten() {
                Some(chain) => chain.push(held),
                None => chains.push(vec![held]),
            }
        }
        chains
    }

    /// Runs a chain in order, and says how many of its messages ended. The rest are hidden for later.
    pub async fn run_chain(&self, chain: &[Held], window: &Window) -> usize {
        for (position, held) in chain.iter().enumerate() {
            let disposition = self.deliver(held, window).await;
            if let Some(until) = self.dispose(held, disposition).await {
                self.keeper.hide(&chain[position..], self.now().until(until)).await;
                return position;
            }
        }
        chain.len()
    }

    async fn deliver(&self, held: &Held, window: &Window) -> Disposition {
        if window.stopping.is_cancelled() {
            return Disposition::Postpone(self.now());
        }
        let tasks = match self.decode(held).await {
            Ok(tasks) => tasks,
            Err(disposition) => return disposition,
        };
        let mut disposition = Disposition::Delete;
        for (task, start) in tasks {
            let span = report::job_span(&task);
            disposition =
                disposition.and(self.run_task(&task, start, window).instrument(span).await);
        }
        disposition
    }

    async fn run_task(&self, task: &Task<'_>, start: Start, window: &Window) -> Disposition {
        let mut pass = match self.pass_gate(task, window).await {
            Ok(pass) => pass,
            Err(disposition) => return disposition,
        };
        let passed_at = Instant::now();
        let lock = match self.take_lock(task, window).await {
            Ok(lock) => lock,
            Err(disposition) => return disposition,
        };
        let disposition = match self.claim(task, window).await {
            Ok(mut claim) => {
                self.keep_pace(task, passed_at, window).await;
                let stop = self.attempt(task, start, &mut claim, lock.as_ref(), window).await;
                self.settle(task, &claim, stop, &mut pass).await
            }
            Err(disposition) => disposition,
        };
        if let Some(lock) = lock {
            self.release_lock(lock).await;
        }
        disposition
    }
}
