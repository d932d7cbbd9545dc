//! Messages that are free to be sent, and those that the broker has nacked.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::Duration,
};

use postrider_event::{Message, Sink, Ticket};

use super::{Time, stubborn::Stubborn};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// After this many, a message waits for its turn to probe the broker.
const QUICK_RETRIES: u32 = 4;

#[derive(Default)]
pub(super) struct Outgoing {
    amqp: VecDeque<Ticket>,
    /// Each with the number of the save that must be durable first.
    stream: VecDeque<(Ticket, u64)>,
    stream_needs_save: u64,
    /// By time, and then in the order that they were nacked.
    nacked: BinaryHeap<Reverse<(Time, u64, Ticket)>>,
    nacks: u64,
    stubborn: Stubborn,
    unconfirmed_amqp: usize,
    unconfirmed_stream: usize,
    /// Messages that were nacked and have had no other answer since.
    refused: usize,
    refused_since: Option<Time>,
}

impl Outgoing {
    pub(super) fn push(&mut self, ticket: Ticket, sink: Sink) {
        match sink {
            Sink::Amqp => self.amqp.push_back(ticket),
            Sink::Stream => self.stream.push_back((ticket, self.stream_needs_save)),
        }
    }

    pub(super) fn hold_streams_until(&mut self, save: u64) {
        self.stream_needs_save = save;
    }

    pub(super) fn next(
        &mut self,
        now: Time,
        may_send_new: bool,
        saves_done: u64,
    ) -> Option<Ticket> {
        if let Some((ticket, _)) = self.stream.pop_front_if(|(_, save)| *save <= saves_done) {
            self.unconfirmed_stream += 1;
            return Some(ticket);
        }
        let ticket = if self.quick_retry_due().is_some_and(|due| due <= now) {
            self.nacked.pop().map(|Reverse((_, _, ticket))| ticket)
        } else {
            self.stubborn
                .pop(now)
                .or_else(|| self.amqp.pop_front_if(|_| may_send_new))
        };
        self.unconfirmed_amqp += usize::from(ticket.is_some());
        ticket
    }

    pub(super) fn answered(&mut self, sink: Sink) {
        match sink {
            Sink::Amqp => self.unconfirmed_amqp -= 1,
            Sink::Stream => self.unconfirmed_stream -= 1,
        }
    }

    /// Only AMQP nacks: the stream sink must retry by itself, to keep its order.
    pub(super) fn retry(
        &mut self,
        ticket: Ticket,
        message: &Message,
        refusals_before: u32,
        now: Time,
    ) {
        if refusals_before == 0 {
            self.refused += 1;
            self.refused_since.get_or_insert(now);
        }
        if refusals_before >= QUICK_RETRIES {
            return self.stubborn.push(ticket, message);
        }
        self.nacks += 1;
        self.nacked.push(Reverse((
            now + FIRST_PAUSE * (1 << refusals_before),
            self.nacks,
            ticket,
        )));
    }

    pub(super) fn refusal_ended(&mut self, now: Time) {
        self.refused -= 1;
        self.stubborn.one_got_through();
        self.refused_since = (self.refused > 0).then_some(now);
    }

    pub(super) fn refused_since(&self) -> Option<Time> {
        self.refused_since
    }

    fn quick_retry_due(&self) -> Option<Time> {
        self.nacked.peek().map(|Reverse((due, _, _))| *due)
    }

    pub(super) fn next_retry(&self) -> Option<Time> {
        self.quick_retry_due()
            .into_iter()
            .chain(self.stubborn.due())
            .min()
    }

    /// Counts nacked messages too, since they are sent again whatever the limit.
    pub(super) fn unconfirmed_amqp(&self) -> usize {
        self.unconfirmed_amqp + self.nacked.len() + self.stubborn.count()
    }

    pub(super) fn awaits_answer(&self, sink: Sink) -> bool {
        match sink {
            Sink::Amqp => self.unconfirmed_amqp > 0,
            Sink::Stream => self.unconfirmed_stream > 0,
        }
    }

    pub(super) fn unconfirmed(&self) -> usize {
        self.unconfirmed_amqp + self.unconfirmed_stream
    }
}
