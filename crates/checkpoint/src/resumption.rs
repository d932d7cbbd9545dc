//! Rewrites a checkpoint so that its relay can go on, after a reset or a recovery.

use std::ops::Range;

use postrider_event::{Fault, Lsn, Position, Progress, Result};
use postrider_outbox::{Plan, Xid};
use postrider_postgres::Connection;
use postrider_replication::{publication::Fingerprint, storage::Sighting};
use tokio_postgres::types::{Json, PgLsn, Type};

use crate::{Checkpoint, Phase, origin, record, stored::encode_ranges};

/// The publication and the tables as they are from here on.
pub struct Baseline {
    /// The publication.
    pub fingerprint: Fingerprint,
    /// Whether Postrider created it.
    pub owns_publication: bool,
    /// The tables' storage.
    pub sighting: Sighting,
}

/// All that changes in a checkpoint.
pub struct Resumption {
    /// What later changes are judged against.
    pub baseline: Baseline,
    /// Whether Postrider created the slot.
    pub owns_slot: bool,
    /// Where the slot stands.
    pub confirmed: Lsn,
    /// WAL before this is skipped if it can't be read.
    pub gap_until: Lsn,
    /// The numbers of the rows that were just stored, to go ahead of the slot's events.
    pub copied: Range<u64>,
    /// The new horizon.
    pub horizon: Option<Xid>,
    /// Whether the checkpoint has come from a dump.
    pub is_restored: bool,
}

/// Where a relay goes on from.
#[derive(Debug, PartialEq, Eq)]
struct Place {
    phase: Phase,
    start_lsn: Lsn,
    progress: Progress,
}

impl Place {
    fn after(checkpoint: &Checkpoint, confirmed: Lsn, copied: &Range<u64>) -> Self {
        let old = &checkpoint.progress;
        let has_moved = checkpoint.is_left_behind_by(confirmed);
        let was_copying = checkpoint.phase == Phase::Backfilling;
        let mut place = Self {
            phase: checkpoint.phase,
            start_lsn: checkpoint.start_lsn,
            progress: old.clone(),
        };
        if !has_moved && copied.is_empty() {
            return place;
        }
        place.start_lsn = if has_moved {
            confirmed
        } else {
            checkpoint.acknowledgeable()
        };
        let progress = &mut place.progress;
        // Events get other publishing ids from here on, and a stream takes none below those in the spool.
        progress.sequence = old.sequence.max(old.highest_spooled());
        // A settled range may reach from the old rows into the WAL, and would then cover the new rows.
        if has_moved || was_copying {
            progress.settled.clear();
            progress.partly_settled.clear();
        } else if old.watermark.ordinal > 0 {
            let start_of_transaction = Position::at(old.watermark.lsn);
            progress
                .settled
                .insert(0, start_of_transaction..old.watermark);
        }
        progress.watermark = Position::at(place.start_lsn);
        if was_copying || !copied.is_empty() {
            place.phase = Phase::Backfilling;
            progress.watermark = Position::before(place.start_lsn);
            progress.watermark.ordinal = if was_copying {
                old.watermark.ordinal
            } else {
                copied.start
            };
        }
        place
    }
}

