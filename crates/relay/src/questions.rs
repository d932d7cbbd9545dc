//! What the slot's feed asks of Postgres.

use std::sync::Arc;

use postrider_checkpoint::{Lease, table_spans};
use postrider_event::{Fault, FaultKind, Record, Relation, Result};
use postrider_outbox::{Plan, succession};
use postrider_postgres::Connection;
use postrider_replication::{Owner, Shape, owner_of};
use postrider_store::existing;

pub(crate) enum Question {
    /// Whose rows does this relation in the stream hold?
    Owner(Shape),
    /// Which existing rows come next, from the one with this number on?
    ExistingRows(u64),
}

pub(crate) enum Answer {
    Owner {
        oid: u32,
        ownership: Ownership,
    },
    /// The plan no longer fits the rows that come next, so the term must end.
    Outdated(Fault),
    /// None are left if it is empty.
    ExistingRows(Vec<Record>),
}

/// Whether a relation in the stream is an outbox, or one of an outbox's partitions.
#[derive(Clone)]
pub(crate) enum Ownership {
    Ours(Arc<Relation>),
    /// It had an outbox's columns, and the catalog no longer says whether it was a partition.
    Perhaps(Arc<Relation>),
    Foreign,
}

impl Question {
    pub(crate) async fn ask(
        &self,
        connection: &Connection,
        plan: &Plan,
        lease: &Lease,
    ) -> Result<Answer> {
        match self {
            Self::Owner(shape) => match ownership(connection, plan, lease, shape).await {
                Err(fault) if fault.kind == FaultKind::TableChanged => Ok(Answer::Outdated(fault)),
                ownership => Ok(Answer::Owner {
                    oid: shape.oid,
                    ownership: ownership?,
                }),
            },
            Self::ExistingRows(from) => {
                let start_lsn = lease.checkpoint.start_lsn;
                let rows = existing::read(connection, &plan.slot, start_lsn, *from).await?;
                Ok(Answer::ExistingRows(rows))
            }
        }
    }
}

async fn ownership(
    connection: &Connection,
    plan: &Plan,
    lease: &Lease,
    shape: &Shape,
) -> Result<Ownership> {
    let Some(Owner { table, is_certain }) = owner_of(connection, plan, shape).await? else {
        table_spans::note_passed_over(connection, &plan.slot, shape.oid).await?;
        return Ok(Ownership::Foreign);
    };
    // Postgres describes a table again before its first row after any change to the publication.
    // Checking here means that no row from after a hole is ever sent.
    lease.check_for_hole(connection, plan).await?;
    let source = succession::source_in_stream(connection, table, shape.oid, shape.xid).await?;
    let relation = Arc::new(Relation {
        table: table.name().into(),
        source,
        columns: shape.columns.clone(),
        backfill: None,
    });
    Ok(if is_certain {
        Ownership::Ours(relation)
    } else {
        Ownership::Perhaps(relation)
    })
}
