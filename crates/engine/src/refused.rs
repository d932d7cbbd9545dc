//! Messages that the broker has nacked, and when each is sent again.
//!
//! A nack from one queue does not undo the delivery to the others, so each try is a repeat for them. A
//! message therefore gets a few quick retries, and then takes turns with all the others for slow ones.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    hash::BuildHasher,
    time::Duration,
};

use postrider_event::{Message, Ticket};

use crate::limits::Time;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const QUICK_RETRIES: u32 = 4;
const SLOW_PAUSE: Duration = Duration::from_millis(100);
/// How many messages may skip the pause after each one that gets through.
const CREDIT_PER_SUCCESS: usize = 16;

#[derive(Default)]
pub(crate) struct Refused {
    /// By time, and then in the order of their nacks.
    quick: BinaryHeap<Reverse<(Time, u64, Ticket)>>,
    nacks: u64,
    /// By a hash of exchange and routing key. These take turns, so that one full queue does not delay the others.
    slow: BTreeMap<u32, VecDeque<Ticket>>,
    slow_count: usize,
    next_turn: u32,
    next_slow_retry: Time,
    /// How many may go without waiting for `next_slow_retry`.
    credit: usize,
    /// Messages that were nacked and have had no other answer since, also if they are on their way again.
    unresolved: usize,
    since: Option<Time>,
}

impl Refused {
    pub(crate) fn push(
        &mut self,
        ticket: Ticket,
        message: &Message,
        earlier_nacks: u32,
        now: Time,
    ) {
        if earlier_nacks == 0 {
            self.unresolved += 1;
            self.since.get_or_insert(now);
        }
        if earlier_nacks < QUICK_RETRIES {
            self.nacks += 1;
            let due = now + FIRST_PAUSE * (1 << earlier_nacks);
            self.quick.push(Reverse((due, self.nacks, ticket)));
        } else {
            let destination =
                rustc_hash::FxBuildHasher.hash_one((&message.destination, &message.routing_key));
            self.slow
                .entry(destination as u32)
                .or_default()
                .push_back(ticket);
            self.slow_count += 1;
        }
    }

    /// Takes note that a message which was nacked has had its final answer.
    pub(crate) fn resolved(&mut self, now: Time) {
        self.unresolved -= 1;
        self.credit = (self.credit + CREDIT_PER_SUCCESS).min(self.slow_count);
        self.since = (self.unresolved > 0).then_some(now);
    }

    /// Since when messages have been nacked and none of them has got through.
    pub(crate) fn since(&self) -> Option<Time> {
        self.since
    }

    /// How many wait to be sent again.
    pub(crate) fn len(&self) -> usize {
        self.quick.len() + self.slow_count
    }

    fn quick_retry_due(&self) -> Option<Time> {
        self.quick.peek().map(|Reverse((due, _, _))| *due)
    }

    fn slow_retry_due(&self) -> Option<Time> {
        let due = if self.credit > 0 {
            Time::ZERO
        } else {
            self.next_slow_retry
        };
        (self.slow_count > 0).then_some(due)
    }

    pub(crate) fn next_due(&self) -> Option<Time> {
        self.quick_retry_due()
            .into_iter()
            .chain(self.slow_retry_due())
            .min()
    }

    /// A message whose pause is over.
    pub(crate) fn pop(&mut self, now: Time) -> Option<Ticket> {
        if self.quick_retry_due().is_some_and(|due| due <= now) {
            return self.quick.pop().map(|Reverse((_, _, ticket))| ticket);
        }
        if self.slow_retry_due()? > now {
            return None;
        }
        let (&turn, _) = self.slow.range(self.next_turn..).chain(&self.slow).next()?;
        let tickets = self.slow.get_mut(&turn)?;
        let ticket = tickets.pop_front();
        if tickets.is_empty() {
            self.slow.remove(&turn);
        }
        self.slow_count -= 1;
        self.next_turn = turn.wrapping_add(1);
        self.next_slow_retry = now + SLOW_PAUSE;
        self.credit = self.credit.saturating_sub(1);
        ticket
    }
}

#[cfg(test)]
mod tests {
    use postrider_event::Destination;

    use super::*;

    fn message(routing_key: &str) -> Message {
        Message {
            destination: Destination::Exchange("outbox".into()),
            routing_key: routing_key.into(),
            properties: Default::default(),
            headers: Vec::new(),
            body: Default::default(),
        }
    }

    #[test]
    fn the_pause_of_a_quick_retry_doubles() {
        let mut refused = Refused::default();
        for earlier_nacks in 0..QUICK_RETRIES {
            refused.push(Ticket(0), &message("full"), earlier_nacks, Time::ZERO);
            let due = FIRST_PAUSE * 2_u32.pow(earlier_nacks);
            assert_eq!(refused.pop(due - Duration::from_millis(1)), None);
            assert_eq!(refused.pop(due), Some(Ticket(0)));
        }
    }

    #[test]
    fn a_message_for_another_queue_is_tried_within_two_slow_retries() {
        let mut refused = Refused::default();
        for number in 1..3000 {
            refused.push(Ticket(number), &message("full"), QUICK_RETRIES, Time::ZERO);
        }
        refused.push(Ticket(0), &message("healthy"), QUICK_RETRIES, Time::ZERO);
        let tried = [Time::ZERO, Time::ZERO, SLOW_PAUSE].map(|now| refused.pop(now));
        assert!(
            tried[1].is_none() && tried.contains(&Some(Ticket(0))),
            "{tried:?}"
        );
    }
}
