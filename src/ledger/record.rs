//! A job's record, and how it is read from an item.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::item::{FORMAT_VERSION, Item, Value, Write, field};
use super::waiting::{NOT_BEFORE, Names, Waiting, WaitsFor};
use crate::base::text::one_line;
use crate::base::{Error, Result, Timestamp};
use crate::job::{Reason, Tally};
use crate::message::{Attributes, Marker, Membership, Message, RecordId};

pub(crate) const STATE: &str = "state";
pub(crate) const TOKEN: &str = "token";
pub(crate) const LEASE_END: &str = "lease_end";
pub(crate) const HASH: &str = "hash";
pub(super) const REPLACED: &str = "replaced";
pub(crate) const DEATH: &str = "death";
/// Set on a dead record whose replay has no room for a marker: any delivery reopens it.
pub(crate) const REOPEN: &str = "reopen";
pub(crate) const STEP_DONE: &str = "step:";
pub(crate) const STEP_BEGUN: &str = "begun:";
pub(super) const STEP_SENT: &str = "sent:";
/// Stands for a step's name in `sent:`, for the children that were sent outside any.
pub(crate) const NO_STEP: &str = "#";
pub(super) const STEP_UNTIL: &str = "until:";
/// Names a batch that the job is in, once the member's own message may not be the one that ends it.
const MEMBER: &str = "member:";
pub(crate) const SIGNAL: &str = "signal:";
/// Set on a running job that has been asked to stop.
pub(crate) const CANCEL: &str = "cancel";
pub(crate) const COPY_DUE: &str = "copy_due";
pub(super) const FOLLOWED_UP: &str = "followed_up";
pub(super) const MESSAGE_FIELDS: [&str; 4] = ["body", "attributes", "group", "trace_header"];

/// With the steps' and the details' caps, this keeps a record under DynamoDB's 400 KB.
const MESSAGE_CAP: usize = 192 * 1024;
pub(crate) const INBOX_SHARDS: u8 = 8;

/// Where a job stands in the ledger.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum JobState {
    /// A worker holds its lease, or held it and has gone silent.
    Running,
    /// It will go on later: after a backoff, a sleep or a signal, or when it first starts.
    Waiting,
    /// It succeeded.
    Done,
    /// It failed for good, or an operator deleted it.
    Discarded,
    /// It is in the dead-letter queue and the inbox.
    Dead,
}

pub(crate) type State = JobState;

impl JobState {
    /// The name used in records and metrics, such as `done`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Done => "done",
            Self::Discarded => "discarded",
            Self::Dead => "dead",
        }
    }

    pub(crate) fn of(item: &Item) -> Option<Self> {
        let all = [Self::Running, Self::Waiting, Self::Done, Self::Discarded, Self::Dead];
        all.into_iter().find(|state| Some(state.as_str()) == item.text(STATE))
    }
}

