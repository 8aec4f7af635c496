//! The guarantees, checked against what the services and the handlers really did.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::fleet::Machine;
use super::mutation::ANY_DEATH;
use super::orders::{Order, PERMITS, Poison};
use super::waits::Waits;
use super::world::{MAX_SKEW, World};
use super::{batches, operator};
use crate::dead::DeadJob;
use crate::ledger::{Record, State};
use crate::message::{Delivery, Marker, Message};
use crate::queue::{MAX_RECEIVES, dead_letter_name};

#[derive(Default)]
pub(super) struct Checker {
    orders: BTreeMap<usize, Seen>,
    running: Vec<(usize, Arc<Machine>)>,
    /// For each message, how many copies of its order had been sent on when it was first received.
    forwards_before: BTreeMap<String, u32>,
    /// Each receipt's order, and that count for its message.
    receipts: BTreeMap<String, (usize, u32)>,
    /// Each receipt's message.
    messages: BTreeMap<String, String>,
    pub redriven_deaths: BTreeSet<String>,
    /// The keys under which each payload of a child has run.
    children: BTreeMap<String, BTreeSet<String>>,
    pub batches: [batches::Seen; batches::BATCHES],
}

#[derive(Default)]
pub(super) struct Seen {
    starts: u32,
    pub failures: u32,
    pub crashes_in_a_row: u32,
    /// Who has begun its handler under the current claim, and whether that has returned.
    pub handler: Option<(Arc<Machine>, bool)>,
    /// The deaths in doubt that an operator chose to retry.
    consents: BTreeSet<String>,
    wires: usize,
    /// Dead-letter copies and fresh sends.
    forwards: u32,
    pub has_ended: bool,
    pub has_been_parked: bool,
    pub died_as_a_message: bool,
    pub has_failed_for_good: bool,
    pub waits: Waits,
    idempotency_key: Option<String>,
}

impl World {
    pub fn seen<T>(&self, number: usize, look: impl FnOnce(&mut Seen) -> T) -> T {
        look(self.checker.lock().orders.entry(number).or_default())
    }

    pub fn record(&self, order: &Order) -> Option<Record> {
        self.store.item(&order.id()).map(|item| Record::read(&item).unwrap())
    }

    pub fn starts(&self, order: &Order) -> u32 {
        self.seen(order.number, |seen| seen.starts)
    }

    fn is_finished(&self, order: &Order) -> bool {
        let state = self.record(order).map(|record| record.state);
        matches!(state, Some(State::Done | State::Discarded))
    }

    /// The orders that are running where they could be stopped.
    pub fn running(&self) -> Vec<usize> {
        let running = self.checker.lock().running.clone();
        running.iter().filter(|(_, on)| !on.is_excused()).map(|(number, _)| *number).collect()
    }

    pub fn is_idle(&self, machine: &Arc<Machine>) -> bool {
        let is_running = self.checker.lock().running.iter().any(|(_, on)| Arc::ptr_eq(on, machine));
        machine.is_at_hand() && !is_running
    }

    /// Gives how many times the order has started.
    pub fn started(&self, order: &Order, machine: &Arc<Machine>, idempotency_key: &str) -> u32 {
        let number = order.number;
        self.log(format_args!("{} starts order {number}", machine.name));
        self.count("start");
        self.note_start(order, machine);
        let require =
            |holds, violation: &str| self.require(holds, || format!("order {number} {violation}"));
        let first_key = self.seen(number, |seen| {
            seen.idempotency_key.get_or_insert(idempotency_key.into()).clone()
        });
        require(first_key == idempotency_key, "changed its idempotency key");
        let now = self.clock.now();
        let (may_be_hurried, is_stopped) =
            self.waits(order, |it| (it.may_be_hurried, it.is_stopped));
        let is_due = order.run_at.is_none_or(|time| time <= now + MAX_SKEW);
        require(is_due || may_be_hurried, "started early");
        if !machine.is_excused() {
            require(!is_stopped, "started after it was cancelled");
            let record = self.record(order).filter(|record| record.state == State::Running);
            require(record.is_some(), "started without a claim");
            let age = record.map(|record| record.tally.since.until(now));
            let is_in_time =
                age.zip(order.kind.max_age).is_none_or(|(age, max)| age <= max + MAX_SKEW);
            require(is_in_time || self.has_stalls || self.is_stormy, "started past its age limit");
            let is_rival = |other: &&usize| {
                let other = &self.orders[**other];
                order.is_limited && other.is_limited && other.tenant == order.tenant
            };
            let rivals = self.running().iter().filter(is_rival).count() as u32;
            require(rivals < PERMITS, "started with its tenant at its limit");
            if rivals + 1 == PERMITS {
                self.count("full tenant");
            }
            for other in self.running() {
                let excludes = other == number || (order.is_locked && self.orders[other].is_locked);
                require(!excludes, &format!("started while order {other} ran"));
            }
        }
        // SQS itself may move a message on when the limit on receives is low.
        let keeps_order = self.is_fifo() && !order.is_urgent() && self.max_receives == MAX_RECEIVES;
        for earlier in
            self.orders[..number].iter().filter(|it| keeps_order && it.group == order.group)
        {
            let has_ended = self.seen(earlier.number, |seen| seen.has_ended);
            require(has_ended, &format!("overtook order {}", earlier.number));
        }
        let takes_a_slot = |(other, on): &&(usize, _)| {
            let other = &self.orders[*other];
            Arc::ptr_eq(on, machine)
                && other.is_urgent() == order.is_urgent()
                && !other.kind.takes_chunks
        };
        let beside = self.checker.lock().running.iter().filter(takes_a_slot).count();
        require(beside < machine.concurrency, "started with no slot free");
        self.checker.lock().running.push((number, machine.clone()));
        self.seen(number, |seen| {
            seen.handler = Some((machine.clone(), false));
            seen.starts += 1;
            seen.starts
        })
    }

