//! Jobs with different needs at one limit: none keeps another from its turn.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::rig::*;
use crate::base::unless;
use crate::ledger::Parked;
use crate::{Breaker, Context, Handler, JobError, RateLimit, Retry};

type Limit = fn(Handler<usize, ()>) -> Handler<usize, ()>;

fn account(_: &usize) -> String {
    "account".to_owned()
}

#[tokio::test(start_paused = true)]
async fn jobs_that_wait_for_something_else_leave_a_locks_line_to_the_rest() {
    let brief = SECOND / 10;
    for (spacing, is_by_key, takes, workers) in [
        (SECOND / 4, false, brief / 5, 1),
        (SECOND / 2, false, brief / 2, 1),
        (SECOND / 2, false, SECOND / 4, 1),
        (SECOND, false, brief, 1),
        (SECOND * 2, false, brief, 2),
        (SECOND * 2, true, brief, 1),
        (SECOND * 5, false, brief, 1),
        (SECOND * 8, false, SECOND * 3, 1),
    ] {
        let locked = |name, time| taking(name, time).lock(account);
        let paced = |limit| match is_by_key {
            true => locked("paced", takes).rate_limit_by(|_| "acme".to_owned(), limit),
            false => locked("paced", takes).rate_limit(limit),
        };
        let rig =
            Rig::new(|| app().job(paced(RateLimit::per(1, spacing))).job(locked("plain", brief)));
        rig.enqueue("paced", 300).await;

        let at_full_pace = || rig.started("paced", 300, spacing * 315);
        let send_plain = async {
            sleep(SECOND * 5).await;
            rig.enqueue("plain", 20).await;
            rig.started("plain", 20, MINUTE).await;
        };
        tokio::join!(join_all((0..workers).map(|_| rig.work_until(at_full_pace()))), send_plain);
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_behind_an_open_breaker_leave_a_locks_line_to_the_rest() {
    let down = || failing("down").lock(account).breaker(Breaker::after(2));
    let rig = Rig::new(|| app().job(down()).job(taking("plain", SECOND).lock(account)));
    rig.enqueue("down", 600).await;

    let send_plain = async {
        sleep(SECOND * 5).await;
        rig.enqueue("plain", 1).await;
        rig.started("plain", 1, MINUTE).await;
    };
    rig.work_until(send_plain).await;
}

#[tokio::test(start_paused = true)]
async fn a_job_gets_both_a_lock_and_a_rate_limit_that_others_keep_busy() {
    for (holds, spacing, workers) in
        [(3100, 1000, 1), (3100, 1000, 2), (5000, 2000, 1), (5000, 2000, 3)]
    {
        let [holds, spacing] = [holds, spacing].map(Duration::from_millis);
        let locked = |name, time| taking(name, time).lock(account);
        let limit = || RateLimit::per(1, spacing).shared("crm");
        let rig = Rig::new(|| {
            app()
                .job(locked("locked", holds))
                .job(taking("paced", SECOND / 10).rate_limit(limit()))
                .job(locked("both", SECOND / 10).rate_limit(limit()))
        });
        let stream = |job, gap: Duration| keep_sending(&rig, job, gap.mul_f64(0.97));
        let send_both = async {
            sleep(MINUTE).await;
            rig.enqueue("both", 5).await;
            rig.started("both", 5, MINUTE * 2).await;
        };
        let work = join_all((0..workers).map(|_| rig.work_until(std::future::pending::<()>())));
        let load = async { tokio::join!(work, stream("locked", holds), stream("paced", spacing)) };
        unless(load, send_both).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_that_keep_snoozing_leave_turns_to_a_newer_job() {
    let limits: [Limit; 4] = [
        |job| job.lock(account),
        |job| job.limit_by(account, 2),
        |job| job.rate_limit(RateLimit::per_second(1).shared("crm")),
        |job| job.rate_limit_by(|_| "acme".to_owned(), RateLimit::per_second(1).shared("crm")),
    ];
    for limited in limits {
        for (old, nap, workers) in [(3, SECOND, 1), (15, SECOND * 5, 2)] {
            let poll = move |_, _| async move {
                sleep(SECOND).await;
                Err(JobError::snooze(nap))
            };
            let rig = Rig::new(|| {
                app().job(limited(Handler::named("poll", poll))).job(limited(taking("new", SECOND)))
            });
            rig.enqueue("poll", old).await;

            let send_new = async {
                sleep(MINUTE).await;
                rig.enqueue("new", 3).await;
            };
            let started = || rig.started("new", 3, MINUTE * 2);
            tokio::join!(join_all((0..workers).map(|_| rig.work_until(started()))), send_new);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_whose_waits_are_parked_leave_turns_to_a_newer_job() {
    let poll = |_, _| async {
        sleep(MINUTE).await;
        Err(JobError::snooze(MINUTE * 16))
    };
    let rig = Rig::new(|| {
        app()
            .job(Handler::named("poll", poll).lock(account))
            .job(taking("new", SECOND).lock(account))
    });
    rig.enqueue("poll", 25).await;

    let send_new = async {
        sleep(MINUTE * 20).await;
        rig.enqueue("new", 1).await;
        rig.started("new", 1, MINUTE * 15).await;
    };
    rig.work_until(send_new).await;
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_of_a_sleeping_job_leaves_the_line() {
    let nap = |_, _| async { Err(JobError::snooze(DAY)) };
    let rig = Rig::new(|| {
        app()
            .job(Handler::named("nap", nap).lock(account))
            .job(taking("busy", SECOND).lock(account))
    });
    let requests = || rig.metered.requests.load(Relaxed);
    let send = async {
        for (job, count) in [("nap", 1), ("busy", 60), ("nap", 1)] {
            rig.enqueue(job, count).await;
            sleep(SECOND * 10).await;
        }
        sleep(MINUTE * 2).await;
        let before = requests();
        sleep(MINUTE * 5).await;
        assert!(requests() - before < 300, "{}", requests() - before);
    };
    rig.work_until(send).await;
}

#[tokio::test(start_paused = true)]
async fn a_retry_does_not_wait_for_jobs_that_were_sent_after_it() {
    let first = || failing("first").retry(Retry::fixed(MINUTE).attempts(2)).lock(account);
    let rig = Rig::new(|| app().job(first()).job(taking("later", SECOND * 10).lock(account)));
    rig.enqueue("first", 1).await;

    let send_later = async {
        sleep(SECOND * 3).await;
        rig.enqueue("later", 60).await;
        rig.started("first", 2, MINUTE * 2).await;
    };
    rig.work_until(send_later).await;
}

#[tokio::test(start_paused = true)]
async fn a_rate_limit_adds_few_requests_to_a_tenants_line() {
    for (permits, rate, takes, workers) in [(1, 1, SECOND / 10, 1), (3, 5, SECOND, 3)] {
        let limited = || taking("job", takes).limit_by(|_| "acme".to_owned(), permits);
        let rig = Rig::new(|| app().job(limited().rate_limit(RateLimit::per_second(rate))));
        rig.enqueue("job", 300).await;

        join_all((0..workers).map(|_| rig.work_until(rig.started("job", 300, MINUTE * 6)))).await;

        let requests = rig.metered.requests.load(Relaxed);
        assert!(requests < 300 * 17, "{permits} permits: {requests}");
    }
}

/// Each lets about one job a second through, if it takes as many seconds as is given with it.
const LIMITS_WITH_LINES: [(Limit, u32); 3] = [
    (|job| job.lock(account), 1),
    (|job| job.limit_by(account, 2), 2),
    (|job| job.rate_limit_by(account, RateLimit::per_second(1).shared("crm")), 1),
];

/// Sends one job after each `gap`, for ever.
async fn keep_sending(rig: &Rig, job: &str, gap: Duration) {
    for number in 1000.. {
        rig.kit.enqueue(numbered(job, number)).await;
        sleep(gap).await;
    }
}

#[tokio::test(start_paused = true)]
async fn duplicates_do_not_cost_a_job_its_place_in_line() {
    for (limited, seconds) in LIMITS_WITH_LINES {
        let job = |name| limited(taking(name, SECOND * seconds));
        let rig = Rig::new(|| app().job(job("repeated")).job(job("busy")));
        rig.enqueue("busy", 60).await;

        let repeat = async {
            sleep(SECOND * 5).await;
            loop {
                rig.enqueue("repeated", 1).await;
                sleep(SECOND * 20).await;
            }
        };
        let load = join(repeat, keep_sending(&rig, "busy", SECOND));
        rig.work_until(unless(load, rig.started("repeated", 1, MINUTE * 2))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_that_fell_asleep_under_another_worker_wake_behind_a_line() {
    for (limited, seconds) in LIMITS_WITH_LINES {
        let nap = move |_, ctx: Context| async move {
            sleep(SECOND * seconds).await;
            ctx.sleep("nap", MINUTE * 20).await
        };
        let busy = || limited(taking("busy", SECOND * seconds));
        let rig = Rig::new(|| app().job(limited(Handler::named("nap", nap))).job(busy()));
        rig.enqueue("nap", 150).await;
        rig.work_until(sleep(MINUTE * 20 - SECOND * 20)).await;

        rig.enqueue("busy", 60).await;
        rig.work_until(rig.started("busy", 60, SECOND * 100)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_trickle_of_jobs_does_not_keep_a_line_going_after_its_burst() {
    for (workers, gap) in [(1, SECOND / 2), (3, SECOND / 3)] {
        let rig = Rig::new(|| app().job(taking("job", SECOND / 10).lock(account)));
        rig.enqueue("job", 200).await;

        let watch = async {
            sleep(MINUTE * 2).await;
            for _ in 0..60 {
                let in_line = rig.kit.store.items().iter().filter_map(Parked::read).count();
                assert_eq!(in_line, 0, "{workers} workers");
                sleep(SECOND).await;
            }
        };
        let work = join_all((0..workers).map(|_| rig.work_until(std::future::pending::<()>())));
        unless(join(work, keep_sending(&rig, "job", gap)), watch).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_good_job_gets_a_probe_though_many_bad_ones_hold_its_breaker_open() {
    for (bad, is_locked) in [(30, true), (60, false), (60, true), (100, false)] {
        let has_run = Arc::new(Notify::new());
        let rig = Rig::new(|| {
            let has_run = has_run.clone();
            let job = Handler::named("job", move |number: usize, _| {
                let is_good = (number == bad).then(|| has_run.notify_one());
                async move { is_good.ok_or("503".into()) }
            });
            let job = job.breaker(Breaker::after(5).probe_every(SECOND * 10));
            app().job(if is_locked { job.lock(account) } else { job })
        });
        rig.enqueue("job", bad).await;

        let send_good = async {
            sleep(MINUTE).await;
            rig.kit.enqueue(numbered("job", bad)).await;
            // A probe for each bad job, and as long again to be received.
            timeout(SECOND * 20 * bad as u32, has_run.notified()).await.unwrap();
        };
        rig.work_until(send_good).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_with_a_backlog_settles_down_to_few_requests() {
    let down = || failing("down").breaker(Breaker::after(5).probe_every(SECOND));
    let rig = Rig::new(|| app().job(down()));
    rig.enqueue("down", 600).await;

    let measure = async {
        sleep(MINUTE * 7).await;
        rig.metered.requests.store(0, Relaxed);
        sleep(MINUTE).await;
    };
    rig.work_until(measure).await;

    let requests = rig.metered.requests.load(Relaxed);
    assert!(requests < 500, "{requests}");
}

#[tokio::test(start_paused = true)]
async fn a_few_snoozers_leave_turns_to_the_last_job_in_a_line() {
    for (limited, _) in LIMITS_WITH_LINES {
        for (snoozers, workers, lag) in [(3, 1, SECOND / 2), (2, 1, SECOND * 4), (2, 2, SECOND * 3)]
        {
            let poll = || Handler::named("poll", |_, _| async { Err(JobError::snooze(SECOND)) });
            let plain = || limited(taking("plain", SECOND / 10));
            let rig = Rig::new(|| app().job(limited(poll())).job(plain()));
            rig.kit.store.lag_index(lag);
            rig.enqueue("poll", snoozers).await;
            rig.enqueue("plain", 40).await;

            let send_singly = async {
                rig.started("plain", 40, MINUTE * 3).await;
                for number in 40..46 {
                    rig.kit.enqueue(numbered("plain", number)).await;
                    rig.started("plain", number + 1, MINUTE).await;
                }
            };
            let work = (0..workers).map(|_| rig.work_until(std::future::pending::<()>()));
            unless(join_all(work), send_singly).await.unwrap();
        }
    }
}
