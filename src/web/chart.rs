//! The geometry of the chart of deaths over time.

use std::time::{Duration, SystemTime};

use crate::base::Timestamp;
use crate::dead::Census;
use crate::dead::words::{jobs, number, utc};

/// The plot's size in `chart.html`.
const WIDTH: f64 = 1040.0;
const HEIGHT: f64 = 160.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Span {
    pub name: &'static str,
    bars: u32,
    bar_minutes: u32,
    label_minutes: u32,
}

pub(super) const SPANS: [Span; 3] = [
    Span { name: "1h", bars: 60, bar_minutes: 1, label_minutes: 10 },
    Span { name: "24h", bars: 72, bar_minutes: 20, label_minutes: 180 },
    Span { name: "14d", bars: 84, bar_minutes: 240, label_minutes: 2880 },
];

pub(super) struct Chart {
    pub bars: Vec<Bar>,
    pub bar_width: f64,
    /// The position and text of each label along the bottom.
    pub times: Vec<(f64, String)>,
    /// The same for each grid line.
    pub levels: Vec<(f64, String)>,
    pub total: String,
}

pub(super) struct Bar {
    pub x: f64,
    pub y: f64,
    pub height: f64,
    pub title: String,
}

impl Chart {
    pub fn new(census: &Census, span: Span, now: SystemTime) -> Self {
        let minute_now = Timestamp::from(now).millis() / 60_000;
        let (step, slot) = (i64::from(span.bar_minutes), WIDTH / f64::from(span.bars));
        let first_minute = (minute_now / step + 1 - i64::from(span.bars)) * step;
        let slots: Vec<_> = (0..span.bars)
            .map(|position| {
                let minute = first_minute + i64::from(position) * step;
                let start = SystemTime::from(Timestamp::from(minute * 60_000));
                let end = start + Duration::from_mins(span.bar_minutes.into());
                let count: u64 = census.by_minute.range(start..end).map(|(_, count)| count).sum();
                (f64::from(position) * slot, minute, utc(start), count)
            })
            .collect();
        let top = round_top(slots.iter().map(|(.., count)| *count).max().unwrap_or(0));
        let height = |count: u64| (count as f64 / top as f64 * HEIGHT).ceil();
        let bars = slots.iter().filter(|(.., count)| *count > 0).map(|(x, _, start, count)| Bar {
            x: (x + 1.0).round(),
            y: HEIGHT - height(*count),
            height: height(*count),
            title: format!("{} from {start}", jobs(*count)),
        });
        let (day, clock) = (5..10, 11..16);
        let label = if span.label_minutes >= 1440 { day } else { clock };
        let times = slots
            .iter()
            .filter(|(_, minute, ..)| minute % i64::from(span.label_minutes) == 0)
            .map(|(x, _, start, _)| (x.round(), start[label.clone()].to_owned()));
        Self {
            bars: bars.collect(),
            bar_width: (slot - 3.0).round(),
            times: times.collect(),
            levels: [0, top / 2, top].map(|level| (HEIGHT - height(level), number(level))).into(),
            total: jobs(slots.iter().map(|(.., count)| count).sum()),
        }
    }
}

/// A round number, with a whole half, that is at least `highest`.
fn round_top(highest: u64) -> u64 {
    let unit = 2 * 10_u64.pow((highest / 2).max(1).ilog10());
    highest.max(1).div_ceil(unit) * unit
}
