//! One line of the spool: how far it is written, saved and loaded.

use std::{sync::Arc, time::Duration};

use postrider_event::{Cause, Chunk, ChunkId, LineNumber, Mask, Sink, SpooledMessage};
use rustc_hash::FxHashMap;

use super::{
    key_set::{Filters, KeySet},
    loading::Place,
};
use crate::{
    lanes::Lane,
    limits::{Limits, Time},
    routes::Group,
    usage::Usage,
};

/// What a chunk and each of its messages take in the table, beside the rows.
const CHUNK_OVERHEAD: usize = 1000;
const MESSAGE_OVERHEAD: usize = 48;
/// A destination that has taken this many messages in a row has recovered.
const RECOVERED_AFTER: u32 = 256;
/// A line is sorted anew no sooner than this, and at a pace that rewrites a thousand messages a second.
const SHORTEST_SORTING_PAUSE: Duration = Duration::from_secs(5);
const SORTING_PAUSE_PER_MESSAGE: Duration = Duration::from_millis(1);
const MOST_DOUBLINGS: u32 = 6;

/// The lanes that a line may have.
pub(crate) enum Members {
    /// All of its sink, and the messages without a key.
    All,
    /// Those of one key. They are several only if routes have come apart since the line was written.
    Lanes(Vec<Lane>),
    Many(KeySet),
}

impl Members {
    pub(super) fn is_of_one_key(&self) -> bool {
        matches!(self, Self::Lanes(_))
    }
}

/// When a line for a refusing destination is sorted anew.
///
/// Such a line also has *strangers*: messages for other destinations, which wait for their key's earlier
/// message. Once that has left, only other keys' messages are in their way, and sorting frees them.
#[derive(Default)]
pub(crate) struct Sorting {
    pub is_under_way: bool,
    pub(super) has_strangers: bool,
    /// Whether any message has left the line.
    pub(super) has_progressed: bool,
    /// When it is next sorted. That is fixed once sorting may help, since a line can grow faster than time passes.
    pub(super) due: Option<Time>,
    /// How often in a row its messages were sorted though none had left. Each time doubles the pause.
    idle_rounds: u32,
}

impl Sorting {
    /// Carries the count on from a line whose messages may come to this one.
    pub(super) fn follow(&mut self, lower: &Self) {
        if lower.is_under_way && !lower.has_progressed {
            self.idle_rounds = (lower.idle_rounds + 1).min(MOST_DOUBLINGS);
        }
    }
}

pub(crate) struct Line {
    pub(super) number: LineNumber,
    pub sink: Sink,
    pub cause: Cause,
    pub(super) members: Members,
    /// Whether another config has routed its messages, so that nothing is known of their lanes.
    pub is_stale: bool,
    pub sorting: Sorting,
    /// How many of its messages were confirmed since its destination last refused one.
    pub(super) confirmed_in_a_row: u32,
    /// The first chunk that is not loaded, the first that is not saved, and the first that does not exist.
    pub(super) next: u64,
    pub(super) saved_end: u64,
    pub(super) end: u64,
    /// The place of its last chunk among the unsaved ones, while that has room.
    open_chunk: Option<usize>,
    /// For chunks that are not loaded, the messages that never left memory because the broker had them.
    pub(super) kept: FxHashMap<u64, Mask>,
    /// Its chunks that are not loaded.
    pub(super) stored: Usage,
    /// The group of the first message that was restored to it.
    pub(super) first_group: Option<Group>,
    pub(super) largest_chunk: usize,
    /// Its messages in memory.
    pub(super) loaded: Usage,
}

impl Line {
    pub(super) fn new(number: LineNumber, sink: Sink, cause: Cause, members: Members) -> Self {
        Self {
            number,
            sink,
            cause,
            members,
            is_stale: false,
            sorting: Sorting::default(),
            confirmed_in_a_row: 0,
            next: 0,
            saved_end: 0,
            end: 0,
            open_chunk: None,
            kept: FxHashMap::default(),
            stored: Usage::default(),
            first_group: None,
            largest_chunk: 0,
            loaded: Usage::default(),
        }
    }

    pub(crate) fn has_unloaded(&self) -> bool {
        self.next < self.end
    }

    pub(super) fn is_finished(&self) -> bool {
        !self.has_unloaded() && self.loaded.messages == 0
    }

    pub(crate) fn is_shared(&self) -> bool {
        !self.members.is_of_one_key()
    }

    pub(super) fn own_lanes(&self) -> &[Lane] {
        match &self.members {
            Members::Lanes(lanes) => lanes,
            Members::All | Members::Many(_) => &[],
        }
    }

