//! Tells the version of a payload's schema from a number that counts an aggregate's changes.

use std::collections::HashSet;

use super::facts::{ColumnFacts, Uniqueness, ValueType};

/// Few events have had more schemas than this.
const MOST_SCHEMAS: usize = 10;

/// Whether `version` seems to count the changes of what the `key` columns name.
pub(super) fn counts_changes(version: &ColumnFacts, key: &[&ColumnFacts]) -> bool {
    version.value_type == ValueType::Integer
        && (version.uniqueness != Uniqueness::None
            // Counters for optimistic locking begin at 0, and schemas at 1.
            || version.values().any(|value| value == "0")
            || version.distinct_values() > MOST_SCHEMAS
            || differs_within_each_key(version, key))
}

/// Whether some key has several events, and no key has a version twice.
fn differs_within_each_key(version: &ColumnFacts, key: &[&ColumnFacts]) -> bool {
    let mut keys = HashSet::new();
    let mut versions = HashSet::new();
    for (row, number) in version.samples.iter().enumerate() {
        let values: Vec<&String> = key
            .iter()
            .filter_map(|column| column.samples.get(row)?.as_ref())
            .collect();
        if values.is_empty() || number.is_none() {
            continue;
        }
        keys.insert(values.clone());
        if !versions.insert((values, number)) {
            return false;
        }
    }
    keys.len() < versions.len()
}
