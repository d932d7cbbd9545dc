//! Marks and deletes delivered rows.

use std::time::Duration;

use postrider_event::{Column, Fault, Record, Result};
use postrider_postgres::{Connection, quote_identifier, quote_literal, redact};
use tokio_postgres::types::Type;

use crate::{AfterPublish, Outbox, Plan, Table};

const EXPIRY_BATCH: i64 = 5000;
/// Postgres ends whichever transaction in a deadlock has waited for a second, and that may be the
/// application's. So the relay does not wait for a lock while it holds others: it lets go, and tries again.
const YIELD_TO_LOCKS: &str = "SET LOCAL lock_timeout = '5ms'";

fn require_row_key(table: &Table) -> Result<()> {
    if table.row_key.is_empty() {
        return Err(Fault::setup(
            format!(
                "`after_publish` must find rows of {} exactly, and it has no primary key",
                table.name()
            ),
            format!("Run: ALTER TABLE {} ADD PRIMARY KEY (...);", table.sql_name),
        ));
    }
    Ok(())
}

/// Fails unless the table and the role allow what `after_publish` asks for.
pub async fn require_possible(connection: &Connection, outbox: &Outbox) -> Result<()> {
    let table = &outbox.table;
    let mut privileges = match outbox.after_publish {
        AfterPublish::Keep => return Ok(()),
        AfterPublish::Mark => outbox
            .published_at_sql()
            .map(|_| vec!["SELECT", "UPDATE"])?,
        AfterPublish::Delete => vec!["SELECT", "DELETE"],
    };
    privileges.extend(outbox.retention.map(|_| "DELETE"));
    require_row_key(table)?;
    let sql = "SELECT bool_and(has_table_privilege($1, privilege)), row_security_active($1) FROM unnest($2) privilege";
    let row = connection
        .row(
            sql,
            &[(&table.oid, Type::OID), (&privileges, Type::TEXT_ARRAY)],
        )
        .await?;
    let role = quote_identifier(connection.target().user());
    let fix = match (row.get(0), row.get(1)) {
        (true, false) => return Ok(()),
        (false, _) => format!(
            "Run: GRANT {} ON {} TO {role};",
            privileges.join(", "),
            table.sql_name
        ),
        (true, true) => {
            format!("Row-level security hides rows from it. Run: ALTER ROLE {role} BYPASSRLS;")
        }
    };
    Err(Fault::setup(
        format!("the relay's role can't clean up rows of {}", table.name()),
        fix,
    ))
}

/// Marks or deletes the rows of these records, inside the caller's transaction.
pub async fn after_publish(
    connection: &Connection,
    plan: &Plan,
    delivered: &[&Record],
) -> Result<()> {
    for outbox in plan
        .outboxes
        .iter()
        .filter(|outbox| outbox.after_publish != AfterPublish::Keep)
    {
        // By source, not by name: a table that replaced another may use the same keys again.
        let delivered: Vec<&Record> = delivered
            .iter()
            .copied()
            .filter(|record| record.relation.source == outbox.table.relation.source)
            .collect();
        if delivered.is_empty() {
            continue;
        }
        let work = async {
            let Some(target) = Target::find(connection, outbox).await? else {
                return Ok(());
            };
            if target.clean_up(connection, &delivered).await? < delivered.len() {
                // A commit is decoded as soon as it is flushed, which is before other sessions see it.
                wait_until_visible(connection, &delivered).await?;
                target.clean_up(connection, &delivered).await?;
            }
            Ok(())
        };
        let doing = || format!("clean up delivered rows of {}", outbox.table.name());
        work.await.map_err(|fault| redact(fault, &doing()))?;
    }
    Ok(())
}

/// A table as it is at the time of a cleanup. It may have been renamed or altered since the takeover.
struct Target<'a> {
    outbox: &'a Outbox,
    table: Table,
}

impl<'a> Target<'a> {
    /// None if the table was dropped, which the next check reports as a hole.
    async fn find(connection: &Connection, outbox: &'a Outbox) -> Result<Option<Self>> {
        let table = Table::describe(
            connection,
            outbox.table.oid,
            String::new(),
            Some(outbox.table.name()),
        )
        .await?;
        let Some(table) = table else { return Ok(None) };
        require_row_key(&table)?;
        Ok(Some(Self { outbox, table }))
    }

    /// The column that was `published_at` at the takeover, under today's name.
    fn published_at_sql(&self) -> Result<String> {
        let then = &self.outbox.table.relation;
        let now = &self.table.relation.columns;
        let is_the_one = |column: &&Column| {
            let former = then
                .column_later_called(&column.name, now)
                .map(|place| &then.columns[place].name);
            former.is_some() && former == self.outbox.published_at.as_ref()
        };
        match now.iter().find(is_the_one) {
            Some(column) => Ok(quote_identifier(&column.name)),
            None => self.outbox.published_at_sql(),
        }
    }

