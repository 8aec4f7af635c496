//! Releases a line's parked messages at the pace at which its limit can take them.
//!
//! Each turn that a job has here releases the next. When turns stop, as after a crash, a look at the
//! limit and a trial release start them again.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::admission::next_start;
use crate::base::{Result, Timestamp, unless};
use crate::executor::{Backlog, Executor, Source};
use crate::ledger::record::LEASE_END;
use crate::ledger::{Line, Parked, field};
use crate::message::RecordId;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// While permits change hands by themselves, looking at them is a waste.
const PAUSE_BETWEEN_TURNS: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const RAREST_LOOK: Duration = Duration::from_secs(30);
const LARGEST_TRIAL: usize = 32;
const PERMITS_IN_A_LOOK: u32 = 4;
/// How long the index is expected to go on showing a message that has been released.
const INDEX_LAG: Duration = Duration::from_secs(1);
/// How many of the first in line a release chooses from.
const PAGE: usize = 100;
/// A full page serves this many more releases, for this long. Other workers will have taken a few.
const PAGE_USES: usize = 12;
const PAGE_LIFE: Duration = Duration::from_secs(15);

/// Tends each line of this queue from when it is found. It never returns.
pub(super) async fn tend_all(
    executor: &Arc<Executor>,
    source: &Arc<Source>,
    stop: &tokio_util::sync::CancellationToken,
) {
    loop {
        source.backlogs.found.notified().await;
        for backlog in source.backlogs.take_untended() {
            let tender = Tender {
                executor: executor.clone(),
                source: source.clone(),
                backlog,
                pause: FIRST_PAUSE,
                trial: 1,
                looked_at: Instant::now(),
                look_every: FIRST_PAUSE,
                released: Vec::new(),
                page: Vec::new(),
                paged_at: Instant::now(),
                has_rivals: false,
                has_tried: false,
                lingers_until: Timestamp::default(),
            };
            let stopped = stop.clone().cancelled_owned();
            executor.runtime().spawn(unless(stopped, tender.tend()).map(drop));
        }
    }
}

struct Tender {
    executor: Arc<Executor>,
    source: Arc<Source>,
    backlog: Arc<Backlog>,
    /// Until the next step, if no release is owed before.
    pause: Duration,
    /// How many to release when the limit is idle.
    trial: usize,
    looked_at: Instant,
    /// While jobs are having turns here.
    look_every: Duration,
    /// Those released lately, by whichever worker, and when we learned of that.
    released: Vec<(RecordId, Instant)>,
    /// What is left of the index's last page.
    page: Vec<RecordId>,
    paged_at: Instant,
    /// Whether another worker has been seen to release from this line.
    has_rivals: bool,
    has_tried: bool,
    /// Until then its entry is not worth reading again.
    lingers_until: Timestamp,
}

/// What a look at a limit finds.
enum Look {
    /// It will be worth another look after this long.
    Busy(Duration),
    /// About so many permits are free, these among them.
    Free(usize, Vec<u32>),
    Idle,
}

impl Tender {
    /// Returns once the line has long been empty.
    async fn tend(mut self) {
        loop {
            let is_owed = timeout(self.pause, self.backlog.owed.notified()).await.is_ok();
            let rests_until = self.backlog.state.lock().rests_until.take();
            sleep_until(rests_until.unwrap_or_else(Instant::now)).await;
            match self.take_a_step(is_owed).await {
                Ok(true) => return self.source.backlogs.forget(&self.backlog.name),
                Ok(false) => {}
                Err(error) => {
                    tracing::warn!(%error, "could not release jobs that are parked in a line");
                    sleep(FIRST_PAUSE).await;
                }
            }
        }
    }

    /// Releases what is owed, and looks at the limit if it is time to. Says whether the line has gone.
    async fn take_a_step(&mut self, is_owed: bool) -> Result<bool> {
        let (owed, lanes, permits, is_growing) = {
            let state = &mut *self.backlog.state.lock();
            if std::mem::take(&mut state.has_had_comers) {
                self.trial = 1;
            }
            let is_growing = state.joined_at.is_some_and(|at| at.elapsed() < FIRST_PAUSE);
            (
                std::mem::take(&mut state.releases_owed),
                std::mem::take(&mut state.lanes),
                state.permits,
                is_growing,
            )
        };
        self.pause =
            if is_owed || is_growing { FIRST_PAUSE } else { (self.pause * 2).min(LONGEST_PAUSE) };
        if owed > 0 {
            let has_turns = !lanes.is_empty();
            let has_released = self.release(owed, lanes).await?;
            if has_turns && has_released && self.backlog.state.lock().releases_owed == 0 {
                self.pause = PAUSE_BETWEEN_TURNS;
            }
            // Turns with one permit say nothing of the others.
            if permits < 2 || self.looked_at.elapsed() < self.look_every {
                return Ok(false);
            }
        }
        (self.looked_at, self.look_every) =
            (Instant::now(), (self.look_every * 2).min(RAREST_LOOK));
        match self.look().await? {
            Look::Busy(wait) => (self.pause, self.trial) = (self.pause.min(wait), 1),
            // One may just be changing hands.
            Look::Free(1, _) if owed > 0 => {}
            Look::Free(count, lanes) => {
                self.try_out(count, lanes).await?;
                self.look_every = FIRST_PAUSE;
            }
            Look::Idle => {
                let has_released = self.try_out(1, Vec::new()).await?;
                self.has_tried = true;
                return Ok(!has_released && self.pause == LONGEST_PAUSE && self.retire().await?);
            }
        }
        Ok(false)
    }

