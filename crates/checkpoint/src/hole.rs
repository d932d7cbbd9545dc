//! Finds the changes after which the slot may have skipped events.

use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::Connection;
use postrider_replication::{publication::Fingerprint, slot::Slot, storage::PendingDetaches};

use crate::{Checkpoint, Plan};

pub(crate) fn report(checkpoint: &Checkpoint, cause: &str) -> Fault {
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
pub(crate) fn check_slot(slot: Option<Slot>, checkpoint: &Checkpoint) -> Result<Slot> {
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

pub(crate) fn check_publication(
    checkpoint: &Checkpoint,
    now: &Fingerprint,
    publication: &str,
) -> Result<()> {
    checkpoint
        .fingerprint
        .harmful_change(now, publication)
        .map_or(Ok(()), |cause| Err(report(checkpoint, &cause)))
}

/// Looks for a hole. It changes nothing, and is safe beside a running leader.
pub async fn verify(connection: &Connection, plan: &Plan) -> Result<(Checkpoint, Slot)> {
    let slot = Slot::find(connection, &plan.slot).await?;
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let slot = check_slot(slot, &checkpoint)?;
    if let Some(cause) = &checkpoint.hole {
        return Err(report(&checkpoint, cause));
    }
    check_publication(
        &checkpoint,
        &plan.fingerprint(connection).await?,
        &plan.publication,
    )?;
    Ok((checkpoint, slot))
}

/// As [`verify`], and also looks at the tables' storage, which a leader does only once it runs.
pub async fn verify_all(connection: &Connection, plan: &Plan) -> Result<(Checkpoint, Slot)> {
    let (checkpoint, slot) = verify(connection, plan).await?;
    // A leader may have moved on since, and would itself have found any hole.
    if let Some(earlier) = checkpoint
        .storage
        .as_ref()
        .filter(|_| slot.active_pid.is_none())
    {
        let mut now = plan.storage(connection).await?;
        if let Some(cause) = plan
            .storage_change(connection, earlier, &mut now, PendingDetaches::Examine)
            .await?
        {
            return Err(report(&checkpoint, &cause));
        }
    }
    Ok((checkpoint, slot))
}

/// Fails if the config lacks a table whose rows the slot may still carry, since relaying would skip them.
/// A standby with an older config looks the same as a table that was meant to go.
pub fn require_known_tables(plan: &Plan, checkpoint: &Checkpoint) -> Result<()> {
    let is_configured = |oid| {
        plan.tables()
            .any(|table| table.oid == oid || table.former_oids.contains(&oid))
    };
    match checkpoint
        .fingerprint
        .tables
        .values()
        .find(|mark| !is_configured(mark.oid))
    {
        None => Ok(()),
        Some(mark) => Err(Fault::halt(
            format!(
                "slot {:?} has been relaying table {}, which this config leaves out",
                plan.slot, mark.name
            ),
            "Add it as an [[outbox]]. To stop relaying it, run `postrider reset --accept-gap` with this config.",
        )),
    }
}
