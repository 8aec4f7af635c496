//! From a key to the job that the operator means.

use anyhow::{bail, ensure};
use futures_util::future::try_join_all;

use crate::base::text::one_line;
use crate::cli::inbox::Plain;
use crate::jobs::{JobHandle, JobStatus, Jobs};
use crate::ledger::KnownJob;

const READ_AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub(in crate::cli) struct Named {
    /// The job's key
    pub key: String,
    /// The job's app, if several could have the key
    #[arg(long, value_name = "NAME")]
    pub app: Option<String>,
    /// The job's name, if several could have the key
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,
    #[command(flatten)]
    pub plain: Plain,
}

/// A job that may have the key, and what the ledger knows of it.
pub(super) struct Candidate {
    pub handle: JobHandle,
    pub status: Option<JobStatus>,
}

impl Candidate {
    /// `payments/charge`.
    pub fn name(&self) -> String {
        let (app, job) = self.handle.names();
        app.map_or(job.to_owned(), |app| format!("{app}/{job}"))
    }

    pub fn state(&self) -> &'static str {
        self.status.as_ref().map_or("not in the ledger", |status| status.state.as_str())
    }

    fn is_live(&self) -> bool {
        self.status.iter().any(|it| !it.state.has_ended() || it.also_scheduled_for.is_some())
    }
}

impl Named {
    pub(super) fn shown_key(&self) -> String {
        one_line(&self.key, 256)
    }

    /// `namesakes` are [those](Jobs::namesakes) of our job.
    pub(super) fn admits(
        &self,
        namesakes: &[KnownJob],
        app: Option<&str>,
        job: Option<&str>,
    ) -> bool {
        let agrees = |ours: Option<&str>, theirs: Option<&str>| {
            ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs)
        };
        let is_it =
            |it: &KnownJob| agrees(Some(&it.app), app) && job.is_some_and(|job| it.answers_to(job));
        agrees(self.app.as_deref(), app)
            && (agrees(self.job.as_deref(), job) || namesakes.iter().any(is_it))
    }

    /// With `is_broad`, they include jobs of the same apps whose queues the ledger does not say.
    pub(super) async fn candidates(
        &self,
        jobs: &Jobs,
        is_broad: bool,
    ) -> anyhow::Result<Vec<Candidate>> {
        ensure!(!self.key.is_empty(), "the key is empty");
        let mut handles = jobs.candidates(&self.key).await?;
        let strays = jobs.strays(&self.key).await?.into_iter();
        let strays = strays.filter(|it| is_broad || it.queue.is_some());
        handles.extend(strays.map(|it| jobs.job(&it.job, &self.key).app(&it.app)));
        let namesakes = jobs.namesakes(self.job.as_deref()).await?;
        handles.retain(|handle| self.admits(&namesakes, handle.names().0, Some(handle.names().1)));
        if let ([], Some(app), Some(job)) = (&handles[..], &self.app, &self.job) {
            handles.push(jobs.job(job, &self.key).app(app));
        }
        let mut candidates = Vec::new();
        for handles in handles.chunks(READ_AT_ONCE) {
            let statuses = try_join_all(handles.iter().map(JobHandle::status)).await?;
            let pairs = handles.iter().cloned().zip(statuses);
            candidates.extend(pairs.map(|(handle, status)| Candidate { handle, status }));
        }
        Ok(candidates)
    }

    /// Why there are no candidates.
    pub(super) fn no_such_job(&self) -> String {
        let job = self.job.as_ref().map_or("any job".into(), |job| format!("a job `{job}`"));
        let app = self.app.as_ref().map(|app| format!(" in app `{app}`")).unwrap_or_default();
        format!(
            "no worker of queue `{}` has recorded {job}{app} in table `{}`; check the names, or pass both --app and --job",
            self.plain.target.queue, self.plain.target.table
        )
    }

    /// A change under a misspelt app would seem to work, and leave the real job as it was.
    async fn refuse_a_slip_in(&self, app: &str, jobs: &Jobs) -> anyhow::Result<()> {
        let known = jobs.directory().await?;
        let is_meant = |it: &&KnownJob| {
            jobs.serves(&it.queue) && self.job.as_ref().is_some_and(|job| it.answers_to(job))
        };
        match known.iter().find(is_meant) {
            Some(meant) if known.iter().all(|it| it.app != app) => bail!(
                "nothing was changed: no worker of app `{}` has started, and this queue's job `{}` is in app `{}`",
                one_line(app, 128),
                meant.job,
                meant.app
            ),
            _ => Ok(()),
        }
    }

    /// The only candidate, or the only one that `is_meant`, or the only one that is known to be alive.
    pub(super) async fn pick(
        &self,
        jobs: &Jobs,
        is_meant: impl Fn(&JobStatus) -> bool,
    ) -> anyhow::Result<Candidate> {
        let mut candidates = self.candidates(jobs, self.job.is_some()).await?;
        if let ([Candidate { status: None, .. }], Some(app)) = (&candidates[..], &self.app) {
            self.refuse_a_slip_in(app, jobs).await?;
        }
        let tests: [&dyn Fn(&Candidate) -> bool; 2] =
            [&|it| it.status.as_ref().is_some_and(&is_meant), &Candidate::is_live];
        if let Some(test) = tests.into_iter().find(|test| candidates.iter().any(test)) {
            candidates.retain(test);
        }
        if let [first, rest @ ..] = &candidates[..]
            && !rest.is_empty()
        {
            let is_one_app = rest.iter().all(|it| it.handle.names().0 == first.handle.names().0);
            let all = candidates.iter().map(|it| format!("{} ({})", it.name(), it.state()));
            bail!(
                "nothing was changed; pass {} to say which job with the key `{}` is meant: {}",
                if is_one_app { "--job" } else { "--app and --job" },
                self.shown_key(),
                all.collect::<Vec<_>>().join(", ")
            );
        }
        candidates.pop().ok_or_else(|| anyhow::anyhow!(self.no_such_job()))
    }
}
