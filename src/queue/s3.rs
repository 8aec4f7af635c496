//! Large payloads on S3.

use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_s3::Client;

use super::payloads::Objects;
use crate::base::{Error, Result, aws};
use crate::message::Pointer;

const TRANSFER_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct S3(pub Client);

#[async_trait]
impl Objects for S3 {
    async fn get(&self, at: &Pointer, max_bytes: usize) -> Result<Option<Vec<u8>>> {
        let request = self.0.get_object().bucket(&at.bucket).key(&at.key);
        let mut object = aws::call("s3:GetObject", aws::DEADLINE, request.send()).await?;
        if object.content_length.is_some_and(|length| length.unsigned_abs() > max_bytes as u64) {
            return Ok(None);
        }
        let broken = |cause: &dyn std::fmt::Display| {
            Error::unavailable(format!("the download broke off: {cause}"))
        };
        let download = async {
            let mut payload = Vec::new();
            while let Some(chunk) = object.body.try_next().await.map_err(|error| broken(&error))? {
                payload.extend_from_slice(&chunk);
                if payload.len() > max_bytes {
                    return Ok(None);
                }
            }
            Ok(Some(payload))
        };
        tokio::time::timeout(TRANSFER_DEADLINE, download).await.map_err(|late| broken(&late))?
    }

    async fn put(&self, at: &Pointer, bytes: Vec<u8>) -> Result<()> {
        let request = self.0.put_object().bucket(&at.bucket).key(&at.key).body(bytes.into());
        aws::call("s3:PutObject", TRANSFER_DEADLINE, request.send()).await.map(drop)
    }
}
