//! Finds the table that a name in the config stands for.

use postrider_checkpoint::{Checkpoint, hole};
use postrider_event::{Fault, Result};
use postrider_outbox::Table;
use postrider_postgres::Connection;

/// Finds a configured table, following it through any rename since the checkpoint first saw it.
pub async fn find_table(
    connection: &Connection,
    configured: &str,
    checkpoint: Option<&Checkpoint>,
) -> Result<Table> {
    let marks = checkpoint.map(|checkpoint| &checkpoint.fingerprint.tables);
    let postrider_outbox::Lookup {
        oid: found,
        sought_as,
    } = Table::find(connection, configured).await?;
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
        (Some(table), _) if table.has_child_tables => Err(Fault::setup(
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
