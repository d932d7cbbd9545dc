//! Every decision about order, retries, parking and the watermark. It has no sockets and no clock:
//! `handle_*` takes input, `poll_*` yields work, and time is an argument.
//!
//! ```text
//!  events ─▶ ledger ─▶ lanes ──▶ outgoing ─▶ publish
//!              ▲         │ ▲        ▲           │
//!              │    park ▼ │ gate   │           ▼
//!   save ◀─ unsaved ◀── holds ─▶ replays ◀── outcomes
//! ```
//!
//! Why nothing is lost: an event leaves the ledger only when each of its messages is confirmed or is
//! among the unsaved letters, and a save takes the ledger's progress and those letters together.
//!
//! Why a key keeps its order: a message leaves its lane only from the front, only while nothing of
//! that lane could still fail before it, and only while no letter holds the lane. Letters join their
//! lane's chain in that same order, and leave it from the front, one at a time.

mod holds;
mod lanes;
mod ledger;
mod numbering;
mod outgoing;
mod replays;
#[cfg(test)]
mod simulation;
mod stubborn;
mod unsaved;
mod verdict;

use std::{sync::Arc, time::Duration};

use postrider_event::{
    Dispatch, Failure, Hold, LetterId, Lsn, Outcome, Position, Progress, Publish, Reason, Record,
    Save, Sink, Ticket, Unroutable,
};
use serde::Serialize;
use slab::Slab;

pub(crate) use self::numbering::Numbering;
use self::{
    holds::Holds, lanes::Lanes, ledger::Ledger, outgoing::Outgoing, replays::Replays,
    unsaved::Unsaved,
};

/// The time since some fixed moment.
pub(crate) type Time = Duration;

/// The bounds that the relay keeps.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limits {
    /// How many messages may be read and not yet settled. A crash repeats at most 1.5 times this.
    pub window_events: usize,
    /// How many bytes of rows and messages may be in memory.
    pub window_bytes: usize,
    /// How often a message is tried before it is `dead`.
    pub max_attempts: u32,
    /// How many dead letters may hold keys. With 0, none does.
    pub max_held: usize,
    /// The pause before the second attempt. It doubles each time.
    pub retry_delay: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            window_events: 4000,
            window_bytes: 8 << 20,
            max_attempts: 10,
            max_held: 100_000,
            retry_delay: Duration::from_secs(1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Owner {
    /// An entry of the ledger, with the event's sequence number if it has one.
    Event(ledger::EntryId, Option<u64>),
    Letter(LetterId),
}

/// One message, from its routing until it is settled.
struct Flight {
    owner: Owner,
    dispatch: Dispatch,
    /// How often the broker has nacked it.
    refusals: u32,
}

/// A message that the broker has confirmed.
pub struct Confirmed {
    /// Its route's place in the config.
    pub route: usize,
    /// The size of its body.
    pub bytes: usize,
    /// When its event committed, unless it is a replay.
    pub committed_at: Option<i64>,
}

/// How full the core is, and what it is waiting for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub messages: usize,
    pub bytes: usize,
    pub unconfirmed: usize,
    pub waiting_on_keys: usize,
    pub oldest_committed_at: Option<i64>,
    /// Since when the broker has nacked messages and confirmed none of those.
    pub refused_since: Option<Time>,
    pub at_max_held: bool,
}

/// The state of one leader's events, from when they are read until they are settled and saved.
pub struct Core {
    limits: Limits,
    /// Whether saves list the finished records, for `after_publish`.
    reports_finished: bool,
    flights: Slab<Flight>,
    ledger: Ledger,
    lanes: Lanes,
    holds: Holds,
    replays: Replays,
    outgoing: Outgoing,
    unsaved: Unsaved,
    stopping: bool,
}

