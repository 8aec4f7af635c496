//! Named locks, leased through the ledger.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, timeout};

use super::decode::Task;
use super::keeper::Leased;
use super::{Disposition, Executor, Window};
use crate::ledger::{Owner, Written};
use crate::message::RecordId;

/// Long enough for a burst of short jobs, too short for one busy lock to clog the pool.
const LONGEST_IN_LINE: Duration = Duration::from_secs(1);

/// Lines up this process's jobs for each lock, so that they hand it on without a trip through SQS.
#[derive(Default)]
pub(super) struct Lines(Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<()>>>>);

/// A place in one line, and at its front once `guard` is set.
pub(super) struct Turn<'a> {
    lines: &'a Lines,
    name: String,
    guard: Option<OwnedMutexGuard<()>>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.guard = None;
        let mut lines = self.lines.0.lock();
        if lines.get(&self.name).is_some_and(|line| Arc::strong_count(line) == 1) {
            lines.remove(&self.name);
        }
    }
}

impl Executor {
    pub(super) async fn line_up_for_lock(
        &self,
        task: &Task<'_>,
    ) -> Result<Option<Turn<'_>>, Disposition> {
        let Some(name) = &task.lock else { return Ok(None) };
        let mut turn = Turn { lines: &self.lines, name: name.clone(), guard: None };
        let line = self.lines.0.lock().entry(name.clone()).or_default().clone();
        turn.guard = timeout(LONGEST_IN_LINE, line.lock_owned()).await.ok();
        if turn.guard.is_some() { Ok(Some(turn)) } else { Err(self.step_aside(task.held)) }
    }

    pub(super) async fn take_lock(
        &self,
        task: &Task<'_>,
        window: &Window,
    ) -> Result<Option<Leased>, Disposition> {
        let Some(name) = &task.lock else { return Ok(None) };
        let owner = Owner {
            id: RecordId::of("lock", &self.registry.name, name),
            token: self.runtime().token(),
        };
        let first_sent = Instant::now();
        let is_ours = match self
            .unless_stopped(task, window, || {
                self.ledger().write(owner.lock(self.now(), self.lease))
            })
            .await?
        {
            Written::Applied(_) => true,
            Written::Refused(holder) => owner.holds(holder.as_ref()),
        };
        match is_ours {
            true => Ok(Some(self.keep(owner, first_sent).await)),
            false => Err(self.step_aside(task.held)),
        }
    }

    /// One try: a lock that is not released lapses with its lease.
    pub(super) async fn release_lock(&self, lock: Leased) {
        let unlock = lock.owner.unlock();
        drop(lock);
        if let Err(error) = self.ledger().write(unlock).await {
            tracing::warn!(%error, "could not release a lock; it will lapse");
        }
    }
}
