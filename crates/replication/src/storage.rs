//! The files that hold a table's rows, and the two changes to them that make Postgres skip rows.
//!
//! Neither leaves a mark on the publication. An unlogged table writes no WAL, and is rewritten when it is
//! made logged again. And a partition leaves the publication as soon as `DETACH ... CONCURRENTLY` begins,
//! while statements that began earlier go on writing to it.

mod detach;
mod rewrite;

use std::collections::BTreeMap;

use postrider_event::Result;
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Type;

/// The tables and partitions that hold the rows of the relayed tables. Checkpoints store it as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Storage {
    /// By oid.
    leaves: BTreeMap<u32, Leaf>,
    /// For each relayed table, the type of each column that it has or has had.
    column_types: BTreeMap<u32, Vec<String>>,
}

/// A table without partitions of its own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Leaf {
    /// The relayed table that it is, or is a partition of.
    table: u32,
    /// The oid of its TOAST table, which `ALTER TABLE` replaces when it rewrites the rows, and `VACUUM FULL`
    /// and `TRUNCATE` do not. If it has none, the number of its file.
    file: u32,
    /// While it is being detached: the snapshot up to which all its rows are known to be in the slot.
    whole_until: Option<String>,
}

/// [`Storage`], and the snapshot that it was seen in.
#[derive(Clone, Debug, Default)]
pub struct Sighting {
    /// What was seen.
    pub storage: Storage,
    /// As `pg_current_snapshot()` prints it.
    pub snapshot: String,
}

impl Sighting {
    /// Looks at these tables now. A table that a publication lists by name can't be made unlogged, so
    /// it is left out unless it has partitions.
    pub async fn take(connection: &Connection, plan: &Plan) -> Result<Self> {
        let publication = &plan.publication;
        let tables: Vec<u32> = plan.tables().map(|table| table.oid).collect();
        let sql = "WITH RECURSIVE tree(root, oid, is_detaching) AS (
                SELECT root, root, false FROM unnest($2) root
                UNION ALL SELECT root, inhrelid, is_detaching OR inhdetachpending FROM pg_inherits JOIN tree ON inhparent = tree.oid)
            SELECT root, c.oid, coalesce(nullif(reltoastrelid, 0), relfilenode) AS file, is_detaching, relkind = 'r'
                    AND (c.oid <> root OR NOT EXISTS (SELECT FROM pg_publication_rel JOIN pg_publication p ON p.oid = prpubid
                        WHERE pubname = $1 AND prrelid = root)) AS is_leaf,
                CASE WHEN c.oid = root THEN ARRAY(SELECT atttypid || ':' || atttypmod FROM pg_attribute
                    WHERE attrelid = root AND attnum > 0 ORDER BY attnum) END AS column_types,
                CASE WHEN c.oid = root OR is_detaching THEN pg_current_snapshot()::text END AS snapshot
            FROM tree JOIN pg_class c USING (oid)";
        let mut sighting = Self::default();
        for row in connection
            .prepared_rows(
                sql,
                &[(&publication, Type::TEXT), (&tables, Type::OID_ARRAY)],
            )
            .await?
        {
            let table = row.get("root");
            if let Some(types) = row.get("column_types") {
                sighting.storage.column_types.insert(table, types);
                sighting.snapshot = row.get("snapshot");
            }
            if row.get("is_leaf") {
                let whole_until = row
                    .get::<_, bool>("is_detaching")
                    .then(|| row.get("snapshot"));
                sighting.storage.leaves.insert(
                    row.get("oid"),
                    Leaf {
                        table,
                        file: row.get("file"),
                        whole_until,
                    },
                );
            }
        }
        Ok(sighting)
    }

    /// Whether any partition is in the middle of being detached.
    pub fn has_pending_detach(&self) -> bool {
        self.storage
            .leaves
            .values()
            .any(|leaf| leaf.whole_until.is_some())
    }

    /// Leaves the partitions that were already being detached as they were, because they were not looked at.
    fn carry_over_pending(&mut self, earlier: &Self) {
        for (oid, leaf) in self
            .storage
            .leaves
            .iter_mut()
            .filter(|(_, leaf)| leaf.whole_until.is_some())
        {
            if let Some(known) = earlier
                .storage
                .leaves
                .get(oid)
                .filter(|known| known.whole_until.is_some())
            {
                leaf.whole_until.clone_from(&known.whole_until);
            }
        }
    }

    /// What happened since `earlier` that could have made Postgres skip rows. Every transaction that
    /// `earlier` did not see must still be in the slot.
    pub async fn harmful_change(
        &mut self,
        connection: &Connection,
        earlier: &Self,
        plan: &Plan,
        pending: PendingDetaches,
    ) -> Result<Option<String>> {
        if let Some(name) =
            rewrite::find_relogged(connection, &earlier.storage, &self.storage).await?
        {
            return Ok(Some(format!(
                "table {name} was rewritten with no change of its columns, as when it is made unlogged and logged again"
            )));
        }
        for (&oid, then) in &earlier.storage.leaves {
            let Some(watched) = plan
                .outboxes
                .iter()
                .find(|watched| watched.table.oid == then.table)
            else {
                continue;
            };
            let is_due = match self.storage.leaves.get(&oid) {
                None => oid != then.table,
                Some(now) if now.whole_until.is_none() => false,
                Some(_) => then.whole_until.is_none() || pending == PendingDetaches::Examine,
            };
            let since = then.whole_until.as_ref().unwrap_or(&earlier.snapshot);
            if is_due
                && let Some(name) =
                    detach::find_skipped_rows(connection, plan, watched, oid, since).await?
            {
                return Ok(Some(format!(
                    "partition {name} was detached concurrently while a transaction was writing to it"
                )));
            }
        }
        self.carry_over_pending(earlier);
        Ok(None)
    }
}

/// Whether to look again at the partitions that were already being detached the last time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PendingDetaches {
    /// Look at their rows.
    Examine,
    /// Leave them for later.
    Postpone,
}
