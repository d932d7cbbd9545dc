//! What the catalog says of outbox tables.

use std::sync::Arc;

use postrider_event::{Column, ColumnKind, Relation, Result};
use postrider_postgres::{Connection, quote_identifier};
use tokio_postgres::types::Type;

/// SQL for whether the table `c` and all its partitions are logged. `pg_partition_tree` would wait for a
/// lock on each.
pub const IS_LOGGED_SQL: &str = "NOT EXISTS (WITH RECURSIVE tree(oid) AS (
        SELECT c.oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
    SELECT FROM tree JOIN pg_class k USING (oid) WHERE k.relpersistence <> 'p')";

/// SQL for whether tables inherit from `c` other than as partitions. No publication takes in new ones.
pub const HAS_CHILD_TABLES_SQL: &str =
    "(c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid))";

/// A table as it is now.
#[derive(Clone, Debug)]
pub struct Table {
    /// Its oid, which stays the same when it is renamed.
    pub oid: u32,
    /// The oids of tables that it replaced, whose rows may still be in the slot.
    pub former_oids: Vec<u32>,
    /// Its current name, qualified and quoted for SQL.
    pub sql_name: String,
    /// The name that it was looked for under, as SQL reads it.
    pub sought_as: String,
    /// Its schema, quoted for SQL.
    pub sql_schema: String,
    /// The columns that replication sends.
    pub relation: Arc<Relation>,
    /// The generated columns, which it does not.
    pub generated: Vec<String>,
    /// The names and SQL types of the columns of its primary key, or of another key without NULLs.
    pub row_key: Vec<(String, String)>,
    /// The columns that take their values from a sequence.
    pub serials: Vec<String>,
    /// Whether it is a table whose inserts reach the WAL: not a view, and not unlogged.
    pub is_logged: bool,
    /// Whether its rows live in partitions.
    pub is_partitioned: bool,
    /// Whether it is a view.
    pub is_view: bool,
    /// Whether it is itself a partition.
    pub is_partition: bool,
    /// Whether other tables inherit from it, not as partitions.
    pub has_child_tables: bool,
}

/// What the values of a type with this name hold.
pub fn column_kind(type_name: &str) -> ColumnKind {
    match type_name {
        "json" | "jsonb" => ColumnKind::Json,
        "bytea" => ColumnKind::Bytea,
        "int2" | "int4" | "int8" | "float4" | "float8" | "numeric" => ColumnKind::Number,
        "bool" => ColumnKind::Boolean,
        _ => ColumnKind::Text,
    }
}

impl Table {
    /// Finds a table by a name as SQL reads it or, failing that, exactly as it is spelt. Also returns
    /// the spelling under which SQL finds it, or would if it existed.
    pub async fn find(connection: &Connection, name: &str) -> Result<(Option<u32>, String)> {
        let (verbatim, mut valid) = (
            name.splitn(2, '.')
                .map(quote_identifier)
                .collect::<Vec<_>>()
                .join("."),
            None,
        );
        for spelling in [name, &verbatim] {
            match connection
                .row("SELECT to_regclass($1)::oid", &[(&spelling, Type::TEXT)])
                .await
            {
                Ok(row) if let Some(oid) = row.get(0) => return Ok((Some(oid), spelling.into())),
                Ok(_) => valid = valid.or(Some(spelling)),
                Err(fault)
                    if !["42601", "42602", "0A000"]
                        .iter()
                        .any(|code| fault.is(code)) =>
                {
                    return Err(fault);
                }
                Err(_) => {}
            }
        }
        Ok((None, valid.unwrap_or(&verbatim).into()))
    }

    /// How to write, in SQL, the name of a table that does not exist yet.
    pub async fn sql_name_for(connection: &Connection, name: &str) -> Result<String> {
        let sql = "SELECT string_agg(quote_ident(part), '.') FROM unnest(parse_ident($1)) part";
        Ok(connection.row(sql, &[(&name, Type::TEXT)]).await?.get(0))
    }

