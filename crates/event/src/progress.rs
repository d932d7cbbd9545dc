//! What a checkpoint stores.

use std::{ops::Range, sync::Arc};

use crate::{Change, LetterId, Lsn, NewLetter, Position, Record, Revision, RouteId};

/// Which events are settled: confirmed by the broker, or kept as dead letters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Everything before this is settled.
    pub watermark: Position,
    /// The last sequence number given out before the watermark.
    pub sequence: u64,
    /// Events that commit before this are numbered as the first release numbered them.
    pub clock_ids_until: Lsn,
    /// When the last event before the watermark committed, in microseconds since 1970.
    pub complete_until: Option<i64>,
    /// Settled ranges above the watermark, in order.
    pub settled: Vec<Range<Position>>,
    /// Events of which only these routes are settled, in order.
    pub partly_settled: Vec<(Position, Vec<RouteId>)>,
}

impl Progress {
    /// Whether nothing is left to do for the event at this position.
    pub fn is_settled(&self, position: Position) -> bool {
        let next = self.settled.partition_point(|range| range.end <= position);
        position < self.watermark
            || self
                .settled
                .get(next)
                .is_some_and(|range| range.contains(&position))
    }
}

/// All that one transaction makes durable.
#[derive(Clone, Debug, Default)]
pub struct Save {
    /// The new progress.
    pub progress: Progress,
    /// The letters that it counts as settled.
    pub letters: Vec<NewLetter>,
    /// What was done with stored letters.
    pub changes: Vec<(Revision, Change)>,
    /// Records whose rows are to be marked or deleted, unless they still have a letter.
    pub finished: Vec<Arc<Record>>,
    /// The stored letters that are still being sent.
    pub sending: Vec<LetterId>,
}
