//! Many dead jobs, quickly: a worker kills one, and the rest are made from its record and its copy.

use std::collections::HashMap;

use aws_sdk_dynamodb::types::{AttributeValue, PutRequest, WriteRequest};
use aws_sdk_sqs::types::SendMessageBatchRequestEntry;
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use steadfast::{App, Context, Handler, JobError, Worker};

use crate::support::{DeadLetter, Stack, text_attribute};

const FIRST_KEY: &str = "order-first";
const ERRORS: [&str; 3] = ["HTTP status 503", "the connection timed out", "HTTP status 500"];

struct Original {
    item: HashMap<String, AttributeValue>,
    copy: DeadLetter,
}

pub async fn fill(stack: &Stack, count: usize) {
    let original = &kill_one(stack).await;
    let numbers: Vec<_> = (1..count).collect();
    let batch = |numbers| write_batch(stack, original, numbers);
    stream::iter(numbers.chunks(10)).for_each_concurrent(4, batch).await;
}

async fn kill_one(stack: &Stack) -> Original {
    let fail = |_: Value, _: Context| async {
        Err(JobError::dead(format!("cannot charge {FIRST_KEY}: {}", ERRORS[0])))
    };
    let app =
        App::new("shop", ()).job(Handler::named("charge", fail).key(|_| FIRST_KEY.to_owned()));
    let worker = tokio::spawn(Worker::new(app, stack.settings()).await.unwrap().run());
    stack
        .send(json!({ "order_id": FIRST_KEY, "amount_cents": 1999, "note": "x".repeat(200) }))
        .await;
    let copy = stack.dead_letters(1).await.remove(0);
    stack.drained().await;
    worker.abort();
    let id = AttributeValue::S(copy.marker["record"].as_str().unwrap().to_owned());
    let read = stack.dynamodb.get_item().table_name(&stack.table).key("pk", id).send().await;
    Original { item: read.unwrap().item.unwrap(), copy }
}

async fn write_batch(stack: &Stack, original: &Original, numbers: &[usize]) {
    let (mut puts, mut sends) = (Vec::new(), Vec::new());
    let death = original.copy.marker["death"].as_str().unwrap();
    for number in numbers {
        let vary = |text: &str| {
            text.replace(FIRST_KEY, &format!("order-{number}"))
                .replace(death, &format!("{number:032x}"))
                .replace(ERRORS[0], ERRORS[number % ERRORS.len()])
        };
        let mut item = original.item.clone();
        for (name, value) in &mut item {
            match (&**name, value) {
                ("shard", AttributeValue::S(shard)) => {
                    *shard = format!("inbox#{}#{}", stack.queue, number % 8);
                }
                ("at", AttributeValue::N(at)) => {
                    *at = (at.parse::<usize>().unwrap() - number * 500).to_string();
                }
                (_, AttributeValue::S(text)) => *text = vary(text),
                _ => {}
            }
        }
        let put = PutRequest::builder().set_item(Some(item)).build().unwrap();
        puts.push(WriteRequest::builder().put_request(put).build());
        let marker = text_attribute(&vary(&original.copy.marker.to_string()));
        let send = SendMessageBatchRequestEntry::builder().id(number.to_string());
        let send = send.message_body(vary(&original.copy.body));
        sends.push(send.message_attributes("steadfast.dead", marker).build().unwrap());
    }
    let written = stack.dynamodb.batch_write_item().request_items(&stack.table, puts).send().await;
    assert!(written.unwrap().unprocessed_items.unwrap_or_default().is_empty());
    let request = stack.sqs.send_message_batch().queue_url(&stack.dead_letter_url);
    assert_eq!(request.set_entries(Some(sends)).send().await.unwrap().failed(), []);
}
