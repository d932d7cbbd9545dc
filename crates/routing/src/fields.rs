//! The fields of an event, and their usual column names.

use serde::{Deserialize, Serialize};

/// What a column can mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "see `postrider_event::Event`")]
pub enum Field {
    Id,
    Aggregate,
    Key,
    Type,
    Payload,
    Version,
    CorrelationId,
    CausationId,
    Traceparent,
    Tracestate,
    Headers,
    CreatedAt,
    PublishedAt,
    DeliverAt,
}

impl Field {
    /// Every field. `field as usize` is its index here.
    pub const ALL: [Self; 14] = [
        Self::Id,
        Self::Aggregate,
        Self::Key,
        Self::Type,
        Self::Payload,
        Self::Version,
        Self::CorrelationId,
        Self::CausationId,
        Self::Traceparent,
        Self::Tracestate,
        Self::Headers,
        Self::CreatedAt,
        Self::PublishedAt,
        Self::DeliverAt,
    ];

    /// Its name in configs and templates.
    pub fn name(self) -> &'static str {
        match self {
            Self::Aggregate => "aggregate",
            Self::Key => "key",
            Self::DeliverAt => "deliver_at",
            // The other fields are named after their most usual column.
            _ => self.usual_names()[0],
        }
    }

    /// Whether messages show it. The other fields only tell the relay what to do with a row.
    pub fn is_sent(self) -> bool {
        !matches!(self, Self::PublishedAt | Self::DeliverAt)
    }

    /// The column that gives the field to one stored row, whatever its table's columns mean.
    pub fn edited_column(self) -> String {
        format!("postrider.{}", self.name())
    }

    /// Whether this is one of its usual column names.
    pub fn recognises(self, column: &str) -> bool {
        self.usual_names()
            .iter()
            .any(|known| is_same_name(column, known))
    }

    /// Tables that were set up before mappings were stored are read by these names, so the lists must not
    /// change. A new name belongs in `guess/names.rs`.
    pub(crate) fn usual_names(self) -> &'static [&'static str] {
        match self {
            Self::Id => &["id", "event_id", "message_id"],
            Self::Aggregate => &["aggregate_type"],
            Self::Key => &["aggregate_id"],
            Self::Type => &["type", "event_type", "message_type"],
            Self::Payload => &["payload"],
            Self::Version => &["version", "schema_version", "event_version"],
            Self::CorrelationId => &["correlation_id"],
            Self::CausationId => &["causation_id"],
            Self::Traceparent => &["traceparent", "tracingspancontext"],
            Self::Tracestate => &["tracestate"],
            Self::Headers => &["headers", "metadata"],
            Self::CreatedAt => &["created_at"],
            Self::PublishedAt => &["published_at"],
            Self::DeliverAt => &[],
        }
    }
}

/// A name in lower case, without its underscores.
pub(crate) fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars()
        .filter(|&letter| letter != '_')
        .flat_map(char::to_lowercase)
}

/// Whether two names differ only in letter case and underscores.
pub(crate) fn is_same_name(one: &str, other: &str) -> bool {
    letters(one).eq(letters(other))
}
