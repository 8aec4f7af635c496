//! However a replay is cut short, repeating it charges every order once.

use nix::sys::signal::Signal;

use super::*;
use crate::support::{Fault, Latch, until};

const RETRY_ALL: &str = "dead retry --all --yes";

async fn repeat_and_check(outage: &Outage, count: usize) {
    outage.cli(RETRY_ALL).await;
    assert_eq!(outage.stack.dead_letter_depth().await, 0);
    assert_eq!(sorted(outage.recover().await), ids(count));
    outage.assert_empty().await;
}

#[tokio::test]
async fn killed_between_sending_and_recording_and_again_among_the_copies() {
    let outage = Outage::of(ids(70).iter().map(order)).await;
    let proxy = outage.stack.proxy().await;
    proxy.fail("SendMessageBatch", Fault::HoldReply(Latch::default()));
    let mut replay = outage.launch(RETRY_ALL).through(&proxy).start();
    crate::support::eventually("a send", async || (outage.stack.depth().await > 0).then_some(()))
        .await;
    replay.kill();
    assert_eq!(outage.json("dead list").await.len(), 70);

    proxy.fail("DeleteMessageBatch", Fault::Hang);
    let mut replay = outage.launch(RETRY_ALL).through(&proxy).start();
    proxy.called("DeleteMessageBatch", 1).await;
    replay.kill();
    assert!(outage.stack.depth().await > 70, "some jobs were sent twice");
    repeat_and_check(&outage, 70).await;
}

#[tokio::test]
async fn stopped_with_ctrl_c() {
    let outage = Outage::of(ids(5).iter().map(order)).await;
    let proxy = outage.stack.proxy().await;
    let mut replay = outage.launch(&format!("{RETRY_ALL} --rate 0.001")).through(&proxy).start();
    until("the first send", || !proxy.calls_of("SendMessageBatch").is_empty()).await;
    replay.signal(Signal::SIGINT);
    assert_eq!(replay.exited().await.code(), Some(1));
    assert_eq!(replay.stdout(), "Retried 1 job.\n4 jobs not reached.\n");
    repeat_and_check(&outage, 5).await;
}

#[tokio::test]
async fn refused_by_iam_and_then_losing_replies() {
    let outage = Outage::of(ids(12).iter().map(order)).await;
    let proxy = outage.stack.proxy().await;
    proxy.fail("SendMessageBatch", Fault::Deny);
    let denied = outage.launch(RETRY_ALL).through(&proxy).run().await;
    assert!(denied.code == Some(1) && denied.stderr.contains("sqs:SendMessage"), "{denied:?}");
    assert_eq!(
        (outage.json("dead list").await.len(), outage.stack.dead_letter_depth().await),
        (12, 12)
    );

    let mut answered = std::collections::BTreeSet::new();
    proxy.script(move |call| answered.insert(call.action.clone()).then_some(Fault::LoseReply));
    outage.launch(RETRY_ALL).through(&proxy).succeed().await;
    repeat_and_check(&outage, 12).await;
}
