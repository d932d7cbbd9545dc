//! How a table's rows are read: by the config first, and then by what its set-up found.
//!
//! A field that neither of them settles is found by its usual names. So is one whose column has gone,
//! which lets `id` be renamed to `event_id`. A column that was passed over before never takes its place.

use std::{collections::BTreeMap, sync::Arc};

use postrider_event::{Column, Relation, Result};
use serde::{Deserialize, Serialize};

use crate::{
    binding::Binding,
    columns::Columns,
    fields::Field,
    recognition::usual_columns,
    table_config::{TableConfig, place_of},
};

/// What has been settled about a table's columns. Checkpoints store it as JSON, so that neither a new column
/// nor a new version of Postrider changes a table's messages.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mapping {
    /// The column of each field that was found without the config, or that there is none.
    pub found: BTreeMap<Field, Columns>,
    /// The columns of the aggregate and the key, also where the config names them. Empty if there is no key.
    pub ordered_by: Vec<String>,
    /// The columns that have a field's usual name, and don't give that field.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub passed_over: Vec<String>,
}

/// A table's config together with its mapping.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// What the user has written.
    pub config: TableConfig,
    /// What applies where the config says nothing.
    pub mapping: Mapping,
}

impl Reading {
    /// For a table that is set up, and had `columns` at its last takeover. Earlier versions stored no mapping,
    /// and knew only the usual names.
    pub fn resume(config: &TableConfig, stored: Option<&Mapping>, columns: &[Column]) -> Self {
        let mapping = stored.cloned().unwrap_or_else(|| {
            let mut mapping = Mapping::default();
            for field in Field::ALL {
                if let [only] = usual_columns(field, columns, config)[..]
                    && !config.columns.contains_key(&field)
                {
                    mapping.found.insert(field, (*columns[only].name).into());
                }
            }
            mapping
        });
        Self {
            config: config.clone(),
            mapping,
        }
    }

    /// What the columns of this shape mean.
    pub fn bind(&self, relation: &Arc<Relation>) -> Result<Binding> {
        Binding::new(relation.clone(), &self.completed_for(&relation.columns))
    }

    /// Fixes in the mapping what `binding` has made of the table as it is today.
    pub fn settle(&mut self, binding: &Binding) {
        for field in Field::ALL {
            let columns = binding.columns(field);
            if self.config.columns.contains_key(&field) {
                continue;
            }
            if !columns.is_none() {
                self.mapping.found.insert(field, columns);
            } else if field.is_sent() {
                // A column that has gone stays on record, for the rows that still have it.
                self.mapping.found.entry(field).or_default();
            }
        }
        let is_passed_over = |name: &&String| {
            let mut fields = Field::ALL.into_iter();
            fields.any(|field| {
                field.recognises(name) && !binding.columns(field).names().contains(name)
            })
        };
        let names = binding.relation.columns.iter().map(|column| &column.name);
        self.mapping.passed_over = names.filter(is_passed_over).cloned().collect();
        self.mapping.ordered_by.clear();
        if binding.has(Field::Key) {
            for field in [Field::Aggregate, Field::Key] {
                let columns = binding.columns(field);
                self.mapping.ordered_by.extend_from_slice(columns.names());
            }
        }
    }

    /// The columns that stand for `field` among these, unless any of them is missing.
    pub fn columns_among(&self, field: Field, columns: &[Column]) -> Option<Columns> {
        let config = self.completed_for(columns);
        let places = match config.columns.get(&field) {
            Some(named) => {
                let places = named.names().iter().map(|name| place_of(name, columns));
                places.collect::<Option<Vec<usize>>>()?
            }
            None => vec![*usual_columns(field, columns, &config).first()?],
        };
        let found: Columns = places.iter().map(|&place| &*columns[place].name).collect();
        (!found.is_none()).then_some(found)
    }

