//! Keeps an edit or a discard from crossing a replay.
//!
//! Once the leader has loaded a letter to send it, nothing can call it back. So the leader lists such
//! letters in its checkpoint, and operators leave them alone and say so. Both sides hold one lock while
//! they look and write.

use postrider_event::{Fault, LetterId, Result};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

/// The key of the advisory lock, for the slot `$1`. The number is "dead" in ASCII.
const LOCK_KEY: &str = "1684365668, hashtext($1)";

/// For the leader's transaction. Returns false while an operator has the lock.
pub(crate) async fn try_lock(connection: &Connection, slot: &str) -> Result<bool> {
    let sql = format!("SELECT pg_try_advisory_xact_lock({LOCK_KEY}) AS is_taken");
    let row = connection.row(&sql, &[(&slot, Type::TEXT)]).await?;
    Ok(row.get("is_taken"))
}

/// Adds letters to the list, inside the leader's transaction.
pub(crate) async fn claim(
    connection: &Connection,
    slot: &str,
    epoch: i64,
    ids: &[LetterId],
) -> Result<()> {
    // The list matters only while this leader lives, and no leader outlives a crash of Postgres.
    let sql =
        "UPDATE postrider.checkpoints SET sending = ARRAY(SELECT DISTINCT unnest(sending || $3))
        WHERE slot = $1 AND epoch = $2 RETURNING set_config('synchronous_commit', 'off', true)";
    let parameters = [
        (&slot as _, Type::TEXT),
        (&epoch as _, Type::INT8),
        (&ids as _, Type::INT8_ARRAY),
    ];
    if connection.prepared_rows(sql, &parameters).await?.is_empty() {
        return Err(Fault::superseded());
    }
    Ok(())
}

/// Takes the lock for an operator's transaction, and returns the letters that a live leader is sending.
pub async fn lock_and_list(connection: &Connection, slot: &str) -> Result<Vec<LetterId>> {
    let this = [(&slot as _, Type::TEXT)];
    connection
        .rows(
            &format!("SELECT FROM pg_advisory_xact_lock({LOCK_KEY})"),
            &this,
        )
        .await?;
    let sql = "SELECT unnest(sending) AS id
        FROM postrider.checkpoints JOIN pg_replication_slots ON slot_name = slot
        WHERE slot = $1 AND active";
    Ok(connection
        .rows(sql, &this)
        .await?
        .iter()
        .map(|row| row.get("id"))
        .collect())
}
