use serde::Deserialize;

/// One record of an S3 event notification. Each record of a message is a job of its own.
///
/// Take it with [`Handler::named`](crate::Handler::named). Any other type that can be deserialized
/// from a record will also do.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(from = "Wire")]
#[non_exhaustive]
pub struct S3Record {
    /// Such as `ObjectCreated:Put`.
    pub event_name: String,
    /// The bucket's name.
    pub bucket: String,
    /// The object's key, decoded.
    pub key: String,
    /// The object's size in bytes. Removals have none.
    pub size: Option<u64>,
    /// The object's ETag.
    pub etag: Option<String>,
    /// The object's version, in a versioned bucket.
    pub version_id: Option<String>,
    /// Orders the events of one key.
    pub sequencer: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Wire {
    event_name: String,
    s3: Entity,
}

#[derive(Deserialize)]
struct Entity {
    bucket: Bucket,
    object: Object,
}

#[derive(Deserialize)]
struct Bucket {
    name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Object {
    key: String,
    size: Option<u64>,
    e_tag: Option<String>,
    version_id: Option<String>,
    sequencer: Option<String>,
}

impl From<Wire> for S3Record {
    fn from(Wire { event_name, s3: Entity { bucket, object } }: Wire) -> Self {
        // Keys are form-encoded. The leading `=` makes the whole key one field's value.
        let field = format!("={}", object.key.replace('&', "%26"));
        let key = form_urlencoded::parse(field.as_bytes()).map(|(_, value)| value).collect();
        Self {
            event_name,
            bucket: bucket.name,
            key,
            size: object.size,
            etag: object.e_tag,
            version_id: object.version_id,
            sequencer: object.sequencer,
        }
    }
}
