use futures_util::future::BoxFuture;

use crate::job::{JobError, Reason};

/// The rest of a job, as an [`around`](crate::App::around) hook gets it.
#[must_use = "the handler does not run unless `run` is awaited"]
pub struct Next(pub(super) BoxFuture<'static, Result<(), JobError>>);

impl Next {
    /// Runs the inner hooks and the handler.
    pub async fn run(self) -> Result<(), JobError> {
        self.0.await
    }
}

impl std::fmt::Debug for Next {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Next").finish_non_exhaustive()
    }
}

/// A job that was discarded or has died.
#[derive(Clone)]
#[non_exhaustive]
pub struct Ended {
    /// `None` for a message that could not be routed.
    pub job: Option<String>,
    /// The job's key, or the message's id if it had none yet.
    pub key: String,
    /// The SQS queue's name.
    pub queue: String,
    /// Why it ended.
    pub reason: Reason,
    /// The last error, with its sources.
    pub error: String,
    /// How many times it failed.
    pub attempts: u32,
    /// The message's body, as SQS delivered it.
    pub body: String,
}

// Payloads stay out of logs.
impl std::fmt::Debug for Ended {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Ended");
        fields
            .field("job", &self.job)
            .field("key", &self.key)
            .field("queue", &self.queue)
            .field("reason", &self.reason)
            .field("attempts", &self.attempts)
            .finish_non_exhaustive()
    }
}
