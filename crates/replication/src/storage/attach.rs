//! Finds the partitions whose rows Postgres 14 leaves out after `ATTACH PARTITION`.
//!
//! A walsender decides at a table's first change whether that table is published. Version 14 keeps that
//! answer when the table is attached, and so skips its rows for as long as the connection lasts.

use postrider_event::Result;
use postrider_outbox::Table;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// Whether this server's walsenders go on skipping a table that has been attached.
pub fn overlooks_attach(connection: &Connection) -> bool {
    connection.version() == 14
}

/// The partition's name, if it has a row from before it was attached to `table`.
pub(super) async fn written_before_attach(
    connection: &Connection,
    table: &Table,
    partition: u32,
) -> Result<Option<String>> {
    let sql = "SELECT has_table_privilege($1, 'SELECT') AS may_look";
    let privilege = connection.row(sql, &[(&table.oid, Type::OID)]).await?;
    if privilege.get::<_, Option<bool>>("may_look") != Some(true) {
        return Ok(None);
    }
    // Such rows are on the first page. They are read through the parent, which needs no further grant.
    // A subpartition joins the tree with the latest attach among its ancestors.
    let sql = format!(
        "SELECT $1::regclass::text AS name FROM {} early, pg_inherits attach
        WHERE early.tableoid = $1 AND early.ctid < '(1,0)'
            AND attach.inhrelid IN (SELECT relid FROM pg_partition_ancestors($1))
            AND (age(early.xmin) > age(attach.xmin) OR early.xmin = attach.xmin
                AND early.cmin::text::bigint < attach.cmin::text::bigint)
        LIMIT 1",
        table.sql_name
    );
    let found = connection.rows(&sql, &[(&partition, Type::OID)]).await?;
    Ok(found.first().map(|row| row.get("name")))
}
