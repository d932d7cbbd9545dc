//! Marks and deletes delivered rows.

use std::{sync::atomic::Ordering, time::Duration};

use postrider_event::{Fault, FaultKind, Record, Result};
use postrider_postgres::{Connection, quote_identifier, quote_literal, redact};
use tokio_postgres::types::Type;

use crate::{AfterPublish, Outbox, Plan, Table, key_values::KeyValues};

const EXPIRY_BATCH: i64 = 5000;
const VISIBILITY_POLL: Duration = Duration::from_millis(5);
/// Postgres ends whichever transaction in a deadlock has waited for a second, and that may be the
/// application's. So the relay does not wait for a lock while it holds others: it lets go, and
/// tries again.
const YIELD_TO_LOCKS: &str = "SET LOCAL lock_timeout = '5ms'";
/// The class of Postgres' codes for a value that does not fit its type.
const DATA_EXCEPTION: &str = "22";

fn require_row_key(table: &Table) -> Result<()> {
    if !table.row_key.is_empty() {
        return Ok(());
    }
    let what = format!(
        "`after_publish` must find rows of {} exactly, and it has no primary key",
        table.name()
    );
    let fix = format!("Run: ALTER TABLE {} ADD PRIMARY KEY (...);", table.sql_name);
    Err(Fault::setup(what, fix))
}

/// Fails unless the table and the role allow what `after_publish` asks for.
pub async fn require_possible(connection: &Connection, outbox: &Outbox) -> Result<()> {
    match outbox.after_publish {
        AfterPublish::Keep => return Ok(()),
        AfterPublish::Mark => {
            outbox.published_at_sql()?;
        }
        AfterPublish::Delete => {}
    }
    let table = &outbox.table;
    require_row_key(table)?;
    let privileges = outbox.privileges();
    let sql = "SELECT bool_and(has_table_privilege($1, privilege)) AS is_granted,
            row_security_active($1) AS hides_rows
        FROM unnest($2) privilege";
    let parameters = [
        (&table.oid as _, Type::OID),
        (&privileges as _, Type::TEXT_ARRAY),
    ];
    let row = connection.row(sql, &parameters).await?;
    let role = quote_identifier(connection.target().user());
    let fix = if !row.get::<_, bool>("is_granted") {
        format!(
            "Run: GRANT {} ON {} TO {role};",
            privileges.join(", "),
            table.sql_name
        )
    } else if row.get("hides_rows") {
        format!("Row-level security hides rows from it. Run: ALTER ROLE {role} BYPASSRLS;")
    } else {
        return Ok(());
    };
    let what = format!("the relay's role can't clean up rows of {}", table.name());
    Err(Fault::new(FaultKind::Privilege, what).with_fix(fix))
}

/// Marks or deletes the rows of these records, inside the caller's transaction.
pub async fn after_publish(
    connection: &Connection,
    plan: &Plan,
    delivered: &[&Record],
) -> Result<()> {
    for outbox in &plan.outboxes {
        if outbox.after_publish == AfterPublish::Keep {
            continue;
        }
        // A table that replaced another has its name. If it may use the same keys, it has another source.
        let identity = &outbox.table.identity;
        let mut records = delivered.to_vec();
        records.retain(|record| identity.sources().any(|own| own == record.relation.source));
        records.retain(|record| !record.relation.is_for_some());
        let is_backfilled = |record: &&Record| record.relation.backfill.is_some();
        let (backfilled, live): (Vec<_>, Vec<_>) = records.into_iter().partition(is_backfilled);
        for (records, marks) in [(live, Marks::Replaced), (backfilled, Marks::Kept)] {
            if !records.is_empty()
                && let Err(fault) = clean_up(connection, outbox, &records, marks).await
            {
                let doing = format!("clean up delivered rows of {}", outbox.table.name());
                return Err(redact(fault, &doing));
            }
        }
    }
    Ok(())
}

