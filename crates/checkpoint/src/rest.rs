//! Leaves a drained slot with no commit after it, which `pg_upgrade` demands.
//!
//! The last save is itself a commit, and can't store a place past its own end. So the checkpoint allows the slot
//! to be ahead of it, at a place that nothing else would choose: one byte before the end of a WAL record.

use std::time::Duration;

use postrider_event::{Lsn, Position, Result};
use postrider_postgres::{Connection, within};
use postrider_replication::{Item, Reader, slot::lsn};
use tokio_postgres::types::{PgLsn, Type};

use crate::Lease;

/// The `pg_upgrade` of older servers leaves slots behind.
const FIRST_VERSION_THAT_KEEPS_SLOTS: u32 = 17;
const LIMIT: Duration = Duration::from_secs(5);

/// What a term has left of its slot.
pub struct Remainder<I> {
    /// The engine's frontier.
    pub frontier: Position,
    /// The items that the reader gave after it.
    pub unread: I,
}

/// Moves the slot to the end of the WAL, if all up to the frontier is saved and no row has come since.
pub async fn lay_to_rest(
    connection: &Connection,
    lease: &Lease,
    reader: &mut Reader,
    remainder: Remainder<impl IntoIterator<Item = Item>>,
) -> Result<()> {
    let mut unread = remainder.unread.into_iter();
    if connection.version() < FIRST_VERSION_THAT_KEEPS_SLOTS || unread.any(|item| is_news(&item)) {
        return Ok(());
    }
    let work = async {
        let Some(end) = allow(connection, lease, remainder.frontier).await? else {
            return Ok(());
        };
        // The next leader meets whatever has ended the stream.
        while let Ok(items) = reader.next().await {
            if items.iter().any(is_news) {
                break;
            }
            let is_at_end = |item: &Item| matches!(item, Item::Boundary(lsn) if *lsn >= end);
            if items.iter().any(is_at_end) {
                reader.acknowledge(Lsn(end.0 - 1));
                break;
            }
        }
        Ok(())
    };
    within(LIMIT, "moving the slot to the end of the WAL", work).await
}

fn is_news(item: &Item) -> bool {
    !matches!(item, Item::Boundary(_) | Item::Foreign(_))
}

/// Lets the slot rest, and returns the end of the WAL after that. None unless `frontier` is the watermark.
async fn allow(connection: &Connection, lease: &Lease, frontier: Position) -> Result<Option<Lsn>> {
    let sql = "UPDATE postrider.checkpoints SET may_rest = true
        WHERE slot = $1 AND epoch = $2 AND phase = 'streaming' AND lsn = $3 AND ordinal = $4
        RETURNING slot";
    let watermark = PgLsn::from(frontier.lsn.0);
    let ordinal = frontier.ordinal as i64;
    let parameters = [
        (&lease.checkpoint.slot as _, Type::TEXT),
        (&lease.epoch as _, Type::INT8),
        (&watermark as _, Type::PG_LSN),
        (&ordinal as _, Type::INT8),
    ];
    if connection.rows(sql, &parameters).await?.is_empty() {
        return Ok(None);
    }
    let sql = "SELECT pg_current_wal_flush_lsn() AS flushed";
    Ok(Some(lsn(connection.row(sql, &[]).await?.get("flushed"))))
}
