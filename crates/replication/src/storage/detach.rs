//! What the catalog shows of a concurrent detach once it is over.
//!
//! Up to Postgres 18 it leaves the partition's bounds behind as a CHECK constraint, unless the
//! partitions are by hash, or a constraint of the partition already implies its bounds.

use postrider_event::Result;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use super::snapshot::Snapshot;

/// False if `partition` has certainly left `table` by a plain detach, which waits for all writers.
pub(super) async fn may_have_been_concurrent(
    connection: &Connection,
    table: u32,
    partition: u32,
) -> Result<bool> {
    if connection.version() >= 19 {
        return Ok(true);
    }
    let sql = "SELECT EXISTS (SELECT FROM pg_constraint WHERE conrelid = $2 AND contype = 'c')
        OR EXISTS (SELECT FROM pg_partitioned_table WHERE partstrat = 'h'
            AND pg_partition_root(partrelid) = pg_partition_root($1)) AS may_have_been";
    let parameters = [(&table as _, Type::OID), (&partition as _, Type::OID)];
    Ok(connection.row(sql, &parameters).await?.get("may_have_been"))
}

/// The tables that were created after `since`, and look as if they had been detached concurrently
/// from `table`. Nothing in the catalog links them to it any more.
pub(super) async fn former_partitions(
    connection: &Connection,
    table: u32,
    since: &Snapshot,
) -> Result<Vec<u32>> {
    // A table's system columns date from its creation. One transaction of the detach adds the
    // constraint, which says whether the key may be NULL, and a later one changes `pg_class`.
    let sql = "SELECT DISTINCT c.oid FROM pg_constraint k
            JOIN pg_class c ON c.oid = conrelid
            JOIN pg_attribute created ON created.attrelid = c.oid AND created.attnum = -1
        WHERE contype = 'c' AND conislocal AND relkind = 'r' AND NOT relispartition
            AND age(created.xmin) BETWEEN 0 AND age($2::text::xid)
            AND NOT k.xmin = created.xmin AND NOT k.xmin = c.xmin
            AND conbin::text LIKE '%NULLTEST%'
            AND ARRAY(SELECT attname FROM pg_attribute
                    WHERE attrelid = c.oid AND attnum = ANY (conkey) ORDER BY attname)
                = ARRAY(SELECT attname FROM pg_attribute
                    JOIN pg_partitioned_table ON partrelid = attrelid
                    WHERE attrelid = $1 AND attnum = ANY (partattrs::int2[]) ORDER BY attname)
            AND ARRAY(SELECT attname || ':' || atttypid FROM pg_attribute
                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attname)
                = ARRAY(SELECT attname || ':' || atttypid FROM pg_attribute
                    WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attname)";
    let parameters = [
        (&table as _, Type::OID),
        (&since.oldest_running as _, Type::OID),
    ];
    let rows = connection.rows(sql, &parameters).await?;
    Ok(rows.iter().map(|row| row.get("oid")).collect())
}
