//! What a checkpoint stores.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    BrokerId, Change, Chunk, ChunkId, LetterId, Lsn, Mask, NewLetter, Position, Record, Revision,
    RouteId, ScheduleChanges,
};

/// How far one broker's streams have got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamMarks {
    /// The highest sequence number that one of them has confirmed.
    pub confirmed: u64,
    /// The highest sequence number that has been spooled for one of them.
    pub spooled: u64,
}

/// Which events are settled: confirmed by the broker, spooled, scheduled, or kept as dead letters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Everything before this is settled.
    pub watermark: Position,
    /// The last sequence number given out before the watermark.
    pub sequence: u64,
    /// Each broker has its own, since one may be far ahead while another is down.
    pub streams: BTreeMap<BrokerId, StreamMarks>,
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
    /// How far this broker's streams have got.
    pub fn marks(&self, broker: BrokerId) -> StreamMarks {
        self.streams.get(&broker).copied().unwrap_or_default()
    }

    /// The highest sequence number that has been spooled for any stream.
    pub fn highest_spooled(&self) -> u64 {
        let spooled = self.streams.values().map(|marks| marks.spooled);
        spooled.max().unwrap_or_default()
    }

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

/// An event one of whose messages was delivered, and that has no other left in the WAL.
#[derive(Clone, Debug)]
pub struct Delivered {
    /// The event.
    pub record: Arc<Record>,
    /// Whether it has had other messages, which may still be stored.
    pub has_other_routes: bool,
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
    /// The chunks of messages that it counts as settled.
    pub spooled: Vec<Chunk>,
    /// The spooled messages that are no longer needed where they are.
    pub unspooled: Vec<(ChunkId, Mask)>,
    /// What becomes of scheduled events.
    pub schedule: ScheduleChanges,
    /// Events whose rows are to be marked or deleted, unless they are still stored for some route.
    pub finished: Vec<Delivered>,
    /// The stored letters that are still being sent.
    pub sending: Vec<LetterId>,
}

impl Save {
    /// Whether it changes more than the checkpoint.
    pub fn has_outcomes(&self) -> bool {
        let sizes = [
            self.letters.len(),
            self.changes.len(),
            self.spooled.len(),
            self.unspooled.len(),
            self.finished.len(),
        ];
        sizes.iter().any(|&size| size > 0) || !self.schedule.is_empty()
    }

    /// Whether writing it a second time would store some events twice.
    pub fn adds_rows(&self) -> bool {
        !self.letters.is_empty() || !self.schedule.added.is_empty()
    }
}
