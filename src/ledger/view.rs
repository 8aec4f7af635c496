use std::time::SystemTime;

use super::{JobState, Record};
use crate::job::Reason;

/// What the ledger knows of one job.
#[derive(Clone)]
pub struct JobRecord(pub(crate) Record);

impl JobRecord {
    /// Where the job stands.
    pub fn state(&self) -> JobState {
        self.0.state
    }

    /// How many times it has failed.
    pub fn failures(&self) -> u32 {
        self.0.tally.attempts()
    }

    /// How many times it has started, snoozes and crashes included.
    pub fn starts(&self) -> u32 {
        self.0.tally.starts
    }

    /// How many times its worker has died or frozen under it.
    pub fn crashes(&self) -> u32 {
        self.0.tally.crashes
    }

    /// Why it is dead or was discarded.
    pub fn reason(&self) -> Option<Reason> {
        self.0.ending.as_ref().map(|ending| ending.reason)
    }

    /// The error that ended it, or else its latest.
    pub fn error(&self) -> Option<&str> {
        self.0
            .ending
            .as_ref()
            .map(|ending| &ending.error)
            .or(self.0.errors.last())
            .map(String::as_str)
    }

    /// When a waiting job is next due.
    pub fn next_try(&self) -> Option<SystemTime> {
        (self.0.state == JobState::Waiting).then(|| self.0.not_before.into())
    }

    /// When it was done, discarded or found dead.
    pub fn ended_at(&self) -> Option<SystemTime> {
        self.0.ended_at.map(Into::into)
    }

    /// Each finished step's name and result, as JSON, in the order of their names.
    pub fn steps(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.steps.done.iter().map(|(name, result)| (name.as_str(), result.as_str()))
    }

    /// What the handler gave to [`Context::set_result`](crate::Context::set_result), as JSON.
    pub fn result(&self) -> Option<&str> {
        self.0.result.as_deref()
    }
}

// Payloads stay out of logs.
impl std::fmt::Debug for JobRecord {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("JobRecord");
        fields
            .field("id", &self.0.id.0)
            .field("state", &self.state())
            .field("failures", &self.failures());
        fields.field("reason", &self.reason()).finish_non_exhaustive()
    }
}
