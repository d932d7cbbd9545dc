//! What the catalog says of outbox tables.

use std::sync::Arc;

use postrider_event::{Column, ColumnKind, Relation, Result};
use postrider_postgres::{Connection, quote_identifier};
use postrider_routing::guess::{ColumnFacts, Uniqueness, ValueType};
use tokio_postgres::{Row, types::Type};

use crate::identity::{Identity, Seed};

/// SQL for whether the table `c` and all its partitions are logged. `pg_partition_tree` would wait for a
/// lock on each.
pub const IS_LOGGED_SQL: &str = "NOT EXISTS (WITH RECURSIVE tree(oid) AS (
        SELECT c.oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
    SELECT FROM tree JOIN pg_class k USING (oid) WHERE k.relpersistence <> 'p')";

/// SQL for whether tables inherit from `c` other than as partitions. No publication takes in new ones.
pub const HAS_CHILD_TABLES_SQL: &str =
    "(c.relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid))";

/// Postgres' codes for a name that SQL can't read: bad syntax, a bad name, and another database.
const UNREADABLE_NAME: [&str; 3] = ["42601", "42602", "0A000"];

/// A table's columns, each with its base type if it has a domain.
const COLUMNS_SQL: &str = "WITH RECURSIVE typed AS (
        SELECT attnum, atttypid AS oid FROM pg_attribute
        WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped
        UNION ALL SELECT attnum, typbasetype FROM typed JOIN pg_type USING (oid) WHERE typtype = 'd')
    SELECT attname::text AS name, typname::text AS base_type, attgenerated <> '' AS is_generated,
        format_type(atttypid, atttypmod) AS sql_type,
        coalesce(a.attnum = ANY ((SELECT (indkey::int2[])[0:indnkeyatts - 1] FROM pg_index
            WHERE indrelid = $1 AND indisunique AND indisvalid
                AND indpred IS NULL AND indexprs IS NULL
                AND NOT EXISTS (SELECT FROM pg_attribute k WHERE k.attrelid = $1
                    AND k.attnum = ANY (indkey) AND (NOT k.attnotnull OR k.attgenerated <> ''))
            ORDER BY indisprimary DESC, indexrelid LIMIT 1)::int2[]), false) AS is_in_row_key,
        attidentity <> '' OR EXISTS (SELECT FROM pg_attrdef d
            JOIN pg_depend ON objid = d.oid AND classid = d.tableoid
            JOIN pg_class s ON s.oid = refobjid AND s.relkind = 'S'
            WHERE adrelid = $1 AND adnum = a.attnum) AS is_serial,
        typcategory IN ('S', 'E') AS is_text, NOT attnotnull AND NOT atthasdef AS starts_null,
        (SELECT min(indnkeyatts) FROM pg_index WHERE indrelid = $1 AND indisunique
            AND indpred IS NULL AND a.attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1])
        ) AS narrowest_unique_index
    FROM typed JOIN pg_type USING (oid)
        JOIN pg_attribute a ON attrelid = $1 AND a.attnum = typed.attnum
    WHERE typtype <> 'd' ORDER BY a.attnum";

/// A column of the key that a table's rows are found by.
#[derive(Clone, Debug)]
pub struct KeyColumn {
    /// Its name, unquoted.
    pub name: String,
    /// Its type, as SQL spells it.
    pub sql_type: String,
}

/// What [`Table::find`] made of a name.
#[derive(Clone, Debug)]
pub struct Lookup {
    /// The table, if there is one.
    pub oid: Option<u32>,
    /// The spelling under which SQL finds the table, or would if it existed.
    pub sought_as: String,
}

/// A partition that holds rows.
#[derive(Clone, Debug)]
pub struct Partition {
    /// Its name, qualified and quoted for SQL.
    pub sql_name: String,
    /// Its schema, quoted for SQL.
    pub sql_schema: String,
    /// Whether the session's role may select from it directly.
    pub is_readable: bool,
}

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
    /// The sources of its rows. The relation has that of new ones.
    pub identity: Identity,
    /// The generated columns, which it does not.
    pub generated: Vec<String>,
    /// What the catalog says of every column, also of a generated one. There are no samples.
    pub facts: Vec<ColumnFacts>,
    /// The columns of its primary key, or of another key without NULLs.
    pub row_key: Vec<KeyColumn>,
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

