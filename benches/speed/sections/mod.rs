//! The measurements. Each prints its tables.

mod compare;
mod latency;
mod waiting;

type Section = (&'static str, fn() -> anyhow::Result<()>);

pub const ALL: [Section; 5] = [
    ("compare", compare::compare),
    ("latency", latency::latency),
    ("pools", latency::pools),
    ("held", waiting::held),
    ("idle", waiting::idle),
];

/// A backlog that no client gets through.
const ENDLESS: u64 = u64::MAX;
