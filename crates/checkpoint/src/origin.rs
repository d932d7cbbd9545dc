//! Whether a checkpoint's transaction ids and oids are those of the database that it is in.
//!
//! A promotion and `pg_upgrade` keep both, and a dump keeps neither. A row in `postrider.origins` holds its own
//! `xmin` and its table's oid, so the same happens to it as to the outbox's rows.

use postrider_event::Result;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use crate::Checkpoint;

/// Notes that the slot's checkpoint belongs to this database as it is now.
pub async fn stamp(connection: &Connection, slot: &str) -> Result<()> {
    let sql = "INSERT INTO postrider.origins
            VALUES ($1, 'postrider.origins'::regclass, pg_current_xact_id()::xid)
        ON CONFLICT (slot) DO UPDATE
            SET table_oid = excluded.table_oid, written_by = excluded.written_by";
    connection.rows(sql, &[(&slot, Type::TEXT)]).await?;
    Ok(())
}

/// Whether the checkpoint has come from a dump.
pub async fn is_restored(connection: &Connection, checkpoint: &Checkpoint) -> Result<bool> {
    let has_moved = !checkpoint.is_of_this_cluster;
    if !checkpoint.has_recovery_tables {
        return Ok(has_moved);
    }
    // Within one cluster the oid settles it, and a tool that repacks tables may have changed the `xmin`.
    let sql = "SELECT tableoid <> table_oid OR $2 AND NOT xmin = written_by AS is_restored
        FROM postrider.origins WHERE slot = $1";
    let parameters = [
        (&checkpoint.slot as _, Type::TEXT),
        (&has_moved as _, Type::BOOL),
    ];
    let rows = connection.rows(sql, &parameters).await?;
    Ok(rows.first().map_or(has_moved, |row| row.get("is_restored")))
}