    /// Whether its chunks that are not loaded may have a message that this one must stay behind.
    pub(super) fn covers(&self, sink: Sink, lane: Option<Lane>, filters: &Filters) -> bool {
        let is_new = self.end == 0 && matches!(self.members, Members::All);
        if self.sink != sink || !(self.has_unloaded() || is_new) {
            return false;
        }
        match (&self.members, lane) {
            (Members::All, _) => true,
            (_, None) => false,
            (Members::Lanes(lanes), Some(lane)) => lanes.contains(&lane),
            (Members::Many(set), Some(lane)) => {
                set.may_contain(self.number, lane, self.next, filters)
            }
        }
    }

    /// Whether this is where messages belong that wait for `cause`.
    pub(crate) fn is_for(&self, cause: Cause) -> bool {
        self.cause == cause
            || matches!(
                (self.cause, cause),
                (Cause::Refused(None), Cause::Refused(_))
            )
    }

    /// Whether lanes may be moved to it from memory.
    pub(super) fn takes(&self, sink: Sink) -> bool {
        self.sink == sink && !self.is_stale && !self.sorting.is_under_way
    }

    /// Whether its messages are expected to leave as fast as they are loaded.
    pub(crate) fn is_flowing(&self) -> bool {
        self.is_stale
            || self.sorting.is_under_way
            || !matches!(self.cause, Cause::Refused(_))
            || self.confirmed_in_a_row >= RECOVERED_AFTER
    }

    pub(super) fn remember(&mut self, lane: Lane, chunk: u64, filters: &mut Filters) {
        if let Members::Many(set) = &mut self.members {
            set.insert(self.number, lane, chunk, filters);
        }
    }

    /// Adds a message to its last chunk among `unsaved`, or to a new one.
    pub(super) fn append(
        &mut self,
        message: SpooledMessage,
        unsaved: &mut Vec<Chunk>,
        limits: &Limits,
        routing: u64,
    ) -> Place {
        let mut bytes = MESSAGE_OVERHEAD;
        let index = *self.open_chunk.get_or_insert(unsaved.len());
        if index == unsaved.len() {
            unsaved.push(Chunk {
                id: ChunkId {
                    line: self.number,
                    number: self.end,
                },
                sink: self.sink,
                cause: self.cause,
                routing,
                messages: Vec::new(),
                pending: 0,
                bytes: 0,
            });
            self.end += 1;
            bytes += CHUNK_OVERHEAD;
        }
        let chunk = &mut unsaved[index];
        let last = chunk.messages.last();
        if !last.is_some_and(|last| Arc::ptr_eq(&last.record, &message.record)) {
            bytes += message.record.tuple.bytes().len();
        }
        let place = Place {
            chunk: chunk.id,
            bit: 1 << chunk.messages.len(),
        };
        chunk.messages.push(message);
        chunk.pending |= place.bit;
        chunk.bytes += bytes as u64;
        self.stored += Usage::one(bytes);
        self.largest_chunk = self.largest_chunk.max(chunk.bytes as usize);
        let size = Usage {
            messages: chunk.messages.len(),
            bytes: chunk.bytes as usize - CHUNK_OVERHEAD,
        };
        if !size.is_below(limits.chunk()) {
            self.seal();
        }
        place
    }

    /// Lets the next message begin a new chunk.
    pub(super) fn seal(&mut self) {
        self.open_chunk = None;
    }

    /// Returns whether it began.
    pub(super) fn begin_sorting_if_due(&mut self, now: Time) -> bool {
        let Members::Many(set) = &self.members else {
            return false;
        };
        let sorting = &self.sorting;
        // With no destination of its own, the line can't tell from its first messages how the rest would fare.
        let may_free_some =
            sorting.has_progressed || !set.is_exact() || self.cause == Cause::Refused(None);
        let for_size = SORTING_PAUSE_PER_MESSAGE * self.stored.messages.min(1 << 30) as u32;
        let doublings = if sorting.has_progressed {
            0
        } else {
            sorting.idle_rounds
        };
        let pause = for_size.max(SHORTEST_SORTING_PAUSE) * (1 << doublings);
        if !(sorting.has_strangers && may_free_some && self.has_unloaded()) || self.is_flowing() {
            return false;
        }
        let due = self
            .sorting
            .due
            .map_or(now + pause, |due| due.min(now + pause));
        self.sorting.due = Some(due);
        let is_due = now >= due;
        self.sorting.is_under_way |= is_due;
        is_due
    }
}
