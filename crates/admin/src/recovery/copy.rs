//! Counts and stores the rows that go ahead of the slot's events.

use postrider_event::Result;
use postrider_postgres::Connection;
use postrider_store::existing::Appender;

use super::{
    backlog::Backlog,
    damage::{Damage, Reach},
    report::Recovery,
    view::View,
};

/// What is known of the slot that the relay goes on with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SlotState {
    /// It begins where the view ends.
    New,
    /// It has a backlog, which may overlap the view.
    Kept,
    /// It is kept, but a leader has it, so its backlog can't be looked at.
    Busy,
}

/// Finds the rows that may have been missed, and adds them to `copy` if there is one.
pub(super) async fn gather(
    connection: &Connection,
    damage: &Damage,
    reach: Reach,
    view: &View,
    slot: SlotState,
    mut copy: Option<&mut Appender<'_>>,
) -> Result<Recovery> {
    let Damage {
        plan, checkpoint, ..
    } = damage;
    let suspects = damage.suspects(connection, reach).await?;
    let candidates = view.candidates(connection, plan, checkpoint, &suspects);
    let candidates = candidates.await?;
    let chronology = damage.chronology(connection).await?;
    let mut backlog = Backlog::default();
    if slot == SlotState::Kept {
        let copy = copy.as_deref_mut();
        backlog = Backlog::read(connection, plan, checkpoint, &view.moment, copy).await?;
    }

    // The rows after the last one that the slot lacks can be left to it. Those before must go first to keep
    // their order, although the slot repeats them.
    let mut wanted = u64::MAX;
    if !backlog.rows.is_empty() {
        let mut seen = 0;
        wanted = 0;
        let find_last_missed = candidates.for_each(chronology, async |row| {
            seen += 1;
            if !backlog.rows.contains(row.outbox, row.relation, &row.tuple) {
                wanted = seen;
            }
            Ok(())
        });
        find_last_missed.await?;
    }

    let mut counts = vec![0; suspects.len()];
    if wanted > 0 {
        let store = candidates.for_each(chronology, async |row| {
            if wanted == 0 {
                return Ok(());
            }
            wanted -= 1;
            counts[row.suspect] += 1;
            match &mut copy {
                Some(copy) => copy.push(row.relation, &row.tuple).await,
                None => Ok(()),
            }
        });
        store.await?;
    }

    let mut recovery = Recovery {
        kept_slot: slot != SlotState::New,
        rows: backlog.replaced_rows,
        ..Recovery::default()
    };
    recovery.describe_holes(damage, reach, &backlog);
    for (suspect, rows) in suspects.iter().zip(counts) {
        recovery.add_table(damage, suspect, &view.moment, rows);
    }
    Ok(recovery)
}
