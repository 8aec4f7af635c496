//! A pipeline of metered calls: look a lead's company up, score it, and file it in the CRM.
//!
//! Every call is a POST to `PROVIDER_URL`, which bills for each and allows 20 a second.
//!
//! ```sh
//! PROVIDER_URL=http://127.0.0.1:8080 cargo run --example pipeline
//! steadfast send --job enrich '{"lead_id": "lead-1", "account_id": "acme", "domain": "example.com"}'
//! ```

use std::time::Duration;

use anyhow::Context as _;
use reqwest::header::RETRY_AFTER;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use steadfast::{App, Breaker, Context, Job, JobError, RateLimit, Retry, Worker, handler};

#[derive(Serialize, Deserialize)]
struct Enrich {
    lead_id: String,
    account_id: String,
    domain: String,
}

impl Job for Enrich {
    const NAME: &str = "enrich";

    fn key(&self) -> Option<String> {
        Some(self.lead_id.clone())
    }
}

#[derive(Serialize, Deserialize)]
struct FileLead {
    lead_id: String,
    account_id: String,
    score: Value,
}

impl Job for FileLead {
    const NAME: &str = "file_lead";

    fn key(&self) -> Option<String> {
        Some(self.lead_id.clone())
    }
}

async fn enrich(job: Enrich, ctx: Context<Provider>) -> Result<(), JobError> {
    let provider = ctx.state();
    // If scoring fails, the retry finds the company stored and does not pay for it again.
    let query = json!({ "domain": job.domain });
    let company = ctx.step("lookup", |key| provider.post("lookup", &query, key)).await?;
    let score = ctx.step("score", |key| provider.post("score", &company, key)).await?;
    // A retry may send this again, and its key makes the second copy a duplicate.
    ctx.enqueue(&FileLead { lead_id: job.lead_id, account_id: job.account_id, score }).await?;
    Ok(())
}

async fn file_lead(job: FileLead, ctx: Context<Provider>) -> Result<(), JobError> {
    ctx.state().post("crm", &job, ctx.idempotency_key().to_owned()).await?;
    Ok(())
}

struct Provider {
    client: reqwest::Client,
    url: String,
}

impl Provider {
    async fn post(
        &self,
        path: &str,
        body: &impl Serialize,
        idempotency_key: String,
    ) -> Result<Value, JobError> {
        let request = self.client.post(format!("{}/{path}", self.url)).json(body);
        let reply = request.header("Idempotency-Key", idempotency_key).send().await?;
        if reply.status().is_success() {
            return Ok(reply.json().await?);
        }
        let retry_after = reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        Err(JobError::from_http(reply.status().as_u16(), retry_after))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_env_filter("steadfast=info").with_writer(std::io::stderr).init();
    let url = std::env::var("PROVIDER_URL").context("set PROVIDER_URL")?;

    // A limit counts jobs as they start, and a job here makes two calls at most.
    let limit = RateLimit::per_second(10).shared("provider").hold_on_retry_after();
    let retry = Retry::exponential(Duration::from_secs(1)).attempts(10);
    let enrichment =
        handler(enrich).retry(retry.clone()).rate_limit(limit.clone()).breaker(Breaker::after(5));
    // The CRM loses updates when two for one account overlap.
    let filing =
        handler(file_lead).retry(retry).rate_limit(limit).lock(|job| job.account_id.clone());

    let provider = Provider { client: reqwest::Client::new(), url };
    Worker::from_env(App::new("leads", provider).job(enrichment).job(filing)).await?.run().await?;
    Ok(())
}
