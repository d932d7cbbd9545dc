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
    ops::Bound,
    time::Duration,
};

use postrider_event::{
    Destination as Address, DestinationId, KEY_HEADER, Message, RoutePolicy, TRACEPARENT_HEADER,
    Ticket,
};
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::{limits::Time, pacer::Pacer};

/// What a try costs. One that succeeds earns 1 more, so a run of 16 pays for one nack.
const TRY_COST: u32 = 16;
/// A destination that has recovered pays for this many tries of others. With a routing key for each
/// event, many destinations stand for one queue, and recover together.
const TRIES_PER_RECOVERY: usize = 2;

/// A destination is remembered for this long after it has refused, since the spool may have more for it.
const LINGER: Duration = Duration::from_secs(1);
/// With more destinations than this, each is forgotten as soon as nothing waits for it.
const MOST_LINGERING: usize = 256;
/// A nack leaves a line credit for at most this many tries.
const TRIES_AFTER_NACK: u32 = 16;
/// The relay's own headers, which differ from event to event and which no binding is likely to name.
const OWN_HEADERS: [&str; 4] = [
    KEY_HEADER,
    "event-position",
    "causation-id",
    TRACEPARENT_HEADER,
];

/// Hashes the broker, and what it routes a message by. A collision only makes two destinations share their pace.
pub(crate) fn destination_of(message: &Message, route: &RoutePolicy) -> DestinationId {
    let mut hash = xxh3_64(message.routing_key.as_bytes()) ^ route.sink.broker.salt();
    if let Address::Exchange(name) = &message.destination {
        hash = xxh3_64_with_seed(name.as_bytes(), hash);
    }
    let headers = message.headers.iter().filter(|_| route.routes_by_headers);
    for (name, value) in headers.filter(|(name, _)| !OWN_HEADERS.contains(&&**name)) {
        hash = xxh3_64_with_seed(format!("{name}={value:?}").as_bytes(), hash);
    }
    DestinationId(hash)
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

/// A destination that refuses, for as long as any message for it waits or is being tried, and a little longer.
#[derive(Default)]
struct Destination {
    nacked: Line,
    new: Line,
    tries_under_way: usize,
    last_refusal: Time,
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
    last_sweep: Time,
}

impl Refused {
    /// Whether any destination refuses.
    pub(crate) fn is_empty(&self) -> bool {
        self.destinations.is_empty()
    }

    /// Since when messages have been nacked and none of them has got through.
    pub(crate) fn since(&self) -> Option<Time> {
        self.since
    }

    /// Takes a message that has not been sent yet, if its destination refuses. Returns whether it did.
    pub(crate) fn hold_back(&mut self, ticket: Ticket, destination: DestinationId) -> bool {
        let refuses = self.knows(destination);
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
        self.destinations
            .entry(destination)
            .or_default()
            .last_refusal = now;
        for kind in [Kind::Nacked, Kind::New] {
            self.change_line((destination, kind), |line| {
                line.credit = line.credit.min(TRIES_AFTER_NACK * TRY_COST);
            });
        }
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
            self.forget_if_many(id);
            self.free_turns = (self.free_turns + TRIES_PER_RECOVERY).min(self.waiting_lines.len());
        }
        if self.waiting == 0 && self.tries.is_empty() {
            self.since = None;
        }
    }

    fn forget_if_many(&mut self, id: DestinationId) {
        if self.destinations.len() > MOST_LINGERING && self.destinations[&id].is_clear() {
            self.destinations.remove(&id);
        }
    }

    fn forget_recovered(&mut self, now: Time) {
        if self.is_empty() || now < self.last_sweep + LINGER / 4 {
            return;
        }
        self.last_sweep = now;
        self.destinations
            .retain(|_, known| !known.is_clear() || now < known.last_refusal + LINGER);
        if self.is_empty() {
            self.since = None;
        }
    }

    /// Whether the destination has refused a message lately.
    pub(crate) fn knows(&self, id: DestinationId) -> bool {
        self.destinations.contains_key(&id)
    }

    /// Whether a message that the destination has refused is still to get through.
    pub(crate) fn is_refusing(&self, id: DestinationId) -> bool {
        self.destinations
            .get(&id)
            .is_some_and(|known| !known.is_clear())
    }

    /// The messages that wait here, with their destinations.
    pub(crate) fn waiting(&self) -> FxHashMap<Ticket, DestinationId> {
        let mut all = FxHashMap::default();
        for (&id, known) in &self.destinations {
            let tickets = known.nacked.waiting.iter().chain(&known.new.waiting);
            all.extend(tickets.map(|&ticket| (ticket, id)));
        }
        all
    }

    /// The messages that were nacked and are being tried again, with their destinations.
    pub(crate) fn retried(&self) -> impl Iterator<Item = (Ticket, DestinationId)> {
        let retries = self
            .tries
            .iter()
            .filter(|(_, (_, kind))| *kind == Kind::Nacked);
        retries.map(|(&ticket, &(id, _))| (ticket, id))
    }

    /// Gives up those of these messages that wait here.
    pub(crate) fn withdraw(&mut self, tickets: &FxHashSet<Ticket>, now: Time) {
        for line @ (id, _) in self.waiting_lines.clone() {
            let count = self.change_line(line, |line| {
                let before = line.waiting.len();
                line.waiting.retain(|ticket| !tickets.contains(ticket));
                before - line.waiting.len()
            });
            if count > 0 {
                self.waiting -= count;
                self.destinations.entry(id).or_default().last_refusal = now;
                self.forget_if_many(id);
            }
        }
    }

    /// When [`Self::pop`] next gives a message, unless an outcome comes first.
    pub(crate) fn next_due(&self) -> Option<Time> {
        (self.waiting > 0).then(|| self.pacer.next_turn())
    }

    /// The next message to try.
    pub(crate) fn pop(&mut self, now: Time) -> Option<Ticket> {
        self.forget_recovered(now);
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
