use std::sync::Arc;

use async_trait::async_trait;

use crate::base::text::one_line;
use crate::base::{Error, Result};
use crate::message::{Message, Pointer};

/// S3.
#[async_trait]
pub(crate) trait Objects: Send + Sync {
    /// `None` if the object has more than `max_bytes`.
    async fn get(&self, at: &Pointer, max_bytes: usize) -> Result<Option<Vec<u8>>>;

    async fn put(&self, at: &Pointer, bytes: Vec<u8>) -> Result<()>;
}

/// Payloads kept in S3. Nothing here deletes one: a duplicate, a retry or a replay may still need it.
#[derive(Clone)]
pub(crate) struct LargePayloads {
    pub objects: Arc<dyn Objects>,
    /// Uploads go to the first; downloads may come from any.
    pub buckets: Vec<String>,
    pub max_bytes: usize,
}

impl LargePayloads {
    pub async fn download(&self, at: &Pointer) -> Result<Vec<u8>> {
        let place = format!("s3://{}/{}", one_line(&at.bucket, 80), one_line(&at.key, 200));
        if !self.buckets.contains(&at.bucket) || !(1..=1024).contains(&at.key.len()) {
            return Err(Error::invalid(format!(
                "{place} is not an object in a bucket that STEADFAST_PAYLOAD_BUCKET allows"
            )));
        }
        let payload =
            self.objects.get(at, self.max_bytes).await.map_err(|error| error.context(&place))?;
        payload.ok_or_else(|| self.too_large(&place))
    }

    /// Leaves a pointer in `message`, and returns the upload that must finish before it is sent.
    pub fn offload(
        &self,
        message: &mut Message,
        name: String,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        if message.body.len() > self.max_bytes {
            return Err(self.too_large("the payload"));
        }
        let at = Pointer { bucket: self.buckets.first().cloned().unwrap_or_default(), key: name };
        let (objects, body) = (self.objects.clone(), at.replace_body(message));
        Ok(async move { objects.put(&at, body.into_bytes()).await })
    }

    fn too_large(&self, what: &str) -> Error {
        Error::invalid(format!(
            "{what} is over the limit of {} bytes (STEADFAST_PAYLOAD_LIMIT)",
            self.max_bytes
        ))
    }
}
