//! What a recovery waits for.

use std::time::Duration;

use postrider_event::{Fault, Result};
use postrider_outbox::{Moment, Xid};
use postrider_postgres::Connection;
use postrider_replication::slot::Slot;
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(50);
/// A leader that is fenced off lets go within a second, and Postgres ends a frozen one's session after ten.
const RELEASE_LIMIT: Duration = Duration::from_secs(30);
const FIRST_WARNING: Duration = Duration::from_secs(2);
const BETWEEN_WARNINGS: Duration = Duration::from_secs(30);

/// Waits for a leader that was fenced off.
pub(super) async fn until_slot_is_free(connection: &Connection, name: &str) -> Result<()> {
    let deadline = Instant::now() + RELEASE_LIMIT;
    loop {
        let slot = Slot::find(connection, name).await?;
        let Some(pid) = slot
            .filter(|slot| slot.is_usable)
            .and_then(|slot| slot.active_pid)
        else {
            return Ok(());
        };
        if Instant::now() > deadline {
            let what = format!("slot {name:?} is still being read (by server process {pid})");
            let fix = "Stop the program that reads it, and run `postrider recover` again.";
            return Err(Fault::setup(what, fix));
        }
        sleep(POLL).await;
    }
}

/// Waits until every transaction that has written something by now has ended. It holds no lock on a table.
pub(super) async fn until_open_transactions_end(connection: &Connection) -> Result<()> {
    let newest = Xid::assign(connection).await?;
    let mut next_warning = Instant::now() + FIRST_WARNING;
    loop {
        let oldest = Moment::now(connection).await?.oldest_running;
        if oldest > newest {
            return Ok(());
        }
        if Instant::now() > next_warning {
            tracing::warn!(
                backend_xid = oldest.0 as u32,
                "waiting for an open transaction, whose rows the slot may lack; see pg_stat_activity"
            );
            next_warning += BETWEEN_WARNINGS;
        }
        sleep(POLL).await;
    }
}
