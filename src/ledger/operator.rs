//! The transitions that a person asks for. Pure, like those of workers.

use super::item::{Item, Write, field};
use super::record::{
    DEATH, Ending, HASH, INBOX_SHARDS, REOPEN, Record, STEP_DONE, TOKEN, UNFINISHED_TTL,
};
use super::transition::unchanged;
use crate::base::Timestamp;
use crate::message::RecordId;

const RETRIED: &str = "retried#";

/// Where a death is listed from the sending of its replay until a worker reopens it.
pub(crate) fn retried_shard(queue: &str, number: u8) -> String {
    format!("{RETRIED}{queue}#{number}")
}

pub(crate) fn is_retried(item: &Item) -> bool {
    item.text(field::SHARD).is_some_and(|shard| shard.starts_with(RETRIED))
}

/// Follows the send. The record stays dead and whole, so a replay that is lost can be sent again.
pub(crate) fn mark_retried(record: &Record, ending: &Ending, now: Timestamp) -> Write {
    Write::update(&record.id)
        .set(field::SHARD, retried_shard(&ending.queue, record.id.shard(INBOX_SHARDS)))
        .expire_at(record.expires.max(now + UNFINISHED_TTL))
        .when_is(DEATH, &*ending.death)
}

/// For a death whose replay came back without reaching a handler.
pub(crate) fn unmark_retried(id: &RecordId, queue: &str, death: &str) -> Write {
    Write::update(id)
        .set(field::SHARD, Ending::shard(queue, id.shard(INBOX_SHARDS)))
        .when_is(DEATH, death)
}

/// Precedes the send of a replay that has no room for a marker.
pub(crate) fn allow_unmarked_replay(id: &RecordId, death: &str) -> Write {
    Write::update(id).set(REOPEN, 1_i64).when_is(DEATH, death)
}

/// It takes a new `death`, so that no copy of the old payload can reopen the job.
pub(crate) fn correct_payload(record: &Record, queue: &str, body: &str, death: &str) -> Write {
    let write = Write::update(&record.id)
        .set("body", body)
        .set(DEATH, death)
        .set(TOKEN, death)
        .set(field::SHARD, Ending::shard(queue, record.id.shard(INBOX_SHARDS)))
        .remove([HASH, REOPEN]);
    unchanged(write, record)
}

pub(crate) fn finish_step(record: &Record, name: &str, result: &str) -> Write {
    unchanged(Write::update(&record.id).set(format!("{STEP_DONE}{name}"), result), record)
}

pub(crate) fn forget(record: &Record) -> Write {
    unchanged(Write::delete(&record.id), record)
}
