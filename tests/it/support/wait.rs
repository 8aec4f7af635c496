//! Waiting for a condition, in place of sleeping for a guess.

use std::time::{Duration, Instant};

/// Long enough for a busy machine. Only a test that fails waits it out.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Probes until there is an answer. `what` completes the sentence "gave up waiting for".
pub async fn eventually<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(answer) = probe().await {
            return answer;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        // Probes cost the emulators time, so a long wait makes fewer of them.
        let pause = (started.elapsed() / 8).as_millis().clamp(20, 400);
        tokio::time::sleep(Duration::from_millis(pause as u64)).await;
    }
}

/// [`eventually`], for a plain condition.
pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, async || holds().then_some(())).await;
}
