//! Checks how often a nacked message is sent again, since each try is a repeat for the sibling queue.

use std::collections::BTreeMap;

use postrider_engine::Time;
use postrider_event::{Outcome, Ticket};

/// The promise: four repeats of each message, and then ten a second in all, until one is taken.
const FREE_RETRIES: u32 = 4;
const MILLIS_PER_RETRY: u128 = 100;
const RETRIES_PER_SUCCESS: u128 = 16;

#[derive(Default)]
pub(crate) struct NackBudget {
    nacks: BTreeMap<Ticket, u32>,
    /// When the first retry beyond the free ones was made.
    since: Option<Time>,
    retries: u128,
    successes: u128,
}

impl NackBudget {
    pub(crate) fn answered(&mut self, ticket: Ticket, outcome: &Outcome) {
        if *outcome == Outcome::Nacked {
            *self.nacks.entry(ticket).or_default() += 1;
        } else if self.nacks.remove(&ticket).is_some() {
            self.successes += 1;
        }
    }

    pub(crate) fn sent(&mut self, ticket: Ticket, now: Time) {
        if self
            .nacks
            .get(&ticket)
            .is_none_or(|&nacks| nacks <= FREE_RETRIES)
        {
            return;
        }
        self.retries += 1;
        let elapsed = now - *self.since.get_or_insert(now);
        let allowed =
            1 + elapsed.as_millis() / MILLIS_PER_RETRY + self.successes * RETRIES_PER_SUCCESS;
        assert!(
            self.retries <= allowed,
            "P3: nacked messages are retried {} times in {elapsed:?}",
            self.retries
        );
    }
}
