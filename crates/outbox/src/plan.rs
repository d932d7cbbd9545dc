//! The configured tables, as they were found in the database.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use postrider_event::{Fault, Result};
use postrider_postgres::quote_identifier;
use postrider_routing::{Binding, Reading};
use serde::{Deserialize, Serialize};

use crate::{Relations, Scan, Table};

/// What happens to a row once it is delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AfterPublish {
    /// Nothing.
    #[default]
    Keep,
    /// Its `published_at` is set.
    Mark,
    /// It is deleted.
    Delete,
}

/// A configured table, as found in the database.
#[derive(Clone, Debug)]
pub struct Outbox {
    /// Its name as the config spells it.
    pub configured: String,
    /// The table.
    pub table: Table,
    /// How its rows are read.
    pub reading: Reading,
    /// What its columns mean today.
    pub binding: Arc<Binding>,
    /// The columns that put its oldest row first.
    pub order: Vec<String>,
    /// The column with the events' ids.
    pub id_column: Option<String>,
    /// The column that says when a row was published.
    pub published_at: Option<String>,
    /// What happens to a delivered row.
    pub after_publish: AfterPublish,
    /// How long a marked row is kept.
    pub retention: Option<Duration>,
    /// Whether the log has said that some delivered rows can't be found by their keys.
    pub has_reported_unfit_keys: Arc<AtomicBool>,
}

impl Outbox {
    /// The rows that meet `condition`, oldest first.
    pub fn scan(&self, condition: Option<String>) -> Scan<'_> {
        Scan {
            table: &self.table,
            condition,
            order: Some(self.order.clone()),
            limit: None,
        }
    }

    /// The relations of the rows that are scanned from it.
    pub fn relations(&self) -> Relations {
        let table = &self.table;
        let id_column = self.id_column.as_deref();
        Relations::new(&table.relation, id_column, &table.identity.eras)
    }

    /// Its `published_at` column, quoted for SQL. It fails if there is none.
    pub fn published_at_sql(&self) -> Result<String> {
        if let Some(column) = &self.published_at {
            return Ok(quote_identifier(column));
        }
        let what = format!("table {} has no published_at column", self.table.name());
        let fix = format!(
            "Name it in `columns = {{ published_at = ... }}`, \
            or run: ALTER TABLE {} ADD published_at timestamptz;",
            self.table.sql_name
        );
        Err(Fault::setup(what, fix))
    }

    /// The privileges on the table that a relay needs.
    pub fn privileges(&self) -> &'static [&'static str] {
        match (self.after_publish, self.retention) {
            (AfterPublish::Keep, _) => &["SELECT"],
            (AfterPublish::Mark, None) => &["SELECT", "UPDATE"],
            (AfterPublish::Mark, Some(_)) => &["SELECT", "UPDATE", "DELETE"],
            (AfterPublish::Delete, _) => &["SELECT", "DELETE"],
        }
    }
}

/// What one relay reads.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Its slot.
    pub slot: String,
    /// Its publication.
    pub publication: String,
    /// Its tables.
    pub outboxes: Vec<Outbox>,
    /// The source of events from `postrider.emit`.
    pub emitted_source: String,
}

impl Plan {
    /// The outbox that holds the rows with this source.
    pub fn outbox_with_source(&self, source: &str) -> Option<&Outbox> {
        let mut outboxes = self.outboxes.iter();
        outboxes.find(|outbox| outbox.table.identity.sources().any(|own| own == source))
    }

    /// Its tables.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.outboxes.iter().map(|outbox| &outbox.table)
    }
}
