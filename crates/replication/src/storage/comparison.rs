//! Finds the rows that Postgres left out of the stream while their partition was being detached.
//!
//! The partition's newest rows are compared with what the slot holds. An idle partition has none
//! that the last save did not see, so routine maintenance costs one short scan and raises no alarm.

use std::{pin::pin, sync::Arc};

use bytes::Bytes;
use futures_util::TryStreamExt;
use postrider_event::{Column, ColumnKind, Relation, Result, Tuple};
use postrider_outbox::{AfterPublish, KeyColumn, Outbox, Plan, Scan, Table};
use postrider_postgres::{Connection, OrFault, quote_identifier};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio_postgres::types::Type;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::snapshot::Snapshot;
use crate::pgoutput::{self, Message};

/// Only this many pages at the end of a partition are read, since that is where it grows.
const PAGES: i64 = 8192;
const UNDEFINED_TABLE: &str = "42P01";

/// What came of [`with_slot`].
pub(super) enum Comparison {
    /// The partition has rows that the stream lacks, or may have.
    Skipped { partition_name: String },
    /// It has none. These transactions wrote its recent rows.
    Whole { transactions: FxHashSet<u32> },
}

impl Comparison {
    fn nothing_to_compare() -> Self {
        Self::Whole {
            transactions: FxHashSet::default(),
        }
    }
}

/// A row of the partition that may have been written since the snapshot.
struct RecentRow {
    xid: u32,
    /// None if the table has no row key.
    key_hash: Option<u64>,
    values_hash: u64,
    is_in_slot: bool,
}

/// Looks for rows of `partition` that the snapshot `since` did not see, and that the slot lacks.
///
/// `accounted_for` has the transactions that the previous comparison found whole, if there was one.
pub(super) async fn with_slot(
    connection: &Connection,
    plan: &Plan,
    outbox: &Outbox,
    partition: u32,
    since: &Snapshot,
    accounted_for: Option<&FxHashSet<u32>>,
) -> Result<Comparison> {
    let sql = "SELECT has_table_privilege(c.oid, 'SELECT') AND NOT row_security_active(c.oid)
                AND has_schema_privilege(relnamespace, 'USAGE') AS may_look,
            greatest(pg_relation_size(c.oid) / current_setting('block_size')::int - $2, 0)
                AS first_page,
            CASE WHEN NOT relispartition THEN c.xmin::text END AS detached_by
        FROM pg_class c WHERE c.oid = $1";
    let parameters = [(&partition as _, Type::OID), (&PAGES as _, Type::INT8)];
    // A partition that was dropped leaves nothing to go by.
    let Some(found) = connection.rows(sql, &parameters).await?.pop() else {
        return Ok(Comparison::nothing_to_compare());
    };
    let Some(table) = Table::describe(connection, partition, String::new(), None).await? else {
        return Ok(Comparison::nothing_to_compare());
    };
    let skipped = Comparison::Skipped {
        partition_name: table.name().into(),
    };
    if found.get::<_, Option<bool>>("may_look") != Some(true) {
        if has_running_writer(connection, partition).await? {
            return Ok(skipped);
        }
        return Ok(Comparison::nothing_to_compare());
    }

    let condition = is_recent_sql(
        outbox,
        found.get("first_page"),
        found.get("detached_by"),
        since,
    );
    let mut rows = match recent_rows(connection, table, &outbox.table.row_key, condition).await {
        Err(fault) if fault.is(UNDEFINED_TABLE) => return Ok(Comparison::nothing_to_compare()),
        rows => rows?,
    };
    let transactions = rows.iter().map(|row| row.xid).collect();
    if let Some(accounted_for) = accounted_for {
        rows.retain(|row| !accounted_for.contains(&row.xid));
    }
    if !rows.is_empty() {
        match find_in_slot(connection, plan, outbox, partition, &mut rows).await {
            // Postgres refused, as it does when no slot is free for the copy. The suspicion stands.
            Err(fault) if fault.sqlstate.is_some() => {}
            outcome => outcome?,
        }
    }
    // A snapshot can't tell that a subtransaction was running, but its rows in the slot do.
    let in_slot: FxHashSet<u32> = rows
        .iter()
        .filter(|row| row.is_in_slot)
        .map(|row| row.xid)
        .collect();
    let is_new =
        |xid| accounted_for.is_some() || since.had_not_ended(xid) || in_slot.contains(&xid);
    if rows.iter().any(|row| !row.is_in_slot && is_new(row.xid)) {
        return Ok(skipped);
    }
    Ok(Comparison::Whole { transactions })
}

fn is_recent_sql(
    outbox: &Outbox,
    first_page: i64,
    detached_by: Option<&str>,
    since: &Snapshot,
) -> String {
    // Rows that were written to the partition after it had left are no events.
    let least_age = match detached_by {
        Some(xid) => format!("age('{xid}'::xid) + 1"),
        None => "0".into(),
    };
    let greatest_age = format!("age('{}'::xid)", since.oldest_running);
    let mut sql =
        format!("ctid >= '({first_page},0)' AND age(xmin) BETWEEN {least_age} AND {greatest_age}");
    // The relay's own mark makes an old row look new.
    if outbox.after_publish == AfterPublish::Mark
        && let Some(column) = &outbox.published_at
    {
        sql += &format!(" AND {} IS NULL", quote_identifier(column));
    }
    sql
}