/// What becomes of a `published_at` that a row already has.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Marks {
    Replaced,
    Kept,
}

async fn clean_up(
    connection: &Connection,
    outbox: &Outbox,
    records: &[&Record],
    marks: Marks,
) -> Result<()> {
    let Some(current) = CurrentTable::find(connection, outbox).await? else {
        return Ok(());
    };
    let mut keys = KeyValues::of(&current.table, records);
    // A deferred constraint would otherwise fail the commit, whose error does not name the table.
    let prepare = format!("SET CONSTRAINTS ALL IMMEDIATE; {YIELD_TO_LOCKS}; SAVEPOINT cleanup");
    connection.run(&prepare).await?;
    let found = match current.mark_or_delete(connection, &keys, marks).await {
        Err(fault) if is_data_exception(&fault) => {
            connection.run("ROLLBACK TO cleanup").await?;
            if keys.blank_unfit(connection, &current.table).await? == 0 {
                return Err(fault);
            }
            report_unfit_keys(outbox);
            current.mark_or_delete(connection, &keys, marks).await?
        }
        found => found?,
    };
    if found < records.len() && marks == Marks::Replaced {
        // A commit is decoded as soon as it is flushed, which is before other sessions see it.
        wait_until_visible(connection, records).await?;
        current.mark_or_delete(connection, &keys, marks).await?;
    }
    Ok(())
}

fn is_data_exception(fault: &Fault) -> bool {
    fault
        .sqlstate
        .as_ref()
        .is_some_and(|code| code.starts_with(DATA_EXCEPTION))
}

fn report_unfit_keys(outbox: &Outbox) {
    let was_reported = outbox.has_reported_unfit_keys.swap(true, Ordering::Relaxed);
    if !was_reported {
        tracing::warn!(
            table = outbox.table.name(),
            "some delivered rows are left as they are, since the keys that they were inserted \
            with no longer fit the key's type"
        );
    }
}

/// A table as it is at the time of a cleanup. It may have been renamed or altered since the
/// takeover.
struct CurrentTable<'a> {
    outbox: &'a Outbox,
    table: Table,
}

impl<'a> CurrentTable<'a> {
    /// None if the table was dropped, which the next check reports as a hole.
    async fn find(connection: &Connection, outbox: &'a Outbox) -> Result<Option<Self>> {
        let Some(table) = outbox.table.describe_again(connection).await? else {
            return Ok(None);
        };
        require_row_key(&table)?;
        Ok(Some(Self { outbox, table }))
    }

    /// The column that was `published_at` at the takeover, under today's name.
    fn published_at_sql(&self) -> Result<String> {
        let then = &self.outbox.table.relation;
        let today = &self.table.relation.columns;
        for column in today {
            if let Some(place) = then.column_later_called(&column.name, today)
                && self.outbox.published_at.as_ref() == Some(&then.columns[place].name)
            {
                return Ok(quote_identifier(&column.name));
            }
        }
        self.outbox.published_at_sql()
    }

    /// A condition that holds unless another table has taken the name since it was looked up.
    fn is_same_table_sql(&self) -> String {
        let name = quote_literal(&self.table.sql_name);
        format!("{name}::regclass::oid = {}", self.table.oid)
    }

    /// A condition that holds for the rows whose [`KeyValues`] are the statement's parameters.
    fn has_key_sql(&self) -> String {
        let mut names = Vec::new();
        let mut arrays = Vec::new();
        let mut conditions = Vec::new();
        for (column, number) in self.table.row_key.iter().zip(1..) {
            let name = quote_identifier(&column.name);
            let array = format!("${number}::{}[]", column.sql_type);
            // `= ANY` keeps the planner on the key's index, whatever size it believes the table has.
            conditions.push(format!("{name} = ANY ({array})"));
            names.push(name);
            arrays.push(array);
        }
        if names.len() > 1 {
            conditions.push(format!(
                "({}) IN (SELECT * FROM unnest({}))",
                names.join(", "),
                arrays.join(", ")
            ));
        }
        conditions.join(" AND ")
    }

