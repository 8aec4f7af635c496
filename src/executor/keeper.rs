//! Owns every held message's visibility and every lease, and renews them together.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join, join_all};
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Source;
use crate::app::Services;
use crate::base::{Backoff, Error, ErrorKind, Result, unless, whole_seconds};
use crate::ledger::{Owner, Written};
use crate::message::Delivery;
use crate::message::limits::MAX_HIDDEN;

/// Kept clear of the 12-hour ceiling, since SQS refuses a change that would pass it.
const CEILING_MARGIN: Duration = Duration::from_secs(60);

pub(super) struct Keeper {
    services: Arc<Services>,
    lease: Duration,
    counter: AtomicU64,
    /// By message id, then by order of receipt.
    holds: Mutex<BTreeMap<(String, u64), Arc<Hold>>>,
    leases: Mutex<BTreeMap<u64, Arc<Lease>>>,
}

pub(crate) struct Hold {
    pub source: Arc<Source>,
    pub delivery: Arc<Delivery>,
    number: u64,
    /// The newest receipt of this message, and when it was asked for.
    receipt: Mutex<(String, Instant)>,
    /// When to extend next; `None` once settled. Locked while an extension is under way, so that
    /// none can land after a backoff or a delete.
    extend_at: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

/// A message that stays hidden until it is settled or this is dropped.
pub(crate) struct Held {
    hold: Arc<Hold>,
    keeper: Arc<Keeper>,
}

pub(super) struct Lease {
    pub owner: Owner,
    length: Duration,
    /// When the newest write that the ledger has confirmed was sent.
    since: Mutex<Instant>,
    lost: CancellationToken,
}

/// A lease that is renewed until this is dropped.
pub(super) struct Leased {
    lease: Arc<Lease>,
    number: u64,
    keeper: Arc<Keeper>,
}

impl Keeper {
    pub fn start(services: Arc<Services>, lease: Duration) -> Arc<Self> {
        let keeper = Arc::new(Self {
            services,
            lease,
            counter: AtomicU64::new(0),
            holds: Mutex::default(),
            leases: Mutex::default(),
        });
        keeper.services.runtime.spawn(beat(Arc::downgrade(&keeper), lease / 8));
        keeper
    }

    /// Renewing once a quarter has gone leaves several tries before the lease's safe end.
    fn renewal_age(&self) -> Duration {
        self.lease / 4
    }

    pub fn hold(
        self: &Arc<Self>,
        source: Arc<Source>,
        delivery: Delivery,
        asked_at: Instant,
        hidden_for: Duration,
    ) -> Held {
        let number = self.counter.fetch_add(1, Ordering::Relaxed);
        let extend_at =
            Instant::now() + (hidden_for + self.renewal_age()).saturating_sub(self.lease);
        let hold = Arc::new(Hold {
            source,
            number,
            receipt: Mutex::new((delivery.receipt.clone(), asked_at)),
            extend_at: Arc::new(tokio::sync::Mutex::new(Some(extend_at))),
            delivery: Arc::new(delivery),
        });
        let key = (hold.delivery.id.clone(), number);
        let mut holds = self.holds.lock();
        // A second delivery of a message makes the first one's receipt useless.
        let earlier = holds.range(..&key).rev().take_while(|((id, _), _)| *id == key.0);
        for (_, earlier) in
            earlier.filter(|(_, earlier)| Arc::ptr_eq(&earlier.source, &hold.source))
        {
            *earlier.receipt.lock() = (hold.delivery.receipt.clone(), asked_at);
        }
        holds.insert(key, hold.clone());
        Held { hold, keeper: self.clone() }
    }

    /// `since` is when the write that took the lease was first sent.
    pub fn keep(self: &Arc<Self>, owner: Owner, since: Instant) -> Leased {
        let number = self.counter.fetch_add(1, Ordering::Relaxed);
        let lease = Arc::new(Lease {
            owner,
            length: self.lease,
            since: Mutex::new(since),
            lost: CancellationToken::new(),
        });
        self.leases.lock().insert(number, lease.clone());
        Leased { lease, number, keeper: self.clone() }
    }

    /// Does not wait for the last round, which may be stuck on a request that will never be answered.
    fn renew_what_is_due(self: Arc<Self>) {
        let now = Instant::now();
        let is_due = |lease: &&Arc<Lease>| {
            *lease.since.lock() + self.renewal_age() <= now && !lease.lost.is_cancelled()
        };
        let leases: Vec<_> = self.leases.lock().values().filter(is_due).cloned().collect();
        let due_turn = |hold: &Arc<Hold>| {
            let turn = hold.extend_at.clone().try_lock_owned().ok()?;
            turn.is_some_and(|due| due <= now).then(|| (hold.clone(), turn))
        };
        let mut holds: Vec<_> = self.holds.lock().values().filter_map(due_turn).collect();
        if leases.is_empty() && holds.is_empty() {
            return;
        }
        // In the order received, so that no FIFO message's time runs out before its predecessor's.
        holds.sort_by_key(|(hold, _)| hold.number);
        self.services.runtime.clone().spawn(async move {
            let keeper = &self;
            let renewals = leases.iter().map(|lease| keeper.renew(lease));
            let extensions = holds.into_iter().map(|(hold, mut turn)| async move {
                match hold.hide_once(keeper.lease).await {
                    Ok(()) => *turn = Some(now + keeper.renewal_age()),
                    Err(error) if error.kind() == ErrorKind::Invalid => {
                        *turn = Some(now + keeper.lease)
                    }
                    Err(error) => {
                        tracing::debug!(%error, "could not extend a message's visibility")
                    }
                }
            });
            join(join_all(renewals.collect::<Vec<_>>()), join_all(extensions.collect::<Vec<_>>()))
                .await;
        });
    }

