//! Looks into a slot without moving it.

use std::ops::ControlFlow;

use postrider_checkpoint::{Checkpoint, Phase, Plan, emit_key, existing};
use postrider_event::{Fault, Position, ReadFailure, Result};
use postrider_postgres::Connection;
use postrider_replication::{Item, LargeRow, Reader, owner_of};
use rustc_hash::FxHashSet;

use crate::core::Numbering;

/// Shows `visit` the slot's items up to the end of the WAL, until it breaks with its answer.
async fn read<T>(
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
pub async fn has_undelivered(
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
            Item::Shape(shape)
                if owner_of(connection, &plan.publication, plan.tables(), &shape)
                    .await?
                    .is_some() =>
            {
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

/// Whether this sequence number is that of an event in the slot or among the existing rows, or is no longer
/// past the checkpoint.
pub(crate) async fn has_event_numbered(
    connection: &Connection,
    plan: &Plan,
    wanted: u64,
) -> Result<bool> {
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let mut numbering = Numbering::resume(&checkpoint.progress);
    let mut frontier = checkpoint.progress.watermark;
    if wanted <= numbering.last() {
        return Ok(true);
    }
    let mut count = |position: Position, committed_at| {
        if position < frontier {
            return ControlFlow::Continue(());
        }
        frontier = position.next();
        match numbering.advance(position, committed_at) {
            number if number < wanted => ControlFlow::Continue(()),
            number => ControlFlow::Break(number == wanted),
        }
    };
    if checkpoint.phase == Phase::Backfilling {
        let mut next = checkpoint.progress.watermark.ordinal;
        while let rows @ [.., last] = &existing::read(connection, &checkpoint, next).await?[..] {
            next = last.position.ordinal + 1;
            if let ControlFlow::Break(found) = rows
                .iter()
                .try_for_each(|row| count(row.position, row.committed_at))
            {
                return Ok(found);
            }
        }
    }
    let visit = async |item| match item {
        Item::Row(stamp, ..) | Item::Emitted(stamp, _) | Item::Foreign(stamp) => {
            Ok(count(stamp.position, stamp.committed_at))
        }
        Item::LargeRow(_, answer) => {
            let _ = answer.send(LargeRow::Skip);
            Ok(ControlFlow::Continue(()))
        }
        Item::Shape(_) | Item::Boundary(_) | Item::PublicationMissing => {
            Ok(ControlFlow::Continue(()))
        }
    };
    match read(connection, plan, visit).await {
        Ok(found) => Ok(found == Some(true)),
        Err(ReadFailure::Lost(fault)) => Err(fault),
        // No leader has read past this point either.
        Err(ReadFailure::Unsupported(_) | ReadFailure::Undecodable { .. }) => Ok(false),
    }
}
