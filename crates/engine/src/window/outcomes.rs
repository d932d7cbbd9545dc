//! Hands messages to the sinks, and takes their outcomes.

use postrider_event::{
    Delivered, Discipline, Dispatch, Failure, LetterState, NewLetter, Outcome, Publish, Reason,
    Sink, Ticket, Unroutable, Verdict,
};

use super::{Confirmed, Window};
use crate::{
    flight::{Flight, Origin},
    ledger::{self},
    letter_line::WaitsFor,
    notes::Happening,
    refused::DestinationId,
};

impl Window {
    /// The next message to publish, and its sink.
    pub(crate) fn poll_publish(&mut self) -> Option<(Sink, Publish)> {
        let room = self
            .limits
            .repeatable()
            .saturating_sub(self.unsaved.repeatable());
        let destination_of = |ticket: Ticket| DestinationId::of(self.flights[ticket.0].message());
        let ticket =
            self.outgoing
                .pop(self.now, room, self.unsaved.last_durable(), destination_of)?;
        self.note(Happening::Sent, ticket);
        let flight = &self.flights[ticket.0];
        let dispatch = &flight.dispatch;
        let publish = Publish {
            ticket,
            message: flight.message().clone(),
            sequence: match flight.origin {
                Origin::Live { sequence, .. } => sequence,
                Origin::Replay(_) => None,
            },
            has_key_to_itself: dispatch.key.is_some()
                && dispatch.route.discipline() == Discipline::OneAtATime,
        };
        Some((dispatch.route.sink, publish))
    }

    pub(crate) fn sink_of(&self, ticket: Ticket) -> Sink {
        self.flights[ticket.0].dispatch.route.sink
    }

    pub(crate) fn take_outcome(&mut self, ticket: Ticket, outcome: Outcome) -> Option<Confirmed> {
        let flight = &self.flights[ticket.0];
        let route = &flight.dispatch.route;
        let message = flight.message();
        self.outgoing.answered(route.discipline());
        let refused = &mut self.outgoing.refused;
        if outcome == Outcome::Nacked {
            refused.handle_nack(ticket, DestinationId::of(message), self.now);
            self.note(Happening::Nacked, ticket);
            return None;
        }
        refused.handle_answer(ticket, self.now);
        let line = flight.line;
        let discipline = flight.discipline();
        if let Some(line) = line {
            self.keys.get_mut(line).answered();
        }
        let mut confirmed = None;
        match outcome {
            Outcome::Failed(failure)
                if failure.reason == Reason::Unroutable && route.unroutable == Unroutable::Drop =>
            {
                self.succeed(ticket, Happening::Dropped);
            }
            Outcome::Failed(failure) => self.take_failure(ticket, failure),
            Outcome::Confirmed | Outcome::Nacked => {
                let committed_at = match flight.origin {
                    Origin::Live { entry, .. } => Some(self.ledger.record(entry).committed_at),
                    Origin::Replay(_) => None,
                };
                confirmed = Some(Confirmed {
                    route: route.index,
                    bytes: message.body.len(),
                    committed_at,
                });
                self.succeed(ticket, Happening::Confirmed);
            }
        }
        if let Some(line) = line {
            self.advance(line);
        }
        if discipline == Discipline::Fifo {
            self.advance_fifo_line();
        }
        confirmed
    }

    fn succeed(&mut self, ticket: Ticket, happening: Happening) {
        self.note(happening, ticket);
        let discipline = self.flights[ticket.0].dispatch.route.discipline();
        self.unsaved.add_confirmed(discipline, self.now);
        self.finish(ticket, None);
    }

    /// A live message that has failed goes back to its place in line, and is stored from there like any other.
    fn take_failure(&mut self, ticket: Ticket, failure: Failure) {
        let flight = &self.flights[ticket.0];
        let Origin::Live { entry, .. } = flight.origin else {
            let verdict = self.verdict(flight, failure);
            return self.finish(ticket, Some(verdict));
        };
        let own_line = flight
            .line
            .filter(|_| flight.discipline() != Discipline::Fifo);
        self.flights[ticket.0].dispatch.message = Err(failure);
        let Some(line) = own_line else {
            return self.line_up(ticket);
        };
        // It goes behind its own event's other messages, which it must not hold.
        let comes_first = |other: &Ticket| match self.flights[other.0].origin {
            Origin::Live { entry: other, .. } => other <= entry,
            Origin::Replay(_) => true,
        };
        let waiting = &mut self.keys.get_mut(line).waiting;
        waiting.insert(waiting.partition_point(comes_first), ticket);
        self.waiting += 1;
    }

    /// Ends a message's flight. It has a verdict unless it was delivered.
    pub(super) fn finish(&mut self, ticket: Ticket, verdict: Option<Verdict>) {
        if let Some(verdict) = &verdict {
            self.note(
                Happening::Stored(verdict.state, verdict.failure.reason),
                ticket,
            );
        }
        let Flight {
            origin, dispatch, ..
        } = self.flights.remove(ticket.0);
        match origin {
            Origin::Live { entry, .. } => self.settle(entry, &dispatch, verdict),
            Origin::Replay(id) => self.finish_replay_message(id, &dispatch, verdict),
        }
    }

    fn settle(&mut self, entry: ledger::EntryId, dispatch: &Dispatch, verdict: Option<Verdict>) {
        let route = &dispatch.route;
        if let Some(verdict) = verdict {
            if route.discipline() == Discipline::Fifo {
                // If a crash undid this letter, the message might be sent after all, behind a higher number.
                self.outgoing.hold_fifo_until(self.unsaved.next_number());
            }
            if let Some(key) = verdict.holds {
                let waits_for = if verdict.state == LetterState::Held {
                    WaitsFor::ItsTurn
                } else {
                    WaitsFor::Release
                };
                self.keys
                    .change_letters(key, |letters| letters.push(None, waits_for));
            }
            let letter = NewLetter {
                record: self.ledger.record(entry).clone(),
                route: route.id.clone(),
                other_routes: self.ledger.other_routes(entry, &route.id),
                is_for_one_route: !dispatch.is_unrouted(),
                verdict,
            };
            self.unsaved.add_letter(letter, self.now);
        }
        if let Some(record) = self.ledger.settle(entry, &route.id)
            && self.lists_delivered
        {
            let event = Delivered {
                record,
                has_other_routes: true,
            };
            self.unsaved.add_delivered(event, self.now);
        }
    }
}
