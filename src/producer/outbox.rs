//! Jobs that are sent if, and only if, a DynamoDB transaction commits.

use std::sync::Arc;

use aws_sdk_dynamodb::types::{Put, TransactWriteItem};
use futures_util::future::join_all;

use super::{Enqueue, Producer, Ready, lanes};
use crate::base::{Error, Result};
use crate::ledger::{FORMAT_VERSION, Item, Query, Write, field};
use crate::message::RecordId;
use crate::queue::QueueInfo;

const SHARDS: u8 = 4;
/// A page's entries are read and removed all at once, each on a connection of its own.
const PAGE: u16 = 20;
/// Written as JSON a message can double, and an item holds 400 KB.
const MAX_MESSAGE_BYTES: usize = 190 * 1024;
const MESSAGE: &str = "message";

fn shard(queue: &str, number: u8) -> String {
    format!("outbox#{queue}#{number}")
}

impl Producer {
    /// An item to add to your own `TransactWriteItems`. If that commits, a relay sends the job.
    ///
    /// The item goes in the ledger's table. Jobs are not relayed in any promised order.
    /// See [`App::relay_outbox`](crate::App::relay_outbox) and [`Producer::relay_outbox`].
    pub async fn outbox_item(&self, job: impl Into<Enqueue>) -> Result<TransactWriteItem> {
        let (job, table) = (job.into(), self.0.backend.store()?.table());
        let queue = self.open_named(&job.queue).await?;
        let ready = self
            .prepare(job, queue, MAX_MESSAGE_BYTES)
            .await
            .map_err(|error| error.context("for the outbox"))?;
        let id = RecordId::of("outbox", &ready.queue.name, &ready.unique);
        // It has no TTL: an entry stays until it has been sent.
        let entry = Write::put(&id)
            .set(field::SHARD, shard(&ready.queue.name, id.shard(SHARDS)))
            .set(field::AT, self.0.runtime.now())
            .set_json(MESSAGE, &ready.message);
        let put = Put::builder().table_name(table).set_item(Some(entry.item())).build();
        Ok(TransactWriteItem::builder()
            .put(put.map_err(|error| Error::invalid(error.to_string()))?)
            .build())
    }

    /// Sends what is in the outbox for this producer's queues, and says how many jobs that was.
    ///
    /// Any number of relays may run at once: a job that two of them send still runs once.
    /// After an error, what was not sent stays for the next call.
    pub async fn relay_outbox(&self) -> Result<usize> {
        let shards =
            self.0.routes.0.iter().flat_map(|route| (0..SHARDS).map(move |number| (route, number)));
        let relays: Vec<_> = shards
            .map(|(route, number)| async move {
                self.relay_shard(self.open(&route.address).await?, number).await
            })
            .collect();
        join_all(relays).await.into_iter().sum()
    }

    async fn relay_shard(&self, queue: Arc<QueueInfo>, number: u8) -> Result<usize> {
        let store = self.0.backend.store()?;
        let mut query = Query::all(shard(&queue.name, number), PAGE);
        // One entry that cannot be sent must not hold up those behind it.
        let (mut sent, mut first_error) = (0, None);
        loop {
            let page = store.query(&query).await?;
            let ids: Vec<_> = page.items.iter().rev().map(Item::id).collect();
            let mut entries = Vec::new();
            for read in join_all(ids.iter().map(|id| store.read(id))).await {
                // The index may still list what another relay has sent.
                match read.and_then(|item| item.map(|item| read_entry(&item, &queue)).transpose()) {
                    Ok(entry) => entries.extend(entry),
                    Err(error) => drop(first_error.get_or_insert(error)),
                }
            }
            let results =
                join_all(lanes(entries).into_iter().map(|lane| self.send_lane(lane))).await;
            let removals = results.into_iter().flatten().map(|(id, result)| async move {
                result.map_err(|error| error.context(format_args!("cannot send `{id}`")))?;
                store.write(&Write::delete(&id)).await
            });
            for removal in join_all(removals.collect::<Vec<_>>()).await {
                match removal {
                    Ok(_) => sent += 1,
                    Err(error) => drop(first_error.get_or_insert(error)),
                }
            }
            query.after = page.next;
            if query.after.is_none() {
                return first_error.map_or(Ok(sent), Err);
            }
        }
    }
}

fn read_entry(item: &Item, queue: &Arc<QueueInfo>) -> Result<(RecordId, Ready)> {
    let id = item.id();
    let message =
        item.json(MESSAGE).filter(|_| item.number(field::VERSION) == Some(FORMAT_VERSION));
    let message = message.ok_or_else(|| {
        Error::invalid(format!("cannot read `{id}`; a later release may have written it"))
    })?;
    let unique = id.idempotency_key(None);
    Ok((id, Ready { queue: queue.clone(), message, unique }))
}
