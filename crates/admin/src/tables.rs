//! Finds the table that a name in the config stands for.

use postrider_checkpoint::{Checkpoint, hole};
use postrider_event::{Fault, Result};
use postrider_outbox::{Lookup, Table};
use postrider_postgres::Connection;
use postrider_replication::publication::TableMark;

/// Finds a configured table, following it through any rename since the checkpoint first saw it.
pub async fn find_table(
    connection: &Connection,
    configured: &str,
    checkpoint: Option<&Checkpoint>,
) -> Result<Table> {
    let lookup = Table::find(connection, configured).await?;
    let mark = checkpoint.and_then(|checkpoint| {
        let fingerprint = &checkpoint.fingerprint;
        fingerprint
            .tables
            .get(configured)
            .or_else(|| fingerprint.mark_of(lookup.oid?))
    });
    let Some(mut table) = describe(connection, &lookup, mark).await? else {
        if let Some((checkpoint, mark)) = checkpoint.zip(mark) {
            let cause = format!("table {} was dropped, and must be created again", mark.name);
            return Err(hole::report(checkpoint, &cause));
        }
        let database = connection.target().database();
        return Err(Fault::setup(
            format!("table {configured} does not exist in database {database}"),
            "Name your outbox table with --table, create one with `postrider setup`, \
            or pass --no-table to relay only `postrider.emit` events.",
        ));
    };
    require_relayable(&table)?;
    if let Some(mark) = mark {
        table.former_oids.clone_from(&mark.former_oids);
        table.former_oids.push(mark.oid);
        table.former_oids.retain(|&oid| oid != table.oid);
    }
    Ok(table)
}

/// The table that has the name now, or else the one that had it.
async fn describe(
    connection: &Connection,
    lookup: &Lookup,
    mark: Option<&TableMark>,
) -> Result<Option<Table>> {
    let known_as = mark.map(|mark| &*mark.name);
    let mut view = None;
    for oid in [lookup.oid, mark.map(|mark| mark.oid)]
        .into_iter()
        .flatten()
    {
        match Table::describe(connection, oid, lookup.sought_as.clone(), known_as).await? {
            // A renamed table may have left a view behind under its old name.
            Some(found) if found.is_view => view = Some(found),
            Some(table) => return Ok(Some(table)),
            None => {}
        }
    }
    Ok(view)
}

fn require_relayable(table: &Table) -> Result<()> {
    let name = table.name();
    if !table.is_logged {
        return Err(Fault::setup(
            format!(
                "{name} is a view or is unlogged, in whole or in part, \
                so its rows never reach the WAL"
            ),
            "Use an ordinary table, or run `ALTER TABLE ... SET LOGGED` on it and its partitions.",
        ));
    }
    if table.has_child_tables {
        return Err(Fault::setup(
            format!("other tables inherit from {name}, and their rows would not be relayed"),
            "Make them its partitions, or name each of them as an [[outbox]] instead.",
        ));
    }
    Ok(())
}