    pub fn stopped(
        &self,
        order: &Order,
        machine: &Arc<Machine>,
        has_returned: bool,
        has_failed: bool,
    ) {
        let how = if has_returned { "returns from" } else { "stops" };
        self.log(format_args!("{} {how} order {}", machine.name, order.number));
        self.seen(order.number, |seen| {
            seen.failures += u32::from(has_failed);
            if let Some(handler) = seen.handler.as_mut().filter(|(on, _)| Arc::ptr_eq(on, machine))
            {
                handler.1 = has_returned;
            }
        });
        let running = &mut self.checker.lock().running;
        let is_it = |(number, on): &(usize, _)| *number == order.number && Arc::ptr_eq(on, machine);
        running.iter().position(is_it).map(|position| running.remove(position));
    }

    pub fn stepped(&self, order: &Order, machine: &Machine, step: &str) {
        let is_finished = self.record(order).is_some_and(|it| it.steps.done.contains_key(step));
        self.require(!is_finished || machine.is_excused(), || {
            format!("order {} reran finished step {step}", order.number)
        });
    }

    /// Gives how many times the order's at-most-once step has run.
    pub fn wired(&self, order: &Order) -> usize {
        let (wires, consents) = self.seen(order.number, |seen| {
            seen.wires += 1;
            (seen.wires, seen.consents.len())
        });
        self.require(wires <= consents + 1, || {
            format!(
                "order {} repeated an at-most-once step that nobody chose to repeat",
                order.number
            )
        });
        wires
    }

    pub fn consented(&self, job: &DeadJob) {
        self.count("consent");
        self.seen(job.key().parse().unwrap(), |seen| {
            seen.consents.insert(job.ending.death.clone())
        });
    }

    pub fn child_ran(&self, payload: String, key: &str) {
        self.check_callback(&payload);
        self.count(if payload.starts_with("refund") { "refund" } else { "child" });
        self.checker.lock().children.entry(payload).or_default().insert(key.to_owned());
    }

    pub fn runs_of_child(&self, payload: &str) -> usize {
        self.checker.lock().children.get(payload).map_or(0, BTreeSet::len)
    }

    pub fn received(&self, number: usize, delivery: &Delivery) {
        let forwards = self.seen(number, |seen| seen.forwards);
        let checker = &mut *self.checker.lock();
        let forwards = *checker.forwards_before.entry(delivery.id.clone()).or_insert(forwards);
        checker.messages.insert(delivery.receipt.clone(), delivery.id.clone());
        checker.receipts.insert(delivery.receipt.clone(), (number, forwards));
    }

