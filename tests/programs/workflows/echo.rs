//! Jobs that only report the message that they were given.

use serde_json::{Value, json};
use steadfast::{App, Handler, JobError, S3Record};

use crate::{Ctx, Shop, hardy};

pub fn add_to(app: App<Shop>) -> App<Shop> {
    app.job(hardy(Handler::text("echo", echo)).default_job())
        .job(hardy(Handler::text("refund", echo)).alias("Refund Requested"))
        .job(hardy(Handler::text("page", echo)).queue("critical"))
        .job(hardy(Handler::named("thumbnail", thumbnail)))
        .route_by_attribute("kind")
        .route_by_detail_type()
        .route_by_field("event.type")
        .route(|message| (message.field("eventSource")? == "aws:s3").then(|| "thumbnail".into()))
}

async fn echo(text: String, ctx: Ctx) -> Result<(), JobError> {
    report(serde_json::from_str(&text).unwrap_or(text.into()), &ctx).await
}

async fn thumbnail(record: S3Record, ctx: Ctx) -> Result<(), JobError> {
    let S3Record { event_name, bucket, key, size, .. } = record;
    report(json!({ "event": event_name, "bucket": bucket, "key": key, "size": size }), &ctx).await
}

async fn report(payload: Value, ctx: &Ctx) -> Result<(), JobError> {
    let message = ctx.message();
    let seen = json!({
        "payload": payload,
        "job": ctx.job(),
        "key": ctx.key(),
        "attempt": ctx.attempt(),
        "message_id": message.id(),
        "queue": message.queue(),
        "group": message.group(),
        "source": message.event_source(),
        "tenant": message.attribute("tenant"),
        "signature": message.binary_attribute("signature"),
    });
    ctx.state().post("echo", ctx.idempotency_key(), seen).await.map(drop)
}