/// Reads a row of [`COLUMNS_SQL`].
fn column_facts(row: &Row) -> ColumnFacts {
    let value_type = match row.get("base_type") {
        "json" | "jsonb" => ValueType::Json,
        "bytea" => ValueType::Bytes,
        "oid" => ValueType::LargeObject,
        "uuid" => ValueType::Uuid,
        "int2" | "int4" | "int8" => ValueType::Integer,
        "bool" => ValueType::Boolean,
        "timestamp" | "timestamptz" => ValueType::Time,
        _ if row.get("is_text") => ValueType::Text,
        _ => ValueType::Other,
    };
    let uniqueness = match row.get::<_, Option<i16>>("narrowest_unique_index") {
        None => Uniqueness::None,
        Some(1) => Uniqueness::Alone,
        Some(_) => Uniqueness::WithOthers,
    };
    ColumnFacts {
        uniqueness,
        starts_null: row.get("starts_null"),
        is_serial: row.get("is_serial"),
        ..ColumnFacts::new(row.get("name"), value_type)
    }
}

impl Table {
    /// Finds a table by a name as SQL reads it or, failing that, exactly as it is spelt.
    pub async fn find(connection: &Connection, name: &str) -> Result<Lookup> {
        let parts: Vec<String> = name.splitn(2, '.').map(quote_identifier).collect();
        let verbatim = parts.join(".");
        let mut first_readable = None;
        for spelling in [name, &verbatim] {
            let sql = "SELECT to_regclass($1)::oid AS oid";
            let oid: Option<u32> = match connection.row(sql, &[(&spelling, Type::TEXT)]).await {
                Ok(row) => row.get("oid"),
                Err(fault) if UNREADABLE_NAME.iter().any(|code| fault.is(code)) => continue,
                Err(fault) => return Err(fault),
            };
            if oid.is_some() {
                return Ok(Lookup {
                    oid,
                    sought_as: spelling.into(),
                });
            }
            first_readable.get_or_insert(spelling);
        }
        Ok(Lookup {
            oid: None,
            sought_as: first_readable.unwrap_or(&verbatim).into(),
        })
    }