    /// Releases at least `count` to a limit with room. They may be paused, or wait at another limit, and
    /// so never take a turn. Then more follow soon, unless they may only be waiting to be received.
    async fn try_out(&mut self, count: usize, lanes: Vec<u32>) -> Result<bool> {
        let has_released = self.release(count.max(self.trial), lanes).await?;
        self.trial = if has_released { (self.trial * 2).min(LARGEST_TRIAL) } else { 1 };
        if has_released && self.source.has_room() {
            self.pause = FIRST_PAUSE;
        }
        Ok(has_released)
    }

    async fn look(&self) -> Result<Look> {
        let (store, runtime, name) =
            (&self.executor.services.ledger.store, self.executor.runtime(), &self.backlog.name);
        let (is_empty, contenders, permits) = {
            let state = self.backlog.state.lock();
            (state.is_empty, state.contenders, state.permits.max(1))
        };
        if contenders > 0 {
            return Ok(Look::Busy(LONGEST_PAUSE));
        } else if is_empty {
            return Ok(Look::Idle);
        } else if !name.0.starts_with("lock#") {
            // A deploy may have raised the limit, which only a trial would show.
            let next = store.read(name).await?.as_ref().and_then(next_start);
            let wait = next.filter(|_| self.has_tried).map(|next| runtime.now().until(next));
            let wait = wait.filter(|wait| !wait.is_zero());
            return Ok(wait.map_or(Look::Idle, |wait| Look::Busy(wait + FIRST_PAUSE)));
        }
        let (first, count) = (runtime.below(permits), permits.min(PERMITS_IN_A_LOOK));
        let mut free = Vec::new();
        for lane in (first..permits).chain(0..first).take(count as usize) {
            let permit = Line::permit(name, lane);
            if !self.executor.holds_permit(&permit)
                && store.read(&permit).await?.and_then(|it| it.time(LEASE_END))
                    < Some(runtime.now())
            {
                free.push(lane);
            }
        }
        Ok(match free.len() {
            0 => Look::Busy(LONGEST_PAUSE),
            _ if permits == 1 => Look::Idle,
            found => Look::Free(1 + (found - 1) * (permits / count) as usize, free),
        })
    }

    /// Releases `count` messages, one of them for each of `lanes` if it can. That spares the job tries
    /// for other permits, and workers that release at the same moment choose different messages.
    /// Says whether the line had anything in it.
    async fn release(&mut self, mut count: usize, mut lanes: Vec<u32>) -> Result<bool> {
        count = count.min(PAGE);
        let mut is_reused =
            self.page.len() > PAGE - PAGE_USES && self.paged_at.elapsed() < PAGE_LIFE;
        if !is_reused && !self.turn_the_page().await? {
            return Ok(false);
        }
        let (producer, permits) =
            (self.executor.services.producer.clone(), self.backlog.state.lock().permits);
        let lane_of = |id: &RecordId| Parked::record_in(id).map(|record| record.lane(permits));
        while count > 0 && !self.page.is_empty() {
            let pick = |turn: usize| {
                // Rivals will have chosen the longest waiting, unless the page is fresh.
                let from = if is_reused && self.has_rivals {
                    self.executor.runtime().below(self.page.len() as u32) as usize
                } else {
                    0
                };
                let mut positions = (from..self.page.len()).chain(0..from);
                let in_lane = lanes
                    .get(turn)
                    .and_then(|lane| positions.find(|at| lane_of(&self.page[*at]) == Some(*lane)));
                (!self.page.is_empty()).then(|| self.page.remove(in_lane.unwrap_or(from)))
            };
            let chosen = Vec::from_iter((0..count).map_while(pick));
            self.released.extend(chosen.iter().map(|id| (id.clone(), Instant::now())));
            // Any that another worker has released are made up for with the next.
            count -= producer.wake_by_id(&self.source.name, &chosen, Duration::ZERO).await?;
            lanes.truncate(count);
            self.has_rivals |= count > 0 && is_reused;
            if count > 0 && std::mem::take(&mut is_reused) && !self.turn_the_page().await? {
                return Ok(false);
            }
        }
        let mut state = self.backlog.state.lock();
        state.releases_owed += count;
        state.is_drained = self.page.is_empty() && state.joined_at < Some(self.paged_at);
        Ok(true)
    }

    /// Says whether the line has anything in it, or may have that the index does not show yet.
    async fn turn_the_page(&mut self) -> Result<bool> {
        self.released.retain(|(_, at)| at.elapsed() < INDEX_LAG);
        let (producer, wanted) = (&self.executor.services.producer, PAGE + self.released.len());
        self.page = producer.first_in_line(&self.source.name, &self.backlog.name, wanted).await?;
        let mut state = self.backlog.state.lock();
        state.is_empty =
            self.page.is_empty() && state.joined_at.is_none_or(|at| at.elapsed() > INDEX_LAG);
        self.page.retain(|id| self.released.iter().all(|(released, _)| released != id));
        self.page.truncate(PAGE);
        state.is_drained = self.page.is_empty();
        self.paged_at = Instant::now();
        Ok(!state.is_empty)
    }

    /// Removes an empty line's entry if it has lingered long enough, and says whether it has gone.
    async fn retire(&mut self) -> Result<bool> {
        if self.lingers_until >= self.executor.runtime().now() {
            return Ok(false);
        }
        let (ledger, queue, name) =
            (&self.executor.services.ledger, &self.source.name, &self.backlog.name);
        let entry = ledger.store.read(&RecordId(Line::shard(queue, name))).await?;
        let touched: Option<Timestamp> = entry.and_then(|entry| entry.time(field::AT));
        let Some(touched) = touched else { return Ok(true) };
        self.lingers_until = Line::lingers_until(touched);
        if self.lingers_until < self.executor.runtime().now() {
            ledger.write(Line::retire(queue, name, touched)).await?;
        }
        Ok(false)
    }
}
