//! What is true of one job, from its record and its parked message together.

use std::time::SystemTime;

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::WaitsFor;
use crate::base::text::one_line;
use crate::base::{Error, Timestamp};
use crate::job::Reason;
use crate::ledger::{Names, Parked, Record, State};
use crate::message::RecordId;

/// Where a job is in its life. It is finer than the record's own [`JobState`](crate::JobState).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Phase {
    /// A worker has claimed it.
    Running,
    /// It has failed, and will be tried again.
    Retrying,
    /// It was sent for a later time.
    Scheduled,
    /// For something else, which [`JobStatus::waits_for`] names.
    Waiting,
    /// It succeeded.
    Done,
    /// It failed for good, or an operator deleted it.
    Discarded,
    /// Someone cancelled it.
    Cancelled,
    /// It is in the inbox.
    Dead,
}

impl Phase {
    /// Those that can be [listed](super::Jobs::list).
    pub const LIVE: [Self; 4] = [Self::Running, Self::Retrying, Self::Scheduled, Self::Waiting];

    /// The name used in JSON and on the command line, such as `retrying`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Retrying => "retrying",
            Self::Scheduled => "scheduled",
            Self::Waiting => "waiting",
            Self::Done => "done",
            Self::Discarded => "discarded",
            Self::Cancelled => "cancelled",
            Self::Dead => "dead",
        }
    }

    /// Whether it will not run again by itself.
    pub fn has_ended(self) -> bool {
        !Self::LIVE.contains(&self)
    }
}

/// Reads one of [`Phase::LIVE`].
impl std::str::FromStr for Phase {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::LIVE.into_iter().find(|phase| phase.as_str() == name).ok_or_else(|| {
            let name = one_line(name, 40);
            Error::invalid(format!(
                "`{name}` is not one of running, retrying, scheduled and waiting"
            ))
        })
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.as_str())
    }
}

/// One job, as a consistent read found it. It serializes to what `steadfast jobs --json` prints.
#[derive(Clone)]
#[non_exhaustive]
pub struct JobStatus {
    /// Empty for a scheduled message that no handler could read when it was parked.
    pub app: String,
    /// The job's name.
    pub job: String,
    /// The job's key.
    pub key: String,
    /// Its queue's name in SQS, if the ledger has that.
    pub queue: Option<String>,
    /// Where it is in its life.
    pub state: Phase,
    /// Why it is retrying, scheduled or waiting.
    pub waits_for: Option<WaitsFor>,
    /// The signals or sleeps that it is waiting in, or the lock or the rate limit.
    pub waits_on: Vec<String>,
    /// When it is next due, or its wait for a signal times out.
    pub next_try: Option<SystemTime>,
    /// Whether its message is in the ledger and not in SQS.
    pub is_parked: bool,
    /// It is `running`, but its lease has lapsed: its worker has probably died.
    pub is_silent: bool,
    /// It is `running`, and has been asked to stop.
    pub is_cancelling: bool,
    /// How many times it has failed.
    pub attempts: u32,
    /// Why it is dead, or was discarded or cancelled.
    pub reason: Option<Reason>,
    /// The error that ended it, or else its latest.
    pub error: Option<String>,
    /// What it last [reported](crate::Context::set_progress), as JSON.
    pub progress: Option<String>,
    /// What it gave to [`set_result`](crate::Context::set_result), as JSON.
    pub result: Option<String>,
    /// Its message's body, where the ledger has that.
    pub payload: Option<String>,
    /// When it ended.
    pub ended_at: Option<SystemTime>,
    /// When another message with its key is due, if one is parked. That runs only if this job's key
    /// has been forgotten by then.
    pub also_scheduled_for: Option<SystemTime>,
}

impl JobStatus {
    /// `None` if neither says anything of the job.
    pub(super) fn of(
        record: Option<&Record>,
        parked: Option<&Parked>,
        now: Timestamp,
    ) -> Option<Self> {
        let record = record
            .filter(|it| it.expires > now && (it.has_started() || it.state != State::Waiting));
        let Some(record) = record.filter(|it| !it.is_replayed || parked.is_none()) else {
            return parked
                .map(|parked| Self::blank(&parked.record, Some(&parked.names)).parked(parked));
        };
        let status = Self::recorded(record, now);
        Some(match parked {
            Some(parked) if parked.line.is_none() => {
                Self { also_scheduled_for: Some(parked.at.into()), ..status }
            }
            Some(parked) if record.state == State::Waiting && record.not_before <= now => {
                status.parked(parked)
            }
            _ => status,
        })
    }

