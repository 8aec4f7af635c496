//! One job, by its name and key.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::{try_join, try_join_all};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until};

use super::{JobStatus, Jobs, Phase};
use crate::base::text::one_line;
use crate::base::{Error, ErrorKind, FAR_FUTURE, Result, Timestamp};
use crate::ledger::{KnownJob, Names, Parked, Record};
use crate::message::{Key, RecordId, check_name};

/// A job, named by its key. Making one asks nothing of AWS.
#[derive(Debug, Clone)]
pub struct JobHandle {
    pub(super) jobs: Jobs,
    pub(super) app: Option<String>,
    pub(super) name: String,
    pub(super) key: Key,
}

/// Where a handle's job is in the ledger.
pub(super) struct Place {
    pub id: RecordId,
    /// Its queue is empty if no worker has said which that is.
    pub names: Names,
    /// Under its other names. A message is parked under the one that it has, until a worker knows better.
    pub other_ids: Vec<RecordId>,
}

impl std::fmt::Display for Place {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} `{}`", self.names.job, self.names.key)
    }
}

impl JobHandle {
    /// Names the job's app. That is needed only if several apps on the table have a job of this name,
    /// or if none of its workers has started yet.
    #[must_use]
    pub fn app(self, name: &str) -> Self {
        Self { app: Some(name.to_owned()), ..self }
    }

    /// The app, if it has been named, and the job's name.
    pub fn names(&self) -> (Option<&str>, &str) {
        (self.app.as_deref(), &self.name)
    }

    /// `None` if the ledger does not know the job. It may be in its queue, it may never have been
    /// sent, or its record may have expired.
    pub async fn status(&self) -> Result<Option<JobStatus>> {
        let (record, parked) = self.record_and_parked(&self.place().await?).await?;
        let status = JobStatus::of(record.as_ref(), parked.as_ref(), self.now());
        Ok(status.map(|status| JobStatus { job: self.name.clone(), ..status }))
    }

    /// Waits for the job to be done, and gives [its result](crate::Context::set_result); `()` will do
    /// for a job that sets none. `None` if `timeout` passes first.
    ///
    /// It fails if the job is dead, discarded or cancelled. It looks often at first, and at last once
    /// every two seconds.
    pub async fn wait<T: DeserializeOwned>(&self, timeout: Duration) -> Result<Option<T>> {
        let (place, began) = (self.place().await?, Instant::now());
        let give_up_at = began + timeout.min(FAR_FUTURE);
        loop {
            let record = self
                .record(&place.id)
                .await?
                .filter(|it| it.expires > self.now() && !it.is_replayed);
            match record.and_then(|record| JobStatus::of(Some(&record), None, self.now())) {
                Some(JobStatus { state: Phase::Done, result, .. }) => {
                    let result = serde_json::from_str(result.as_deref().unwrap_or("null"));
                    let unreadable = |error| {
                        Error::invalid(format!("the job's result does not decode: {error}"))
                            .caused_by(error)
                    };
                    return result.map(Some).map_err(unreadable);
                }
                Some(JobStatus { state, error, .. }) if state.has_ended() => {
                    let error = error.unwrap_or_else(|| "an operator deleted it".into());
                    return Err(Error::invalid(format!("{place} is {state}: {error}")));
                }
                _ if Instant::now() >= give_up_at => return Ok(None),
                _ => {}
            }
            Self::pause_between_looks(began, give_up_at).await;
        }
    }

    pub(crate) async fn pause_between_looks(began: Instant, give_up_at: Instant) {
        let pause = (began.elapsed() / 8).clamp(Duration::from_millis(25), Duration::from_secs(2));
        sleep_until(give_up_at.min(Instant::now() + pause)).await;
    }

    pub(super) fn now(&self) -> Timestamp {
        self.jobs.0.0.runtime.now()
    }

    pub(super) async fn place(&self) -> Result<Place> {
        check_name("job", &self.name)?;
        self.app.as_deref().map(|app| check_name("app", app)).transpose()?;
        if self.key.as_str().is_empty() {
            return Err(Error::invalid("the job's key is empty"));
        }
        let mut directory = self.jobs.directory().await?;
        directory.retain(|it| self.app.as_ref().is_none_or(|app| *app == it.app));
        let mut known = KnownJob::called(&directory, &self.name);
        known.dedup_by(|one, other| one.app == other.app);
        let name = one_line(&self.name, 128);
        let (app, name_in_keys, queue) = match (&known[..], &self.app) {
            ([only], _) => (&only.app, &only.name_in_keys, only.queue.clone()),
            // Its workers have named all their jobs, so this is a slip, and would seem to work.
            ([], Some(app))
                if !directory.is_empty() && !self.is_in_the_ledger_under(app).await? =>
            {
                let cause =
                    format!("no worker of app `{app}` has said that it runs a job named `{name}`");
                return Err(Error::new(ErrorKind::Missing, cause));
            }
            (_, Some(app)) => (app, &self.name, String::new()),
            ([], None) => {
                let cause = format!(
                    "no worker has said that it runs a job named `{name}`; check that, or name its app"
                );
                return Err(Error::new(ErrorKind::Missing, cause));
            }
            (several, None) => {
                let apps = Vec::from_iter(several.iter().map(|it| &*it.app)).join("`, `");
                return Err(Error::invalid(format!(
                    "the apps `{apps}` each have a job named `{name}`; name one"
                )));
            }
        };
        let names = Names { job: self.name.clone(), key: self.key.as_str().to_owned(), queue };
        let kin = directory.iter().filter(|it| it.app == *app && it.name_in_keys == *name_in_keys);
        let mut others = BTreeSet::from_iter(kin.flat_map(KnownJob::names));
        others.remove(name_in_keys.as_str());
        let id = |name| RecordId::job(app, name, &self.key);
        Ok(Place { id: id(name_in_keys), names, other_ids: others.into_iter().map(id).collect() })
    }

    /// A job that no worker has can still be parked, or be left from before a deploy.
    async fn is_in_the_ledger_under(&self, app: &str) -> Result<bool> {
        let (record, parked) = self.both(&RecordId::job(app, &self.name, &self.key)).await?;
        Ok(record.is_some() || parked.is_some())
    }

    pub(super) async fn record(&self, id: &RecordId) -> Result<Option<Record>> {
        self.jobs.read(id).await?.as_ref().map(Record::read).transpose()
    }

    pub(super) async fn parked(&self, id: &RecordId) -> Result<Option<Parked>> {
        Ok(self.jobs.read(&Parked::id_of(id)).await?.as_ref().and_then(Parked::read))
    }

    async fn both(&self, id: &RecordId) -> Result<(Option<Record>, Option<Parked>)> {
        try_join(self.record(id), self.parked(id)).await
    }

    /// The same, under whichever of its names it was parked.
    pub(super) async fn record_and_parked(
        &self,
        place: &Place,
    ) -> Result<(Option<Record>, Option<Parked>)> {
        let others = try_join_all(place.other_ids.iter().map(|id| self.parked(id)));
        let ((record, parked), others) = try_join(self.both(&place.id), others).await?;
        Ok((record, parked.or(others.into_iter().flatten().next())))
    }
}
