//! An `[[outbox]]` section, as it is written.

use std::collections::BTreeMap;

use postrider_outbox::AfterPublish;
use postrider_routing::{Columns, Field};
use serde::{Deserialize, Deserializer, de::Error};

use super::span::Span;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [[outbox]] section")]
pub(super) struct OutboxSection {
    pub table: Option<String>,
    #[serde(deserialize_with = "columns")]
    pub columns: BTreeMap<Field, Columns>,
    pub source: Option<String>,
    pub after_publish: AfterPublish,
    pub retention: Option<Span>,
}

fn columns<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<Field, Columns>, D::Error> {
    let fields = BTreeMap::<Field, Columns>::deserialize(deserializer)?;
    for (&field, columns) in &fields {
        if columns.names().len() > 1 && field != Field::Key {
            return Err(D::Error::custom(format!(
                "only the key can have several columns, and {} has {columns}",
                field.name()
            )));
        }
    }
    Ok(fields)
}
