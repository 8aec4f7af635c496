//! What `steadfast setup` and the test kit give a queue.

use std::time::Duration;

/// SQS's highest: the policy is only a backstop, and every wait costs a receive.
pub(crate) const MAX_RECEIVES: u32 = 1000;
pub(crate) const RETENTION: Duration = Duration::from_secs(7 * 86_400);
/// Longer, because a message that SQS moves keeps its age.
pub(crate) const DEAD_LETTER_RETENTION: Duration = Duration::from_secs(14 * 86_400);

pub(crate) fn dead_letter_name(queue: &str) -> String {
    match queue.strip_suffix(".fifo") {
        Some(stem) => format!("{stem}-dlq.fifo"),
        None => format!("{queue}-dlq"),
    }
}