/// For a role that may not read the partition. While a detach is pending, only transactions that
/// began earlier can hold this lock. One whose state is hidden from the role counts as running.
async fn has_running_writer(connection: &Connection, partition: u32) -> Result<bool> {
    let sql = r"SELECT EXISTS (SELECT FROM pg_locks
            JOIN pg_inherits ON inhrelid = relation AND inhdetachpending
            JOIN pg_stat_activity USING (pid)
        WHERE relation = $1 AND mode = 'RowExclusiveLock' AND granted
            AND datname = current_database()
            AND coalesce(state, '') NOT LIKE 'idle%' AND query !~* '^\s*(commit|rollback)\s*;?\s*$')";
    let row = connection.row(sql, &[(&partition, Type::OID)]).await?;
    Ok(row.get("exists"))
}

/// A partition and its parent may have their columns in different orders, so order does not count.
fn values_hash<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> u64 {
    values.flatten().map(xxh3_64).fold(0, u64::wrapping_add)
}

/// Where the row key's columns are among these. None if there is no key, or a column is lacking.
fn key_places(row_key: &[KeyColumn], names: &[&[u8]]) -> Option<Vec<usize>> {
    if row_key.is_empty() {
        return None;
    }
    let place = |column: &KeyColumn| {
        names
            .iter()
            .position(|name| *name == column.name.as_bytes())
    };
    row_key.iter().map(place).collect()
}

fn key_hash(tuple: &Tuple, places: &[usize]) -> u64 {
    let mut hash = 0;
    for &place in places {
        hash = xxh3_64_with_seed(tuple.value(place).unwrap_or_default(), hash);
    }
    hash
}

async fn recent_rows(
    connection: &Connection,
    mut table: Table,
    row_key: &[KeyColumn],
    condition: String,
) -> Result<Vec<RecentRow>> {
    let mut relation = Relation::clone(&table.relation);
    let xmin = Column {
        name: "xmin".into(),
        kind: ColumnKind::Number,
    };
    relation.columns.insert(0, xmin);
    let names: Vec<&[u8]> = relation
        .columns
        .iter()
        .map(|column| column.name.as_bytes())
        .collect();
    let places = key_places(row_key, &names);
    table.relation = Arc::new(relation);
    let scan = Scan {
        table: &table,
        condition: Some(condition),
        order: None,
        limit: None,
    };
    // A scan changes its session's settings, so it gets a session of its own.
    let reader = connection.sibling().await?;
    let rows = scan.rows(&reader).await?.map_ok(|row| {
        let xid = row
            .value(0)
            .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
        RecentRow {
            xid: xid.unwrap_or_default(),
            key_hash: places.as_ref().map(|places| key_hash(&row, places)),
            values_hash: values_hash(row.values().skip(1)),
            is_in_slot: false,
        }
    });
    rows.try_collect().await
}

/// Sets `is_in_slot` on the rows that the slot holds. An insert counts if it has a row's key, since
/// the other columns may have changed, or else if it has all of the row's values.
async fn find_in_slot(
    connection: &Connection,
    plan: &Plan,
    outbox: &Outbox,
    partition: u32,
    rows: &mut [RecentRow],
) -> Result<()> {
    // Each hash leads to whether the slot has an insert with it.
    let mut is_found: FxHashMap<u64, bool> = FxHashMap::default();
    for row in rows.iter() {
        is_found.insert(row.values_hash, false);
        if let Some(hash) = row.key_hash {
            is_found.insert(hash, false);
        }
    }

    // The slot is in use, so a copy is read. The copy ends with its session.
    let reader = connection.sibling().await?;
    let sql = "SELECT slot_name::text
        FROM pg_copy_logical_replication_slot($1, 'postrider_look_' || pg_backend_pid(), true)";
    let copy: String = reader
        .row(sql, &[(&plan.slot, Type::TEXT)])
        .await?
        .get("slot_name");
    reader.end_of_wal().await?;
    let sql = "SELECT data FROM pg_logical_slot_peek_binary_changes($1::text, NULL, NULL,
            'proto_version', '1', 'publication_names', $2)
        WHERE get_byte(data, 0) IN (ascii('R'), ascii('I'))";
    let publication = quote_identifier(&plan.publication);
    let changes = reader
        .query_raw(sql, [&copy, &publication])
        .await
        .or_fault()?;
    let mut changes = pin!(changes);
    let mut places_by_oid = FxHashMap::default();
    while let Some(change) = changes.try_next().await.or_fault()? {
        match pgoutput::decode(Bytes::copy_from_slice(change.get("data"))) {
            // Other tables may have the same keys.
            Some(Message::Relation { oid, columns })
                if oid == partition || oid == outbox.table.oid =>
            {
                let names: Vec<&[u8]> = columns.iter().map(|column| &column.name[..]).collect();
                places_by_oid.insert(oid, key_places(&outbox.table.row_key, &names));
            }
            Some(Message::Insert { oid, tuple }) => {
                let hash = match places_by_oid.get(&oid) {
                    Some(Some(places)) => key_hash(&tuple, places),
                    _ => values_hash(tuple.values()),
                };
                if let Some(is_found) = is_found.get_mut(&hash) {
                    *is_found = true;
                }
            }
            _ => {}
        }
    }
    for row in rows {
        row.is_in_slot =
            is_found[&row.values_hash] || row.key_hash.is_some_and(|hash| is_found[&hash]);
    }
    Ok(())
}
