//! What the engine knows of the messages that wait in the spool.
//!
//! The spool is a cascade of numbered *lines*. Each is a queue of chunks that waits for one [`Cause`].
//!
//! ```text
//!  source ──▶ line 1 ──▶ line 2 ──▶ … ──▶ memory ──▶ sinks
//!     └──────────┴──────────┴─────────────▲
//!     a message skips each line that has nothing of its lane
//! ```
//!
//! # Why a lane keeps its order
//!
//! Of one lane, the messages in memory are the earliest, those in a higher line are earlier than those in a
//! lower one, and those in the source are the latest. Two rules keep that true:
//!
//! - A message that leaves the source or a line joins the next higher line that *covers* its lane, which
//!   means that it may have messages of that lane which are not loaded yet.
//! - Messages leave memory only as a whole lane, for a line above all that cover it.
//!
//! Taking a line to cover a lane that it has nothing of only delays that lane. So a line may remember its
//! lanes roughly, and memory does not grow with their number.

mod key_set;
mod line;
mod loading;
mod restoring;

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use postrider_event::{
    Cause, Chunk, ChunkId, DestinationId, LineNumber, Mask, Save, Sink, SpooledMessage,
};
use rustc_hash::FxHashMap;
use slab::Slab;

use self::{
    key_set::{Filters, KeySet},
    line::Members,
};
pub(crate) use self::{
    line::Line,
    loading::{Loaded, LoadedId, Place, Readiness},
};
use crate::{
    lanes::Lane,
    limits::{Limits, Time},
    usage::Usage,
};

/// Stands for the source in the cascade.
pub(crate) const SOURCE: LineNumber = 0;

/// Lines are numbered from here, which leaves room to open some below the others.
const FIRST_NUMBER: LineNumber = 1 << 32;

/// With this many shared lines, destinations that refuse get no more of their own.
const MOST_SHARED_LINES: usize = 16;

pub(crate) struct Spool {
    limits: Limits,
    /// The hash of today's config.
    routing: u64,
    lines: BTreeMap<LineNumber, Line>,
    last_number: LineNumber,
    /// The lines that may have any number of lanes, in their order. They are few.
    shared: Vec<LineNumber>,
    /// The lines that belong to one key, in their order.
    by_lane: FxHashMap<Lane, Vec<LineNumber>>,
    /// Those of them that may be worth reading.
    awake: BTreeSet<LineNumber>,
    /// Those that wait for a higher line. They are looked at again now and then.
    covered: BTreeSet<LineNumber>,
    /// The last of those that was read.
    last_served: LineNumber,
    busy_key_lines: usize,
    /// The lines that another config has routed, and that are not all loaded.
    stale: BTreeSet<LineNumber>,
    filters: Filters,
    /// The size of the chunks that are not loaded.
    bytes: u64,
    loaded: Slab<Loaded>,
    /// What is loaded, by sink and by whether it is from a shared line.
    budgets: FxHashMap<(Sink, bool), Usage>,
    /// The line that the source must not add to for now.
    awaited: Option<LineNumber>,
    /// Whether something has happened since the last look for chunks to load.
    has_news: bool,
    unsaved_chunks: Vec<Chunk>,
    unsaved_removals: BTreeMap<ChunkId, Mask>,
    /// The chunks of the save under way.
    saving: Vec<ChunkId>,
}

