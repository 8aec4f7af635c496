//! A worker that cannot work does not start, and says what to change.

use aws_sdk_dynamodb::types::{
    AttributeDefinition, BillingMode, KeySchemaElement, KeyType, ScalarAttributeType,
};
use serde_json::Value;
use steadfast::{App, Context, Handler, Worker};

use super::{Shop, order};
use crate::support::{Fault, Launch, Service, unique_name};

async fn assert_refuses(worker: Launch, advice: &[&str]) {
    let finished = worker.run().await;
    assert_eq!(finished.code, Some(1), "{finished:?}");
    for text in advice {
        assert!(finished.stderr.contains(text), "`{text}` is not in: {}", finished.stderr);
    }
}

#[tokio::test]
async fn a_wrong_setting_is_named() {
    let shop = Shop::accepting().await;
    let wrong = [
        ("STEADFAST_QUEUE", ""),
        ("STEADFAST_QUEUE", "two words"),
        ("STEADFAST_TABLE", ""),
        ("STEADFAST_TABLE", "a\"quote"),
        ("STEADFAST_CONCURRENCY", "many"),
        ("STEADFAST_CONCURRENCY", "-1"),
        ("STEADFAST_CONCURRENCY", "0"),
        ("STEADFAST_CONCURRENCY", "1000000000"),
        ("STEADFAST_CONCURRENCY", "elsewhere=4"),
        ("STEADFAST_LEASE", "30"),
        ("STEADFAST_LEASE", "10ms"),
        ("STEADFAST_LEASE", "13h"),
        ("STEADFAST_SHUTDOWN_TIMEOUT", "soon"),
        ("GATEWAY_URL", "gateway"),
        ("PAYMENTS_ATTEMPTS", "few"),
        ("PAYMENTS_BACKOFF", "1"),
        ("PAYMENTS_TIMEOUT", "long"),
        ("PAYMENTS_RATE", "0"),
        ("PAYMENTS_BREAKER", "-1"),
    ];
    for (name, value) in wrong {
        assert_refuses(shop.payments().env(name, value), &[name]).await;
    }
    let nowhere = shop.payments().without_env("AWS_REGION").without_env("AWS_DEFAULT_REGION");
    assert_refuses(nowhere, &["AWS_REGION"]).await;
}

#[tokio::test]
async fn what_is_missing_is_named_with_the_command_that_makes_it() {
    let shop = Shop::accepting().await;
    let absent = unique_name("absent");
    for variable in ["STEADFAST_QUEUE", "STEADFAST_TABLE"] {
        let worker = shop.payments().env(variable, &absent);
        assert_refuses(worker, &[&absent, variable, "steadfast setup"]).await;
    }

    let bare = unique_name("bare");
    shop.stack.sqs.create_queue().queue_name(&bare).send().await.unwrap();
    let worker = shop.payments().env("STEADFAST_QUEUE", &bare);
    assert_refuses(worker, &[&bare, "no dead-letter queue", "steadfast setup"]).await;

    shop.stack.sqs.delete_queue().queue_url(&shop.stack.dead_letter_url).send().await.unwrap();
    assert_refuses(shop.payments(), &[&format!("dead-letter queue `{}-dlq`", shop.stack.queue)])
        .await;
}

#[tokio::test]
async fn a_queue_in_another_region_is_not_taken_for_its_namesake() {
    let shop = Shop::accepting().await;
    let arn = format!("arn:aws:sqs:eu-west-1:000000000000:{}", shop.stack.queue);

    assert_refuses(shop.payments().env("STEADFAST_QUEUE", arn), &["eu-west-1", "AWS_REGION"]).await;
}

#[tokio::test]
async fn a_table_with_other_keys_is_refused() {
    let shop = Shop::accepting().await;
    let table = unique_name("foreign");
    let id = AttributeDefinition::builder().attribute_name("id");
    let key = KeySchemaElement::builder().attribute_name("id").key_type(KeyType::Hash);
    let create = shop.stack.dynamodb.create_table().table_name(&table);
    let create =
        create.attribute_definitions(id.attribute_type(ScalarAttributeType::S).build().unwrap());
    let create = create.key_schema(key.build().unwrap()).billing_mode(BillingMode::PayPerRequest);
    create.send().await.unwrap();

    assert_refuses(shop.payments().env("STEADFAST_TABLE", &table), &[&table, "steadfast setup"])
        .await;
}

#[tokio::test]
async fn a_missing_permission_is_named_before_any_job_is_touched() {
    let shop = Shop::accepting().await;
    let proxy = shop.stack.proxy().await;
    shop.stack.send(order("a")).await;
    let permissions = [
        ("GetQueueUrl", "sqs:GetQueueUrl"),
        ("GetQueueAttributes", "sqs:GetQueueAttributes"),
        ("ReceiveMessage", "sqs:ReceiveMessage"),
        ("DeleteMessageBatch", "sqs:DeleteMessage"),
        ("ChangeMessageVisibilityBatch", "sqs:ChangeMessageVisibility"),
        ("SendMessageBatch", "sqs:SendMessage"),
        ("GetItem", "dynamodb:GetItem"),
        ("PutItem", "dynamodb:PutItem"),
        ("UpdateItem", "dynamodb:UpdateItem"),
    ];

    for (action, permission) in permissions {
        proxy.fail(action, Fault::Deny);
        assert_refuses(shop.payments().through(&proxy), &[&format!("allow {permission}")]).await;
    }

    assert!(shop.gateway.calls().is_empty() && shop.stack.items().await.is_empty());
    assert_eq!((shop.stack.depth().await, shop.stack.dead_letter_depth().await), (1, 0));
}

#[tokio::test]
async fn start_up_waits_out_a_short_outage_but_not_a_long_one() {
    let shop = Shop::accepting().await;
    let proxy = shop.stack.proxy().await;
    proxy.take_down(Service::DynamoDb);
    assert_refuses(shop.payments().through(&proxy), &[&shop.stack.table, "dynamodb:"]).await;

    // More than the SDK's own retries absorb.
    let mut outage = std::iter::repeat_n(Fault::Down, 6);
    proxy.script(move |_| outage.next());
    shop.send_orders(1).await;
    let _worker = shop.payments().through(&proxy).start();

    shop.assert_each_charged_once(1).await;
}

#[tokio::test]
async fn a_worker_uses_the_clients_that_it_is_given() {
    let shop = Shop::accepting().await;
    let proxy = shop.stack.proxy().await;
    shop.stack.send(order("a")).await;
    let (sender, mut handled) = tokio::sync::mpsc::unbounded_channel();
    let forward = async |job: Value, ctx: Context<tokio::sync::mpsc::UnboundedSender<Value>>| {
        Ok(ctx.state().send(job)?)
    };
    let app = App::new("own", sender).job(Handler::named("forward", forward));
    // Only these clients know of the proxy.
    let settings = shop.stack.settings_at(&proxy.endpoints()).concurrency(1);
    // Spares the shutdown a long poll.
    let mut polls = 0;
    proxy.script(move |call| {
        polls += usize::from(call.action == "ReceiveMessage");
        (call.action == "ReceiveMessage" && polls > 1).then_some(Fault::Down)
    });

    let worker = Worker::new(app, settings).await.unwrap();
    worker.run_until(shop.stack.drained()).await.unwrap();

    assert_eq!(handled.try_recv(), Ok(order("a")));
    assert!(!proxy.calls_where(|call| call.mentions("job#own#forward#")).is_empty());
    shop.assert_all_done(1).await;
}
