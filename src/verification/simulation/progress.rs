//! Beyond safety: a job that nothing stands in the way of must start, and a rate limit must be both
//! kept and used.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::fleet::Machine;
use super::jobs::RETRY_AFTER;
use super::orders::{Order, PERMITS};
use super::world::{LEASE, MAX_SKEW, World};
use crate::ledger::record::TOKEN;
use crate::ledger::{Item, Line, Pauses, Record, State};
use crate::message::RecordId;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// For a pause to be noticed, a start to be reserved, and a few requests.
const SLACK: Duration = Duration::from_secs(12);
const ASKS_AGAIN: Duration = Duration::from_secs(10);

/// A rate limit's name, and its tenant if it is kept for each.
type Limit = (&'static str, Option<usize>);

#[derive(Default)]
pub(super) struct Progress {
    /// The orders that have been sent and have never started.
    unstarted: BTreeMap<usize, Unstarted>,
    /// When each start under each limit was.
    starts: BTreeMap<Limit, Vec<Instant>>,
}

struct Unstarted {
    /// Since when nothing has stood in its way.
    free_since: Instant,
    receives: u32,
    received_by: Option<Arc<Machine>>,
}

/// Each of the order's rate limits, by name.
fn limits(order: &Order) -> impl Iterator<Item = (Limit, Duration)> {
    let tenant = order.kind.paces_by_tenant.then_some(order.tenant);
    let named = move |name: &Option<_>| name.map_or((order.kind.name, tenant), |name| (name, None));
    order.kind.rates.iter().map(move |(name, spacing)| (named(name), *spacing))
}

impl World {
    pub fn note_sent(&self, order: &Order) {
        let unstarted = Unstarted { free_since: Instant::now(), receives: 0, received_by: None };
        if self.starts(order) == 0 {
            self.progress.lock().unstarted.entry(order.number).or_insert(unstarted);
        }
    }

    pub fn note_received(&self, number: usize, receives: u32, by: &Arc<Machine>) {
        if let Some(order) = self.progress.lock().unstarted.get_mut(&number) {
            (order.receives, order.received_by) = (order.receives.max(receives), Some(by.clone()));
        }
    }

    /// A start may have gone to a bystander, or with a worker that died or stopped.
    pub fn note_disturbance(&self) {
        self.restart_clocks(|order| !order.kind.rates.is_empty());
    }

    /// A worker that was refused a start does not ask again at once, though it may be given back.
    pub fn note_start_given_back(&self, by: &Machine) {
        for (number, order) in &mut self.progress.lock().unstarted {
            let is_slow = limits(&self.orders[*number]).any(|(_, spacing)| spacing > ASKS_AGAIN);
            if is_slow && order.received_by.as_ref().is_some_and(|it| it.name != by.name) {
                order.free_since = Instant::now().min(order.free_since + ASKS_AGAIN);
            }
        }
    }

    fn restart_clocks(&self, of: impl Fn(&Order) -> bool) {
        let unstarted = &mut self.progress.lock().unstarted;
        let affected = unstarted.iter_mut().filter(|(number, _)| of(&self.orders[**number]));
        affected.for_each(|(_, order)| order.free_since = Instant::now());
    }

    pub fn note_start(&self, order: &Order, machine: &Machine) {
        self.progress.lock().unstarted.remove(&order.number);
        for (name, spacing) in limits(order) {
            self.restart_clocks(|other| limits(other).any(|(theirs, _)| theirs == name));
            // A chunk's jobs are paced as they join it, and begin together.
            if machine.is_excused() || order.kind.takes_chunks {
                continue;
            }
            // A start may be used a second late, or five if it had to wait for the ledger or another
            // limit, and a slow claim may put one more in any period.
            let may_be_late = self.is_stormy || self.has_stalls || self.has_a_job_with_two_limits();
            let slack = MAX_SKEW + Duration::from_millis(if may_be_late { 5300 } else { 1300 });
            let spare = u32::from(may_be_late);
            let earlier = self.progress.lock().starts.entry(name).or_default().clone();
            let is_too_soon =
                |(gaps, at): (u32, &Instant)| at.elapsed() + slack < spacing * (gaps - spare);
            self.require(!(1..).zip(earlier.iter().rev()).any(is_too_soon), || {
                format!("order {} broke rate limit {name:?}", order.number)
            });
            self.progress.lock().starts.entry(name).or_default().push(Instant::now());
        }
    }

    fn has_a_job_with_two_limits(&self) -> bool {
        self.kinds.iter().any(|kind| kind.rates.len() > 1)
    }

    /// Under faults of the network anything may be late, so this is for the other histories.
    pub async fn watch_progress(&self) {
        loop {
            sleep(LOOK_INTERVAL).await;
            let numbers = Vec::from_iter(self.progress.lock().unstarted.keys().copied());
            for order in numbers.into_iter().filter(|_| !self.is_stormy).map(|it| &self.orders[it])
            {
                self.look_at(order);
            }
        }
    }

    fn look_at(&self, order: &Order) {
        let is_free = self.is_free_to_start(order);
        let mut progress = self.progress.lock();
        let Some(unstarted) = progress.unstarted.get_mut(&order.number) else { return };
        // Lambda decides who gets a message, and keeps it for the length of an invocation.
        // So does a busy worker that gathers chunks.
        let gathers = !order.is_urgent() && self.kinds.iter().any(|kind| kind.takes_chunks);
        let keeps_it = |by: &Arc<Machine>| !by.is_at_hand() || (gathers && !self.is_idle(by));
        let is_stranded = unstarted.received_by.as_ref().is_some_and(keeps_it);
        if !is_free || is_stranded {
            unstarted.free_since = Instant::now();
        }
        let steps_aside_for = Duration::from_secs(unstarted.receives.min(60).into());
        let obeys = if order.kind.obeys_retry_after { RETRY_AFTER } else { Duration::ZERO };
        let for_limits = limits(order).map(|(_, spacing)| spacing + obeys).sum::<Duration>();
        // Only the main queue's jobs have anything to step aside for.
        let allowed = if order.is_urgent() { LEASE } else { SLACK + steps_aside_for + for_limits };
        let is_late = unstarted.free_since.elapsed() > allowed;
        drop(progress);
        self.require(!is_late, || match order.kind.rates.is_empty() {
            true => format!("healthy {} order {} was held up", order.kind.name, order.number),
            false => {
                format!("order {} waited for a rate limit that was not being used", order.number)
            }
        });
    }

    fn is_free_to_start(&self, order: &Order) -> bool {
        let has_an_idle_worker = self.machines.lock().iter().any(|machine| self.is_idle(machine));
        // A suspect has its process until its commit has gone through, and waits for any other's.
        let is_a_suspect = |it: &Record| it.tally.crashes > 0 || it.lease_end < self.clock.now();
        let is_running = |it: &Record| it.state == State::Running;
        let mut running = self.orders.iter().filter_map(|it| self.record(it)).filter(is_running);
        let has_killers = self.orders.iter().any(Order::kills);
        if self.is_throttling_commits() && running.any(|it| has_killers || is_a_suspect(&it)) {
            return false;
        }
        // An urgent job that went down with two workers is a suspect itself.
        if self.record(order).is_some_and(|it| it.tally.crashes > 0) {
            return false;
        }
        // It also keeps the process for up to ten seconds while it waits for a rate limit or a probe.
        let is_a_paced_suspect = |order: &Order| {
            let is_unended = |it: &Record| it.ended_at.is_none();
            (!order.kind.rates.is_empty() || order.kind.outage.is_some())
                && self.record(order).filter(is_unended).is_some_and(|it| {
                    it.tally.crashes_in_a_row() > 0 || (is_running(&it) && is_a_suspect(&it))
                })
        };
        if order.is_urgent() && self.orders.iter().any(is_a_paced_suspect) {
            return false;
        }
        // A message that was being decoded when a neighbour killed its worker waits to be alone.
        let is_a_suspects_note =
            |item: &Item| item.id().0.starts_with("delivery#urgent#") && item.text(TOKEN).is_some();
        if order.is_urgent() && self.store.items().iter().any(is_a_suspects_note) {
            return false;
        }
        if order.is_urgent() || !has_an_idle_worker {
            return has_an_idle_worker;
        }
        let pauses = Pauses::read(self.store.item(&Pauses::id(&self.queue)).as_ref());
        let lock = self.store.item(&RecordId::of("lock", "simulation", "shared"));
        let lock_ends = lock.and_then(|lock| lock.time("lease_end"));
        let is_locked_out = order.is_locked && lock_ends.is_some_and(|end| end >= self.clock.now());
        let is_taken = |number| {
            let permit = Line::permit(
                &RecordId::of("lock", "simulation", &format!("tenant {}", order.tenant)),
                number,
            );
            self.store.item(&permit).and_then(|it| it.time("lease_end")) >= Some(self.clock.now())
        };
        let is_locked_out = is_locked_out || (order.is_limited && (0..PERMITS).all(is_taken));
        let has_other_gates = order.kind.outage.is_some() || order.kind.concurrency.is_some();
        !(self.is_fifo()
            || self.is_throttling_commits()
            || self.record(order).is_some()
            || order.poison.is_some()
            || order.run_at.is_some_and(|time| time > self.clock.now())
            || pauses.covers(order.kind.name)
            || order.kind.app_is_down.as_ref().is_some_and(|it| self.elapsed() < it.end + SLACK)
            || is_locked_out
            || has_other_gates)
    }
}
