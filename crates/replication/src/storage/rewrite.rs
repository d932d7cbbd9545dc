//! Tells `SET LOGGED` from the other commands that give a table a new file.
//!
//! | Command | Leaves behind |
//! |---|---|
//! | `VACUUM FULL`, `CLUSTER`, `TRUNCATE`, `SET TABLESPACE` | The same TOAST table, and rows with their old `xmin` |
//! | pg_repack | A TOAST table that was created in one transaction and handed over in another |
//! | A change of columns | A new TOAST table, and a column or default written by the same transaction |
//! | `SET LOGGED` | A new TOAST table, and nothing that explains it |

use postrider_event::Result;
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use super::Storage;

/// What [`Storage::column_types`] has for a column that was dropped.
const DROPPED: &str = "0:";

/// The name of a table or partition that may have been unlogged between two looks.
pub(super) async fn find_relogged(
    connection: &Connection,
    earlier: &Storage,
    now: &Storage,
) -> Result<Option<String>> {
    // A later change to a column hides which transaction changed its type.
    let explains_nothing = |table: u32| {
        let (Some(then), Some(now)) = (
            earlier.column_types.get(&table),
            now.column_types.get(&table),
        ) else {
            return false;
        };
        then.iter()
            .zip(now)
            .all(|(then, now)| then == now || now.starts_with(DROPPED))
    };
    let has_new_file = |oid: u32, file: u32| {
        earlier
            .leaves
            .get(&oid)
            .is_none_or(|then| then.file != file)
    };
    let changed = now
        .leaves
        .iter()
        .filter(|&(&oid, leaf)| has_new_file(oid, leaf.file));
    let oids: Vec<u32> = changed
        .filter(|(_, leaf)| explains_nothing(leaf.table))
        .map(|(&oid, _)| oid)
        .collect();
    if oids.is_empty() {
        return Ok(None);
    }
    // A table's system columns date from its creation, and are never written again. What happened to a
    // partition before it was attached does not count.
    let sql = "SELECT c.oid::regclass::text AS name, rewrite.xid::text, reltoastrelid <> 0 AS has_toast,
            has_table_privilege(c.oid, 'SELECT') AS may_look
        FROM pg_class c, LATERAL (SELECT coalesce(
            (SELECT xmin FROM pg_attribute WHERE attrelid = reltoastrelid AND attnum = -1), c.xmin) AS xid) rewrite
        WHERE c.oid = ANY ($1)
            AND NOT EXISTS (SELECT FROM pg_attribute a WHERE attrelid = c.oid AND a.xmin = rewrite.xid)
            AND NOT EXISTS (SELECT FROM pg_attrdef d WHERE adrelid = c.oid AND d.xmin = rewrite.xid)
            AND NOT EXISTS (SELECT FROM pg_inherits i WHERE inhrelid = c.oid AND age(i.xmin) BETWEEN 0 AND age(rewrite.xid))
            AND NOT EXISTS (SELECT FROM pg_depend d WHERE classid = c.tableoid AND objid = reltoastrelid AND NOT d.xmin = rewrite.xid)";
    for suspect in connection.rows(sql, &[(&oids, Type::OID_ARRAY)]).await? {
        let name: String = suspect.get("name");
        if suspect.get("has_toast")
            || suspect.get("may_look")
                && were_rows_rewritten(connection, &name, suspect.get("xid")).await?
        {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// A table whose rows are all short has no TOAST table to go by. A rewrite gives every row its own `xmin`.
async fn were_rows_rewritten(connection: &Connection, sql_name: &str, xid: &str) -> Result<bool> {
    let sql = format!(
        "SELECT EXISTS (SELECT FROM ONLY {sql_name} WHERE ctid < '(1000,0)' AND xmin = $1::xid)"
    );
    Ok(connection.row(&sql, &[(&xid, Type::TEXT)]).await?.get(0))
}
