//! What takes several processes, or their deaths, and so is beyond the test kit: on virtual time.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::base::{Clock, Runtime, unless};
use crate::executor::Executor;
use crate::lambda::batch::{Invocation, run_batch};
use crate::message::limits::LONG_POLL;
use crate::testing::{Process, TestKit};
use crate::worker::Supervisor;
use crate::{
    App, Breaker, Context, Enqueue, Handler, JobError, JobState, RateLimit, Retry, Settings,
};

/// When each job started, by name.
type Starts = Arc<Mutex<Vec<(String, Instant)>>>;

/// Any number of processes on one kit's queues and ledger.
struct Fleet {
    kit: TestKit<Process>,
    clock: Clock,
    seed: AtomicU64,
    starts: Starts,
}

impl Fleet {
    fn new(app: App<Process>) -> Self {
        let (kit, clock) = (TestKit::new(app), Clock::starting_at(SystemTime::now().into()));
        Self { kit, clock, seed: AtomicU64::new(1 << 32), starts: Starts::default() }
    }

    fn boot(&self, app: App<Process>) -> (App<Process>, Arc<Runtime>) {
        let runtime = app.state().runtime(self.clock, self.seed.fetch_add(1, Relaxed));
        let starts = self.starts.clone();
        let app = app.around(move |context, next| {
            starts.lock().push((context.job().to_owned(), Instant::now()));
            next.run()
        });
        (app, runtime)
    }

    /// Runs a worker until it is killed, which it is after `lifetime` at the latest.
    async fn work(&self, app: App<Process>, settings: Settings, lifetime: Duration) {
        let (app, runtime) = self.boot(app);
        let (process, backends) = (app.state().clone(), self.kit.backend().into());
        let supervisor = Supervisor::prepare(app.registry, &settings, backends, runtime.clone());
        unless(sleep(lifetime), runtime.on_engine(supervisor.await.unwrap().serve())).await;
        process.kill();
    }

    async fn work_for(&self, app: App<Process>, lifetime: Duration) {
        self.work(app, self.kit.worker_settings(), lifetime).await;
    }

