//! Messages that their keys have let go, until they are handed to a sink.

use std::collections::VecDeque;

use postrider_event::{BrokerId, DestinationId, Discipline, Ticket};

use crate::{limits::Time, ramp::Ramp, refused::Refused, unsaved::SaveNumber};

/// The messages for one broker that a crash would repeat. Each broker has a limit of its own on them, since one
/// that is down answers none, and must not keep the others from being sent any.
struct Outlet {
    broker: BrokerId,
    /// Those that were refused, and are to be tried now.
    retries: VecDeque<Ticket>,
    new: VecDeque<(Ticket, Discipline)>,
    unanswered: usize,
    ramp: Ramp,
    /// When the ramp lets the next new one go, if it is holding that back.
    next_step: Option<Time>,
}

impl Outlet {
    fn pop_new(
        &mut self,
        now: Time,
        refused: &mut Refused,
        destination_of: impl Fn(Ticket) -> DestinationId,
    ) -> Option<Ticket> {
        loop {
            let &(ticket, discipline) = self.new.front()?;
            if let Err(next_step) = self.ramp.admit(self.unanswered, now) {
                self.next_step = Some(next_step);
                return None;
            }
            self.new.pop_front();
            // A pipelined message that was held back would be passed by later ones of its key.
            let is_held_back = !refused.is_empty()
                && discipline == Discipline::OneAtATime
                && refused.hold_back(ticket, destination_of(ticket));
            if !is_held_back {
                return Some(ticket);
            }
        }
    }
}

/// What there is to know of the message with a ticket.
pub(crate) trait Addresses {
    fn broker(&self, ticket: Ticket) -> BrokerId;
    fn destination(&self, ticket: Ticket) -> DestinationId;
}

pub(crate) struct Outgoing {
    /// Those whose destination drops repeats, each with the save that must be durable first.
    fifo: VecDeque<(Ticket, SaveNumber)>,
    fifo_needs_save: SaveNumber,
    /// All others.
    outlets: Vec<Outlet>,
    first_limit: usize,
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
            outlets: Vec::new(),
            first_limit,
            is_at_limit: false,
            refused: Refused::default(),
        }
    }

    fn outlet(&mut self, broker: BrokerId) -> &mut Outlet {
        let known = self
            .outlets
            .iter()
            .position(|outlet| outlet.broker == broker);
        let place = known.unwrap_or_else(|| {
            self.outlets.push(Outlet {
                broker,
                retries: VecDeque::new(),
                new: VecDeque::new(),
                unanswered: 0,
                ramp: Ramp::new(self.first_limit),
                next_step: None,
            });
            self.outlets.len() - 1
        });
        &mut self.outlets[place]
    }

    pub(crate) fn push(&mut self, ticket: Ticket, broker: BrokerId, discipline: Discipline) {
        match discipline {
            Discipline::Fifo => self.fifo.push_back((ticket, self.fifo_needs_save)),
            Discipline::OneAtATime | Discipline::Pipelined | Discipline::Burst(_) => {
                self.outlet(broker).new.push_back((ticket, discipline))
            }
        }
    }

    /// Makes the [`Discipline::Fifo`] messages that are pushed from now on wait for this save.
    pub(crate) fn hold_fifo_until(&mut self, save: SaveNumber) {
        self.fifo_needs_save = save;
    }

    /// The next message to send. Of each broker, only `room` may be exposed to being repeated by a crash.
    pub(crate) fn pop(
        &mut self,
        now: Time,
        room: usize,
        last_durable: SaveNumber,
        addresses: &impl Addresses,
    ) -> Option<Ticket> {
        if let Some((ticket, _)) = self.fifo.pop_front_if(|(_, save)| *save <= last_durable) {
            return Some(ticket);
        }
        self.is_at_limit = true;
        for outlet in &mut self.outlets {
            outlet.next_step = None;
            self.is_at_limit &= outlet.unanswered >= room;
        }
        if self.is_at_limit {
            return None;
        }
        while let Some(ticket) = self.refused.pop(now) {
            let outlet = self.outlet(addresses.broker(ticket));
            outlet.retries.push_back(ticket);
            if outlet.unanswered < room {
                break;
            }
        }
        let destination_of = |ticket| addresses.destination(ticket);
        let mut with_room = self
            .outlets
            .iter_mut()
            .filter(|outlet| outlet.unanswered < room);
        with_room.find_map(|outlet| {
            let retry = outlet.retries.pop_front();
            let ticket =
                retry.or_else(|| outlet.pop_new(now, &mut self.refused, destination_of))?;
            outlet.unanswered += 1;
            Some(ticket)
        })
    }

    /// When [`Self::pop`] may give another message, even if nothing happens.
    pub(crate) fn next_due(&self) -> Option<Time> {
        let next_try = self.refused.next_due().filter(|_| !self.is_at_limit);
        let next_steps = self.outlets.iter().filter_map(|outlet| outlet.next_step);
        next_steps.chain(next_try).min()
    }

    pub(crate) fn answered(&mut self, broker: BrokerId, discipline: Discipline) {
        if discipline != Discipline::Fifo {
            self.outlet(broker).unanswered -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BROKER: BrokerId = BrokerId::DEFAULT;

    struct NoneRefused;

    impl Addresses for NoneRefused {
        fn broker(&self, _: Ticket) -> BrokerId {
            unreachable!("nothing is refused")
        }

        fn destination(&self, _: Ticket) -> DestinationId {
            unreachable!("nothing is refused")
        }
    }

    #[test]
    fn a_broker_that_answers_nothing_leaves_room_for_another() {
        let mut outgoing = Outgoing::new(10);
        outgoing.push(Ticket(1), BROKER, Discipline::Pipelined);
        outgoing.push(Ticket(2), BROKER, Discipline::Pipelined);
        outgoing.push(
            Ticket(3),
            crate::samples::broker("eu"),
            Discipline::Pipelined,
        );
        assert_eq!(
            [(); 3].map(|()| outgoing.pop(Time::ZERO, 1, 0, &NoneRefused)),
            [Some(Ticket(1)), Some(Ticket(3)), None]
        );
    }

    #[test]
    fn a_fifo_message_waits_for_the_save_of_the_letter_before_it() {
        let mut outgoing = Outgoing::new(10);
        outgoing.push(Ticket(1), BROKER, Discipline::Fifo);
        outgoing.hold_fifo_until(1);
        outgoing.push(Ticket(2), BROKER, Discipline::Fifo);
        let popped = [0, 0, 1].map(|durable| outgoing.pop(Time::ZERO, 0, durable, &NoneRefused));
        assert_eq!(popped, [Some(Ticket(1)), None, Some(Ticket(2))]);
    }

    #[test]
    fn no_more_is_sent_than_a_crash_may_repeat() {
        let mut outgoing = Outgoing::new(10);
        outgoing.push(Ticket(1), BROKER, Discipline::Pipelined);
        outgoing.push(Ticket(2), BROKER, Discipline::Pipelined);
        assert_eq!(
            [(); 2].map(|()| outgoing.pop(Time::ZERO, 1, 0, &NoneRefused)),
            [Some(Ticket(1)), None]
        );
        outgoing.answered(BROKER, Discipline::Pipelined);
        assert_eq!(
            outgoing.pop(Time::ZERO, 1, 0, &NoneRefused),
            Some(Ticket(2))
        );
    }
}
