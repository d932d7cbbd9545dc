//! Finds the rows of dead letters in their outbox tables, as they are today.

use std::{collections::HashMap, sync::Arc};

use futures_util::TryStreamExt;
use postrider_event::{Relation, Result, Tuple};
use postrider_outbox::{KeyColumn, Outbox, Relations, Scan, Table};
use postrider_postgres::{Connection, quote_identifier, quote_literal, redact};

use super::{
    listing::Stored,
    repair::{NewRow, Rewrite},
};
use crate::SourceConfig;

/// Why a letter's row was not read from its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NotRead {
    /// It was emitted or imported, or its table is not in the config.
    NoTable,
    /// The table was made anew, so the same id may stand for another event.
    OtherTable,
    /// Nothing tells its row from the others.
    NoKey,
    /// The table has no such row.
    Gone,
}

/// The values of a row's key columns.
type Key = Vec<String>;

/// An outbox table, and the columns that its rows are found by.
struct KeyedTable {
    table: Table,
    relations: Relations,
    key: Vec<KeyColumn>,
    /// How SQL compares those columns with values of their `sql_type`.
    key_sql: String,
}

/// Reads the outbox tables on a connection of its own. A long transaction's lock on them would make an
/// `ALTER TABLE` wait, and every insert behind it.
pub struct TableRows {
    connection: Connection,
    tables: Vec<KeyedTable>,
}

impl TableRows {
    /// For the config's tables on the server of `connection`.
    pub async fn open(connection: &Connection, config: &SourceConfig) -> Result<Self> {
        let connection = connection.sibling().await?;
        let plan = config.plan(&connection).await?;
        let tables = plan.outboxes.iter().map(KeyedTable::new).collect();
        Ok(Self { connection, tables })
    }

    /// Today's row for each of the letters, in their order.
    pub async fn read(&self, letters: &[&Stored]) -> Result<Vec<Result<NewRow, NotRead>>> {
        let mut rows = vec![Err(NotRead::NoTable); letters.len()];
        for table in &self.tables {
            let mut wanted = Vec::new();
            for (place, letter) in letters.iter().enumerate() {
                match table.key_of_letter(letter) {
                    Ok(key) => wanted.push((place, key)),
                    Err(NotRead::NoTable) => {}
                    Err(why) => rows[place] = Err(why),
                }
            }
            let keys: Vec<&Key> = wanted.iter().map(|(_, key)| key).collect();
            let found = table.scan(&self.connection, &keys).await;
            let found = found.map_err(|fault| redact(fault, "read the outbox's rows"))?;
            for (place, key) in &wanted {
                let tuple = found.get(key).cloned().unwrap_or(Err(NotRead::Gone));
                rows[*place] = tuple.and_then(|tuple| table.new_row(letters[*place], tuple));
            }
        }
        Ok(rows)
    }
}

impl KeyedTable {
    /// A table without a unique key is searched by the event's id.
    fn new(outbox: &Outbox) -> Self {
        let table = outbox.table.clone();
        let relations = outbox.relations();
        if let ([], Some(name)) = (&table.row_key[..], &outbox.id_column) {
            let id_as_text = KeyColumn {
                name: name.into(),
                sql_type: "text".into(),
            };
            return Self {
                table,
                relations,
                key: vec![id_as_text],
                key_sql: format!("format('%s', {})", quote_identifier(name)),
            };
        }
        let key = table.row_key.clone();
        let names: Vec<String> = key
            .iter()
            .map(|column| quote_identifier(&column.name))
            .collect();
        Self {
            table,
            relations,
            key,
            key_sql: names.join(", "),
        }
    }

    fn key_of_letter(&self, letter: &Stored) -> Result<Key, NotRead> {
        let relation = &letter.record.relation;
        if relation.table != self.table.name() {
            return Err(NotRead::NoTable);
        }
        if self
            .table
            .identity
            .sources()
            .all(|own| own != relation.source)
        {
            return Err(NotRead::OtherTable);
        }
        // An edit may have changed the key, and the table knows nothing of that.
        self.key_of(relation, letter.first_tuple())
            .ok_or(NotRead::NoKey)
    }

    fn key_of(&self, relation: &Relation, tuple: &Tuple) -> Option<Key> {
        let value = |column: &KeyColumn| {
            let place = relation.column_later_called(&column.name, &self.table.relation.columns)?;
            let text = str::from_utf8(tuple.value(place)?).ok()?;
            Some(text.to_owned())
        };
        let key: Key = self.key.iter().map(value).collect::<Option<_>>()?;
        (!key.is_empty()).then_some(key)
    }

    async fn scan(
        &self,
        connection: &Connection,
        keys: &[&Key],
    ) -> Result<HashMap<Key, Result<Tuple, NotRead>>> {
        let mut found = HashMap::new();
        if keys.is_empty() {
            return Ok(found);
        }
        let scan = Scan {
            table: &self.table,
            condition: Some(self.has_any_of_sql(keys)),
            order: None,
            limit: None,
        };
        let mut rows = std::pin::pin!(scan.rows(connection).await?);
        while let Some(tuple) = rows.try_next().await? {
            if let Some(key) = self.key_of(&self.table.relation, &tuple) {
                found
                    .entry(key)
                    .and_modify(|earlier| *earlier = Err(NotRead::NoKey))
                    .or_insert(Ok(tuple));
            }
        }
        Ok(found)
    }

    fn has_any_of_sql(&self, keys: &[&Key]) -> String {
        let mut rows = Vec::new();
        for key in keys {
            let literal = |(value, column): (&String, &KeyColumn)| {
                format!("{}::{}", quote_literal(value), column.sql_type)
            };
            let values: Vec<String> = key.iter().zip(&self.key).map(literal).collect();
            rows.push(format!("({})", values.join(", ")));
        }
        format!("({}) IN (VALUES {})", self.key_sql, rows.join(", "))
    }

    fn new_row(&self, letter: &Stored, tuple: Tuple) -> Result<NewRow, NotRead> {
        let stored = &letter.record.relation;
        let mut relation = self.relations.of(&tuple).clone();
        // The letter's own row has gone, and a later event has its id.
        if relation.source != stored.source {
            return Err(NotRead::Gone);
        }
        if stored.backfill.is_some() {
            Arc::make_mut(&mut relation)
                .backfill
                .clone_from(&stored.backfill);
        }
        // A letter has one shape for both its rows, so its first values stay only while they fit it.
        let rewrite = if relation.columns.starts_with(letter.first_columns()) {
            Rewrite::KeepOriginal
        } else {
            Rewrite::ReplaceOriginal
        };
        Ok(NewRow {
            id: letter.id,
            relation,
            tuple,
            rewrite,
        })
    }
}
