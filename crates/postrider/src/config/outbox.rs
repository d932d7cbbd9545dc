//! An `[[outbox]]` section, as it is written.

use std::collections::BTreeMap;

use postrider_outbox::AfterPublish;
use postrider_routing::Field;
use serde::Deserialize;

use super::span::Span;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [[outbox]] section")]
pub(super) struct OutboxSection {
    pub table: Option<String>,
    pub columns: BTreeMap<Field, String>,
    pub source: Option<String>,
    pub after_publish: AfterPublish,
    pub retention: Option<Span>,
}
