//! Looks at some of a table's rows, to tell what its columns hold.

use postrider_event::Result;
use postrider_postgres::{Connection, quote_identifier, redact};
use postrider_routing::guess::ColumnFacts;
use tokio_postgres::types::Type;

use crate::Table;

const ROWS: usize = 500;
/// Enough for any id or name, and to see how a document begins.
const CHARACTERS: usize = 300;
/// A row with a larger value is passed over, since Postgres would unpack all of it.
const STORED_BYTES: usize = 100_000;
/// Postgres' code for a statement that ran out of time.
const QUERY_CANCELED: &str = "57014";

/// The table's columns with their values in some rows. There are none if the role may not see all rows.
pub async fn columns(connection: &Connection, table: &Table) -> Result<Vec<ColumnFacts>> {
    let mut facts = table.facts.clone();
    if facts.is_empty() || !may_read(connection, table).await? {
        return Ok(facts);
    }
    let encoding = connection.transfer_encoding();
    let mut values = Vec::new();
    let mut conditions = Vec::new();
    for column in &facts {
        let name = quote_identifier(&column.name);
        values.push(format!(
            "CASE WHEN num_nulls({name}) = 0
                THEN convert_to(left(format('%s', {name}), {CHARACTERS}), '{encoding}') END"
        ));
        conditions.push(format!(
            "coalesce(pg_column_size({name}), 0) <= {STORED_BYTES}"
        ));
    }
    let sql = format!(
        "SELECT {} FROM (SELECT * FROM {} LIMIT {ROWS}) sample WHERE {}",
        values.join(", "),
        table.sql_name,
        conditions.join(" AND ")
    );
    let rows = connection.rows(&sql, &[]).await;
    for row in rows.map_err(|fault| redact(fault, "sample the outbox's rows"))? {
        for (place, column) in facts.iter_mut().enumerate() {
            let value: Option<&[u8]> = row.get(place);
            let text = value.map(|bytes| String::from_utf8_lossy(bytes).into_owned());
            column.samples.push(text);
        }
    }
    Ok(facts)
}

/// Whether the sampled values are the numbers of large objects, which Hibernate also writes to text columns.
pub async fn refers_to_large_objects(
    connection: &Connection,
    column: &ColumnFacts,
) -> Result<bool> {
    let numbers: Result<Vec<u32>, _> = column.values().map(str::parse).collect();
    let Some(numbers) = numbers.ok().filter(|numbers| !numbers.is_empty()) else {
        return Ok(false);
    };
    let sql = "SELECT FROM pg_largeobject_metadata WHERE oid = ANY ($1) LIMIT 1";
    let found = connection.rows(sql, &[(&numbers, Type::OID_ARRAY)]).await?;
    Ok(!found.is_empty())
}

/// Whether a column has times in the future.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FutureTimes {
    /// Some row has one.
    Found,
    /// No row has one.
    Absent,
    /// The role may not look, or the table is too large to be searched quickly.
    Unknown,
}

/// Searches a column of times. One without a zone is in UTC, as the session is.
pub async fn future_times(
    connection: &Connection,
    table: &Table,
    column: &str,
) -> Result<FutureTimes> {
    if !may_read(connection, table).await? {
        return Ok(FutureTimes::Unknown);
    }
    // The margin is for a column that is rounded to seconds, or filled by the application's clock.
    let sql = format!(
        "SELECT FROM {} WHERE {} > now() + interval '2s' LIMIT 1",
        table.sql_name,
        quote_identifier(column)
    );
    let search = async {
        connection.run("SET LOCAL statement_timeout = '2s'").await?;
        connection.rows(&sql, &[]).await
    };
    match connection.atomically(search).await {
        Ok(rows) if rows.is_empty() => Ok(FutureTimes::Absent),
        Ok(_) => Ok(FutureTimes::Found),
        Err(fault) if fault.is(QUERY_CANCELED) => Ok(FutureTimes::Unknown),
        Err(fault) => Err(fault),
    }
}

async fn may_read(connection: &Connection, table: &Table) -> Result<bool> {
    let sql = "SELECT FROM pg_class WHERE oid = $1 AND has_schema_privilege(relnamespace, 'USAGE')
        AND has_table_privilege(oid, 'SELECT') AND NOT row_security_active(oid)";
    let rows = connection.rows(sql, &[(&table.oid, Type::OID)]).await?;
    Ok(!rows.is_empty())
}
