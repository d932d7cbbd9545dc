//! Messages that the broker keeps refusing. Each try is a repeat for their other queues, so few are made
//! until one gets through. Destinations take turns, so that one full queue does not delay the others.

use std::{
    collections::{BTreeMap, VecDeque},
    hash::BuildHasher,
    time::Duration,
};

use postrider_event::{Message, Ticket};

use super::Time;

const PROBE_PAUSE: Duration = Duration::from_millis(100);
/// How many may follow each one that gets through.
const FOLLOWERS: usize = 16;

#[derive(Default)]
pub(super) struct Stubborn {
    /// By a hash of exchange and routing key.
    waiting: BTreeMap<u32, VecDeque<Ticket>>,
    count: usize,
    next_turn: u32,
    next_probe: Time,
    /// How many may go without waiting for `next_probe`.
    credit: usize,
}

impl Stubborn {
    pub(super) fn push(&mut self, ticket: Ticket, message: &Message) {
        let destination =
            rustc_hash::FxBuildHasher.hash_one((&message.destination, &message.routing_key));
        self.waiting
            .entry(destination as u32)
            .or_default()
            .push_back(ticket);
        self.count += 1;
    }

    pub(super) fn count(&self) -> usize {
        self.count
    }

    pub(super) fn due(&self) -> Option<Time> {
        (self.count > 0).then_some(if self.credit > 0 {
            Time::ZERO
        } else {
            self.next_probe
        })
    }

    pub(super) fn pop(&mut self, now: Time) -> Option<Ticket> {
        self.due().filter(|&due| due <= now)?;
        let turn = *self
            .waiting
            .range(self.next_turn..)
            .chain(&self.waiting)
            .next()?
            .0;
        let mut line = self.waiting.remove(&turn)?;
        let ticket = line.pop_front();
        self.waiting
            .extend((!line.is_empty()).then_some((turn, line)));
        (self.count, self.next_turn) = (self.count - 1, turn.wrapping_add(1));
        (self.next_probe, self.credit) = (now + PROBE_PAUSE, self.credit.saturating_sub(1));
        ticket
    }

    pub(super) fn one_got_through(&mut self) {
        self.credit = (self.credit + FOLLOWERS).min(self.count);
    }
}

#[cfg(test)]
mod tests {
    use postrider_event::Destination;

    use super::*;

    #[test]
    fn a_message_for_another_queue_is_tried_within_two_probes() {
        let to = |key: &str| Message {
            destination: Destination::Exchange("outbox".into()),
            routing_key: key.into(),
            properties: Default::default(),
            headers: Vec::new(),
            body: Default::default(),
        };
        let mut stubborn = Stubborn::default();
        (1..3000).for_each(|n| stubborn.push(Ticket(n), &to("full")));
        stubborn.push(Ticket(0), &to("healthy"));
        let tried = [Time::ZERO, Time::ZERO, PROBE_PAUSE].map(|now| stubborn.pop(now));
        assert!(
            tried[1].is_none() && tried.contains(&Some(Ticket(0))),
            "{tried:?}"
        );
    }
}
