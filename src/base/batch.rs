//! Gathers requests that are ready together into one call.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use super::{Runtime, unless};

/// Between calls that jobs are waiting on. More would leave slots idle, and less would make more calls.
pub(crate) const SPACING: Duration = Duration::from_millis(1);
/// Enough for the jobs that one reply set going to come back from their handlers' thread together.
const YIELDS: usize = 3;
/// Each call takes a connection, and Lambda has 1,024 file descriptors for up to 10,000 messages.
/// This many still carry more than a worker's thread can, and leave room beside a few stuck calls.
const MAX_CALLS: usize = 32;

pub(crate) struct Batcher<Request, Reply> {
    waiting: mpsc::UnboundedSender<(Request, oneshot::Sender<Reply>)>,
}

impl<Request: Send + 'static, Reply: Send + 'static> Batcher<Request, Reply> {
    /// `send` answers up to `size` requests, in their order. While a call is under way, or after a
    /// full one, a part-filled batch waits for more until `spacing` after the last began.
    pub fn start<Call>(
        runtime: &Arc<Runtime>,
        size: usize,
        spacing: Duration,
        send: impl Fn(Vec<Request>) -> Call + Send + 'static,
    ) -> Self
    where
        Call: Future<Output = Vec<Reply>> + Send + 'static,
    {
        let (waiting, mut arrivals) =
            mpsc::unbounded_channel::<(Request, oneshot::Sender<Reply>)>();
        let spawner = runtime.clone();
        runtime.spawn(async move {
            let calls = Arc::new(Semaphore::new(MAX_CALLS));
            let (mut batch, mut last_began) = (Vec::with_capacity(size), Instant::now());
            let mut was_full = false;
            while arrivals.recv_many(&mut batch, size).await > 0 {
                let under_way = calls.clone().acquire_owned().await;
                let gathered = async {
                    for _ in 0..YIELDS {
                        yield_now().await;
                    }
                    let due = last_began + spacing;
                    let is_busy = was_full || calls.available_permits() + 1 < MAX_CALLS;
                    if is_busy && Instant::now() < due {
                        sleep_until(due).await;
                    }
                };
                unless(gathered, fill(&mut arrivals, &mut batch, size)).await;
                (last_began, was_full) = (Instant::now(), batch.len() == size);
                let (requests, callers): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let call = send(requests);
                spawner.spawn(async move {
                    let replies = call.await;
                    drop(under_way);
                    for (caller, reply) in callers.into_iter().zip(replies) {
                        let _ = caller.send(reply);
                    }
                });
            }
        });
        Self { waiting }
    }

    /// `None` if the call gave no answer for this request.
    pub async fn submit(&self, request: Request) -> Option<Reply> {
        let (caller, reply) = oneshot::channel();
        self.waiting.send((request, caller)).ok()?;
        reply.await.ok()
    }
}

async fn fill<T>(arrivals: &mut mpsc::UnboundedReceiver<T>, batch: &mut Vec<T>, size: usize) {
    while batch.len() < size && arrivals.recv_many(batch, size - batch.len()).await > 0 {}
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use tokio::time::sleep;

    use super::*;

    /// Each call takes as many seconds as its first request, and says how many were then under way.
    fn sleepy() -> Batcher<u64, usize> {
        let (runtime, calls) = (Runtime::system(tokio::runtime::Handle::current()), Arc::new(()));
        Batcher::start(&runtime, 10, SPACING, move |seconds: Vec<u64>| {
            let call = calls.clone();
            async move {
                let under_way = Arc::strong_count(&call) - 1;
                sleep(Duration::from_secs(seconds[0])).await;
                vec![under_way; seconds.len()]
            }
        })
    }

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_answered_whole_by_a_bounded_number_of_calls() {
        let batcher = sleepy();
        let replies = join_all((0..10_000).map(|_| batcher.submit(1))).await;
        assert_eq!(replies.into_iter().map(Option::unwrap).max(), Some(MAX_CALLS));
    }

    #[tokio::test(start_paused = true)]
    async fn stuck_calls_do_not_delay_the_next() {
        let batcher = sleepy();
        let stuck = join_all((0..100).map(|_| batcher.submit(3600)));
        assert!(unless(sleep(Duration::from_secs(1)), stuck).await.is_none());

        let began = Instant::now();
        assert_eq!(batcher.submit(0).await, Some(11));
        assert!(began.elapsed() <= SPACING * 2);
    }
}
