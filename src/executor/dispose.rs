//! What happens to the message itself: deleted, dead-lettered, sent afresh or left for later.

use std::time::Duration;

use super::{Disposition, Executor, Held, report};
use crate::app::Ended;
use crate::base::text::one_line;
use crate::base::{Error, ErrorKind, Result, Timestamp};
use crate::job::Reason;
use crate::ledger::transition::{bury_message, note_copy};
use crate::ledger::{Details, Ending, Record, State, Written};
use crate::message::limits::{MAX_BYTES, MAX_HIDDEN};
use crate::message::{Key, Marker, Message, RecordId, attribute};
use crate::queue::{Outgoing, send_all};

const HOOK_TIMEOUT: Duration = Duration::from_secs(10);

/// A message that dies without a job's record to say so.
pub(super) struct Casualty {
    reason: Reason,
    cause: String,
    job: String,
    key: Option<Key>,
}

impl Casualty {
    pub fn new(reason: Reason, cause: String) -> Self {
        Self { reason, cause, job: String::new(), key: None }
    }

    pub fn of(mut self, job: &str) -> Self {
        job.clone_into(&mut self.job);
        self
    }

    pub fn keyed(mut self, key: &Key) -> Self {
        self.key = Some(key.clone());
        self
    }
}

impl Executor {
    /// Ends the message, or else gives the time until which it must be hidden.
    pub(super) async fn dispose(
        &self,
        held: &Held,
        mut disposition: Disposition,
    ) -> Option<Timestamp> {
        loop {
            disposition = match disposition {
                Disposition::Delete => {
                    self.keeper.delete(held).await;
                    return None;
                }
                Disposition::Hide(until) => return Some(until),
                Disposition::Postpone(until) => Box::pin(self.postpone(held, until)).await,
                Disposition::DeadLetter(markers) => {
                    Box::pin(self.dead_letter(held, &markers)).await
                }
            };
        }
    }

    /// Hides the message or, before SQS's limits come near, sends a fresh one in its place.
    async fn postpone(&self, held: &Held, until: Timestamp) -> Disposition {
        let (source, now, successor) = (&held.source, self.now(), held.delivery.successor());
        // A new message would lose its place in a FIFO group.
        if source.queue.is_fifo() || successor.check(source.queue.max_bytes).is_err() {
            return self.hide_within_limits(held, until).await;
        }
        let next_look = until.min(now + MAX_HIDDEN);
        if !source.is_half_spent(&held.delivery, next_look) {
            return Disposition::Hide(next_look);
        }
        let delay = Some(now.until(until).min(source.queue.longest_delay()));
        match self
            .send(&source.queue.url, Outgoing { message: successor, delay, deduplication_id: None })
            .await
        {
            Ok(_) => Disposition::Delete,
            Err(error) => {
                tracing::warn!(%error, "could not send a waiting message afresh");
                self.hide_within_limits(held, until.min(self.now() + self.lease)).await
            }
        }
    }

    async fn hide_within_limits(&self, held: &Held, until: Timestamp) -> Disposition {
        match held.source.limit_reached(&held.delivery, until) {
            Some(limit) => self.bury(held, Casualty::new(Reason::Expired, limit)).await,
            None => Disposition::Hide(until),
        }
    }

    async fn dead_letter(&self, held: &Held, markers: &[Marker]) -> Disposition {
        for marker in markers {
            if let Err(error) = self.send_copy(held, marker).await {
                tracing::error!(%error, key = marker.key, "the dead-letter queue did not take a dead job; it will be tried again");
                return Disposition::Hide(self.now() + self.lease);
            }
        }
        Disposition::Delete
    }

    async fn send_copy(&self, held: &Held, marker: &Marker) -> Result<()> {
        let source = &held.source;
        let send = |message: Message| {
            self.send(
                &source.dead_letters_url,
                Outgoing::new(message, source.queue.is_fifo(), self.runtime().token()),
            )
        };
        let marked = marker.mark(&held.delivery.message);
        if marked.check(MAX_BYTES).is_ok() {
            match send(marked).await {
                // The dead-letter queue may take less than SQS's largest size.
                Err(error) if error.kind() == ErrorKind::Invalid => {}
                sent => return sent.map(drop),
            }
        }
        let mut unmarked = held.delivery.message.clone();
        unmarked.attributes.remove(attribute::DEAD);
        let copy_id = send(unmarked).await?;
        self.ledger().insist_on(&note_copy(marker, &copy_id, self.now())).await.map(drop)
    }

