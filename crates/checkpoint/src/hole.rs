//! Finds the changes after which the slot may have skipped events.

use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_replication::{
    publication::{Fingerprint, NEW_OWNER},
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

/// The cause that halts relays while `postrider recover` fills a gap that they have gone past.
pub const RECOVERY_UNDER_WAY: &str = "a recovery has begun and is not complete";

/// Whether a relay recovers from a hole with this cause whatever `on_hole` says.
pub fn needs_no_person(cause: &str) -> bool {
    [RECOVERY_UNDER_WAY, NEW_OWNER].contains(&cause)
}

/// The slot, if it still holds every event that the checkpoint lacks. It must be read before the
/// checkpoint, or a running leader could move it in between.
pub fn check_slot(slot: Option<Slot>, checkpoint: &Checkpoint) -> Result<Slot> {
    judge_slot(slot, checkpoint).map_err(|cause| report(checkpoint, &cause))
}

/// The slot, or the cause of the hole.
fn judge_slot(slot: Option<Slot>, checkpoint: &Checkpoint) -> Result<Slot, String> {
    let name = &checkpoint.slot;
    Err(match slot {
        None => format!(
            "slot {name:?} is gone, as after a drop, a restore, an upgrade or a failover without it"
        ),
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
            "the checkpoint was restored from another server's database, or upgraded with it".into()
        }
        Some(slot)
            if checkpoint.is_left_behind_by(slot.confirmed)
                && !checkpoint.rests_at(slot.confirmed) =>
        {
            format!(
                "slot {name:?} was advanced or made anew, and stands at {}",
                slot.confirmed
            )
        }
        Some(slot) => return Ok(slot),
    })
}

/// The cause of the hole that follows the checkpoint, if there is one. Of several causes, it gives one that
/// needs a person. The slot must be read before the checkpoint.
pub async fn find(
    connection: &Connection,
    plan: &Plan,
    slot: Option<Slot>,
    checkpoint: &Checkpoint,
) -> Result<Option<String>> {
    let now = Fingerprint::take(connection, plan).await?;
    let is_free = slot.as_ref().is_some_and(|slot| slot.active_pid.is_none());
    let causes = [
        checkpoint.hole.clone(),
        judge_slot(slot, checkpoint).err(),
        checkpoint
            .fingerprint
            .harmful_change(&now, &plan.publication),
    ];
    let mut harmless = None;
    for cause in causes.into_iter().flatten() {
        if !needs_no_person(&cause) {
            return Ok(Some(cause));
        }
        harmless.get_or_insert(cause);
    }
    // A running leader moves the slot, and looks at the storage itself.
    if is_free && let Some(cause) = change_of_storage(connection, plan, checkpoint).await? {
        return Ok(Some(cause));
    }
    Ok(harmless)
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
    match change_of_storage(connection, plan, checkpoint).await? {
        None => Ok(()),
        Some(cause) => Err(report(checkpoint, &cause)),
    }
}

async fn change_of_storage(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
) -> Result<Option<String>> {
    let mut watch = StorageWatch::resume(checkpoint.storage.clone());
    Ok(match watch.look(connection, plan).await? {
        Look::Whole(_) => None,
        Look::Hole(cause) => Some(cause),
    })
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
    fn a_slot_may_be_ahead_only_where_a_drain_has_laid_it_to_rest() {
        let mut checkpoint = Checkpoint::example(Lsn(0x20));
        assert!(cause(Some(slot_at(0x47)), &checkpoint).contains("was advanced"));
        checkpoint.may_rest = true;
        assert!(check_slot(Some(slot_at(0x47)), &checkpoint).is_ok());
        for elsewhere in [0x48, 0x49] {
            assert!(cause(Some(slot_at(elsewhere)), &checkpoint).contains("was advanced"));
        }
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
