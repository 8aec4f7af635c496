//! Whether one worker's memory grows with the jobs that it has run.

use std::time::Duration;

use anyhow::Context as _;

/// Room for the allocator's own drift, in KiB.
const TOLERANCE: u64 = 1024;

pub struct Footprint {
    process: u32,
    /// The jobs begun by the whole fleet, and the KiB held then.
    samples: Vec<(usize, u64)>,
}

impl Footprint {
    pub fn of(process: u32) -> Self {
        Self { process, samples: Vec::new() }
    }

    /// Returns only if the memory cannot be read.
    pub async fn follow(&mut self, progress: impl Fn() -> usize) -> anyhow::Error {
        loop {
            match self.anonymous_kib() {
                Ok(kib) => self.samples.push((progress(), kib)),
                Err(error) => return error.context("cannot read the surviving worker's memory"),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// Leaves out the program's own pages, which come in as each path is first taken.
    fn anonymous_kib(&self) -> anyhow::Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process))?;
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
        Ok(line.context("it has exited")?.trim_end_matches("kB").trim().parse()?)
    }

    /// Compares the last quarter of the jobs with the second, since the first is for warming up.
    pub fn judge(&self, jobs: usize) -> Option<String> {
        let medians = [0, 1, 2, 3].map(|quarter| {
            let within = self.samples.iter().filter(|(begun, _)| begun * 4 / jobs == quarter);
            let mut sizes: Vec<_> = within.map(|(_, kib)| *kib).collect();
            sizes.sort_unstable();
            sizes.get(sizes.len() / 2).copied()
        });
        let [Some(first), Some(second), Some(third), Some(last)] = medians else {
            return Some("the run was too short to measure memory; raise --jobs".into());
        };
        println!(
            "the surviving worker's anonymous memory, median of each quarter: \
             {first}, {second}, {third} and {last} KiB"
        );
        (last > second + TOLERANCE).then(|| format!("memory grew by {} KiB", last - second))
    }
}
