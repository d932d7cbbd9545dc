//! Rows as Postgres sent them, and the shapes of their tables.

use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Audience, Position, Tuple};

/// The `table` of events that were written to the WAL only.
pub const EMITTED: &str = "postrider.emit";

/// The `table` of a dead letter whose stored row can't be read.
pub const DAMAGED: &str = "postrider.damaged";

/// What a column's text means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ColumnKind {
    /// `json` or `jsonb`.
    Json,
    /// `bytea`, in hex format.
    Bytea,
    /// Any integer, floating-point or `numeric` type.
    Number,
    /// `t` or `f`.
    Boolean,
    /// Everything else.
    Text,
}

/// One column of a [`Relation`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The name, unquoted.
    pub name: String,
    /// What its text means.
    pub kind: ColumnKind,
}

/// The shape that a table had when a row was inserted. Dead letters store it as JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Relation {
    /// The configured table as `schema.name`, also for a row of one of its partitions.
    pub table: String,
    /// Names the scope in which event ids are unique.
    #[serde(deserialize_with = "empty_if_null")]
    pub source: String,
    /// The columns, in the order of a tuple's values.
    pub columns: Vec<Column>,
    /// Whom its rows are for, if a backfill has read them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backfill: Option<Audience>,
}

/// `postrider.store_failed` stores its `source` argument as it is given, NULL included.
fn empty_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

impl Relation {
    /// The shape of an emitted event, as `postrider.emit` builds it. Only a scheduled event has the last value.
    pub fn emitted(source: String) -> Self {
        let names = [
            "id",
            "aggregate_type",
            "aggregate_id",
            "type",
            "version",
            "correlation_id",
            "causation_id",
            "traceparent",
            "headers",
            "payload",
            "deliver_at",
        ];
        let kind = |name| match name {
            "version" => ColumnKind::Number,
            "headers" => ColumnKind::Json,
            _ => ColumnKind::Text,
        };
        Self {
            table: EMITTED.into(),
            source,
            columns: names
                .map(|name| Column {
                    name: name.into(),
                    kind: kind(name),
                })
                .into(),
            backfill: None,
        }
    }

    /// Whether its rows are for only some routes or one queue. What becomes of such a row says nothing of
    /// whether its event was delivered.
    pub fn is_for_some(&self) -> bool {
        let audience = self.backfill.as_ref();
        audience.is_some_and(|audience| *audience != Audience::default())
    }

    /// The index of the column with exactly this name.
    pub fn column(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    /// The index of the column that is called `name` in `later`, a newer shape of the same table.
    ///
    /// Replication sends only the columns' names and order. A column that has gone is taken to have been
    /// renamed if a new one of the same kind stands in its place, between the same neighbours.
    pub fn column_later_called(&self, name: &str, later: &[Column]) -> Option<usize> {
        if let Some(unchanged) = self.column(name) {
            return Some(unchanged);
        }
        let is_new = |column: &&Column| self.column(&column.name).is_none();
        let is_gone = |column: &&Column| later.iter().all(|other| other.name != column.name);

        let place = later.iter().position(|column| column.name == name)?;
        let offset = later[..place].iter().rev().take_while(is_new).count();
        let new_run = &later[place - offset..];
        let gone_start = match later[..place - offset].last() {
            Some(neighbour) => self.column(&neighbour.name)? + 1,
            None => 0,
        };
        let new_count = new_run.iter().take_while(is_new).count();
        let gone_count = self.columns[gone_start..]
            .iter()
            .take_while(is_gone)
            .count();
        // Only the end of a table can gain columns.
        let has_grown = new_count == new_run.len() && new_count > gone_count;
        let lines_up = offset < gone_count && (new_count == gone_count || has_grown);
        let found = gone_start + offset;
        (lines_up && self.columns[found].kind == later[place].kind).then_some(found)
    }
}

/// One committed row or emitted message, before anything is made of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// The shape of `tuple`.
    pub relation: Arc<Relation>,
    /// Its place in commit order.
    pub position: Position,
    /// When its transaction committed, in microseconds since 1970 by the database's clock.
    pub committed_at: i64,
    /// Its transaction, while the row may not yet be visible to other sessions.
    pub xid: Option<u32>,
    /// Its values.
    pub tuple: Tuple,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn columns(names: &str) -> Vec<Column> {
        names
            .split(' ')
            .map(|name| Column {
                name: name.into(),
                kind: ColumnKind::Text,
            })
            .collect()
    }

    fn former_name(earlier: &str, later: &str, name: &str) -> Option<String> {
        let relation = Relation {
            table: String::new(),
            source: String::new(),
            columns: columns(earlier),
            backfill: None,
        };
        let found = relation.column_later_called(name, &columns(later))?;
        Some(relation.columns[found].name.clone())
    }

    #[test]
    fn a_renamed_column_is_found_by_its_place() {
        assert_eq!(former_name("id a body", "id b body", "b").unwrap(), "a");
        assert_eq!(former_name("a b body", "x y body", "y").unwrap(), "b");
        assert_eq!(
            former_name("id gone body a", "id body b added", "b").unwrap(),
            "a"
        );
    }

    #[test]
    fn an_added_column_or_an_unclear_change_gives_no_column() {
        assert_eq!(former_name("id body", "id body b", "b"), None);
        assert_eq!(former_name("id a body", "id body b", "b"), None);
        assert_eq!(former_name("id a other body", "id b body", "b"), None);
    }

    #[test]
    fn a_stored_shape_may_have_no_source() {
        use serde::de::value::{Error, UnitDeserializer};
        assert_eq!(empty_if_null(UnitDeserializer::<Error>::new()).unwrap(), "");
    }
}
