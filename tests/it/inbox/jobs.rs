//! `steadfast jobs`, and what `stats` says of parked jobs.

use std::time::{Duration, SystemTime};

use serde_json::{Value, json};
use steadfast::{App, Context, Enqueue, Handler, Producer, Worker};

use super::order;
use crate::support::{Fault, Gateway, Launch, Process, Reply, Stack, eventually};

/// A stack and a gateway, for workers that park after five seconds and back off for minutes.
struct Shop {
    stack: Stack,
    gateway: Gateway,
}

impl Shop {
    async fn on(stack: Stack) -> Self {
        Self { stack, gateway: Gateway::accepting().await }
    }

    fn payments(&self) -> Launch {
        let worker = self.stack.example("payments").env("GATEWAY_URL", self.gateway.url());
        let worker = worker.env("STEADFAST_PARK_AFTER", "5s").env("STEADFAST_LEASE", "5s");
        worker.env("PAYMENTS_BACKOFF", "30m").env("PAYMENTS_TIMEOUT", "10m")
    }

    async fn worker(&self) -> Process {
        let worker = self.payments().start();
        worker.logged("polling").await;
        worker
    }

    fn cli(&self, line: &str) -> Launch {
        self.stack.cli(&line.split(' ').collect::<Vec<_>>())
    }

    async fn json(&self, line: &str) -> Vec<Value> {
        self.cli(&format!("{line} --json")).succeed().await.json_lines()
    }

    async fn outcome(&self, line: &str) -> Value {
        self.json(line).await.remove(0)["outcome"].take()
    }

    async fn refusal(&self, line: &str) -> String {
        let ended = self.cli(line).run().await;
        assert_eq!(ended.code, Some(1), "{ended:?}");
        ended.stderr
    }

    async fn schedule(&self, id: &str, delay: &str) {
        let send = self.cli(&format!("send {} --delay {delay}", order(id)));
        send.env("STEADFAST_PARK_AFTER", "5s").succeed().await;
    }

    async fn listed(&self, state: &str, count: usize) -> Vec<Value> {
        let list = async || self.json(&format!("jobs list --state {state}")).await;
        let probe = async || Some(list().await).filter(|jobs| jobs.len() == count);
        eventually(&format!("{count} {state} jobs"), probe).await
    }

    async fn shown(&self, key: &str, state: &str) -> Value {
        let show = async || self.cli(&format!("jobs show {key} --json")).run().await.json_lines();
        let probe = async || show().await.into_iter().find(|job| job["state"] == state);
        eventually(&format!("{key} to be {state}"), probe).await
    }

    fn charged(&self) -> Vec<Value> {
        self.gateway.calls().iter().map(|call| call.body["order_id"].clone()).collect()
    }
}

fn time(text: &Value) -> SystemTime {
    humantime::parse_rfc3339(text.as_str().unwrap()).unwrap()
}

#[tokio::test]
async fn a_far_schedule_leaves_sqs_and_is_listed_shown_hurried_and_cancelled() {
    let shop = Shop::on(Stack::standard().await).await;
    let _worker = shop.worker().await;
    shop.schedule("later", "400d").await;
    shop.schedule("sooner", "1h").await;
    let listed = shop.listed("scheduled", 2).await;
    shop.stack.drained().await;
    let fields = ["app", "job", "key", "state"].map(|field| listed[0][field].clone());
    assert_eq!(fields, ["payments", "charge", "sooner", "scheduled"]);
    let first = shop.cli("jobs list --state scheduled --limit 1").succeed().await;
    assert!(first.stdout.contains("sooner") && !first.stdout.contains("later"), "{first:?}");
    assert!(first.stderr.contains("There are more"), "{first:?}");
    assert!(shop.json("jobs list --state scheduled --job other").await.is_empty());
    let stats = shop.json("stats").await.remove(0);
    assert_eq!([&stats["parked"], &stats["outbox"], &stats["overdue_seconds"]], [2, 0, 0]);

    let shown = shop.shown("later", "scheduled").await;
    assert_eq!(shown["payload"], order("later").to_string());
    assert!(time(&shown["next_try"]) > SystemTime::now() + Duration::from_secs(399 * 86_400));
    assert!(shop.refusal("jobs cancel sooner").await.contains("pass --yes"));
    assert_eq!(shop.outcome("jobs cancel sooner --yes").await, "stopped");
    assert_eq!(shop.outcome("jobs run later --yes").await, "due");

    shop.shown("later", "done").await;
    shop.shown("sooner", "cancelled").await;
    shop.listed("scheduled", 0).await;
    assert_eq!(shop.charged(), ["later"]);
    assert!(shop.refusal("jobs cancel later --yes").await.contains("already done"));
    assert!(shop.refusal("jobs run later --yes").await.contains("it is done"));
    assert!(shop.refusal("jobs run sooner --yes").await.contains("it has been cancelled"));
}

