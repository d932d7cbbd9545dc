//! Finds the changes after which the slot may have skipped events.

use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{
    publication::Fingerprint,
    slot::Slot,
    storage::{Look, StorageWatch},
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
                "slot {name:?} was invalidated, \
                as when it falls behind by more than max_slot_wal_keep_size"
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
    let mut watch = StorageWatch::resume(checkpoint.storage.clone());
    match watch.look(connection, plan).await? {
        Look::Whole(_) => Ok(()),
        Look::Hole(cause) => Err(report(checkpoint, &cause)),
    }
}

#[cfg(test)]
mod tests {
    use postrider_event::Lsn;

    use super::*;

    fn slot_at(confirmed: u64) -> Slot {
        Slot {
            is_usable: true,
            active_pid: None,
            confirmed: Lsn(confirmed),
            is_lost: false,
            survives_failover: false,
            is_two_phase: false,
            lag_bytes: 0,
            retained_bytes: 0,
            headroom_bytes: None,
        }
    }

    fn cause(slot: Option<Slot>, checkpoint: &Checkpoint) -> String {
        let fault = check_slot(slot, checkpoint).unwrap_err();
        assert_eq!(fault.kind, FaultKind::Hole);
        fault.what
    }

    #[test]
    fn a_slot_at_or_behind_the_checkpoint_is_no_hole() {
        let checkpoint = Checkpoint::example(Lsn(0x20));
        assert!(check_slot(Some(slot_at(0x10)), &checkpoint).is_ok());
        assert!(check_slot(Some(slot_at(0x20)), &checkpoint).is_ok());
    }

    #[test]
    fn a_slot_ahead_of_the_checkpoint_is_reported_with_both_places() {
        assert_eq!(
            cause(Some(slot_at(0x21)), &Checkpoint::example(Lsn(0x20))),
            "slot \"orders\" was advanced or made anew, and stands at 0/21. Events committed since \
            the relay was set up (after WAL location 0/20) may be missing"
        );
    }

    #[test]
    fn each_loss_of_the_slot_has_its_own_cause() {
        let checkpoint = Checkpoint::example(Lsn(0x20));
        let foreign = Slot {
            is_usable: false,
            ..slot_at(0)
        };
        let lost = Slot {
            is_lost: true,
            ..slot_at(0)
        };
        assert!(cause(None, &checkpoint).contains("is gone"));
        assert!(cause(Some(foreign), &checkpoint).contains("was replaced"));
        assert!(cause(Some(lost), &checkpoint).contains("was invalidated"));
    }

    #[test]
    fn a_checkpoint_from_another_server_is_a_hole_wherever_the_slot_stands() {
        let restored = Checkpoint {
            is_of_this_wal: false,
            ..Checkpoint::example(Lsn(0x20))
        };
        assert!(cause(Some(slot_at(0x10)), &restored).contains("was restored"));
    }
}
