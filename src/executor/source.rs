use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::base::Timestamp;
use crate::ledger::Pauses;
use crate::message::Delivery;
use crate::queue::{QueueInfo, Receipts};

/// A queue that jobs come from.
pub(crate) struct Source {
    pub name: Arc<str>,
    pub queue: QueueInfo,
    pub concurrency: usize,
    pub(super) dead_letters_url: String,
    pub(super) max_receives: u32,
    pub(super) receipts: Receipts,
    /// The names of the jobs that belong here.
    pub(super) jobs: Vec<Arc<str>>,
    pub(super) default_job: Option<usize>,
    /// For each of the app's jobs, how many of this queue's slots it may fill while it waits at its gate.
    pub(super) waiting_rooms: Vec<Semaphore>,
    pub(super) pauses: Mutex<Pauses>,
    pub(super) pauses_changed: Notify,
}

impl Source {
    /// Which of SQS's limits would take the message if it were left in the queue until `time`.
    pub(super) fn limit_reached(&self, delivery: &Delivery, time: Timestamp) -> Option<String> {
        let margin = (self.queue.retention / 10).min(Duration::from_secs(60));
        if delivery.receive_count >= self.max_receives {
            Some(format!(
                "another receive would pass the queue's maxReceiveCount of {}",
                self.max_receives
            ))
        } else if time + margin > delivery.sent_at + self.queue.retention {
            Some(self.past_retention())
        } else {
            None
        }
    }

    pub(super) fn past_retention(&self) -> String {
        format!(
            "its next start would be past the queue's retention of {}",
            humantime::format_duration(self.queue.retention)
        )
    }

    /// Whether waiting until `time` would leave the job less than half of either limit for its own use.
    pub(super) fn is_half_spent(&self, delivery: &Delivery, time: Timestamp) -> bool {
        delivery.receive_count.saturating_mul(2) >= self.max_receives
            || time > delivery.sent_at + self.queue.retention / 2
    }

    /// Returns once there is any job here that is not paused.
    pub async fn unpaused(&self) {
        loop {
            let changed = self.pauses_changed.notified();
            if !self.jobs.iter().all(|job| self.pauses.lock().covers(job)) {
                return;
            }
            changed.await;
        }
    }
}