    /// This reading without the config's entries for columns that `relation` lacks.
    pub fn without_columns_absent_from(&self, relation: &Relation) -> Self {
        let mut reading = self.clone();
        let named = &mut reading.config.columns;
        named.retain(|_, columns| are_among(columns, &relation.columns));
        reading
    }

    /// The config, with an entry for each part of the mapping that applies to a shape with these columns.
    fn completed_for(&self, columns: &[Column]) -> TableConfig {
        let mut completed = self.config.clone();
        for (&field, found) in &self.mapping.found {
            let is_taken = found.names().iter().any(|name| self.config.takes(name));
            if are_among(found, columns) && !is_taken {
                completed.columns.entry(field).or_insert(found.clone());
            } else if self.would_fall_on_passed_over(field, columns) {
                completed.columns.entry(field).or_insert(Columns::NONE);
            }
        }
        completed
    }

    fn would_fall_on_passed_over(&self, field: Field, columns: &[Column]) -> bool {
        let usual = usual_columns(field, columns, &self.config);
        matches!(usual[..], [only] if self.mapping.passed_over.contains(&columns[only].name))
    }
}

fn are_among(wanted: &Columns, columns: &[Column]) -> bool {
    let mut names = wanted.names().iter();
    names.all(|name| place_of(name, columns).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recognition::tests::{config, table};

    /// A table with these columns, as a takeover leaves one that an earlier version set up.
    fn settled(names: &str) -> Reading {
        let relation = Arc::new(table(names));
        let mut reading = Reading::resume(&TableConfig::default(), None, &relation.columns);
        let binding = reading.bind(&relation).unwrap();
        reading.settle(&binding);
        reading
    }

    fn read(reading: &Reading, names: &str) -> String {
        reading.bind(&Arc::new(table(names))).unwrap().summary()
    }

    #[test]
    fn a_column_that_is_added_later_is_not_read_unless_it_is_published_at() {
        assert_eq!(
            read(
                &settled("event_type payload"),
                "event_type payload type metadata aggregate_id published_at"
            ),
            r#"type = "event_type", payload = "payload", published_at = "published_at""#
        );
    }

    #[test]
    fn the_config_overrides_the_mapping() {
        let reading = Reading {
            config: config(&[(Field::Key, "customer"), (Field::Type, "")]),
            ..settled("type payload customer")
        };
        assert_eq!(
            read(&reading, "type payload customer"),
            r#"key = "customer", payload = "payload""#
        );
    }

    #[test]
    fn a_column_may_be_renamed_to_another_usual_name() {
        assert_eq!(
            read(&settled("id payload"), "event_id payload"),
            r#"id = "event_id", payload = "payload""#
        );
    }

    #[test]
    fn a_column_that_was_passed_over_does_not_stand_in_for_a_renamed_one() {
        let mut reading = Reading::default();
        reading.mapping.found.insert(Field::Id, "event_id".into());
        let binding = reading.bind(&Arc::new(table("id event_id payload")));
        reading.settle(&binding.unwrap());
        assert_eq!(
            read(&reading, "id event_uuid payload"),
            r#"payload = "payload""#
        );
    }

    #[test]
    fn an_older_shape_falls_back_on_the_mapping_for_a_column_that_it_lacks() {
        let older = table("id payload");
        let reading = Reading {
            config: config(&[(Field::Payload, "body"), (Field::Id, "")]),
            ..settled("id payload")
        };
        let reading = reading.without_columns_absent_from(&older);
        assert_eq!(
            reading.columns_among(Field::Payload, &older.columns),
            Some("payload".into())
        );
        assert_eq!(reading.columns_among(Field::Id, &older.columns), None);
    }

    #[test]
    fn a_mapping_keeps_its_stored_layout() {
        let stored = r#"{"found":{"key":"order_id","type":""},"ordered_by":["order_id"]}"#;
        let mapping: Mapping = serde_json::from_str(stored).unwrap();
        assert!(mapping.found[&Field::Type].is_none());
        assert_eq!(serde_json::to_string(&mapping).unwrap(), stored);
    }
}
