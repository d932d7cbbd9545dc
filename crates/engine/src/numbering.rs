//! The sequence numbers that streams take as publishing ids.
//!
//! Reading the same WAL again gives the same numbers, so a stream drops what it already has. After a disk is
//! restored, though, other events take the places of those that were erased, and must not be dropped. So
//! each number is a pseudo-random step above the last. A different history is then all but certain to
//! pass over the number that the stream saw last, which a new leader checks before it publishes.

use std::ops::ControlFlow;

use postrider_event::{BrokerId, Lsn, Position, Progress};
use xxhash_rust::xxh3::xxh3_64;

/// One restore in half this many goes unnoticed, and the numbers last for about 10¹³ events.
const LARGEST_STEP: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Numbering {
    last: u64,
    clock_ids_until: Lsn,
}

impl Numbering {
    /// Goes on from the watermark.
    pub(crate) fn resume(progress: &Progress) -> Self {
        Self {
            last: progress.sequence,
            clock_ids_until: progress.clock_ids_until,
        }
    }

    pub(crate) fn last(&self) -> u64 {
        self.last
    }

    /// Numbers the next insert or message.
    pub(crate) fn advance(&mut self, position: Position, committed_at: i64) -> u64 {
        if position.lsn < self.clock_ids_until {
            // A stream may hold these events under the numbers that the first release gave them.
            let by_clock = (committed_at.clamp(0, i64::MAX >> 11) as u64) << 10;
            self.last = by_clock.max(self.last + 1);
        } else {
            let identity =
                [position.lsn.0, position.ordinal, committed_at as u64].map(u64::to_le_bytes);
            self.last += 1 + xxh3_64(identity.as_flattened()) % LARGEST_STEP;
        }
        self.last
    }
}

/// The highest id that a stream of this broker may remember without that needing an explanation: no message
/// that is yet to be sent has a lower one, or else the broker has confirmed it. `first_spooled` is the lowest
/// that is spooled for the broker.
pub fn highest_known_id(progress: &Progress, broker: BrokerId, first_spooled: Option<u64>) -> u64 {
    match first_spooled {
        None => progress.sequence,
        Some(first) => {
            let before_spool = progress.sequence.min(first.saturating_sub(1));
            before_spool.max(progress.marks(broker).confirmed)
        }
    }
}

/// Looks among the events after a checkpoint for the one that has a stream's last id. If none has it, and no
/// spooled message either, the stream's events were erased from the database, and its producer needs a new name.
#[derive(Clone, Copy, Debug)]
pub struct IdSearch {
    numbering: Numbering,
    frontier: Position,
    wanted: u64,
}

impl IdSearch {
    /// None if the id is not past the checkpoint.
    pub fn start(progress: &Progress, wanted: u64) -> Option<Self> {
        let search = Self {
            numbering: Numbering::resume(progress),
            frontier: progress.watermark,
            wanted,
        };
        (wanted > progress.sequence).then_some(search)
    }

    /// Takes the next insert or message. It breaks, once that is certain, with whether an event has the id.
    pub fn see(&mut self, position: Position, committed_at: i64) -> ControlFlow<bool> {
        if position < self.frontier {
            return ControlFlow::Continue(());
        }
        self.frontier = position.next();
        match self.numbering.advance(position, committed_at) {
            number if number < self.wanted => ControlFlow::Continue(()),
            number => ControlFlow::Break(number == self.wanted),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(clock_ids_until: u64, committed_at: i64) -> Vec<u64> {
        let mut numbering = Numbering {
            last: 0,
            clock_ids_until: Lsn(clock_ids_until),
        };
        (0..3)
            .map(|ordinal| {
                numbering.advance(
                    Position {
                        lsn: Lsn(8),
                        ordinal,
                    },
                    committed_at,
                )
            })
            .collect()
    }

    #[test]
    fn numbers_keep_the_values_that_streams_remember() {
        assert_eq!(numbers(16, 5), [5120, 5121, 5122]);
        assert_eq!(numbers(0, 5), [1806, 1_041_534, 1_428_274]);
    }

    #[test]
    fn a_search_finds_an_id_only_in_the_history_that_gave_it() {
        let search = |committed_at| {
            let mut search = IdSearch::start(&Progress::default(), numbers(0, 5)[1]).unwrap();
            (0..100).try_for_each(|ordinal| {
                search.see(
                    Position {
                        lsn: Lsn(8),
                        ordinal,
                    },
                    committed_at,
                )
            })
        };
        assert_eq!(
            [search(5), search(6)],
            [ControlFlow::Break(true), ControlFlow::Break(false)]
        );
    }

    #[test]
    fn what_one_broker_has_confirmed_explains_no_id_of_another() {
        let mut progress = Progress {
            sequence: 90,
            ..Progress::default()
        };
        let healthy = progress.streams.entry(BrokerId::DEFAULT).or_default();
        healthy.confirmed = 80;
        let known = |broker| highest_known_id(&progress, broker, Some(11));
        assert_eq!(
            [BrokerId::DEFAULT, crate::samples::broker("eu")].map(known),
            [80, 10]
        );
    }

    #[test]
    fn other_events_in_the_same_places_get_other_numbers() {
        assert!(
            numbers(0, 6)
                .iter()
                .all(|number| !numbers(0, 5).contains(number))
        );
    }
}