    /// Returns how many rows it found.
    async fn mark_or_delete(
        &self,
        connection: &Connection,
        keys: &KeyValues,
        marks: Marks,
    ) -> Result<usize> {
        let mut condition = self.has_key_sql();
        let table = &self.table.sql_name;
        let change = match self.outbox.after_publish {
            AfterPublish::Keep => return Ok(0),
            AfterPublish::Mark => {
                let published_at = self.published_at_sql()?;
                if marks == Marks::Kept {
                    condition += &format!(" AND {published_at} IS NULL");
                }
                format!("UPDATE {table} SET {published_at} = now()")
            }
            AfterPublish::Delete => format!("DELETE FROM {table}"),
        };
        let sql = format!(
            "WITH done AS ({change} WHERE {condition} AND {} RETURNING 1) SELECT count(*) FROM done",
            self.is_same_table_sql()
        );
        let parameters: Vec<_> = keys
            .columns
            .iter()
            .map(|values| (values as _, Type::TEXT_ARRAY))
            .collect();
        let count: i64 = connection.row(&sql, &parameters).await?.get("count");
        Ok(count as usize)
    }
}

async fn wait_until_visible(connection: &Connection, records: &[&Record]) -> Result<()> {
    let mut xids: Vec<i64> = records
        .iter()
        .filter_map(|record| record.xid)
        .map(i64::from)
        .collect();
    xids.dedup();
    // The stream's ids have 32 bits. Each is widened to the 64-bit id nearest to the snapshot's.
    let sql = "SELECT coalesce(bool_and(pg_visible_in_snapshot(
            (next + ((xid - next + 2147483648) & 4294967295) - 2147483648)::text::xid8,
            snapshot)), true) AS are_visible
        FROM unnest($1) xid, pg_current_snapshot() snapshot,
            LATERAL (SELECT pg_snapshot_xmax(snapshot)::text::bigint AS next) n";
    loop {
        let row = connection.row(sql, &[(&xids, Type::INT8_ARRAY)]).await?;
        if row.get("are_visible") {
            return Ok(());
        }
        tokio::time::sleep(VISIBILITY_POLL).await;
    }
}

/// Whether [`expire`] has deleted all that it could.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    /// No expired row is left.
    Complete,
    /// There may be more.
    Partial,
}

/// Deletes one batch of the rows that were published longer ago than `retention`.
pub async fn expire(connection: &Connection, outbox: &Outbox) -> Result<Expiry> {
    let Some(retention) = outbox.retention else {
        return Ok(Expiry::Complete);
    };
    let Some(current) = CurrentTable::find(connection, outbox).await? else {
        return Ok(Expiry::Complete);
    };
    let table = &current.table.sql_name;
    let is_same_table = current.is_same_table_sql();
    let is_expired = format!(
        "{} < now() - $1 * interval '1 second'",
        current.published_at_sql()?
    );
    // Partitions share ctids, so the condition is checked again on each row that is found.
    let sql = format!(
        "WITH done AS (DELETE FROM {table} WHERE {is_expired} AND {is_same_table}
            AND ctid = ANY (ARRAY(SELECT ctid FROM {table} WHERE {is_expired} LIMIT {EXPIRY_BATCH}))
            RETURNING 1)
        SELECT count(*) FROM done"
    );
    let seconds = retention.as_secs_f64();
    let delete = async {
        connection.run(YIELD_TO_LOCKS).await?;
        connection.row(&sql, &[(&seconds, Type::FLOAT8)]).await
    };
    match connection.atomically(delete).await {
        Ok(row) if row.get::<_, i64>("count") < EXPIRY_BATCH => Ok(Expiry::Complete),
        Ok(_) => Ok(Expiry::Partial),
        Err(fault) => {
            let doing = format!("delete old rows of {}", outbox.table.name());
            Err(redact(fault, &doing))
        }
    }
}
