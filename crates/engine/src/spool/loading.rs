//! Which chunks to load next, and the spooled messages that are in memory.
//!
//! Each shared line may always have two chunks in memory, so that no line can starve another. One that
//! flows may have its share of a window more. The lines of single keys take turns at a window of their own.

use std::{ops::Bound, sync::Arc};

use postrider_event::{
    Cause, Chunk, ChunkId, DestinationId, LineNumber, Mask, Record, RouteId, Sink, WantedChunks,
};

use super::{
    Spool,
    line::{Line, Members},
};
use crate::{lanes::Lane, usage::Usage};

/// Names a [`Loaded`] message.
pub(crate) type LoadedId = usize;

/// Where a message is in the spool.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub chunk: ChunkId,
    pub bit: Mask,
}

/// A spooled message that is in memory.
pub(crate) struct Loaded {
    pub place: Place,
    pub record: Arc<Record>,
    /// The event's routes, if it has several.
    pub routes: Vec<RouteId>,
    /// How many routes it is still owed to. They are several if it is unrouted, or while it is being split.
    pub unfinished: usize,
    pub bytes: usize,
}

/// What the rest of the engine can take.
pub(crate) trait Readiness {
    /// The sinks that are running.
    fn sinks(&self) -> Vec<Sink>;
    /// Whether the sink has a connection.
    fn is_connected(&self, sink: Sink) -> bool;
    /// Whether the lane waits for stored letters.
    fn has_letters(&self, lane: Lane) -> bool;
    /// How many of the lane's messages are with the broker.
    fn unanswered(&self, lane: Lane) -> usize;
    /// Whether a message that fails can become a letter.
    fn can_park(&self) -> bool;
}

/// The lines that a look has found room for.
#[derive(Default)]
pub(crate) struct Plan {
    pub wanted: Vec<WantedChunks>,
    /// The lines that have room, and only unsaved chunks to fill it.
    pub awaiting_save: Vec<LineNumber>,
}

impl Line {
    fn is_parked(&self, world: &impl Readiness) -> bool {
        let lanes = self.own_lanes();
        !lanes.is_empty() && lanes.iter().all(|&lane| world.has_letters(lane))
    }
}

/// Planning.
impl Spool {
    pub(crate) fn has_news(&self) -> bool {
        self.has_news
    }

    /// Calls for another look at all lines but those that wait for letters.
    pub(crate) fn look_again(&mut self) {
        self.awake.append(&mut self.covered);
        self.has_news = !self.lines.is_empty();
    }

    /// Calls for another look at the lane's own lines.
    pub(crate) fn wake(&mut self, lane: Lane) {
        if let Some(numbers) = self.by_lane.get(&lane) {
            self.awake.extend(numbers);
            self.has_news = true;
        }
    }

    /// Whether anything is left that waits for no dead letter.
    pub(crate) fn has_sendable(&self, world: &impl Readiness) -> bool {
        let mut lines = self.lines.values();
        lines.any(|line| line.has_unloaded() && !line.is_parked(world))
    }

    /// The lowest line of the sink that may be read. Those below it would only be moved to it.
    fn floor(&self, sink: Sink) -> LineNumber {
        let takes_all =
            |number: &&LineNumber| self.line(**number).covers(sink, None, &self.filters);
        let highest = self.shared.iter().rfind(takes_all);
        highest.max(self.stale.last()).copied().unwrap_or_default()
    }

    fn budget(&self, sink: Sink, is_shared: bool) -> Usage {
        let used = self.budgets.get(&(sink, is_shared)).copied();
        self.limits
            .window()
            .saturating_sub(used.unwrap_or_default())
    }

    /// The chunks to load now.
    pub(crate) fn plan(&mut self, world: &impl Readiness) -> Plan {
        self.has_news = false;
        let mut plan = Plan::default();
        // A stale line is read even if its sink is down, because all others wait until it is sorted.
        if let Some(&number) = self.stale.last() {
            let line = self.line(number);
            let mut budget = self.budget(line.sink, line.is_shared());
            self.plan_line(line, self.limits.window(), &mut budget, &mut plan);
        }
        for sink in world
            .sinks()
            .into_iter()
            .filter(|&sink| world.is_connected(sink))
        {
            self.plan_shared(sink, world, &mut plan);
            self.plan_keys(sink, world, &mut plan);
        }
        let is_coming = |number: &LineNumber| {
            plan.awaiting_save.contains(number)
                || plan.wanted.iter().any(|line| line.from.line == *number)
        };
        if !self.is_full() {
            self.awaited = self.awaited.filter(is_coming);
        }
        // A message that leaves a higher line first need not be moved there.
        plan.wanted
            .sort_by_key(|wanted| std::cmp::Reverse(wanted.from));
        plan
    }

