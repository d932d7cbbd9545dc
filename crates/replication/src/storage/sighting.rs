//! What the catalog says of the tables' storage at one moment.

use std::collections::{BTreeMap, BTreeSet};

use postrider_event::Result;
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

/// The tables and partitions that hold the relayed tables' rows. Checkpoints store it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// By oid.
    pub(super) leaves: BTreeMap<u32, Leaf>,
    /// For each relayed table, the type of each column that it has or has had, as `oid:modifier`.
    pub(super) column_types: BTreeMap<u32, Vec<String>>,
}

/// A table without partitions of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Leaf {
    /// The relayed table that it is, or is a partition of.
    pub table: u32,
    /// The oid of its TOAST table, which `ALTER TABLE` replaces when it rewrites the rows, and
    /// `VACUUM FULL` and `TRUNCATE` do not. If it has none, the number of its file.
    pub file: u32,
    /// While it is being detached: the snapshot up to which none of its rows was skipped.
    pub whole_until: Option<String>,
}

/// [`Storage`], and the snapshot that it was seen in.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    /// What was seen.
    pub storage: Storage,
    /// As `pg_current_snapshot()` prints it.
    pub snapshot: String,
}

/// A [`Sighting`], and what else was seen that is not stored.
pub(super) struct Survey {
    pub sighting: Sighting,
    /// The partitions that are being detached, and that an open transaction has written to.
    pub written_to: BTreeSet<u32>,
}

impl Sighting {
    /// Looks at the plan's tables now.
    pub async fn take(connection: &Connection, plan: &Plan) -> Result<Self> {
        Ok(Survey::take(connection, plan).await?.sighting)
    }
}

impl Survey {
    /// A table that a publication lists by name can't be made unlogged, so it is left out unless it
    /// has partitions.
    pub(super) async fn take(connection: &Connection, plan: &Plan) -> Result<Self> {
        let sql = "WITH RECURSIVE tree(root, oid, is_detaching) AS (
                SELECT root, root, false FROM unnest($2) root
                UNION ALL SELECT root, inhrelid, is_detaching OR inhdetachpending
                FROM pg_inherits JOIN tree ON inhparent = tree.oid)
            SELECT root, c.oid, coalesce(nullif(reltoastrelid, 0), relfilenode) AS file,
                is_detaching,
                relkind = 'r' AND (c.oid <> root OR NOT EXISTS (
                    SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                    WHERE pubname = $1 AND prrelid = root)) AS is_leaf,
                CASE WHEN c.oid = root THEN ARRAY(SELECT atttypid || ':' || atttypmod
                    FROM pg_attribute WHERE attrelid = root AND attnum > 0 ORDER BY attnum)
                END AS column_types,
                CASE WHEN c.oid = root OR is_detaching THEN pg_current_snapshot()::text
                END AS snapshot,
                CASE WHEN is_detaching THEN EXISTS (SELECT FROM pg_locks
                    WHERE relation = c.oid AND mode = 'RowExclusiveLock') ELSE false
                END AS is_written_to
            FROM tree JOIN pg_class c USING (oid)";
        let tables: Vec<u32> = plan.tables().map(|table| table.oid).collect();
        let parameters = [
            (&plan.publication as _, Type::TEXT),
            (&tables as _, Type::OID_ARRAY),
        ];
        let mut sighting = Sighting::default();
        let mut written_to = BTreeSet::new();
        for row in connection.prepared_rows(sql, &parameters).await? {
            let table = row.get("root");
            if let Some(types) = row.get("column_types") {
                sighting.storage.column_types.insert(table, types);
                sighting.snapshot = row.get("snapshot");
            }
            if row.get("is_leaf") {
                let is_detaching: bool = row.get("is_detaching");
                let leaf = Leaf {
                    table,
                    file: row.get("file"),
                    whole_until: is_detaching.then(|| row.get("snapshot")),
                };
                sighting.storage.leaves.insert(row.get("oid"), leaf);
            }
            if row.get("is_written_to") {
                written_to.insert(row.get("oid"));
            }
        }
        Ok(Self {
            sighting,
            written_to,
        })
    }
}
