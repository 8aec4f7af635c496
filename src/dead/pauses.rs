//! What is paused on a queue, set beside the jobs that its workers are known to have.

use std::collections::BTreeSet;
use std::time::SystemTime;

use futures_util::future::try_join;

use super::Inbox;
use crate::base::Result;
use crate::base::text::closest;
use crate::jobs::Hold;
use crate::ledger::{HoldNote, KnownJob, Pauses};

/// The whole queue, or one name on it.
#[derive(Clone)]
pub(crate) struct Switch {
    /// Empty for the whole queue.
    pub name: String,
    pub paused_since: Option<SystemTime>,
    /// Those of its job's other names that are paused.
    pub paused_as: Vec<String>,
    /// Why a pause of this name may hold nothing back.
    pub doubt: Option<String>,
    /// Only the queue's earlier workers had this name.
    pub is_former: bool,
}

impl Inbox {
    /// The whole queue, each known job, and then any other name that is paused. It needs no SQS.
    pub(crate) async fn switches(&self, queue: &str) -> Result<Vec<Switch>> {
        let (item, mut known) =
            try_join(self.read(&Pauses::id(queue)), self.jobs.directory()).await?;
        known.retain(|job| job.queue == queue);
        let former = Vec::from_iter(known.extract_if(.., |job| !job.is_current()));
        let paused = Pauses::read(item.as_ref()).jobs;
        let mut names = Vec::from_iter(known.iter().map(|it| &*it.job));
        names.sort_unstable();
        names.dedup();
        let others = paused.iter().map(String::as_str).filter(|name| !names.contains(name));
        let switch = |name: Option<&str>| {
            let is_named = |job: &KnownJob| name.is_some_and(|name| job.answers_to(name));
            let its_names = known.iter().filter(|job| is_named(job)).flat_map(KnownJob::names);
            let its_names = BTreeSet::from_iter(its_names);
            let is_known = !its_names.is_empty();
            let is_former = !is_known && former.iter().any(is_named);
            Switch {
                is_former,
                name: name.unwrap_or_default().to_owned(),
                paused_since: Pauses::since(item.as_ref(), name).map(Into::into),
                paused_as: (its_names.into_iter())
                    .filter(|it| Some(*it) != name && paused.contains(*it))
                    .map(Into::into)
                    .collect(),
                doubt: name.filter(|_| !is_known).map(|name| doubt(name, is_former, &names)),
            }
        };
        Ok([None]
            .into_iter()
            .chain(names.iter().copied().chain(others).map(Some))
            .map(switch)
            .collect())
    }

    /// The web apps that this queue's workers have lately found down, which pauses their jobs.
    pub(crate) async fn apps_down(&self, queue: &str) -> Result<Vec<Hold>> {
        let noted = self.jobs.noted_holds(HoldNote::SHARD_OF_UPSTREAMS).await?;
        let mut holds = Vec::from_iter(noted.into_values());
        if !holds.is_empty() {
            let known = self.jobs.directory().await?;
            holds.retain(|hold| known.iter().any(|it| it.app == hold.app && it.queue == queue));
        }
        Ok(holds)
    }
}

fn doubt(name: &str, is_former: bool, known: &[&str]) -> String {
    let advice = match (closest(name, "", known.iter().copied()), known) {
        (Some(meant), _) => format!("did you mean `{meant}`?"),
        (None, []) => "none has recorded any names, so it cannot be checked".to_owned(),
        (None, _) => format!("they have `{}`", known.join("`, `")),
    };
    let lack =
        if is_former { "the queue's newest worker has no" } else { "no worker has recorded a" };
    format!("{lack} job named `{name}`, so this may pause nothing; {advice}")
}
