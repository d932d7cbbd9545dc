//! Brings a very large row to the server in parts.
//!
//! The client library copies a statement's parameters twice, and keeps that memory for as long as the
//! connection lasts. The parts wait in the spool's table, and never outlive their transaction.

use postrider_event::Result;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// A row with more bytes than this is sent in parts of this size.
pub(crate) const PART_BYTES: usize = 4 << 20;

/// No slot can have this name.
const OWNER: &str = "'parts ' || pg_backend_pid()";

/// Sends one value, which is these `pieces` joined. `number` tells it from the statement's other values.
pub(crate) async fn send(connection: &Connection, number: i32, pieces: &[&[u8]]) -> Result<()> {
    let sql = format!(
        "INSERT INTO postrider.spool (slot, number, count, relations, tuples)
        VALUES ({OWNER}, $1, $2, '', $3)"
    );
    let parts = pieces.iter().flat_map(|piece| piece.chunks(PART_BYTES));
    for (part, place) in parts.zip(i64::from(number) << 32..) {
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
        "(SELECT string_agg(tuples, '' ORDER BY number) FROM postrider.spool
        WHERE slot = {OWNER} AND count = {number})"
    )
}

pub(crate) async fn clear(connection: &Connection) -> Result<()> {
    connection
        .run(&format!("DELETE FROM postrider.spool WHERE slot = {OWNER}"))
        .await
}
