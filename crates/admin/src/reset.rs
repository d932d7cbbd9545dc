//! Going on after a hole, without what it may have missed.

use postrider_checkpoint::{
    Checkpoint, Resumption, hole, origin,
    record::{self, Treatment},
};
use postrider_event::{Fault, Lsn, Result};
use postrider_outbox::{Moment, Plan, Span, Xid};
use postrider_postgres::{Connection, schema};
use postrider_replication::slot::Slot;

use crate::{
    recovery::{losses, timeline::follow_timeline},
    repair::{self, MendedSlot},
    setup::lock::exclusively,
};

/// What [`reset`] did.
#[derive(Clone, Copy, Debug)]
pub struct Reset {
    /// Whether the slot and its backlog were kept.
    pub kept_slot: bool,
    /// Where the relay goes on from.
    pub resumes_at: Lsn,
    /// Events that committed before this may be missing.
    pub gap_until: Lsn,
}

/// Accepts that events may be missing, and makes the checkpoint agree with the slot and the
/// publication as they are now. Stored events stay, and the hole goes on record as a gap.
pub async fn reset(connection: &Connection, plan: &Plan) -> Result<Reset> {
    exclusively(connection, Box::pin(reset_locked(connection, plan.clone()))).await
}

async fn reset_locked(connection: &Connection, mut plan: Plan) -> Result<Reset> {
    Checkpoint::require(connection, &plan.slot).await?;
    schema::migrate(connection).await?;
    let found = Slot::find(connection, &plan.slot).await?;
    if let Some(pid) = found.as_ref().and_then(|slot| slot.active_pid) {
        let what = format!(
            "slot {:?} is being read (by server process {pid}), so its relay is not halted",
            plan.slot
        );
        let fix = "See `postrider status`. To reset all the same, stop the relay first.";
        return Err(Fault::setup(what, fix));
    }

    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let cause = hole::find(connection, &plan, found.clone(), &checkpoint).await?;
    let is_restored = origin::is_restored(connection, &checkpoint).await?;
    let mut missed_from = checkpoint.horizon;
    let mut horizon = checkpoint.horizon;
    if is_restored {
        repair::follow_restore(connection, &mut plan).await?;
        missed_from = None;
        horizon = Some(Moment::now(connection).await?.oldest_running);
    }
    follow_timeline(connection, &mut plan, &checkpoint).await?;
    let baseline = repair::publication(connection, &plan, &checkpoint).await?;
    let slot = repair::slot(connection, &plan.slot).await?;
    let gap_until = match &slot {
        MendedSlot::Kept(_) => connection.end_of_wal().await?,
        MendedSlot::Created(slot) => slot.start,
    };
    let resumption = Resumption {
        baseline,
        owns_slot: checkpoint.owns_slot || !slot.is_kept(),
        confirmed: slot.confirmed(),
        gap_until,
        copied: checkpoint.existing_rows_end..checkpoint.existing_rows_end,
        horizon,
        is_restored,
    };
    let write = async {
        if let Some(cause) = &cause {
            let gap = Span {
                from: missed_from,
                until: Some(Xid::assign(connection).await?),
            };
            let lost = losses::beyond_recovery(cause, found.as_ref(), &checkpoint);
            record::add(
                connection,
                &checkpoint,
                cause,
                &lost,
                Treatment::Accept(gap),
            )
            .await?;
        }
        resumption.write(connection, &plan, &checkpoint).await
    };
    Ok(Reset {
        resumes_at: connection.atomically(write).await?,
        kept_slot: slot.is_kept(),
        gap_until: resumption.gap_until,
    })
}
