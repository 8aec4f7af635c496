//! Recording how an attempt ended. The ledger always comes before SQS.

use std::time::Duration;

use super::attempt::Stop;
use super::claim::Claim;
use super::decode::Task;
use super::gate::Pass;
use super::{Disposition, Executor, report};
use crate::app::Handover;
use crate::base::text::{clip, contain, one_line};
use crate::base::{Backoff, ErrorKind, Result, Timestamp};
use crate::job::{ConditionFailed, JobError, Reason, Ruling, Tally, Verdict};
use crate::ledger::record::UNFINISHED_TTL;
use crate::ledger::transition::standing;
use crate::ledger::{Committed, Details, Ending, Record, State, Written};

/// DynamoDB's limit on a transaction, less our own write.
const MAX_USER_WRITES: usize = 99;
const ERRORS_KEPT: usize = 3;

/// A job's record as this attempt will leave it.
struct Settlement<'a> {
    task: &'a Task<'a>,
    claim: &'a Claim<'a>,
    tally: Tally,
    errors: Vec<String>,
}

/// An error in the forms that are stored.
struct Cause {
    chain: Vec<String>,
    backtrace: Option<String>,
}

impl Cause {
    fn summary(&self, limit: usize) -> String {
        one_line(&self.chain.join(": "), limit)
    }
}

impl Executor {
    pub(super) async fn settle(
        &self,
        task: &Task<'_>,
        claim: &Claim<'_>,
        stop: Stop,
        pass: &mut Pass<'_>,
    ) -> Disposition {
        let mut settlement =
            Settlement { task, claim, tally: claim.tally.clone(), errors: claim.errors.clone() };
        if let Some(ticket) = pass.ticket.take_if(|_| matches!(stop, Stop::Succeeded(_))) {
            ticket.succeeded();
        }
        let settled = match stop {
            Stop::Succeeded(handover) => match self.record_done(&settlement, handover).await {
                Ok(written) => self.confirm(&settlement, State::Done, written).map(|()| {
                    report::done(task);
                    Disposition::Delete
                }),
                Err(error) => self.fail(settlement, error, pass).await,
            },
            Stop::Failed(error) => self.fail(settlement, error, pass).await,
            Stop::Cancelled => self.release(settlement, Duration::ZERO).await,
            Stop::Barred(reason, cause) => {
                settlement.tally.starts = settlement.tally.starts.saturating_sub(1);
                let chain =
                    std::iter::once(cause).chain(settlement.errors.last().cloned()).collect();
                self.end(settlement, State::Dead, reason, Cause { chain, backtrace: None }).await
            }
        };
        settled.unwrap_or_else(|instead| instead)
    }

    /// Fails only when the handler's own writes are at fault, which is a failure of the job.
    async fn record_done(
        &self,
        settlement: &Settlement<'_>,
        handover: Handover,
    ) -> Result<Result<Written>, JobError> {
        let remember_for = settlement.task.job.spec.policy.remember_for;
        let done = || {
            settlement.claim.lease.owner.done(handover.result.as_deref(), self.now(), remember_for)
        };
        if handover.writes.is_empty() {
            return Ok(self.ledger().insist(|| self.ledger().write(done())).await);
        }
        if handover.writes.len() > MAX_USER_WRITES {
            let count = handover.writes.len();
            return Err(JobError::dead(format!(
                "the job commits {count} writes, over the limit of {MAX_USER_WRITES}"
            )));
        }
        let commit = || async {
            match self.ledger().store.commit(&done(), &handover.writes).await {
                Err(error) if error.kind() == ErrorKind::Unavailable => Err(error),
                // A missing table or permission is the user's, not an outage of the ledger.
                answer => Ok(answer),
            }
        };
        let mut backoff = Backoff::default();
        loop {
            match self.ledger().insist(commit).await?? {
                Committed::Ours(written) => return Ok(Ok(written)),
                Committed::TheirsRefused(index) => return Err(ConditionFailed(index).into()),
                Committed::Conflict => backoff.pause(self.runtime()).await,
            }
        }
    }

    async fn fail(
        &self,
        mut settlement: Settlement<'_>,
        error: JobError,
        pass: &mut Pass<'_>,
    ) -> Result<Disposition, Disposition> {
        let task = settlement.task;
        let (policy, held) = (&task.job.spec.policy, task.held);
        let verdict = policy.classify(&error);
        // An error's own `Display` is users' code too.
        let mut cause = Cause {
            chain: contain(|| error.chain()).unwrap_or_else(|panic| vec![panic]),
            backtrace: None,
        };
        if !matches!(verdict, Verdict::Snooze(_)) {
            settlement.errors.push(cause.summary(140));
            settlement.errors.drain(..settlement.errors.len().saturating_sub(ERRORS_KEPT));
        }
        if let Some(wait) = self.tell_the_gate(task, &verdict, pass).await {
            return self.release(settlement, wait).await;
        }
        let now = self.now();
        let (state, reason) = match policy.rule(
            &verdict,
            &error,
            &mut settlement.tally,
            now,
            self.runtime().fraction(),
        ) {
            ruling @ (Ruling::Retry(delay) | Ruling::Snooze(delay)) => {
                // A long wait may have its message sent afresh, which must not let snoozes go on for ever.
                let is_endless = ruling == Ruling::Snooze(delay)
                    && now + delay > settlement.tally.since + held.source.queue.retention;
                match held
                    .source
                    .limit_reached(&held.delivery, now + delay)
                    .or(is_endless.then(|| held.source.past_retention()))
                {
                    None => {
                        self.record_wait(&settlement, now + delay).await?;
                        report::waiting(task, ruling, delay, &cause.summary(1024));
                        return Ok(Disposition::Hide(now + delay));
                    }
                    Some(limit) => cause.chain.insert(0, limit),
                }
                (State::Dead, Reason::Expired)
            }
            Ruling::Discard if Ending::can_hold(&held.delivery.message) => {
                (State::Discarded, Reason::Permanent)
            }
            Ruling::Discard => (State::Dead, Reason::Permanent),
            Ruling::Dead(reason) => (State::Dead, reason),
        };
        cause.backtrace = error.backtrace();
        self.end(settlement, state, reason, cause).await
    }

