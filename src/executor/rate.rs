//! A rate limit shared by all workers.
//!
//! Time is cut into evenly spaced starts. One ledger item says where the unreserved ones begin, and a
//! worker reserves up to a second of them with each write.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;

use crate::app::Services;
use crate::base::Timestamp;
use crate::job::RateLimit;
use crate::ledger::record::UNFINISHED_TTL;
use crate::ledger::{Condition, FORMAT_VERSION, Write, Written, field};
use crate::message::RecordId;

// Times here are microseconds since 1970.
const NEXT: &str = "next";
const HELD_UNTIL: &str = "held_until";
const SMALLEST_BLOCK: i64 = 250_000;
const LARGEST_BLOCK: i64 = 1_000_000;
/// How late a start may be used. Timers are this coarse; any later and starts would bunch up.
const GRACE: i64 = 20_000;
/// One job's Retry-After stops all the others, so it is not trusted beyond this.
const LONGEST_HOLD: Duration = Duration::from_secs(3600);

pub(super) struct Limiter {
    pub limit: RateLimit,
    id: RecordId,
    block: Mutex<Block>,
    in_line: AtomicI64,
    held_until: AtomicI64,
}

/// The starts that this process has reserved and not used.
#[derive(Default)]
struct Block {
    next: i64,
    end: i64,
}

pub(super) struct InLine<'a>(&'a Limiter);

fn micros(time: Timestamp) -> i64 {
    time.millis() * 1000
}

impl Limiter {
    pub fn new(id: RecordId, limit: RateLimit) -> Self {
        Self {
            limit,
            id,
            block: Mutex::default(),
            in_line: AtomicI64::new(0),
            held_until: AtomicI64::new(0),
        }
    }

    fn spacing(&self) -> i64 {
        self.limit
            .spacing
            .min(crate::base::FAR_FUTURE)
            .as_nanos()
            .div_ceil(1000)
            .try_into()
            .unwrap_or(i64::MAX)
    }

    /// Counts a job as waiting, so that the next reservation is large enough.
    pub fn join_line(&self) -> InLine<'_> {
        self.in_line.fetch_add(1, Ordering::Relaxed);
        InLine(self)
    }

    /// Returns when a job may start.
    pub async fn take(&self, services: &Services) {
        let mut block = self.block.lock().await;
        let now = || micros(services.runtime.now());
        let held_until = || self.held_until.load(Ordering::Relaxed);
        loop {
            block.next = block.next.max(now() - GRACE).max(held_until());
            let is_new = block.next >= block.end;
            if is_new {
                *block = self.reserve(block.end.max(held_until()), services).await;
            }
            let wait = block.next - now();
            if wait > 0 {
                tokio::time::sleep(Duration::from_micros(wait.unsigned_abs())).await;
                if is_new && self.limit.holds_on_retry_after {
                    self.look_for_a_hold(services).await;
                }
            }
            if block.next >= held_until() {
                block.next += self.spacing();
                return;
            }
        }
    }

    async fn reserve(&self, mut earliest: i64, services: &Services) -> Block {
        let spacing = self.spacing();
        let starts_in = |span: i64| (span + spacing - 1) / spacing;
        loop {
            let starts = self
                .in_line
                .load(Ordering::Relaxed)
                .clamp(starts_in(SMALLEST_BLOCK), starts_in(LARGEST_BLOCK));
            let next = earliest.max(micros(services.runtime.now()));
            let end = next.saturating_add(starts * spacing);
            match services.ledger.insist_on(&self.advance(next, end)).await {
                Ok(Written::Applied(_)) => return Block { next, end },
                Ok(Written::Refused(item)) => {
                    earliest = item.and_then(|item| item.number(NEXT)).unwrap_or(0)
                }
                Err(error) => {
                    tracing::error!(%error, "cannot reserve starts under the rate limit");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    /// Moves the first unreserved start to `end`, if it is no later than `from`.
    fn advance(&self, from: i64, end: i64) -> Write {
        Write::update(&self.id)
            .set(field::VERSION, FORMAT_VERSION)
            .set(NEXT, end)
            .expire_at(Timestamp::from(end / 1000) + UNFINISHED_TTL)
            .when(Condition::Any(vec![
                Condition::Absent(NEXT),
                Condition::Below(NEXT, from.saturating_add(1)),
            ]))
    }

    /// Another worker may have been told to wait since these starts were reserved.
    async fn look_for_a_hold(&self, services: &Services) {
        if let Ok(Some(item)) = services.ledger.store.read(&self.id).await {
            self.held_until.fetch_max(item.number(HELD_UNTIL).unwrap_or(0), Ordering::Relaxed);
        }
    }

    /// Holds back every job under the limit, if it asks for that.
    pub async fn hold(&self, retry_after: Duration, services: &Services) {
        let until = micros(services.runtime.now() + retry_after.min(LONGEST_HOLD));
        if !self.limit.holds_on_retry_after
            || self.held_until.fetch_max(until, Ordering::Relaxed) >= until
        {
            return;
        }
        // Two writes, since starts may already be reserved beyond the hold's end.
        let later = Condition::Any(vec![
            Condition::Absent(HELD_UNTIL),
            Condition::Below(HELD_UNTIL, until),
        ]);
        for write in
            [self.advance(until, until), Write::update(&self.id).set(HELD_UNTIL, until).when(later)]
        {
            if let Err(error) = services.ledger.write(write).await {
                tracing::warn!(%error, "could not pass a Retry-After on to other workers");
            }
        }
    }
}

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        self.0.in_line.fetch_sub(1, Ordering::Relaxed);
    }
}
