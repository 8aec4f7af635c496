//! Durable steps: parts of a job that later attempts skip.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Context;
use super::context::result_json;
use crate::job::{Class, JobError, Verdict};
use crate::ledger::{Write, Written};
use crate::message::check_name;

/// For the names and results of all of a job's steps, which live in its record.
const MAX_STEPS_BYTES: usize = 128 * 1024;

impl<S> Context<S> {
    /// Runs `step` and stores its result (up to 32 KiB of JSON). Later attempts, after a crash or a
    /// replay too, get that result without running it.
    ///
    /// A crash just before the result is stored repeats the step, so pass on the idempotency key
    /// that `step` is given. Each step of a job needs its own name.
    pub async fn step<T, F>(
        &self,
        name: &str,
        step: impl FnOnce(String) -> F,
    ) -> Result<T, JobError>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, JobError>>,
    {
        if let Some(result) = self.reach(name)? {
            return Ok(result);
        }
        let result = step(self.idempotency_key_for(name)).await?;
        self.record(self.finishing(name, &result)?).await?;
        Ok(result)
    }

    /// Like [`step`](Self::step), for an effect that takes no idempotency key. If a crash, timeout or
    /// shutdown leaves its outcome unknown, the job is parked in the inbox and the step is not repeated.
    ///
    /// An error from `step` says that the effect did not happen, so it may be tried again. When the
    /// step cannot tell, as after a network timeout, return [`JobError::dead`] to park the job.
    pub async fn step_at_most_once<T, F>(
        &self,
        name: &str,
        step: impl FnOnce(String) -> F,
    ) -> Result<T, JobError>
    where
        T: Serialize + DeserializeOwned,
        F: Future<Output = Result<T, JobError>>,
    {
        if let Some(result) = self.reach(name)? {
            return Ok(result);
        }
        if self.run.progress.lock().steps.begun.contains(name) {
            return Err(JobError::unknown_outcome(format!(
                "step `{name}` was interrupted and may have happened; retrying this job runs the step again"
            )));
        }
        let owner = &self.run.attempt.owner;
        self.record(owner.begin_step(name, self.run.services.runtime.now())).await?;
        let error = match step(self.idempotency_key_for(name)).await {
            Ok(result) => {
                return self.record(self.finishing(name, &result)?).await.map(|()| result);
            }
            // The mark stays, so that not even a crash right now can repeat the step.
            Err(error) if matches!(error.class(), Some(Class(Verdict::Dead(_)))) => {
                return Err(JobError::unknown_outcome(error));
            }
            Err(error) => error,
        };
        self.record(owner.abandon_step(name)).await?;
        Err(error)
    }

    /// Notes that the handler has come to this step, and gives its stored result if there is one.
    fn reach<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, JobError> {
        check_name("step", name).map_err(JobError::dead)?;
        let mut progress = self.run.progress.lock();
        if !progress.steps_reached.insert(name.to_owned()) {
            return Err(JobError::dead(format!(
                "two steps are named `{name}`; give each its own name"
            )));
        }
        let stored = progress.steps.done.get(name).map(|json| serde_json::from_str(json));
        stored.transpose().map_err(|error| {
            JobError::dead(format!("the stored result of step `{name}` no longer decodes; has its type changed? {error}"))
        })
    }

    fn finishing(&self, name: &str, result: &impl Serialize) -> Result<Write, JobError> {
        let json = result_json(&format!("the result of step `{name}`"), result)?;
        let done = &mut self.run.progress.lock().steps.done;
        // An at-most-once step stores its name twice, and a time.
        let size = |name: &str, json: &str| 2 * name.len() + json.len() + 32;
        if done.iter().map(|(name, json)| size(name, json)).sum::<usize>() + size(name, &json)
            > MAX_STEPS_BYTES
        {
            return Err(JobError::dead(format!(
                "step `{name}` takes the job's steps over their limit of {MAX_STEPS_BYTES} bytes"
            )));
        }
        done.insert(name.to_owned(), json.clone());
        Ok(self.run.attempt.owner.finish_step(name, json))
    }

    /// Writes under the lease. The write goes on even if the handler is cancelled meanwhile.
    async fn record(&self, write: Write) -> Result<(), JobError> {
        let (services, under_way) =
            (self.run.services.clone(), self.run.recording.get_or_init(Default::default).token());
        let written = self.run.services.runtime.on_engine(async move {
            let _under_way = under_way;
            services.ledger.insist_on(&write).await
        });
        match written.await.map_err(JobError::transient)? {
            Written::Applied(_) => Ok(()),
            Written::Refused(_) => {
                Err(JobError::transient("the job's lease has passed to another worker"))
            }
        }
    }
}
