//! Messages that their keys have let go, until they are handed to a sink.

use std::collections::VecDeque;

use postrider_event::{DestinationId, Discipline, Ticket};

use crate::{limits::Time, ramp::Ramp, refused::Refused, unsaved::SaveNumber};

pub(crate) struct Outgoing {
    /// Those whose destination drops repeats, each with the save that must be durable first.
    fifo: VecDeque<(Ticket, SaveNumber)>,
    fifo_needs_save: SaveNumber,
    /// All others.
    repeatable: VecDeque<(Ticket, Discipline)>,
    repeatable_unanswered: usize,
    ramp: Ramp,
    /// When the ramp lets the next of those go, if it is holding that back.
    next_step: Option<Time>,
    /// Whether nothing more may be sent before an answer or a save.
    is_at_limit: bool,
    pub refused: Refused,
}

impl Outgoing {
    /// A burst begins with this many messages.
    pub(crate) fn new(first_limit: usize) -> Self {
        Self {
            fifo: VecDeque::new(),
            fifo_needs_save: 0,
            repeatable: VecDeque::new(),
            repeatable_unanswered: 0,
            ramp: Ramp::new(first_limit),
            next_step: None,
            is_at_limit: false,
            refused: Refused::default(),
        }
    }

    pub(crate) fn push(&mut self, ticket: Ticket, discipline: Discipline) {
        match discipline {
            Discipline::Fifo => self.fifo.push_back((ticket, self.fifo_needs_save)),
            Discipline::OneAtATime | Discipline::Pipelined | Discipline::Burst(_) => {
                self.repeatable.push_back((ticket, discipline))
            }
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
        destination_of: impl Fn(Ticket) -> DestinationId,
    ) -> Option<Ticket> {
        if let Some((ticket, _)) = self.fifo.pop_front_if(|(_, save)| *save <= last_durable) {
            return Some(ticket);
        }
        self.next_step = None;
        self.is_at_limit = self.repeatable_unanswered >= room;
        if self.is_at_limit {
            return None;
        }
        let ticket = self
            .refused
            .pop(now)
            .or_else(|| self.pop_new(now, destination_of))?;
        self.repeatable_unanswered += 1;
        Some(ticket)
    }

    fn pop_new(
        &mut self,
        now: Time,
        destination_of: impl Fn(Ticket) -> DestinationId,
    ) -> Option<Ticket> {
        loop {
            let &(ticket, discipline) = self.repeatable.front()?;
            if let Err(next_step) = self.ramp.admit(self.repeatable_unanswered, now) {
                self.next_step = Some(next_step);
                return None;
            }
            self.repeatable.pop_front();
            // A pipelined message that was held back would be passed by later ones of its key.
            let is_held_back = !self.refused.is_empty()
                && discipline == Discipline::OneAtATime
                && self.refused.hold_back(ticket, destination_of(ticket));
            if !is_held_back {
                return Some(ticket);
            }
        }
    }

    /// When [`Self::pop`] may give another message, even if nothing happens.
    pub(crate) fn next_due(&self) -> Option<Time> {
        let next_try = self.refused.next_due().filter(|_| !self.is_at_limit);
        next_try.into_iter().chain(self.next_step).min()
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

    fn no_destination(_: Ticket) -> DestinationId {
        unreachable!("nothing is refused")
    }

    #[test]
    fn a_fifo_message_waits_for_the_save_of_the_letter_before_it() {
        let mut outgoing = Outgoing::new(10);
        outgoing.push(Ticket(1), Discipline::Fifo);
        outgoing.hold_fifo_until(1);
        outgoing.push(Ticket(2), Discipline::Fifo);
        let popped = [0, 0, 1].map(|durable| outgoing.pop(Time::ZERO, 0, durable, no_destination));
        assert_eq!(popped, [Some(Ticket(1)), None, Some(Ticket(2))]);
    }

    #[test]
    fn no_more_is_sent_than_a_crash_may_repeat() {
        let mut outgoing = Outgoing::new(10);
        outgoing.push(Ticket(1), Discipline::Pipelined);
        outgoing.push(Ticket(2), Discipline::Pipelined);
        assert_eq!(
            [(); 2].map(|()| outgoing.pop(Time::ZERO, 1, 0, no_destination)),
            [Some(Ticket(1)), None]
        );
        outgoing.answered(Discipline::Pipelined);
        assert_eq!(
            outgoing.pop(Time::ZERO, 1, 0, no_destination),
            Some(Ticket(2))
        );
    }
}