impl Core {
    /// Goes on from saved progress, with the keys that stored letters hold.
    pub fn new(limits: Limits, reports_finished: bool, progress: Progress, holds: &[Hold]) -> Self {
        Self {
            limits,
            reports_finished,
            flights: Slab::new(),
            unsaved: Unsaved::default(),
            ledger: Ledger::new(progress),
            lanes: Lanes::default(),
            holds: Holds::new(&limits, holds),
            replays: Replays::default(),
            outgoing: Outgoing::default(),
            stopping: false,
        }
    }

    /// Whether another event may be handed in.
    pub fn has_room(&self) -> bool {
        !self.stopping
            && self.ledger.messages() + self.unsaved.letters() < self.limits.window_events
            && self.ledger.bytes() + self.unsaved.bytes() < self.limits.window_bytes
    }

    /// Whether an earlier leader settled the event at this position.
    pub(crate) fn was_settled(&self, position: Position) -> bool {
        self.ledger.was_settled(position)
    }

    /// Everything before this has been handed in.
    pub(crate) fn frontier(&self) -> Position {
        self.ledger.frontier()
    }

    /// Takes an insert or message that needs no sending.
    pub(crate) fn handle_skipped(&mut self, position: Position, committed_at: i64) {
        self.ledger.pass(position, committed_at);
    }

    /// Takes note that every transaction committed before `lsn` has been handed in.
    pub(crate) fn handle_boundary(&mut self, lsn: Lsn) {
        self.ledger.reach(Position::at(lsn));
    }

    /// Takes an event that was not settled before, and empties `dispatches`. Only `numbered` events
    /// carry their sequence number to streams.
    pub fn handle_event(
        &mut self,
        record: Arc<Record>,
        dispatches: &mut Vec<Dispatch>,
        numbered: bool,
    ) {
        let Some((entry, sequence)) = self.ledger.open(record, dispatches) else {
            return;
        };
        // Failures go last, so that they don't hold the same event's other messages.
        dispatches.sort_by_key(|dispatch| dispatch.message.is_err());
        for dispatch in dispatches.drain(..) {
            let owner = Owner::Event(entry, numbered.then_some(sequence));
            let ticket = Ticket(self.flights.insert(Flight {
                owner,
                dispatch,
                refusals: 0,
            }));
            self.line_up(ticket);
        }
    }

    /// The next message to publish.
    pub fn poll_publish(&mut self, now: Time) -> Option<Publish> {
        if self.stopping {
            return None;
        }
        // What a crash would repeat: sent through AMQP, and not yet saved as settled.
        let exposed = self.outgoing.unconfirmed_amqp() + self.unsaved.confirmed();
        let ticket = self.outgoing.next(
            now,
            exposed < self.limits.window_events * 3 / 2,
            self.unsaved.saves_done(),
        )?;
        let flight = &self.flights[ticket.0];
        let message = flight
            .dispatch
            .message
            .clone()
            .expect("only messages are queued to be sent");
        let sequence = match flight.owner {
            Owner::Event(_, sequence) => sequence,
            Owner::Letter(_) => None,
        };
        let has_key_to_itself =
            flight.dispatch.lane.is_some() && flight.dispatch.route.is_exclusive();
        Some(Publish {
            ticket,
            message,
            sequence,
            has_key_to_itself,
        })
    }

