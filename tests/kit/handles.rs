//! A job by its key: status, result, cancel and run now.

use std::ops::ControlFlow;

use steadfast::dead::{Bulk, Selection};
use steadfast::jobs::{Cancelled, Phase, WaitsFor};
use steadfast::{Enqueue, JobError, Reason, Retry, Settings, handler};
use tokio::time::sleep;

use super::waiting::*;
use super::*;

/// Waits once, in the way that its order names.
fn waits() -> Handler<Charge, Log> {
    let waits = handler(|job: Charge, ctx: Context| async move {
        let is_first = !ctx.state().all().contains(&format!("began {}", job.order));
        step(&ctx, &format!("began {}", job.order)).await?;
        match &*job.order {
            "retry" if is_first => return Err("503".into()),
            "snooze" if is_first => return Err(JobError::snooze(HOUR)),
            "nap" => ctx.sleep("nap", MINUTE * 10).await?,
            "sleep" => ctx.sleep("sleep", HOUR).await?,
            "signal" => drop(ctx.wait_for::<()>("go", HOUR).await?),
            _ => {}
        }
        ctx.state().note(format!("ended {} in attempt {}", job.order, ctx.attempt()));
        Ok(())
    });
    waits.retry(Retry::fixed(HOUR))
}

async fn listed(kit: &TestKit<Log>, phase: Phase) -> Vec<String> {
    let (mut keys, jobs) = (Vec::new(), kit.producer().jobs());
    let note = |job: steadfast::jobs::JobStatus| {
        keys.push(job.key);
        ControlFlow::Continue(())
    };
    assert!(jobs.list(phase, note).await.unwrap().is_continue());
    keys.sort();
    keys
}

