//! Lets one session at a time change the set-up.

use std::time::Duration;

use postrider_event::Result;
use postrider_postgres::{Connection, schema::SETUP_LOCK};
use tokio_postgres::types::Type;

const POLL: Duration = Duration::from_millis(100);
const POLLS_BEFORE_WARNING: u64 = 20;
const POLLS_BETWEEN_WARNINGS: u64 = 300;

/// Runs `work` while no other session changes the set-up.
pub(crate) async fn exclusively<T>(
    connection: &Connection,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let key = [(&SETUP_LOCK as _, Type::INT8)];
    // A statement that waited for the lock would hold a snapshot, which slot creation may wait for.
    for polls in 0.. {
        let sql = "SELECT pg_try_advisory_lock($1) AS is_taken";
        if connection.row(sql, &key).await?.get("is_taken") {
            break;
        }
        if polls % POLLS_BETWEEN_WARNINGS == POLLS_BEFORE_WARNING {
            tracing::warn!(
                key = SETUP_LOCK,
                "waiting for another session's set-up, which holds an advisory lock"
            );
        }
        tokio::time::sleep(POLL).await;
    }
    let outcome = work.await;
    let unlocked = connection.row("SELECT pg_advisory_unlock($1)", &key).await;
    // The work's own error says more than one from the same broken connection.
    let value = outcome?;
    unlocked?;
    Ok(value)
}
