//! What SQS accepts. Checked before sending, and enforced by the memory queue.

use std::time::Duration;

use super::{Attribute, Message};
use crate::base::text::one_line;
use crate::base::{Error, Result};

pub(crate) const MAX_BYTES: usize = 1_048_576;
pub(crate) const MAX_ATTRIBUTES: usize = 10;
pub(crate) const MAX_BATCH: usize = 10;
pub(crate) const MAX_DELAY: Duration = Duration::from_secs(900);
/// Counted from the receive, whatever extensions follow.
pub(crate) const MAX_HIDDEN: Duration = Duration::from_secs(43_200);
pub(crate) const LONG_POLL: Duration = Duration::from_secs(20);

impl Message {
    /// The size as SQS counts it.
    pub fn size(&self) -> usize {
        let attribute_size = |(name, attribute): (&String, &Attribute)| {
            let value = attribute.as_bytes().map_or(attribute.value.len(), |bytes| bytes.len());
            name.len() + attribute.data_type.len() + value
        };
        self.body.len() + self.attributes.iter().map(attribute_size).sum::<usize>()
    }

    /// Whether a queue that takes `max_bytes` would accept the message.
    pub fn check(&self, max_bytes: usize) -> Result<()> {
        let (size, count) = (self.size(), self.attributes.len());
        if size > max_bytes {
            return Err(Error::invalid(format!(
                "the message is {size} bytes with its attributes, over the queue's limit of {max_bytes} bytes"
            )));
        }
        if count > MAX_ATTRIBUTES {
            return Err(Error::invalid(format!(
                "the message has {count} attributes, steadfast's own included, over SQS's limit of {MAX_ATTRIBUTES}"
            )));
        }
        check_text(&self.body).map_err(|fault| Error::invalid(format!("the body {fault}")))?;
        for (name, attribute) in &self.attributes {
            check_attribute_name(name).and_then(|()| check_text(&attribute.value)).map_err(
                |fault| Error::invalid(format!("attribute `{}` {fault}", one_line(name, 80))),
            )?;
        }
        match &self.group {
            Some(group) if !is_group_id(group) => Err(Error::invalid(format!(
                "the group `{}` must be 1 to 128 ASCII letters, digits or punctuation marks, with no spaces",
                one_line(group, 80)
            ))),
            _ => Ok(()),
        }
    }
}

pub(crate) fn is_group_id(id: &str) -> bool {
    (1..=128).contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_graphic())
}

fn check_text(text: &str) -> Result<(), String> {
    let allowed = |character: &char| matches!(character, '\t' | '\n' | '\r' | ' '..='\u{FFFD}' | '\u{10000}'..);
    match text.chars().find(|character| !allowed(character)) {
        Some(character) => {
            Err(format!("holds U+{:04X}, which SQS does not allow", u32::from(character)))
        }
        None if text.is_empty() => Err("is empty, which SQS does not allow".into()),
        None => Ok(()),
    }
}

fn check_attribute_name(name: &str) -> Result<(), String> {
    let is_word = |word: &str| {
        !word.is_empty()
            && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
    };
    let lowercase = name.to_ascii_lowercase();
    if name.len() > 256 || !name.split('.').all(is_word) {
        Err("must be named with at most 256 of A-Z, a-z, 0-9, `_` and `-`, and single dots between them".into())
    } else if lowercase.starts_with("aws.") || lowercase.starts_with("amazon.") {
        Err("has a prefix that AWS reserves".into())
    } else {
        Ok(())
    }
}
