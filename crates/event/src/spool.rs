//! The spool: messages that wait in Postgres for something other than a person.

use std::sync::Arc;

use crate::{KeyId, Record, RouteId, Sink};

/// A chunk has at most this many messages, so that a [`Mask`] has a bit for each.
pub const CHUNK_MESSAGES: usize = 64;

/// A set of a chunk's messages. Bit n stands for message n.
pub type Mask = u64;

/// Names a line of the spool. Of one key, a line with a higher number has the earlier messages.
pub type LineNumber = u64;

/// A hash of what the broker routes a message by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DestinationId(pub u64);

/// What a line of the spool waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// The broker is down, blocked, or too slow to keep the slot safe.
    Broker,
    /// A queue refuses messages. With no destination, the line is for any that have none of their own.
    Refused(Option<DestinationId>),
    /// A dead letter holds the key.
    DeadLetter,
    /// The key has more events than it can send without delaying other keys.
    BusyKey,
    /// The first message of each key has failed, and there is no room for more dead letters.
    MaxHeld,
    /// The routes have changed, and what was spooled before must be routed anew first.
    Rerouting,
}

impl Cause {
    /// One of each kind.
    pub const ALL: [Self; 6] = [
        Self::Broker,
        Self::Refused(None),
        Self::DeadLetter,
        Self::BusyKey,
        Self::MaxHeld,
        Self::Rerouting,
    ];

    /// Whether its line takes every message of a sink.
    pub fn takes_whole_sink(self) -> bool {
        matches!(self, Self::Broker | Self::Rerouting)
    }

    /// The name that is stored, shown and used as a metric's label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Broker => "broker",
            Self::Refused(_) => "refused",
            Self::DeadLetter => "dead_letter",
            Self::BusyKey => "busy_key",
            Self::MaxHeld => "max_held",
            Self::Rerouting => "rerouting",
        }
    }

    /// Why its messages wait, for an operator.
    pub fn explanation(self) -> &'static str {
        match self {
            Self::Broker => "RabbitMQ was down, blocked or slow",
            Self::Refused(_) => "a queue refuses them, as it does when it is full",
            Self::DeadLetter => "a dead letter holds their key",
            Self::BusyKey => "their key has so many events that other keys would wait",
            Self::MaxHeld => "there is no room for more dead letters",
            Self::Rerouting => "the routes have changed, and older spooled events go first",
        }
    }
}

/// Names a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChunkId {
    /// Its line.
    pub line: LineNumber,
    /// Its place in that line.
    pub number: u64,
}

/// What one route owes for one event. The message itself is made again when its turn comes.
#[derive(Clone, Debug)]
pub struct SpooledMessage {
    /// The event.
    pub record: Arc<Record>,
    /// The route.
    pub route: RouteId,
    /// The routes that have the event already, or keep it for themselves.
    pub other_routes: Vec<RouteId>,
    /// None for an event without a key.
    pub key: Option<KeyId>,
    /// The id by which a stream drops repeats, unless later messages have overtaken this one.
    pub sequence: Option<u64>,
    /// Whether routing failed before it was known which routes want the event.
    pub is_unrouted: bool,
}

/// Messages of one line that are stored together.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// Its name.
    pub id: ChunkId,
    /// The sink of its messages.
    pub sink: Sink,
    /// What its line waits for.
    pub cause: Cause,
    /// A hash of the config that routed its messages.
    pub routing: u64,
    /// In their order.
    pub messages: Vec<SpooledMessage>,
    /// Those that are still to be sent.
    pub pending: Mask,
    /// What it counts for against `max_spool_bytes`.
    pub bytes: u64,
}

/// What a new leader must know of a stored chunk, which is all but its events.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "most are as in `Chunk`")]
pub struct ChunkOutline {
    pub id: ChunkId,
    pub sink: Sink,
    pub cause: Cause,
    pub routing: u64,
    pub pending: Mask,
    pub bytes: u64,
    /// Each message's key.
    pub keys: Vec<Option<KeyId>>,
    /// Each route, with its messages.
    pub routes: Vec<(RouteId, Mask)>,
    /// The messages for which [`SpooledMessage::is_unrouted`] holds.
    pub unrouted: Mask,
}

impl Chunk {
    /// All of it but its events.
    pub fn outline(&self) -> ChunkOutline {
        let mut routes: Vec<(RouteId, Mask)> = Vec::new();
        let mut unrouted = 0;
        for (place, message) in self.messages.iter().enumerate() {
            match routes.iter_mut().find(|(id, _)| *id == message.route) {
                Some((_, mask)) => *mask |= 1 << place,
                None => routes.push((message.route.clone(), 1 << place)),
            }
            unrouted |= Mask::from(message.is_unrouted) << place;
        }
        ChunkOutline {
            id: self.id,
            sink: self.sink,
            cause: self.cause,
            routing: self.routing,
            pending: self.pending,
            bytes: self.bytes,
            keys: self.messages.iter().map(|message| message.key).collect(),
            routes,
            unrouted,
        }
    }
}

/// The places of the messages in a mask, in their order.
pub fn places(mask: Mask) -> impl Iterator<Item = usize> {
    let without_first = |&rest: &Mask| Some(rest & rest.wrapping_sub(1));
    let rests = std::iter::successors(Some(mask), without_first).take_while(|&rest| rest != 0);
    rests.map(|rest| rest.trailing_zeros() as usize)
}

/// The next chunks of one line that the leader wants. It always gets the first, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WantedChunks {
    /// Where they begin.
    pub from: ChunkId,
    /// How many they may be.
    pub chunks: usize,
    /// No chunk is added once they have this many messages.
    pub messages: usize,
    /// Nor once they have this many bytes.
    pub bytes: usize,
}