    /// One try. A refusal still renews if it shows our own write, or a later one of ours.
    pub async fn renew(&self, lease: &Lease) -> Result<()> {
        let (sent, lease_end) = (Instant::now(), self.services.runtime.now() + self.lease);
        let is_ours = match self.services.ledger.write(lease.owner.renew(lease_end)).await? {
            Written::Applied(_) => true,
            Written::Refused(item) => lease.owner.holds(item.as_ref()),
        };
        if is_ours {
            let mut since = lease.since.lock();
            *since = sent.max(*since);
        } else {
            lease.lost.cancel();
        }
        Ok(())
    }

    pub async fn delete(&self, held: &Held) {
        held.stop_extending().await;
        self.try_for_a_lease("delete", || {
            held.source.receipts.delete(held.receipt.lock().0.clone())
        })
        .await;
    }

    /// Hides a message, then any FIFO successors for the same time. They share a call where they can,
    /// so that none is seen apart from its head.
    pub async fn hide(&self, chain: &[Held], wait: Duration) {
        for held in chain {
            held.stop_extending().await;
        }
        let wait = if chain.len() > 1 { wait.max(Duration::from_secs(1)) } else { wait };
        self.try_for_a_lease("hide", || async {
            let results =
                join_all(chain.iter().map(|held| held.hide_once(wait)).collect::<Vec<_>>()).await;
            results
                .into_iter()
                .find(|result| result.as_ref().is_err_and(is_worth_retrying))
                .unwrap_or(Ok(()))
        })
        .await;
    }

    /// Giving up is safe: the message comes back by itself, and the ledger says what to do with it.
    async fn try_for_a_lease<Request: Future<Output = Result<()>>>(
        &self,
        verb: &str,
        request: impl Fn() -> Request,
    ) {
        let (give_up_at, mut backoff) = (Instant::now() + self.lease, Backoff::default());
        while let Err(error) = request().await {
            if !is_worth_retrying(&error) || Instant::now() >= give_up_at {
                return tracing::warn!(%error, "could not {verb} a message, so it will be delivered again");
            }
            backoff.pause(&self.services.runtime).await;
        }
    }
}

fn is_worth_retrying(error: &Error) -> bool {
    error.kind() != ErrorKind::Invalid
}

async fn beat(keeper: Weak<Keeper>, period: Duration) {
    loop {
        tokio::time::sleep(period).await;
        let Some(keeper) = keeper.upgrade() else { return };
        keeper.renew_what_is_due();
    }
}

impl Hold {
    /// A wait past the ceiling is cut short here, and the next delivery waits out the rest.
    async fn hide_once(&self, wait: Duration) -> Result<()> {
        let (receipt, asked_at) = self.receipt.lock().clone();
        let allowed = MAX_HIDDEN.saturating_sub(asked_at.elapsed() + CEILING_MARGIN);
        self.source.receipts.hide(receipt, whole_seconds(wait.min(allowed))).await
    }

    async fn stop_extending(&self) {
        *self.extend_at.lock().await = None;
    }
}

impl Lease {
    /// A fifth of the lease is left for clock skew and for the handler to stop.
    pub fn safe_until(&self) -> Instant {
        *self.since.lock() + self.length * 4 / 5
    }

    pub fn is_safe(&self) -> bool {
        !self.lost.is_cancelled() && Instant::now() < self.safe_until()
    }

    pub fn is_half_spent(&self) -> bool {
        self.since.lock().elapsed() > self.length / 2
    }

    /// Returns once it is no longer safe to work under this lease.
    pub async fn ended(&self) {
        while self.is_safe() {
            unless(self.lost.cancelled(), tokio::time::sleep_until(self.safe_until())).await;
        }
    }
}

impl Deref for Held {
    type Target = Hold;

    fn deref(&self) -> &Hold {
        &self.hold
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.keeper.holds.lock().remove(&(self.delivery.id.clone(), self.number));
    }
}

impl Deref for Leased {
    type Target = Lease;

    fn deref(&self) -> &Lease {
        &self.lease
    }
}

impl Drop for Leased {
    fn drop(&mut self) {
        self.keeper.leases.lock().remove(&self.number);
    }
}
