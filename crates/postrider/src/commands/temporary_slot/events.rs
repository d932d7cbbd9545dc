//! From the items of a temporary slot to the records of the tables that are shown.

use std::{collections::HashMap, fmt, sync::Arc};

use postrider_admin::find_table;
use postrider_checkpoint::Checkpoint;
use postrider_event::{EMITTED, Fault, Record, Relation, Result, Tuple};
use postrider_outbox::{Plan, Table};
use postrider_postgres::Connection;
use postrider_replication::{Item, LargeRow, Shape, Stamp, owner_of, publication::Fingerprint};

/// Whose events are shown.
pub(crate) struct Sources {
    /// By the names that their records carry.
    tables: Vec<String>,
    /// The shape of `postrider.emit` events, if those are shown.
    emitted: Option<Arc<Relation>>,
}

impl Sources {
    /// Fails on a table that the publication leaves out, since nothing of it would ever show.
    pub(crate) async fn choose(
        connection: &Connection,
        plan: &Plan,
        checkpoint: &Checkpoint,
        only_table: Option<&str>,
    ) -> Result<Self> {
        let mut tables: Vec<&Table> = plan.tables().collect();
        let mut emitted = None;
        if let Some(name) = only_table {
            let wanted = find_table(connection, name, Some(checkpoint)).await?;
            tables.retain(|table| table.oid == wanted.oid);
        } else {
            let source = plan.emitted_source.clone();
            emitted = Some(Arc::new(Relation::emitted(source)));
        }
        let fingerprint = Fingerprint::take(connection, plan).await?;
        fingerprint.require_coverage(&plan.publication, tables.iter().copied())?;
        Ok(Self {
            tables: tables.iter().map(|table| table.name().into()).collect(),
            emitted,
        })
    }
}

impl fmt::Display for Sources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<&str> = self.tables.iter().map(String::as_str).collect();
        if self.emitted.is_some() {
            names.push(EMITTED);
        }
        f.write_str(&names.join(", "))
    }
}

pub(crate) struct Events<'a> {
    connection: &'a Connection,
    plan: &'a Plan,
    sources: Sources,
    /// The shapes of the tables and partitions that are shown, by oid.
    relations: HashMap<u32, Arc<Relation>>,
}

impl<'a> Events<'a> {
    pub(crate) fn new(connection: &'a Connection, plan: &'a Plan, sources: Sources) -> Self {
        Self {
            connection,
            plan,
            sources,
            relations: HashMap::new(),
        }
    }

    /// The item's record, if it has one that is shown.
    pub(super) async fn take(&mut self, item: Item) -> Result<Option<Record>> {
        match item {
            Item::Row(stamp, oid, tuple) => {
                return Ok(record(self.relations.get(&oid), stamp, tuple));
            }
            Item::Emitted(stamp, tuple) => {
                return Ok(record(self.sources.emitted.as_ref(), stamp, tuple));
            }
            Item::Shape(shape) => self.note(shape).await?,
            Item::LargeRow(oid, answer) => {
                let _ = answer.send(match self.relations.get(&oid) {
                    Some(_) => LargeRow::Read,
                    None => LargeRow::Skip,
                });
            }
            Item::Boundary(_) | Item::Foreign(_) => {}
            Item::PublicationMissing => {
                let what = format!("publication {:?} was dropped", self.plan.publication);
                return Err(Fault::setup(what, "Run `postrider check`."));
            }
        }
        Ok(None)
    }

    async fn note(&mut self, shape: Shape) -> Result<()> {
        let owner = owner_of(self.connection, self.plan, &shape).await?;
        let is_shown = |table: &&Table| self.sources.tables.iter().any(|name| name == table.name());
        let Some(table) = owner.map(|owner| owner.table).filter(is_shown) else {
            self.relations.remove(&shape.oid);
            return Ok(());
        };
        let relation = Relation {
            columns: shape.columns,
            ..Relation::clone(&table.relation)
        };
        self.relations.insert(shape.oid, Arc::new(relation));
        Ok(())
    }
}

fn record(relation: Option<&Arc<Relation>>, stamp: Stamp, tuple: Tuple) -> Option<Record> {
    Some(Record {
        relation: relation?.clone(),
        position: stamp.position,
        committed_at: stamp.committed_at,
        xid: Some(stamp.xid),
        tuple,
    })
}