    /// Plays one Lambda environment and its event source mapping.
    async fn take_invocations(&self, app: App<Process>, timeout: Duration, invocations: usize) {
        let ((app, runtime), settings) = (self.boot(app), self.kit.worker_settings());
        let executor = Executor::start(app.registry, &settings, self.kit.backend().into(), runtime);
        let executor = executor.await.unwrap();
        let source = executor.open(&executor.routes.0[0]).await.unwrap();
        for _ in 0..invocations {
            let received = executor.queues.receive(&source.queue.url, 10, LONG_POLL, timeout * 6);
            let (batch, began) = (vec![(source.clone(), received.await.unwrap())], Instant::now());
            executor.read_pauses(&source).await.unwrap();
            run_batch(&executor, batch, Invocation { began, killed_at: began + timeout }).await;
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn enqueue(&self, job: &str, count: u32) {
        for number in 0..count {
            self.kit.enqueue(Enqueue::json(&number).job(job).key(number.to_string())).await;
        }
    }

    fn starts_of(&self, job: &str) -> Vec<Instant> {
        self.starts.lock().iter().filter(|(name, _)| name == job).map(|(_, at)| *at).collect()
    }
}

fn app() -> App<Process> {
    App::new("shop", Process::default())
}

fn taking(name: &str, time: Duration) -> Handler<u32, Process> {
    Handler::named(name, move |_, _| async move {
        sleep(time).await;
        Ok(())
    })
}

fn limited(limit: RateLimit) -> App<Process> {
    app().job(taking("call", Duration::from_millis(100)).rate_limit(limit))
}

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

#[tokio::test(start_paused = true)]
async fn ten_lambda_environments_keep_a_rate_limit_and_use_it() {
    // Each is less than the job's own timeout, which leaves it only the start of an invocation.
    for timeout in [3, 30, 120].map(seconds) {
        let app = || limited(RateLimit::per_second(1));
        let fleet = Fleet::new(app());
        fleet.enqueue("call", 400).await;

        let environments = (0..10).map(|_| fleet.take_invocations(app(), timeout, usize::MAX));
        unless(sleep(seconds(240)), futures_util::future::join_all(environments)).await;

        let starts = fleet.starts_of("call").len();
        assert!((215..=242).contains(&starts), "{starts} starts with a timeout of {timeout:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_raised_limit_applies_at_once() {
    let hourly = || limited(RateLimit::per(1, seconds(3600)));
    let fleet = Fleet::new(hourly());
    fleet.enqueue("call", 50).await;
    for _ in 0..3 {
        fleet.work_for(hourly(), seconds(200)).await;
    }
    assert_eq!(fleet.starts_of("call").len(), 1);

    fleet.work_for(limited(RateLimit::per_second(100)), seconds(90)).await;

    assert_eq!(fleet.starts_of("call").len(), 50);
}

#[tokio::test(start_paused = true)]
async fn jobs_that_wait_at_a_slow_rate_limit_leave_their_lock_to_others() {
    for every in [450, 700, 1100].map(Duration::from_millis) {
        let locked = |name| taking(name, Duration::from_millis(400)).lock(|_| "acme".to_owned());
        let slow = RateLimit::per(1, seconds(40));
        let app = || app().job(locked("export").rate_limit(slow.clone())).job(locked("sync"));
        let fleet = Fleet::new(app());
        fleet.enqueue("export", 8).await;

        let send_syncs = async {
            for sent in 0..500 {
                fleet.kit.enqueue(Enqueue::json(&sent).job("sync")).await;
                sleep(every).await;
            }
        };
        unless(send_syncs, fleet.work_for(app(), seconds(3600))).await;

        let gaps = Vec::from_iter(fleet.starts_of("sync").windows(2).map(|it| it[1] - it[0]));
        assert!(gaps.len() > 400 && gaps.iter().max() < Some(&seconds(8)), "{every:?}: {gaps:?}");
        assert!(fleet.starts_of("export").len() >= 5, "{every:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn lambda_sends_a_follow_up_that_the_index_does_not_show_yet() {
    let parent = |_: u32, context: Context<Process>| async move {
        Ok(context.enqueue_on_commit(Enqueue::json(&1).job("child")).await?)
    };
    let app = || {
        app().job(Handler::named("parent", parent)).job(taking("child", seconds(0))).relay_outbox()
    };
    let fleet = Fleet::new(app());
    fleet.kit.store.lag_index(seconds(3600));
    fleet.enqueue("parent", 1).await;

    fleet.take_invocations(app(), seconds(30), 2).await;

    assert_eq!((fleet.starts_of("child").len(), fleet.kit.store.has_outbox_entries()), (1, false));
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_its_worker_survives_forgives_the_crashes_before_it() {
    let starts = Arc::new(AtomicU64::new(0));
    let app = || {
        let starts = starts.clone();
        app().job(Handler::named("unlucky", move |_: u32, context: Context<Process>| {
            let start = starts.fetch_add(1, Relaxed) + 1;
            async move {
                match start {
                    3 => Err("it fails".into()),
                    6 => Err(JobError::snooze(seconds(1))),
                    9 => Ok(()),
                    _ => {
                        context.state().kill();
                        std::future::pending().await
                    }
                }
            }
        }))
    };
    let fleet = Fleet::new(app());
    fleet.enqueue("unlucky", 1).await;

    for _ in 0..7 {
        fleet.work_for(app(), seconds(600)).await;
    }

    let record = fleet.kit.record("unlucky", "0");
    assert_eq!((record.state(), record.crashes()), (JobState::Done, 6));
}

#[tokio::test(start_paused = true)]
async fn a_worker_that_runs_suspects_one_by_one_leaves_other_jobs_to_an_idle_one() {
    let app =
        || app().job(taking("slow", seconds(10))).job(taking("page", seconds(0)).queue("critical"));
    let fleet = Fleet::new(app());
    fleet.enqueue("slow", 8).await;
    for _ in 0..2 {
        fleet.work_for(app(), seconds(5)).await;
        sleep(seconds(40)).await;
    }
    assert_eq!(fleet.starts_of("slow").len(), 16);

    let only_pages = fleet.kit.worker_settings().queue_concurrency(crate::job::DEFAULT_QUEUE, 0);
    let send_pages = async {
        for sent in 1..=20 {
            fleet.kit.enqueue(Enqueue::json(&sent).job("page").queue("critical")).await;
            sleep(seconds(3)).await;
            assert_eq!(fleet.starts_of("page").len(), sent);
        }
    };
    let lifetime = seconds(600);
    tokio::join!(
        fleet.work_for(app(), lifetime),
        fleet.work(app(), only_pages, lifetime),
        send_pages
    );

    let alone = &fleet.starts_of("slow")[16..];
    assert!(alone.len() == 8 && alone.windows(2).all(|pair| pair[1] - pair[0] >= seconds(10)));
}

#[tokio::test(start_paused = true)]
async fn ten_processes_that_share_a_breaker_probe_an_outage_as_one() {
    for on_lambda in [false, true] {
        let recovers_at = Instant::now() + seconds(300);
        let call = move |_: u32, _: Context<Process>| async move {
            sleep(Duration::from_millis(100)).await;
            if Instant::now() < recovers_at { Err("503".into()) } else { Ok(()) }
        };
        let app = || {
            let call =
                Handler::named("call", call).retry(Retry::fixed(seconds(5))).timeout(seconds(1));
            app().job(call.breaker(Breaker::after(2).shared()))
        };
        let fleet = Fleet::new(app());
        fleet.enqueue("call", 200).await;

        let process = async |_| match on_lambda {
            true => fleet.take_invocations(app(), seconds(15), usize::MAX).await,
            false => fleet.work_for(app(), seconds(500)).await,
        };
        unless(sleep(seconds(420)), futures_util::future::join_all((0..10).map(process))).await;

        let is_a_probe = |at: &&Instant| (recovers_at - seconds(280)..recovers_at).contains(*at);
        let probes = fleet.starts_of("call").iter().filter(is_a_probe).count();
        assert!((18..=29).contains(&probes), "{probes} probes; on Lambda: {on_lambda}");
        assert!(
            (0..200).all(|it| fleet.kit.record("call", &it.to_string()).state() == JobState::Done)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_few_jobs_that_probe_from_several_workers_pay_nothing_for_it() {
    let shared = Breaker::after(2).probe_every(seconds(2)).shared();
    let own = Breaker::after(2).probe_every(seconds(2));
    let cases = [(&shared, 2, 3), (&shared, 3, 4), (&shared, 2, 5), (&own, 2, 3), (&own, 3, 7)];
    let quick = cases.map(|case| (case, seconds(900), Retry::fixed(seconds(1)).attempts(50)));
    let by_default = Breaker::after(2).shared();
    let long = ((&by_default, 3, 4), seconds(1800), Retry::fixed(seconds(5)).attempts(5));
    for ((breaker, workers, jobs), outage, retry) in quick.into_iter().chain([long]) {
        let (began, attempts) = (Instant::now(), Arc::new(Mutex::new(BTreeSet::new())));
        let app = || {
            let attempts = attempts.clone();
            let call = Handler::named("call", move |job: u32, context: Context<Process>| {
                // By then every breaker has opened.
                if began.elapsed() > seconds(30) {
                    attempts.lock().insert((job, context.attempt()));
                }
                async move { if began.elapsed() < outage { Err("503".into()) } else { Ok(()) } }
            });
            app().job(call.retry(retry.clone()).breaker(breaker.clone()))
        };
        let fleet = Fleet::new(app());
        fleet.enqueue("call", jobs).await;

        let workers = (0..workers).map(|_| fleet.work_for(app(), outage + seconds(600)));
        futures_util::future::join_all(workers).await;

        let is_done =
            |job: u32| fleet.kit.record("call", &job.to_string()).state() == JobState::Done;
        assert!((0..jobs).all(is_done), "{breaker:?}");
        assert_eq!(attempts.lock().len(), jobs as usize, "{breaker:?}: {attempts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn lambda_runs_an_invocations_messages_as_chunks_and_completes_their_batch() {
    let sizes = Arc::new(Mutex::new(Vec::new()));
    let app = || {
        let sizes = sizes.clone();
        let insert = move |chunk: Vec<(u32, _)>| {
            sizes.lock().push(chunk.len());
            async { Ok(()) }
        };
        let insert = Handler::chunk("insert", 4, seconds(3600), insert);
        app().job(insert.limit_by(|_| "acme".to_owned(), 10)).job(taking("last", seconds(0)))
    };
    let fleet = Fleet::new(app());
    let batch = fleet.kit.producer().batch("rows").on_success(Enqueue::json(&0).job("last"));
    batch.jobs((0..10).map(|row| Enqueue::json(&row).job("insert"))).send().await.unwrap();

    fleet.take_invocations(app(), seconds(30), 2).await;

    assert_eq!((&sizes.lock()[..], fleet.starts_of("last").len()), (&[4, 4, 2][..], 1));
}
