//! The inbox against real workers on the memory adapters, in virtual time.

mod copies;
mod reading;
mod replays;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::{Bulk, DeadJob, Filter, Inbox, Report, Status};
use crate::app::{App, Context, Handler};
use crate::base::{Clock, Runtime};
use crate::job::{JobError, Retry};
use crate::message::{Delivery, Message};
use crate::queue::{MAX_RECEIVES, Outgoing, Queues, dead_letter_name, is_fifo};
use crate::testing::TestKit;

const DAY: Duration = Duration::from_secs(86_400);

#[derive(Default)]
struct Gateway {
    is_up: AtomicBool,
    /// The key and the message of each charge that went through.
    charged: Mutex<Vec<(String, crate::Incoming)>>,
}

async fn charge(order: Value, ctx: Context<Gateway>) -> Result<(), JobError> {
    tokio::time::sleep(Duration::from_millis(5)).await;
    let is_up = ctx.state().is_up.load(Ordering::SeqCst);
    if order["book"] == true {
        let book = |_| async move {
            if !is_up {
                std::future::pending::<()>().await;
            }
            Ok("again".to_owned())
        };
        ctx.set_result(&ctx.step_at_most_once("book", book).await?)?;
    }
    if !is_up {
        let status = order["status"].as_u64().map_or(503, |status| status as u16);
        return Err(JobError::from_http(status, None));
    }
    ctx.state().charged.lock().push((ctx.key().to_owned(), ctx.message().clone()));
    Ok(())
}

/// A shop whose gateway starts out down.
struct Shop {
    kit: TestKit<Gateway>,
    inbox: Inbox,
    queue: &'static str,
    dead_letters: String,
}

impl Shop {
    async fn new() -> Self {
        Self::on("orders").await
    }

    async fn on(queue: &'static str) -> Self {
        let charges = Handler::named("charge", charge)
            .queue("orders")
            .key(|order| order["id"].as_str().map(str::to_owned))
            .retry(Retry::fixed(Duration::from_secs(1)).attempts(2))
            .downstream_key_lifetime(DAY);
        let kit = TestKit::new(App::new("shop", Gateway::default()).job(charges));
        let kit = if is_fifo(queue) { kit.fifo("orders") } else { kit };
        let (clock, here) =
            (Clock::starting_at(SystemTime::now().into()), Arc::new(Handle::current()));
        let runtime = Runtime::new(clock, u64::MAX, here.clone(), here);
        let inbox = Inbox::on(&kit.worker_settings(), kit.backend(), runtime).await.unwrap();
        Self { kit, inbox, queue, dead_letters: dead_letter_name(queue) }
    }

    async fn send_to(&self, queue: &str, message: Message) {
        let outgoing = Outgoing::new(message, is_fifo(queue), self.inbox.runtime.token());
        self.kit.queues.send(queue, &[outgoing]).await.unwrap().remove(0).unwrap();
    }

    async fn send(&self, messages: impl IntoIterator<Item = Message>) {
        for message in messages {
            self.send_to(self.queue, message).await;
        }
    }

    /// Sends the messages, and runs them to their ends.
    async fn run(&self, messages: impl IntoIterator<Item = Message>) {
        self.send(messages).await;
        self.kit.drain().await;
    }

    /// Brings the gateway up, runs what is queued, and gives the keys charged so far, in order.
    async fn recover(&self) -> Vec<String> {
        self.kit.state().is_up.store(true, Ordering::SeqCst);
        self.kit.drain().await;
        self.kit.state().charged.lock().iter().map(|(key, _)| key.clone()).collect()
    }

    fn last_charged(&self) -> crate::Incoming {
        self.kit.state().charged.lock().last().unwrap().1.clone()
    }

    /// Receives the queue's messages until SQS moves them all.
    async fn exceed_max_receives(&self) {
        let mut receives = 0;
        while !self.kit.queues.is_empty(self.queue) {
            self.kit.queues.receive(self.queue, 10, Duration::ZERO, Duration::ZERO).await.unwrap();
            receives += 1;
        }
        assert!(receives >= MAX_RECEIVES);
    }

    async fn purge(&self, queue: &str) {
        while !self.kit.queues.is_empty(queue) {
            let batch = self.kit.queues.receive(queue, 10, Duration::ZERO, DAY / 4).await.unwrap();
            let receipts: Vec<_> = batch.into_iter().map(|message| message.receipt).collect();
            self.kit.queues.delete(queue, &receipts).await.unwrap();
        }
    }

    fn copies(&self) -> Vec<Delivery> {
        self.kit.queues.peek(&self.dead_letters)
    }

    async fn matching(&self, filter: &Filter) -> Vec<DeadJob> {
        let mut jobs = Vec::new();
        let collect = |job| {
            jobs.push(job);
            ControlFlow::Continue(())
        };
        assert!(self.inbox.export(filter, collect).await.unwrap().is_continue());
        jobs
    }

    async fn listed(&self, status: Status) -> Vec<DeadJob> {
        self.matching(&Filter::new().status(status)).await
    }

    async fn only_dead_job(&self) -> DeadJob {
        let [job] = self.listed(Status::Dead).await.try_into().unwrap();
        job
    }

    async fn retry(&self, filter: Filter, bulk: Bulk) -> Report {
        self.inbox.retry(&self.inbox.select(&filter).await.unwrap(), bulk).await.unwrap()
    }

    async fn retry_all(&self) -> Report {
        self.retry(Filter::new(), Bulk::new()).await
    }

    async fn assert_empty(&self) {
        assert_eq!(self.copies().len(), 0, "copies are left");
        for status in Status::ALL {
            assert_eq!(self.listed(status).await.len(), 0, "{status} jobs are left");
        }
    }
}

fn message(body: impl ToString) -> Message {
    Message { body: body.to_string(), ..Message::default() }
}

fn order(id: impl ToString) -> Message {
    message(json!({ "id": id.to_string() }))
}

fn keys(numbers: std::ops::Range<u32>) -> Vec<String> {
    numbers.map(|number| format!("{number:03}")).collect()
}

fn sorted(mut keys: Vec<String>) -> Vec<String> {
    keys.sort();
    keys
}
