//! What the engine does with the source's events and failures.

use std::sync::Arc;

use postrider_event::{Dispatch, Fault, Lsn, Position, ReadFailure, Record, UNDECODABLE};

use super::{Engine, UnfitRow};
use crate::{
    notes::Happening,
    phase::{End, Phase},
    start::{Goal, Source},
};

impl Engine {
    /// Whether anything more is to be read in this term, now or once there is room.
    pub fn is_reading(&self) -> bool {
        let has_reached_goal = matches!(self.goal, Goal::Until(lsn) if self.frontier().lsn >= lsn);
        self.phase == Phase::Reading && !has_reached_goal
    }

    /// Whether the next thing from the source may be handed in.
    pub fn wants_events(&self) -> bool {
        self.is_reading() && self.window.has_room() && !self.window.spool.holds_source_back()
    }

    /// Everything before this has been handed in.
    pub fn frontier(&self) -> Position {
        self.window.ledger.frontier()
    }

    /// Takes an event if an earlier leader settled it, so that it need not be routed. Returns whether it did.
    pub fn handle_if_settled(&mut self, record: &Arc<Record>) -> bool {
        let was_settled = self.window.ledger.was_settled(record.position);
        if was_settled {
            self.window
                .note_event(Happening::AlreadySettled, record, None);
            self.window
                .ledger
                .pass(record.position, record.committed_at);
        }
        was_settled
    }

    /// Takes an event whose `deliver_at` lies after its commit, and returns whether it did. No clock is asked,
    /// so a leader that reads the event again decides the same.
    pub fn handle_if_scheduled(&mut self, record: &Arc<Record>, deliver_at: Option<i64>) -> bool {
        let due_at = deliver_at.filter(|&time| time > record.committed_at);
        if let Some(due_at) = due_at {
            self.window.add_scheduled(record, due_at);
        }
        due_at.is_some()
    }

    /// Takes any other event, with what the routes make of it. It empties `dispatches`.
    pub fn handle_event(&mut self, record: &Arc<Record>, dispatches: &mut Vec<Dispatch>) {
        self.window.add_event(record, dispatches);
    }

    /// Takes an insert or message that is not ours. It has a sequence number all the same, so that the
    /// numbers don't depend on the config.
    pub fn handle_foreign(&mut self, position: Position, committed_at: i64) {
        self.window.ledger.pass(position, committed_at);
    }

    /// Takes note that every transaction that commits before `lsn` has been handed in.
    pub fn handle_boundary(&mut self, lsn: Lsn) {
        if let Source::Slot { start_lsn, .. } = self.source
            && self.frontier().lsn < start_lsn
            && lsn >= start_lsn
        {
            // The existing rows end here, and the next save lets their copy be deleted.
            self.window.unsaved.make_urgent();
        }
        self.window.ledger.reach(Position::at(lsn));
        if let Source::Slot {
            gap_until,
            is_misled_by_gap: true,
            ..
        } = self.source
            && lsn >= gap_until
        {
            self.stop_reading(End::Reopen(lsn));
        }
    }

    /// Takes note that the source has no more events.
    pub fn handle_end_of_source(&mut self) {
        self.stop_reading(End::Finished);
    }

    /// Takes note that the source can't go on before a [`DatabaseRequest::SourceQuestion`].
    pub fn handle_source_question(&mut self) {
        self.source_has_question = true;
    }

    fn gap_until(&self) -> Lsn {
        match self.source {
            Source::Slot { gap_until, .. } => gap_until,
            Source::Scan => Lsn(0),
        }
    }

    /// Takes a row in place of [`Self::handle_event`]. It halts the relay, unless an operator has accepted a gap.
    pub fn handle_unfit_row(&mut self, row: UnfitRow) {
        let lsn = row.record.position.lsn;
        if lsn < self.gap_until() {
            return self.window.add_event(&row.record, &mut vec![row.rejection]);
        }
        let fix = format!(
            "{} Then restart the relay. Or run `postrider reset --accept-gap` to turn such rows into dead letters.",
            row.fault.fix.unwrap_or_default()
        );
        let fault = Fault::halt(format!("as of WAL location {lsn}, {}", row.fault.what), fix);
        // The table may have changed again since, so a new row gets a second look with a new plan.
        self.stop_reading(if row.is_newer_than_plan {
            End::Failed(fault)
        } else {
            End::Stuck(fault)
        });
    }

    /// Takes note that Postgres has skipped changes from a time when the publication did not exist.
    pub fn handle_publication_missing(&mut self) {
        if self.frontier().lsn >= self.gap_until() {
            self.stop_reading(End::Hole(
                "Postgres skipped changes from before the publication existed".into(),
            ));
        }
    }

    /// Takes note that nothing more can be read. All that came before must have been handed in.
    pub fn handle_read_failure(&mut self, failure: ReadFailure) {
        if self.phase != Phase::Reading {
            return;
        }
        let (cause, transaction) = match failure {
            ReadFailure::Lost(fault) => return self.stop_publishing(End::Failed(fault)),
            ReadFailure::Unsupported(fault) => return self.stop_publishing(End::Stuck(fault)),
            ReadFailure::Undecodable { cause, transaction } => (cause, transaction),
        };
        let gap_until = self.gap_until();
        let resume_at = match transaction {
            // Only that transaction is lost. The next commit record starts at least eight bytes on.
            Some(commit) if commit < gap_until => Lsn(commit.0 + 8),
            None if self.frontier().lsn < gap_until => gap_until,
            _ => {
                let cause = format!(
                    "{UNDECODABLE} ({cause}), and a reset skips what Postgres can't decode"
                );
                return self.stop_reading(End::Hole(cause));
            }
        };
        self.window.ledger.reach(Position::at(resume_at));
        self.stop_reading(End::Skip(resume_at));
    }
}
