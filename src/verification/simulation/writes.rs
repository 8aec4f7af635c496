//! Holds each change of a record to the guarantees: which states may follow which, and for what cause.

use super::fleet::Machine;
use super::jobs::{ATTEMPTS, RETRY_AFTER};
use super::operator;
use super::orders::{Order, Plan, Poison};
use super::waits::CUSTOMER;
use super::world::{MAX_SKEW, World};
use crate::admission::next_start;
use crate::job::Reason;
use crate::ledger::{Ending, Item, Record, State};
use crate::message::{RecordId, attribute};
use crate::queue::MAX_RECEIVES;

impl World {
    pub fn written(
        &self,
        by: &Machine,
        id: &RecordId,
        before: Option<&Item>,
        after: Option<&Item>,
    ) {
        if after.and_then(next_start) < before.and_then(next_start) {
            self.note_start_given_back(by);
        }
        let read = |item: Option<&Item>| Record::read(item?).ok();
        match (self.orders.iter().find(|order| order.id() == *id), read(after)) {
            (Some(order), after) => self.check_change(by, order, read(before), &after.unwrap()),
            (None, Some(Record { ending: Some(ending), .. })) if id.is_message() => {
                self.log(format_args!(
                    "{} buries {}: {}",
                    by.name, ending.message.body, ending.error
                ));
                self.check_burial(&ending);
            }
            (None, _) => self.log(format_args!("{} writes {id}: {after:?}", by.name)),
        }
    }

    fn check_change(&self, by: &Machine, order: &Order, before: Option<Record>, after: &Record) {
        let (number, state, tally) = (order.number, after.state, &after.tally);
        self.log(format_args!(
            "{} leaves order {number} {state:?} under {:.4}: {} failures, {} crashes",
            by.name,
            after.token,
            tally.attempts(),
            tally.crashes
        ));
        let require =
            |holds, violation: &str| self.require(holds, || format!("order {number} {violation}"));
        let failures = self.seen(number, |seen| seen.failures);
        require(tally.attempts() <= failures, "was charged for something other than a failure");
        let may_crash = self.is_stormy || self.has_stalls || self.orders.iter().any(Order::kills);
        require(may_crash || tally.crashes == 0, "was charged with a crash though nothing crashed");
        self.seen(number, |seen| seen.has_ended |= matches!(state, State::Done | State::Discarded));
        let is_parked = after.waiting.as_ref().is_some_and(|waiting| waiting.park.is_some());
        self.seen(number, |seen| seen.has_been_parked |= is_parked);
        let reason = after.ending.as_ref().map(|ending| ending.reason);
        let is_cancelled = reason == Some(Reason::Cancelled);
        let was_asked = self.waits(order, |it| it.may_be_cancelled);
        require(!is_cancelled || was_asked, "was cancelled though nobody asked");
        let Some(before) = before else { return };
        let (same_owner, latest_clock) = (before.token == after.token, self.clock.now() + MAX_SKEW);
        let keeps_its_steps =
            before.steps.done.keys().all(|step| after.steps.done.contains_key(step));
        require(keeps_its_steps, "lost a finished step");
        let is_same_claim = same_owner && state == State::Running;
        let handler = self.seen(number, |seen| seen.handler.take_if(|_| !is_same_claim));
        match (before.state, state) {
            (State::Running, State::Running) if same_owner => {
                require(after.lease_end >= before.lease_end, "had its lease shortened")
            }
            (State::Running, State::Running) => {
                self.count("takeover");
                self.seen(number, |seen| seen.crashes_in_a_row += 1);
                require(
                    before.lease_end <= latest_clock,
                    "was taken over while its lease was live",
                );
                let was_alive = handler.is_some_and(|(machine, _)| !machine.is_dead());
                require(self.is_stormy || !was_alive, "lost its lease though nothing had failed");
            }
            (State::Running, _) => {
                require(
                    !self.running().contains(&number),
                    "was settled while a handler was running it",
                );
                if let Some(ending) = &after.ending {
                    self.count(ending.reason.as_str());
                    self.seen(number, |seen| seen.has_failed_for_good |= !is_cancelled);
                    let is_just = self.is_justified(order, after, ending.reason);
                    require(
                        is_just,
                        &format!("ended as {} without cause: {}", ending.reason, ending.error),
                    );
                }
                // Under faults, a handler that returned may still have been cancelled.
                let was_clean = handler.is_some_and(|(_, has_returned)| has_returned);
                let was_judged = tally.starts == before.tally.starts;
                self.seen(number, |seen| {
                    seen.crashes_in_a_row *= u32::from(!(was_clean && was_judged))
                });
            }
            (State::Waiting, State::Running) => {
                require(before.not_before <= latest_clock, "was claimed before it was due")
            }
            (State::Dead, State::Running) => {
                self.count("reopening");
                self.seen(number, |seen| seen.crashes_in_a_row = 0);
                let death = before.ending.unwrap().death;
                let was_redriven = self.checker.lock().redriven_deaths.contains(&death);
                return require(was_redriven, "was reopened though nobody replayed that death");
            }
            (State::Dead, State::Dead | State::Discarded) if by.name == operator::NAME => {}
            (State::Waiting | State::Dead, State::Discarded)
                if by.name == CUSTOMER && is_cancelled => {}
            // A worker may cancel on behalf of the job's batch.
            (State::Waiting, State::Discarded) if is_cancelled && order.batches[0] => {}
            // A park, a waking, a signal or a "run now".
            (State::Waiting, State::Waiting) | (State::Dead, State::Dead) if same_owner => {}
            (State::Discarded, State::Discarded) if same_owner && !after.memberships.is_empty() => {
            }
            (before, after) => require(false, &format!("went from {before:?} to {after:?}")),
        }
        require(tally.attempts() >= before.tally.attempts(), "had a failure forgotten");
    }

