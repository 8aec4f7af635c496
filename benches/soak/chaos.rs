//! Three workers, and what is done to them.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use crate::LEASE;
use crate::audit::Outcomes;
use crate::support::{Fault, Process, Proxy, Service};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Strike {
    Kill,
    Freeze,
    SqsOutage,
    LedgerOutage,
    LostReplies,
    Throttling,
    FailedEntries,
}

pub struct Fleet<'a> {
    launch: &'a dyn Fn() -> Process,
    /// It is never killed, since a new process would hide a leak.
    pub survivor: Process,
    victims: [Process; 2],
    strikes: BTreeMap<Strike, usize>,
    pub outcomes: Outcomes,
}

impl<'a> Fleet<'a> {
    pub async fn start(launch: &'a dyn Fn() -> Process) -> Self {
        let (survivor, victims) = (launch(), [launch(), launch()]);
        for worker in victims.iter().chain([&survivor]) {
            worker.logged("polling").await;
        }
        Self { launch, survivor, victims, strikes: BTreeMap::new(), outcomes: Outcomes::default() }
    }

    /// Deals from a shuffled deck, so that even a short run meets every kind of fault.
    pub async fn torment(&mut self, proxy: &Proxy, seed: u64) -> Infallible {
        use Strike::*;
        let mut random = Rng::with_seed(seed);
        let mut deck = [
            Kill,
            Kill,
            Kill,
            Freeze,
            SqsOutage,
            LedgerOutage,
            LostReplies,
            Throttling,
            FailedEntries,
        ];
        loop {
            random.shuffle(&mut deck);
            for strike in deck {
                sleep(Duration::from_millis(random.u64(2000..8000))).await;
                *self.strikes.entry(strike).or_default() += 1;
                self.strike(strike, proxy, random.fork()).await;
                proxy.heal();
                self.recover();
            }
        }
    }

    async fn strike(&mut self, strike: Strike, proxy: &Proxy, mut random: Rng) {
        let victim = &mut self.victims[random.usize(..2)];
        let mut length = LEASE.mul_f64(0.25 + random.f64() * 1.25);
        let one_call_in_five = |fault: Fault| {
            proxy.script(move |_| (random.u8(..5) == 0).then(|| fault.clone()));
        };
        match strike {
            Strike::Kill => return victim.kill(),
            Strike::Freeze => {
                victim.freeze();
                length += LEASE;
            }
            Strike::SqsOutage => proxy.take_down(Service::Sqs),
            Strike::LedgerOutage => proxy.take_down(Service::DynamoDb),
            Strike::LostReplies => one_call_in_five(Fault::LoseReply),
            Strike::Throttling => one_call_in_five(Fault::Throttle),
            Strike::FailedEntries => one_call_in_five(Fault::FailEntries),
        }
        sleep(length).await;
    }

    /// Thaws whoever is frozen, and replaces whoever was killed.
    pub fn recover(&mut self) {
        for victim in &mut self.victims {
            victim.thaw();
            // One that exits by itself stays, for `stop` to report.
            if victim.status().is_some_and(|status| status.code().is_none()) {
                self.outcomes.read(&victim.stdout());
                *victim = (self.launch)();
            }
        }
    }

    /// Gives what went wrong.
    pub async fn stop(&mut self) -> Vec<String> {
        println!("faults: {:?}", self.strikes);
        let mut faults = Vec::new();
        for worker in self.victims.iter_mut().chain([&mut self.survivor]) {
            if worker.status().is_some() || !worker.stop().await.success() {
                faults.push(format!(
                    "a worker ended with {:?}: {}",
                    worker.status(),
                    worker.stderr()
                ));
            }
            self.outcomes.read(&worker.stdout());
        }
        faults
    }
}
