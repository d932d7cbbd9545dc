//! Looks into a slot without moving it.

use std::ops::ControlFlow;

use postrider_admin::survey::read;
use postrider_checkpoint::{Checkpoint, Phase};
use postrider_engine::{IdSearch, highest_known_id};
use postrider_event::{BrokerId, ReadFailure, Result, Sink};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{Item, LargeRow};
use postrider_store::{existing, spool};

/// Whether this sequence number, which a stream of the broker remembers, is that of an event in the slot, in the spool or among the existing rows, or
/// needs no explanation any more.
pub(crate) async fn has_event_numbered(
    connection: &Connection,
    plan: &Plan,
    broker: BrokerId,
    wanted: u64,
) -> Result<bool> {
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let first_spooled = spool::first_sequence(connection, &plan.slot, Sink::stream(broker)).await?;
    if wanted <= highest_known_id(&checkpoint.progress, broker, first_spooled)
        || spool::has_sequence(connection, &plan.slot, wanted).await?
    {
        return Ok(true);
    }
    let Some(mut search) = IdSearch::start(&checkpoint.progress, wanted) else {
        return Ok(false);
    };
    if checkpoint.phase == Phase::Backfilling {
        let mut next = checkpoint.progress.watermark.ordinal;
        loop {
            let rows = existing::read(connection, &plan.slot, checkpoint.start_lsn, next).await?;
            let Some(last) = rows.last() else { break };
            next = last.position.ordinal + 1;
            for row in &rows {
                if let ControlFlow::Break(found) = search.see(row.position, row.committed_at) {
                    return Ok(found);
                }
            }
        }
    }
    let visit = async |item| match item {
        Item::Row(stamp, ..) | Item::Emitted(stamp, _) | Item::Foreign(stamp) => {
            Ok(search.see(stamp.position, stamp.committed_at))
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