    fn blank(id: &RecordId, names: Option<&Names>) -> Self {
        let [app, job, key] = id.job_parts().unwrap_or_default().map(str::to_owned);
        let Names { job, key, queue } =
            names.cloned().unwrap_or(Names { job, key, queue: String::new() });
        Self {
            app,
            job,
            key,
            queue: Some(queue).filter(|queue| !queue.is_empty()),
            state: Phase::Waiting,
            waits_for: None,
            waits_on: Vec::new(),
            next_try: None,
            is_parked: false,
            is_silent: false,
            is_cancelling: false,
            attempts: 0,
            reason: None,
            error: None,
            progress: None,
            result: None,
            payload: None,
            ended_at: None,
            also_scheduled_for: None,
        }
    }

    fn parked(self, parked: &Parked) -> Self {
        let line = parked.line.as_ref().and_then(|line| line.0.splitn(3, '#').nth(2));
        Self {
            state: if line.is_some() { Phase::Waiting } else { Phase::Scheduled },
            queue: Some(parked.names.queue.clone()),
            waits_for: Some(parked.why),
            waits_on: line.map(str::to_owned).into_iter().collect(),
            next_try: line.is_none().then(|| parked.at.into()),
            is_parked: true,
            payload: Some(parked.message.body.clone()),
            ..self
        }
    }

    fn recorded(record: &Record, now: Timestamp) -> Self {
        let (waiting, ending) = (record.waiting.as_ref(), record.ending.as_ref());
        let (reason, is_running) = (ending.map(|it| it.reason), record.state == State::Running);
        // A worker of the first release does not say why, but only a failure leaves a backoff.
        let is_backing_off = record.tally.attempts() > 0 && record.not_before > now;
        let unrecorded = if is_backing_off { WaitsFor::Retry } else { WaitsFor::Unknown };
        let why = (record.state == State::Waiting).then(|| waiting.map_or(unrecorded, |it| it.why));
        let message = waiting.and_then(|it| it.message.as_ref()).or(ending.map(|it| &it.message));
        Self {
            state: match record.state {
                State::Running => Phase::Running,
                State::Waiting if why == Some(WaitsFor::Retry) => Phase::Retrying,
                State::Waiting => Phase::Waiting,
                State::Done => Phase::Done,
                State::Discarded if record.is_cancelled() => Phase::Cancelled,
                State::Discarded => Phase::Discarded,
                State::Dead => Phase::Dead,
            },
            waits_for: why,
            waits_on: waiting.map(|it| [&it.signals[..], &it.sleeps].concat()).unwrap_or_default(),
            next_try: why.map(|_| record.not_before.into()),
            is_parked: waiting.is_some_and(|it| it.park.is_some()),
            is_silent: is_running && record.lease_end < now,
            is_cancelling: is_running && record.is_asked_to_stop,
            attempts: record.tally.attempts(),
            reason,
            error: ending.map(|it| &it.error).or(record.errors.last()).cloned(),
            progress: record.progress.clone(),
            result: record.result.clone(),
            payload: message.map(|it| it.body.clone()).filter(|body| !body.is_empty()),
            ended_at: record.ended_at.map(Into::into),
            ..Self::blank(&record.id, record.names.as_ref())
        }
    }
}

impl Serialize for JobStatus {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let time = |time: Option<SystemTime>| time.map(|time| Timestamp::from(time).to_string());
        let json =
            |text: &Option<String>| text.clone().and_then(|text| RawValue::from_string(text).ok());
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("app", &self.app)?;
        map.serialize_entry("job", &self.job)?;
        map.serialize_entry("key", &self.key)?;
        map.serialize_entry("state", &self.state)?;
        map.serialize_entry("queue", &self.queue)?;
        map.serialize_entry("waits_for", &self.waits_for)?;
        map.serialize_entry("waits_on", &self.waits_on)?;
        map.serialize_entry("next_try", &time(self.next_try))?;
        map.serialize_entry("parked", &self.is_parked)?;
        map.serialize_entry("silent", &self.is_silent)?;
        map.serialize_entry("cancelling", &self.is_cancelling)?;
        map.serialize_entry("attempts", &self.attempts)?;
        map.serialize_entry("reason", &self.reason)?;
        map.serialize_entry("error", &self.error)?;
        map.serialize_entry("progress", &json(&self.progress))?;
        map.serialize_entry("result", &json(&self.result))?;
        map.serialize_entry("payload", &self.payload)?;
        map.serialize_entry("ended_at", &time(self.ended_at))?;
        map.serialize_entry("also_scheduled_for", &time(self.also_scheduled_for))?;
        map.end()
    }
}

// Payloads stay out of logs.
impl std::fmt::Debug for JobStatus {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("JobStatus");
        fields.field("job", &self.job).field("key", &self.key).field("state", &self.state);
        fields.field("waits_for", &self.waits_for).finish_non_exhaustive()
    }
}