#[tokio::test(start_paused = true)]
async fn a_handle_shows_progress_and_waits_for_the_result() {
    let kit = kit(handler(|_: Charge, ctx: Context| async move {
        ctx.set_progress(&50).await?;
        sleep(seconds(10)).await;
        ctx.sleep("nap", HOUR).await?;
        ctx.set_result(&"label")
    }));
    kit.enqueue(&charge(1)).await;
    assert!(job(&kit, 1).status().await.unwrap().is_none());
    let watch = async {
        assert_eq!(job(&kit, 1).wait::<String>(seconds(5)).await.unwrap(), None);
        let running = status(&kit, 1).await;
        assert_eq!((running.state, running.progress.as_deref()), (Phase::Running, Some("50")));
        assert_eq!(listed(&kit, Phase::Running).await, ["1"]);
        sleep(MINUTE).await;
        assert_eq!(status(&kit, 1).await.progress.as_deref(), Some("50"));
        job(&kit, 1).wait::<String>(DAY).await.unwrap()
    };
    assert_eq!(tokio::join!(kit.drain(), watch).1.as_deref(), Some("label"));
    assert!(job(&kit, 1).wait::<u32>(DAY).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn waiting_for_a_job_that_dies_gives_its_error() {
    let kit =
        run_one(handler(|_: Charge, _: Context| async { Err(JobError::dead("no stock")) })).await;
    let error = job(&kit, 1).wait::<()>(DAY).await.unwrap_err().to_string();
    assert_eq!(error, "charge `1` is dead: no stock");
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_wait_is_shown_and_listed_until_it_ends() {
    let kit = kit(waits());
    for order in ["retry", "snooze", "nap", "sleep", "signal"] {
        kit.enqueue(&charge(order)).await;
    }
    kit.enqueue(Enqueue::new(&charge("later")).after(DAY)).await;
    kit.run_for(seconds(5)).await;

    let retrying = status(&kit, "retry").await;
    assert_eq!((retrying.attempts, retrying.error.as_deref()), (1, Some("503")));
    assert!(retrying.payload.unwrap().contains("retry"));
    assert_eq!(status(&kit, "snooze").await.waits_for, Some(WaitsFor::Snooze));
    assert_eq!(listed(&kit, Phase::Retrying).await, ["retry"]);
    assert_eq!(listed(&kit, Phase::Scheduled).await, ["later"]);
    assert_eq!(listed(&kit, Phase::Waiting).await, ["nap", "signal", "sleep", "snooze"]);

    kit.drain().await;
    for phase in Phase::LIVE {
        assert_eq!(listed(&kit, phase).await, [""; 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_cancelled_before_its_first_start_never_runs() {
    let kit = kit(handler(succeed));
    kit.enqueue(Enqueue::new(&charge("parked")).after(DAY * 100)).await;
    kit.run_for(seconds(5)).await;
    kit.enqueue(&charge("queued")).await;
    kit.enqueue(Enqueue::new(&charge("unseen")).after(DAY * 100)).await;
    kit.enqueue(&charge("wanted")).await;

    assert_eq!(job(&kit, "parked").cancel().await.unwrap(), Cancelled::Stopped);
    for order in ["queued", "unseen"] {
        assert_eq!(job(&kit, order).cancel().await.unwrap(), Cancelled::Forestalled);
        assert_eq!(status(&kit, order).await.state, Phase::Cancelled);
    }
    kit.drain().await;
    assert_eq!((kit.state().all(), kit.dead_letters().len()), (vec!["wanted".into()], 0));
    assert_eq!(job(&kit, "wanted").cancel().await.unwrap(), Cancelled::TooLate);
}

#[tokio::test(start_paused = true)]
async fn a_waiting_job_that_is_cancelled_stays_so_and_frees_its_group() {
    for order in ["retry", "snooze", "nap", "sleep", "signal"] {
        for kit in [kit(waits()), kit(waits()).fifo("default")] {
            for order in [order, "next"] {
                kit.enqueue(Enqueue::new(&charge(order)).group("group")).await;
            }
            kit.run_for(seconds(5)).await;
            for _ in 0..2 {
                assert_eq!(job(&kit, order).cancel().await.unwrap(), Cancelled::Stopped);
            }
            kit.run_for(seconds(5)).await;
            assert_eq!(status(&kit, "next").await.state, Phase::Done, "{order}");

            kit.drain().await;
            assert_eq!(kit.record("charge", order).reason(), Some(Reason::Cancelled));
            assert_eq!((kit.attempts().len(), kit.dead_letters().len()), (2, 0), "{order}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_job_is_told_of_a_cancel_and_stopped_within_a_lease() {
    let lease = seconds(30);
    let running = || {
        handler(|job: Charge, ctx: Context| async move {
            match &*job.order {
                "deaf" => sleep(HOUR).await,
                "fails" | "sleeps" => sleep(seconds(4)).await,
                _ => ctx.stopping().await,
            }
            match &*job.order {
                "succeeds" => Ok(()),
                "sleeps" => ctx.sleep("nap", DAY).await,
                "fails" => Err("503".into()),
                _ => Err(JobError::snooze(seconds(0))),
            }
        })
    };
    for order in ["deaf", "obeys", "fails", "sleeps", "succeeds"] {
        let kit = kit(running()).settings(Settings::new().lease(lease));
        kit.enqueue(&charge(order)).await;
        let cancel = async {
            sleep(seconds(3)).await;
            assert_eq!(job(&kit, order).cancel().await.unwrap(), Cancelled::Requested);
            assert!(status(&kit, order).await.is_cancelling);
            sleep(lease).await;
            status(&kit, order).await.state
        };
        let expected = if order == "succeeds" { Phase::Done } else { Phase::Cancelled };
        assert_eq!(tokio::join!(kit.drain(), cancel).1, expected, "{order}");
        assert_eq!((kit.attempts().len(), kit.dead_letters().len()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_in_line_at_a_lock_can_be_seen_and_cancelled() {
    let slow = handler(|job: Charge, ctx: Context| async move {
        sleep(seconds(1)).await;
        succeed(job, ctx).await
    });
    let kit = kit(slow.lock(|_| "account".to_owned()));
    for order in 0..150 {
        kit.enqueue(&charge(order)).await;
    }
    kit.run_for(seconds(30)).await;
    let in_line = listed(&kit, Phase::Waiting).await;
    assert!(in_line.len() > 50, "{in_line:?}");
    for order in &in_line[..50] {
        assert_eq!(status(&kit, order).await.waits_on, ["account"]);
        assert!(job(&kit, order).run_now().await.is_err());
        assert_eq!(job(&kit, order).cancel().await.unwrap(), Cancelled::Stopped);
    }
    kit.drain().await;

    let ran = kit.state().all();
    assert!(ran.len() == 100 && !in_line[..50].iter().any(|order| ran.contains(order)));
}

#[tokio::test(start_paused = true)]
async fn run_now_keeps_attempts_steps_and_fifo_order() {
    for order in ["retry", "snooze", "nap", "sleep"] {
        for is_fifo in [false, true] {
            let kit = if is_fifo { kit(waits()).fifo("default") } else { kit(waits()) };
            for order in [order, "next"].into_iter().take(1 + usize::from(is_fifo)) {
                kit.enqueue(Enqueue::new(&charge(order)).group("group")).await;
            }
            kit.run_for(seconds(5)).await;
            job(&kit, order).run_now().await.unwrap();
            kit.run_for(seconds(5)).await;

            let attempt = if order == "retry" { 2 } else { 1 };
            let mut expected =
                vec![format!("began {order}"), format!("ended {order} in attempt {attempt}")];
            if is_fifo {
                expected.extend(["began next".into(), "ended next in attempt 1".into()]);
            }
            assert_eq!(kit.state().all(), expected);
            kit.drain().await;
            assert_eq!(kit.state().all(), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn run_now_starts_a_schedule_once_and_refuses_what_it_cannot_hurry() {
    let kit = kit(waits());
    kit.enqueue(Enqueue::new(&charge("later")).after(DAY * 100)).await;
    kit.enqueue(&charge("signal")).await;
    kit.run_for(seconds(5)).await;
    job(&kit, "later").run_now().await.unwrap();
    kit.run_for(seconds(5)).await;

    for (order, why) in [("later", "is done"), ("signal", "`go`"), ("other", "does not know")] {
        let error = job(&kit, order).run_now().await.unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot run charge `{order}` now")), "{error}");
        assert!(error.contains(why), "{error}");
    }
    kit.drain().await;
    assert_eq!(kit.attempts().iter().filter(|attempt| attempt.key == "later").count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_cancel_turns_away_a_replay_that_is_still_queued() {
    let kit = kit(handler(|_: Charge, ctx: Context| async move {
        ctx.state().note("start");
        Err(JobError::dead("broken"))
    }));
    kit.enqueue(&charge("dead")).await;
    kit.enqueue(Enqueue::new(&charge("cancelled")).after(DAY)).await;
    kit.run_for(MINUTE).await;
    job(&kit, "cancelled").cancel().await.unwrap();
    let inbox = kit.inbox().await;

    for key in ["dead", "cancelled"] {
        let ended = inbox.find(key).await.unwrap();
        inbox.retry(&Selection::of(&ended), Bulk::new().force(true)).await.unwrap();
        assert_eq!(job(&kit, key).wait::<()>(seconds(1)).await.unwrap(), None);
        assert_eq!(job(&kit, key).cancel().await.unwrap(), Cancelled::Stopped);
    }

    kit.drain().await;
    assert_eq!(kit.state().all(), ["start"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_hurried_is_remembered_until_its_first_message_is_back() {
    let flaky = handler(|job: Charge, ctx: Context| async move {
        if ctx.attempt() == 1 { Err("503".into()) } else { succeed(job, ctx).await }
    });
    let kit = kit(flaky.retry(Retry::fixed(HOUR * 6)).remember_for(HOUR));
    kit.enqueue(&charge(1)).await;
    kit.run_for(MINUTE).await;

    job(&kit, 1).run_now().await.unwrap();
    kit.drain().await;

    assert_eq!((kit.state().all().len(), kit.attempts().len()), (1, 2));
}

#[tokio::test(start_paused = true)]
async fn a_cancel_stops_every_schedule_that_would_outlast_a_finished_key() {
    let kit = kit(handler(succeed));
    for days in [0, 20, 25] {
        kit.enqueue(Enqueue::new(&charge(1)).after(DAY * days)).await;
    }
    kit.run_for(MINUTE).await;

    assert_eq!(job(&kit, 1).cancel().await.unwrap(), Cancelled::Stopped);

    kit.drain().await;
    assert_eq!(kit.state().all(), ["1"]);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_its_app_does_not_have_is_refused() {
    let misspelt = kit(handler(succeed)).producer().jobs().job("chrage", "1").app("shop");
    let error = misspelt.cancel().await.unwrap_err().to_string();
    assert!(error.contains("`shop`") && error.contains("`chrage`"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_woken_months_late_still_has_its_steps() {
    let kit = kit(handler(|_: Charge, ctx: Context| async move {
        step(&ctx, "wire").await?;
        ctx.sleep("nap", DAY).await
    }));
    kit.enqueue(&charge(1)).await;
    kit.run_for(MINUTE).await;

    sleep(DAY * 90).await;
    kit.drain().await;

    assert_eq!(kit.state().all(), ["wire"]);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_held_up_for_months_after_its_wake_still_has_its_steps() {
    let kit = kit(handler(|_: Charge, ctx: Context| async move {
        step(&ctx, "wire").await?;
        ctx.sleep("nap", HOUR).await
    }));
    kit.enqueue(&charge(1)).await;
    kit.run_for(MINUTE).await;
    let inbox = kit.inbox().await;
    inbox.pause("default", None).await.unwrap();

    for _ in 0..13 {
        sleep(DAY * 5).await;
        kit.run_for(MINUTE * 11).await;
    }
    inbox.resume("default", None).await.unwrap();
    kit.drain().await;

    assert_eq!(
        (kit.state().all(), status(&kit, 1).await.state),
        (vec!["wire".into()], Phase::Done)
    );
}

#[tokio::test(start_paused = true)]
async fn a_schedule_that_was_sent_twice_and_is_hurried_runs_once() {
    let kit = kit(handler(succeed));
    for _ in 0..2 {
        kit.enqueue(Enqueue::new(&charge(1)).after(DAY * 60)).await;
        kit.run_for(MINUTE).await;
    }

    job(&kit, 1).run_now().await.unwrap();
    kit.run_for(MINUTE).await;
    assert_eq!(kit.state().all(), ["1"]);

    kit.drain().await;
    assert_eq!(kit.state().all(), ["1"]);
}

#[tokio::test(start_paused = true)]
async fn a_schedule_for_a_job_that_no_worker_has_can_be_cancelled() {
    let kit = kit(handler(succeed));
    kit.enqueue(Enqueue::text("{}").job("next-year").key("1").at(kit.now() + DAY)).await;
    kit.run_for(MINUTE).await;
    let app = kit.producer().jobs().candidates("1").await.unwrap()[0].names().0.unwrap().to_owned();
    let job = |key| kit.producer().jobs().job("next-year", key).app(&app);
    assert!(job("2").cancel().await.is_err());
    assert_eq!(job("1").cancel().await.unwrap(), Cancelled::Stopped);
    kit.run_for(DAY * 2).await;
    assert_eq!(kit.dead_letters().len(), 0);
}
