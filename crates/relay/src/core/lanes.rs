//! Key order for events from the WAL: when each message may be sent, must wait, or is parked.
//!
//! AMQP messages wait per key, so that other keys pass. Stream messages all wait in one line, since a
//! stream drops any message that a later one has overtaken.

use std::collections::VecDeque;

use postrider_event::{Failure, KeyId, NewLetter, Sink, Ticket, Verdict};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Core, Owner, holds::Gate, verdict};

#[derive(Default)]
struct LaneState {
    waiting: VecDeque<Ticket>,
    /// Messages that have left the lane to be sent, and are not yet settled.
    sending: u32,
    /// Whether one of those must be settled before the next leaves.
    exclusive: bool,
}

#[derive(Default)]
pub(super) struct Lanes {
    states: FxHashMap<KeyId, LaneState>,
    stream_line: VecDeque<Ticket>,
    /// Lanes that wait for letters rather than for the broker.
    gated: FxHashSet<KeyId>,
    waiting: usize,
}

impl Lanes {
    pub(super) fn waiting(&self) -> usize {
        self.waiting
    }

    pub(super) fn any_gated(&self) -> bool {
        !self.gated.is_empty()
    }
}

enum Step {
    Send { exclusive: bool },
    Park(Verdict),
    AwaitBroker,
    AwaitLetters(KeyId),
}

impl Core {
    /// Puts a new message at the back of its line.
    pub(super) fn line_up(&mut self, ticket: Ticket) {
        let dispatch = &self.flights[ticket.0].dispatch;
        let (sink, lane) = (dispatch.route.sink, dispatch.lane);
        let is_first = match (sink, lane) {
            (Sink::Stream, _) => self.lanes.stream_line.is_empty(),
            (Sink::Amqp, lane) => lane
                .and_then(|lane| self.lanes.states.get(&lane))
                .is_none_or(|state| state.waiting.is_empty()),
        };
        if !(is_first && self.try_to_leave(ticket)) {
            self.line(sink, lane).push_back(ticket);
            self.lanes.waiting += 1;
        }
    }

    fn line(&mut self, sink: Sink, lane: Option<KeyId>) -> &mut VecDeque<Ticket> {
        match (sink, lane) {
            (Sink::Stream, _) => &mut self.lanes.stream_line,
            (Sink::Amqp, Some(lane)) => &mut self.lanes.states.entry(lane).or_default().waiting,
            (Sink::Amqp, None) => unreachable!("an AMQP message without a key never waits"),
        }
    }

    fn next_step(&self, ticket: Ticket) -> Step {
        let dispatch = &self.flights[ticket.0].dispatch;
        let holds = dispatch.lane.filter(|_| self.limits.max_held > 0);
        let verdict = match (
            dispatch.lane.map(|lane| (lane, self.holds.gate(lane))),
            &dispatch.message,
        ) {
            (Some((lane, Gate::Draining)), _) => return Step::AwaitLetters(lane),
            (Some((lane, Gate::Closed)), _) => Some(verdict::held(lane)),
            (_, Err(failure)) => Some(verdict::after_failure(
                failure.clone(),
                &dispatch.route,
                0,
                holds,
                &self.limits,
            )),
            (_, Ok(_)) => None,
        };
        let state = dispatch.lane.and_then(|lane| self.lanes.states.get(&lane));
        let (busy, taken) =
            state.map_or((false, false), |state| (state.sending > 0, state.exclusive));
        let exclusive = dispatch.route.is_exclusive();
        match verdict {
            // After a crash, an unsettled earlier message would find its key held by a later one.
            Some(_) if busy => Step::AwaitBroker,
            Some(Verdict {
                holds: Some(lane), ..
            }) if self.holds.is_full() => Step::AwaitLetters(lane),
            Some(verdict) => Step::Park(verdict),
            None if busy && (exclusive || taken) => Step::AwaitBroker,
            None => Step::Send { exclusive },
        }
    }

