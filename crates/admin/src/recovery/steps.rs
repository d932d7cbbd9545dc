//! The steps of one recovery.

use postrider_checkpoint::{
    Checkpoint, Phase, Resumption,
    hole::{self, RECOVERY_UNDER_WAY},
    record::{self, Treatment},
};
use postrider_event::{Lsn, Result};
use postrider_postgres::Connection;
use postrider_store::existing::{self, Appender};

use super::{
    copy::{SlotState, gather},
    damage::{Damage, Reach},
    report::{self, Recovery},
    timeline::follow_timeline,
    view::View,
    waiting,
};
use crate::repair::{self, MendedSlot};

/// The caller holds the set-up's lock.
pub(super) async fn carry_out(
    connection: &Connection,
    mut damage: Damage,
    reach: Reach,
) -> Result<Recovery> {
    let name = damage.plan.slot.clone();
    if reach != Reach::NewTables {
        let cause = damage.hole.as_deref().unwrap_or(RECOVERY_UNDER_WAY);
        Checkpoint::halt_relays(connection, &name, cause).await?;
        waiting::until_slot_is_free(connection, &name).await?;
        // A leader could save until it was fenced off.
        damage.checkpoint = Checkpoint::require(connection, &name).await?;
    }
    damage.follow_restore(connection).await?;
    follow_timeline(connection, &mut damage.plan, &damage.checkpoint).await?;
    let Damage {
        plan, checkpoint, ..
    } = &damage;
    let baseline = repair::publication(connection, plan, checkpoint).await?;
    if reach == Reach::NewTables {
        // This fingerprint replaces the stored one, and no other table's rows are looked at.
        hole::check_publication(checkpoint, &baseline.fingerprint, &plan.publication)?;
    }
    let slot = repair::slot(connection, &name).await?;
    let start = Start::with(connection, &slot, checkpoint, reach).await?;

    let write = async {
        let first = first_free_number(connection, checkpoint, slot.confirmed()).await?;
        let mut copy = Appender::new(connection, &name, first);
        let rows = gather(
            connection,
            &damage,
            reach,
            &start.view,
            start.slot,
            Some(&mut copy),
        );
        let recovery = Box::pin(rows).await?;
        // The rows that are left to a kept slot would be lost with it, so they must stay above the horizon.
        let horizon = match slot {
            MendedSlot::Created(_) => Some(start.view.moment.oldest_running),
            MendedSlot::Kept(_) => checkpoint.horizon.filter(|_| !damage.is_restored),
        };
        let resumption = Resumption {
            baseline,
            owns_slot: checkpoint.owns_slot || !slot.is_kept(),
            confirmed: slot.confirmed(),
            gap_until: start.gap_until,
            copied: first..copy.finish().await?,
            horizon,
            is_restored: damage.is_restored,
        };
        resumption.write(connection, plan, checkpoint).await?;
        if reach == Reach::Gaps {
            record::recover_gaps(connection, &name, recovery.rows).await?;
        }
        if let Some(cause) = report::real_hole(&damage) {
            let treatment = Treatment::Recover(recovery.rows);
            record::add(
                connection,
                checkpoint,
                cause,
                &recovery.beyond_recovery,
                treatment,
            )
            .await?;
        }
        Ok(recovery)
    };
    connection.atomically(Box::pin(write)).await
}

/// Where the copied rows end and the slot takes over.
struct Start {
    view: View,
    slot: SlotState,
    /// The view has every transaction that commits before this, so the slot may skip them.
    gap_until: Lsn,
}

impl Start {
    async fn with(
        connection: &Connection,
        slot: &MendedSlot,
        checkpoint: &Checkpoint,
        reach: Reach,
    ) -> Result<Self> {
        if let MendedSlot::Created(slot) = slot {
            return Ok(Self {
                view: View::open(connection, Some(&slot.snapshot)).await?,
                slot: SlotState::New,
                gap_until: slot.start,
            });
        }
        let mut gap_until = checkpoint.gap_until;
        if reach != Reach::NewTables {
            waiting::until_open_transactions_end(connection).await?;
            gap_until = connection.end_of_wal().await?;
            // A commit is in the WAL before snapshots show it.
            waiting::until_open_transactions_end(connection).await?;
        }
        Ok(Self {
            view: View::open(connection, None).await?,
            slot: SlotState::Kept,
            gap_until,
        })
    }
}

/// Copied rows take their positions just before the slot's start, and no two events may share one.
async fn first_free_number(
    connection: &Connection,
    checkpoint: &Checkpoint,
    confirmed: Lsn,
) -> Result<u64> {
    if checkpoint.phase == Phase::Backfilling {
        let stored = existing::total(connection, &checkpoint.slot).await?;
        return Ok(stored.max(checkpoint.progress.watermark.ordinal));
    }
    let has_same_start = !checkpoint.is_left_behind_by(confirmed)
        && checkpoint.acknowledgeable() == checkpoint.start_lsn;
    Ok(if has_same_start {
        checkpoint.existing_rows_end
    } else {
        0
    })
}
