//! `steadfast send`. Every line is checked before any is sent, so a file can be mended and sent again.

use std::fs::File;
use std::io::{BufRead, BufReader, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context as _, anyhow, bail, ensure};
use indicatif::ProgressBar;
use serde::de::IgnoredAny;

use super::options::Aws;
use crate::base::text::one_line;
use crate::message::json_field;
use crate::producer::{Enqueue, Producer};

const CHUNK: usize = 400;

#[derive(clap::Args)]
pub(super) struct Args {
    /// One job's JSON. Without it, or with `-`, jobs are read from standard input, one a line
    #[arg(conflicts_with = "file")]
    json: Option<String>,
    /// A JSON Lines file, with one job a line
    #[arg(long, short)]
    file: Option<PathBuf>,
    /// The queue's name, URL or ARN
    #[arg(long, env = "STEADFAST_QUEUE")]
    queue: String,
    /// The job's name. Without it, the worker's routing decides
    #[arg(long)]
    job: Option<String>,
    /// The key of the one job sent
    #[arg(long, conflicts_with = "key_field")]
    key: Option<String>,
    /// The field that holds each job's key. Dots reach into objects
    #[arg(long, value_name = "FIELD")]
    key_field: Option<String>,
    /// The message group
    #[arg(long, conflicts_with = "group_field")]
    group: Option<String>,
    /// The field that holds each job's message group
    #[arg(long, value_name = "FIELD")]
    group_field: Option<String>,
    /// A string attribute; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    attribute: Vec<(String, String)>,
    /// Run no sooner than this long from now, such as `90m`
    #[arg(long, conflicts_with = "at", value_name = "DURATION")]
    delay: Option<humantime::Duration>,
    /// Run no sooner than this UTC time, such as `2030-01-31T09:00:00Z`
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_rfc3339)]
    at: Option<SystemTime>,
}

fn name_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("expected NAME=VALUE")
}

pub(super) async fn run(args: Args, aws: &Aws) -> anyhow::Result<()> {
    let settings = aws.settings(&args.queue).await?;
    let routes = settings.routes()?.0;
    let [route] = &routes[..] else { bail!("jobs go to one queue; name it with --queue") };
    let longest_line = settings.largest_payload();
    let producer = Producer::new(settings).await?;
    producer.open_named(&route.name).await?;
    let lines = args.lines(longest_line)?;
    ensure!(
        args.key.is_none() || lines.len() <= 1,
        "--key would make these {} jobs one; use --key-field",
        lines.len()
    );
    let mut jobs = Vec::with_capacity(lines.len());
    for (number, line) in lines {
        let checked = async {
            let job = args.job(line)?.queue(&route.name);
            producer.check(&job).await?;
            anyhow::Ok(job)
        };
        jobs.push((
            number,
            checked.await.with_context(|| format!("nothing was sent: line {number}"))?,
        ));
    }
    send(&producer, &jobs, &route.address.name).await
}

async fn send(producer: &Producer, jobs: &[(usize, Enqueue)], queue: &str) -> anyhow::Result<()> {
    let (progress, mut sent) = (ProgressBar::new(jobs.len() as u64), 0);
    for chunk in jobs.chunks(CHUNK) {
        let results = producer.send_many(chunk.iter().map(|(_, job)| job.clone())).await;
        let failures: Vec<_> = chunk
            .iter()
            .zip(results)
            .filter_map(|((number, _), result)| Some((number, result.err()?)))
            .collect();
        sent += chunk.len() - failures.len();
        progress.set_position(sent as u64);
        if let (Some((last, _)), false) = (chunk.last(), failures.is_empty()) {
            progress.abandon();
            failures.iter().for_each(|(number, error)| eprintln!("line {number}: {error}"));
            bail!(
                "sent {sent} of {} jobs: all up to line {last}, except the lines above",
                jobs.len()
            );
        }
    }
    progress.finish_and_clear();
    Ok(writeln!(
        std::io::stdout(),
        "sent {sent} {} to {queue}",
        if sent == 1 { "job" } else { "jobs" }
    )?)
}

impl Args {
    /// Each job's text, with its line number.
    fn lines(&self, longest: usize) -> anyhow::Result<Vec<(usize, String)>> {
        match (self.json.as_deref(), &self.file) {
            (Some(json), _) if json != "-" => Ok(vec![(1, json.to_owned())]),
            (_, Some(path)) if path.as_os_str() != "-" => {
                let file =
                    File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
                read_lines(BufReader::new(file), longest)
                    .with_context(|| format!("nothing was sent: {}", path.display()))
            }
            (None, None) if std::io::stdin().is_terminal() => {
                bail!("give a job's JSON, --file, or jobs on standard input")
            }
            _ => read_lines(std::io::stdin().lock(), longest).context("nothing was sent"),
        }
    }

    fn job(&self, json: String) -> anyhow::Result<Enqueue> {
        if let Err(error) = serde_json::from_str::<IgnoredAny>(&json) {
            let cause = error.to_string().replace("at line 1 column", "at column");
            let is_cut_short = error.is_eof() && self.json.as_deref() != Some(&json);
            bail!(
                "not JSON: {cause}{}",
                if is_cut_short { "; each job must be on one line" } else { "" }
            );
        }
        let field = |path: &Option<String>| {
            let missing = |path: &str| {
                anyhow!(
                    "field `{}` is missing, or is not a string or an integer",
                    one_line(path, 200)
                )
            };
            path.as_deref()
                .map(|path| json_field(json.as_bytes(), path).ok_or_else(|| missing(path)))
                .transpose()
        };
        let (key, group) = (
            field(&self.key_field)?.or(self.key.clone()),
            field(&self.group_field)?.or(self.group.clone()),
        );
        let mut job = Enqueue::text(json);
        job = self.job.iter().fold(job, Enqueue::job);
        job = key.into_iter().fold(job, Enqueue::key);
        job = group.into_iter().fold(job, Enqueue::group);
        job = self.at.into_iter().fold(job, Enqueue::at);
        job = self.delay.into_iter().map(Into::into).fold(job, Enqueue::after);
        Ok(self.attribute.iter().fold(job, |job, (name, value)| job.attribute(name, value)))
    }
}

fn read_lines(mut input: impl BufRead, longest: usize) -> anyhow::Result<Vec<(usize, String)>> {
    // Room for a byte-order mark and a CRLF.
    let limit = longest as u64 + 6;
    let mut lines = Vec::new();
    for number in 1.. {
        let mut bytes = Vec::new();
        match input.by_ref().take(limit).read_until(b'\n', &mut bytes)? {
            0 => break,
            length => ensure!(
                (length as u64) < limit,
                "line {number} is over the limit of {longest} bytes"
            ),
        }
        let line = std::str::from_utf8(&bytes)
            .map_err(|_| anyhow!("line {number} is not UTF-8; save the file as UTF-8"))?;
        let line = line.trim_start_matches('\u{FEFF}').trim();
        if !line.is_empty() {
            lines.push((number, line.to_owned()));
        }
    }
    Ok(lines)
}
