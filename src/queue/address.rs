use crate::base::text::one_line;
use crate::base::{Error, Result};

/// A queue, as given by name, URL or ARN.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Address {
    pub name: String,
    pub account: Option<String>,
    pub url: Option<String>,
    /// Known only from an ARN.
    region: Option<String>,
}

impl Address {
    #[cfg(any(test, feature = "testing"))]
    pub fn named(name: String) -> Self {
        Self { name, account: None, url: None, region: None }
    }

    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim().trim_end_matches('/');
        let (name, account, url) = match text.split(':').collect::<Vec<_>>()[..] {
            ["arn", _, "sqs", _, account, name] => (name, Some(account), None),
            ["http" | "https", ..] => (name_in(text), None, Some(text)),
            _ => (text, None, None),
        };
        let stem = name.strip_suffix(".fifo").unwrap_or(name);
        if stem.is_empty()
            || name.len() > 80
            || !stem.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
        {
            return Err(Error::invalid(format!(
                "`{}` is not a queue's name, URL or ARN; a name has up to 80 of A-Z, a-z, 0-9, `_` and `-`",
                one_line(text, 200)
            )));
        }
        Ok(Self {
            name: name.to_owned(),
            account: account.map(str::to_owned),
            url: url.map(str::to_owned),
            region: region_in(text).map(str::to_owned),
        })
    }

    /// A client asks its own region, where another queue may have the same name.
    pub(super) fn check_region(&self, found_arn: &str) -> Result<()> {
        match (self.region.as_deref(), region_in(found_arn)) {
            (Some(wanted), Some(found)) if wanted != found => Err(Error::invalid(format!(
                "its ARN is in {}, but the client is in {found}; set AWS_REGION",
                one_line(wanted, 40)
            ))),
            _ => Ok(()),
        }
    }
}

fn region_in(arn: &str) -> Option<&str> {
    arn.strip_prefix("arn:")?.split(':').nth(2)
}

pub(super) fn name_in(url: &str) -> &str {
    url.rsplit('/').next().unwrap_or(url)
}

/// A group id proves nothing: on a standard queue it only asks for fairness.
pub(crate) fn is_fifo(name: &str) -> bool {
    name.ends_with(".fifo")
}
