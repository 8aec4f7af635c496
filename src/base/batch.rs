//! Gathers requests that are ready together into one call.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::{Runtime, unless};

/// How long a part-filled batch may wait for more, and only while another call is under way.
const LINGER: Duration = Duration::from_millis(1);

pub(crate) struct Batcher<Request, Reply> {
    waiting: mpsc::UnboundedSender<(Request, oneshot::Sender<Reply>)>,
}

impl<Request: Send + 'static, Reply: Send + 'static> Batcher<Request, Reply> {
    /// `send` answers up to `size` requests, in their order.
    pub fn start<Call>(
        runtime: &Arc<Runtime>,
        size: usize,
        send: impl Fn(Vec<Request>) -> Call + Send + 'static,
    ) -> Self
    where
        Call: Future<Output = Vec<Reply>> + Send + 'static,
    {
        let (waiting, mut arrivals) =
            mpsc::unbounded_channel::<(Request, oneshot::Sender<Reply>)>();
        let spawner = runtime.clone();
        runtime.spawn(async move {
            let calls = Arc::new(());
            let mut batch = Vec::with_capacity(size);
            while arrivals.recv_many(&mut batch, size).await > 0 {
                if Arc::strong_count(&calls) > 1 && batch.len() < size {
                    unless(tokio::time::sleep(LINGER), fill(&mut arrivals, &mut batch, size)).await;
                }
                let (requests, callers): (Vec<_>, Vec<_>) = batch.drain(..).unzip();
                let (call, under_way) = (send(requests), calls.clone());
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
