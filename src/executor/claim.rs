//! Taking a job's record.

use tokio::sync::{RwLockReadGuard, RwLockWriteGuard};
use tokio::time::Instant;

use super::decode::Task;
use super::dispose::Casualty;
use super::keeper::Leased;
use super::{Disposition, Executor, Window, report};
use crate::base::{Error, Result, unless};
use crate::job::{Reason, Tally};
use crate::ledger::transition::{Claimant, Move, Standing, next_move};
use crate::ledger::{Owner, Record, Steps, Written};

/// From this many crashes on, the attempt that follows a crash runs alone in its process.
const CRASHES_TO_RUN_ALONE: u32 = 2;

/// A job that is ours to run.
pub(super) struct Claim<'a> {
    pub lease: Leased,
    /// With this start counted.
    pub tally: Tally,
    pub errors: Vec<String>,
    pub steps: Steps,
    _company: Company<'a>,
}

/// Taken before the claim, so that a job is never charged for a crash while it waits its turn.
enum Company<'a> {
    Shared { _guard: RwLockReadGuard<'a, ()> },
    Alone { _guard: RwLockWriteGuard<'a, ()> },
}

enum Contest {
    /// With the record, unless it is a new one.
    Won(Option<Record>),
    Lost(Standing),
    Mismatch,
    MustRunAlone(Option<Record>),
}

impl Executor {
    pub(super) async fn claim(
        &self,
        task: &Task<'_>,
        window: &Window,
    ) -> Result<Claim<'_>, Disposition> {
        let owner = Owner { id: task.id.clone(), token: self.runtime().token() };
        let released = || Disposition::Postpone(self.now());
        let shared = unless(window.stopping.cancelled(), self.process.read()).await;
        let mut company = Company::Shared { _guard: shared.ok_or_else(released)? };
        let mut found = None;
        let (record, first_sent) = loop {
            if !window.admits(task.job.spec.policy.timeout) {
                return Err(released());
            }
            let first_sent = Instant::now();
            match self
                .contest(task, &owner, found, matches!(company, Company::Alone { .. }), window)
                .await?
            {
                Contest::Won(record) => break (record, first_sent),
                Contest::Lost(standing) => {
                    if standing == Standing::Finished {
                        report::duplicate(task);
                    }
                    return Err(standing.into());
                }
                Contest::Mismatch => {
                    let cause =
                        format!("key `{}` was first used with another payload", task.key.as_str());
                    let casualty = Casualty::new(Reason::PayloadMismatch, cause)
                        .of(&task.job.spec.name)
                        .keyed(&task.key);
                    return Err(self.bury(task.held, casualty).await);
                }
                Contest::MustRunAlone(record) => {
                    drop(company);
                    tracing::warn!("the job has crashed workers before, so it waits to run alone");
                    let alone = unless(window.stopping.cancelled(), self.process.write()).await;
                    (company, found) =
                        (Company::Alone { _guard: alone.ok_or_else(released)? }, record);
                }
            }
        };
        let (tally, errors, steps) = match record {
            Some(record) => (record.tally, record.errors, record.steps),
            None => (
                Tally { starts: 1, since: task.due_at, first_due: task.due_at, ..Tally::default() },
                Vec::new(),
                Steps::default(),
            ),
        };
        Ok(Claim {
            lease: self.keep(owner, first_sent).await,
            tally,
            errors,
            steps,
            _company: company,
        })
    }

    /// Writes, and acts on what comes back, until the job is ours or plainly is not.
    async fn contest(
        &self,
        task: &Task<'_>,
        owner: &Owner,
        mut found: Option<Record>,
        is_alone: bool,
        window: &Window,
    ) -> Result<Contest, Disposition> {
        let policy = &task.job.spec.policy;
        let claimant = Claimant {
            id: &task.id,
            token: &owner.token,
            hash: &task.hash,
            checks_payload: policy.checks_payload,
            death: task.death.as_deref(),
            since: task.due_at,
        };
        loop {
            match next_move(found.as_ref(), &claimant, self.now()) {
                Move::Owned => return Ok(Contest::Won(found)),
                Move::Mismatch => return Ok(Contest::Mismatch),
                Move::Follow(standing) => return Ok(Contest::Lost(standing)),
                Move::Claim { crashed: Some(crashes), .. }
                    if !is_alone
                        && (CRASHES_TO_RUN_ALONE..policy.crash_limit).contains(&crashes) =>
                {
                    return Ok(Contest::MustRunAlone(found));
                }
                Move::Claim { write, .. } => {
                    let write =
                        || self.ledger().write(write.clone().leased_until(self.now() + self.lease));
                    let read = |item: Option<_>| {
                        item.as_ref()
                            .map(Record::read)
                            .transpose()
                            .map_err(|error| self.unusable(task, &error))
                    };
                    match self.unless_stopped(task, window, write).await? {
                        Written::Applied(item) => return Ok(Contest::Won(read(item)?)),
                        Written::Refused(item) => found = read(item)?,
                    }
                }
            }
        }
    }

    /// Waits out a ledger outage, but not a shutdown. A request under way always gets its answer.
    pub(super) async fn unless_stopped<Request>(
        &self,
        task: &Task<'_>,
        window: &Window,
        request: impl Fn() -> Request,
    ) -> Result<Written, Disposition>
    where
        Request: Future<Output = Result<Written>>,
    {
        let answer = self.ledger().insist(|| async {
            match request().await {
                Err(_) if window.stopping.is_cancelled() => Ok(None),
                answer => answer.map(Some),
            }
        });
        let answer = answer.await.map_err(|error| self.unusable(task, &error))?;
        answer.ok_or_else(|| Disposition::Postpone(self.now()))
    }

    /// A fault of this one request or record is no outage: other jobs go on.
    fn unusable(&self, task: &Task<'_>, error: &Error) -> Disposition {
        tracing::error!(%error, "the ledger cannot be used for this job, which waits");
        self.step_aside(task.held)
    }

    /// A lease is timed from the first send, so after a slow start it is renewed before use.
    pub(super) async fn keep(&self, owner: Owner, first_sent: Instant) -> Leased {
        let lease = self.keeper.keep(owner, first_sent);
        if lease.is_half_spent() {
            let _ = self.keeper.renew(&lease).await;
        }
        lease
    }
}
