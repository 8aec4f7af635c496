//! What one worker knows of the lines in which a queue's messages are parked, behind a limit. Each
//! job that has its turn here earns the line's next message its release.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::base::FAR_FUTURE;
use crate::ledger::Line;
use crate::message::RecordId;

/// A line is long once this many jobs have been turned away from it with no pause between them.
const LONG_LINE: u32 = 20;
const PAUSE: Duration = Duration::from_secs(10);
/// A job that has come back this often has waited long enough in SQS.
const RECEIVES_BEFORE_PARKING: u32 = 6;
/// After a turn this short, the time that a release takes would leave a rate limit idle.
const QUICK_TURN: Duration = Duration::from_millis(1500);
/// Releases are gathered into this many while other jobs are waiting here.
const RELEASE_BATCH: usize = 5;
/// How long before a slow limit's next start its job is released.
const RELEASE_TAKES: Duration = Duration::from_millis(500);
/// Now and then a turn earns two releases, in case a permit is idle. After a job has found them all
/// taken the next such turn is this far off, and each after it half as far.
const TURNS_BETWEEN_EXTRAS: u32 = 32;
/// For this long after a job with no rate limit joins a permit's line, those with one are moved out of
/// its way. That takes several times the requests.
const HURRY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Backlogs {
    lines: Mutex<Lines>,
    /// Tells the worker that there is a line with nothing tending it.
    pub found: Notify,
}

#[derive(Default)]
struct Lines {
    known: BTreeMap<RecordId, Arc<Backlog>>,
    untended: Vec<Arc<Backlog>>,
    /// For the others: how many jobs have been turned away, since `counted_since`.
    turned_away: BTreeMap<RecordId, u32>,
    counted_since: Option<Instant>,
    /// The kinds of job that have begun or ended a snooze, a sleep or a wait here. Only their records are
    /// worth a read, to tell one that has woken from one that a line has released.
    have_waited: BTreeSet<usize>,
}

pub(crate) struct Backlog {
    /// The lock's or the rate limit's.
    pub name: RecordId,
    pub state: Mutex<State>,
    /// Tells what tends the line that releases are owed.
    pub owed: Notify,
}

#[derive(Default)]
pub(crate) struct State {
    /// Jobs here that are waiting for their turn under the rate limit.
    pub contenders: usize,
    pub releases_owed: usize,
    /// The permits that have come free for some of those releases.
    pub lanes: Vec<u32>,
    /// How many permits the limit has, as far as is known here.
    pub permits: u32,
    turns_since_extra: u32,
    turns_between_extras: u32,
    /// A job that is released sooner would only be turned away.
    pub rests_until: Option<Instant>,
    /// Whether any job has come here for its turn since this was last cleared.
    pub has_had_comers: bool,
    pub is_empty: bool,
    /// Whether all that the index shows has been released. It may not be empty, since the index lags.
    pub is_drained: bool,
    /// When this worker last parked a message in it.
    pub joined_at: Option<Instant>,
    /// The same, for a job that has no rate limit.
    pub unpaced_joined_at: Option<Instant>,
    /// When this worker last made sure that the line has its entry in the ledger.
    pub touched_at: Option<Instant>,
}

/// One job's presence at its rate limits. Dropping it says that it has had its turn.
pub(super) struct Contender {
    /// Each with the time between its starts if it is for one key, since no job waits long at those.
    backlogs: Vec<(Arc<Backlog>, Duration)>,
    came_at: Instant,
    pub is_turned_away: bool,
}

impl Backlogs {
    /// The line, which from now on is tended.
    pub fn know(&self, name: &RecordId) -> Arc<Backlog> {
        let Lines { known, untended, .. } = &mut *self.lines.lock();
        let backlog = known.entry(name.clone()).or_insert_with(|| {
            let state = State { turns_between_extras: TURNS_BETWEEN_EXTRAS, ..State::default() };
            let (name, state, owed) = (name.clone(), Mutex::new(state), Notify::new());
            let backlog = Arc::new(Backlog { name, state, owed });
            untended.push(backlog.clone());
            self.found.notify_one();
            backlog
        });
        backlog.clone()
    }

    pub fn take_untended(&self) -> Vec<Arc<Backlog>> {
        std::mem::take(&mut self.lines.lock().untended)
    }

    pub fn forget(&self, name: &RecordId) {
        self.lines.lock().known.remove(name);
    }

