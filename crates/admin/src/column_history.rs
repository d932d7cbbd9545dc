//! Which columns have stood for each field of a table's events.
//!
//! A row in the slot has the columns that its table had when it was inserted, while the config describes
//! the table as it is today. Without this history, a row from before a rename would go out with no key.

use std::{collections::BTreeMap, sync::Arc};

use postrider_checkpoint::Checkpoint;
use postrider_event::{Column, Fault, Lsn, Relation, Result};
use postrider_outbox::Table;
use postrider_routing::{Binding, Field, TableConfig};
use serde::{Deserialize, Serialize};

/// Without these, events would lose their order or their ids.
pub(crate) const ESSENTIAL: [Field; 3] = [Field::Key, Field::Aggregate, Field::Id];

/// The history of each table, by the name that its records carry. Checkpoints store it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ColumnHistory(BTreeMap<String, BTreeMap<Field, FieldHistory>>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct FieldHistory {
    /// Every row that commits from here on has the field.
    since: Lsn,
    /// The latest is last.
    columns: Vec<String>,
}

impl ColumnHistory {
    /// What the checkpoint has stored.
    pub fn of(checkpoint: &Checkpoint) -> Self {
        Self::deserialize(&checkpoint.column_history).unwrap_or_default()
    }

    /// The history as a checkpoint stores it.
    pub fn to_json(&self) -> serde_json::Value {
        serde_json::json!(self)
    }

    /// Begins the history of a table that has none, from the columns that its set-up or last takeover saw.
    pub fn begin(&mut self, checkpoint: &Checkpoint, table: &Table, reading: &TableConfig) {
        if self.0.contains_key(table.name()) {
            return;
        }
        let mark = checkpoint.fingerprint.mark_of(table.oid);
        let columns = mark
            .map_or(&table.relation.columns, |mark| &mark.columns)
            .clone();
        let then = Relation {
            columns,
            ..Relation::clone(&table.relation)
        };
        let mut adapted = reading.without_columns_absent_from(&then);
        for field in Field::ALL {
            if let Some(former) = renamed(&then, reading, field, &table.relation.columns) {
                adapted.columns.insert(field, former.into());
            }
        }
        if let Ok(binding) = Binding::new(Arc::new(then), &adapted) {
            self.note(table.name(), &binding, reading, Lsn(0));
        }
    }

    /// Takes note of the columns of a row that commits at `lsn`.
    pub fn note(&mut self, table: &str, binding: &Binding, reading: &TableConfig, lsn: Lsn) {
        let fields = self.0.entry(table.into()).or_default();
        fields.retain(|&field, _| !reading.turns_off(field));
        for field in Field::ALL {
            let Some(column) = binding.column_name(field) else {
                continue;
            };
            let known = fields.entry(field).or_insert(FieldHistory {
                since: lsn,
                columns: Vec::new(),
            });
            if !known.columns.iter().any(|other| other == column) {
                known.columns.push(column.into());
            }
        }
    }

    fn field(&self, table: &str, field: Field, lsn: Lsn) -> Option<&FieldHistory> {
        self.0
            .get(table)?
            .get(&field)
            .filter(|known| known.since <= lsn)
    }

    /// How to read a row that committed at `lsn` in an earlier shape of a table that now has the columns `today`.
    pub fn reading_for(
        &self,
        row: &Relation,
        lsn: Lsn,
        reading: &TableConfig,
        today: &[Column],
    ) -> TableConfig {
        let mut adapted = reading.without_columns_absent_from(row);
        for field in Field::ALL {
            let is_wanted = reading.columns.contains_key(&field)
                || reading.column_among(field, today).is_some();
            if !is_wanted
                || reading.turns_off(field)
                || reading.column_among(field, &row.columns).is_some()
            {
                continue;
            }
            let Some(known) = self.field(&row.table, field, lsn) else {
                continue;
            };
            let former = known
                .columns
                .iter()
                .rev()
                .map(String::as_str)
                .find(|name| row.column(name).is_some());
            if let Some(column) = former.or_else(|| renamed(row, reading, field, today)) {
                adapted.columns.insert(field, column.into());
            }
        }
        adapted
    }

