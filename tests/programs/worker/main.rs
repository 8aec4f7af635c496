//! A worker whose jobs misbehave on request. Each tells the gateway at `GATEWAY_URL` what it does.

use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{Signal, raise};
use serde::Deserialize;
use serde_json::{Value, json};
use steadfast::{App, Context, Ended, Handler, JobError, Retry, Worker};

#[derive(Deserialize)]
struct Task {
    /// Without one, the task has no key of its own.
    id: Option<String>,
    then: Option<Misdeed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Misdeed {
    /// Blocks its thread until the gateway has answered a call to `/blocked`.
    Block,
    Crash,
    Panic,
}

struct Gateway {
    client: reqwest::Client,
    url: String,
}

impl Gateway {
    fn new() -> Self {
        Self { client: reqwest::Client::new(), url: std::env::var("GATEWAY_URL").unwrap() }
    }

    async fn call(&self, path: &str, key: &str, body: Value) -> Result<(), JobError> {
        let request = self.client.post(format!("{}{path}", self.url)).json(&body);
        match request.header("Idempotency-Key", key).send().await?.status().as_u16() {
            200 => Ok(()),
            status => Err(JobError::from_http(status, None)),
        }
    }
}

async fn task(task: Task, ctx: Context<Gateway>) -> Result<(), JobError> {
    let body = json!({ "id": task.id, "attempt": ctx.attempt(), "process": std::process::id() });
    ctx.state().call("/tasks", ctx.idempotency_key(), body.clone()).await?;
    match task.then {
        Some(Misdeed::Block) => {
            let call = move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                runtime.block_on(Gateway::new().call("/blocked", "", body))
            };
            std::thread::spawn(call).join().unwrap()
        }
        Some(Misdeed::Crash) => Ok(raise(Signal::SIGKILL)?),
        Some(Misdeed::Panic) => panic!("the task was told to"),
        None => Ok(()),
    }
}

async fn report(path: &str, ended: Ended, gateway: Arc<Gateway>) {
    let body = json!({ "id": ended.key, "reason": ended.reason.as_str() });
    assert!(gateway.call(path, "", body).await.is_ok());
}

// One thread, so that one task can block them all.
#[tokio::main(worker_threads = 1)]
async fn main() -> anyhow::Result<()> {
    let logs = tracing_subscriber::fmt().with_env_filter("steadfast=info").with_ansi(false);
    logs.with_writer(std::io::stderr).init();

    let name = std::env::var("JOB_NAME").unwrap_or("task".into());
    let tasks = Handler::named(&name, task)
        .key(|task| task.id.clone())
        .retry(Retry::fixed(Duration::from_secs(1)).attempts(2));
    let app = App::new("test", Gateway::new())
        .job(tasks)
        .on_dead(|ended, gateway| report("/dead", ended, gateway))
        .on_discard(|ended, gateway| report("/discarded", ended, gateway));
    Ok(Worker::from_env(app).await?.run().await?)
}
