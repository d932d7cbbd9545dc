//! Looks into a slot without moving it.

use std::ops::ControlFlow;

use postrider_admin::survey::read;
use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Position, ReadFailure, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{Item, LargeRow};
use postrider_store::existing;

use crate::core::Numbering;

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
        while let rows @ [.., last] =
            &existing::read(connection, &plan.slot, checkpoint.start_lsn, next).await?[..]
        {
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