#[tokio::test]
async fn a_command_that_fails_halfway_says_what_it_has_done() {
    let shop = Shop::on(Stack::standard().await).await;
    let (_worker, proxy) = (shop.worker().await, shop.stack.proxy().await);
    shop.schedule("a", "1h").await;
    shop.schedule("b", "1h").await;
    shop.listed("scheduled", 2).await;

    proxy.fail("DeleteItem", Fault::Deny);
    let cancel = shop.cli("jobs cancel a --yes").through(&proxy).run().await;
    assert!(cancel.code == Some(1) && cancel.stderr.contains("is cancelled, but"), "{cancel:?}");
    shop.shown("a", "cancelled").await;
    shop.cli("jobs cancel a --yes").succeed().await;
    assert_eq!(shop.json("stats").await[0]["parked"], 1);

    proxy.fail("SendMessageBatch", Fault::Down);
    let run = shop.cli("jobs run b --yes").through(&proxy).run().await;
    assert!(run.code == Some(1) && run.stderr.contains("left to a worker"), "{run:?}");
    shop.shown("b", "done").await;
    assert_eq!(shop.charged(), ["b"]);
}

#[tokio::test]
async fn a_parked_job_starts_by_itself_on_another_worker_and_not_early() {
    let shop = Shop::on(Stack::standard().await).await;
    let mut first = shop.worker().await;
    shop.schedule("a", "25s").await;
    let due = time(&shop.shown("a", "scheduled").await["next_try"]);
    shop.stack.drained().await;
    first.stop().await;
    let _second = shop.worker().await;

    assert!(time(&shop.shown("a", "done").await["ended_at"]) >= due);
    assert_eq!(shop.charged(), ["a"]);
    assert_eq!(shop.json("stats").await[0]["parked"], 0);
}

#[tokio::test]
async fn a_retrying_job_is_hurried_with_its_attempts_or_cancelled() {
    let shop = Shop::on(Stack::standard().await).await;
    shop.gateway.script(|_| Reply::status(503));
    let _worker = shop.worker().await;
    shop.stack.send_all(["a", "b"].map(order)).await;
    let job = shop.listed("retrying", 2).await.remove(0);
    assert!(job["error"].to_string().contains("503") && job["attempts"] == 1, "{job}");
    let text = shop.cli("jobs show a").succeed().await.stdout;
    assert!(["retrying", "Next try", "503", "amount_cents"].iter().all(|it| text.contains(it)));

    shop.gateway.script(|_| Reply::ok());
    shop.cli("jobs cancel b --yes").succeed().await;
    shop.cli("jobs run a --yes").succeed().await;
    assert_eq!(shop.shown("a", "done").await["attempts"], 1);
    assert_eq!(shop.shown("b", "cancelled").await["payload"], order("b").to_string());
    shop.listed("retrying", 0).await;
    assert_eq!(shop.charged()[2..], ["a"]);

    assert_eq!(shop.json("dead list --status discarded --reason cancelled").await[0]["key"], "b");
    shop.cli("dead retry b --yes").succeed().await;
    shop.shown("b", "done").await;
}

#[tokio::test]
async fn a_fifo_head_is_hurried_or_cancelled_and_its_group_goes_on_in_order() {
    let check = async |stack: Stack, command: &str, expected: &[&str]| {
        let shop = Shop::on(stack).await;
        shop.gateway.script(|_| Reply::status(503));
        for id in ["a", "b", "c"] {
            shop.stack.send_in_group("g", order(id), &[]).await;
        }
        let _worker = shop.worker().await;
        let due = shop.listed("retrying", 1).await.remove(0)["next_try"].take();
        shop.gateway.script(|_| Reply::ok());

        // The first release's operator policy.
        let proxy = shop.stack.proxy().await;
        proxy.fail("ChangeMessageVisibilityBatch", Fault::Deny);
        let refused = shop.cli("jobs run a --yes").through(&proxy).run().await;
        assert!(refused.stderr.contains("allow sqs:ChangeMessageVisibility"), "{refused:?}");
        assert_eq!(shop.shown("a", "retrying").await["next_try"], due);

        shop.cli(command).succeed().await;
        shop.shown("c", "done").await;
        assert_eq!(shop.charged(), expected);
    };
    let (hurried, cancelled) = tokio::join!(Stack::fifo_on_ministack(), Stack::fifo_on_ministack());
    tokio::join!(
        check(hurried, "jobs run a --yes", &["a", "a", "b", "c"]),
        check(cancelled, "jobs cancel a --yes", &["a", "b", "c"]),
    );
}

