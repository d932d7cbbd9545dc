//! The rows and columns that a publication leaves out.

use postrider_event::Result;
use postrider_outbox::Table;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// The columns of a table that the publication's column list leaves out.
pub async fn unlisted_columns(
    connection: &Connection,
    name: &str,
    table: &Table,
) -> Result<Vec<String>> {
    if connection.version() < 15 {
        return Ok(Vec::new());
    }
    // Without `publish_via_partition_root`, each partition's own list counts.
    let sql = "SELECT DISTINCT attname::text FROM pg_publication p
            JOIN pg_publication_rel ON prpubid = p.oid
            JOIN pg_attribute ON attrelid = prrelid AND attnum > 0 AND NOT attisdropped
                AND attnum <> ALL (prattrs::int2[])
        WHERE pubname = $1 AND prattrs IS NOT NULL
            AND (prrelid = $2 OR NOT pubviaroot AND pg_partition_root(prrelid) = $2)";
    let rows = connection
        .rows(sql, &[(&name, Type::TEXT), (&table.oid, Type::OID)])
        .await?;
    Ok(rows.iter().map(|row| row.get("attname")).collect())
}

/// Whether the publication has a row filter or a column list for this table.
pub async fn filters(connection: &Connection, name: &str, table: &Table) -> Result<bool> {
    if connection.version() < 15 {
        return Ok(false);
    }
    let sql = "SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
        WHERE pubname = $1 AND prrelid = $2 AND (prqual IS NOT NULL OR prattrs IS NOT NULL)";
    let parameters = [(&name as _, Type::TEXT), (&table.oid as _, Type::OID)];
    Ok(!connection.rows(sql, &parameters).await?.is_empty())
}

/// The SQL condition that the publication puts on a table's rows, if it has one.
pub async fn row_filter(
    connection: &Connection,
    name: &str,
    table: &Table,
) -> Result<Option<String>> {
    if connection.version() < 15 {
        return Ok(None);
    }
    // Without `publish_via_partition_root`, each partition's own filter counts.
    let sql = "SELECT string_agg(CASE WHEN c.oid = $2 THEN '(' || rowfilter || ')'
                ELSE format('(tableoid <> %s OR %s)', c.oid, rowfilter) END, ' AND ') AS filter
        FROM pg_publication_tables JOIN pg_namespace n ON nspname = schemaname
            JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
        WHERE pubname = $1 AND rowfilter IS NOT NULL
            AND (c.oid = $2 OR $2 IN (SELECT relid::oid FROM pg_partition_ancestors(c.oid)))";
    let parameters = [(&name as _, Type::TEXT), (&table.oid as _, Type::OID)];
    Ok(connection.row(sql, &parameters).await?.get("filter"))
}
