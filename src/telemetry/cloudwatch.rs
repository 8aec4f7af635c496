//! CloudWatch's embedded metric format: log lines that CloudWatch Logs turns into metrics.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use metrics::{
    Counter, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Metadata, Recorder,
    SharedString, Unit,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::base::text::one_line;
use crate::base::{Error, Result, Timestamp, measure};

const FLUSH_INTERVAL: Duration = Duration::from_secs(10);
/// The format's limit on the values of one metric in one line.
const MAX_VALUES: usize = 100;
/// CloudWatch cannot alarm on a sum across dimensions, so each metric is also given by these alone.
const TOTALLED_BY: [&str; 2] = ["queue", "outcome"];

/// It gets only steadfast's own metrics, since each series is billed.
#[derive(Default)]
pub(super) struct CloudWatch {
    namespace: String,
    counters: Mutex<HashMap<Key, Arc<AtomicU64>>>,
    /// Histograms and gauges alike.
    sampled: Mutex<HashMap<Key, Arc<Samples>>>,
}

#[derive(Default)]
struct Samples(Mutex<Vec<f64>>);

impl HistogramFn for Samples {
    fn record(&self, value: f64) {
        self.0.lock().push((value * 1000.0).round() / 1000.0);
    }
}

/// Steadfast only ever sets its gauges.
impl GaugeFn for Samples {
    fn increment(&self, _: f64) {}

    fn decrement(&self, _: f64) {}

    fn set(&self, value: f64) {
        self.record(value);
    }
}

impl CloudWatch {
    /// There is one for the process, with the first namespace that is asked for.
    pub fn install(namespace: &str) -> Result<&'static Self> {
        static INSTALLED: OnceLock<&CloudWatch> = OnceLock::new();
        check_namespace(namespace)?;
        Ok(INSTALLED.get_or_init(|| {
            let recorder = Self { namespace: namespace.to_owned(), ..Self::default() };
            let recorder: &Self = Box::leak(Box::new(recorder));
            measure::also_into(recorder);
            // Standard output can block, so no thread that has other work writes to it.
            std::thread::spawn(|| {
                loop {
                    std::thread::sleep(FLUSH_INTERVAL);
                    recorder.flush();
                }
            });
            recorder
        }))
    }

    pub fn flush(&self) {
        // Locked first, so that a flush also waits for one that is under way.
        let mut stdout = std::io::stdout().lock();
        for line in self.take_lines(SystemTime::now().into()) {
            // One write, or a log line on standard error could land inside it.
            let _ = stdout.write_all(format!("{line}\n").as_bytes());
        }
    }

    /// What has been measured since the last call.
    fn take_lines(&self, now: Timestamp) -> Vec<Value> {
        let (counters, sampled) = (self.counters.lock().clone(), self.sampled.lock().clone());
        let mut lines = Vec::new();
        for (key, counter) in counters {
            match counter.swap(0, Ordering::Relaxed) {
                0 => {}
                count => lines.push(self.line(&key, count.into(), now)),
            }
        }
        for (key, samples) in sampled {
            let samples = std::mem::take(&mut *samples.0.lock());
            let line = |values: &[f64]| self.line(&key, values.into(), now);
            lines.extend(samples.chunks(MAX_VALUES).map(line));
        }
        lines
    }

    fn line(&self, key: &Key, value: Value, now: Timestamp) -> Value {
        let unit = if key.name().ends_with("_seconds") { "Seconds" } else { "Count" };
        let all: Vec<_> = key.labels().map(|label| label.key()).collect();
        let totalled = all.iter().copied().filter(|name| TOTALLED_BY.contains(name)).collect();
        let mut dimensions: Vec<Vec<_>> = vec![totalled, all];
        dimensions.dedup();
        let directive = json!({
            "Namespace": self.namespace,
            "Dimensions": dimensions,
            "Metrics": [{ "Name": key.name(), "Unit": unit }],
        });
        let mut line = json!({
            "_aws": { "Timestamp": now.millis(), "CloudWatchMetrics": [directive] },
            key.name(): value,
        });
        for label in key.labels() {
            line[label.key()] = label.value().into();
        }
        line
    }
}

fn series<T: Default>(all: &Mutex<HashMap<Key, Arc<T>>>, key: &Key) -> Arc<T> {
    let mut all = all.lock();
    match all.get(key) {
        Some(series) => series.clone(),
        None => all.entry(key.to_retained()).or_default().clone(),
    }
}

impl Recorder for CloudWatch {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata<'_>) -> Counter {
        Counter::from_arc(series::<AtomicU64>(&self.counters, key))
    }

    fn register_gauge(&self, key: &Key, _: &Metadata<'_>) -> Gauge {
        Gauge::from_arc(series::<Samples>(&self.sampled, key))
    }

    fn register_histogram(&self, key: &Key, _: &Metadata<'_>) -> Histogram {
        Histogram::from_arc(series::<Samples>(&self.sampled, key))
    }
}

/// CloudWatch would drop the metrics without a word.
fn check_namespace(namespace: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_/#: ".contains(&byte);
    if (1..=255).contains(&namespace.len())
        && namespace.bytes().all(is_allowed)
        && !namespace.starts_with("AWS/")
    {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "STEADFAST_CLOUDWATCH_NAMESPACE is `{}`, but must be up to 255 of A-Z, a-z, 0-9, spaces and `.-_/#:`, and not start with `AWS/`",
        one_line(namespace, 255)
    )))
}

#[cfg(test)]
mod tests {
    use metrics::{counter, histogram, with_local_recorder};

    use super::*;

    #[test]
    fn a_count_is_printed_once_by_every_label_and_in_total() {
        let recorder = CloudWatch { namespace: "Shop".into(), ..CloudWatch::default() };
        let count = || counter!("jobs", "job" => "a\"b", "queue" => "q").increment(2);
        with_local_recorder(&recorder, || [count(), count()]);
        let directive = json!({
            "Namespace": "Shop",
            "Dimensions": [["queue"], ["job", "queue"]],
            "Metrics": [{ "Name": "jobs", "Unit": "Count" }],
        });
        let aws = json!({ "Timestamp": 7, "CloudWatchMetrics": [directive] });
        let expected = json!({ "_aws": aws, "jobs": 4, "job": "a\"b", "queue": "q" });
        assert_eq!(recorder.take_lines(7.into()), [expected]);
        assert!(recorder.take_lines(8.into()).is_empty());
    }

    #[test]
    fn samples_are_split_at_the_formats_limit() {
        let recorder = CloudWatch::default();
        with_local_recorder(&recorder, || histogram!("wait").record_many(0.0126, 250));
        let lines = recorder.take_lines(0.into());
        let lengths: Vec<_> =
            lines.iter().map(|line| line["wait"].as_array().unwrap().len()).collect();
        assert_eq!((lengths, &lines[0]["wait"][0]), (vec![100, 100, 50], &json!(0.013)));
    }
}
