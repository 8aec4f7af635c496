//! The floor: the AWS SDK alone, making a job's four calls in batches of ten.
//!
//! It has no renewals, retries, timeouts, payload check, logs or metrics.

use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use aws_config::stalled_stream_protection::StalledStreamProtectionConfig;
use aws_config::{BehaviorVersion, SdkConfig};
use aws_sdk_dynamodb::types::AttributeValue::{self, N, S};
use aws_sdk_dynamodb::types::BatchStatementRequest;
use aws_sdk_sqs::types::DeleteMessageBatchRequestEntry;
use tokio::task::JoinSet;

use crate::process::answer_parent;
use crate::rig::TABLE;
use crate::server::PROBE;
use crate::worker::Charge;

const BATCH: usize = 10;
const CLAIM: &str =
    r#"INSERT INTO "ledger" VALUE {'pk':?,'state':?,'token':?,'lease_end':?,'ttl':?}"#;
const COMPLETE: &str =
    r#"UPDATE "ledger" SET "state"=? SET "ttl"=? WHERE "pk"=? AND "token"=? AND "state"=?"#;

/// The same as steadfast's, so that the comparison is not of SDK settings.
async fn config() -> SdkConfig {
    let loader = aws_config::defaults(BehaviorVersion::latest());
    loader.stalled_stream_protection(StalledStreamProtectionConfig::disabled()).load().await
}

#[tokio::main]
pub async fn run(queue_url: String, in_flight: usize) -> Result<()> {
    answer_parent(|()| Ok(()));
    let config = config().await;
    let (sqs, table) = (aws_sdk_sqs::Client::new(&config), aws_sdk_dynamodb::Client::new(&config));
    let loops = (0..in_flight / BATCH).map(|_| work(sqs.clone(), table.clone(), queue_url.clone()));
    loops.collect::<JoinSet<_>>().join_next().await.transpose()?.unwrap_or(Ok(()))
}

async fn work(
    sqs: aws_sdk_sqs::Client,
    table: aws_sdk_dynamodb::Client,
    url: String,
) -> Result<()> {
    loop {
        let poll = sqs.receive_message().queue_url(&url).wait_time_seconds(20);
        let received = poll.max_number_of_messages(BATCH.try_into()?).send().await?;
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        let (text, after) = (|text: &str| S(text.into()), |wait: u64| N((now + wait).to_string()));
        let (mut claims, mut completions, mut deletes) = (Vec::new(), Vec::new(), Vec::new());
        for (position, message) in received.messages.into_iter().flatten().enumerate() {
            let job: Charge = serde_json::from_str(message.body().unwrap_or_default())?;
            let (key, token) = (S(job.order_id), S(format!("{:032x}", fastrand::u128(..))));
            claims.push([key.clone(), text("running"), token.clone(), after(30), after(86_400)]);
            completions.push([text("done"), after(86_400), key, token, text("running")]);
            let delete = DeleteMessageBatchRequestEntry::builder().id(position.to_string());
            deletes.push(delete.set_receipt_handle(message.receipt_handle).build()?);
        }
        if deletes.is_empty() {
            continue;
        }
        execute(&table, CLAIM, claims).await?;
        execute(&table, COMPLETE, completions).await?;
        let delete = sqs.delete_message_batch().queue_url(&url).set_entries(Some(deletes));
        ensure!(delete.send().await?.failed.is_empty(), "a delete failed");
    }
}

async fn execute(
    table: &aws_sdk_dynamodb::Client,
    statement: &str,
    rows: Vec<[AttributeValue; 5]>,
) -> Result<()> {
    let statements = rows.into_iter().map(|row| {
        BatchStatementRequest::builder()
            .statement(statement)
            .set_parameters(Some(row.into()))
            .build()
    });
    let statements = statements.collect::<Result<_, _>>()?;
    let output = table.batch_execute_statement().set_statements(Some(statements)).send().await?;
    ensure!(output.responses().iter().all(|reply| reply.error.is_none()), "a statement failed");
    Ok(())
}

/// Answers each question with the time that one conditional write takes.
#[tokio::main]
pub async fn time_round_trips() -> Result<()> {
    let table = aws_sdk_dynamodb::Client::new(&config().await);
    let runtime = tokio::runtime::Handle::current();
    answer_parent(move |()| {
        let started = Instant::now();
        let put = table.put_item().table_name(TABLE).item("pk", S(PROBE.into()));
        runtime.block_on(put.condition_expression("attribute_not_exists(pk)").send())?;
        Ok(started.elapsed())
    });
    std::future::pending().await
}