    /// Gives the wait if the breaker puts the failure down to an outage.
    async fn tell_the_gate(
        &self,
        task: &Task<'_>,
        verdict: &Verdict,
        pass: &mut Pass<'_>,
    ) -> Option<Duration> {
        match (verdict, pass.ticket.take()) {
            (Verdict::Transient { retry_after, .. }, ticket) => {
                let excused = ticket.and_then(|ticket| ticket.failed(&task.id));
                if let (Some(limiter), Some(wait)) =
                    (&self.gates[task.position].limiter, retry_after)
                {
                    limiter.hold(*wait, &self.services).await;
                }
                excused.map(|wait| wait.max(retry_after.unwrap_or_default()))
            }
            (Verdict::Permanent, Some(ticket)) => {
                ticket.succeeded();
                None
            }
            _ => None,
        }
    }

    /// Gives the job back, as if it had not started.
    async fn release(
        &self,
        mut settlement: Settlement<'_>,
        wait: Duration,
    ) -> Result<Disposition, Disposition> {
        settlement.tally.starts = settlement.tally.starts.saturating_sub(1);
        let not_before = self.now() + wait;
        self.record_wait(&settlement, not_before).await?;
        report::released(settlement.task);
        Ok(Disposition::Postpone(not_before))
    }

    async fn record_wait(
        &self,
        settlement: &Settlement<'_>,
        not_before: Timestamp,
    ) -> Result<(), Disposition> {
        let write =
            settlement.claim.lease.owner.wait(&settlement.tally, &settlement.errors, not_before);
        self.confirm(settlement, State::Waiting, self.ledger().insist_on(&write).await)
    }

    async fn end(
        &self,
        settlement: Settlement<'_>,
        state: State,
        reason: Reason,
        cause: Cause,
    ) -> Result<Disposition, Disposition> {
        let Settlement { task, claim, tally, errors } = &settlement;
        let policy = &task.job.spec.policy;
        let ending = Ending {
            job: task.job.spec.name.to_string(),
            key: task.key.as_str().to_owned(),
            queue: task.held.source.name.to_string(),
            reason,
            death: self.runtime().token(),
            error: cause.summary(512),
            details: Details {
                chain: cause.chain.into_iter().take(8).map(|link| clip(link, 1024)).collect(),
                backtrace: cause.backtrace.map(|backtrace| clip(backtrace, 12 * 1024)),
                build: self.build(),
                downstream_key_expires: policy
                    .downstream_key_lifetime
                    .map(|lifetime| tally.first_due + lifetime),
            },
            message: Ending::trimmed(&task.held.delivery.message),
        };
        let keep = if state == State::Dead {
            UNFINISHED_TTL.max(policy.remember_for)
        } else {
            policy.remember_for
        };
        let write = claim.lease.owner.end(state, tally, errors, &ending, self.now(), keep);
        self.confirm(&settlement, state, self.ledger().insist_on(&write).await)?;
        self.announce(task.held, state, &ending, tally.attempts()).await;
        Ok(match state {
            State::Dead => Disposition::DeadLetter(vec![ending.marker(&task.id, tally.attempts())]),
            _ => Disposition::Delete,
        })
    }

    /// Whether the record is as we meant to leave it. If not, the message follows the record as it is.
    fn confirm(
        &self,
        settlement: &Settlement<'_>,
        meant: State,
        written: Result<Written>,
    ) -> Result<(), Disposition> {
        let found = match written {
            Ok(Written::Applied(_)) => return Ok(()),
            Ok(Written::Refused(item)) => item.as_ref().map(Record::read).transpose(),
            Err(error) => Err(error),
        };
        match found {
            // Our own write, whose reply was lost.
            Ok(Some(record))
                if record.token == settlement.claim.lease.owner.token && record.state == meant =>
            {
                Ok(())
            }
            Ok(record) => {
                report::lost_lease(settlement.task);
                Err(record
                    .map_or(Disposition::Postpone(self.now()), |record| standing(&record).into()))
            }
            Err(error) => {
                tracing::error!(%error, "the job's outcome could not be recorded");
                Err(Disposition::Postpone(self.now() + self.lease))
            }
        }
    }
}
