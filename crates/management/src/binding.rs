//! Whether one binding of an exchange passes a message on.

use postrider_delivery::matches_topic;
use postrider_event::{HeaderValue, Text};
use serde_json::Value;

use crate::answers::{Binding, Table};

/// How sure it is that a message gets somewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// It depends on something that is not known.
    Possible,
    /// It does, unless the broker changes.
    Certain,
}

/// What is known of a message.
#[derive(Clone, Copy, Default)]
pub(crate) struct Known<'a> {
    pub routing_key: Option<&'a str>,
    pub headers: Option<&'a [(Text, HeaderValue)]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExchangeKind {
    Direct,
    Topic,
    Fanout,
    Headers,
    /// The delayed message plugin's, which routes as some other type does, but later.
    Delaying,
    Unknown,
}

impl ExchangeKind {
    pub(crate) fn named(name: &str) -> Self {
        match name {
            "direct" => Self::Direct,
            "topic" => Self::Topic,
            "fanout" => Self::Fanout,
            "headers" => Self::Headers,
            "x-delayed-message" => Self::Delaying,
            _ => Self::Unknown,
        }
    }

    /// `None` means that the binding certainly does not pass the message on.
    pub(crate) fn passes(self, binding: &Binding, message: Known) -> Option<Certainty> {
        let key = binding.routing_key.as_str();
        let passes = match self {
            Self::Fanout => Some(true),
            Self::Topic if key == "#" => Some(true),
            Self::Topic => message.routing_key.map(|own| matches_topic(key, own)),
            Self::Direct => message.routing_key.map(|own| own == key),
            Self::Headers => message
                .headers
                .and_then(|headers| matches_headers(&binding.arguments, headers)),
            Self::Delaying | Self::Unknown => None,
        };
        match passes {
            Some(passes) => passes.then_some(Certainty::Certain),
            None => Some(Certainty::Possible),
        }
    }
}

/// `None` means that it can't be told.
fn matches_headers(arguments: &Table, headers: &[(Text, HeaderValue)]) -> Option<bool> {
    let mode = arguments
        .get("x-match")
        .map_or(Some("all"), Value::as_str)?;
    let counts =
        |name: &str| name != "x-match" && (mode.ends_with("-with-x") || !name.starts_with("x-"));
    let mut matches = Vec::new();
    for (name, wanted) in arguments.iter().filter(|(name, _)| counts(name)) {
        let header = headers.iter().find(|(header, _)| header == name.as_str());
        matches.push(header.map_or(Some(false), |(_, value)| is_same(value, wanted)));
    }
    // One match decides for `any`, and one mismatch for `all`.
    let deciding = match mode {
        "any" | "any-with-x" => true,
        "all" | "all-with-x" => false,
        _ => return None,
    };
    if matches.contains(&Some(deciding)) {
        Some(deciding)
    } else if matches.contains(&None) {
        None
    } else {
        Some(!deciding)
    }
}

fn is_same(header: &HeaderValue, argument: &Value) -> Option<bool> {
    match (header, argument) {
        // This is how the API writes a void, which matches any value.
        (_, Value::String(text)) if text == "undefined" => None,
        (HeaderValue::Text(own), Value::String(text)) => Some(**own == **text),
        (HeaderValue::Integer(own), Value::Number(number)) => number.as_i64().map(|n| n == *own),
        (HeaderValue::Boolean(own), Value::Bool(boolean)) => Some(own == boolean),
        (_, Value::Null) => None,
        _ => Some(false),
    }
}