    /// A condition that holds unless another table has taken the name since it was looked up.
    fn is_same_table_sql(&self) -> String {
        format!(
            "{}::regclass::oid = {}",
            quote_literal(&self.table.sql_name),
            self.table.oid
        )
    }

    /// The records' values in one column of the row key.
    fn key_values(&self, name: &str, records: &[&Record]) -> Vec<Option<String>> {
        let value = |record: &&Record| {
            let column = record
                .relation
                .column_later_called(name, &self.table.relation.columns)?;
            Some(str::from_utf8(record.tuple.value(column)?).ok()?.to_owned())
        };
        records.iter().map(value).collect()
    }

    /// Returns how many rows it found.
    async fn clean_up(&self, connection: &Connection, records: &[&Record]) -> Result<usize> {
        let key = &self.table.row_key;
        let values: Vec<_> = key
            .iter()
            .map(|(name, _)| self.key_values(name, records))
            .collect();
        let names: Vec<_> = key.iter().map(|(name, _)| quote_identifier(name)).collect();
        let arrays: Vec<_> = key
            .iter()
            .zip(1..)
            .map(|((_, sql_type), n)| format!("${n}::{sql_type}[]"))
            .collect();
        // `= ANY` keeps the planner on the key's index, whatever it believes of the table's size.
        let mut wanted: Vec<_> = names
            .iter()
            .zip(&arrays)
            .map(|(name, array)| format!("{name} = ANY ({array})"))
            .collect();
        if key.len() > 1 {
            wanted.push(format!(
                "({}) IN (SELECT * FROM unnest({}))",
                names.join(", "),
                arrays.join(", ")
            ));
        }
        wanted.push(self.is_same_table_sql());
        let table = &self.table.sql_name;
        let change = match self.outbox.after_publish {
            AfterPublish::Mark => {
                format!("UPDATE {table} SET {} = now()", self.published_at_sql()?)
            }
            AfterPublish::Delete | AfterPublish::Keep => format!("DELETE FROM {table}"),
        };
        let sql = format!(
            "WITH done AS ({change} WHERE {} RETURNING 1) SELECT count(*) FROM done",
            wanted.join(" AND ")
        );
        let parameters: Vec<_> = values
            .iter()
            .map(|column| (column as _, Type::TEXT_ARRAY))
            .collect();
        // A deferred constraint would otherwise fail the commit, whose error does not name the table.
        connection
            .run(&format!("SET CONSTRAINTS ALL IMMEDIATE; {YIELD_TO_LOCKS}"))
            .await?;
        Ok(connection.row(&sql, &parameters).await?.get::<_, i64>(0) as usize)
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
            (next + ((xid - next + 2147483648) & 4294967295) - 2147483648)::text::xid8, snapshot)), true)
        FROM unnest($1) xid, pg_current_snapshot() snapshot, LATERAL (SELECT pg_snapshot_xmax(snapshot)::text::bigint AS next) n";
    while !connection
        .row(sql, &[(&xids, Type::INT8_ARRAY)])
        .await?
        .get::<_, bool>(0)
    {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(())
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
    let Some(target) = Target::find(connection, outbox).await? else {
        return Ok(Expiry::Complete);
    };
    let table = &target.table.sql_name;
    let expired = format!(
        "{} < now() - $1 * interval '1 second'",
        target.published_at_sql()?
    );
    // Partitions share ctids, so the condition is checked again on each row that is found.
    let sql = format!(
        "WITH done AS (DELETE FROM {table} WHERE {expired} AND {}
            AND ctid = ANY (ARRAY(SELECT ctid FROM {table} WHERE {expired} LIMIT {EXPIRY_BATCH})) RETURNING 1)
        SELECT count(*) FROM done",
        target.is_same_table_sql()
    );
    let delete = async {
        connection.run(YIELD_TO_LOCKS).await?;
        connection
            .row(&sql, &[(&retention.as_secs_f64(), Type::FLOAT8)])
            .await
    };
    let deleted = connection.atomically(delete).await;
    let deleted = deleted.map_err(|fault| {
        redact(
            fault,
            &format!("delete old rows of {}", outbox.table.name()),
        )
    })?;
    Ok(if deleted.get::<_, i64>(0) < EXPIRY_BATCH {
        Expiry::Complete
    } else {
        Expiry::Partial
    })
}
