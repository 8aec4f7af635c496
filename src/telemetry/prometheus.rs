//! The recorder behind `/metrics`.

use std::sync::LazyLock;
use std::time::Duration;

use metrics_exporter_prometheus::{
    Matcher, PrometheusBuilder, PrometheusHandle, PrometheusRecorder,
};

use crate::base::measure;

/// In seconds. Buckets, unlike quantiles, can be added up across workers.
const BUCKETS: [f64; 16] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, 900.0, 3600.0,
];

static RECORDER: LazyLock<PrometheusRecorder> = LazyLock::new(|| {
    let builder = PrometheusBuilder::new();
    let builder = builder.set_buckets_for_metric(Matcher::Prefix("steadfast_".into()), &BUCKETS);
    builder.unwrap_or_default().build_recorder()
});

/// As the global recorder it serves the app's own metrics too. If the app has one, both record.
pub(super) fn install() -> &'static PrometheusHandle {
    static INSTALLED: LazyLock<PrometheusHandle> = LazyLock::new(|| {
        if metrics::set_global_recorder(&*RECORDER).is_err() {
            measure::also_into(&*RECORDER);
        }
        RECORDER.handle()
    });
    &INSTALLED
}

/// Samples pile up until they are sorted into buckets, and nobody may be scraping.
pub(super) async fn keep_up(metrics: &PrometheusHandle) {
    loop {
        tokio::time::sleep(Duration::from_secs(5)).await;
        metrics.run_upkeep();
    }
}
