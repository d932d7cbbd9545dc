//! Tells a message that crashes the broker's channel from a broker that crashes on everything.

use postrider_event::{HeaderValue, Message, Publish, Ticket};
use rustc_hash::FxHashSet;

/// A message is accused once the broker has crashed this often in a row with nothing else in flight.
pub(super) const CRASHES_TO_ACCUSE: u32 = 3;
/// With nothing else to go by, a message is blamed after this many crashes, which take some minutes.
/// Otherwise one bad message with no other beside it would stop the relay for good.
pub(super) const CRASHES_WITHOUT_WITNESS: u32 = 120;

/// What follows from a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    TryAgain,
    /// Another message should go first, to show whether the broker takes any.
    CallWitness,
    Blame,
}

/// The crashes on lone messages.
#[derive(Default)]
pub(super) struct Crashes {
    /// Since the last verdict or answer.
    in_a_row: u32,
    since_answer: u32,
    /// How many messages were blamed without a witness since the last answer. Each doubles the wait.
    guesses: u32,
    /// The messages that were accused since the last answer.
    accused: FxHashSet<Ticket>,
    /// Accused messages after which the broker has answered another.
    witnessed: FxHashSet<Ticket>,
}

impl Crashes {
    /// The broker has crashed with only this message in flight.
    pub(super) fn judge(&mut self, publish: &Publish) -> Verdict {
        self.in_a_row += 1;
        self.since_answer += 1;
        if self.in_a_row < CRASHES_TO_ACCUSE {
            return Verdict::TryAgain;
        }
        self.in_a_row = 0;
        if self.witnessed.contains(&publish.ticket) || is_known_to_crash(&publish.message) {
            return Verdict::Blame;
        }
        if self.since_answer >> self.guesses >= CRASHES_WITHOUT_WITNESS {
            self.guesses += 1;
            return Verdict::Blame;
        }
        self.accused.insert(publish.ticket);
        Verdict::CallWitness
    }

    /// The broker has crashed with several messages in flight, or none.
    pub(super) fn interrupt(&mut self) {
        self.in_a_row = 0;
    }

    /// The broker has answered a message.
    pub(super) fn note_answer(&mut self) {
        if self.since_answer > 0 {
            self.in_a_row = 0;
            self.since_answer = 0;
            self.guesses = 0;
            self.witnessed.extend(self.accused.drain());
        }
    }

    /// The message has its outcome, and its ticket may be used again.
    pub(super) fn forget(&mut self, ticket: Ticket) {
        if !self.accused.is_empty() || !self.witnessed.is_empty() {
            self.accused.remove(&ticket);
            self.witnessed.remove(&ticket);
        }
    }
}

/// RabbitMQ takes this header for text, without looking.
fn is_known_to_crash(message: &Message) -> bool {
    message.headers.iter().any(|(name, value)| {
        name == "x-stream-filter-value" && !matches!(value, HeaderValue::Text(_))
    })
}
