//! Decides which transaction id a save may store as the horizon.
//!
//! The events of every transaction before the horizon are settled. Ids are given out in another order than
//! that of commits, so no event's own id will do. Instead, the leader notes the oldest running transaction,
//! and then the end of the WAL. All older transactions committed before that end, so they are settled once
//! the watermark has reached it.

use postrider_event::Position;
use postrider_outbox::{Moment, Xid};

/// With more moments than this above the watermark, every second one is forgotten.
const REMEMBERED: usize = 1024;

/// The moments that a leader has noted, oldest first.
#[derive(Clone, Debug, Default)]
pub(crate) struct Horizons {
    moments: Vec<Moment>,
}

impl Horizons {
    pub(crate) fn note(&mut self, moment: Moment) {
        // An earlier moment gives the same horizon, and is reached sooner.
        let last = self.moments.last();
        if last.is_some_and(|last| last.oldest_running >= moment.oldest_running) {
            return;
        }
        if self.moments.len() >= REMEMBERED {
            self.moments = self.moments.iter().copied().step_by(2).collect();
        }
        self.moments.push(moment);
    }

    /// The horizon to save with this watermark, if one is known. Later calls must not have a lower watermark.
    pub(crate) fn at(&mut self, watermark: Position) -> Option<Xid> {
        let is_reached = |moment: &Moment| moment.end_of_wal <= watermark.lsn;
        let latest = self.moments.partition_point(is_reached).checked_sub(1)?;
        // The latest stays, since the save may fail and be tried again.
        self.moments.drain(..latest);
        Some(self.moments[0].oldest_running)
    }
}

#[cfg(test)]
mod tests {
    use postrider_event::Lsn;

    use super::*;

    fn moment(oldest_running: u64, end_of_wal: u64) -> Moment {
        Moment {
            oldest_running: Xid(oldest_running),
            next: Xid(oldest_running + 50),
            end_of_wal: Lsn(end_of_wal),
        }
    }

    fn at(horizons: &mut Horizons, lsn: u64) -> Option<u64> {
        horizons.at(Position::at(Lsn(lsn))).map(|xid| xid.0)
    }

    #[test]
    fn a_horizon_waits_for_the_watermark_and_is_given_again_to_a_save_that_failed() {
        let mut horizons = Horizons::default();
        horizons.note(moment(10, 800));
        horizons.note(moment(20, 1600));
        let saved = [792, 800, 1592, 1592, 1600].map(|lsn| at(&mut horizons, lsn));
        assert_eq!(saved, [None, Some(10), Some(10), Some(10), Some(20)]);
    }

    #[test]
    fn no_horizon_is_saved_while_rows_from_before_the_slots_start_are_sent() {
        let mut horizons = Horizons::default();
        horizons.note(moment(10, 800));
        let last_copied_row = Position {
            ordinal: u64::MAX,
            ..Position::before(Lsn(800))
        };
        assert_eq!(horizons.at(last_copied_row), None);
    }

    #[test]
    fn an_open_transaction_holds_the_horizon_however_far_the_watermark_gets() {
        let mut horizons = Horizons::default();
        for end_of_wal in 1..5000 {
            horizons.note(moment(10, end_of_wal));
        }
        assert_eq!(horizons.moments.len(), 1);
        assert_eq!(at(&mut horizons, 5000), Some(10));
    }

    #[test]
    fn a_long_stall_takes_bounded_memory_and_never_gives_a_horizon_too_early() {
        let mut horizons = Horizons::default();
        for step in 1..=100_000 {
            horizons.note(moment(step, step * 8));
        }
        assert!(horizons.moments.len() <= REMEMBERED);
        for step in (1..100_000).step_by(97) {
            assert!(at(&mut horizons, step * 8).is_some_and(|horizon| horizon <= step));
        }
        assert_eq!(at(&mut horizons, 800_000), Some(100_000));
    }
}
