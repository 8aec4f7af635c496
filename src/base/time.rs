use std::ops::Add;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Longer than any wait that matters, yet safe to add to an `Instant`.
pub(crate) const FAR_FUTURE: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Wall-clock time in milliseconds since 1970, kept within what RFC 3339 can print.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "i64")]
pub(crate) struct Timestamp(i64);

impl Timestamp {
    const END_OF_YEAR_9999: i64 = 253_402_300_799_999;

    pub fn millis(self) -> i64 {
        self.0
    }

    /// Zero when `later` has already passed.
    pub fn until(self, later: Timestamp) -> Duration {
        Duration::from_millis((later.0 - self.0).max(0).unsigned_abs())
    }
}

impl From<i64> for Timestamp {
    fn from(millis: i64) -> Self {
        Self(millis.clamp(0, Self::END_OF_YEAR_9999))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        let millis = i64::try_from(duration.as_millis()).unwrap_or(i64::MAX);
        self.0.saturating_add(millis).into()
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        UNIX_EPOCH + Timestamp(0).until(time)
    }
}

impl std::fmt::Display for Timestamp {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        humantime::format_rfc3339_millis((*self).into()).fmt(formatter)
    }
}

/// Where wall-clock time comes from. Monotonic time is always tokio's.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Clock {
    System,
    /// Follows tokio's clock, so that it jumps when paused time does.
    #[cfg(any(test, feature = "testing"))]
    Virtual {
        origin: tokio::time::Instant,
        at_origin: Timestamp,
    },
}

impl Clock {
    #[cfg(any(test, feature = "testing"))]
    pub fn starting_at(at_origin: Timestamp) -> Self {
        let origin = tokio::time::Instant::now();
        Self::Virtual { origin, at_origin }
    }

    pub fn now(&self) -> Timestamp {
        match self {
            Self::System => SystemTime::now().into(),
            #[cfg(any(test, feature = "testing"))]
            Self::Virtual { origin, at_origin } => *at_origin + origin.elapsed(),
        }
    }
}

/// Rounds up, since SQS counts in seconds and a wait must never end early.
pub(crate) fn whole_seconds(duration: Duration) -> u32 {
    u32::try_from(duration.as_millis().div_ceil(1000)).unwrap_or(u32::MAX)
}
