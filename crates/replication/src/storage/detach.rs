//! Finds the rows that Postgres left out of the stream while their partition was being detached.
//!
//! The partition's newest rows are compared with what the slot holds. An idle partition has none that
//! the last save did not see, so routine maintenance costs one short scan and raises no alarm.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::TryStreamExt;
use postrider_event::{Column, ColumnKind, Relation, Result};
use postrider_outbox::{AfterPublish, Outbox, Plan, Scan, Table};
use postrider_postgres::{Connection, OrFault, quote_identifier};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio_postgres::types::Type;
use xxhash_rust::xxh3::xxh3_64;

use crate::pgoutput::{self, Message};

/// Only this many pages at the end of a partition are read, since that is where it grows.
const PAGES: i64 = 8192;
const UNDEFINED_TABLE: &str = "42P01";

/// The transactions that had ended at some moment, by their 32-bit ids.
struct Snapshot {
    oldest_running: u32,
    first_unassigned: u32,
    running: Vec<u32>,
}

impl Snapshot {
    fn parse(text: &str) -> Option<Self> {
        let mut ids = text
            .split([':', ','])
            .filter_map(|id| id.parse::<u64>().ok())
            .map(|id| id as u32);
        Some(Self {
            oldest_running: ids.next()?,
            first_unassigned: ids.next()?,
            running: ids.collect(),
        })
    }

    /// A subtransaction of one that was running can't be told from one that had ended.
    fn had_not_ended(&self, xid: u32) -> bool {
        let is_later = xid.wrapping_sub(self.first_unassigned).cast_signed() >= 0;
        is_later || self.running.contains(&xid)
    }
}

/// The name of the partition, if it has rows that the slot lacks and that the snapshot `since` did not see.
pub(super) async fn find_skipped_rows(
    connection: &Connection,
    source: &Plan,
    watched: &Outbox,
    partition: u32,
    since: &str,
) -> Result<Option<String>> {
    let sql = "SELECT has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid) AS may_look,
            greatest(pg_relation_size(c.oid) / current_setting('block_size')::int - $2, 0) AS first_page,
            CASE WHEN NOT relispartition THEN c.xmin::text END AS detached_by
        FROM pg_class c WHERE c.oid = $1";
    let found = connection
        .rows(sql, &[(&partition, Type::OID), (&PAGES, Type::INT8)])
        .await?
        .pop();
    let table = Table::describe(connection, partition, String::new(), None).await?;
    // A partition that was dropped leaves nothing to go by.
    let (Some(found), Some(table), Some(since)) = (found, table, Snapshot::parse(since)) else {
        return Ok(None);
    };
    let name = table.name().to_owned();
    if found.get::<_, Option<bool>>("may_look") != Some(true) {
        return Ok(has_writer(connection, partition).await?.then_some(name));
    }
    let mut condition = format!(
        "ctid >= '({},0)' AND age(xmin) BETWEEN {} AND age('{}'::xid)",
        found.get::<_, i64>("first_page"),
        // Rows that were written to it after it had left are no events.
        found
            .get::<_, Option<&str>>("detached_by")
            .map_or("0".into(), |xid| format!("age('{xid}'::xid) + 1")),
        since.oldest_running,
    );
    if let Some(column) = &watched.published_at
        && watched.after_publish == AfterPublish::Mark
    {
        condition += &format!(" AND {} IS NULL", quote_identifier(column));
    }
    let mut unseen = match recent_rows(connection, table, condition).await {
        Err(fault) if fault.is(UNDEFINED_TABLE) => return Ok(None),
        rows => rows?,
    };
    if unseen.is_empty() {
        return Ok(None);
    }
    let mut in_slot = FxHashSet::default();
    match cross_off(connection, source, &mut unseen, &mut in_slot).await {
        // Postgres refused, as it does when no slot is free for the copy. So the suspicion stands.
        Err(fault) if fault.sqlstate.is_some() => {}
        outcome => outcome?,
    }
    let is_skipped = |&xid: &u32| since.had_not_ended(xid) || in_slot.contains(&xid);
    Ok(unseen.values().any(is_skipped).then_some(name))
}

/// For a role that may not read the partition. While a detach is pending, only older statements can hold this lock.
async fn has_writer(connection: &Connection, partition: u32) -> Result<bool> {
    let sql =
        "SELECT EXISTS (SELECT FROM pg_locks JOIN pg_inherits ON inhrelid = relation AND inhdetachpending
        WHERE relation = $1 AND mode = 'RowExclusiveLock' AND granted
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))";
    Ok(connection
        .row(sql, &[(&partition, Type::OID)])
        .await?
        .get(0))
}

/// A partition and its parent may have their columns in different orders.
fn row_hash<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> u64 {
    values.flatten().map(xxh3_64).fold(0, u64::wrapping_add)
}

/// The hash of each row that meets `condition`, with the transaction that wrote it.
async fn recent_rows(
    connection: &Connection,
    mut table: Table,
    condition: String,
) -> Result<FxHashMap<u64, u32>> {
    let mut relation = Relation::clone(&table.relation);
    relation.columns.insert(
        0,
        Column {
            name: "xmin".into(),
            kind: ColumnKind::Number,
        },
    );
    table.relation = Arc::new(relation);
    let scan = Scan {
        table: &table,
        condition: Some(condition),
        order: None,
        limit: None,
    };
    // On a session of its own, because a scan changes its session's settings.
    let reader = connection.sibling().await?;
    let rows = scan.rows(&reader).await?.map_ok(|row| {
        let xid = row
            .value(0)
            .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        (row_hash(row.values().skip(1)), xid.unwrap_or_default())
    });
    rows.try_collect().await
}

/// Removes from `unseen` the rows that the slot holds, and notes their transactions in `in_slot`.
async fn cross_off(
    connection: &Connection,
    source: &Plan,
    unseen: &mut FxHashMap<u64, u32>,
    in_slot: &mut FxHashSet<u32>,
) -> Result<()> {
    // The slot is in use, so a copy is read. The copy ends with its session.
    let reader = connection.sibling().await?;
    let sql = "SELECT slot_name::text FROM pg_copy_logical_replication_slot($1, 'postrider_look_' || pg_backend_pid(), true)";
    let copy: String = reader.row(sql, &[(&source.slot, Type::TEXT)]).await?.get(0);
    reader.end_of_wal().await?;
    let sql = "SELECT data FROM pg_logical_slot_peek_binary_changes($1::text, NULL, NULL,
        'proto_version', '1', 'publication_names', $2) WHERE get_byte(data, 0) = ascii('I')";
    let publication = quote_identifier(&source.publication);
    let mut inserts = std::pin::pin!(
        reader
            .query_raw(sql, [&copy, &publication])
            .await
            .or_fault()?
    );
    while let Some(row) = inserts.try_next().await.or_fault()? {
        if let Some(Message::Insert { tuple, .. }) =
            pgoutput::decode(Bytes::copy_from_slice(row.get(0)))
        {
            in_slot.extend(unseen.remove(&row_hash(tuple.values())));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_tells_running_and_later_transactions_across_a_wraparound() {
        let snapshot = Snapshot::parse("4294967290:4294967300:4294967290,4294967299").unwrap();
        let unfinished =
            [u32::MAX - 6, u32::MAX - 5, u32::MAX, 3, 4].map(|xid| snapshot.had_not_ended(xid));
        assert_eq!(unfinished, [false, true, false, true, true]);
    }
}
