//! The workers, and whatever restarts them.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::jobs;
use super::network::Network;
use super::world::{LEASE, MAX_SKEW, World};
use crate::base::{Clock, Runtime, unless};
use crate::settings::{Backend, Settings};
use crate::testing::Process;
use crate::worker::Shift;

/// One run of one worker process.
pub(super) struct Machine {
    pub name: String,
    pub world: Arc<World>,
    process: Process,
    runtime: Arc<Runtime>,
    thaws_at: Mutex<Option<Instant>>,
}

impl Machine {
    fn boot(world: &Arc<World>, name: String) -> Arc<Self> {
        let (process, skewed) =
            (Process::default(), Clock::starting_at(world.clock.now() + world.up_to(MAX_SKEW)));
        let runtime = process.runtime(skewed, world.number());
        Arc::new(Self { name, world: world.clone(), process, runtime, thaws_at: Mutex::default() })
    }

    pub fn kill(&self) {
        if !self.process.is_dead() {
            self.world.count("kill");
            self.world.log(format!("{} is killed", self.name));
            self.process.kill();
        }
    }

    pub fn freeze(self: &Arc<Self>) {
        if !self.is_excused() {
            let (machine, duration) = (self.clone(), self.world.up_to(LEASE * 3));
            self.world.count("freeze");
            self.world.log(format!("{} freezes for {duration:?}", self.name));
            *self.thaws_at.lock() = Some(Instant::now() + duration);
            tokio::spawn(async move { machine.process.freeze_for(duration).await });
        }
    }

    /// The honest limit: a process that is frozen, or is just waking, cannot stop its handlers.
    pub fn is_excused(&self) -> bool {
        let just_waking = |thaw: Instant| Instant::now() <= thaw + Duration::from_millis(1);
        self.process.is_dead() || self.thaws_at.lock().is_some_and(just_waking)
    }

    fn backend(self: &Arc<Self>) -> Backend {
        let network = Arc::new(Network(self.clone()));
        Backend { queues: network.clone(), store: Some(network), payloads: None }
    }

    fn settings(&self) -> Settings {
        let concurrency = 1 + self.world.number() as usize % 6;
        Settings::new()
            .queue(&self.world.queue)
            .lease(LEASE)
            .concurrency(concurrency)
            .shutdown_timeout(self.world.up_to(LEASE))
    }

    /// Returns when the worker has exited or died.
    async fn work(self: &Arc<Self>) {
        let (registry, settings, backend, runtime) =
            (jobs::app(self.clone()), self.settings(), self.backend(), self.runtime.clone());
        let prepared = self
            .runtime
            .on_engine(async move { Shift::prepare(registry, &settings, backend, runtime).await });
        let Ok(shift) = prepared.await else { return };
        let deploy = async {
            sleep(self.world.up_to(LEASE * 10)).await;
            if self.world.is_before_the_calm() {
                self.world.count("shutdown");
                self.world.log(format!("{} is told to stop", self.name));
                shift.stop();
            }
            std::future::pending::<()>().await;
        };
        unless(deploy, self.runtime.on_engine(shift.clone().serve())).await;
    }
}

pub(super) fn launch(world: &Arc<World>) {
    for place in ['a', 'b', 'c'].into_iter().take(2 + usize::from(world.happens(0.5))) {
        let world = world.clone();
        tokio::spawn(async move {
            for generation in 0.. {
                let machine = Machine::boot(&world, format!("{place}{generation}"));
                machine.work().await;
                machine.process.kill();
                sleep(world.up_to(LEASE / 4)).await;
            }
        });
    }
}