impl From<State> for Value {
    fn from(state: State) -> Self {
        Self::Text(state.as_str().into())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Record {
    pub id: RecordId,
    pub state: State,
    pub token: String,
    pub lease_end: Timestamp,
    pub not_before: Timestamp,
    pub expires: Timestamp,
    /// When it was last done, discarded or dead.
    pub ended_at: Option<Timestamp>,
    /// `None` matches any payload, as after an operator has corrected it.
    pub hash: Option<String>,
    /// The hashes of the payloads that corrections have replaced, oldest first.
    pub replaced: Vec<String>,
    pub tally: Tally,
    /// The latest few, oldest first.
    pub errors: Vec<String>,
    pub steps: Steps,
    /// JSON.
    pub result: Option<String>,
    pub ending: Option<Ending>,
    pub reopens: bool,
    pub waiting: Option<Waiting>,
    /// What lists show of a job that is running or waiting.
    pub names: Option<Names>,
    /// JSON.
    pub progress: Option<String>,
    pub is_asked_to_stop: bool,
    /// Whether a death of this job has sent its follow-up.
    pub is_followed_up: bool,
    /// It has ended, and the inbox has sent its replay.
    pub is_replayed: bool,
    /// When a message comes back that a signal or a "run now" has sent a copy ahead of.
    pub copy_due: Timestamp,
    pub memberships: Vec<Membership>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Steps {
    /// Each finished step's result, as JSON.
    pub done: BTreeMap<String, String>,
    /// The at-most-once steps that were started.
    pub begun: BTreeSet<String>,
    /// For each finished step that sent jobs with no key, a tag for each, separated by spaces.
    pub sent: BTreeMap<String, String>,
    /// When each sleep ends, and when each wait for a signal times out.
    pub timers: BTreeMap<String, Timestamp>,
    /// The signals that no step has taken yet, as JSON.
    pub signals: BTreeMap<String, String>,
}

impl Steps {
    pub fn is_empty(&self) -> bool {
        let Self { done, begun, sent, timers, signals } = self;
        done.len() + begun.len() + sent.len() + timers.len() + signals.len() == 0
    }

    pub fn unknown(&self) -> impl Iterator<Item = &String> {
        self.begun.iter().filter(|name| !self.done.contains_key(*name))
    }
}

/// What a dead or discarded record holds for the inbox.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Ending {
    /// Empty for a message that died without a job.
    pub job: String,
    pub key: String,
    pub queue: String,
    pub reason: Reason,
    pub death: String,
    pub error: String,
    pub details: Details,
    /// The body is empty if it was over the cap; then only the dead-letter copy has it.
    pub message: Message,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Details {
    pub chain: Vec<String>,
    pub backtrace: Option<String>,
    /// The app's version.
    pub build: Option<String>,
    /// When the other side may have forgotten the job's idempotency key.
    pub downstream_key_expires: Option<Timestamp>,
    /// The hash of the payload that an operator's correction replaced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub corrects: Option<String>,
    /// Whether a cancel stopped its handler part of the way through.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_cut_short: bool,
}

impl Ending {
    /// What is removed when a death is reopened or closed.
    pub const FIELDS: [&str; 13] = [
        field::SHARD,
        "job",
        "key",
        "queue",
        "reason",
        DEATH,
        "error",
        "details",
        "body",
        "attributes",
        "group",
        "trace_header",
        REOPEN,
    ];

    /// Whether a record can hold all of `message`.
    pub fn can_hold(message: &Message) -> bool {
        message.body.len() + attributes_size(&message.attributes) <= MESSAGE_CAP
    }

    /// As much of `message` as a record can hold.
    pub fn trimmed(message: &Message) -> Message {
        if Self::can_hold(message) {
            return message.clone();
        }
        let attributes_fit = attributes_size(&message.attributes) <= MESSAGE_CAP;
        Message {
            body: String::new(),
            attributes: if attributes_fit { message.attributes.clone() } else { Attributes::new() },
            group: message.group.clone(),
            trace_header: message.trace_header.clone(),
        }
    }

    pub fn shard(queue: &str, number: u8) -> String {
        format!("inbox#{queue}#{number}")
    }

    pub fn write_to(&self, write: Write, now: Timestamp) -> Write {
        let shard = Self::shard(&self.queue, write.id.shard(INBOX_SHARDS));
        write
            .set(field::SHARD, shard)
            .set(field::AT, now)
            .set("job", &*self.job)
            .set("key", &*self.key)
            .set("queue", &*self.queue)
            .set("reason", self.reason.as_str())
            .set(DEATH, &*self.death)
            .set("error", &*self.error)
            .set_json("details", &self.details)
            .set_message(&self.message)
            .answering_for(Membership::of(&self.message))
    }

    fn read(item: &Item) -> Option<Self> {
        let text = |name| item.text(name).map(str::to_owned);
        Some(Self {
            death: text(DEATH)?,
            job: text("job").unwrap_or_default(),
            key: text("key")?,
            queue: text("queue")?,
            reason: Reason::from_code(item.text("reason")?),
            error: text("error").unwrap_or_default(),
            details: item.json("details").unwrap_or_default(),
            message: item.message(),
        })
    }

    pub fn marker(&self, record: &RecordId, attempts: u32) -> Marker {
        Marker {
            reason: self.reason,
            death: self.death.clone(),
            key: self.key.clone(),
            attempts,
            // Only a replay's is empty.
            error: one_line(
                if self.error.is_empty() { self.reason.as_str() } else { &self.error },
                256,
            ),
            queue: self.queue.clone(),
            record: record.clone(),
            attributes: Attributes::new(),
            corrects: self.details.corrects.clone(),
        }
    }
}

impl Write {
    /// Notes that a correction replaces the record's payload, so that a late copy of that is known.
    pub fn replacing_payload(self, record: &Record) -> Self {
        const KEPT: usize = 8;
        let Some(hash) = &record.hash else { return self };
        // The first stays whatever follows, since that is the one that producers repeat.
        let earlier = record.replaced.iter().filter(|it| *it != hash).take(KEPT - 1);
        self.set_json(REPLACED, &Vec::from_iter(earlier.chain([hash])))
    }

    /// Makes whichever message ends the job count that end in the member's batch.
    pub fn answering_for(self, member: Option<Membership>) -> Self {
        member
            .iter()
            .fold(self, |write, it| write.set(format!("{MEMBER}{}", it.member), it.to_string()))
    }

    pub fn set_message(self, message: &Message) -> Self {
        self.set("body", &*message.body)
            .set_json("attributes", &message.attributes)
            .set_some("group", message.group.as_deref())
            .set_some("trace_header", message.trace_header.as_deref())
    }
}

impl Item {
    /// Its body is empty if the item has none.
    pub fn message(&self) -> Message {
        let text = |name| self.text(name).map(str::to_owned);
        Message {
            body: text("body").unwrap_or_default(),
            attributes: self.json("attributes").unwrap_or_default(),
            group: text("group"),
            trace_header: text("trace_header"),
        }
    }
}

fn attributes_size(attributes: &Attributes) -> usize {
    serde_json::to_string(attributes).map_or(0, |json| json.len())
}

impl Record {
    /// When its sleep or its wait for a signal ended, if that is what it last stopped for.
    pub fn woke_at(&self, now: Timestamp) -> Option<Timestamp> {
        let waiting = self.waiting.as_ref().filter(|_| self.expires > now)?;
        (!waiting.sleeps.is_empty() || !waiting.signals.is_empty()).then_some(self.not_before)
    }

    /// Whether it last stopped for a snooze, a sleep or a signal, and that wait is over.
    pub fn has_woken(&self, now: Timestamp) -> bool {
        let why = self.waiting.as_ref().map(|waiting| waiting.why);
        matches!(why, Some(WaitsFor::Snooze | WaitsFor::Sleep | WaitsFor::Signal))
            && self.not_before <= now
    }

    pub fn read(item: &Item) -> Result<Self> {
        let id = item.id();
        if let Some(version) =
            item.number(field::VERSION).filter(|version| *version > FORMAT_VERSION)
        {
            return Err(Error::invalid(format!(
                "record `{id}` has format {version}; upgrade steadfast to read it"
            )));
        }
        let ending = Ending::read(item);
        let Some(state) = State::of(item).filter(|state| *state != State::Dead || ending.is_some())
        else {
            return Err(Error::invalid(format!("item `{id}` is not a steadfast record")));
        };
        let time = |name| item.time(name).unwrap_or_default();
        let count =
            |name| item.number(name).and_then(|count| u32::try_from(count).ok()).unwrap_or(0);
        let with_prefix = |prefix| {
            item.0.iter().filter_map(move |(name, value)| Some((name.strip_prefix(prefix)?, value)))
        };
        let step_result = |(name, value): (&str, &Value)| match value {
            Value::Text(json) => Some((name.to_owned(), json.to_string())),
            Value::Number(_) => None,
        };
        let timer = |(name, value): (&str, &Value)| match value {
            Value::Number(time) => Some((name.to_owned(), Timestamp::from(*time))),
            Value::Text(_) => None,
        };
        Ok(Self {
            id,
            state,
            token: item.text(TOKEN).unwrap_or_default().to_owned(),
            lease_end: time(LEASE_END),
            not_before: time(NOT_BEFORE),
            expires: item.number(field::TTL).unwrap_or(i64::MAX).saturating_mul(1000).into(),
            // While the job is live, this is its place in a list.
            ended_at: item
                .time(field::AT)
                .filter(|_| !matches!(state, State::Running | State::Waiting)),
            hash: item.text(HASH).map(str::to_owned),
            replaced: item.json(REPLACED).unwrap_or_default(),
            tally: Tally {
                failures: item.json("failures").unwrap_or_default(),
                starts: count("starts"),
                crashes: count("crashes"),
                // A worker that reopens a job without knowing of `forgiven` leaves it behind.
                forgiven: Some(count("forgiven")).filter(|it| *it <= count("crashes")).unwrap_or(0),
                since: item.time("reopened").unwrap_or(time("since")),
                first_due: time("since"),
            },
            errors: item.json("errors").unwrap_or_default(),
            steps: Steps {
                done: with_prefix(STEP_DONE).filter_map(step_result).collect(),
                sent: with_prefix(STEP_SENT).filter_map(step_result).collect(),
                signals: with_prefix(SIGNAL).filter_map(step_result).collect(),
                timers: with_prefix(STEP_UNTIL).filter_map(timer).collect(),
                begun: with_prefix(STEP_BEGUN).map(|(name, _)| name.to_owned()).collect(),
            },
            result: item.text("result").map(str::to_owned),
            ending,
            reopens: item.0.contains_key(REOPEN),
            waiting: Waiting::read(item),
            names: Names::read(item),
            progress: item.text("progress").map(str::to_owned),
            is_asked_to_stop: item.0.contains_key(CANCEL),
            is_followed_up: item.0.contains_key(FOLLOWED_UP),
            is_replayed: matches!(state, State::Dead | State::Discarded)
                && super::operator::is_retried(item),
            copy_due: time(COPY_DUE),
            memberships: (with_prefix(MEMBER).filter_map(step_result))
                .filter_map(|(_, text)| Membership::parse(&text))
                .collect(),
        })
    }

    /// A signal or a cancel can make a record before any worker has claimed the job.
    pub fn has_started(&self) -> bool {
        self.hash.is_some() || self.tally.starts > 0
    }

    pub fn is_cancelled(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.reason == Reason::Cancelled)
    }

    pub fn marker(&self) -> Option<Marker> {
        Some(self.ending.as_ref()?.marker(&self.id, self.tally.attempts()))
    }
}

/// How long an unfinished or dead record is kept: more than two queues' longest retention together.
pub(crate) const UNFINISHED_TTL: Duration = Duration::from_secs(30 * 86_400);

/// How long a job's record is kept once it is due. A pause or a line can hold it up for months, and
/// one that then started afresh would repeat its steps.
pub(crate) fn kept_while_due(has_steps: bool) -> Duration {
    if has_steps { Duration::from_secs(400 * 86_400) } else { UNFINISHED_TTL }
}
