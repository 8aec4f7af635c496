//! The worker of the `producers` and `workflows` tests. Its jobs tell `GATEWAY_URL` what they see.

mod echo;
mod workflows;

use std::time::Duration;

use serde_json::Value;
use steadfast::{App, Context, Handler, JobError, Retry, Worker};

struct Shop {
    client: reqwest::Client,
    gateway: String,
    /// The table that jobs commit their own writes to.
    table: String,
}

impl Shop {
    /// Gives the reply's text.
    async fn post(&self, path: &str, key: &str, body: Value) -> Result<String, JobError> {
        let request = self.client.post(format!("{}/{path}", self.gateway));
        let reply = request.header("Idempotency-Key", key).json(&body).send().await?;
        match reply.status().is_success() {
            true => Ok(reply.text().await?),
            false => Err(JobError::from_http(reply.status().as_u16(), None)),
        }
    }
}

type Ctx = Context<Shop>;

/// Three quick attempts, and no end to the kills that a job may live through.
fn hardy<J: 'static>(handler: Handler<J, Shop>) -> Handler<J, Shop> {
    handler.retry(Retry::fixed(Duration::from_secs(1)).jitter(0.0).attempts(3)).crash_limit(100)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let logs = tracing_subscriber::fmt().with_env_filter("warn,steadfast=info").with_ansi(false);
    logs.with_writer(std::io::stderr).init();
    let shop = Shop {
        client: reqwest::Client::new(),
        gateway: std::env::var("GATEWAY_URL")?,
        table: std::env::var("STEADFAST_TABLE")?,
    };
    let app = workflows::add_to(echo::add_to(App::new("shop", shop)));
    Worker::from_env(app).await?.run().await?;
    Ok(())
}
