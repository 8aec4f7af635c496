use serde::{Deserialize, Serialize};

use super::{Attribute, Message};

const CLASS: &str = "software.amazon.payloadoffloading.PayloadS3Pointer";
const LEGACY_CLASS: &str = "com.amazon.sqs.javamessaging.MessageS3Pointer";

/// Where a large payload is, in the format of AWS's extended clients.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pointer {
    #[serde(rename = "s3BucketName")]
    pub bucket: String,
    #[serde(rename = "s3Key")]
    pub key: String,
}

impl Pointer {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        payload.trim_ascii_start().starts_with(b"[").then_some(())?;
        let (class, pointer): (&str, Self) = serde_json::from_slice(payload).ok()?;
        matches!(class, CLASS | LEGACY_CLASS).then_some(pointer)
    }

    /// Puts this pointer in place of the message's body, and returns that body.
    pub fn replace_body(&self, message: &mut Message) -> String {
        let size = Attribute { data_type: "Number".into(), value: message.body.len().to_string() };
        message.attributes.insert("ExtendedPayloadSize".into(), size);
        std::mem::replace(&mut message.body, serde_json::json!([CLASS, self]).to_string())
    }
}
