//! What the ledger shows of a message that was sent. The worker's routing picks its job, so where
//! that could be any of several, this says so and gives none of their results.

use crate::base::text::one_line;
use crate::base::{Result, Timestamp};
use crate::job::Reason;
use crate::jobs::{JobStatus, Jobs};
use crate::ledger::{KnownJob, Record, State};
use crate::message::{Key, RecordId, payload_hash};

const NOT_IN_THE_LEDGER: &str = "it is not in the ledger. It may still be queued; or if its worker takes the key from the payload, pass the same --key-field here";

pub(super) struct Awaited {
    pub queue: String,
    /// The name that the message gives, if any.
    pub job: Option<String>,
    pub key: Key,
    pub hash: String,
    /// Where its message is recorded if that dies without a job.
    pub message: RecordId,
    /// Just before it was sent.
    pub sent_at: Timestamp,
}

pub(super) enum Seen {
    Job(Box<JobStatus>),
    /// The message did not become the job: its state, reason and error.
    NotRun(&'static str, Reason, String),
    /// Why nothing is known yet.
    Nothing(String),
    /// Why more looking will not tell.
    Unknowable(String),
}

impl Seen {
    pub fn has_ended(&self) -> bool {
        match self {
            Self::Job(job) => job.state.has_ended(),
            Self::NotRun(..) => true,
            Self::Nothing(_) | Self::Unknowable(_) => false,
        }
    }
}

impl Awaited {
    pub async fn look(&self, jobs: &Jobs, now: Timestamp) -> Result<Seen> {
        let read = async |id: &RecordId| -> Result<Option<Record>> {
            let record = jobs.read(id).await?.as_ref().map(Record::read).transpose()?;
            Ok(record.filter(|record| record.expires > now))
        };
        // Read each time, since the first worker may start after the send.
        let known = self.possible_jobs(&jobs.directory().await?);
        let is_certain = known.iter().filter(|it| it.is_current()).count() == 1;
        let mut seen = Seen::Nothing(match &self.job {
            Some(name) if !known.iter().any(KnownJob::is_current) => format!(
                "it is not in the ledger, and no current worker has recorded a job named `{}`. It may still be queued",
                one_line(name, 128)
            ),
            _ => NOT_IN_THE_LEDGER.into(),
        });
        let mut matches = Vec::new();
        for KnownJob { app, job, name_in_keys, rules, .. } in &known {
            let status = jobs.job(job, self.key.as_str()).app(app).status().await?;
            let Some(status) = status else { continue };
            let record = read(&RecordId::job(app, name_in_keys, &self.key)).await?;
            let is_new = record.as_ref().is_some_and(|it| it.tally.first_due >= self.sent_at);
            let allows_change = rules.is_some_and(|it| it.allows_payload_change);
            match record {
                Some(Record { is_replayed: true, .. }) => {}
                // Only a message is parked, which may be another's, and it has no end to give yet.
                _ if status.is_parked && record.as_ref().is_none_or(|it| !it.has_started()) => {
                    let hash = status.payload.as_ref().map(|it| payload_hash(it.as_bytes()));
                    if is_certain || hash.as_ref() == Some(&self.hash) {
                        seen = Seen::Job(Box::new(status));
                    }
                }
                // An earlier worker that is still running may have taken this very message.
                _ if rules.is_none() && !is_new => {}
                Some(record) if self.differs_from(&record) && !(is_certain && allows_change) => {
                    if is_certain && status.state.has_ended() {
                        let error =
                            "its key was first used with another payload, so it does not run";
                        seen = Seen::NotRun("refused", Reason::PayloadMismatch, error.into());
                    } else if allows_change {
                        seen = Seen::Nothing(format!(
                            "job `{job}` has its key with another payload, and would drop it as a duplicate with no trace; pass --job to say which job it is"
                        ));
                    }
                }
                _ => matches.push((is_new, status)),
            }
        }
        if matches.iter().any(|(is_new, _)| *is_new) {
            matches.retain(|(is_new, _)| *is_new);
        } else if let Some(Record { state: State::Dead, ending: Some(ending), .. }) =
            read(&self.message).await?
        {
            return Ok(Seen::NotRun("dead", ending.reason, ending.error));
        }
        if matches.len() > 1 {
            let names = Vec::from_iter(matches.iter().map(|(_, it)| &*it.job)).join("`, `");
            return Ok(Seen::Unknowable(format!(
                "the jobs `{names}` each have its key and payload; pass --job to say which it is"
            )));
        }
        Ok(matches.pop().map_or(seen, |(_, status)| Seen::Job(Box::new(status))))
    }

    fn differs_from(&self, record: &Record) -> bool {
        record.hash.as_ref().is_some_and(|hash| *hash != self.hash)
            && !record.replaced.contains(&self.hash)
    }

    fn possible_jobs(&self, directory: &[KnownJob]) -> Vec<KnownJob> {
        let mut known = KnownJob::of_apps_on(directory, |queue| queue == self.queue);
        let is_default = |it: &KnownJob| {
            it.queue == self.queue && it.rules.is_some_and(|it| it.takes_the_unnamed)
        };
        match &self.job {
            Some(name) => known.retain(|it| it.answers_to(name)),
            None if known.iter().any(is_default) => {
                known.retain(|it| is_default(it) || !it.is_current())
            }
            None => {}
        }
        KnownJob::dedup(&mut known);
        known
    }
}