    async fn send(&self, url: &str, message: Outgoing) -> Result<String> {
        let sent = send_all(&*self.backend.queues, url, vec![message], self.runtime()).await.pop();
        sent.unwrap_or_else(|| Err(Error::unavailable("the message was not sent")))
    }

    /// Records the death of a message under a record of its own.
    pub(super) fn bury(
        &self,
        held: &Held,
        casualty: Casualty,
    ) -> impl Future<Output = Disposition> {
        // Boxed, so that the rare path does not enlarge every delivery's future.
        Box::pin(async move {
            let (message, queue) = (&held.delivery.message, &*held.source.name);
            let returned_from = Marker::of(message);
            let first_id =
                returned_from.as_ref().map_or(held.delivery.origin().0, |marker| &marker.key);
            let ending = Ending {
                job: casualty.job,
                key: casualty.key.unwrap_or_else(|| Key::new(first_id)).as_str().to_owned(),
                queue: queue.to_owned(),
                reason: casualty.reason,
                death: self.runtime().token(),
                error: one_line(&casualty.cause, 512),
                details: Details { build: self.build(), ..Details::default() },
                message: Ending::trimmed(message),
            };
            let earlier = returned_from.as_ref().filter(|marker| marker.record.is_message());
            let id = earlier.map_or_else(
                || RecordId::message(queue, held.delivery.origin().0),
                |marker| marker.record.clone(),
            );
            let write =
                bury_message(&id, &ending, earlier.map(|marker| &*marker.death), self.now());
            let found = match self.ledger().insist_on(&write).await {
                Ok(Written::Applied(_)) => Ok(None),
                Ok(Written::Refused(item)) => Record::read(&item.unwrap_or_default()).map(Some),
                Err(error) => Err(error),
            };
            match found.map(|found| {
                found
                    .filter(|record| record.token != ending.death)
                    .and_then(|record| record.marker())
            }) {
                Ok(Some(earlier_death)) => Disposition::DeadLetter(vec![earlier_death]),
                Ok(None) => {
                    self.announce(held, State::Dead, &ending, 0).await;
                    Disposition::DeadLetter(vec![ending.marker(&id, 0)])
                }
                Err(error) => {
                    tracing::error!(%error, "a message's death could not be recorded");
                    Disposition::Hide(self.now() + self.lease)
                }
            }
        })
    }

    /// Logs and counts a discard or a death that we recorded, and calls the app's hooks.
    pub(super) async fn announce(&self, held: &Held, state: State, ending: &Ending, attempts: u32) {
        report::ended(&held.delivery.id, state, ending, attempts);
        let hooks =
            if state == State::Dead { &self.registry.on_dead } else { &self.registry.on_discard };
        for hook in hooks.iter().cloned() {
            let ended = Ended {
                job: Some(ending.job.clone()).filter(|job| !job.is_empty()),
                key: ending.key.clone(),
                queue: ending.queue.clone(),
                reason: ending.reason,
                error: ending.error.clone(),
                attempts,
                body: held.delivery.message.body.clone(),
            };
            // The inner timeout cancels the hook; the outer one frees us from a hook that blocks.
            let call = self
                .runtime()
                .on_handlers(async move { tokio::time::timeout(HOOK_TIMEOUT, hook(ended)).await });
            if !matches!(tokio::time::timeout(HOOK_TIMEOUT, call).await, Ok(Ok(Ok(())))) {
                tracing::error!(
                    key = ending.key,
                    "an on_dead or on_discard hook panicked or timed out"
                );
            }
        }
    }

    pub(super) fn build(&self) -> Option<String> {
        self.registry.version.as_deref().map(|version| one_line(version, 128))
    }
}
