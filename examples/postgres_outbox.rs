//! Jobs and PostgreSQL: an order and its job commit together, and its invoice is raised once.
//!
//! ```sh
//! export DATABASE_URL=postgres://localhost/shop
//! cargo run --example postgres_outbox -- init
//! cargo run --example postgres_outbox -- order order-1 acme 1200
//! cargo run --example postgres_outbox -- work
//! ```

use std::time::Duration;

use anyhow::{Context as _, bail};
use serde::{Deserialize, Serialize};
use sqlx::{PgConnection, PgPool};
use steadfast::{App, Context, Enqueue, Job, JobError, Producer, Worker, handler};

const SCHEMA: &str = "
    CREATE TABLE outbox (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        job text NOT NULL,
        queue text NOT NULL,
        key text NOT NULL,
        payload text NOT NULL
    );
    CREATE TABLE orders (id text PRIMARY KEY, cents bigint NOT NULL CHECK (cents > 0));
    CREATE TABLE invoices (order_id text UNIQUE NOT NULL REFERENCES orders);
    CREATE TABLE balances (customer text PRIMARY KEY, cents bigint NOT NULL);
";

#[derive(Serialize, Deserialize)]
struct Invoice {
    order_id: String,
    customer: String,
    cents: i64,
}

impl Job for Invoice {
    const NAME: &str = "invoice";

    fn key(&self) -> Option<String> {
        Some(self.order_id.clone())
    }
}

async fn place_order(pool: &PgPool, invoice: Invoice) -> anyhow::Result<()> {
    let mut transaction = pool.begin().await?;
    enqueue(&mut transaction, &invoice).await?;
    // If this is refused, the job is rolled back with it.
    let order = sqlx::query("INSERT INTO orders VALUES ($1, $2)");
    order.bind(&invoice.order_id).bind(invoice.cents).execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}

/// The key is fixed here, so a row that is sent twice is still one job.
async fn enqueue<J: Job>(transaction: &mut PgConnection, job: &J) -> anyhow::Result<()> {
    let insert = "INSERT INTO outbox (job, queue, key, payload)
                  VALUES ($1, $2, coalesce($3, gen_random_uuid()::text), $4)";
    let insert = sqlx::query(insert).bind(J::NAME).bind(J::QUEUE).bind(job.key());
    insert.bind(serde_json::to_string(job)?).execute(transaction).await?;
    Ok(())
}

/// Sends the oldest rows, and deletes those that SQS took. Any number of relays may run at once.
async fn relay(pool: &PgPool, producer: &Producer) -> anyhow::Result<usize> {
    let mut transaction = pool.begin().await?;
    let oldest = "SELECT id, job, queue, key, payload FROM outbox
                  ORDER BY id LIMIT 100 FOR UPDATE SKIP LOCKED";
    let rows: Vec<(i64, String, String, String, String)> =
        sqlx::query_as(oldest).fetch_all(&mut *transaction).await?;
    let jobs = rows
        .iter()
        .map(|(_, job, queue, key, payload)| Enqueue::text(payload).job(job).queue(queue).key(key));
    let mut sent = Vec::new();
    for ((id, ..), result) in rows.iter().zip(producer.send_many(jobs).await) {
        match result {
            Ok(_) => sent.push(*id),
            Err(error) => tracing::warn!(id, %error, "the row stays in the outbox"),
        }
    }
    let delete = sqlx::query("DELETE FROM outbox WHERE id = ANY($1)");
    delete.bind(&sent).execute(&mut *transaction).await?;
    transaction.commit().await?;
    Ok(sent.len())
}

async fn keep_relaying(pool: PgPool, producer: Producer) {
    loop {
        match relay(&pool, &producer).await {
            Ok(0) => {}
            Ok(_) => continue,
            Err(error) => tracing::warn!(%error, "could not relay the outbox"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// A crash after the commit runs this again, before the ledger knows that it is done.
/// The unique constraint on `invoices` is what keeps the balance from rising twice.
async fn invoice(job: Invoice, ctx: Context<PgPool>) -> Result<(), JobError> {
    let mut transaction = ctx.state().begin().await?;
    let guard = sqlx::query("INSERT INTO invoices VALUES ($1) ON CONFLICT DO NOTHING");
    if guard.bind(&job.order_id).execute(&mut *transaction).await?.rows_affected() == 0 {
        return Ok(());
    }
    let raise = "INSERT INTO balances VALUES ($1, $2)
                 ON CONFLICT (customer) DO UPDATE SET cents = balances.cents + $2";
    sqlx::query(raise).bind(&job.customer).bind(job.cents).execute(&mut *transaction).await?;
    Ok(transaction.commit().await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let logs = tracing_subscriber::fmt().with_env_filter("warn,steadfast=info");
    logs.with_writer(std::io::stderr).init();
    let pool = PgPool::connect(&std::env::var("DATABASE_URL").context("set DATABASE_URL")?).await?;

    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["init"] => {
            sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        }
        ["order", id, customer, cents] => {
            let cents = cents.parse().context("CENTS must be a whole number")?;
            let invoice = Invoice { order_id: id.into(), customer: customer.into(), cents };
            place_order(&pool, invoice).await?;
        }
        ["work"] => {
            tokio::spawn(keep_relaying(pool.clone(), Producer::from_env().await?));
            Worker::from_env(App::new("billing", pool).job(handler(invoice))).await?.run().await?;
        }
        _ => bail!("usage: postgres_outbox init | order ID CUSTOMER CENTS | work"),
    }
    Ok(())
}
