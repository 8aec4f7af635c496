use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Clock, Error, Result, Timestamp};

/// Starts tasks. The simulation's version can freeze or kill all of one worker's.
pub(crate) trait Spawn: Send + Sync {
    fn spawn(&self, task: BoxFuture<'static, ()>);
}

impl Spawn for Handle {
    fn spawn(&self, task: BoxFuture<'static, ()>) {
        Handle::spawn(self, task);
    }
}

/// Time, randomness and tasks: all that is not deterministic.
pub(crate) struct Runtime {
    clock: Clock,
    random: Mutex<fastrand::Rng>,
    engine: Arc<dyn Spawn>,
    handlers: Arc<dyn Spawn>,
}

impl Runtime {
    pub fn new(
        clock: Clock,
        seed: u64,
        engine: Arc<dyn Spawn>,
        handlers: Arc<dyn Spawn>,
    ) -> Arc<Self> {
        let random = Mutex::new(fastrand::Rng::with_seed(seed));
        Arc::new(Self { clock, random, engine, handlers })
    }

    /// Real time, with steadfast's tasks on `engine` and users' on the caller's runtime.
    pub fn system(engine: Handle) -> Arc<Self> {
        // `RandomState` is keyed by the operating system, so identical containers still differ.
        let seed = RandomState::new().hash_one(());
        Self::new(Clock::System, seed, Arc::new(engine), Arc::new(Handle::current()))
    }

    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// A random number in `0.0..1.0`.
    pub fn fraction(&self) -> f64 {
        self.random.lock().f64()
    }

    /// A name that no other claim, death or message has.
    pub fn token(&self) -> String {
        format!("{:032x}", self.random.lock().u128(..))
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.engine.spawn(Box::pin(task));
    }

    /// Starts `task` among steadfast's own. It runs to its end even if the caller stops waiting.
    pub fn on_engine<T, F>(&self, task: F) -> impl Future<Output = Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let reply = spawn_with_reply(&*self.engine, task);
        async { reply.await.unwrap_or_else(|_| Err(Error::unavailable("the worker has stopped"))) }
    }

    /// Starts users' code, which may block its thread.
    pub fn on_handlers<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> oneshot::Receiver<T> {
        spawn_with_reply(&*self.handlers, task)
    }
}

fn spawn_with_reply<T: Send + 'static>(
    spawner: &dyn Spawn,
    task: impl Future<Output = T> + Send + 'static,
) -> oneshot::Receiver<T> {
    let (sender, reply) = oneshot::channel();
    spawner.spawn(Box::pin(async { drop(sender.send(task.await)) }));
    reply
}

/// A thread for polling, renewing and settling, which handlers cannot starve.
/// Dropping it drops every task on it.
pub(crate) struct EngineThread {
    pub runtime: Arc<Runtime>,
    _stop: DropGuard,
}

impl EngineThread {
    pub fn start() -> Result<Self> {
        let failed =
            |error| Error::unavailable(format!("cannot start the worker's thread: {error}"));
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let engine = builder.enable_all().build().map_err(failed)?;
        let runtime = Runtime::system(engine.handle().clone());
        let stop = CancellationToken::new();
        let stopped = stop.clone().cancelled_owned();
        let thread = std::thread::Builder::new().name("steadfast".into());
        thread.spawn(move || engine.block_on(stopped)).map_err(failed)?;
        Ok(Self { runtime, _stop: stop.drop_guard() })
    }
}

/// Pauses between tries of a call to AWS: 50 ms, doubling to 3 s, with jitter.
#[derive(Default)]
pub(crate) struct Backoff {
    tries: u32,
}

impl Backoff {
    pub async fn pause(&mut self, runtime: &Runtime) {
        let ceiling = Duration::from_millis(50 << self.tries.min(6));
        self.tries = self.tries.saturating_add(1);
        tokio::time::sleep(ceiling.mul_f64(0.5 + runtime.fraction() / 2.0)).await;
    }
}

/// Runs `work` unless `interruption` comes first. Work that is ready always wins.
pub(crate) async fn unless<T>(
    interruption: impl Future,
    work: impl Future<Output = T>,
) -> Option<T> {
    tokio::select! {
        biased;
        output = work => Some(output),
        _ = interruption => None,
    }
}
