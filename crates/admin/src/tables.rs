//! Finds the table that a name in the config stands for.

use postrider_checkpoint::{Checkpoint, hole, origin};
use postrider_event::{Fault, Result};
use postrider_outbox::{
    Identity, Lookup, Seed, Table,
    succession::{self, Fate},
};
use postrider_postgres::Connection;
use postrider_replication::publication::TableMark;

/// Finds a configured table, following it through any rename since the checkpoint first saw it.
pub async fn find_table(
    connection: &Connection,
    configured: &str,
    checkpoint: Option<&Checkpoint>,
) -> Result<Table> {
    let lookup = Table::find(connection, configured).await?;
    let mark = mark_of(checkpoint, configured, lookup.oid);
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
    if let Some((checkpoint, mark)) = checkpoint.zip(mark) {
        let mut identity = stored_identity(connection, checkpoint, mark).await?;
        if checkpoint.is_of_this_cluster {
            table.former_oids.clone_from(&mark.former_oids);
            table.former_oids.push(mark.oid);
            table.former_oids.retain(|&oid| oid != table.oid);
        } else {
            // No slot brings rows from another cluster, and here those oids may be of any table.
            identity.replaced.clear();
        }
        table.set_identity(identity);
    }
    Ok(table)
}

/// What the checkpoint has of the table with this name in the config, or else of the one with this oid.
pub(crate) fn mark_of<'a>(
    checkpoint: Option<&'a Checkpoint>,
    configured: &str,
    oid: Option<u32>,
) -> Option<&'a TableMark> {
    let fingerprint = &checkpoint?.fingerprint;
    let by_name = fingerprint.tables.get(configured);
    by_name.or_else(|| fingerprint.mark_of(oid?))
}

/// Earlier versions stored no identity, and made each source anew from where its table was.
async fn stored_identity(
    connection: &Connection,
    checkpoint: &Checkpoint,
    mark: &TableMark,
) -> Result<Identity> {
    if let Some(identity) = &mark.identity {
        return Ok(identity.clone());
    }
    let source_of = async |oid| {
        let seed = Seed {
            cluster: Some(checkpoint.cluster),
            ..Seed::of(oid)
        };
        seed.source(connection, &mark.name).await
    };
    let mut identity = Identity::new(source_of(mark.oid).await?);
    for &oid in &mark.former_oids {
        identity.replaced.insert(oid, source_of(oid).await?);
    }
    Ok(identity)
}

/// Brings the identity that [`find_table`] gave up to date with what has happened to the table since.
/// What follows from a restore is left to the reset or recovery, since it takes a look at every row.
pub(crate) async fn settle_identity(
    connection: &Connection,
    table: &mut Table,
    id_column: Option<&str>,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let mut fate = Fate::Stayed;
    if let Some(checkpoint) = checkpoint {
        let mut marks = checkpoint.fingerprint.tables.values();
        let replaced = marks.find(|mark| table.former_oids.contains(&mark.oid));
        if !checkpoint.is_of_this_cluster {
            fate = Fate::Moved;
        } else if let Some(mark) = replaced {
            fate = if origin::is_restored(connection, checkpoint).await? {
                Fate::RestoredOver(mark.oid)
            } else {
                Fate::Replaced(mark.oid)
            };
        }
    }
    let identity = succession::identity_after(connection, table, id_column, fate).await?;
    table.set_identity(identity);
    Ok(())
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
