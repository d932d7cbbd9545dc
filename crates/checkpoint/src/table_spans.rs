//! What a checkpoint knows of single tables: since when their rows are cleaned up, or were passed over.

use postrider_event::Result;
use postrider_outbox::{AfterPublish, Plan, Table, Xid};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// What [`note_cleanup`] does with a table that was being cleaned up already.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Earlier {
    /// Its older rows should still be marked or deleted.
    Kept,
    /// They no longer count.
    Forgotten,
}

/// Notes that from now on, the delivered rows of the plan's tables are marked or deleted where it says so.
pub async fn note_cleanup(connection: &Connection, plan: &Plan, earlier: Earlier) -> Result<()> {
    let mut tables = Vec::new();
    for outbox in &plan.outboxes {
        if outbox.after_publish != AfterPublish::Keep {
            tables.push(outbox.table.name());
        }
    }
    let sql = "UPDATE postrider.checkpoints SET cleaned_since = (
            SELECT coalesce(jsonb_object_agg(name, coalesce(CASE WHEN $3 THEN cleaned_since -> name END,
                pg_snapshot_xmax(pg_current_snapshot())::text::jsonb)), '{}')
            FROM unnest($2) name)
        WHERE slot = $1";
    let keeps_earlier = earlier == Earlier::Kept;
    let parameters = [
        (&plan.slot as _, Type::TEXT),
        (&tables as _, Type::TEXT_ARRAY),
        (&keeps_earlier as _, Type::BOOL),
    ];
    connection.rows(sql, &parameters).await?;
    Ok(())
}

/// Notes that a leader is about to pass over rows of a table that its config lacks.
pub async fn note_passed_over(connection: &Connection, slot: &str, oid: u32) -> Result<()> {
    let sql = "UPDATE postrider.checkpoints
        SET passed_over = passed_over || jsonb_build_object($2::text, coalesce(horizon,
            pg_snapshot_xmin(pg_current_snapshot())::text::bigint))
        WHERE slot = $1 AND NOT passed_over ? $2::text";
    let parameters = [(&slot as _, Type::TEXT), (&oid as _, Type::OID)];
    connection.prepared_rows(sql, &parameters).await?;
    Ok(())
}

/// If leaders have passed over rows of this table or its partitions, a transaction that is no later than theirs.
pub async fn passed_over_since(
    connection: &Connection,
    slot: &str,
    table: &Table,
) -> Result<Option<Xid>> {
    let sql = "SELECT min(value::bigint) AS since
        FROM postrider.checkpoints, jsonb_each_text(passed_over)
        WHERE slot = $1
            AND (key::oid = $2 OR $2 IN (SELECT relid::oid FROM pg_partition_ancestors(key::oid)))";
    let parameters = [(&slot as _, Type::TEXT), (&table.oid as _, Type::OID)];
    let row = connection.row(sql, &parameters).await?;
    Ok(row.get::<_, Option<i64>>("since").map(Xid::from))
}
