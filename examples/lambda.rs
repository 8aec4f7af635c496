//! The payments app as a Lambda function. `infra/lambda.yaml` deploys it.

#[path = "payments/charge.rs"]
mod charge;

use tracing_subscriber::EnvFilter;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,steadfast=info".into());
    tracing_subscriber::fmt().json().with_env_filter(filter).init();

    steadfast::lambda::run(charge::app()?).await?;
    Ok(())
}
