//! The messages in flight from one publisher to one stream.

use std::collections::VecDeque;

use postrider_event::{Publish, Ticket};
use tokio::time::Instant;

pub(super) struct Publisher {
    /// Its number on its connection.
    pub id: u8,
    /// By rising publishing id, each with its number in the session.
    unconfirmed: VecDeque<(u64, u64, Publish)>,
    last_progress: Instant,
}

impl Publisher {
    pub(super) fn new(id: u8) -> Self {
        Self {
            id,
            unconfirmed: VecDeque::new(),
            last_progress: Instant::now(),
        }
    }

    pub(super) fn expect(&mut self, publishing_id: u64, number: u64, publish: Publish) {
        if self.unconfirmed.is_empty() {
            self.last_progress = Instant::now();
        }
        self.unconfirmed.push_back((publishing_id, number, publish));
    }

    pub(super) fn confirm(&mut self, publishing_ids: &[u64]) -> impl Iterator<Item = Ticket> {
        self.last_progress = Instant::now();
        publishing_ids.iter().filter_map(|wanted| {
            let is_first = self.unconfirmed.front()?.0 == *wanted;
            let place = if is_first {
                0
            } else {
                self.unconfirmed
                    .binary_search_by_key(wanted, |(id, ..)| *id)
                    .ok()?
            };
            self.unconfirmed
                .remove(place)
                .map(|(.., publish)| publish.ticket)
        })
    }

    /// Since when it has had messages in flight, and no confirm.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        (!self.unconfirmed.is_empty()).then_some(self.last_progress)
    }

    /// Gives up on the unconfirmed messages, and returns each with its number.
    pub(super) fn take_back(&mut self) -> impl Iterator<Item = (u64, Publish)> {
        self.unconfirmed
            .drain(..)
            .map(|(_, number, publish)| (number, publish))
    }
}
