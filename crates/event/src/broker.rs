//! Which broker is meant.

use std::{fmt, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

const DEFAULT_NAME: &str = "default";
const LONGEST_NAME: usize = 63;

/// A hash of a broker's name. It is stored, so it is fixed for good.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct BrokerId(pub(crate) u32);

impl BrokerId {
    /// The broker of `[rabbitmq]`.
    pub const DEFAULT: Self = Self(0);

    /// XORed into a hash, it sets this broker's values apart. Those of the default broker stay as they are.
    pub fn salt(self) -> u64 {
        u64::from(self.0).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

/// What a config calls a broker. It is safe in a shell, a label and a log line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BrokerName {
    text: Arc<str>,
    id: BrokerId,
}

impl BrokerName {
    /// What stands for it in messages under way and in the store.
    pub fn id(&self) -> BrokerId {
        self.id
    }

    /// Whether it is the broker of `[rabbitmq]`.
    pub fn is_default(&self) -> bool {
        self.id == BrokerId::DEFAULT
    }

    /// As it is written.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl Default for BrokerName {
    fn default() -> Self {
        Self {
            text: DEFAULT_NAME.into(),
            id: BrokerId::DEFAULT,
        }
    }
}

impl FromStr for BrokerName {
    type Err = String;

    /// The error leaves the text out, since a URL with its password may have been given in its place.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let begins_well = text.starts_with(|first: char| first.is_ascii_alphanumeric());
        if !begins_well || text.len() > LONGEST_NAME || !text.bytes().all(is_allowed) {
            return Err(format!(
                "a broker's name has 1 to {LONGEST_NAME} letters, digits, `-`, `_` and `.`, \
                and begins with a letter or digit"
            ));
        }
        if text == DEFAULT_NAME {
            return Ok(Self::default());
        }
        let hash = xxh3_64(text.as_bytes()) as u32;
        Ok(Self {
            text: text.into(),
            id: BrokerId(hash.max(1)),
        })
    }
}

impl TryFrom<String> for BrokerName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<BrokerName> for String {
    fn from(name: BrokerName) -> Self {
        name.as_str().into()
    }
}

impl fmt::Display for BrokerName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_keep_the_values_that_are_stored() {
        let id = |name: &str| name.parse::<BrokerName>().unwrap().id();
        assert_eq!(id("default").salt(), 0);
        assert_eq!(id("eu"), BrokerId(2_415_063_471));
    }

    #[test]
    fn a_name_that_would_need_quoting_is_refused_and_not_repeated() {
        for name in ["", "-x", "a b", "é", "amqp://u:hunter2@h", &"x".repeat(64)] {
            let problem = name.parse::<BrokerName>().unwrap_err();
            assert!(!problem.contains("hunter2"), "{problem}");
        }
    }
}
