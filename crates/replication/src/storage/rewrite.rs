//! Tells `SET LOGGED` from the other commands that give a table a new file.
//!
//! | Command | Leaves behind |
//! |---|---|
//! | `VACUUM FULL`, `CLUSTER`, `TRUNCATE`, `SET TABLESPACE` | The same TOAST table, and rows with their old `xmin` |
//! | pg_repack | A TOAST table that was created in one transaction and handed over in another |
//! | A change of columns | A new TOAST table, and a column or default written by the same transaction |
//! | `SET LOGGED` | A new TOAST table, and nothing that explains it |

use postrider_event::Result;
use postrider_postgres::{Connection, quote_identifier};
use tokio_postgres::types::Type;

use super::{
    column_types::{ColumnType, Rewrites},
    sighting::Storage,
};

/// Only a table's first pages are searched for the rows that a rewrite wrote.
const IN_FIRST_PAGES: &str = "ctid < '(1000,0)'";

/// A rewrite that the catalog does not explain.
struct Rewrite {
    oid: u32,
    sql_name: String,
    /// Its transaction.
    xid: String,
    has_toast: bool,
    may_look: bool,
}

/// The name of a table or partition that may have been unlogged between two looks.
pub(super) async fn find_relogged(
    connection: &Connection,
    earlier: &Storage,
    now: &Storage,
) -> Result<Option<String>> {
    for (&table, types_now) in &now.column_types {
        let Some(types_then) = earlier.column_types.get(&table) else {
            continue;
        };
        let mut with_new_file = Vec::new();
        for (&oid, leaf) in &now.leaves {
            let file_then = earlier.leaves.get(&oid).map(|then| then.file);
            if leaf.table == table && file_then != Some(leaf.file) {
                with_new_file.push(oid);
            }
        }
        // The types are compared because a later change to a column hides which transaction changed
        // its type.
        if with_new_file.is_empty()
            || types_explain_rewrite(connection, types_then, types_now).await?
        {
            continue;
        }
        for rewrite in unexplained_rewrites(connection, &with_new_file).await? {
            if rewrite.wrote_rows(connection).await?
                && !rewrite
                    .filled_a_new_column(connection, table, types_then.len())
                    .await?
            {
                return Ok(Some(rewrite.sql_name));
            }
        }
    }
    Ok(None)
}

async fn types_explain_rewrite(
    connection: &Connection,
    then: &[String],
    now: &[String],
) -> Result<bool> {
    for (then, now) in then.iter().zip(now) {
        let Some((then, now)) = ColumnType::parse(then).zip(ColumnType::parse(now)) else {
            continue;
        };
        match then.change_to(now) {
            Rewrites::No => {}
            Rewrites::Yes => return Ok(true),
            Rewrites::UnlessBinaryCoercible { from, to } => {
                let sql = "SELECT FROM pg_cast
                    WHERE castsource = $1 AND casttarget = $2 AND castmethod = 'b'";
                let parameters = [(&from as _, Type::OID), (&to as _, Type::OID)];
                if connection.rows(sql, &parameters).await?.is_empty() {
                    return Ok(true);
                }
            }
        }
    }
    Ok(false)
}

async fn unexplained_rewrites(connection: &Connection, oids: &[u32]) -> Result<Vec<Rewrite>> {
    // A table's system columns date from its creation, and are never written again. What happened
    // to a partition before it was attached does not count.
    let sql = "SELECT c.oid, c.oid::regclass::text AS sql_name, rewrite.xid::text,
            reltoastrelid <> 0 AS has_toast,
            has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')
                AS may_look
        FROM pg_class c, LATERAL (SELECT coalesce(
            (SELECT xmin FROM pg_attribute WHERE attrelid = reltoastrelid AND attnum = -1),
            c.xmin) AS xid) rewrite
        WHERE c.oid = ANY ($1)
            AND NOT EXISTS (SELECT FROM pg_attribute a
                WHERE attrelid = c.oid AND a.xmin = rewrite.xid)
            AND NOT EXISTS (SELECT FROM pg_attrdef d WHERE adrelid = c.oid AND d.xmin = rewrite.xid)
            AND NOT EXISTS (SELECT FROM pg_inherits i
                WHERE inhrelid = c.oid AND age(i.xmin) BETWEEN 0 AND age(rewrite.xid))
            AND NOT EXISTS (SELECT FROM pg_depend d
                WHERE classid = c.tableoid AND objid = reltoastrelid AND NOT d.xmin = rewrite.xid)";
    let rows = connection.rows(sql, &[(&oids, Type::OID_ARRAY)]).await?;
    let rewrites = rows.iter().map(|row| Rewrite {
        oid: row.get("oid"),
        sql_name: row.get("sql_name"),
        xid: row.get("xid"),
        has_toast: row.get("has_toast"),
        may_look: row.get("may_look"),
    });
    Ok(rewrites.collect())
}

impl Rewrite {
    /// Whether the rows were written anew, as opposed to copied or truncated. A table whose rows are
    /// all short has no TOAST table to go by, but such a rewrite gives every row its own `xmin`.
    async fn wrote_rows(&self, connection: &Connection) -> Result<bool> {
        if self.has_toast {
            return Ok(true);
        }
        if !self.may_look {
            return Ok(false);
        }
        let sql = format!(
            "SELECT EXISTS (SELECT FROM ONLY {} WHERE {IN_FIRST_PAGES} AND xmin = $1::xid)",
            self.sql_name
        );
        let row = connection.row(&sql, &[(&self.xid, Type::TEXT)]).await?;
        Ok(row.get("exists"))
    }

    /// Whether it may have given values to a column that `table` has gained after its first
    /// `known_columns`. Dropping that column's default afterwards removes all other traces.
    async fn filled_a_new_column(
        &self,
        connection: &Connection,
        table: u32,
        known_columns: usize,
    ) -> Result<bool> {
        // A column with `atthasmissing` got its values without a rewrite.
        let sql = "SELECT attname::text AS name, own.attnotnull AS is_required
            FROM pg_attribute root JOIN pg_attribute own USING (attname)
            WHERE root.attrelid = $1 AND root.attnum > $3 AND NOT root.attisdropped
                AND own.attrelid = $2 AND NOT own.atthasmissing";
        let known_columns = known_columns as i32;
        let parameters = [
            (&table as _, Type::OID),
            (&self.oid as _, Type::OID),
            (&known_columns as _, Type::INT4),
        ];
        for column in connection.rows(sql, &parameters).await? {
            if column.get("is_required") || !self.may_look {
                return Ok(true);
            }
            // Without any of the rewrite's rows, as in an empty partition, nothing speaks against it.
            let sql = format!(
                "SELECT coalesce(bool_or(has_value), true) AS is_filled FROM (
                    SELECT num_nonnulls({}) = 1 AS has_value FROM ONLY {}
                    WHERE {IN_FIRST_PAGES} AND xmin = $1::xid LIMIT 100) sample",
                quote_identifier(column.get("name")),
                self.sql_name
            );
            let sample = connection.row(&sql, &[(&self.xid, Type::TEXT)]).await?;
            if sample.get("is_filled") {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
