//! Looks into a slot without moving it.

use std::ops::ControlFlow;

use postrider_checkpoint::{Checkpoint, Phase, emit_key};
use postrider_event::{Fault, ReadFailure, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{Item, LargeRow, Reader, owner_of};
use rustc_hash::FxHashSet;

/// Shows `visit` the slot's items up to the end of the WAL, until it breaks with its answer.
pub async fn read<T>(
    connection: &Connection,
    plan: &Plan,
    mut visit: impl AsyncFnMut(Item) -> Result<ControlFlow<T>>,
) -> Result<Option<T>, ReadFailure> {
    let end = connection.end_of_wal().await?;
    let key = emit_key(connection, &plan.slot).await?;
    let mut reader = Reader::start(connection, &plan.slot, &plan.publication, key, 0).await?;
    let answer = 'reading: loop {
        for item in reader.next().await? {
            if matches!(item, Item::Boundary(lsn) if lsn >= end) {
                break 'reading None;
            } else if let ControlFlow::Break(answer) = visit(item).await? {
                break 'reading Some(answer);
            }
        }
    };
    reader.close().await;
    Ok(answer)
}

/// Whether the slot or the copy of existing rows holds an event that is not settled.
pub(crate) async fn has_undelivered(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
) -> Result<bool> {
    if checkpoint.phase == Phase::Backfilling {
        return Ok(true);
    }
    let mut ours = FxHashSet::default();
    let visit = async |item| {
        match item {
            Item::Shape(shape) if owner_of(connection, plan, &shape).await?.is_some() => {
                ours.insert(shape.oid);
            }
            Item::LargeRow(oid, answer) => {
                let _ = answer.send(if ours.contains(&oid) {
                    LargeRow::Read
                } else {
                    LargeRow::Skip
                });
            }
            Item::Row(_, oid, _) if !ours.contains(&oid) => {}
            Item::Row(stamp, ..) | Item::Emitted(stamp, _)
                if !checkpoint.progress.is_settled(stamp.position) =>
            {
                return Ok(ControlFlow::Break(()));
            }
            _ => {}
        }
        Ok(ControlFlow::Continue(()))
    };
    match read(connection, plan, visit).await {
        Ok(found) => Ok(found.is_some()),
        Err(ReadFailure::Lost(fault) | ReadFailure::Unsupported(fault)) => Err(fault),
        Err(ReadFailure::Undecodable { cause, .. }) => Err(Fault::halt(
            format!("the slot can't be read any further ({cause})"),
            "See `postrider status`.",
        )),
    }
}