    /// Takes the broker's answer to a publish.
    pub fn handle_outcome(
        &mut self,
        ticket: Ticket,
        outcome: Outcome,
        now: Time,
    ) -> Option<Confirmed> {
        let flight = &mut self.flights[ticket.0];
        let route = &flight.dispatch.route;
        self.outgoing.answered(route.sink);
        if outcome == Outcome::Nacked {
            let message = flight
                .dispatch
                .message
                .as_ref()
                .expect("only messages are sent");
            self.outgoing.retry(ticket, message, flight.refusals, now);
            flight.refusals += 1;
            return None;
        }
        if flight.refusals > 0 {
            self.outgoing.refusal_ended(now);
        }
        let confirmed = (outcome == Outcome::Confirmed).then(|| Confirmed {
            route: route.index,
            bytes: flight
                .dispatch
                .message
                .as_ref()
                .map_or(0, |message| message.body.len()),
            committed_at: match flight.owner {
                Owner::Event(entry, _) => Some(self.ledger.record(entry).committed_at),
                Owner::Letter(_) => None,
            },
        });
        let failure = match outcome {
            Outcome::Failed(Failure {
                reason: Reason::Unroutable,
                ..
            }) if route.unroutable == Unroutable::Drop => None,
            Outcome::Failed(failure) => Some(failure),
            Outcome::Confirmed | Outcome::Nacked => None,
        };
        if failure.is_none() {
            self.unsaved.add_confirmed(route.sink);
        }
        match flight.owner {
            Owner::Event(..) => self.event_answered(ticket, failure),
            Owner::Letter(id) => self.replay_answered(ticket, id, failure),
        }
        confirmed
    }

    /// The next save. There is one at a time. If it fails, it must be tried again or the core be dropped.
    pub fn poll_save(&mut self, now: Time) -> Option<Save> {
        let due = self
            .unsaved
            .due(now, &self.limits, self.ledger.version(), self.stopping)?;
        if due > now {
            return None;
        }
        let save = self
            .unsaved
            .start(self.ledger.progress(), self.ledger.version(), now);
        Some(Save {
            sending: self.replays.sending(),
            ..save
        })
    }

    /// Takes note that the save is durable, with the ids of its letters.
    pub fn handle_saved(&mut self, ids: &[LetterId]) {
        let saved = self.unsaved.finish();
        for (lane, &id) in saved.letter_lanes.into_iter().zip(ids) {
            lane.inspect(|&lane| self.holds.parked_saved(lane, id));
        }
        for (id, lane) in saved.changed {
            self.replays.change_saved(id);
            lane.inspect(|&lane| self.holds.change_saved(lane));
        }
        self.reopen_lanes();
    }

    /// Saves as soon as there is anything to save, however little.
    pub(crate) fn hurry(&mut self) {
        self.unsaved.hurry();
    }

    /// Publishes nothing more, so that what is unconfirmed can be settled and saved.
    pub(crate) fn stop(&mut self) {
        self.stopping = true;
    }

    /// When a `poll_*` may have something new without any other input. Saves and fetches count only
    /// if the database is free for them.
    pub(crate) fn next_deadline(&mut self, now: Time, database_free: bool) -> Option<Time> {
        let save = self
            .unsaved
            .due(now, &self.limits, self.ledger.version(), self.stopping)
            .filter(|_| database_free);
        let fetch = self.fetch_due().filter(|_| database_free);
        let retry = self.outgoing.next_retry().filter(|_| !self.stopping);
        [save, fetch, retry].into_iter().flatten().min()
    }

    /// Whether every outcome and all progress so far is durable.
    pub(crate) fn is_saved(&self) -> bool {
        self.unsaved.is_clean(self.ledger.version())
    }

    /// Whether every event handed in is settled, and no letter is ready to be sent.
    pub(crate) fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.replays.is_idle() && !self.holds.has_released()
    }

    /// Whether this sink has a message that it has yet to answer.
    pub(crate) fn awaits_answer(&self, sink: Sink) -> bool {
        self.outgoing.awaits_answer(sink)
    }

    pub(crate) fn load(&self) -> Load {
        Load {
            messages: self.ledger.messages(),
            bytes: self.ledger.bytes() + self.unsaved.bytes() + self.replays.bytes(),
            unconfirmed: self.outgoing.unconfirmed(),
            waiting_on_keys: self.lanes.waiting(),
            oldest_committed_at: self.ledger.oldest().map(|record| record.committed_at),
            refused_since: self.outgoing.refused_since(),
            at_max_held: self.holds.is_full() && self.lanes.any_gated(),
        }
    }
}
