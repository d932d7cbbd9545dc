//! What a record's columns mean.

use bytes::Bytes;

use crate::{HeaderValue, Text};

/// What a record's columns mean.
#[derive(Clone, Debug, Default)]
pub struct Event {
    /// Unique within the record's source.
    pub id: Text,
    /// The kind of thing that the event is about.
    pub aggregate: Option<Text>,
    /// Which one of that kind.
    pub key: Option<Text>,
    /// What happened: the `type` field.
    pub kind: Option<Text>,
    /// The payload as stored.
    pub payload: Bytes,
    /// The payload's media type.
    pub content_type: &'static str,
    /// The version of the payload's schema, if the record gives one.
    pub version: Option<Text>,
    /// Shared by all events of one conversation.
    pub correlation_id: Option<Text>,
    /// The id of the event that led to this one.
    pub causation_id: Option<Text>,
    /// W3C trace context.
    pub traceparent: Option<Text>,
    /// W3C vendor trace state.
    pub tracestate: Option<Text>,
    /// The application's own headers.
    pub headers: Vec<(Text, HeaderValue)>,
    /// In microseconds since 1970.
    pub created_at: i64,
}

/// What people look an event up by. Unlike an [`Event`], these can be read from any record.
#[derive(Clone, Debug, Default)]
pub struct EventLabels {
    /// The event's id.
    pub id: String,
    /// Its aggregate.
    pub aggregate: Option<String>,
    /// Its key.
    pub key: Option<String>,
    /// Its type.
    pub kind: Option<String>,
    /// Its correlation id.
    pub correlation_id: Option<String>,
}

/// The first number of a version such as `2`, `2.1` or `v2`.
pub fn major_version(version: &str) -> Option<i64> {
    if let Ok(number) = version.parse() {
        return Some(number);
    }
    let numbers = version.trim().trim_start_matches(['v', 'V']);
    let digits: String = numbers.chars().take_while(char::is_ascii_digit).collect();
    digits.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_is_known_by_its_first_number() {
        let versions = ["2", "2.1", "v2", " V2-beta", "two"].map(major_version);
        assert_eq!(versions, [Some(2), Some(2), Some(2), Some(2), None]);
    }
}
