//! Lambda's side: its Runtime API on loopback, and events made of messages received from SQS.

use std::future::IntoFuture;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_sdk_sqs::types::{Message, QueueAttributeName};
use axum::extract::Path;
use axum::routing::{get, post};
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Map, Value, json};
use tokio::sync::{Mutex, mpsc};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{Launch, PATIENCE, Process, Stack};

pub struct Function {
    pub process: Process,
    events: mpsc::UnboundedSender<(Value, Duration)>,
    answers: mpsc::UnboundedReceiver<Result<Value, Value>>,
    _server: AbortOnDropHandle<std::io::Result<()>>,
}

impl Function {
    pub async fn start(launch: Launch) -> Self {
        let (events, waiting) = mpsc::unbounded_channel::<(Value, Duration)>();
        let (answered, answers) = mpsc::unbounded_channel();
        let waiting = Arc::new(Mutex::new(waiting));
        let next = async move || {
            let (event, timeout) = waiting.lock().await.recv().await.unwrap_or_default();
            let deadline = (SystemTime::now() + timeout).duration_since(UNIX_EPOCH).unwrap();
            let headers = [
                ("lambda-runtime-aws-request-id", "request".to_owned()),
                ("lambda-runtime-deadline-ms", deadline.as_millis().to_string()),
            ];
            (headers, Json(event))
        };
        let answer = async move |Path(kind): Path<String>, body: String| {
            let body = serde_json::from_str(&body).unwrap();
            answered.send(if kind == "response" { Ok(body) } else { Err(body) }).unwrap();
        };
        let routes = Router::new()
            .route("/2018-06-01/runtime/invocation/next", get(next))
            .route("/2018-06-01/runtime/invocation/request/{kind}", post(answer));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let process = launch
            .args(&["lambda"])
            .env("AWS_LAMBDA_RUNTIME_API", listener.local_addr().unwrap())
            .env("AWS_LAMBDA_FUNCTION_NAME", "jobs")
            .env("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", 128)
            .env("AWS_LAMBDA_FUNCTION_VERSION", "$LATEST")
            .start();
        let server = tokio::spawn(axum::serve(listener, routes).into_future());
        Self { process, events, answers, _server: AbortOnDropHandle::new(server) }
    }

    /// Starts an invocation that has `timeout`.
    pub fn begin(&self, event: Value, timeout: Duration) {
        self.events.send((event, timeout)).unwrap();
    }

    /// The invocation's response, or its error.
    pub async fn answer(&mut self) -> Result<Value, Value> {
        tokio::time::timeout(PATIENCE, self.answers.recv()).await.expect("no answer").unwrap()
    }

    pub fn has_answered(&self) -> bool {
        !self.answers.is_empty()
    }

    pub async fn invoke(&mut self, event: Value) -> Result<Value, Value> {
        self.begin(event, PATIENCE);
        self.answer().await
    }
}

/// The ids that a response reports as failures.
pub fn reported(response: Result<Value, Value>) -> Vec<String> {
    let response = response.unwrap();
    let failures = response["batchItemFailures"].as_array().unwrap().iter();
    failures.map(|failure| failure["itemIdentifier"].as_str().unwrap().to_owned()).collect()
}

/// Receives so many messages from each queue, and makes one event of them.
pub async fn event(queues: &[(&Stack, usize)]) -> Value {
    let mut records = Vec::new();
    for (stack, count) in queues {
        let arn = stack.attribute(&stack.queue_url, QueueAttributeName::QueueArn).await;
        let messages = stack.receive(&stack.queue_url, *count).await;
        records.extend(messages.into_iter().map(|message| record(message, &arn)));
    }
    json!({ "Records": records })
}

fn record(message: Message, arn: &str) -> Value {
    let system = message.attributes.into_iter().flatten();
    let attributes = message.message_attributes.into_iter().flatten().map(|(name, attribute)| {
        let attribute = json!({
            "dataType": attribute.data_type,
            "stringValue": attribute.string_value,
            "binaryValue": attribute.binary_value.map(|bytes| BASE64_STANDARD.encode(bytes)),
            "stringListValues": [],
            "binaryListValues": [],
        });
        (name, attribute)
    });
    json!({
        "messageId": message.message_id,
        "receiptHandle": message.receipt_handle,
        "body": message.body,
        "attributes": Map::from_iter(system.map(|(name, value)| (name.to_string(), value.into()))),
        "messageAttributes": Map::from_iter(attributes),
        "eventSource": "aws:sqs",
        "eventSourceARN": arn,
        "awsRegion": "us-east-1",
    })
}
