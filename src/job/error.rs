use std::any::Any;
use std::backtrace::{Backtrace, BacktraceStatus};
use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Class, Reason, Verdict};

/// Any error. Strings convert into it too.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// How a handler fails.
///
/// `?` converts any error, and `anyhow::Error`, into an unclassified one: the handler's rules
/// classify it, and it is retried if none matches. The constructors overrule those rules.
///
/// `?` also turns it into an `anyhow::Error`. It keeps its class when that is turned back, whatever
/// context was added on the way.
///
/// ```
/// use steadfast::JobError;
///
/// fn cents(text: &str) -> Result<u64, JobError> {
///     text.parse().map_err(JobError::permanent)
/// }
///
/// let error = cents("ten").unwrap_err();
/// assert!(error.class().is_some_and(|class| class.is_permanent()));
/// assert!(error.find::<std::num::ParseIntError>().is_some());
/// ```
pub struct JobError(Box<Failure>);

struct Failure {
    cause: Cause,
    class: Option<Class>,
    backtrace: Backtrace,
}

// Boxing an `anyhow::Error` would hide its top error from downcasts.
enum Cause {
    Anyhow(anyhow::Error),
    Boxed(BoxError),
}

/// A [`JobError`] inside an `anyhow::Error`. It cannot be an `Error` itself and also take any error.
#[derive(Debug)]
struct Carried(JobError);

impl fmt::Display for Carried {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.0.top(), formatter)
    }
}

impl Error for Carried {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.top().source()
    }
}

impl From<JobError> for anyhow::Error {
    fn from(error: JobError) -> Self {
        Self::new(Carried(error))
    }
}

impl<E: Into<BoxError> + 'static> From<E> for JobError {
    fn from(error: E) -> Self {
        let mut slot = Some(error);
        let as_anyhow = (&mut slot as &mut dyn Any).downcast_mut::<Option<anyhow::Error>>();
        let (cause, backtrace) = match as_anyhow.and_then(Option::take) {
            Some(error) => (Cause::Anyhow(error), Backtrace::disabled()),
            None => {
                (Cause::Boxed(slot.map_or_else(|| "".into(), Into::into)), Backtrace::capture())
            }
        };
        let mut error = Self(Box::new(Failure { cause, class: None, backtrace }));
        let class =
            error.context().into_iter().chain(error.layers()).find_map(Self::class).cloned();
        error.0.class = class;
        error
    }
}

impl JobError {
    /// `error`, with the class decided here.
    pub fn new(class: Class, error: impl Into<JobError>) -> Self {
        let mut error = error.into();
        error.0.class = Some(class);
        error
    }

    /// Retry with backoff.
    pub fn transient(error: impl Into<JobError>) -> Self {
        Self::new(Class::transient(), error)
    }

    /// Retry, no sooner than `delay`. It costs an attempt.
    pub fn retry_after(delay: Duration, error: impl Into<JobError>) -> Self {
        Self::new(Class::transient().after(delay), error)
    }

    /// Run again after `delay`, at no cost in attempts.
    pub fn snooze(delay: Duration) -> Self {
        Self::new(Class::snooze(delay), "snoozed")
    }

    /// Discard the job, with a record.
    pub fn permanent(error: impl Into<JobError>) -> Self {
        Self::new(Class::permanent(), error)
    }

    /// Send the job to the dead-letter queue now.
    pub fn dead(error: impl Into<JobError>) -> Self {
        Self::new(Class::dead(), error)
    }

    /// An HTTP failure, classified by [`Class::from_http`].
    pub fn from_http(status: u16, retry_after: Option<&str>) -> Self {
        Self::new(Class::from_http(status, retry_after), format!("HTTP status {status}"))
    }

    pub(crate) fn unknown_outcome(error: impl Into<JobError>) -> Self {
        Self::new(Class(Verdict::Dead(Reason::UnknownOutcome)), error)
    }

    /// The class that a constructor gave it. With `None`, the handler's rules will decide, and
    /// [`Context::class_of`](crate::Context::class_of) says how.
    pub fn class(&self) -> Option<&Class> {
        self.0.class.as_ref()
    }

