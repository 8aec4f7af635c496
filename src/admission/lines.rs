//! Who is waiting at each obstacle. Jobs go by when they became due, so one that moves from line to
//! line, or steps aside and comes back, loses nothing by it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::Notify;

use super::Obstacle;
use crate::base::Timestamp;

/// The lowest goes first: jobs that are claimed already, then the longest due, then by order of arrival.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    pub is_unclaimed: bool,
    pub due_at_millis: i64,
    pub arrival: u64,
}

impl Rank {
    pub const NEWCOMER: Self =
        Self { is_unclaimed: true, due_at_millis: i64::MAX, arrival: u64::MAX };
}

#[derive(Default)]
pub(super) struct Lines {
    lines: BTreeMap<Obstacle, BTreeMap<Rank, Arc<Notify>>>,
    arrivals: u64,
}

impl Lines {
    pub fn next_rank(&mut self, is_claimed: bool, due_at: Timestamp) -> Rank {
        self.arrivals += 1;
        Rank { is_unclaimed: !is_claimed, due_at_millis: due_at.millis(), arrival: self.arrivals }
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