#[tokio::test]
async fn a_running_job_is_listed_and_stopped() {
    let shop = Shop::on(Stack::standard().await).await;
    shop.gateway.script(|_| Reply::never());
    let _worker = shop.worker().await;
    shop.stack.send(order("a")).await;
    assert_eq!(shop.listed("running", 1).await[0]["key"], "a");
    assert!(shop.refusal("jobs run a --yes").await.contains("it is running"));

    assert_eq!(shop.outcome("jobs cancel a --yes").await, "requested");
    shop.shown("a", "cancelled").await;
    shop.stack.drained().await;
    shop.listed("running", 0).await;
    assert_eq!((shop.charged().len(), shop.stack.dead_letter_depth().await), (1, 0));
}

#[tokio::test]
async fn a_queued_job_is_not_found_but_can_be_cancelled_by_its_key() {
    let shop = Shop::on(Stack::standard().await).await;
    assert!(shop.refusal("jobs cancel a --yes").await.contains("--app and --job"));
    shop.worker().await.stop().await;
    shop.cli("pause").succeed().await;
    shop.stack.send_all(["a", "b"].map(order)).await;
    let nothing = shop.refusal("jobs show a").await;
    assert!(
        nothing.contains("still be queued") && nothing.contains("payments/charge"),
        "{nothing}"
    );
    assert!(shop.refusal("jobs list --state running --queue absent").await.contains("absent"));

    for change in ["cancel a --yes", "signal a paid"] {
        let slip = shop.refusal(&format!("jobs {change} --app payment --job charge")).await;
        assert!(slip.contains("is in app `payments`"), "{slip}");
    }

    assert_eq!(shop.outcome("jobs cancel a --yes").await, "forestalled");
    shop.cli("resume").succeed().await;
    let _worker = shop.worker().await;
    shop.stack.drained().await;
    assert_eq!(shop.charged(), ["b"]);

    shop.cli("forget payments charge a --yes").succeed().await;
    shop.stack.send(order("a")).await;
    shop.shown("a", "done").await;
}

#[tokio::test]
async fn a_done_job_is_shown_with_its_mismatched_copy_and_nothing_steers_the_terminal() {
    let (shop, key) = (Shop::on(Stack::standard().await).await, "a\u{1b}[2J");
    let _worker = shop.worker().await;
    shop.stack.send(order(key)).await;
    shop.shown(key, "done").await;
    shop.stack.send(json!({ "order_id": key, "amount_cents": 5 })).await;
    shop.stack.dead_letters(1).await;
    shop.stack.drained().await;

    let shown = shop.json(&format!("jobs show {key}")).await;
    assert_eq!((shown.len(), &shown[0]["state"]), (1, &json!("done")));
    assert_eq!(shown[0]["dead_messages"][0]["reason"], "payload_mismatch");
    let text = shop.cli(&format!("jobs show {key}")).succeed().await.stdout;
    assert!(text.contains("payload_mismatch") && !text.contains('\u{1b}'), "{text}");
}

#[tokio::test]
async fn a_signal_reaches_the_job_that_waits_for_it_and_an_unclear_key_is_refused() {
    let shop = Shop::on(Stack::standard().await).await;
    let ship = Handler::named("ship", |_: Value, ctx: Context<()>| async move {
        ctx.set_progress(&"packed").await?;
        let paid: Option<u32> = ctx.wait_for("paid", Duration::from_secs(86_400)).await?;
        ctx.set_result(&paid)
    });
    let app =
        App::new("shop", ()).job(ship).job(Handler::named("mail", |_: Value, _| async { Ok(()) }));
    let worker = Worker::new(app, shop.stack.settings()).await.unwrap();
    let operate = async {
        for job in ["ship", "mail"] {
            shop.cli(&format!("send {{}} --job {job} --key a")).succeed().await;
        }
        let job = shop.listed("waiting", 1).await.remove(0);
        assert_eq!(
            [&job["waits_for"], &job["waits_on"][0], &job["progress"]],
            ["signal", "paid", "packed"]
        );
        assert!(shop.refusal("jobs run a --yes --job ship").await.contains("signal `paid`"));
        assert!(shop.refusal("jobs signal a paid {").await.contains("not JSON"));
        assert!(shop.refusal("jobs cancel b --yes").await.contains("pass --job"));
        assert_eq!(shop.outcome("jobs cancel b --yes --job mail").await, "forestalled");

        assert_eq!(shop.outcome("jobs signal a paid 1999").await, "delivered");
        let show = async || shop.json("jobs show a --job ship").await.remove(0);
        eventually("the result", async || (show().await["result"] == 1999).then_some(())).await;
        assert_eq!(shop.json("jobs show a").await.len(), 2);

        let plain = json!({ "job": "ship", "key": "c", "signal": "paid", "payload": 5 });
        shop.stack.send_job("steadfast.signal", plain).await;
        shop.cli("send {} --job ship --key c").succeed().await;
        assert_eq!(shop.shown("c", "done").await["result"], 5);
    };
    tokio::select! {
        ended = worker.run_until(std::future::pending()) => panic!("the worker ended: {ended:?}"),
        () = operate => {}
    }
}

