//! What users write about a table's columns.

use std::collections::BTreeMap;

use postrider_event::{Column, Relation};
use serde::Serialize;

use crate::fields::{Field, is_same_name};

/// How to read one table's rows.
#[derive(Clone, Debug, Default, Serialize)]
pub struct TableConfig {
    /// The column of each field that is not to be found by its usual names. An empty name turns the
    /// field off.
    pub columns: BTreeMap<Field, String>,
    /// Replaces the generated `app_id`.
    pub source: Option<String>,
}

impl TableConfig {
    /// This config without the entries for columns that `relation` lacks.
    ///
    /// The columns of those fields are then found by their usual names.
    pub fn without_columns_absent_from(&self, relation: &Relation) -> Self {
        let is_present = |name: &str| {
            relation
                .columns
                .iter()
                .any(|column| is_same_name(&column.name, name))
        };
        let mut config = self.clone();
        config
            .columns
            .retain(|_, name| name.is_empty() || is_present(name));
        config
    }

    /// Finds the column that stands for `field` among `columns`, and returns its name.
    pub fn column_among<'a>(&self, field: Field, columns: &'a [Column]) -> Option<&'a str> {
        let mut names = columns.iter().map(|column| &*column.name);
        match self.columns.get(&field) {
            Some(configured) if configured.is_empty() => None,
            Some(configured) => names.find(|name| is_same_name(name, configured)),
            None => {
                let is_taken =
                    |name: &str| self.columns.values().any(|other| is_same_name(name, other));
                names.find(|name| field.recognises(name) && !is_taken(name))
            }
        }
    }

    /// Whether the config says that events have no such field.
    pub fn turns_off(&self, field: Field) -> bool {
        self.columns.get(&field).is_some_and(String::is_empty)
    }
}
