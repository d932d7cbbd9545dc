//! Recognises rows of outbox tables by their keys.

use std::collections::HashSet;

use postrider_event::{Relation, Tuple};
use xxhash_rust::xxh3::Xxh3;

use crate::Outbox;

/// This many rows take about 35 MB.
const CAPACITY: usize = 1_500_000;

/// Some rows. It forgets those that don't fit or have no key, so a row that it lacks may have been added.
#[derive(Debug, Default)]
pub struct RowSet {
    keys: HashSet<u128>,
}

impl RowSet {
    /// Adds a row of `outbox`, which may have an earlier shape of the table.
    pub fn insert(&mut self, outbox: &Outbox, relation: &Relation, row: &Tuple) {
        if !self.is_full() {
            self.keys.extend(key(outbox, relation, row));
        }
    }

    /// Whether it is certain that this row was added.
    pub fn contains(&self, outbox: &Outbox, relation: &Relation, row: &Tuple) -> bool {
        !self.is_empty() && key(outbox, relation, row).is_some_and(|key| self.keys.contains(&key))
    }

    /// Whether it has no row.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Whether it takes no more rows.
    pub fn is_full(&self) -> bool {
        self.keys.len() >= CAPACITY
    }
}

fn key(outbox: &Outbox, relation: &Relation, row: &Tuple) -> Option<u128> {
    let table = &outbox.table;
    let mut names: Vec<&str> = table.row_key.iter().map(|column| &*column.name).collect();
    if names.is_empty() {
        names.push(outbox.id_column.as_deref()?);
    }
    let mut hash = Xxh3::new();
    hash.update(relation.source.as_bytes());
    for name in names {
        let value = row.value(relation.column_later_called(name, &table.relation.columns)?)?;
        hash.update(&value.len().to_le_bytes());
        hash.update(value);
    }
    Some(hash.digest128())
}
