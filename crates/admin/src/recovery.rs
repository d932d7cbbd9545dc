//! Sends what a hole may have missed, ahead of each key's newer events.
//!
//! ```text
//! halt the relays ─▶ mend the publication ─▶ make or keep the slot ─▶ take a snapshot ─▶ one transaction:
//!                                                                        copy the rows, rewrite the checkpoint
//! ```
//!
//! Every row that the snapshot lacks is in the slot. A new slot exports such a snapshot. For one that is kept, it
//! is taken once the transactions that were open during the repair have ended, since Postgres may skip their rows.
//!
//! The hole stays in the checkpoint until that last transaction. So a recovery that is killed can be run again,
//! and keeps any slot that the first one made.

mod backlog;
mod copy;
mod damage;
pub(crate) mod losses;
mod report;
mod steps;
mod strays;
pub(crate) mod timeline;
mod view;
mod waiting;

use postrider_checkpoint::{
    Checkpoint,
    hole::{self, RECOVERY_UNDER_WAY},
    record,
    table_spans::{self, Earlier},
};
use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::{Connection, schema};

pub(crate) use self::strays::count_strays;
use self::{
    copy::{SlotState, gather},
    damage::{Damage, Reach},
    steps::carry_out,
    view::View,
};
pub use self::{
    losses::would_be_whole,
    report::{Hole, Recovery},
    strays::TableRows,
};
use crate::{OnHole, SourceConfig, setup::lock::exclusively};

/// Who has asked for a recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Asker {
    Operator,
    Relay,
}

/// Recovers from the hole that halts the relay, and from every gap. It works whether or not a relay runs.
pub async fn recover(connection: &Connection, config: &SourceConfig) -> Result<Recovery> {
    let recovery = recover_for(Asker::Operator, connection, config).await?;
    Ok(recovery.unwrap_or_default())
}

/// What [`recover`] would do now. It changes nothing.
pub async fn preview(connection: &Connection, config: &SourceConfig) -> Result<Recovery> {
    schema::require(connection).await?;
    let mut damage = Damage::assess(connection, config).await?;
    let Some(reach) = reach(Asker::Operator, connection, config, &damage).await? else {
        return Ok(Recovery::default());
    };
    damage.follow_restore(connection).await?;
    let slot = match &damage.slot {
        Some(slot) if slot.is_lost || !slot.is_usable => SlotState::New,
        Some(slot) if slot.active_pid.is_some() => SlotState::Busy,
        Some(_) => SlotState::Kept,
        None => SlotState::New,
    };
    let view = View::open(connection, None).await?;
    Box::pin(gather(connection, &damage, reach, &view, slot, None)).await
}

/// Closes the gaps with nothing sent, and stops counting rows that are not delivered by now as missed. Returns
/// how many gaps there were.
pub async fn dismiss(connection: &Connection, config: &SourceConfig) -> Result<usize> {
    schema::require(connection).await?;
    let work = async {
        let damage = Damage::assess(connection, config).await?;
        if let Some(cause) = &damage.hole {
            let fix = "Only a gap can be dismissed. Run `postrider reset --accept-gap` first.";
            return Err(hole::report(&damage.checkpoint, cause).with_fix(fix));
        }
        let close = async {
            table_spans::note_cleanup(connection, &damage.plan, Earlier::Forgotten).await?;
            record::dismiss_gaps(connection, &config.slot).await
        };
        connection.atomically(close).await
    };
    exclusively(connection, Box::pin(work)).await
}

/// Takes the fault that keeps a relay from the slot, and gives it back unless the relay may and does remove
/// its cause. It has no deadline, because it waits for open transactions and may copy a large table.
pub async fn attend(connection: &Connection, config: &SourceConfig, fault: Fault) -> Result<()> {
    if !matches!(fault.kind, FaultKind::Hole | FaultKind::TableChanged) {
        return Err(fault);
    }
    // A relay that stays halted comes here every second, and should not contend for the lock.
    let Ok(damage) = Damage::assess(connection, config).await else {
        return Err(fault);
    };
    if reach(Asker::Relay, connection, config, &damage)
        .await?
        .is_none()
    {
        return Err(fault);
    }
    tracing::warn!("recovering: {}", fault.what);
    if let Some(recovery) = recover_for(Asker::Relay, connection, config).await? {
        tracing::warn!(
            rows = recovery.rows,
            beyond_recovery = recovery.beyond_recovery.join("; "),
            "recovered; the rows that may have been missed are sent first"
        );
        for warning in &recovery.warnings {
            tracing::warn!("{warning}");
        }
    }
    Ok(())
}

/// None if there is nothing to do, or nothing that the asker may do.
async fn reach(
    asker: Asker,
    connection: &Connection,
    config: &SourceConfig,
    damage: &Damage,
) -> Result<Option<Reach>> {
    let Some(cause) = &damage.hole else {
        if asker == Asker::Relay {
            let passed_over = damage.suspects(connection, Reach::NewTables).await?;
            return Ok((!passed_over.is_empty()).then_some(Reach::NewTables));
        }
        let is_whole =
            damage.gaps.is_empty() && count_strays(connection, &damage.plan).await?.is_empty();
        return Ok((!is_whole).then_some(Reach::Gaps));
    };
    if asker == Asker::Operator || cause == RECOVERY_UNDER_WAY {
        return Ok(Some(Reach::Gaps));
    }
    let is_allowed = config.on_hole == OnHole::Recover && !losses::needs_preparation(cause);
    Ok((is_allowed || hole::needs_no_person(cause)).then_some(Reach::Hole))
}

async fn recover_for(
    asker: Asker,
    connection: &Connection,
    config: &SourceConfig,
) -> Result<Option<Recovery>> {
    let work = async {
        Checkpoint::require(connection, &config.slot).await?;
        schema::migrate(connection).await?;
        loop {
            let damage = Damage::assess(connection, config).await?;
            let Some(reach) = reach(asker, connection, config, &damage).await? else {
                return Ok(None);
            };
            match Box::pin(carry_out(connection, damage, reach)).await {
                Err(fault) if fault.kind == FaultKind::TableChanged => tracing::warn!("{fault}"),
                outcome => return outcome.map(Some),
            }
        }
    };
    exclusively(connection, Box::pin(work)).await
}