    fn plan_shared(&self, sink: Sink, world: &impl Readiness, plan: &mut Plan) {
        let floor = self.floor(sink);
        let is_readable = |line: &&Line| {
            let has_room = line.cause != Cause::MaxHeld || world.can_park();
            line.sink == sink && line.number >= floor && line.has_unloaded() && has_room
        };
        let lines = self.shared.iter().map(|&number| self.line(number));
        let readable = lines.filter(is_readable);
        let flowing = readable.clone().filter(|line| line.is_flowing()).count();
        let least = self.limits.chunk() * 2;
        let mut budget = self.budget(sink, true);
        for line in readable {
            let mut own_budget = least.saturating_sub(line.loaded);
            if line.is_flowing() && own_budget.messages <= budget.messages {
                let share = (self.limits.window() / flowing).max(least);
                budget = budget.max(own_budget);
                self.plan_line(line, share, &mut budget, plan);
            } else {
                self.plan_line(line, least, &mut own_budget, plan);
            }
        }
    }

    fn plan_keys(&mut self, sink: Sink, world: &impl Readiness, plan: &mut Plan) {
        let floor = self.floor(sink);
        let mut budget = self.budget(sink, false);
        let least = self.limits.chunk() * 2;
        let share = (self.limits.window() / self.awake.len().max(1)).max(least);
        let mut asleep = Vec::new();
        let mut last_served = self.last_served;
        let later = (Bound::Excluded(self.last_served), Bound::Unbounded);
        let in_turn = self
            .awake
            .range(later)
            .chain(self.awake.range(..=self.last_served));
        for line in in_turn.map(|&number| self.line(number)) {
            if !Usage::default().is_below(budget) {
                break;
            }
            if line.sink != sink || line.number < floor {
                continue;
            }
            let is_free = |&&lane: &&Lane| {
                !world.has_letters(lane)
                    && self
                        .next_line(line.number, None, sink, Some(lane))
                        .is_none()
            };
            let free_lane = line.own_lanes().iter().find(is_free);
            let Some(&lane) = free_lane.filter(|_| line.has_unloaded()) else {
                asleep.push(line.number);
                continue;
            };
            // A key that waits for each confirm needs few messages at hand, and one in a burst many.
            let is_in_burst = world.unanswered(lane) > 1;
            let quota = if is_in_burst {
                share
            } else {
                share.min(self.limits.window() / 8).max(least)
            };
            if self.plan_line(line, quota, &mut budget, plan) {
                last_served = line.number;
            }
        }
        self.last_served = last_served;
        for number in asleep {
            self.awake.remove(&number);
            let line = self.line(number);
            if line.has_unloaded() && !line.is_parked(world) {
                self.covered.insert(number);
            }
        }
    }

    /// Adds a line's next chunks, once a quarter of its quota is free. Returns whether it did.
    fn plan_line(&self, line: &Line, quota: Usage, budget: &mut Usage, plan: &mut Plan) -> bool {
        let low_mark = quota.saturating_sub((quota / 4).max(self.limits.chunk()));
        let has_room =
            line.loaded.messages <= low_mark.messages && line.loaded.bytes <= low_mark.bytes;
        if !has_room || !Usage::default().is_below(*budget) {
            return false;
        }
        if line.next == line.saved_end {
            plan.awaiting_save.push(line.number);
            return false;
        }
        let room = quota
            .saturating_sub(line.loaded)
            .min(*budget)
            .min(line.stored);
        let per_chunk = line.stored.messages / (line.end - line.next) as usize;
        plan.wanted.push(WantedChunks {
            from: ChunkId {
                line: line.number,
                number: line.next,
            },
            chunks: room.messages / per_chunk.max(1) + 1,
            messages: room.messages,
            bytes: room.bytes,
        });
        let at_least_a_chunk = Usage {
            messages: per_chunk,
            bytes: line.largest_chunk,
        };
        *budget = budget.saturating_sub(room.max(at_least_a_chunk));
        true
    }
}

/// Holding back the source.
impl Spool {
    /// Takes note that the source has added to this line.
    ///
    /// A line would never end if new messages always reached it before its last ones are saved and loaded. So
    /// the source waits for that moment, once all else of the line is loaded. It also waits at the limit.
    pub(crate) fn source_has_added(&mut self, number: LineNumber, world: &impl Readiness) {
        let line = self.line(number);
        let is_ending = line.next == line.saved_end
            && number >= self.floor(line.sink)
            && line.is_flowing()
            && world.is_connected(line.sink)
            && !line.own_lanes().iter().any(|&lane| world.has_letters(lane));
        if is_ending || self.is_full() {
            self.awaited = Some(number);
        }
    }

