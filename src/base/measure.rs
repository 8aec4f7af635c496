//! Metrics go to the `metrics` crate's global recorder, which may be the user's, and to steadfast's own.

use metrics::Recorder;
use parking_lot::RwLock;

static OWN: RwLock<Vec<&'static (dyn Recorder + Sync)>> = RwLock::new(Vec::new());

pub(crate) fn also_into(recorder: &'static (dyn Recorder + Sync)) {
    OWN.write().push(recorder);
}

/// Runs `measure` once for each recorder.
pub(crate) fn record(measure: impl Fn()) {
    measure();
    for recorder in OWN.read().iter() {
        metrics::with_local_recorder(*recorder, &measure);
    }
}
