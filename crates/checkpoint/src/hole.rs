//! Finds the changes after which the slot may have skipped events.

use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{
    publication::Fingerprint,
    slot::Slot,
    storage::{PendingDetaches, Sighting},
};

use crate::Checkpoint;

/// The fault for a hole with this cause, which says since when events may be missing.
pub fn report(checkpoint: &Checkpoint, cause: &str) -> Fault {
    let since = &checkpoint.complete_until;
    let lsn = checkpoint.acknowledgeable();
    Fault::new(
        FaultKind::Hole,
        format!(
            "{cause}. Events committed since {since} (after WAL location {lsn}) may be missing"
        ),
    )
}

/// The slot, if it still holds every event that the checkpoint lacks. It must be read before the
/// checkpoint, or a running leader could move it in between.
pub fn check_slot(slot: Option<Slot>, checkpoint: &Checkpoint) -> Result<Slot> {
    let name = &checkpoint.slot;
    let cause = match slot {
        None => {
            format!("slot {name:?} is gone, as after a drop, a restore or a failover without it")
        }
        Some(slot) if !slot.is_usable => {
            format!("slot {name:?} was replaced by one of another kind or database")
        }
        Some(slot) if slot.is_lost => {
            format!(
                "slot {name:?} was invalidated, as when it falls behind by more than max_slot_wal_keep_size"
            )
        }
        Some(_) if !checkpoint.is_of_this_wal => {
            "the checkpoint was restored from another server's database".into()
        }
        Some(slot) if slot.confirmed > checkpoint.acknowledgeable() => {
            format!(
                "slot {name:?} was advanced or made anew, and stands at {}",
                slot.confirmed
            )
        }
        Some(slot) => return Ok(slot),
    };
    Err(report(checkpoint, &cause))
}

/// Fails if the publication has changed since the checkpoint in a way that could skip rows.
pub fn check_publication(
    checkpoint: &Checkpoint,
    now: &Fingerprint,
    publication: &str,
) -> Result<()> {
    match checkpoint.fingerprint.harmful_change(now, publication) {
        None => Ok(()),
        Some(cause) => Err(report(checkpoint, &cause)),
    }
}

/// Fails if a leader has recorded a hole, and no operator has accepted it.
pub fn check_recorded(checkpoint: &Checkpoint) -> Result<()> {
    match &checkpoint.hole {
        None => Ok(()),
        Some(cause) => Err(report(checkpoint, cause)),
    }
}

/// Fails if the tables' storage has changed since the checkpoint in a way that could skip rows.
/// The slot must not move meanwhile.
pub async fn check_storage(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let Some(earlier) = &checkpoint.storage else {
        return Ok(());
    };
    let mut now = Sighting::take(connection, plan).await?;
    match now
        .harmful_change(connection, earlier, plan, PendingDetaches::Examine)
        .await?
    {
        None => Ok(()),
        Some(cause) => Err(report(checkpoint, &cause)),
    }
}
