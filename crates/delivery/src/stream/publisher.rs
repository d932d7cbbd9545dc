//! The messages in flight from one publisher to one stream.

use std::collections::VecDeque;

use postrider_event::{Outcome, Publish, Ticket};
use tokio::time::Instant;

pub(super) struct InFlight {
    /// Its place among all messages of the session, in the order that they were given.
    pub number: u64,
    pub publish: Publish,
}

impl InFlight {
    /// A replay's publisher has no name, so its ids serve only to match confirms.
    pub(super) fn publishing_id(&self) -> u64 {
        self.publish.sequence.unwrap_or(self.number)
    }
}

pub(super) struct Publisher {
    /// By rising publishing id.
    unconfirmed: VecDeque<InFlight>,
    last_progress: Instant,
}

impl Publisher {
    pub(super) fn new() -> Self {
        Self {
            unconfirmed: VecDeque::new(),
            last_progress: Instant::now(),
        }
    }

    pub(super) fn push(&mut self, message: InFlight) {
        if self.unconfirmed.is_empty() {
            self.last_progress = Instant::now();
        }
        self.unconfirmed.push_back(message);
    }

    pub(super) fn confirm(&mut self, publishing_ids: &[u64]) -> Vec<(Ticket, Outcome)> {
        self.last_progress = Instant::now();
        let mut outcomes = Vec::with_capacity(publishing_ids.len());
        for &id in publishing_ids {
            if let Some(confirmed) = self.remove(id) {
                outcomes.push((confirmed.publish.ticket, Outcome::Confirmed));
            }
        }
        outcomes
    }

    fn remove(&mut self, id: u64) -> Option<InFlight> {
        // Confirms nearly always come in order.
        if self.unconfirmed.front()?.publishing_id() == id {
            return self.unconfirmed.pop_front();
        }
        let found = self
            .unconfirmed
            .binary_search_by_key(&id, InFlight::publishing_id);
        self.unconfirmed.remove(found.ok()?)
    }

    /// Since when it has had messages in flight, and no confirm.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        (!self.unconfirmed.is_empty()).then_some(self.last_progress)
    }

    /// Gives up on the unconfirmed messages.
    pub(super) fn take_all(&mut self) -> VecDeque<InFlight> {
        std::mem::take(&mut self.unconfirmed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_messages::{plain, publish};

    #[test]
    fn confirms_out_of_order_or_repeated_settle_each_message_once() {
        let mut publisher = Publisher::new();
        for (number, id) in (0..).zip([10, 20, 30]) {
            let publish = publish(id, plain(""));
            publisher.push(InFlight { number, publish });
        }
        let confirmed = [30, 10].map(|id| (Ticket(id), Outcome::Confirmed));
        assert_eq!(publisher.confirm(&[30, 10, 10, 15]), confirmed);
        let left = publisher.take_all();
        assert_eq!(Vec::from_iter(left.iter().map(|left| left.number)), [1]);
    }
}