    /// Describes the table with this oid, if there is one. Its records carry `known_as`, or else its
    /// name today.
    pub async fn describe(
        connection: &Connection,
        oid: u32,
        sought_as: String,
        known_as: Option<&str>,
    ) -> Result<Option<Self>> {
        let this = [(&oid as _, Type::OID)];
        let sql = format!(
            "SELECT n.nspname || '.' || c.relname, format('%I.%I', n.nspname, c.relname), c.relkind = 'p',
                c.relkind IN ('r', 'p') AND {IS_LOGGED_SQL}, quote_ident(n.nspname), c.relispartition, {HAS_CHILD_TABLES_SQL},
                c.relkind = 'v'
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = $1"
        );
        let Some(table) = connection.prepared_rows(&sql, &this).await?.pop() else {
            return Ok(None);
        };
        let sql = "WITH RECURSIVE typed AS (
                SELECT attnum, atttypid AS oid FROM pg_attribute WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
                UNION ALL SELECT attnum, typbasetype FROM typed JOIN pg_type USING (oid) WHERE typtype = 'd')
            SELECT attname::text, typname::text, attgenerated <> '', format_type(atttypid, atttypmod),
                coalesce(a.attnum = ANY ((SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
                    WHERE indrelid = $1 AND indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
                    AND NOT EXISTS (SELECT FROM pg_attribute k WHERE k.attrelid = $1 AND k.attnum = ANY (indkey)
                        AND (NOT k.attnotnull OR k.attgenerated <> ''))
                    ORDER BY indisprimary DESC, indexrelid LIMIT 1)::int2[]), false),
                attidentity <> '' OR EXISTS (SELECT FROM pg_attrdef d JOIN pg_depend ON objid = d.oid AND classid = d.tableoid
                    JOIN pg_class s ON s.oid = refobjid AND s.relkind = 'S' WHERE adrelid = $1 AND adnum = a.attnum) AS is_serial
            FROM typed JOIN pg_type USING (oid) JOIN pg_attribute a ON attrelid = $1 AND a.attnum = typed.attnum
            WHERE typtype <> 'd' ORDER BY a.attnum";
        let (mut columns, mut generated, mut row_key) = (Vec::new(), Vec::new(), Vec::new());
        let mut serials = Vec::new();
        for row in connection.prepared_rows(sql, &this).await? {
            if row.get("is_serial") {
                serials.push(row.get(0));
            }
            if row.get(4) {
                row_key.push((row.get(0), row.get(3)));
            }
            if row.get(2) {
                generated.push(row.get(0));
            } else {
                columns.push(Column {
                    name: row.get(0),
                    kind: column_kind(row.get(1)),
                });
            }
        }
        let name = known_as.unwrap_or(table.get(0));
        let relation = Relation {
            table: name.into(),
            source: source_name(connection, name, oid).await?,
            columns,
        };
        Ok(Some(Self {
            oid,
            former_oids: Vec::new(),
            sql_name: table.get(1),
            sql_schema: table.get(4),
            relation: Arc::new(relation),
            generated,
            row_key,
            serials,
            is_partitioned: table.get(2),
            is_logged: table.get(3),
            is_partition: table.get(5),
            has_child_tables: table.get(6),
            is_view: table.get(7),
            sought_as,
        }))
    }

    /// The name that its records carry.
    pub fn name(&self) -> &str {
        &self.relation.table
    }

    /// Whether this oid is its own, or that of a table that it replaced.
    pub fn has_or_had_oid(&self, oid: u32) -> bool {
        self.oid == oid || self.former_oids.contains(&oid)
    }

    /// Whether it holds any row. A role that may not look gets an error.
    pub async fn has_rows(&self, connection: &Connection) -> Result<bool> {
        Ok(connection
            .row(
                &format!("SELECT EXISTS (SELECT FROM {})", self.sql_name),
                &[],
            )
            .await?
            .get(0))
    }
}

/// Names the scope in which a table's ids are unique.
///
/// Two services with the same database and table names, or a table that was made anew, can use the
/// same ids for different events. The suffix keeps an inbox from taking one for the other.
pub async fn source_name(connection: &Connection, table: &str, oid: u32) -> Result<String> {
    let sql = "SELECT system_identifier || '/' || d.oid FROM pg_control_system(), pg_database d
        WHERE datname = current_database()";
    let database: String = connection.prepared_rows(sql, &[]).await?[0].get(0);
    let unique = xxhash_rust::xxh3::xxh3_64(format!("{database}/{oid}").as_bytes()) as u32;
    Ok(format!(
        "{}/{table}@{unique:08x}",
        connection.target().database()
    ))
}
