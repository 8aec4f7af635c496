//! Reading the index: its shards, merged newest first.

use std::collections::VecDeque;

use futures_util::future::try_join_all;

use super::{Filter, Inbox, Status, Watched};
use crate::base::{Error, Result, Timestamp};
use crate::job::Reason;
use crate::ledger::operator::{is_retried, retried_shard};
use crate::ledger::record::{DEATH, INBOX_SHARDS};
use crate::ledger::{Ending, Item, Query, State, field};
use crate::message::RecordId;

/// Pages start small, so that the first jobs come soon, and grow, so that the rest take few calls.
const FIRST_PAGE: u16 = 32;
const LARGEST_PAGE: u16 = 1024;

/// What the index says of a job. It may be out of date.
pub(super) struct Entry {
    pub id: RecordId,
    pub at: Timestamp,
    pub status: Status,
    pub death: String,
    pub job: String,
    pub key: String,
    pub reason: Reason,
    pub error: String,
}

impl Entry {
    pub fn read(item: &Item) -> Option<Self> {
        let text = |name| item.text(name).unwrap_or_default().to_owned();
        Some(Self {
            id: item.id(),
            at: item.time(field::AT)?,
            status: match State::of(item)? {
                _ if is_retried(item) => Status::Retried,
                State::Discarded => Status::Discarded,
                _ => Status::Dead,
            },
            death: item.text(DEATH)?.to_owned(),
            job: text("job"),
            key: text("key"),
            reason: Reason::from_code(item.text("reason")?),
            error: text("error"),
        })
    }
}

pub(super) struct Walk<'a> {
    inbox: &'a Inbox,
    shards: Vec<Shard>,
}

struct Shard {
    read: VecDeque<Entry>,
    next_page: Option<Query>,
}

impl Inbox {
    pub(super) fn queues_of(&self, filter: &Filter) -> Result<Vec<&Watched>> {
        match &filter.queue {
            Some(name) => Ok(vec![self.queue(name)?]),
            None => Ok(self.queues.iter().collect()),
        }
    }

    /// Every entry in the shards and the times that `filter` names, whether or not it matches.
    pub(super) fn walk(&self, filter: &Filter) -> Result<Walk<'_>> {
        let name = if filter.status == Status::Retried { retried_shard } else { Ending::shard };
        let mut shards = Vec::new();
        for queue in self.queues_of(filter)? {
            shards.extend((0..INBOX_SHARDS).map(|number| {
                let all = Query::all(name(&queue.info.name, number), FIRST_PAGE);
                let query = Query { times: filter.times(), ..all };
                let next_page = Some(query).filter(|query| !query.times.is_empty());
                Shard { read: VecDeque::new(), next_page }
            }));
        }
        Ok(Walk { inbox: self, shards })
    }
}

impl Walk<'_> {
    pub async fn next(&mut self) -> Result<Option<Entry>> {
        while self.shards.iter().any(|shard| shard.read.is_empty() && shard.next_page.is_some()) {
            if self.inbox.progress.is_stopped() {
                return Err(Error::unavailable("stopped while finding jobs"));
            }
            // Shards run out at about the same time, so one wait serves them all.
            let inbox = self.inbox;
            try_join_all(self.shards.iter_mut().map(|shard| shard.top_up(inbox))).await?;
        }
        let newest = self.shards.iter_mut().max_by_key(|shard| Some(shard.read.front()?.at));
        Ok(newest.and_then(|shard| shard.read.pop_front()))
    }

    pub async fn next_match(&mut self, filter: &Filter) -> Result<Option<Entry>> {
        loop {
            match self.next().await? {
                Some(entry) if !filter.admits(&entry) => {}
                found => return Ok(found),
            }
        }
    }
}

impl Shard {
    async fn top_up(&mut self, inbox: &Inbox) -> Result<()> {
        let is_low = |query: &mut Query| self.read.len() < usize::from(query.limit / 2);
        let Some(query) = self.next_page.take_if(is_low) else { return Ok(()) };
        let page = inbox.patiently(|| inbox.ledger.store.query(&query)).await?;
        self.read.extend(page.items.iter().filter_map(Entry::read));
        let limit = (query.limit * 4).min(LARGEST_PAGE);
        self.next_page = page.next.map(|after| Query { after: Some(after), limit, ..query });
        Ok(())
    }
}
