//! Long waits and long lines, where a test must shorten the retention, count requests or crash a worker.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::rig::*;
use crate::base::unless;
use crate::job::DEFAULT_QUEUE;
use crate::jobs::Phase;
use crate::queue::MAX_RECEIVES;
use crate::testing::{Process, TestKit};
use crate::{Context, Handler, JobError, JobState, RateLimit, Reason, Retry};

/// Gives how the job ended, how often it started, and how long that took.
async fn run_one(handler: Handler<usize, ()>) -> (Option<Reason>, usize, Duration) {
    let kit = TestKit::new(app().job(handler));
    let began = kit.now();
    kit.enqueue(numbered("job", 0)).await;
    kit.drain().await;
    let record = kit.record("job", "0");
    let took = record.ended_at().unwrap_or(kit.now()).duration_since(began).unwrap();
    (record.reason(), kit.attempts().len(), took)
}

fn snoozing(each: Duration, times: u64) -> Handler<usize, ()> {
    let starts = AtomicU64::new(0);
    Handler::named("job", move |_, _: Context| {
        let snoozes = starts.fetch_add(1, Relaxed) < times;
        async move { if snoozes { Err(JobError::snooze(each)) } else { Ok(()) } }
    })
}

#[tokio::test(start_paused = true)]
async fn snoozes_outlast_the_receive_count_and_the_retention() {
    for (each, times) in [(MINUTE, 1440), (DAY * 8, 1)] {
        let (reason, starts, _) = run_one(snoozing(each, times)).await;
        assert_eq!((reason, starts as u64), (None, times + 1));
    }
}

#[tokio::test(start_paused = true)]
async fn snoozing_ends_after_thirty_days_unless_the_age_limit_is_longer() {
    let (reason, _, took) = run_one(snoozing(HOUR * 7, u64::MAX)).await;
    assert_eq!((reason, took.as_secs() / 86_400), (Some(Reason::Expired), 29));

    let (reason, starts, _) = run_one(snoozing(DAY * 7, u64::MAX).max_age(DAY * 50)).await;
    assert_eq!((reason, starts), (Some(Reason::Expired), 8));
}

#[tokio::test(start_paused = true)]
async fn sidekiqs_twenty_five_retries_take_three_weeks() {
    let retry = Retry::custom(|failures, _| SECOND * ((failures - 1).pow(4) + 15));
    let (reason, starts, took) =
        run_one(failing("job").retry(retry.jitter(0.0).attempts(26))).await;
    assert_eq!((reason, starts, took.as_secs() / 86_400), (Some(Reason::Exhausted), 26, 20));
}

