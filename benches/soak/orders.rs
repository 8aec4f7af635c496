//! The jobs, and the gateway that decides their fates.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::support::{Call, Gateway, Reply, Stack};

/// The emulator slows down as its queue grows, so orders are fed to it as it drains.
const BACKLOG: usize = 400;
const BATCH: usize = 100;

/// Every fifth order has a copy: half of them next to it, to race it, and half anywhere.
pub fn messages(jobs: usize, seed: u64) -> Vec<Value> {
    let mut random = Rng::with_seed(seed);
    let mut places: Vec<_> = (0..jobs).map(|order| (order, order)).collect();
    for order in (0..jobs).step_by(5) {
        places.push((if random.bool() { order } else { random.usize(..jobs) }, order));
    }
    places.sort_unstable();
    let body =
        |(_, order): (_, usize)| json!({ "order_id": order.to_string(), "amount_cents": order });
    places.into_iter().map(body).collect()
}

pub async fn feed(stack: &Stack, messages: &[Value]) {
    for (number, batch) in (1..).zip(messages.chunks(BATCH)) {
        while stack.depth().await > BACKLOG {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        stack.send_all(batch).await;
        if number % 20 == 0 {
            eprintln!("sent {} of {} messages", (number - 1) * BATCH + batch.len(), messages.len());
        }
    }
}

#[derive(Clone)]
pub struct Answer {
    pub status: u16,
    pub idempotency_key: String,
    pub asked_at: SystemTime,
}

pub struct Bank {
    pub gateway: Gateway,
    /// By order id.
    pub answers: Arc<Mutex<BTreeMap<String, Vec<Answer>>>>,
}

impl Bank {
    pub async fn open(seed: u64) -> Self {
        let answers = Arc::<Mutex<BTreeMap<_, Vec<_>>>>::default();
        let kept = answers.clone();
        let gateway = Gateway::start(move |call| {
            let (status, delay) = fate(call, seed);
            let order = call.body["order_id"].as_str().unwrap().to_owned();
            let (idempotency_key, asked_at) = (call.key.clone(), SystemTime::now());
            kept.lock().entry(order).or_default().push(Answer {
                status,
                idempotency_key,
                asked_at,
            });
            Reply::status(status).after(delay)
        });
        Self { gateway: gateway.await, answers }
    }

    pub fn orders_seen(&self) -> usize {
        self.answers.lock().len()
    }
}

/// A call repeated after a final answer hears the opposite, so that two outcomes would differ.
fn fate(call: &Call, seed: u64) -> (u16, Duration) {
    let mut random = Rng::with_seed((seed << 32) ^ call.body["amount_cents"].as_u64().unwrap());
    let statuses: &[u16] = match random.u8(..200) {
        0 => &[500],
        1..=2 => &[402, 200],
        3..=12 => &[503, 200, 402],
        _ => &[200, 402],
    };
    // The slow ones are there to be running when a fault strikes.
    let longest = if random.u8(..50) == 0 { 3000 } else { 20 };
    (statuses[(call.nth - 1) % statuses.len()], Duration::from_millis(random.u64(..longest)))
}
