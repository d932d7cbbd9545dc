//! What the engine hands to sinks, and what they answer.

use std::sync::Arc;

use crate::{BrokerId, BurstNumber, Failure, Fault, Message};

/// Names a message between its [`Publish`] and its [`Outcome`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(pub usize);

/// A message to send.
#[derive(Clone, Debug)]
pub struct Publish {
    /// Comes back with the outcome.
    pub ticket: Ticket,
    /// The broker that it goes to.
    pub broker: BrokerId,
    /// The message.
    pub message: Arc<Message>,
    /// The id by which a stream drops repeats. Replays have none.
    pub sequence: Option<u64>,
    /// Whether it comes from a dead letter, so that its cause of failure may just have been fixed.
    pub is_replay: bool,
    /// What else of its key may be unanswered with it.
    pub company: Company,
}

/// The other messages of a key that a sink may have at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    /// There are none, so any connection will do.
    None,
    /// There may be any, and they are sent in the order given.
    Any,
    /// As `Any`. But once a message of this burst or a later one is not confirmed, the sink gives back
    /// all of the burst that it has yet to send.
    Burst(BurstNumber),
}

/// What the broker made of a message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It has taken responsibility for it.
    Confirmed,
    /// It can't take it now, as when a queue is full.
    Nacked,
    /// The sink did not send it, because its burst has ended.
    GivenBack,
    /// It returned or refused this message in particular.
    Failed(Failure),
}

/// The state of a sink's connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SinkState {
    /// Messages flow.
    Up,
    /// It is connected, and the broker takes or confirms nothing.
    Blocked(Fault),
    /// It is reconnecting.
    Down(Fault),
}

/// Why streams get nothing from a producer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamAhead {
    /// One of them remembers this id, which is past what the leader knows.
    At(u64),
    /// The database may have been restored, and the user may not ask a stream what it remembers.
    Unknown,
}
