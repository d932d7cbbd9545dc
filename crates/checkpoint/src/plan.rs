use std::time::Duration;

use postrider_event::{Fault, Result};
use postrider_postgres::Connection;
use postrider_replication::{
    Scan, Table,
    publication::Fingerprint,
    storage::{PendingDetaches, Sighting, Source, Watched},
};
use serde::{Deserialize, Serialize};

use crate::{Checkpoint, hole};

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

/// What to do with the rows that a table holds when its slot is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExistingRows {
    /// Send them all.
    Publish,
    /// Send those whose `published_at` is NULL.
    Unpublished,
    /// Send none.
    Skip,
}

impl ExistingRows {
    /// Every choice.
    pub const ALL: [Self; 3] = [Self::Publish, Self::Unpublished, Self::Skip];

    /// The name that users type, and that is stored.
    pub fn name(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Unpublished => "unpublished",
            Self::Skip => "skip",
        }
    }
}

/// A configured table, as found in the database.
#[derive(Clone, Debug)]
pub struct Outbox {
    /// Its name as the config spells it.
    pub configured: String,
    /// The table.
    pub table: Table,
    /// The columns that put its oldest row first.
    pub order: Vec<String>,
    /// The column that says when a row was published.
    pub published_at: Option<String>,
    /// What happens to a delivered row.
    pub after_publish: AfterPublish,
    /// How long a marked row is kept.
    pub retention: Option<Duration>,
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

    pub(crate) fn published_at_sql(&self) -> Result<String> {
        self.published_at.as_deref().map(postrider_postgres::quote_identifier).ok_or_else(|| {
            Fault::setup(
                format!("table {} has no published_at column", self.table.name()),
                format!(
                    "Name it in `columns = {{ published_at = ... }}`, or run: ALTER TABLE {} ADD published_at timestamptz;",
                    self.table.sql_name
                ),
            )
        })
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
}

impl Plan {
    /// Its tables.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        self.outboxes.iter().map(|outbox| &outbox.table)
    }

    /// The publication's fingerprint as it is now.
    pub async fn fingerprint(&self, connection: &Connection) -> Result<Fingerprint> {
        let tables = self
            .outboxes
            .iter()
            .map(|outbox| (&outbox.configured, &outbox.table));
        Fingerprint::of(tables)
            .retake(connection, &self.publication)
            .await
    }

    /// The tables' storage as it is now.
    pub(crate) async fn storage(&self, connection: &Connection) -> Result<Sighting> {
        let oids: Vec<u32> = self.tables().map(|table| table.oid).collect();
        Sighting::take(connection, &self.publication, &oids).await
    }

    /// What happened to the tables' storage between two looks that could have made Postgres skip rows.
    pub(crate) async fn storage_change(
        &self,
        connection: &Connection,
        earlier: &Sighting,
        now: &mut Sighting,
        pending: PendingDetaches,
    ) -> Result<Option<String>> {
        let tables = self.outboxes.iter().map(|outbox| Watched {
            table: &outbox.table,
            published_at: outbox
                .published_at
                .as_deref()
                .filter(|_| outbox.after_publish == AfterPublish::Mark),
        });
        let source = Source {
            slot: &self.slot,
            publication: &self.publication,
        };
        now.harmful_change(
            connection,
            earlier,
            source,
            &tables.collect::<Vec<_>>(),
            pending,
        )
        .await
    }
}

/// Finds a configured table, following it through any rename since the checkpoint first saw it.
pub async fn find_table(
    connection: &Connection,
    configured: &str,
    checkpoint: Option<&Checkpoint>,
) -> Result<Table> {
    let marks = checkpoint.map(|checkpoint| &checkpoint.fingerprint.tables);
    let (found, sought_as) = Table::find(connection, configured).await?;
    let mark = marks.and_then(|marks| {
        marks
            .get(configured)
            .or_else(|| marks.values().find(|m| Some(m.oid) == found))
    });
    let mut described = None;
    // A renamed table may have left a view behind under its old name.
    for oid in found.into_iter().chain(mark.map(|mark| mark.oid)) {
        if described.as_ref().is_none_or(|table: &Table| table.is_view) {
            described = Table::describe(
                connection,
                oid,
                sought_as.clone(),
                mark.map(|mark| &*mark.name),
            )
            .await?
            .or(described);
        }
    }
    match (described, mark.zip(checkpoint)) {
        (Some(table), _) if !table.is_logged => Err(Fault::setup(
            format!(
                "{} is a view or is unlogged, in whole or in part, so its rows never reach the WAL",
                table.name()
            ),
            "Use an ordinary table, or run `ALTER TABLE ... SET LOGGED` on it and its partitions.",
        )),
        (Some(table), _) if table.has_heirs => Err(Fault::setup(
            format!(
                "other tables inherit from {}, and their rows would not be relayed",
                table.name()
            ),
            "Make them its partitions, or name each of them as an [[outbox]] instead.",
        )),
        (Some(mut table), known) => {
            if let Some((mark, _)) = known {
                table.former_oids = mark
                    .former_oids
                    .iter()
                    .chain([&mark.oid])
                    .copied()
                    .collect();
                table.former_oids.retain(|&oid| oid != table.oid);
            }
            Ok(table)
        }
        (None, Some((mark, checkpoint))) => Err(hole::report(
            checkpoint,
            &format!("table {} was dropped, and must be created again", mark.name),
        )),
        (None, None) => Err(Fault::setup(
            format!(
                "table {configured} does not exist in database {}",
                connection.target().database()
            ),
            "Name your outbox table with --table, create one with `postrider setup`, or pass --no-table to relay only `postrider.emit` events.",
        )),
    }
}