#[tokio::test]
async fn a_renamed_job_answers_to_each_of_its_names() {
    let shop = Shop::on(Stack::standard().await).await;
    let named = |name| Handler::named(name, |_: Value, _: Context<()>| async { Ok(()) });
    let app = App::new("shop", ()).job(named("mail"));
    let app = app.job(named("ship").renamed_from("post").alias("send"));
    let worker = Worker::new(app, shop.stack.settings()).await.unwrap();
    let operate = async {
        let names = ["ship", "post", "send"];
        for name in names {
            shop.cli(&format!("send {{}} --job {name} --key {name} --delay 9d")).succeed().await;
        }
        shop.listed("scheduled", 3).await;
        for name in names {
            let listed = shop.json(&format!("jobs list --state scheduled --job {name}")).await;
            assert_eq!(listed.len(), 3, "{name}");
        }
        assert!(shop.json("jobs list --state scheduled --job mail").await.is_empty());
        for (key, name) in names.iter().zip(["post", "send", "ship"]) {
            let shown = shop.json(&format!("jobs show {key} --job {name}")).await.remove(0);
            assert_eq!([&shown["job"], &shown["state"]], ["ship", "scheduled"]);
            let cancel = format!("jobs cancel {key} --job {name} --yes");
            assert_eq!(shop.outcome(&cancel).await, "stopped");
        }
        shop.listed("scheduled", 0).await;

        shop.cli("pause --job post").succeed().await;
        shop.cli("pause --job send").succeed().await;
        let resumed = shop.cli("resume --job ship").succeed().await;
        for other in ["post", "send"] {
            assert!(resumed.stderr.contains(&format!("still paused as `{other}`")), "{resumed:?}");
        }
        shop.cli("resume --job send").succeed().await;
        assert!(!shop.cli("resume --job post").succeed().await.stderr.contains("warning"));
    };
    tokio::select! {
        ended = worker.run_until(std::future::pending()) => panic!("the worker ended: {ended:?}"),
        () = operate => {}
    }
}

#[tokio::test]
async fn an_outbox_that_nothing_relays_is_counted_and_overdue() {
    let shop = Shop::on(Stack::standard().await).await;
    let producer = Producer::new(shop.stack.settings()).await.unwrap();
    let item = producer.outbox_item(Enqueue::json(&order("a"))).await.unwrap();
    shop.stack.dynamodb.transact_write_items().transact_items(item).send().await.unwrap();
    let is_overdue = |stats: &Value| stats["overdue_seconds"].as_u64() >= Some(1);
    let stats = eventually("an age", async || shop.json("stats").await.pop().filter(is_overdue));
    assert_eq!(stats.await["outbox"], 1);
}

#[tokio::test]
async fn a_worker_that_could_not_wake_jobs_warns_once_and_leaves_them_in_sqs() {
    let check = async |denied: &'static str| {
        let shop = Shop::on(Stack::standard().await).await;
        let proxy = shop.stack.proxy().await;
        proxy.script(move |call| {
            (call.action.starts_with(denied) && !call.mentions("-dlq")).then_some(Fault::Deny)
        });
        for id in ["a", "b"] {
            let due = humantime::format_rfc3339_millis(SystemTime::now() + Duration::from_secs(25));
            shop.stack.send_with(order(id), &[("steadfast.run_at", &due.to_string())]).await;
        }
        let worker = shop.payments().through(&proxy).start();
        shop.gateway.called(2).await;

        assert!(!proxy.calls().iter().any(|call| call.mentions("parked#")));
        let logs = worker.logs();
        let warnings: Vec<_> = logs.lines().filter(|line| line.contains("WARN")).collect();
        assert!(matches!(warnings[..], [only] if only.contains(denied)), "{logs}");
    };
    tokio::join!(check("Query"), check("DeleteItem"), check("SendMessage"));
}
