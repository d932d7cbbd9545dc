//! The rows that a table held when its slot was created.
//!
//! They are copied out of the slot's snapshot at once, because a snapshot dies with its session. The
//! copy is then sent like a stretch of WAL that comes before the slot's start, so stops, crashes and
//! takeovers need no rules of their own.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use postrider_event::{Fault, FaultKind, Lsn, Position, Record, Result, Tuple};
use postrider_outbox::{Plan, Table};
use postrider_postgres::{Connection, quote_literal};
use tokio_postgres::types::Type;

const CHUNK_BYTES: usize = 256 << 10;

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
    let mut copied = 0_i64;
    for outbox in &plan.outboxes {
        let condition = match choice {
            ExistingRows::Skip => continue,
            ExistingRows::Publish => None,
            ExistingRows::Unpublished => Some(format!("{} IS NULL", outbox.published_at_sql()?)),
        };
        // Rolling back to here frees this table while the next is copied.
        reader.run("SAVEPOINT unlocked").await?;
        lock_unchanged(&reader, connection, &outbox.table).await?;
        let relation =
            serde_json::to_string(&outbox.table.relation).expect("a relation is only strings");
        let mut rows = std::pin::pin!(outbox.scan(condition).rows(&reader).await?.fuse());
        loop {
            let (mut tuples, mut count) = (Vec::with_capacity(CHUNK_BYTES), 0_i32);
            while tuples.len() < CHUNK_BYTES
                && let Some(tuple) = rows.next().await
            {
                tuples.extend_from_slice(tuple?.bytes());
                count += 1;
            }
            if count == 0 {
                break;
            }
            let sql = "INSERT INTO postrider.existing_rows VALUES ($1, $2, $3, $4, $5)";
            let parameters = [
                (&plan.slot as _, Type::TEXT),
                (&copied as _, Type::INT8),
                (&count as _, Type::INT4),
                (&relation as _, Type::TEXT),
                (&tuples as _, Type::BYTEA),
            ];
            connection.prepared_rows(sql, &parameters).await?;
            let before = copied;
            copied += i64::from(count);
            if copied / 500_000 > before / 500_000 {
                tracing::info!(rows = copied, "copying existing rows");
            }
        }
        reader.run("ROLLBACK TO unlocked").await?;
    }
    Ok(copied as u64)
}

/// Locks the table in `reader`'s transaction, and fails if that transaction's snapshot no longer shows its rows.
/// A table that was rewritten, as by `ALTER COLUMN TYPE`, looks empty to older snapshots.
async fn lock_unchanged(reader: &Connection, present: &Connection, table: &Table) -> Result<()> {
    let sql = "WITH RECURSIVE tree(oid) AS (
            SELECT $1 UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid AND NOT inhdetachpending)
        SELECT ARRAY(SELECT oid || ':' || relfilenode FROM tree JOIN pg_class USING (oid) WHERE oid = ANY (coalesce($2, ARRAY[oid])) ORDER BY oid),
            ARRAY(SELECT oid FROM tree)";
    let files = async |connection: &Connection, among: Option<Vec<u32>>| {
        let row = connection
            .row(sql, &[(&table.oid, Type::OID), (&among, Type::OID_ARRAY)])
            .await?;
        Result::<(Vec<String>, Vec<u32>)>::Ok((row.get(0), row.get(1)))
    };
    let is_same_table = async || {
        let now = Table::describe(present, table.oid, String::new(), Some(table.name())).await?;
        Result::<bool>::Ok(
            now.is_some_and(|now| now.sql_name == table.sql_name && now.relation == table.relation),
        )
    };
    let (files_then, members) = files(reader, None).await?;
    if is_same_table().await? {
        reader
            .run(&format!("LOCK {} IN ACCESS SHARE MODE", table.sql_name))
            .await?;
        if is_same_table().await? && files(present, Some(members)).await?.0 == files_then {
            return Ok(());
        }
    }
    let what = format!(
        "table {} was changed before its existing rows were copied, so the copy starts over",
        table.name()
    );
    Err(Fault::new(FaultKind::TableChanged, what))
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
    let sql = "SELECT first_ordinal, relation, tuples, (extract(epoch FROM read_at) * 1000000)::bigint
        FROM postrider.existing_rows WHERE slot = $1 AND first_ordinal <= $2 ORDER BY first_ordinal DESC LIMIT 1";
    let parameters = [(&slot as _, Type::TEXT), (&(from as i64) as _, Type::INT8)];
    let Some(row) = connection.prepared_rows(sql, &parameters).await?.pop() else {
        return Ok(Vec::new());
    };
    let relation: Arc<_> = serde_json::from_str(row.get(1)).map_err(|_| {
        Fault::setup(
            "postrider.existing_rows is damaged",
            "Run `postrider teardown --force` and set up again.",
        )
    })?;
    let mut tuples = Bytes::copy_from_slice(row.get(2));
    let lsn = Position::before(start_lsn).lsn;
    let numbered =
        std::iter::from_fn(|| Tuple::take(&mut tuples)).zip(row.get::<_, i64>(0) as u64..);
    let record = |(tuple, ordinal)| Record {
        relation: Arc::clone(&relation),
        position: Position { lsn, ordinal },
        committed_at: row.get(3),
        xid: None,
        tuple,
    };
    Ok(numbered
        .filter(|(_, ordinal)| *ordinal >= from)
        .map(record)
        .collect())
}

/// How many rows were copied, or 0 once all are sent.
pub async fn total(connection: &Connection, slot: &str) -> Result<u64> {
    let sql = "SELECT coalesce(max(first_ordinal + row_count), 0) FROM postrider.existing_rows WHERE slot = $1";
    Ok(connection
        .row(sql, &[(&slot, Type::TEXT)])
        .await?
        .get::<_, i64>(0) as u64)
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
    let sql = "DELETE FROM postrider.existing_rows WHERE slot = $1 AND first_ordinal < $2 AND first_ordinal + row_count <= $2";
    connection
        .rows(sql, &[(&slot, Type::TEXT), (&sent, Type::INT8)])
        .await
        .map(drop)
}