#[tokio::test(start_paused = true)]
async fn fixed_retries_all_happen_whatever_their_spacing() {
    for (each, attempts) in [(HOUR * 6, 40), (DAY, 20)] {
        let retry = Retry::fixed(each).attempts(attempts);
        let (reason, starts, _) = run_one(failing("job").retry(retry)).await;
        assert_eq!((reason, starts), (Some(Reason::Exhausted), attempts as usize));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_behind_a_slow_limit_outlasts_the_retention() {
    let limited = || taking("call", SECOND / 10).rate_limit(RateLimit::per(1, SECOND * 10));
    for shares_its_queue in [false, true] {
        let rig = Rig::new(|| match shares_its_queue {
            true => app().job(limited()).job(taking("other", SECOND)),
            false => app().job(limited()),
        });
        rig.kit.queues.create(DEFAULT_QUEUE, MAX_RECEIVES, MINUTE * 20);
        rig.enqueue("call", 400).await;

        rig.work_until(rig.started("call", 400, SECOND * 4400)).await;

        assert_eq!((rig.starts_of("call").len(), rig.kit.dead_letters().len()), (400, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backlog_behind_full_slots_or_a_pause_outlasts_the_retention() {
    let rig = Rig::new(|| app().job(taking("slow", MINUTE * 4)));
    rig.kit.queues.create(DEFAULT_QUEUE, MAX_RECEIVES, MINUTE * 20);
    rig.enqueue("slow", 300).await;
    let inbox = rig.kit.inbox().await;
    inbox.pause(DEFAULT_QUEUE, None).await.unwrap();

    let resume = async {
        sleep(HOUR).await;
        assert!(rig.starts_of("slow").is_empty());
        inbox.resume(DEFAULT_QUEUE, None).await.unwrap();
        rig.started("slow", 300, HOUR * 4).await;
    };
    rig.work_until(resume).await;

    assert!(rig.kit.dead_letters().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_fifo_head_that_keeps_failing_dies_in_time_for_its_group() {
    let head = failing("head").retry(Retry::fixed(MINUTE * 2).attempts(1000));
    let kit = TestKit::new(app().job(head).job(taking("good", SECOND))).fifo(DEFAULT_QUEUE);
    kit.queues.create("default.fifo", MAX_RECEIVES, HOUR);
    kit.enqueue(numbered("head", 0).group("group")).await;
    for number in 0..300 {
        kit.enqueue(numbered("good", number).group("group")).await;
    }
    kit.drain().await;

    assert_eq!(kit.record("head", "0").reason(), Some(Reason::Expired));
    let good = kit.attempts().into_iter().filter(|attempt| attempt.job == "good");
    assert!(good.map(|attempt| attempt.key).eq((0..300).map(|number| number.to_string())));
}

/// Gives the requests for each of `count` one-second jobs on one lock.
async fn requests_at_a_busy_lock(count: usize, workers: usize) -> f64 {
    let locked = || taking("locked", SECOND).lock(|_| "account".to_owned());
    let rig = Rig::new(|| app().job(locked()).job(taking("other", SECOND)));
    rig.enqueue("locked", count).await;
    rig.enqueue("other", 1).await;
    let began = Instant::now();

    let all_started = || rig.started("locked", count, SECOND * 3 * count as u32);
    join_all((0..workers).map(|_| rig.work_until(all_started()))).await;

    let (starts, waited) = (rig.starts_of("locked"), rig.starts_of("other")[0] - began);
    let busy = count as f64 / (starts[count - 1] + SECOND - began).as_secs_f64();
    let requests = rig.metered.requests.load(Relaxed) as f64 / count as f64;
    println!(
        "{count} jobs, {workers} workers: waited {waited:?}, {busy:.3} busy, {requests:.1} requests a job"
    );
    assert!(starts.len() == count && starts.windows(2).all(|pair| pair[1] - pair[0] >= SECOND));
    assert!(waited < MINUTE && busy >= 0.8, "waited {waited:?}, and the lock was {busy} busy");
    requests
}

#[tokio::test(start_paused = true)]
async fn a_busy_lock_stays_busy_and_clogs_nothing() {
    let short = requests_at_a_busy_lock(200, 1).await;
    assert!(requests_at_a_busy_lock(2000, 1).await <= short * 1.1);
}

#[tokio::test(start_paused = true)]
async fn a_busy_lock_stays_busy_across_workers() {
    let short = requests_at_a_busy_lock(200, 3).await;
    assert!(requests_at_a_busy_lock(800, 3).await <= short * 1.2);
}

#[tokio::test(start_paused = true)]
async fn a_line_keeps_pace_with_a_quick_limit() {
    for (workers, rate) in [(3, 30), (2, 5)] {
        let count = rate as usize * 20;
        let limited = || taking("call", SECOND / 20).rate_limit(RateLimit::per_second(rate));
        let rig = Rig::new(|| app().job(limited()).job(taking("other", SECOND)));
        rig.enqueue("call", count).await;
        join_all((0..workers).map(|_| rig.work_until(rig.started("call", count, HOUR)))).await;

        let starts = rig.starts_of("call");
        let took = starts[count - 1] - starts[0];
        assert!(took < SECOND * 25, "{workers} workers took {took:?} at {rate} a second");
    }
}

#[tokio::test(start_paused = true)]
async fn a_line_keeps_pace_with_quick_jobs_and_slow_ones() {
    // Each turn also takes a few requests.
    for (time, count, workers) in [
        (Duration::ZERO, 400, 1),
        (Duration::ZERO, 400, 3),
        (SECOND / 4, 200, 2),
        (SECOND * 3, 60, 3),
        (SECOND * 20, 40, 3),
    ] {
        let rig = Rig::new(|| app().job(taking("locked", time).lock(|_| "account".to_owned())));
        rig.enqueue("locked", count).await;
        join_all((0..workers).map(|_| rig.work_until(rig.started("locked", count, HOUR)))).await;

        let starts = rig.starts_of("locked");
        let each = (starts[count - 1] - starts[0]) / (count as u32 - 1);
        assert!(each * 4 / 5 < time + Duration::from_millis(100), "{each:?} for jobs of {time:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_line_outlives_the_workers_that_made_it() {
    let rig = Rig::new(|| app().job(taking("locked", SECOND).lock(|_| "account".to_owned())));
    rig.enqueue("locked", 150).await;
    rig.work_until(sleep(SECOND * 30)).await;
    sleep(DAY).await;
    rig.work_until(sleep(MINUTE * 4)).await;

    let state = |number: usize| rig.kit.record("locked", &number.to_string()).state();
    assert!((0..150).all(|number| state(number) == JobState::Done));
}

#[tokio::test(start_paused = true)]
async fn jobs_in_a_line_expire_near_their_age_limit() {
    let limited = || taking("call", SECOND).rate_limit(RateLimit::per(1, MINUTE)).max_age(HOUR);
    let rig = Rig::new(|| app().job(limited()).job(taking("other", SECOND)));
    rig.enqueue("call", 200).await;
    rig.work_until(sleep(HOUR + MINUTE * 10)).await;

    let (started, dead) = (rig.starts_of("call").len(), rig.kit.dead_letters());
    assert!(started >= 55 && started + dead.len() == 200, "{started} and {}", dead.len());
}

#[tokio::test(start_paused = true)]
async fn schedules_do_not_count_against_the_cap_on_messages_in_flight() {
    let kit = TestKit::new(app().job(taking("job", Duration::ZERO)));
    kit.queues.cap_in_flight(DEFAULT_QUEUE, 50);
    for number in 1..=500 {
        kit.enqueue(numbered("job", number).after(DAY)).await;
    }
    kit.run_for(MINUTE * 20).await;
    kit.enqueue(numbered("job", 0)).await;
    kit.run_for(SECOND).await;
    assert_eq!(kit.attempts().len(), 1);

    kit.drain().await;
    assert_eq!(BTreeSet::from_iter(kit.attempts().into_iter().map(|it| it.key)).len(), 501);
}

#[tokio::test(start_paused = true)]
async fn a_crash_right_after_a_death_does_not_skip_its_follow_up() {
    let ship = || {
        let refund = |number: &usize, _: &_| numbered("refund", *number);
        failing("ship").retry(Retry::default().attempts(1)).on_failure(refund)
    };
    let rig = Rig::new(|| app().job(ship()).job(taking("refund", SECOND)));
    rig.enqueue("ship", 1).await;
    let process = Process::default();
    *rig.metered.dies_at_commit.lock() = Some(process.clone());
    rig.work_in(process, sleep(SECOND * 10)).await;
    assert_eq!(rig.kit.record("ship", "0").state(), JobState::Dead);
    assert!(rig.starts_of("refund").is_empty());

    rig.work_until(sleep(MINUTE * 5)).await;
    assert_eq!((rig.starts_of("ship").len(), rig.starts_of("refund").len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_success_costs_two_writes_and_an_idle_minute_sixty_requests_at_most() {
    let rig = Rig::new(|| app().job(taking("job", SECOND / 10)));
    rig.enqueue("job", 20).await;
    let measure = async {
        sleep(MINUTE).await;
        assert_eq!(rig.metered.job_writes.load(Relaxed), 40);
        rig.metered.requests.store(0, Relaxed);
        sleep(MINUTE * 30).await;
    };
    rig.work_until(measure).await;

    let requests = rig.metered.requests.load(Relaxed) as f64 / 30.0;
    println!("{requests:.1} requests a minute");
    assert!(requests <= 60.0, "{requests}");
}

#[tokio::test(start_paused = true)]
async fn many_lines_all_move_and_are_then_forgotten() {
    let locked = || taking("locked", SECOND).lock(|number| (number / 60).to_string());
    let rig = Rig::new(|| app().job(locked()));
    rig.enqueue("locked", 480).await;
    let measure = async {
        rig.started("locked", 480, SECOND * 120).await;
        sleep(MINUTE * 20).await;
        rig.metered.requests.store(0, Relaxed);
        sleep(MINUTE * 10).await;
    };
    rig.work_until(measure).await;

    assert!(rig.metered.requests.load(Relaxed) <= 600);
    assert!(!rig.kit.store.items().iter().any(|item| item.id().0.starts_with("line#")));
}

#[tokio::test(start_paused = true)]
async fn lambda_sleeps_and_follows_up_and_parks_only_with_its_schedule() {
    use crate::executor::Executor;
    use crate::lambda::batch::{Invocation, run_batch};
    use crate::lambda::schedule::on_schedule;

    let ship = || {
        let ship = Handler::named("ship", |_: usize, context: Context| async move {
            context.sleep("nap", MINUTE * 20).await?;
            let paid = context.wait_for::<u32>("paid", DAY).await?;
            Err(JobError::permanent(format!("{paid:?}")))
        });
        ship.on_failure(|number, _| numbered("refund", *number))
    };
    for has_schedule in [true, false] {
        let rig = Rig::new(|| app().job(ship()).job(taking("refund", SECOND)));
        let (runtime, settings) =
            (Process::default().runtime(rig.clock, 1 << 32), rig.kit.worker_settings());
        let backends = rig.kit.backend().into();
        let executor = Executor::start(rig.app.registry.clone(), &settings, backends, runtime);
        let executor = executor.await.unwrap();
        let source = executor.open(&executor.routes.0[0]).await.unwrap();
        let invocations = async {
            loop {
                let received =
                    executor.queues.receive(&source.queue.url, 10, SECOND * 20, MINUTE * 6);
                let (batch, began) =
                    (vec![(source.clone(), received.await.unwrap())], Instant::now());
                executor.read_pauses(&source).await.unwrap();
                run_batch(&executor, batch, Invocation { began, killed_at: began + MINUTE }).await;
            }
        };
        let schedule = async {
            loop {
                if has_schedule {
                    on_schedule(&executor).await.unwrap();
                }
                sleep(MINUTE).await;
            }
        };
        let user = async {
            sleep(MINUTE * 2).await;
            rig.enqueue("ship", 1).await;
            let job = rig.kit.producer().jobs().job("ship", "0");
            for minutes in [10, 20] {
                sleep(MINUTE * minutes).await;
                assert_eq!(job.status().await.unwrap().unwrap().is_parked, has_schedule);
            }
            job.signal("paid", &7).await.unwrap();
            sleep(SECOND * 5).await;
        };
        unless(user, futures_util::future::join(invocations, schedule)).await;

        let starts = rig.starts_of("ship");
        assert_eq!((starts[1] - starts[0]).as_secs() / 2, 600);
        assert_eq!(rig.kit.record("ship", "0").error(), Some("Some(7)"));
        assert_eq!(rig.starts_of("refund").len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_signal_that_meets_the_hiding_of_a_fifo_job_still_wakes_it() {
    for millis in (0..120).step_by(3) {
        let waiter = || {
            let wait = |_: usize, context: Context| async move {
                context.wait_for::<()>("paid", HOUR).await.map(drop)
            };
            // Giving the lock back comes between recording the wait and hiding the message.
            Handler::named("order", wait).lock(|_| "account".to_owned())
        };
        let mut rig = Rig::new(|| app().job(waiter()));
        rig.kit = rig.kit.fifo(DEFAULT_QUEUE);
        rig.kit.enqueue(numbered("order", 1).group("customer")).await;
        let signal = async {
            while rig.starts_of("order").is_empty() {
                sleep(Duration::from_millis(1)).await;
            }
            sleep(Duration::from_millis(millis)).await;
            rig.kit.producer().jobs().job("order", "1").signal("paid", &()).await.unwrap();
            sleep(SECOND * 5).await;
        };
        rig.work_until(signal).await;
        assert_eq!(rig.kit.record("order", "1").state(), JobState::Done, "after {millis} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batchs_cancel_reaches_a_sleeping_member_that_the_index_is_behind_on() {
    let sleeper = || {
        let nap = |_: usize, context: Context| async move { context.sleep("nap", DAY).await };
        Handler::named("member", nap)
    };
    let rig = Rig::new(|| app().job(sleeper()));
    let batch = || rig.kit.producer().batch("all");
    batch().jobs([numbered("member", 1)]).send().await.unwrap();
    sleep(MINUTE).await;
    rig.kit.store.lag_index(SECOND * 30);
    let cancel = async {
        rig.started("member", 1, MINUTE).await;
        assert!(batch().cancel().await.unwrap());
    };
    rig.work_until(cancel).await;
    assert_eq!(rig.kit.record("member", "1").reason(), Some(Reason::Cancelled));
}

#[tokio::test(start_paused = true)]
async fn a_handle_finds_a_schedule_that_was_parked_before_its_job_was_renamed() {
    let mut rig = Rig::new(|| app().job(taking("old", SECOND)));
    for (number, days) in [(1, 40), (1, 41), (2, 40)] {
        rig.kit.enqueue(numbered("new", number).after(DAY * days)).await;
    }
    rig.work_until(sleep(MINUTE)).await;
    rig.app = app().job(taking("new", SECOND).renamed_from("old"));
    rig.work_until(sleep(MINUTE)).await;
    let job = |key| rig.kit.producer().jobs().job("new", key);
    let phase = async |key| job(key).status().await.unwrap().map(|it| it.state);

    assert_eq!(phase("1").await, Some(Phase::Scheduled));
    assert_eq!(job("1").cancel().await.unwrap(), crate::jobs::Cancelled::Stopped);
    job("2").run_now().await.unwrap();
    rig.work_until(sleep(MINUTE)).await;
    assert_eq!(phase("2").await, Some(Phase::Done));
    sleep(DAY * 42).await;
    rig.work_until(sleep(MINUTE)).await;

    assert_eq!(phase("1").await, Some(Phase::Cancelled));
    assert_eq!(rig.kit.store.items().iter().filter_map(crate::ledger::Parked::read).count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_handle_by_any_of_a_jobs_names_finds_a_schedule_under_any_other() {
    let names = ["first", "second", "third"];
    let pairs = Vec::from_iter(names.iter().flat_map(|sent| names.map(|asked| (*sent, asked))));
    let mut rig = Rig::new(|| app().job(taking("other", SECOND)));
    for (number, (sent, _)) in pairs.iter().enumerate() {
        rig.kit.enqueue(numbered(sent, number).after(DAY * 40)).await;
    }
    rig.work_until(sleep(MINUTE)).await;
    rig.app = app().job(taking("third", SECOND).renamed_from("first").alias("second"));
    rig.work_until(sleep(MINUTE)).await;

    for (number, (sent, asked)) in pairs.iter().enumerate() {
        let job = |name| rig.kit.producer().jobs().job(name, &number.to_string());
        let phase = async |name| job(name).status().await.unwrap().map(|it| it.state);
        assert_eq!(phase(asked).await, Some(Phase::Scheduled), "{sent} as {asked}");
        assert_eq!(job(asked).cancel().await.unwrap(), crate::jobs::Cancelled::Stopped);
        assert_eq!(phase("third").await, Some(Phase::Cancelled), "{sent} as {asked}");
    }
    assert_eq!(rig.kit.store.items().iter().filter_map(crate::ledger::Parked::read).count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_frozen_worker_does_not_erase_the_parked_copy_of_its_own_message() {
    let napper = |killed: Option<Process>| {
        Handler::named("order", move |_: usize, context: Context| {
            let killed = killed.clone();
            async move {
                context.sleep("nap", HOUR).await?;
                match killed.inspect(Process::kill) {
                    Some(_) => std::future::pending().await,
                    None => Ok(()),
                }
            }
        })
    };
    let (mut rig, process) = (Rig::new(|| app().job(napper(None))), Process::default());
    let (frozen, first) = (process.clone(), std::sync::Once::new());
    let freeze_before_the_claim = move |number: &usize| {
        let frozen = frozen.clone();
        first.call_once(|| drop(tokio::spawn(async move { frozen.freeze_for(HOUR * 2).await })));
        number.to_string()
    };
    let unlucky = app().job(napper(Some(process.clone())).key(freeze_before_the_claim));
    rig.enqueue("order", 1).await;
    // So that the frozen worker's claim comes before it finds what is due.
    rig.kit.store.lag_index(HOUR * 3);
    let healthy = std::mem::replace(&mut rig.app, unlucky);
    let parks_it = async {
        sleep(SECOND).await;
        rig.work_with(&healthy, Process::default(), sleep(MINUTE * 5)).await;
        assert_eq!(rig.kit.record("order", "0").state(), JobState::Waiting);
    };
    tokio::join!(rig.work_in(process, sleep(HOUR * 2 + MINUTE)), parks_it);
    assert_eq!(rig.kit.record("order", "0").state(), JobState::Running);

    rig.work_with(&healthy, Process::default(), sleep(MINUTE * 5)).await;
    assert_eq!(rig.kit.record("order", "0").state(), JobState::Done);
}

#[tokio::test(start_paused = true)]
async fn a_limit_is_not_left_idle_by_jobs_in_its_line_that_are_paused_or_wait_at_another() {
    let account = |_: &usize| "account".to_owned();
    for (permits, is_paused) in [(1, false), (1, true), (3, false), (3, true)] {
        let limited = |name, time| taking(name, time).limit_by(account, permits);
        let rig = Rig::new(|| {
            app()
                .job(limited("holder", MINUTE * 5).timeout(HOUR))
                .job(limited("stuck", SECOND).rate_limit_by(account, RateLimit::per(1, HOUR)))
                .job(limited("last", SECOND))
        });
        let arrivals = async {
            for (job, count) in [("holder", permits as usize), ("stuck", 100), ("last", 1)] {
                rig.enqueue(job, count).await;
                sleep(MINUTE).await;
            }
            if is_paused {
                rig.kit.inbox().await.pause(DEFAULT_QUEUE, Some("stuck")).await.unwrap();
            }
            rig.started("last", 1, HOUR).await;
        };
        rig.work_until(arrivals).await;

        let idle = rig.starts_of("last")[0] - rig.starts_of("holder")[0] - MINUTE * 5;
        assert!(idle < SECOND * 15, "{permits} idle for {idle:?}; paused: {is_paused}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_with_two_locks_holds_both() {
    let named = |name: &'static str| move |_: &usize| name.to_owned();
    let rig = Rig::new(|| {
        app()
            .job(taking("transfer", SECOND * 5).lock(named("from")).lock(named("to")))
            .job(taking("debit", SECOND).lock(named("from")))
            .job(taking("credit", SECOND).lock(named("to")))
    });
    rig.enqueue("transfer", 1).await;
    let others = async {
        sleep(SECOND).await;
        for job in ["debit", "credit"] {
            rig.enqueue(job, 1).await;
        }
        sleep(MINUTE).await;
    };
    rig.work_until(others).await;

    let freed_at = rig.starts_of("transfer")[0] + SECOND * 5;
    assert!(rig.starts_of("debit")[0] >= freed_at && rig.starts_of("credit")[0] >= freed_at);
}
