//! A model of the stream sink, which sends in order and sends again all that is unconfirmed.

use std::collections::VecDeque;

use postrider_event::{Outcome, Publish, StreamAhead, Ticket};

use crate::{amqp_sink::Activity, audit::Queues, broker::Producer, label::Label, world::World};

pub(crate) struct StreamSink {
    epoch: u32,
    producer: Producer,
    /// Until the first connection, the highest publishing id that the leader can account for.
    known_until: Option<u64>,
    unconfirmed: VecDeque<Publish>,
    /// How many at the front have reached the broker on this connection.
    received: usize,
    outcomes: Vec<(Ticket, Outcome)>,
}

impl StreamSink {
    pub(crate) fn new(epoch: u32, producer: Producer, known_until: u64) -> Self {
        Self {
            epoch,
            producer,
            known_until: Some(known_until),
            unconfirmed: VecDeque::new(),
            received: 0,
            outcomes: Vec::new(),
        }
    }

    pub(crate) fn push(&mut self, publish: Publish) {
        self.unconfirmed.push_back(publish);
    }

    pub(crate) fn take_outcomes(&mut self) -> Vec<(Ticket, Outcome)> {
        std::mem::take(&mut self.outcomes)
    }

    pub(crate) fn connect(&mut self, world: &World) -> Result<(), StreamAhead> {
        let last_id = world.broker.last_id(self.producer);
        if self.known_until.is_some_and(|known| last_id > known) {
            return Err(StreamAhead::At(last_id));
        }
        self.known_until = None;
        Ok(())
    }

    pub(crate) fn reach_broker(&mut self, world: &mut World) -> Activity {
        let Some(publish) = self.unconfirmed.get(self.received) else {
            return Activity::None;
        };
        self.received += 1;
        let label = Label::of(&publish.message);
        if !world
            .broker
            .append(self.producer, label.target, publish.sequence)
        {
            world.trace(format_args!("broker: drops {label} as a repeat"));
            return Activity::Some;
        }
        world.arrive(label, Queues::All, self.epoch);
        Activity::Arrival(label)
    }

    pub(crate) fn hear(&mut self) -> Activity {
        if self.received == 0 {
            return Activity::None;
        }
        self.received -= 1;
        let publish = self.unconfirmed.pop_front().expect("it was received");
        self.outcomes.push((publish.ticket, Outcome::Confirmed));
        Activity::Some
    }

    /// Only a message without a publishing id may be repeated.
    pub(crate) fn disconnect(&mut self, world: &mut World) {
        for publish in self.unconfirmed.range(..self.received) {
            let label = Label::of(&publish.message);
            if publish.sequence.is_none() {
                world.audit.allow_repeat(label.event, label.target);
            }
        }
        self.received = 0;
    }
}
