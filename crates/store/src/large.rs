//! Brings a very large row to the server in parts.
//!
//! The client library copies a statement's parameters twice, and keeps that memory for as long as the
//! connection lasts. The parts wait among the chunks of existing rows, and never outlive their transaction.

use postrider_event::Result;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// A row with more bytes than this is sent in parts of this size.
pub(crate) const PART_BYTES: usize = 4 << 20;

/// No slot can have this name.
const OWNER: &str = "'parts ' || pg_backend_pid()";

/// Sends the parts of one row. `number` tells it from the statement's other rows.
pub(crate) async fn send(connection: &Connection, number: i32, bytes: &[u8]) -> Result<()> {
    let sql = format!("INSERT INTO postrider.existing_rows VALUES ({OWNER}, $1, $2, '', $3)");
    for (part, place) in bytes.chunks(PART_BYTES).zip(i64::from(number) << 32..) {
        connection
            .rows(
                &sql,
                &[
                    (&place, Type::INT8),
                    (&number, Type::INT4),
                    (&part, Type::BYTEA),
                ],
            )
            .await?;
    }
    Ok(())
}

/// SQL for the whole of the row whose number is this SQL expression.
pub(crate) fn joined_sql(number: &str) -> String {
    format!(
        "(SELECT string_agg(tuples, '' ORDER BY first_ordinal) FROM postrider.existing_rows
        WHERE slot = {OWNER} AND row_count = {number})"
    )
}

pub(crate) async fn clear(connection: &Connection) -> Result<()> {
    connection
        .run(&format!(
            "DELETE FROM postrider.existing_rows WHERE slot = {OWNER}"
        ))
        .await
}