    /// Fails if a row that commits at `lsn` lacks an essential field that earlier ones had.
    pub fn require_essentials(
        &self,
        table: &str,
        binding: &Binding,
        reading: &TableConfig,
        lsn: Lsn,
    ) -> Result<()> {
        let is_lacking =
            |field: &Field| binding.column_name(*field).is_none() && !reading.turns_off(*field);
        for field in ESSENTIAL.into_iter().filter(is_lacking) {
            if let Some(column) = self
                .field(table, field, lsn)
                .and_then(|known| known.columns.last())
            {
                let field = field.name();
                return Err(Fault::setup(
                    format!(
                        "table {table} or the config no longer has the column {column:?}, \
                        which was the event's {field}"
                    ),
                    format!(
                        "Give its new name, or \"\" to go without it: \
                        columns = {{ {field} = \"...\" }}."
                    ),
                ));
            }
        }
        Ok(())
    }
}

/// The name that today's column for a field had in an earlier shape.
fn renamed<'a>(
    earlier: &'a Relation,
    reading: &TableConfig,
    field: Field,
    today: &[Column],
) -> Option<&'a str> {
    let place = earlier.column_later_called(reading.column_among(field, today)?, today)?;
    Some(&earlier.columns[place].name)
}

#[cfg(test)]
mod tests {
    use postrider_event::ColumnKind;

    use super::*;

    const TABLE: &str = "public.outbox";

    fn relation(names: &[&str]) -> Arc<Relation> {
        let column = |name: &&str| Column {
            name: (*name).into(),
            kind: ColumnKind::Text,
        };
        Arc::new(Relation {
            table: TABLE.into(),
            source: String::new(),
            columns: names.iter().map(column).collect(),
            backfill: None,
        })
    }

    fn key_is(column: &str) -> TableConfig {
        TableConfig {
            columns: [(Field::Key, column.into())].into(),
            source: None,
        }
    }

    /// The history of a table whose key has been in `customer` since `lsn`.
    fn history_since(lsn: Lsn) -> ColumnHistory {
        let reading = key_is("customer");
        let binding = Binding::new(relation(&["payload", "customer"]), &reading).unwrap();
        let mut history = ColumnHistory::default();
        history.note(TABLE, &binding, &reading, lsn);
        history
    }

    fn check_row_without_key(
        history: &ColumnHistory,
        reading: &TableConfig,
        lsn: Lsn,
    ) -> Result<()> {
        let binding = Binding::new(relation(&["payload"]), reading).unwrap();
        history.require_essentials(TABLE, &binding, reading, lsn)
    }

    #[test]
    fn a_row_from_before_a_rename_keeps_its_key() {
        let row = relation(&["payload", "customer"]);
        let today = relation(&["client", "payload"]);
        let reading =
            history_since(Lsn(0)).reading_for(&row, Lsn(5), &key_is("client"), &today.columns);
        assert_eq!(reading.columns[&Field::Key], "customer");
    }

    #[test]
    fn a_row_may_lack_its_key_only_if_it_is_older_than_the_column() {
        let history = history_since(Lsn(10));
        let reading = TableConfig::default();
        assert_eq!(check_row_without_key(&history, &reading, Lsn(9)), Ok(()));
        let fault = check_row_without_key(&history, &reading, Lsn(10)).unwrap_err();
        assert!(
            fault
                .what
                .contains("\"customer\", which was the event's key")
        );
    }

    #[test]
    fn a_key_that_the_config_turns_off_is_not_missed() {
        assert_eq!(
            check_row_without_key(&history_since(Lsn(0)), &key_is(""), Lsn(1)),
            Ok(())
        );
    }

    #[test]
    fn a_history_survives_being_stored() {
        let history = history_since(Lsn(10));
        assert_eq!(
            ColumnHistory::deserialize(&history.to_json()).unwrap(),
            history
        );
    }
}
