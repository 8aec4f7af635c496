//! The queues: messages are made as they are asked for, and each must be deleted once.

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Books, Canned, PROBE};

const ACCOUNT: &str = "000000000000";
/// SQS's receipt handles run to hundreds of characters, which clients must read and send back.
const RECEIPT_PADDING: usize = 388;

/// The moment that a message carries, in microseconds, for its handler to time itself from.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Stamp {
    /// When it was put on the queue.
    Sent,
    /// When the reply that holds it left the server.
    Received,
}

impl Stamp {
    pub const ATTRIBUTE: &str = "stamp";
}

#[derive(Clone, Copy)]
pub(super) struct Backlog {
    jobs: u64,
    stamp: Option<Stamp>,
    sent_at: SystemTime,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Poll<'a> {
    queue_url: &'a str,
    max_number_of_messages: u64,
    wait_time_seconds: u64,
    #[serde(default)]
    message_system_attribute_names: Vec<&'a str>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Batch<'a> {
    #[serde(borrow)]
    entries: Vec<Entry<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry<'a> {
    id: &'a str,
    receipt_handle: &'a str,
}

pub fn queue_url(endpoint: &str, name: &str) -> String {
    format!("{endpoint}/{ACCOUNT}/{name}")
}

impl Canned {
    pub(super) fn stock(&self, queue: &str, jobs: u64, stamp: Option<Stamp>) {
        let backlog = Backlog { jobs, stamp, sent_at: SystemTime::now() };
        self.books.lock().backlogs.insert(queue_url(&self.endpoint, queue), backlog);
        self.stocked.notify_waiters();
    }

    pub(super) async fn receive(&self, request: &str) -> Result<String> {
        let poll: Poll = serde_json::from_str(request)?;
        ensure!((1..=10).contains(&poll.max_number_of_messages), "a poll must ask for 1 to 10");
        {
            let tally = &mut self.books.lock().tally;
            tally.sqs_requests += 1;
            tally.polls += 1;
        }
        let arrival = async {
            loop {
                let stocked = self.stocked.notified();
                if let Some(taken) = self.books.lock().take(&poll) {
                    return taken;
                }
                stocked.await;
            }
        };
        let taken =
            tokio::time::timeout(Duration::from_secs(poll.wait_time_seconds), arrival).await;
        self.travel().await;
        let Ok((numbers, backlog)) = taken else { return Ok("{}".into()) };
        let (attributes, padding) = (attributes(&poll, backlog)?, "A".repeat(RECEIPT_PADDING));
        // The body is 50 bytes. No client here checks its MD5.
        let messages = numbers.map(|number| {
            format!(
                r#"{{"MessageId":"00000000-0000-4000-8000-{number:012}","ReceiptHandle":"{padding}{number:012}","MD5OfBody":"00000000000000000000000000000000","Body":"{{\"order_id\":\"ord-{number:011}\",\"amount_cents\":1999}}"{attributes}}}"#
            )
        });
        Ok(format!(r#"{{"Messages":[{}]}}"#, messages.collect::<Vec<_>>().join(",")))
    }
}

/// The end of each message's JSON. A client pays for system attributes only if it asks for them.
fn attributes(poll: &Poll, backlog: Backlog) -> Result<String> {
    let sent_at = backlog.sent_at.duration_since(SystemTime::UNIX_EPOCH)?;
    let mut members = String::new();
    if !poll.message_system_attribute_names.is_empty() {
        let millis = sent_at.as_millis().to_string();
        let system = json!({"ApproximateReceiveCount": "1", "SentTimestamp": millis});
        members += &format!(r#","Attributes":{system}"#);
    }
    let moment = match backlog.stamp {
        Some(Stamp::Sent) => sent_at,
        Some(Stamp::Received) => SystemTime::UNIX_EPOCH.elapsed()?,
        None => return Ok(members),
    };
    let stamp = json!({"DataType": "String", "StringValue": moment.as_micros().to_string()});
    Ok(format!(r#"{members},"MessageAttributes":{}"#, json!({Stamp::ATTRIBUTE: stamp})))
}

impl Books {
    fn take(&mut self, poll: &Poll) -> Option<(std::ops::Range<u64>, Backlog)> {
        let backlog = self.backlogs.get_mut(poll.queue_url).filter(|backlog| backlog.jobs > 0)?;
        let (first, count) = (self.tally.delivered, backlog.jobs.min(poll.max_number_of_messages));
        backlog.jobs -= count;
        self.tally.delivered += count;
        self.is_deleted.extend((0..count).map(|_| false));
        Some((first..first + count, *backlog))
    }

    pub(super) fn sqs(&mut self, endpoint: &str, action: &str, request: &str) -> Result<String> {
        self.tally.sqs_requests += 1;
        match action {
            "GetQueueUrl" => {
                let request: Value = serde_json::from_str(request)?;
                let name = request["QueueName"].as_str().context("no queue is named")?;
                Ok(json!({"QueueUrl": queue_url(endpoint, name)}).to_string())
            }
            "GetQueueAttributes" => {
                let dead_letters = format!("arn:aws:sqs:us-east-1:{ACCOUNT}:dlq");
                let policy = json!({"deadLetterTargetArn": dead_letters, "maxReceiveCount": 1000});
                Ok(json!({"Attributes": {"RedrivePolicy": policy.to_string()}}).to_string())
            }
            "DeleteMessageBatch" => self.each_receipt(request, Self::delete),
            "ChangeMessageVisibilityBatch" => self.each_receipt(request, |books, _| {
                books.tally.extensions += 1;
                Ok(())
            }),
            "SendMessageBatch" => self.each_receipt(request, |_, _| bail!("a message was sent")),
            _ => bail!("SQS's `{action}` is not canned"),
        }
    }

    fn each_receipt(
        &mut self,
        request: &str,
        apply: impl Fn(&mut Self, usize) -> Result<()>,
    ) -> Result<String> {
        let Batch { entries } = serde_json::from_str(request)?;
        ensure!(entries.len() <= 10, "a batch has over 10 entries");
        for entry in entries.iter().filter(|entry| entry.receipt_handle != PROBE) {
            apply(self, entry.receipt_handle.get(RECEIPT_PADDING..).unwrap_or_default().parse()?)?;
        }
        let ids: Vec<_> =
            entries.iter().map(|Entry { id, .. }| format!(r#"{{"Id":"{id}"}}"#)).collect();
        Ok(format!(r#"{{"Failed":[],"Successful":[{}]}}"#, ids.join(",")))
    }

    fn delete(&mut self, number: usize) -> Result<()> {
        let is_deleted =
            self.is_deleted.get_mut(number).context("an unknown receipt was deleted")?;
        ensure!(!std::mem::replace(is_deleted, true), "message {number} was deleted twice");
        self.tally.deletes += 1;
        ensure!(
            self.tally.deletes <= self.tally.completions,
            "a delete came before its completion"
        );
        Ok(())
    }
}