    /// Sends or parks the message at the front of a line. Returns false if it must wait.
    fn try_to_leave(&mut self, ticket: Ticket) -> bool {
        match self.next_step(ticket) {
            Step::AwaitBroker => return false,
            Step::AwaitLetters(lane) => {
                self.lanes.gated.insert(lane);
                return false;
            }
            Step::Send { exclusive } => {
                let dispatch = &self.flights[ticket.0].dispatch;
                if let Some(lane) = dispatch.lane {
                    let state = self.lanes.states.entry(lane).or_default();
                    (state.sending, state.exclusive) = (state.sending + 1, exclusive);
                }
                self.outgoing.push(ticket, dispatch.route.sink);
            }
            Step::Park(verdict) => self.settle(ticket, Some(verdict)),
        }
        true
    }

    fn settle(&mut self, ticket: Ticket, parked: Option<Verdict>) {
        let flight = self.flights.remove(ticket.0);
        let Owner::Event(entry, _) = flight.owner else {
            unreachable!("replays don't pass through lanes")
        };
        let route = &flight.dispatch.route;
        if let Some(verdict) = parked {
            if route.sink == Sink::Stream {
                // If this were forgotten in a crash, it might be sent after all, behind a higher id.
                self.outgoing.hold_streams_until(self.unsaved.next_save());
            }
            self.holds.park(&verdict);
            let (record, other_routes) = (
                self.ledger.record(entry).clone(),
                self.ledger.other_routes(entry, &route.id),
            );
            self.unsaved.add_letter(NewLetter {
                record,
                route: route.id.clone(),
                other_routes,
                verdict,
            });
        }
        if let Some(record) = self
            .ledger
            .settle(entry, &route.id)
            .filter(|_| self.reports_finished)
        {
            self.unsaved.add_finished(record);
        }
    }

    /// Takes the final answer to a message that was sent.
    pub(super) fn event_answered(&mut self, ticket: Ticket, failure: Option<Failure>) {
        let flight = &mut self.flights[ticket.0];
        let (sink, lane) = (flight.dispatch.route.sink, flight.dispatch.lane);
        if let Some(state) = lane.and_then(|lane| self.lanes.states.get_mut(&lane)) {
            state.sending -= 1;
        }
        match failure {
            None => self.settle(ticket, None),
            Some(failure) => {
                flight.dispatch.message = Err(failure);
                self.put_back(ticket, sink, lane);
            }
        }
        self.advance(sink, lane);
    }

    /// Returns a failed message to its place in line, from where it is parked like any other.
    fn put_back(&mut self, ticket: Ticket, sink: Sink, lane: Option<KeyId>) {
        let Some(state) = lane
            .filter(|_| sink == Sink::Amqp)
            .and_then(|lane| self.lanes.states.get_mut(&lane))
        else {
            return self.line_up(ticket);
        };
        let entry = |ticket: &Ticket| match self.flights[ticket.0].owner {
            Owner::Event(entry, _) => entry,
            Owner::Letter(_) => unreachable!("replays don't pass through lanes"),
        };
        // Behind its own event's other messages, which it must not hold.
        let place = state
            .waiting
            .partition_point(|other| entry(other) <= entry(&ticket));
        state.waiting.insert(place, ticket);
        self.lanes.waiting += 1;
    }

    /// Lets messages leave a line until one must wait.
    fn advance(&mut self, sink: Sink, lane: Option<KeyId>) {
        if sink == Sink::Stream || lane.is_some() {
            while let Some(&ticket) = self.line(sink, lane).front()
                && self.try_to_leave(ticket)
            {
                self.line(sink, lane).pop_front();
                self.lanes.waiting -= 1;
            }
        }
        if let Some(lane) = lane
            && self
                .lanes
                .states
                .get(&lane)
                .is_some_and(|state| state.sending == 0 && state.waiting.is_empty())
        {
            self.lanes.states.remove(&lane);
        }
    }

    /// Looks again at the lanes that waited for letters.
    pub(super) fn reopen_lanes(&mut self) {
        for lane in std::mem::take(&mut self.lanes.gated) {
            self.advance(Sink::Amqp, Some(lane));
        }
        self.advance(Sink::Stream, None);
    }
}
