//! Messages for destinations that the broker has nacked, and when each is tried.
//!
//! A nack from one queue does not undo the delivery to the others, so each try that fails is a repeat for
//! them. A destination that refuses is therefore sent only what it has shown that it takes:
//!
//! - Its messages wait in *lines*, and each try costs its line one credit.
//! - A try that succeeds earns its credit back and a little more, so that the pace rises until the next nack.
//! - A line without credit waits for its turn at the [`Pacer`], which all lines share.
//!
//! New messages have a line of their own. A headers exchange may send them to other queues than those
//! that were nacked, and then they soon earn enough credit to flow freely.

use std::{
    collections::{BTreeSet, VecDeque},
    hash::BuildHasher,
    ops::Bound,
};

use postrider_event::{Message, Ticket};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{limits::Time, pacer::Pacer};

/// What a try costs. One that succeeds earns 1 more, so a run of 16 pays for one nack.
const TRY_COST: u32 = 16;
/// A destination that has recovered pays for this many tries of others. With a routing key for each
/// event, many destinations stand for one queue, and recover together.
const TRIES_PER_RECOVERY: usize = 2;

/// A hash of exchange and routing key. A collision only makes two destinations share their pace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DestinationId(u64);

impl DestinationId {
    pub(crate) fn of(message: &Message) -> Self {
        Self(FxBuildHasher.hash_one((&message.destination, &message.routing_key)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Nacked,
    /// It has yet to be sent for the first time.
    New,
}

type LineId = (DestinationId, Kind);

#[derive(Default)]
struct Line {
    waiting: VecDeque<Ticket>,
    credit: u32,
}

/// A destination that refuses, for as long as any message for it waits or is being tried.
#[derive(Default)]
struct Destination {
    nacked: Line,
    new: Line,
    tries_under_way: usize,
}

impl Destination {
    fn line(&mut self, kind: Kind) -> &mut Line {
        match kind {
            Kind::Nacked => &mut self.nacked,
            Kind::New => &mut self.new,
        }
    }

    fn is_clear(&self) -> bool {
        self.tries_under_way == 0 && self.nacked.waiting.is_empty() && self.new.waiting.is_empty()
    }
}

#[derive(Default)]
pub(crate) struct Refused {
    destinations: FxHashMap<DestinationId, Destination>,
    /// The lines in which messages wait, and those of them that have credit for a try.
    waiting_lines: BTreeSet<LineId>,
    lines_with_credit: BTreeSet<LineId>,
    waiting: usize,
    /// The line that each message under way came from.
    tries: FxHashMap<Ticket, LineId>,
    pacer: Pacer,
    /// The line that had the last turn.
    last_turn: Option<LineId>,
    /// Turns that need not wait for the pacer.
    free_turns: usize,
    since: Option<Time>,
}

impl Refused {
    /// Whether any destination refuses.
    pub(crate) fn is_empty(&self) -> bool {
        self.destinations.is_empty()
    }

    /// How many messages wait here.
    pub(crate) fn len(&self) -> usize {
        self.waiting
    }

    /// Since when messages have been nacked and none of them has got through.
    pub(crate) fn since(&self) -> Option<Time> {
        self.since
    }

    /// Takes a message that has not been sent yet, if its destination refuses. Returns whether it did.
    pub(crate) fn hold_back(&mut self, ticket: Ticket, destination: DestinationId) -> bool {
        let refuses = self.destinations.contains_key(&destination);
        if refuses {
            self.push(ticket, (destination, Kind::New));
        }
        refuses
    }

    pub(crate) fn handle_nack(&mut self, ticket: Ticket, destination: DestinationId, now: Time) {
        self.finish_try(ticket);
        self.since.get_or_insert(now);
        self.pacer.handle_nack(now);
        self.push(ticket, (destination, Kind::Nacked));
    }

    /// Takes any other outcome of any message.
    pub(crate) fn handle_answer(&mut self, ticket: Ticket, now: Time) {
        let Some(line @ (id, kind)) = self.finish_try(ticket) else {
            return;
        };
        self.pacer.handle_success();
        if kind == Kind::Nacked {
            self.since = Some(now);
        }
        self.change_line(line, |line| {
            line.credit = line.credit.saturating_add(TRY_COST + 1);
        });
        if self.destinations[&id].is_clear() {
            self.destinations.remove(&id);
            self.free_turns = (self.free_turns + TRIES_PER_RECOVERY).min(self.waiting_lines.len());
        }
        if self.is_empty() {
            self.since = None;
        }
    }

    /// When [`Self::pop`] next gives a message, unless an outcome comes first.
    pub(crate) fn next_due(&self) -> Option<Time> {
        (self.waiting > 0).then(|| self.pacer.next_turn())
    }

    /// The next message to try.
    pub(crate) fn pop(&mut self, now: Time) -> Option<Ticket> {
        let line @ (id, _) = match self.lines_with_credit.first() {
            Some(&line) => line,
            None => self.take_turn(now)?,
        };
        let ticket = self.change_line(line, |line| {
            line.credit = line.credit.checked_sub(TRY_COST).unwrap_or(line.credit);
            line.waiting.pop_front()
        })?;
        self.waiting -= 1;
        self.tries.insert(ticket, line);
        self.destinations.get_mut(&id)?.tries_under_way += 1;
        Some(ticket)
    }

    /// Lines take turns, so that one full queue does not keep the others from being tried.
    fn take_turn(&mut self, now: Time) -> Option<LineId> {
        let after = self.last_turn.map_or(Bound::Unbounded, Bound::Excluded);
        let later = self.waiting_lines.range((after, Bound::Unbounded));
        let &line = later.chain(&self.waiting_lines).next()?;
        if self.free_turns > 0 {
            self.free_turns -= 1;
        } else if !self.pacer.take_turn(now) {
            return None;
        }
        self.last_turn = Some(line);
        Some(line)
    }

    fn push(&mut self, ticket: Ticket, line: LineId) {
        self.waiting += 1;
        self.change_line(line, |line| line.waiting.push_back(ticket));
    }

    fn finish_try(&mut self, ticket: Ticket) -> Option<LineId> {
        if self.tries.is_empty() {
            return None;
        }
        let line @ (id, _) = self.tries.remove(&ticket)?;
        self.destinations.get_mut(&id)?.tries_under_way -= 1;
        Some(line)
    }

    /// The one way to change a line, which keeps the indexes true.
    fn change_line<T>(&mut self, id: LineId, change: impl FnOnce(&mut Line) -> T) -> T {
        let (destination, kind) = id;
        let line = self.destinations.entry(destination).or_default().line(kind);
        let outcome = change(line);
        let is_waiting = !line.waiting.is_empty();
        for (index, belongs) in [
            (&mut self.waiting_lines, is_waiting),
            (
                &mut self.lines_with_credit,
                is_waiting && line.credit >= TRY_COST,
            ),
        ] {
            if belongs {
                index.insert(id);
            } else {
                index.remove(&id);
            }
        }
        outcome
    }
}

#[cfg(test)]
mod tests;
