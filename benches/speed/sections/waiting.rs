//! What a worker asks of AWS while no job starts or ends.

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::report::header;
use crate::rig::{QUEUE, Rig};
use crate::worker::Jobs;

pub fn held() -> Result<()> {
    const JOBS: u16 = 1_000;
    /// A whole number of renewal rounds under the default lease, which it outlasts.
    const MEASURED: Duration = Duration::from_secs(45);

    let jobs = Jobs::Sleeping { slots: JOBS.into(), each: MEASURED + Duration::from_secs(3) };
    let mut rig = Rig::with_worker(Duration::ZERO, jobs)?;
    rig.stock(QUEUE, JOBS.into(), None)?;
    rig.wait_for("every job to start", |tally| tally.claims == u64::from(JOBS))?;
    let span = rig.watch(MEASURED)?;
    ensure!(span.count(|tally| tally.completions) == 0.0, "some jobs ended too soon");
    // A job whose lease was not renewed would be cancelled, and never complete.
    rig.drain(QUEUE)?;
    header(&[&format!("{JOBS} long jobs"), "Renewals a second", "Requests a second"]);
    println!(
        "| Leases (DynamoDB) | {:.0} | {:.1} |",
        span.per_second(|tally| tally.renewals),
        span.per_second(|tally| tally.ledger_requests - tally.pause_checks)
    );
    println!(
        "| Visibility (SQS) | {:.0} | {:.1} |",
        span.per_second(|tally| tally.extensions),
        span.per_second(|tally| tally.sqs_requests - tally.polls)
    );
    println!(
        "\nHolding them takes {:.1}% of a core and {:.0} MB.",
        100.0 * span.cpu_seconds / span.seconds,
        rig.client.peak_megabytes()?
    );
    Ok(())
}

pub fn idle() -> Result<()> {
    let mut rig = Rig::with_worker(Duration::ZERO, Jobs::Empty { slots: 200 })?;
    // After a burst, so that the worker has extra polls to wind down.
    rig.stock(QUEUE, 1_000, None)?;
    rig.wait_for("the burst to end", |tally| tally.deletes == 1_000)?;
    rig.drain(QUEUE)?;
    std::thread::sleep(Duration::from_secs(1));
    let span = rig.watch(Duration::from_secs(60))?;
    header(&["An idle queue", "Requests a minute"]);
    println!("| Long polls | {} |", span.count(|tally| tally.polls));
    println!("| Pause checks | {} |", span.count(|tally| tally.pause_checks));
    let others = span.count(|tally| tally.requests() - tally.polls - tally.pause_checks);
    println!("| Anything else | {others} |");
    Ok(())
}
