use crate::support::{Gateway, Latch, Reply, Stack, unique_name};
use crate::workflows::fleet::shop;

#[tokio::test]
async fn critical_jobs_finish_while_every_bulk_slot_is_held() {
    let (bulk, latch) = (Stack::standard().await, Latch::default());
    let critical = bulk.with_queue(&unique_name("critical")).await;
    let held = latch.clone();
    let gateway = Gateway::start(move |call| match call.body["job"] == "page" {
        true => Reply::ok(),
        false => Reply::ok().once(&held),
    })
    .await;
    bulk.send_all(0..50).await;
    let queues = format!("{},critical={}", bulk.queue, critical.queue);
    let worker = shop(&bulk, &gateway).env("STEADFAST_QUEUE", queues);
    let _worker = worker.env("STEADFAST_CONCURRENCY", "4,critical=2").start();
    gateway.called(4).await;

    // They name no job, and `page` is the only one that belongs on this queue.
    critical.send_all(0..10).await;
    critical.drained().await;

    assert_eq!(gateway.calls_with("job", "page").len(), 10);
    assert_eq!(gateway.calls_with("job", "echo").len(), 4);
    latch.open();
    bulk.drained().await;
    assert_eq!(gateway.calls_with("job", "echo").len(), 50);
}
