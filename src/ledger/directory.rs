//! One item names every job that workers have run on this table, so that a key alone can find one.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::item::{FORMAT_VERSION, Item, Write, field};
use crate::message::RecordId;

/// DynamoDB limits an update's expression to 4 KB.
const NAMES_IN_A_WRITE: usize = 100;
/// Follows a job's entry in the name of the attribute that has its aliases, with `#` between them.
const ALIASES: &str = "#aliases";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KnownJob {
    pub app: String,
    pub job: String,
    pub queue: String,
    /// Its name in record ids, which a rename leaves as it was.
    pub name_in_keys: String,
    pub aliases: Vec<String>,
    /// `None` if the worker that last opened the queue did not have this job.
    pub rules: Option<JobRules>,
}

/// What a sender must know of a job to tell whether a record is its own message's.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct JobRules {
    pub allows_payload_change: bool,
    /// It is the queue's default, and the app has no routing rule.
    pub takes_the_unnamed: bool,
}

/// The jobs of the worker that last opened a queue, by `APP#JOB`.
type Newest = BTreeMap<String, JobRules>;

fn newest(queue: &str) -> String {
    format!("newest#{queue}")
}

impl KnownJob {
    pub fn directory() -> RecordId {
        RecordId("directory".into())
    }

    pub fn all_in(directory: Option<&Item>) -> Vec<Self> {
        let mut lists = BTreeMap::<String, Option<Newest>>::new();
        let mut read = |item: &Item, name: &str| {
            let [app, job, queue] = name.split('#').collect::<Vec<_>>()[..] else { return None };
            let name_in_keys = item.text(name)?.into();
            let aliases = item.text(&format!("{name}{ALIASES}")).into_iter();
            let aliases = aliases.flat_map(|names| names.split('#')).map(Into::into).collect();
            let list = lists.entry(queue.into()).or_insert_with(|| item.json(&newest(queue)));
            Some(Self {
                rules: match list {
                    Some(list) => list.get(&format!("{app}#{job}")).copied(),
                    None => Some(JobRules::default()),
                },
                app: app.into(),
                job: job.into(),
                queue: queue.into(),
                name_in_keys,
                aliases,
            })
        };
        let entries =
            directory.into_iter().flat_map(|item| item.0.keys().map(move |it| (item, it)));
        entries.filter_map(|(item, name)| read(item, name)).collect()
    }

    /// Whether the newest worker of its queue has it. Older names are kept, since their records are.
    pub fn is_current(&self) -> bool {
        self.rules.is_some()
    }

    /// Of all the `known`, the jobs of the apps that poll these queues. A worker runs any of its app's
    /// jobs, whichever queue the message came on.
    pub fn of_apps_on(known: &[Self], is_polled: impl Fn(&str) -> bool) -> Vec<Self> {
        let here = Vec::from_iter(known.iter().filter(|it| is_polled(&it.queue)));
        let is_near = |job: &&Self| {
            is_polled(&job.queue) || here.iter().any(|it| it.is_current() && it.app == job.app)
        };
        known.iter().filter(is_near).cloned().collect()
    }

    /// Leaves one entry for each family of records, under its latest name.
    pub fn dedup(known: &mut Vec<Self>) {
        // Of a renamed job's two names, the later one differs from its name in keys.
        known.sort_by_key(|it| {
            (it.app.clone(), it.name_in_keys.clone(), !it.is_current(), it.job == it.name_in_keys)
        });
        known.dedup_by(|one, other| one.shares_records_with(other));
    }

    /// Every name that it answers to.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.job, &self.name_in_keys].into_iter().chain(&self.aliases).map(String::as_str)
    }

    pub fn answers_to(&self, name: &str) -> bool {
        self.names().any(|it| it == name)
    }

    /// Of all the `known`, those that have or had this name or, if there are none, those that answer to it.
    pub fn called<'a>(known: &'a [Self], name: &str) -> Vec<&'a Self> {
        let is_own_name = known.iter().any(|it| it.job == name);
        known.iter().filter(|it| it.job == name || (!is_own_name && it.answers_to(name))).collect()
    }

    /// The job that an operator calls `name`, under each name that it has had.
    #[cfg(feature = "web")]
    pub fn namesakes(known: &[Self], name: &str) -> Vec<Self> {
        let called = Self::called(known, name);
        known
            .iter()
            .filter(|job| called.iter().any(|it| it.shares_records_with(job)))
            .cloned()
            .collect()
    }

    pub fn shares_records_with(&self, other: &Self) -> bool {
        self.app == other.app && self.name_in_keys == other.name_in_keys
    }

    /// `jobs` are all that a worker has on their queues.
    pub fn record(jobs: &[Self]) -> impl Iterator<Item = Write> {
        let mut lists = BTreeMap::<_, Newest>::new();
        for Self { app, job, queue, rules, .. } in jobs {
            let list = lists.entry(newest(queue)).or_default();
            list.extend(rules.map(|rules| (format!("{app}#{job}"), rules)));
        }
        jobs.chunks(NAMES_IN_A_WRITE).map(move |jobs| {
            let write = Write::update(&Self::directory()).set(field::VERSION, FORMAT_VERSION);
            let write =
                std::mem::take(&mut lists).into_iter().fold(write, |write, (name, list)| {
                    write.set(name, serde_json::to_string(&list).unwrap_or_default())
                });
            jobs.iter().fold(write, |write, it| {
                let entry = format!("{}#{}#{}", it.app, it.job, it.queue);
                let aliases = format!("{entry}{ALIASES}");
                let write = write.set(entry, &*it.name_in_keys);
                match it.aliases.is_empty() {
                    true => write.remove([aliases]),
                    false => write.set(aliases, it.aliases.join("#")),
                }
            })
        })
    }
}