    /// A message has been sent to a dead-letter queue, or afresh to its own.
    pub fn forwarded(&self, by: &Machine, url: &str, message: &Message) {
        let Some(number) = Order::number_in(message) else { return };
        self.log(format_args!("{} sends order {number} to {url}", by.name));
        let (marker, is_dead_letter) = (Marker::of(message), url.contains("-dlq"));
        if is_dead_letter {
            let has_record =
                marker.as_ref().is_some_and(|it| self.store.item(&it.record).is_some());
            self.require(has_record, || {
                format!("order {number} was dead-lettered without a record")
            });
        }
        if by.name == batches::SENDER {
            // It is another message, and stands in for none.
        } else if by.name != operator::NAME {
            self.seen(number, |seen| {
                seen.forwards += 1;
                seen.has_ended |= is_dead_letter;
            });
        } else if !is_dead_letter {
            marker.inspect(|marker| self.redriven(marker));
        }
    }

    pub fn deleting(&self, by: &Machine, receipt: &str) {
        let Some((number, forwards)) = self.checker.lock().receipts.get(receipt).copied() else {
            return;
        };
        self.log(format_args!("{} deletes {receipt}", by.name));
        let is_parked = self.is_parked(&self.orders[number]);
        if is_parked {
            self.count("park");
        }
        let order = &self.orders[number];
        // A delete that follows a park may land after another copy has claimed the job.
        let has_a_successor = || {
            let is_another = |it: &Delivery| {
                Order::number_in(&it.message) == Some(number)
                    && self.checker.lock().messages.get(receipt) != Some(&it.id)
            };
            self.seen(number, |seen| seen.has_been_parked)
                && self.queues.peek(&self.queue).iter().any(is_another)
        };
        // A cancelled batch's scheduled member is counted, and gets no record.
        let is_called_off = order.run_at.is_some()
            && order.batches[0]
            && self.checker.lock().batches[0].may_be_cancelled;
        let is_safe = is_parked
            || is_called_off
            || has_a_successor()
            || self.is_finished(&self.orders[number])
            || self.seen(number, |seen| seen.forwards > forwards);
        self.require(is_safe, || format!("order {number} was deleted before it had ended"));
    }

    pub fn redriven(&self, marker: &Marker) {
        let current = || {
            Record::read(&self.store.item(&marker.record)?).ok()?.ending.map(|ending| ending.death)
        };
        let death = if marker.death == ANY_DEATH { current() } else { Some(marker.death.clone()) };
        self.checker.lock().redriven_deaths.extend(death);
    }

    pub fn check_the_end(&self) {
        self.require(self.is_drained(), || {
            "jobs had not ended long after the faults stopped".into()
        });
        let queues = [self.dead_letters.clone(), dead_letter_name(super::orders::URGENT)];
        let copies: Vec<_> = queues.iter().flat_map(|queue| self.queues.peek(queue)).collect();
        let has_had_kills = self.is_stormy || self.orders.iter().any(Order::kills);
        for order in &self.orders {
            let (number, state) = (order.number, self.record(order).map(|record| record.state));
            let require = |holds, violation: &str| {
                self.require(holds, || format!("order {number} {violation} while {state:?}"))
            };
            // A message can die, or be moved, without its job: but a job that has been tried takes
            // its death with it, unless a crash came in between.
            let may_die_apart = self.max_receives < MAX_RECEIVES
                || (self.seen(number, |seen| seen.died_as_a_message)
                    && (has_had_kills
                        || self.has_stalls
                        || order.poison != Some(Poison::StopsDecoding)));
            let has_a_copy =
                copies.iter().any(|copy| Order::number_in(&copy.message) == Some(number));
            let is_dead = has_a_copy && (state == Some(State::Dead) || may_die_apart);
            require(self.is_finished(order) || is_dead, "was lost");

            let is_done = state == Some(State::Done);
            let effects = self.store.committed().iter().filter(|it| **it == order.effect()).count();
            require(
                effects == usize::from(order.commits && is_done),
                &format!("had {effects} effects"),
            );
            let ran = |what| self.runs_of_child(&format!("{what} of {number}"));
            let (children, follow_ups) = (ran("child"), ran("follow-up"));
            let least = if order.has_children && is_done { 3 } else { 0 };
            require((least..=3).contains(&children), &format!("had {children} of its 3 children"));
            let expected = usize::from(order.has_follow_up && is_done);
            require(follow_ups == expected, &format!("had {follow_ups} follow-ups"));
            let has_failed = self.seen(number, |seen| seen.has_failed_for_good);
            let (refunds, is_owed) = (ran("refund"), has_failed && order.kind.refunds);
            // The refund is made from the payload.
            let may_go_without = order.poison == Some(Poison::StopsDecoding) && refunds == 0;
            require(
                refunds == usize::from(is_owed) || may_go_without,
                &format!("had {refunds} refunds"),
            );
            self.check_waits(order);
        }
    }
}
