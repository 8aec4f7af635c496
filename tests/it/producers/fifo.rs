use std::time::Duration;

use steadfast::Enqueue;

use super::seen;
use crate::support::{Call, Gateway, Latch, Process, Reply, Stack};
use crate::workflows::fleet::{Fleet, doomed_shop, enqueue, shop, takeovers};

const GROUPS: [&str; 4] = ["a", "b", "c", "d"];
const LENGTH: u64 = 15;

fn number(call: &Call) -> u64 {
    call.body["payload"].as_u64().unwrap()
}

fn numbers(gateway: &Gateway, group: &str) -> Vec<u64> {
    gateway.calls_with("group", group).iter().map(number).collect()
}

/// Each group's jobs are sent in runs of five, so that one receive brings several of a group.
async fn fill(stack: &Stack) {
    let run = |first| GROUPS.map(|group| (first..first + 5).map(move |number| (group, number)));
    let jobs = (0..LENGTH).step_by(5).flat_map(run).flatten();
    enqueue(stack, jobs.map(|(group, number)| Enqueue::json(&number).group(group))).await;
}

/// A job may run again, but never once its successor has started.
fn assert_in_order(gateway: &Gateway) {
    for group in GROUPS {
        let mut numbers = numbers(gateway, group);
        numbers.dedup();
        assert_eq!(numbers, Vec::from_iter(0..LENGTH), "group {group}");
    }
}

/// It never answers its first call, so that at least one job is interrupted.
async fn slow_gateway() -> Gateway {
    let mut first = Some(Reply::never());
    Gateway::start(move |_| first.take().unwrap_or(Reply::ok().after(Duration::from_millis(200))))
        .await
}

async fn order_survives_retries_discards_and_deaths(stack: Stack) {
    let gateway = Gateway::start(|call| match (number(call), call.nth) {
        (0 | 11, 1) | (7, _) => Reply::status(503),
        (3, _) => Reply::status(422),
        _ => Reply::ok(),
    })
    .await;
    fill(&stack).await;

    let _fleet = Fleet::start(2, || shop(&stack, &gateway)).await;
    stack.drained().await;

    for group in GROUPS {
        let expected = [0, 0, 1, 2, 3, 4, 5, 6, 7, 7, 7, 8, 9, 10, 11, 11, 12, 13, 14];
        assert_eq!(numbers(&gateway, group), expected, "group {group}");
    }
    let only_own_failures = |call: &Call| call.body["attempt"] == call.nth;
    assert!(gateway.calls().iter().all(only_own_failures));
    assert_eq!(stack.dead_letter_depth().await, GROUPS.len());
}

async fn order_survives_kills(stack: Stack) {
    let gateway = slow_gateway().await;
    fill(&stack).await;

    let mut fleet = Fleet::start(2, || doomed_shop(&stack, &gateway)).await;
    gateway.called(1).await;
    fleet.kill_at_random(7, 10).await;
    stack.drained().await;

    assert_in_order(&gateway);
    assert!(takeovers(&stack).await > 0, "no kill hit a job");
}

async fn order_survives_shutdowns(stack: Stack) {
    let gateway = slow_gateway().await;
    fill(&stack).await;

    // Too short for some running jobs, which are cancelled.
    let launch = || shop(&stack, &gateway).env("STEADFAST_SHUTDOWN_TIMEOUT", "100ms");
    let mut fleet = Fleet::start(2, launch).await;
    gateway.called(1).await;
    fleet.replace_at_random(8, 6, Process::terminate).await;
    stack.drained().await;

    assert_in_order(&gateway);
    assert!(gateway.calls().iter().all(|call| call.body["attempt"] == 1));
    assert_eq!(takeovers(&stack).await, 0);
}

async fn a_stuck_group_holds_up_no_other(stack: Stack) {
    let latch = Latch::default();
    let stuck = latch.clone();
    let gateway = Gateway::start(move |call| match call.body["group"] == "a" {
        true => Reply::ok().once(&stuck),
        false => Reply::ok(),
    })
    .await;
    fill(&stack).await;

    let _worker = shop(&stack, &gateway).start();
    gateway.called(3 * LENGTH as usize + 1).await;
    assert_eq!(numbers(&gateway, "a"), [0]);

    latch.open();
    stack.drained().await;
    assert_in_order(&gateway);
}

macro_rules! on_both_emulators {
    ($($test:ident),*) => {$(
        mod $test {
            #[tokio::test]
            async fn on_localstack() {
                super::$test(super::Stack::fifo().await).await;
            }

            #[tokio::test]
            async fn on_ministack() {
                super::$test(super::Stack::fifo_on_ministack().await).await;
            }
        }
    )*};
}

on_both_emulators!(
    order_survives_retries_discards_and_deaths,
    order_survives_kills,
    order_survives_shutdowns,
    a_stuck_group_holds_up_no_other
);

#[tokio::test]
async fn jobs_of_one_group_run_side_by_side_on_a_standard_queue() {
    let (stack, latch) = (Stack::standard().await, Latch::default());
    let held = latch.clone();
    let gateway = Gateway::start(move |_| Reply::ok().once(&held)).await;
    enqueue(&stack, (0..5).map(|number| Enqueue::json(&number).group("acme"))).await;

    let _worker = shop(&stack, &gateway).start();
    gateway.called(5).await;

    latch.open();
    assert!(seen(&stack, &gateway, 5).await.iter().all(|job| job["group"] == "acme"));
}
