//! The rows that a table held when its slot was created.
//!
//! They are copied out of the slot's snapshot at once, because a snapshot dies with its session. The
//! copy is line 0 of the spool. It is sent like a stretch of WAL that comes before the slot's start, so
//! stops, crashes and takeovers need no rules of their own.

mod appender;

use std::{collections::HashSet, pin::pin, sync::Arc};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;
use postrider_event::{Fault, FaultKind, Lsn, Position, Record, Result, Tuple};
use postrider_outbox::{Plan, Table};
use postrider_postgres::{Connection, quote_literal};
use tokio_postgres::types::Type;

pub use self::appender::Appender;

/// What to do with the rows that a table holds when its slot is created.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExistingRows {
    /// Send them all.
    Publish,
    /// Send those whose `published_at` is NULL.
    Unpublished,
    /// Send none.
    Skip,
}

impl ExistingRows {
    /// Every choice.
    pub const ALL: [Self; 3] = [Self::Publish, Self::Unpublished, Self::Skip];

    /// The choice with this name, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|choice| choice.name().eq_ignore_ascii_case(name))
    }

    /// The name that users type, and that is stored.
    pub fn name(self) -> &'static str {
        match self {
            Self::Publish => "publish",
            Self::Unpublished => "unpublished",
            Self::Skip => "skip",
        }
    }
}

/// Copies the chosen rows as `snapshot` shows them, inside `connection`'s transaction.
pub async fn copy(
    connection: &Connection,
    plan: &Plan,
    choice: ExistingRows,
    snapshot: &str,
) -> Result<u64> {
    let reader = connection.sibling().await?;
    let import = format!("SET TRANSACTION SNAPSHOT {}", quote_literal(snapshot));
    reader
        .run(&format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {import}"
        ))
        .await?;
    let mut appender = Appender::new(connection, &plan.slot, 0);
    for outbox in &plan.outboxes {
        let condition = match choice {
            ExistingRows::Skip => continue,
            ExistingRows::Publish => None,
            ExistingRows::Unpublished => Some(format!("{} IS NULL", outbox.published_at_sql()?)),
        };
        // Rolling back to here frees this table while the next is copied.
        reader.run("SAVEPOINT unlocked").await?;
        lock_unchanged(&reader, connection, &outbox.table).await?;
        let mut rows = pin!(outbox.scan(condition).rows(&reader).await?);
        let relations = outbox.relations();
        while let Some(tuple) = rows.try_next().await? {
            appender.push(relations.of(&tuple), &tuple).await?;
        }
        reader.run("ROLLBACK TO unlocked").await?;
    }
    appender.finish().await
}

/// Locks the table in `reader`'s transaction, and fails if that transaction's snapshot no longer
/// shows its rows. A table that was rewritten, as by `ALTER COLUMN TYPE`, looks empty to older
/// snapshots. `present` is a session that sees the catalog as it is now.
pub async fn lock_unchanged(
    reader: &Connection,
    present: &Connection,
    table: &Table,
) -> Result<()> {
    let is_same_table = async || -> Result<bool> {
        let now = table.describe_again(present).await?;
        Ok(now.is_some_and(|now| now.sql_name == table.sql_name && now.relation == table.relation))
    };
    let files_then = files(reader, table).await?;
    if is_same_table().await? {
        let lock = format!("LOCK {} IN ACCESS SHARE MODE", table.sql_name);
        reader.run(&lock).await?;
        // A partition that was added since has no rows in the snapshot, so it does not matter.
        if is_same_table().await? && files_then.is_subset(&files(present, table).await?) {
            return Ok(());
        }
    }
    let what = format!(
        "table {} was changed before its existing rows were copied, so the copy starts over",
        table.name()
    );
    Err(Fault::new(FaultKind::TableChanged, what))
}

/// The table and its partitions, each as its oid and the number of its file.
async fn files(connection: &Connection, table: &Table) -> Result<HashSet<String>> {
    let sql = "WITH RECURSIVE tree(oid) AS (
            SELECT $1 UNION ALL SELECT inhrelid FROM pg_inherits
                JOIN tree ON inhparent = tree.oid AND NOT inhdetachpending)
        SELECT oid || ':' || relfilenode AS file FROM tree JOIN pg_class USING (oid)";
    let rows = connection.rows(sql, &[(&table.oid, Type::OID)]).await?;
    Ok(rows.iter().map(|row| row.get("file")).collect())
}

/// The next few of the copied rows, starting with the one numbered `from`. Empty at the end.
///
/// `start_lsn` is where the slot began. The rows take their positions just before it.
pub async fn read(
    connection: &Connection,
    slot: &str,
    start_lsn: Lsn,
    from: u64,
) -> Result<Vec<Record>> {
    let sql = "SELECT number, relations, details, tuples,
            (extract(epoch FROM stored_at) * 1000000)::bigint AS read_micros
        FROM postrider.spool WHERE slot = $1 AND line = 0 AND number <= $2
        ORDER BY number DESC LIMIT 1";
    let parameters = [(&slot as _, Type::TEXT), (&(from as i64) as _, Type::INT8)];
    let Some(row) = connection.prepared_rows(sql, &parameters).await?.pop() else {
        return Ok(Vec::new());
    };
    let damaged = || {
        Fault::setup(
            "the copy of existing rows in postrider.spool is damaged",
            "Run `postrider teardown --force` and set up again.",
        )
    };
    let relations: Vec<Arc<_>> =
        serde_json::from_str(row.get("relations")).map_err(|_| damaged())?;
    let mut places = row.get::<_, Option<&[u8]>>("details").unwrap_or_default();
    let mut tuples = Bytes::copy_from_slice(row.get("tuples"));
    let lsn = Position::before(start_lsn).lsn;
    let committed_at = row.get("read_micros");
    let mut ordinal = row.get::<_, i64>("number") as u64;
    let mut records = Vec::new();
    while let Some(tuple) = Tuple::take(&mut tuples) {
        let place = usize::from(places.try_get_u16().unwrap_or(0));
        if ordinal >= from {
            records.push(Record {
                relation: Arc::clone(relations.get(place).ok_or_else(damaged)?),
                position: Position { lsn, ordinal },
                committed_at,
                xid: None,
                tuple,
            });
        }
        ordinal += 1;
    }
    Ok(records)
}

/// How many rows were copied, or 0 once all are sent.
pub async fn total(connection: &Connection, slot: &str) -> Result<u64> {
    let sql = "SELECT coalesce(max(number + count), 0) AS total
        FROM postrider.spool WHERE slot = $1 AND line = 0";
    let row = connection.row(sql, &[(&slot, Type::TEXT)]).await?;
    Ok(row.get::<_, i64>("total") as u64)
}

/// Deletes the chunks whose rows are all before `watermark`.
pub async fn forget_sent(
    connection: &Connection,
    slot: &str,
    start_lsn: Lsn,
    watermark: Position,
) -> Result<()> {
    let sent = if watermark.lsn >= start_lsn {
        i64::MAX
    } else {
        watermark.ordinal as i64
    };
    let sql = "DELETE FROM postrider.spool
        WHERE slot = $1 AND line = 0 AND number < $2 AND number + count <= $2";
    connection
        .rows(sql, &[(&slot, Type::TEXT), (&sent, Type::INT8)])
        .await?;
    Ok(())
}
