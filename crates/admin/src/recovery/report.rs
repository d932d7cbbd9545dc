//! What a recovery did, or would do.

use postrider_checkpoint::hole::RECOVERY_UNDER_WAY;
use postrider_outbox::{AfterPublish, Moment};
use serde::Serialize;

use super::{
    backlog::Backlog,
    damage::{Damage, Reach},
    losses::{self, EMITTED_EVENTS},
    strays::TableRows,
    view::Suspect,
};
use crate::readiness::mark_of;

/// A hole that a recovery closes.
#[derive(Clone, Debug, Serialize)]
pub struct Hole {
    /// What made it.
    pub cause: String,
    /// From when events may have been missed.
    pub since: String,
}

/// What a recovery did, or would do.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Recovery {
    /// The holes, oldest first.
    pub holes: Vec<Hole>,
    /// Whether the slot and its backlog are kept.
    pub kept_slot: bool,
    /// How many rows are sent ahead of newer events.
    pub rows: u64,
    /// Those rows by table, apart from any that come from the slot because their table was replaced.
    pub tables: Vec<TableRows>,
    /// The kinds of event that stay missing, if the holes had any.
    pub beyond_recovery: Vec<String>,
    /// What consumers may notice.
    pub warnings: Vec<String>,
}

impl Recovery {
    /// Whether there was nothing to recover.
    pub fn is_empty(&self) -> bool {
        self.holes.is_empty() && self.rows == 0
    }

    pub(super) fn describe_holes(&mut self, damage: &Damage, reach: Reach, backlog: &Backlog) {
        for gap in damage.gaps.iter().filter(|_| reach == Reach::Gaps) {
            self.holes.push(Hole {
                cause: gap.cause.clone(),
                since: gap.since.clone(),
            });
            self.beyond_recovery.extend(gap.beyond_recovery.clone());
        }
        if let Some(cause) = real_hole(damage) {
            self.holes.push(Hole {
                cause: cause.into(),
                since: damage.checkpoint.complete_until.clone(),
            });
            let lost = losses::beyond_recovery(cause, damage.slot.as_ref(), &damage.checkpoint);
            self.beyond_recovery.extend(lost);
        }
        if backlog.is_cut_short {
            self.beyond_recovery.push(EMITTED_EVENTS.into());
        }
        self.beyond_recovery.sort();
        self.beyond_recovery.dedup();
    }

    /// Adds the table of a suspect that has this many rows to send.
    pub(super) fn add_table(
        &mut self,
        damage: &Damage,
        suspect: &Suspect<'_>,
        now: &Moment,
        rows: u64,
    ) {
        let outbox = suspect.outbox;
        let table = outbox.table.name();
        let is_unbounded = suspect.spans.iter().any(|span| !span.has_start(now));
        if rows > 0 && is_unbounded && outbox.after_publish == AfterPublish::Keep {
            self.warnings.push(format!(
                "Nothing shows which rows of {table} were delivered, so they all count as missed. \
                An inbox drops only the repeats that it still remembers."
            ));
        }
        if rows > 0 && outbox.id_column.is_none() {
            self.warnings.push(format!(
                "{table} has no id column, so consumers can't tell repeats from new events."
            ));
        }
        let stored = mark_of(outbox, &damage.checkpoint).and_then(|mark| mark.identity.as_ref());
        let source = &outbox.table.identity.source;
        if let Some(stored) = stored.filter(|stored| stored.source != *source) {
            self.warnings.push(format!(
                "{table} may use ids a second time, so its new rows have the app_id {source}, not {}.",
                stored.source
            ));
        }
        self.rows += rows;
        self.tables.push(TableRows {
            table: table.into(),
            rows,
        });
    }
}

/// The cause of the hole, unless only a recovery has halted the relay.
pub(super) fn real_hole(damage: &Damage) -> Option<&str> {
    let cause = damage.hole.as_deref();
    cause.filter(|&cause| cause != RECOVERY_UNDER_WAY)
}