    /// How to write, in SQL, the name of a table that does not exist yet.
    pub async fn sql_name_for(connection: &Connection, name: &str) -> Result<String> {
        let sql = "SELECT string_agg(quote_ident(part), '.') AS sql_name
            FROM unnest(parse_ident($1)) part";
        let row = connection.row(sql, &[(&name, Type::TEXT)]).await?;
        Ok(row.get("sql_name"))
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
            "SELECT n.nspname || '.' || c.relname AS name, quote_ident(n.nspname) AS sql_schema,
                format('%I.%I', n.nspname, c.relname) AS sql_name, c.relispartition AS is_partition,
                c.relkind = 'p' AS is_partitioned, c.relkind = 'v' AS is_view,
                c.relkind IN ('r', 'p') AND {IS_LOGGED_SQL} AS is_logged,
                {HAS_CHILD_TABLES_SQL} AS has_child_tables
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = $1"
        );
        let Some(table) = connection.prepared_rows(&sql, &this).await?.pop() else {
            return Ok(None);
        };
        let mut columns = Vec::new();
        let mut generated = Vec::new();
        let mut facts = Vec::new();
        let mut row_key = Vec::new();
        let mut serials = Vec::new();
        for row in connection.prepared_rows(COLUMNS_SQL, &this).await? {
            let name: String = row.get("name");
            facts.push(column_facts(&row));
            if row.get("is_serial") {
                serials.push(name.clone());
            }
            if row.get("is_in_row_key") {
                row_key.push(KeyColumn {
                    name: name.clone(),
                    sql_type: row.get("sql_type"),
                });
            }
            if row.get("is_generated") {
                generated.push(name);
            } else {
                let kind = column_kind(row.get("base_type"));
                columns.push(Column { name, kind });
            }
        }
        let name = known_as.unwrap_or(table.get("name"));
        let relation = Relation {
            table: name.into(),
            source: Seed::of(oid).source(connection, name).await?,
            columns,
            backfill: None,
        };
        Ok(Some(Self {
            oid,
            former_oids: Vec::new(),
            sql_name: table.get("sql_name"),
            sql_schema: table.get("sql_schema"),
            identity: Identity::new(relation.source.clone()),
            relation: Arc::new(relation),
            generated,
            facts,
            row_key,
            serials,
            is_partitioned: table.get("is_partitioned"),
            is_logged: table.get("is_logged"),
            is_partition: table.get("is_partition"),
            has_child_tables: table.get("has_child_tables"),
            is_view: table.get("is_view"),
            sought_as,
        }))
    }

    /// The name that its records carry.
    pub fn name(&self) -> &str {
        &self.relation.table
    }

    /// Replaces the identity that a table of its name and oid would begin with.
    pub fn set_identity(&mut self, identity: Identity) {
        Arc::make_mut(&mut self.relation).source = identity.source.clone();
        self.identity = identity;
    }

    /// Whether this oid is its own, or that of a table that it replaced.
    pub fn has_or_had_oid(&self, oid: u32) -> bool {
        self.oid == oid || self.former_oids.contains(&oid)
    }

    /// What the column with exactly this name can hold.
    pub fn value_type(&self, column: &str) -> Option<ValueType> {
        let facts = self.facts.iter().find(|facts| facts.name == column)?;
        Some(facts.value_type)
    }

    /// The columns that choose a row's partition, at any level and also within an expression.
    pub async fn partition_columns(&self, connection: &Connection) -> Result<Vec<String>> {
        // Postgres makes each such column an internal part of its table, so that it can't be dropped.
        let sql = "WITH RECURSIVE tree(oid) AS (
                SELECT $1 UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
            SELECT DISTINCT attname::text AS name FROM tree
                JOIN pg_depend ON objid = tree.oid AND refobjid = tree.oid AND deptype = 'i'
                    AND classid = 'pg_class'::regclass AND refclassid = classid
                JOIN pg_attribute ON attrelid = tree.oid AND attnum = objsubid
            ORDER BY name";
        let rows = connection.rows(sql, &[(&self.oid, Type::OID)]).await?;
        Ok(rows.iter().map(|row| row.get("name")).collect())
    }

    /// Whether it holds any row. A role that may not look gets an error.
    pub async fn has_rows(&self, connection: &Connection) -> Result<bool> {
        let sql = format!("SELECT EXISTS (SELECT FROM {})", self.sql_name);
        Ok(connection.row(&sql, &[]).await?.get("exists"))
    }

    /// Its partitions at every level, apart from those that are partitioned themselves.
    pub async fn partitions(&self, connection: &Connection) -> Result<Vec<Partition>> {
        let sql = "SELECT format('%I.%I', nspname, relname) AS sql_name,
                quote_ident(nspname) AS sql_schema,
                has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE')
                    AS is_readable
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
            WHERE relispartition AND relkind = 'r' AND c.oid <> $1
                AND $1 IN (SELECT relid::oid FROM pg_partition_ancestors(c.oid))
            ORDER BY sql_name";
        let rows = connection.rows(sql, &[(&self.oid, Type::OID)]).await?;
        let partitions = rows.iter().map(|row| Partition {
            sql_name: row.get("sql_name"),
            sql_schema: row.get("sql_schema"),
            is_readable: row.get("is_readable"),
        });
        Ok(partitions.collect())
    }

    /// The same table as it is now, under whatever name. None if it was dropped.
    pub async fn describe_again(&self, connection: &Connection) -> Result<Option<Self>> {
        let sought_as = self.sought_as.clone();
        let mut now = Self::describe(connection, self.oid, sought_as, Some(self.name())).await?;
        if let Some(now) = &mut now {
            now.set_identity(self.identity.clone());
        }
        Ok(now)
    }
}
