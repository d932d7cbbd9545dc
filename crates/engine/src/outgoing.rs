//! Messages that their keys have let go, until they are handed to a sink.

use std::collections::VecDeque;

use postrider_event::{Discipline, Ticket};

use crate::{limits::Time, refused::Refused, unsaved::SaveNumber};

#[derive(Default)]
pub(crate) struct Outgoing {
    /// Those whose destination drops repeats, each with the save that must be durable first.
    fifo: VecDeque<(Ticket, SaveNumber)>,
    fifo_needs_save: SaveNumber,
    /// All others.
    repeatable: VecDeque<Ticket>,
    repeatable_unanswered: usize,
    pub refused: Refused,
}

impl Outgoing {
    pub(crate) fn push(&mut self, ticket: Ticket, discipline: Discipline) {
        match discipline {
            Discipline::Fifo => self.fifo.push_back((ticket, self.fifo_needs_save)),
            Discipline::OneAtATime | Discipline::Pipelined => self.repeatable.push_back(ticket),
        }
    }

    /// Makes the [`Discipline::Fifo`] messages that are pushed from now on wait for this save.
    pub(crate) fn hold_fifo_until(&mut self, save: SaveNumber) {
        self.fifo_needs_save = save;
    }

    /// The next message to send. Only `room` more may be exposed to being repeated by a crash.
    pub(crate) fn pop(
        &mut self,
        now: Time,
        room: usize,
        last_durable: SaveNumber,
    ) -> Option<Ticket> {
        if let Some((ticket, _)) = self.fifo.pop_front_if(|(_, save)| *save <= last_durable) {
            return Some(ticket);
        }
        // Nacked messages count too, since another queue may have taken them.
        let has_room = self.repeatable_unanswered + self.refused.len() < room;
        let ticket = self
            .refused
            .pop(now)
            .or_else(|| self.repeatable.pop_front_if(|_| has_room))?;
        self.repeatable_unanswered += 1;
        Some(ticket)
    }

    pub(crate) fn answered(&mut self, discipline: Discipline) {
        if discipline != Discipline::Fifo {
            self.repeatable_unanswered -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fifo_message_waits_for_the_save_of_the_letter_before_it() {
        let mut outgoing = Outgoing::default();
        outgoing.push(Ticket(1), Discipline::Fifo);
        outgoing.hold_fifo_until(1);
        outgoing.push(Ticket(2), Discipline::Fifo);
        let popped = [0, 0, 1].map(|durable| outgoing.pop(Time::ZERO, 0, durable));
        assert_eq!(popped, [Some(Ticket(1)), None, Some(Ticket(2))]);
    }

    #[test]
    fn no_more_is_sent_than_a_crash_may_repeat() {
        let mut outgoing = Outgoing::default();
        outgoing.push(Ticket(1), Discipline::Pipelined);
        outgoing.push(Ticket(2), Discipline::Pipelined);
        assert_eq!(
            [(); 2].map(|()| outgoing.pop(Time::ZERO, 1, 0)),
            [Some(Ticket(1)), None]
        );
        outgoing.answered(Discipline::Pipelined);
        assert_eq!(outgoing.pop(Time::ZERO, 1, 0), Some(Ticket(2)));
    }
}
