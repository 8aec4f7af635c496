use serde_json::json;

use super::fleet::{Fleet, records};
use super::locks::{CALL_TIME, assert_apart};
use super::postgres::Postgres;
use crate::support::{Fault, Gateway, Latch, Reply, Stack, eventually};

#[tokio::test]
async fn the_pipeline_pays_for_each_call_once_and_files_one_lead_of_an_account_at_a_time() {
    let stack = Stack::standard().await;
    let provider = Gateway::start(|call| match call.path.as_str() {
        "/lookup" => Reply::ok().body(json!({ "company": call.body["domain"] })),
        "/score" if call.nth == 1 && call.body["company"] == "0.example" => {
            Reply::status(429).header("Retry-After", 1)
        }
        "/score" => Reply::ok().body(json!({ "of": call.body["company"] })),
        _ => Reply::ok().body("{}").after(CALL_TIME),
    })
    .await;
    let launch = || stack.example("pipeline").env("PROVIDER_URL", provider.url());
    let _fleet = Fleet::start(2, launch).await;
    let lead = |number: u32| {
        let domain = format!("{number}.example");
        format!("{}\n", json!({ "lead_id": domain, "account_id": "acme", "domain": domain }))
    };

    let each_twice: String = (0..10).map(|copy| lead(copy / 2)).collect();
    stack.cli(&["send", "--job", "enrich"]).stdin(each_twice).succeed().await;
    provider.called(16).await;
    stack.drained().await;

    let calls_to = |path| provider.calls().into_iter().filter(move |call| call.path == path);
    assert_eq!(["/lookup", "/score", "/crm"].map(|path| calls_to(path).count()), [5, 6, 5]);
    assert!(calls_to("/crm").all(|call| call.body["score"]["of"] == call.body["lead_id"]));
    assert_apart(&calls_to("/crm").collect::<Vec<_>>());
}

#[tokio::test]
async fn the_postgres_outbox_invoices_each_committed_order_once_despite_a_crash() {
    let (stack, postgres) = (Stack::standard().await, Postgres::start());
    let pool = postgres.connect().await;
    let number = async |query: &'static str| -> i64 {
        sqlx::query_scalar(query).fetch_one(&pool).await.unwrap()
    };
    let example = |args: &[&str]| {
        stack.example("postgres_outbox").env("DATABASE_URL", postgres.url()).args(args)
    };
    example(&["init"]).succeed().await;
    for (order, cents) in [("a", "1"), ("b", "20"), ("c", "300")] {
        example(&["order", order, "acme", cents]).succeed().await;
    }
    let refused = example(&["order", "d", "acme", "-4000"]).run().await;
    assert!(refused.stderr.contains("check constraint"), "{refused:?}");

    // This worker dies with its rows sent but not removed, and its jobs run but not recorded.
    let proxy = stack.proxy().await;
    proxy.script(|call| match call.action.as_str() {
        "SendMessageBatch" if call.mentions("acme") => Some(Fault::HoldReply(Latch::default())),
        _ => call.mentions(r#"{"S":"done"}"#).then_some(Fault::Hang),
    });
    let mut first = example(&["work"]).env("STEADFAST_LEASE", "3s").through(&proxy).start();
    let has_run = async || (number("SELECT count(*) FROM invoices").await == 3).then_some(());
    eventually("three invoices", has_run).await;
    first.kill();
    assert_eq!(number("SELECT count(*) FROM outbox").await, 3);

    let _second = example(&["work"]).start();
    let is_empty = async || (number("SELECT count(*) FROM outbox").await == 0).then_some(());
    eventually("the outbox to empty", is_empty).await;
    stack.drained().await;

    assert_eq!(number("SELECT cents FROM balances").await, 321);
    let records = records(&stack).await;
    assert_eq!(records.len(), 3);
    assert!(records.iter().all(|record| record["state"] == "done" && record["crashes"] == 1));
}