impl Resumption {
    /// Writes it inside the caller's transaction, and returns where the relay goes on reading the WAL. It fails
    /// if a leader has taken over since `checkpoint` was read.
    pub async fn write(
        &self,
        connection: &Connection,
        plan: &Plan,
        checkpoint: &Checkpoint,
    ) -> Result<Lsn> {
        let Place {
            phase,
            start_lsn,
            progress,
        } = Place::after(checkpoint, self.confirmed, &self.copied);
        let sql = "UPDATE postrider.checkpoints SET epoch = epoch + 1, incarnation = DEFAULT,
                cluster = DEFAULT, server_started = DEFAULT, clock_ids_until = DEFAULT, hole = NULL,
                may_rest = false, saved_at = now(), publication = $3, fingerprint = $4,
                owns_slot = $5, owns_publication = $6, storage = $7, storage_snapshot = $8,
                gap_until = $9, phase = $10, start_lsn = $11, lsn = $12, ordinal = $13,
                settled = $14, partly_settled = $15, horizon = $16, existing_rows_end = $17,
                sequence = $20,
                cleaned_since = CASE WHEN $18 THEN '{}' ELSE cleaned_since END,
                passed_over = CASE WHEN $18 THEN '{}' ELSE passed_over - $19::text[] END
            WHERE slot = $1 AND epoch = $2 RETURNING slot";
        let baseline = &self.baseline;
        let relayed: Vec<u32> = plan.tables().map(|table| table.oid).collect();
        let parameters = [
            (&plan.slot as _, Type::TEXT),
            (&checkpoint.epoch as _, Type::INT8),
            (&plan.publication as _, Type::TEXT),
            (&Json(&baseline.fingerprint) as _, Type::JSONB),
            (&self.owns_slot as _, Type::BOOL),
            (&baseline.owns_publication as _, Type::BOOL),
            (&Json(&baseline.sighting.storage) as _, Type::JSONB),
            (&baseline.sighting.snapshot as _, Type::TEXT),
            (&PgLsn::from(self.gap_until.0) as _, Type::PG_LSN),
            (&phase.name() as _, Type::TEXT),
            (&PgLsn::from(start_lsn.0) as _, Type::PG_LSN),
            (&PgLsn::from(progress.watermark.lsn.0) as _, Type::PG_LSN),
            (&(progress.watermark.ordinal as i64) as _, Type::INT8),
            (&encode_ranges(&progress.settled) as _, Type::INT8_ARRAY),
            (&Json(&progress.partly_settled) as _, Type::JSONB),
            (&self.horizon.map(Xid::stored) as _, Type::INT8),
            (&(self.copied.end as i64) as _, Type::INT8),
            (&self.is_restored as _, Type::BOOL),
            (&relayed as _, Type::OID_ARRAY),
            (&(progress.sequence as i64) as _, Type::INT8),
        ];
        if connection.rows(sql, &parameters).await?.is_empty() {
            return Err(Fault::superseded());
        }
        if self.is_restored {
            let until = Xid::assign(connection).await?;
            record::widen_gaps(connection, &plan.slot, until).await?;
        }
        origin::stamp(connection, &plan.slot).await?;
        Ok(progress.watermark.lsn.max(start_lsn))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(lsn: u64, ordinal: u64) -> Position {
        Position {
            lsn: Lsn(lsn),
            ordinal,
        }
    }

    fn checkpoint(phase: Phase, watermark: Position, settled: Range<Position>) -> Checkpoint {
        let mut checkpoint = Checkpoint::example(Lsn(80));
        checkpoint.phase = phase;
        checkpoint.progress.watermark = watermark;
        checkpoint.progress.settled.push(settled);
        checkpoint
    }

    #[test]
    fn copied_rows_go_ahead_of_a_kept_backlog_whose_settled_events_stay_settled() {
        let before = checkpoint(Phase::Streaming, at(160, 3), at(240, 0)..at(320, 0));
        let place = Place::after(&before, Lsn(120), &(0..5));
        assert_eq!(place.phase, Phase::Backfilling);
        assert_eq!(place.start_lsn, Lsn(160));
        assert_eq!(place.progress.watermark, at(159, 0));
        let settled = [at(159, 4), at(160, 2), at(160, 3), at(240, 0)]
            .map(|position| place.progress.is_settled(position));
        assert_eq!(settled, [false, true, false, true]);
    }

    #[test]
    fn a_new_slot_leaves_nothing_of_the_old_ones_progress() {
        let before = checkpoint(Phase::Streaming, at(160, 3), at(240, 0)..at(960, 0));
        let place = Place::after(&before, Lsn(800), &(0..0));
        assert_eq!(place.phase, Phase::Streaming);
        assert_eq!(place.progress.watermark, at(800, 0));
        assert!(!place.progress.is_settled(at(880, 0)));
    }

    #[test]
    fn a_second_recovery_keeps_the_unsent_rows_of_the_first_and_settles_none_of_its_own() {
        let before = checkpoint(Phase::Backfilling, at(79, 3), at(79, 4)..at(160, 0));
        for confirmed in [80, 800] {
            let progress = Place::after(&before, Lsn(confirmed), &(5..9)).progress;
            assert_eq!(progress.watermark, at(confirmed - 1, 3));
            assert!(!progress.is_settled(at(confirmed - 1, 6)));
        }
    }
}