    pub(crate) fn holds_source_back(&self) -> bool {
        self.awaited.is_some()
    }

    /// Whether the source waits because nothing more may be spooled.
    pub(crate) fn is_blocking(&self) -> bool {
        self.is_full() && (self.limits.max_spool_bytes > 0 || self.awaited.is_some())
    }
}

/// What is in memory.
impl Spool {
    /// Counts a fetched chunk as loaded. Returns those of its messages that are to be sent.
    pub(crate) fn take_chunk(&mut self, chunk: &Chunk) -> Mask {
        let line = self.line_mut(chunk.id.line);
        let size = Usage {
            messages: chunk.messages.len(),
            bytes: chunk.bytes as usize,
        };
        let size = size.min(line.stored);
        line.stored -= size;
        line.next = chunk.id.number + 1;
        let kept = line.kept.remove(&chunk.id.number).unwrap_or_default();
        self.bytes -= size.bytes as u64;
        chunk.pending & !kept
    }

    /// Ends a line's part in a fetch. If it got no chunk, all that were saved are gone.
    pub(crate) fn finish_fetch(&mut self, wanted: &WantedChunks) {
        let number = wanted.from.line;
        let line = self.lines.get_mut(&number).expect("it had unloaded chunks");
        if line.next == wanted.from.number {
            line.next = line.saved_end;
        }
        line.kept.retain(|&chunk, _| chunk >= line.next);
        if !line.has_unloaded() {
            self.bytes -= std::mem::take(&mut line.stored).bytes as u64;
            self.stale.remove(&number);
        }
        if let Members::Many(set) = &mut line.members {
            set.forget_before(line.next, &mut self.filters);
        }
        let has_ended = !line.has_unloaded();
        if self.awaited == Some(number) && (has_ended || !self.is_full()) {
            self.awaited = None;
        }
        self.has_news = true;
        self.remove_if_finished(number);
    }

    pub(crate) fn load(&mut self, message: Loaded) -> LoadedId {
        let usage = Usage::one(message.bytes);
        let line = self.line_mut(message.place.chunk.line);
        line.loaded += usage;
        let budget = (line.sink, line.is_shared());
        *self.budgets.entry(budget).or_default() += usage;
        self.loaded.insert(message)
    }

    /// Counts a message that was just appended as loaded, because the broker has it.
    pub(crate) fn keep(&mut self, message: Loaded) -> LoadedId {
        let Place { chunk, bit } = message.place;
        *self
            .line_mut(chunk.line)
            .kept
            .entry(chunk.number)
            .or_default() |= bit;
        self.load(message)
    }

    pub(crate) fn loaded(&self, id: LoadedId) -> &Loaded {
        &self.loaded[id]
    }

    pub(crate) fn line_of(&self, id: LoadedId) -> &Line {
        self.line(self.loaded[id].place.chunk.line)
    }

    pub(crate) fn loaded_usage(&self) -> Usage {
        let budgets = self.budgets.values();
        budgets.fold(Usage::default(), |sum, &usage| sum + usage)
    }

    pub(crate) fn handle_confirm(&mut self, id: LoadedId) {
        let line = self.line_mut(self.loaded[id].place.chunk.line);
        line.confirmed_in_a_row = line.confirmed_in_a_row.saturating_add(1);
    }

    pub(crate) fn handle_nack(&mut self, id: LoadedId, destination: DestinationId) {
        let line = self.line_mut(self.loaded[id].place.chunk.line);
        if line.is_for(Cause::Refused(Some(destination))) {
            line.confirmed_in_a_row = 0;
        }
    }

    /// Settles a message for one route. After its last, the next save takes it out of its chunk, and it is returned.
    pub(crate) fn finish(&mut self, id: LoadedId) -> Option<Loaded> {
        self.loaded[id].unfinished -= 1;
        if self.loaded[id].unfinished > 0 {
            return None;
        }
        let message = self.loaded.remove(id);
        let Place { chunk, bit } = message.place;
        *self.unsaved_removals.entry(chunk).or_default() |= bit;
        let usage = Usage::one(message.bytes);
        let line = self.line_mut(chunk.line);
        line.loaded -= usage;
        line.sorting.has_progressed |= !line.sorting.is_under_way;
        let budget = (line.sink, line.is_shared());
        *self.budgets.entry(budget).or_default() -= usage;
        self.has_news = true;
        Some(message)
    }
}