    /// The first `E` among this error and its sources, down to any [`steadfast::Error`](crate::Error).
    ///
    /// An `#[error(transparent)]` wrapper hides the error that it wraps: look for the wrapper.
    pub fn find<E: Error + Send + Sync + 'static>(&self) -> Option<&E> {
        let in_anyhow = self.layers().find_map(|layer| match &layer.0.cause {
            Cause::Anyhow(error) => error.downcast_ref(),
            Cause::Boxed(_) => None,
        });
        let in_context = || self.layers().find_map(|layer| layer.context()?.find());
        in_anyhow.or_else(in_context).or_else(|| {
            self.links().find_map(|link| {
                link.downcast_ref::<E>()
                    .or_else(|| link.downcast_ref::<Box<E>>().map(|boxed| &**boxed))
                    .or_else(|| link.downcast_ref::<Arc<E>>().map(|shared| &**shared))
            })
        })
    }

    /// The outermost one that was given to `anyhow` as context, which its chain of sources hides.
    fn context(&self) -> Option<&Self> {
        match &self.0.cause {
            Cause::Anyhow(error) => error.downcast_ref(),
            Cause::Boxed(_) => None,
        }
    }

    fn top(&self) -> &(dyn Error + 'static) {
        match &self.0.cause {
            Cause::Anyhow(error) => error.as_ref(),
            Cause::Boxed(error) => &**error,
        }
    }

    fn links(&self) -> impl Iterator<Item = &(dyn Error + 'static)> {
        // A source may lead back to itself.
        std::iter::successors(Some(self.top()), |&link| next_link(link)).take(1024)
    }

    /// This error, and each that `anyhow` has carried into it, outermost first.
    fn layers(&self) -> impl Iterator<Item = &Self> {
        let carried = self.links().filter_map(|link| link.downcast_ref::<Carried>());
        std::iter::once(self).chain(carried.map(|carried| &carried.0))
    }

    /// Each link's message, outermost first. The middle of a long chain is joined into one, so that a
    /// record has room for the root cause.
    pub(crate) fn chain(&self) -> Vec<String> {
        const AT_EACH_END: usize = 3;
        let mut chain: Vec<_> = self.links().map(ToString::to_string).collect();
        chain.dedup();
        if chain.len() > 2 * AT_EACH_END {
            let middle = Vec::from_iter(chain.drain(AT_EACH_END..chain.len() - AT_EACH_END));
            chain.insert(AT_EACH_END, middle.join(": "));
        }
        chain
    }

    pub(crate) fn backtrace(&self) -> Option<String> {
        let first = &self.layers().last()?.0;
        let backtrace = match &first.cause {
            Cause::Anyhow(error) => error.backtrace(),
            Cause::Boxed(_) => &first.backtrace,
        };
        (backtrace.status() == BacktraceStatus::Captured).then(|| backtrace.to_string())
    }
}

fn next_link<'a>(link: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    if let Some(Carried(error)) = link.downcast_ref() {
        return Some(error.top());
    }
    // Its message has its cause already. And a rule for a handler's own `io::Error` must not
    // discard a job because a connection to AWS was reset.
    if link.is::<crate::base::Error>() {
        return None;
    }
    // `io::Error::source` skips the error that it wraps.
    match link.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => link.source(),
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.chain().join(": "))
    }
}

impl fmt::Debug for JobError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, formatter)
    }
}

/// The handler passed its timeout and was cancelled. Retried unless a rule says otherwise.
#[derive(Debug, thiserror::Error)]
#[error("timed out after {0:?}")]
pub struct TimedOut(pub(crate) Duration);

/// The handler panicked. Retried unless a rule says otherwise.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Panicked(pub(crate) String);

/// A condition on a write given to [`Context::commit`](crate::Context::commit) was false, so nothing
/// was written. Retried unless a rule says otherwise.
#[derive(Debug, thiserror::Error)]
#[error("the condition on write {0} of the job's transaction was false")]
pub struct ConditionFailed(pub(crate) usize);

impl ConditionFailed {
    /// Which write, counting from zero in the order that they were handed over.
    pub fn index(&self) -> usize {
        self.0
    }
}