    fn is_justified(&self, order: &Order, record: &Record, reason: Reason) -> bool {
        let crashes = self.seen(order.number, |seen| seen.crashes_in_a_row);
        let longest_wait = order.sleeps.unwrap_or_default().max(RETRY_AFTER * 5 / 4);
        let age = record.tally.since.until(self.clock.now() + MAX_SKEW + longest_wait);
        match reason {
            Reason::Exhausted => record.tally.attempts() >= ATTEMPTS,
            Reason::Crashed => {
                // One that is claimed only to be expired is not isolated, so a neighbour may crash it.
                let is_too_old = order.kind.max_age.is_some_and(|limit| age > limit);
                crashes >= order.kind.crash_limit
                    && (self.is_stormy || self.has_stalls || order.kills() || is_too_old)
            }
            Reason::Permanent => matches!(order.plan, Plan::Discard | Plan::Die),
            Reason::Cancelled => true,
            Reason::UnknownOutcome => record.steps.unknown().count() == 1,
            Reason::Undecodable => order.poison == Some(Poison::StopsDecoding),
            Reason::Expired => {
                self.max_receives < MAX_RECEIVES
                    || order.kind.max_age.is_some_and(|limit| age > limit)
                    || (order.kind.outage.is_some() && order.gets_huge_retry_after)
            }
            _ => false,
        }
    }

    fn check_burial(&self, ending: &Ending) {
        let is_a_child = ending.message.attribute(attribute::JOB) == Some("child");
        if is_a_child && self.is_stormy && ending.reason == Reason::Crashed {
            // Two kills happened to strike its decoding. It was sent, and has its end on record.
            self.child_ran(ending.message.body.clone(), &ending.key);
        }
        let Some(order) = Order::number_in(&ending.message).map(|it| &self.orders[it]) else {
            return;
        };
        self.seen(order.number, |seen| seen.died_as_a_message = true);
        let is_justified = match ending.reason {
            Reason::Crashed => self.is_stormy || order.poison == Some(Poison::KillsInDecoding),
            Reason::Undecodable => order.poison == Some(Poison::StopsDecoding),
            Reason::Expired | Reason::MovedBySqs => self.max_receives < MAX_RECEIVES,
            _ => false,
        };
        let has_its_key =
            order.keyed == super::orders::KeyedBy::Payload || ending.key == ending.message.body;
        self.require(is_justified && has_its_key, || {
            format!(
                "order {} died as a message, {} under key {}",
                order.number, ending.reason, ending.key
            )
        });
    }
}