/// Finding a message's line.
impl Spool {
    pub(crate) fn new(limits: Limits, routing: u64) -> Self {
        Self {
            limits,
            routing,
            lines: BTreeMap::new(),
            last_number: FIRST_NUMBER,
            shared: Vec::new(),
            by_lane: FxHashMap::default(),
            awake: BTreeSet::new(),
            covered: BTreeSet::new(),
            last_served: SOURCE,
            busy_key_lines: 0,
            stale: BTreeSet::new(),
            filters: Filters::new(limits.exact_keys()),
            bytes: 0,
            loaded: Slab::new(),
            budgets: FxHashMap::default(),
            awaited: None,
            has_news: false,
            unsaved_chunks: Vec::new(),
            unsaved_removals: BTreeMap::new(),
            saving: Vec::new(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Whether it takes nothing more from the source. One that is turned off always is.
    pub(crate) fn is_full(&self) -> bool {
        self.bytes >= self.limits.max_spool_bytes
    }

    pub(crate) fn line(&self, number: LineNumber) -> &Line {
        &self.lines[&number]
    }

    fn line_mut(&mut self, number: LineNumber) -> &mut Line {
        let line = self.lines.get_mut(&number);
        line.expect("a line stays until nothing of it is left")
    }

    pub(crate) fn busy_key_lines(&self) -> usize {
        self.busy_key_lines
    }

    fn covering(&self, sink: Sink, lane: Option<Lane>) -> impl Iterator<Item = LineNumber> {
        let own = lane.and_then(|lane| self.by_lane.get(&lane));
        let candidates = self.shared.iter().chain(own.into_iter().flatten());
        candidates
            .copied()
            .filter(move |&number| self.line(number).covers(sink, lane, &self.filters))
    }

    /// The lowest line above `from` that covers the lane. Shared lines above `passed` are known to have nothing
    /// of it, unless they take all of the sink.
    pub(crate) fn next_line(
        &self,
        from: LineNumber,
        passed: Option<LineNumber>,
        sink: Sink,
        lane: Option<Lane>,
    ) -> Option<LineNumber> {
        let is_mistaken = |number| {
            passed.is_some_and(|passed| number > passed)
                && matches!(self.line(number).members, Members::Many(_))
        };
        let covering = self.covering(sink, lane);
        covering
            .filter(|&number| number > from && !is_mistaken(number))
            .min()
    }

    /// Whether there is a line for messages that wait for this.
    pub(crate) fn has_line_for(&self, cause: Cause, lane: Option<Lane>) -> bool {
        match cause {
            Cause::DeadLetter => lane.is_some_and(|lane| self.by_lane.contains_key(&lane)),
            Cause::BusyKey => self.busy_key_lines > 0,
            _ => {
                let mut lines = self.shared.iter().map(|&number| self.line(number));
                lines.any(|line| line.is_for(cause))
            }
        }
    }

    /// The line to which a whole lane can go from memory. It is opened if need be.
    pub(crate) fn line_for(&mut self, sink: Sink, lane: Option<Lane>, cause: Cause) -> LineNumber {
        let highest_covering = self.covering(sink, lane).max().unwrap_or(SOURCE);
        let floor = highest_covering.max(self.stale.last().copied().unwrap_or(SOURCE));
        let fits = |number: &&LineNumber| **number > floor && self.line(**number).takes(sink);
        if let (Cause::DeadLetter | Cause::BusyKey, Some(lane)) = (cause, lane) {
            let mut own = self.by_lane.get(&lane).into_iter().flatten();
            // A restored line can have several lanes, and is loaded whenever one of them is free. Messages
            // that went back into it would be loaded again at once.
            let is_alone = |number: &&LineNumber| self.line(**number).own_lanes().len() == 1;
            return match own.rfind(|number| fits(number) && is_alone(number)) {
                Some(&number) => number,
                None => self.open(sink, cause, Members::Lanes(vec![lane])),
            };
        }
        let is_crowded = self.shared.len() >= MOST_SHARED_LINES;
        let cause = match cause {
            Cause::Refused(_) if is_crowded => Cause::Refused(None),
            cause => cause,
        };
        let mut candidates = self.shared.iter().filter(fits);
        match candidates.rfind(|&&number| self.line(number).is_for(cause)) {
            Some(&number) => number,
            None => self.open(sink, cause, Members::Many(KeySet::default())),
        }
    }

    /// Opens a line above all others, which takes every message of the sink from now on.
    pub(crate) fn open_for_sink(&mut self, sink: Sink, cause: Cause) -> LineNumber {
        self.open(sink, cause, Members::All)
    }

    /// Makes sure that no message from the source passes a stale line, which may have any lane of any sink. It
    /// waits in a line below instead.
    pub(crate) fn guard_stale_lines(&mut self, sink: Sink) {
        let Some(&stale) = self.stale.first() else {
            return;
        };
        if self.covering(sink, None).all(|number| number > stale) {
            let lowest = self.lines.keys().next().map_or(stale, |&number| number);
            self.add_line(Line::new(lowest - 1, sink, Cause::Rerouting, Members::All));
        }
    }

    fn open(&mut self, sink: Sink, cause: Cause, members: Members) -> LineNumber {
        let mut line = Line::new(self.last_number + 1, sink, cause, members);
        for &number in &self.shared {
            line.sorting.follow(&self.line(number).sorting);
        }
        self.add_line(line)
    }

    fn add_line(&mut self, line: Line) -> LineNumber {
        let number = line.number;
        self.last_number = self.last_number.max(number);
        match &line.members {
            Members::All | Members::Many(_) => {
                let place = self.shared.partition_point(|&other| other < number);
                self.shared.insert(place, number);
            }
            Members::Lanes(lanes) => {
                for &lane in lanes {
                    self.by_lane.entry(lane).or_default().push(number);
                }
            }
        }
        self.busy_key_lines += usize::from(line.cause == Cause::BusyKey);
        self.lines.insert(number, line);
        number
    }

    fn remove_if_finished(&mut self, number: LineNumber) {
        let line = match self.lines.entry(number) {
            Entry::Occupied(found) if found.get().is_finished() => found.remove(),
            _ => return,
        };
        self.busy_key_lines -= usize::from(line.cause == Cause::BusyKey);
        self.shared.retain(|&other| other != number);
        self.awake.remove(&number);
        self.covered.remove(&number);
        for lane in line.own_lanes() {
            let numbers = self.by_lane.entry(*lane).or_default();
            numbers.retain(|&other| other != number);
            if numbers.is_empty() {
                self.by_lane.remove(lane);
            }
        }
    }

    /// Has each line that is due sorted anew: its messages pass through memory, and those that are still
    /// stuck go to a higher line.
    pub(crate) fn begin_due_sorting(&mut self, now: Time) {
        for number in self.shared.clone() {
            self.has_news |= self.line_mut(number).begin_sorting_if_due(now);
        }
    }
}

/// Adding messages, and saving.
impl Spool {
    /// Puts a message at the end of a line. `destination` is None for one that has failed.
    pub(crate) fn append(
        &mut self,
        number: LineNumber,
        message: SpooledMessage,
        lane: Option<Lane>,
        destination: impl FnOnce() -> Option<DestinationId>,
    ) -> Place {
        let line = self.lines.get_mut(&number).expect("it was just found");
        let before = line.stored.bytes;
        let place = line.append(
            message,
            &mut self.unsaved_chunks,
            &self.limits,
            self.routing,
        );
        self.bytes += (line.stored.bytes - before) as u64;
        if let Some(lane) = lane {
            line.remember(lane, place.chunk.number, &mut self.filters);
        }
        if let Cause::Refused(own) = line.cause
            && !line.sorting.has_strangers
        {
            line.sorting.has_strangers = own.is_none() || destination() != own;
        }
        if line.members.is_of_one_key() {
            self.awake.insert(number);
        }
        self.has_news = true;
        place
    }

    /// Gives the next save its chunks and removals.
    pub(crate) fn start_save(&mut self, save: &mut Save) {
        let chunks = std::mem::take(&mut self.unsaved_chunks);
        self.saving = chunks.iter().map(|chunk| chunk.id).collect();
        for chunk in &chunks {
            self.line_mut(chunk.id.line).seal();
        }
        let removals = std::mem::take(&mut self.unsaved_removals);
        for chunk in removals.keys() {
            self.remove_if_finished(chunk.line);
        }
        save.spooled = chunks;
        save.unspooled = removals.into_iter().collect();
    }

    pub(crate) fn saved(&mut self) {
        for chunk in std::mem::take(&mut self.saving) {
            self.line_mut(chunk.line).saved_end = chunk.number + 1;
        }
        self.has_news = !self.lines.is_empty();
    }
}
