//! What users write about a table's columns.

use std::collections::BTreeMap;

use postrider_event::Column;
use serde::Serialize;

use crate::{
    columns::Columns,
    fields::{Field, is_same_name},
};

/// How to read one table's rows.
#[derive(Clone, Debug, Default, Serialize)]
pub struct TableConfig {
    /// The columns of each field that the config names or turns off.
    pub columns: BTreeMap<Field, Columns>,
    /// Replaces the generated `app_id`.
    pub source: Option<String>,
}

impl TableConfig {
    /// Whether the config says that events have no such field.
    pub fn turns_off(&self, field: Field) -> bool {
        self.columns.get(&field).is_some_and(Columns::is_none)
    }

    /// Whether it gives this column to some field.
    pub(crate) fn takes(&self, column: &str) -> bool {
        let mut names = self.columns.values().flat_map(Columns::names);
        names.any(|name| is_same_name(name, column))
    }

    /// Its `columns` line with these entries added. A table has only one such line.
    pub fn line_with(&self, added: impl IntoIterator<Item = (Field, Columns)>) -> String {
        let mut columns = self.columns.clone();
        columns.extend(added);
        format!("columns = {{ {} }}", entries(columns))
    }
}

/// Lists fields with their columns, as a config does.
pub(crate) fn entries(columns: impl IntoIterator<Item = (Field, Columns)>) -> String {
    let entries = columns
        .into_iter()
        .map(|(field, columns)| format!("{} = {columns}", field.name()));
    entries.collect::<Vec<_>>().join(", ")
}

/// The place of the column that a config means by `name`. An exact match wins over one in another spelling.
pub fn place_of(name: &str, columns: &[Column]) -> Option<usize> {
    let in_other_spelling = || {
        columns
            .iter()
            .position(|column| is_same_name(&column.name, name))
    };
    columns
        .iter()
        .position(|column| column.name == name)
        .or_else(in_other_spelling)
}