    /// Counts a job that could not have its turn, and says whether the line is long enough to park in.
    pub(super) fn is_long(&self, name: &RecordId, receives: u32) -> bool {
        let mut lines = self.lines.lock();
        if lines.counted_since.is_none_or(|since| since.elapsed() > PAUSE) {
            (lines.turned_away, lines.counted_since) = (BTreeMap::new(), Some(Instant::now()));
        }
        let has_a_backlog = lines.known.get(name).is_some_and(|it| !it.state.lock().is_empty);
        let turned_away = lines.turned_away.entry(name.clone()).or_default();
        *turned_away += 1;
        has_a_backlog || *turned_away >= LONG_LINE || receives >= RECEIVES_BEFORE_PARKING
    }

    pub(super) fn note_a_wait(&self, job: usize) {
        self.lines.lock().have_waited.insert(job);
    }

    pub(super) fn has_waited(&self, job: usize) -> bool {
        self.lines.lock().have_waited.contains(&job)
    }

    fn find(&self, name: &RecordId) -> Option<Arc<Backlog>> {
        self.lines.lock().known.get(name).cloned()
    }

    pub(super) fn has_a_line(&self, name: &RecordId) -> bool {
        self.find(name).is_some_and(|backlog| !backlog.state.lock().is_empty)
    }

    pub(super) fn is_drained(&self, name: &RecordId) -> bool {
        self.find(name).is_some_and(|backlog| backlog.state.lock().is_drained)
    }

    pub(super) fn has_an_unpaced_job(&self, name: &RecordId) -> bool {
        let joined_at = self.find(name).and_then(|backlog| backlog.state.lock().unpaced_joined_at);
        joined_at.is_some_and(|at| at.elapsed() < HURRY)
    }

    /// A job has had its turn with this permit. `is_awaited` if another is waiting for it here.
    pub(super) fn pass_on(&self, name: &RecordId, lane: u32, permits: u32, is_awaited: bool) {
        let Some(backlog) = self.find(name) else { return };
        let mut state = backlog.state.lock();
        (state.permits, state.has_had_comers) = (permits, true);
        state.turns_since_extra += u32::from(!is_awaited);
        let has_extra = !is_awaited && state.turns_since_extra > state.turns_between_extras;
        if has_extra {
            (state.turns_since_extra, state.turns_between_extras) =
                (0, state.turns_between_extras / 2);
        }
        state.releases_owed += 1 + usize::from(has_extra);
        state.lanes.push(lane);
        backlog.owed.notify_one();
    }

    /// A job has found all of the limit's permits taken.
    pub(super) fn found_full(&self, name: &RecordId) {
        let Some(backlog) = self.find(name) else { return };
        let mut state = backlog.state.lock();
        (state.turns_since_extra, state.turns_between_extras) = (0, TURNS_BETWEEN_EXTRAS);
        state.has_had_comers = true;
    }

    /// `limits` is asked only if there is any line.
    pub(super) fn contend<Limits: Iterator<Item = (RecordId, Duration)>>(
        &self,
        limits: impl FnOnce() -> Limits,
    ) -> Option<Contender> {
        (!self.lines.lock().known.is_empty()).then_some(())?;
        let known = |(name, spacing)| Some((self.find(&name)?, spacing));
        let backlogs: Vec<_> = limits().filter_map(known).collect();
        for mut state in backlogs.iter().map(|(backlog, _)| backlog.state.lock()) {
            (state.contenders, state.has_had_comers) = (state.contenders + 1, true);
        }
        Some(Contender { backlogs, came_at: Instant::now(), is_turned_away: false })
    }
}

impl State {
    pub fn needs_touch(&self) -> bool {
        self.touched_at.is_none_or(|at| at.elapsed() > Line::TOUCH_INTERVAL)
    }
}

impl Contender {
    /// The job is using its starts.
    pub fn start(self) {
        for (backlog, spacing) in &self.backlogs {
            let rest = spacing.checked_sub(RELEASE_TAKES);
            backlog.state.lock().rests_until =
                rest.map(|rest| Instant::now() + rest.min(FAR_FUTURE));
        }
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        for (backlog, spacing) in &self.backlogs {
            let mut state = backlog.state.lock();
            state.contenders -= 1;
            let is_last = state.contenders == 0;
            if !self.is_turned_away && !state.is_empty {
                let is_quick = *spacing < RELEASE_TAKES && self.came_at.elapsed() < QUICK_TURN;
                state.releases_owed += 1 + usize::from(is_last && is_quick);
            }
            if state.releases_owed >= if is_last { 1 } else { RELEASE_BATCH } {
                backlog.owed.notify_one();
            }
        }
    }
}
