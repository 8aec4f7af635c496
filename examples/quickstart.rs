//! Each way that a job can go, in memory and on virtual time.
//!
//! Run it with `cargo run --example quickstart --features testing`.

use serde::{Deserialize, Serialize};
use steadfast::testing::TestKit;
use steadfast::{App, Context, Job, JobError, Retry, handler};

#[derive(Serialize, Deserialize)]
struct Charge {
    order_id: String,
    card: String,
}

impl Job for Charge {
    const NAME: &str = "charge";

    fn key(&self) -> Option<String> {
        Some(self.order_id.clone())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the card was declined")]
struct Declined;

async fn charge(job: Charge, ctx: Context) -> Result<(), JobError> {
    match job.card.as_str() {
        "declined" => Err(Declined.into()),
        "flaky" if ctx.attempt() == 1 => Err(JobError::from_http(429, Some("30"))),
        "unreachable" => Err("the gateway did not answer".into()),
        _ => Ok(()),
    }
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    let charges = handler(charge).retry(Retry::default().attempts(3)).discard_on::<Declined>();
    let kit = TestKit::new(App::new("shop", ()).job(charges));

    for (title, order_id, card) in [
        ("A success", "order-1", "good"),
        ("A duplicate", "order-1", "good"),
        ("A retry", "order-2", "flaky"),
        ("A discard", "order-3", "declined"),
        ("A death", "order-4", "unreachable"),
    ] {
        println!("{title}: {order_id}");
        let earlier = kit.attempts().len();
        kit.enqueue(&Charge { order_id: order_id.into(), card: card.into() }).await;
        kit.drain().await;

        let attempts = kit.attempts().split_off(earlier);
        for attempt in &attempts {
            let since_first = attempt.started_at.duration_since(attempts[0].started_at);
            let seconds = since_first.unwrap_or_default().as_secs();
            let error = attempt.result.clone().and_then(Result::err);
            println!(
                "  {seconds:>3}s  attempt {}: {}",
                attempt.number,
                error.as_deref().unwrap_or("charged")
            );
        }
        if attempts.is_empty() {
            println!("        suppressed: the handler did not run");
        }
        println!("        the ledger says {}\n", kit.record("charge", order_id).state().as_str());
    }

    for letter in kit.dead_letters() {
        println!("In the dead-letter queue: {}", letter.body);
    }
}
