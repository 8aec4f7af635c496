use std::time::Duration;

use super::Settings;
use crate::base::text::one_line;
use crate::base::{Error, Result};

impl Settings {
    /// Reads the `STEADFAST_*` variables. One that is unset or empty keeps its default.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    pub(crate) fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let get = |name: &'static str| {
            let value = lookup(name)?.trim().to_owned();
            (!value.is_empty()).then_some(Variable { name, value })
        };
        let mut settings = Self::new();
        if let Some(queues) = get("STEADFAST_QUEUE") {
            settings = settings.queue_list(&queues.value);
        }
        settings.table = get("STEADFAST_TABLE").map(|table| table.value);
        if let Some(variable) = get("STEADFAST_CONCURRENCY") {
            for (queue, size) in entries(&variable.value) {
                let size = size.parse().map_err(|_| {
                    variable.expected("a whole number, or a list such as `critical=20,bulk=4`")
                })?;
                settings = match queue {
                    Some(queue) => settings.queue_concurrency(queue, size),
                    None => settings.concurrency(size),
                };
            }
        }
        if let Some(lease) = get("STEADFAST_LEASE") {
            settings = settings.lease(lease.duration()?);
        }
        if let Some(timeout) = get("STEADFAST_SHUTDOWN_TIMEOUT") {
            settings = settings.shutdown_timeout(timeout.duration()?);
        }
        if let Some(http) = get("STEADFAST_HTTP") {
            let wrong = |_| http.expected("an IP address and a port, such as `127.0.0.1:9090`");
            settings = settings.http(http.value.parse().map_err(wrong)?);
        }
        if let Some(namespace) = get("STEADFAST_CLOUDWATCH_NAMESPACE") {
            settings = settings.cloudwatch_namespace(namespace.value);
        }
        if let Some(spell) = get("STEADFAST_TASK_PROTECTION") {
            settings = settings.task_protection(spell.duration()?);
        }
        #[cfg(feature = "lambda")]
        if let Some(partial) = get("STEADFAST_PARTIAL_BATCHES") {
            let wrong = |_| partial.expected("`true` or `false`");
            settings = settings.partial_batches(partial.value.parse().map_err(wrong)?);
        }
        if let Some(buckets) = get("STEADFAST_PAYLOAD_BUCKET") {
            settings.payload_buckets =
                entries(&buckets.value).map(|(_, bucket)| bucket.to_owned()).collect();
        }
        if let Some(limit) = get("STEADFAST_PAYLOAD_LIMIT") {
            settings.payload_limit =
                limit.value.parse().map_err(|_| limit.expected("a number of bytes"))?;
        }
        Ok(settings)
    }

    /// Sets the queues from a list in the form of `STEADFAST_QUEUE`.
    pub(crate) fn queue_list(mut self, list: &str) -> Self {
        self.queues = entries(list)
            .map(|(name, address)| (name.map(str::to_owned), address.to_owned()))
            .collect();
        self
    }
}

/// Splits `a, name=b` into its values and their names.
fn entries(list: &str) -> impl Iterator<Item = (Option<&str>, &str)> {
    let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(|entry| {
        entry
            .split_once('=')
            .map_or((None, entry), |(name, value)| (Some(name.trim()), value.trim()))
    })
}

struct Variable {
    name: &'static str,
    value: String,
}

impl Variable {
    fn duration(&self) -> Result<Duration> {
        humantime::parse_duration(&self.value)
            .map_err(|_| self.expected("a duration with its unit, such as `30s` or `2m`"))
    }

    fn expected(&self, what: &str) -> Error {
        Error::invalid(format!(
            "{} is `{}`, but must be {what}",
            self.name,
            one_line(&self.value, 200)
        ))
    }
}
