//! The one way to call AWS: with our own deadline, and with errors sorted by what to do next.

use std::time::Duration;

use aws_sdk_sqs::error::{ProvideErrorMetadata, SdkError};

use super::text::one_line;
use super::{Error, ErrorKind, Result};

/// The SDK's own deadlines run to minutes, which no lease can afford.
pub(crate) const DEADLINE: Duration = Duration::from_secs(5);

/// `action` is the IAM action that the call needs, such as `sqs:SendMessage`.
pub(crate) async fn call<T, E>(
    action: &'static str,
    deadline: Duration,
    request: impl Future<Output = Result<T, SdkError<E>>>,
) -> Result<T>
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    // Boxed, or every caller's future would be as large as the SDK's.
    let error = match tokio::time::timeout(deadline, Box::pin(request)).await {
        Ok(Ok(output)) => return Ok(output),
        Ok(Err(error)) => match error.code() {
            Some(code) => refusal(action, code, error.message()),
            None => Error::unavailable(format!("{action} failed: {}", causes(&error))),
        },
        Err(_) => Error::unavailable(format!("{action} had no answer within {deadline:?}")),
    };
    count_error(action);
    Err(error)
}

tokio::task_local! {
    static PROBING: ();
}

/// Makes a request that is invalid on purpose, to learn whether IAM allows it.
/// Only a denial is an error, and nothing is counted as one.
pub(crate) async fn probe<T>(request: impl Future<Output = Result<T>>) -> Result<()> {
    match PROBING.scope((), request).await {
        Err(error) if error.kind() == ErrorKind::Denied => Err(error),
        _ => Ok(()),
    }
}

pub(crate) fn count_error(action: &'static str) {
    if PROBING.try_with(|()| ()).is_ok() {
        return;
    }
    super::measure::record(|| {
        metrics::counter!("steadfast_aws_errors_total", "action" => action).increment(1)
    });
}

pub(crate) fn refusal(action: &str, code: &str, message: Option<&str>) -> Error {
    let message = one_line(message.unwrap_or_default(), 1024);
    let kind = kind_of(code);
    let advice = match kind {
        ErrorKind::Denied => {
            format!("; check the credentials, and allow {action} in their IAM policy")
        }
        _ => String::new(),
    };
    Error::new(kind, format!("{action} failed with {code}: {message}{advice}"))
}

/// An unknown code counts as an outage: waiting loses nothing.
fn kind_of(code: &str) -> ErrorKind {
    match code.rsplit(['.', '#']).next().unwrap_or(code).trim_end_matches("Exception") {
        "AccessDenied"
        | "KmsAccessDenied"
        | "UnrecognizedClient"
        | "InvalidClientTokenId"
        | "InvalidSignature"
        | "SignatureDoesNotMatch"
        | "InvalidSecurity"
        | "ExpiredToken"
        | "InvalidAccessKeyId" => ErrorKind::Denied,
        "ResourceNotFound" | "QueueDoesNotExist" | "NonExistentQueue" | "NoSuchKey"
        | "NoSuchBucket" => ErrorKind::Missing,
        "Validation"
        | "ValidationError"
        | "Serialization"
        | "InvalidParameterValue"
        | "MissingParameter"
        | "InvalidMessageContents"
        | "InvalidAddress"
        | "InvalidAttributeName"
        | "InvalidAttributeValue"
        | "ReceiptHandleIsInvalid"
        | "MessageNotInflight"
        | "BatchRequestTooLong"
        | "EmptyBatchRequest"
        | "TooManyEntriesInBatchRequest"
        | "UnsupportedOperation"
        | "ItemCollectionSizeLimitExceeded" => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    }
}

// The SDK's own context printer includes the raw response, which may hold payloads.
fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&link| link.source());
    one_line(&chain.map(ToString::to_string).collect::<Vec<_>>().join(": "), 1024)
}
