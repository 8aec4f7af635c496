//! Changing a dead job before it is retried.

use serde_json::value::RawValue;

use super::{DeadJob, Inbox};
use crate::base::text::one_line;
use crate::base::{Error, Result};
use crate::ledger::{Ending, Write, operator};
use crate::message::Message;

/// The same as for a step that a handler finishes.
const MAX_RESULT_BYTES: usize = 32 * 1024;

impl Inbox {
    /// Replaces a job's body, for the next retry to send. The job keeps its key, and so its
    /// idempotency key. The old body is not kept.
    pub async fn correct_payload(&self, job: &DeadJob, body: &str) -> Result<DeadJob> {
        let refused = |error: Error| error.context("the corrected payload cannot be used");
        let body = body.strip_prefix('\u{FEFF}').unwrap_or(body);
        let message = Message { body: body.to_owned(), ..job.ending.message.clone() };
        message.check(self.queue(job.queue())?.info.max_bytes).map_err(refused)?;
        if !Ending::can_hold(&message) {
            return Err(refused(Error::invalid("with its attributes it is over 192 KiB")));
        }
        if job.body().is_some_and(|old| json(old).is_ok()) {
            json(body).map_err(refused)?;
        }
        let death = self.runtime.token();
        let write = operator::correct_payload(&job.record.0, job.queue(), body, &death);
        self.amend(job, write, |job| job.ending.death == death).await
    }

    /// Records that an [unknown step](DeadJob::unknown_steps) did happen, and gave `result` (JSON).
    /// A retry then carries on after it.
    pub async fn finish_step(&self, job: &DeadJob, step: &str, result: &str) -> Result<DeadJob> {
        if !job.unknown_steps().any(|name| name == step) {
            let unknown = job.unknown_steps().collect::<Vec<_>>().join("`, `");
            return Err(Error::invalid(match unknown.is_empty() {
                true => "the job has no step whose outcome is unknown".to_owned(),
                false => format!("the unknown step is `{unknown}`, not `{}`", one_line(step, 128)),
            }));
        }
        if result.len() > MAX_RESULT_BYTES {
            return Err(Error::invalid("a step's result may be at most 32 KiB"));
        }
        let result = json(result).map_err(|error| error.context("the step's result"))?;
        let write = operator::finish_step(&job.record.0, step, result);
        self.amend(job, write, |job| job.record.steps().any(|done| done == (step, result))).await
    }

    /// Goes by the record afterwards, since a refusal may be of our own write, repeated.
    async fn amend(
        &self,
        job: &DeadJob,
        write: Write,
        is_amended: impl Fn(&DeadJob) -> bool,
    ) -> Result<DeadJob> {
        self.write(write).await?;
        self.get(job.id()).await?.filter(is_amended).ok_or_else(|| {
            Error::invalid(format!(
                "`{}` has changed since it was read; look at it again",
                job.id()
            ))
        })
    }
}

fn json(text: &str) -> Result<&str> {
    let parsed = serde_json::from_str::<&RawValue>(text);
    parsed.map(RawValue::get).map_err(|error| Error::invalid(format!("it is not JSON: {error}")))
}
