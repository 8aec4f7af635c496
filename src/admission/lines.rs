//! Who is waiting at each obstacle. Jobs go by when they came to this worker, so one that moves from
//! line to line loses nothing by it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::sync::Notify;

use super::Obstacle;
use crate::message::RecordId;

/// The most jobs that can come back and pass a newcomer.
const MOST_KEPT_PLACES: usize = 32;

/// The lowest goes first: jobs that are claimed already, then by order of arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub is_unclaimed: bool,
    pub first_arrival: u64,
    pub arrival: u64,
}

impl Rank {
    pub const NEWCOMER: Self =
        Self { is_unclaimed: true, first_arrival: u64::MAX, arrival: u64::MAX };
}

#[derive(Default)]
pub(super) struct Lines {
    lines: BTreeMap<Obstacle, BTreeMap<Rank, Arc<Notify>>>,
    arrivals: u64,
    kept_places: VecDeque<(RecordId, u64)>,
}

impl Lines {
    pub fn next_rank(&mut self, is_claimed: bool, job: &RecordId) -> Rank {
        self.arrivals += 1;
        let kept = self.kept_places.iter().find(|(id, _)| id == job);
        let first_arrival = kept.map_or(self.arrivals, |(_, arrival)| *arrival);
        Rank { is_unclaimed: !is_claimed, first_arrival, arrival: self.arrivals }
    }

    /// The job will have this place if it leaves and comes back.
    pub fn keep_place(&mut self, job: &RecordId, rank: Rank) {
        self.forget_place(job);
        self.kept_places.truncate(MOST_KEPT_PLACES - 1);
        self.kept_places.push_front((job.clone(), rank.first_arrival));
    }

    pub fn forget_place(&mut self, job: &RecordId) {
        self.kept_places.retain(|(id, _)| id != job);
    }

    pub fn length(&self, at: &Obstacle) -> usize {
        self.lines.get(at).map_or(0, BTreeMap::len)
    }

    pub fn obstacles(&self) -> impl Iterator<Item = &Obstacle> {
        self.lines.keys()
    }

    pub fn has_one_ahead(&self, of: Rank, at: &Obstacle) -> bool {
        self.lines.get(at).and_then(BTreeMap::first_key_value).is_some_and(|(first, _)| *first < of)
    }

    pub fn join(&mut self, at: Obstacle, rank: Rank, wake: Arc<Notify>) {
        self.lines.entry(at).or_default().insert(rank, wake);
    }

    pub fn leave(&mut self, at: &Obstacle, rank: Rank) {
        let Some(line) = self.lines.get_mut(at) else { return };
        line.remove(&rank);
        match line.first_key_value() {
            Some((_, first)) => first.notify_one(),
            None => drop(self.lines.remove(at)),
        }
    }

    /// Has the first of each line decide again.
    pub fn wake_fronts(&self) {
        self.lines
            .values()
            .filter_map(BTreeMap::first_key_value)
            .for_each(|(_, it)| it.notify_one());
    }
}
