//! Jobs with steps, commits, the outbox and locks.

use serde::Deserialize;
use serde_json::json;
use steadfast::aws_sdk_dynamodb::types::{AttributeValue, TransactWriteItem, Update};
use steadfast::{App, ConditionFailed, Enqueue, Handler, JobError};

use crate::{Ctx, Shop, hardy};

pub fn add_to(app: App<Shop>) -> App<Shop> {
    app.job(hardy(Handler::named("fulfil", fulfil)))
        .job(hardy(Handler::named("wire", wire)))
        .job(hardy(Handler::named("transfer", transfer)).discard_on::<ConditionFailed>())
        .job(hardy(Handler::named("sync", sync)).lock(|job| job.customer.clone()))
        .relay_outbox()
}

/// Three steps, and a last call outside any. Each call shows the results of the steps before it.
async fn fulfil(order: u32, ctx: Ctx) -> Result<(), JobError> {
    let mut results: Vec<String> = Vec::new();
    for name in ["reserve", "charge", "ship"] {
        let body = json!({ "order": order, "results": results });
        results.push(ctx.step(name, async |key| ctx.state().post(name, &key, body).await).await?);
    }
    let body = json!({ "order": order, "results": results });
    ctx.state().post("notify", ctx.idempotency_key(), body).await.map(drop)
}

/// A step that may be repeated, then one that may not. A 504 leaves that one's outcome unknown.
async fn wire(order: u32, ctx: Ctx) -> Result<(), JobError> {
    let body = json!({ "order": order });
    let post = async |path, key: String| ctx.state().post(path, &key, body.clone()).await;
    ctx.step("quote", |key| post("quote", key)).await?;
    let send = async |key| match post("wire", key).await {
        Err(error) if error.to_string().contains("504") => Err(JobError::dead(error)),
        result => result,
    };
    ctx.step_at_most_once("wire", send).await.map(drop)
}

#[derive(Deserialize)]
struct Transfer {
    cents: i64,
    /// A payload to enqueue with the commit.
    receipt: Option<String>,
}

/// Adds to the item `account`, whose balance may not fall below zero.
async fn transfer(job: Transfer, ctx: Ctx) -> Result<(), JobError> {
    if let Some(receipt) = job.receipt {
        ctx.enqueue_on_commit(Enqueue::json(&receipt).job("echo")).await?;
    }
    let update = Update::builder()
        .table_name(&ctx.state().table)
        .key("pk", AttributeValue::S("account".into()))
        .update_expression("ADD balance :cents")
        .condition_expression("balance >= :needed")
        .expression_attribute_values(":cents", AttributeValue::N(job.cents.to_string()))
        .expression_attribute_values(":needed", AttributeValue::N((-job.cents).to_string()))
        .build()?;
    ctx.commit([TransactWriteItem::builder().update(update).build()]);
    Ok(())
}

#[derive(Deserialize)]
struct Change {
    customer: String,
    number: u32,
}

async fn sync(job: Change, ctx: Ctx) -> Result<(), JobError> {
    let body = json!({ "customer": job.customer, "number": job.number, "attempt": ctx.attempt() });
    ctx.state().post("sync", ctx.idempotency_key(), body).await.map(drop)
}
