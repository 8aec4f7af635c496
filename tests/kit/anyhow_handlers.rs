//! Handlers and helpers that return `anyhow::Result`.

use std::num::ParseIntError;

use anyhow::{Context as _, anyhow, bail};
use steadfast::{JobError, JobState, Reason, chunk_handler, handler, with_anyhow};

use super::waiting::*;
use super::*;

#[tokio::test(start_paused = true)]
async fn an_error_is_classified_as_it_would_be_without_anyhow() {
    type Helper = fn() -> anyhow::Result<()>;
    let cases: [(Helper, _, _); 8] = [
        (|| Ok(()), JobState::Done, 1),
        (|| bail!("down"), JobState::Dead, 5),
        (|| Ok("x".parse::<u8>().map(drop)?), JobState::Discarded, 1),
        (|| bail!(JobError::permanent("declined")), JobState::Discarded, 1),
        (|| Ok(Err(JobError::dead("fraud"))?), JobState::Dead, 1),
        (|| None.context(JobError::from("x".parse::<u8>().unwrap_err())), JobState::Discarded, 1),
        (|| None.context(JobError::permanent("no such order")), JobState::Discarded, 1),
        (|| "x".parse::<u8>().map(drop).context(JobError::dead("fraud")), JobState::Dead, 1),
    ];
    for (helper, state, attempts) in cases {
        let function = with_anyhow(move |_, _| async move { helper().context("charging") });
        let kit = run_one(handler(function).discard_on::<ParseIntError>()).await;
        assert_eq!((kit.record("charge", "1").state(), kit.attempts().len()), (state, attempts));
    }
}

#[tokio::test(start_paused = true)]
async fn a_sleep_and_a_wait_pass_through_anyhow_and_cost_no_attempt() {
    async fn wait(ctx: &Context) -> anyhow::Result<Option<u32>> {
        ctx.sleep("cool-off", HOUR).await?;
        Ok(ctx.wait_for("paid", DAY).await?)
    }
    async fn ship(_: Charge, ctx: Context) -> anyhow::Result<()> {
        Ok(ctx.set_result(&wait(&ctx).await.context("waiting")?)?)
    }
    let kit = kit(Handler::named("charge", with_anyhow(ship)));
    kit.enqueue(&charge(1)).await;
    kit.run_for(2 * HOUR).await;
    job(&kit, 1).signal("paid", &7).await.unwrap();
    kit.run_for(MINUTE).await;

    let record = kit.record("charge", "1");
    assert_eq!((record.result(), record.failures()), (Some("7"), 0));
}

#[tokio::test(start_paused = true)]
async fn a_step_in_doubt_stays_in_doubt() {
    async fn wire(ctx: &Context) -> anyhow::Result<()> {
        let unsure = || anyhow!(JobError::dead("no answer")).context("calling the bank");
        Ok(ctx.step_at_most_once("wire", |_| async { Err(unsure().into()) }).await?)
    }
    let function = with_anyhow(|_, ctx| async move { wire(&ctx).await.context("paying") });
    let kit = run_one(handler(function)).await;

    let record = kit.record("charge", "1");
    assert_eq!((record.reason(), kit.attempts().len()), (Some(Reason::UnknownOutcome), 1));
    let error = record.error().unwrap();
    assert!(error.ends_with("paying: calling the bank: no answer"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_chunk_handler_passes_on_a_class_with_a_question_mark() {
    async fn insert(_: Vec<(Charge, Context)>) -> anyhow::Result<()> {
        bail!(JobError::permanent("no such table"))
    }
    let kit =
        run_one(chunk_handler(10, seconds(1), |jobs| async { Ok(insert(jobs).await?) })).await;
    assert_eq!(kit.record("charge", "1").state(), JobState::Discarded);
}
