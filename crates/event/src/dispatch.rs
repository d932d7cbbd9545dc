//! What a route makes of a record.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::{BrokerId, Message, Protocol, RouteId, Sink};

/// Identifies the messages that must keep their order: those of one aggregate and key, in one sink.
///
/// Dead letters store it, so the hash is fixed for good. A collision only makes two keys wait for
/// each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct KeyId(pub u64);

impl KeyId {
    /// The id of a key in one sink.
    pub fn of(sink: Sink, aggregate: &[u8], key: &[u8]) -> Self {
        let seed = match sink.protocol {
            Protocol::Amqp => 0,
            Protocol::Stream => 1,
        };
        let hash = xxh3_64_with_seed(key, xxh3_64_with_seed(aggregate, seed));
        Self(hash ^ sink.broker.salt())
    }

    /// The id that the same key has on another broker.
    pub fn moved(self, from: BrokerId, to: BrokerId) -> Self {
        Self(self.0 ^ from.salt() ^ to.salt())
    }
}

/// How many messages of one key may be unconfirmed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ordering {
    /// One, because the broker can refuse a message and accept the next.
    #[default]
    Key,
    /// Any number.
    Pipelined,
}

/// What becomes of a message that no queue is bound to receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unroutable {
    /// It becomes a dead letter, and its key goes on.
    #[default]
    Park,
    /// It counts as done.
    Drop,
    /// It is retried, and its key waits.
    Hold,
}

/// How a route wants its messages treated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RoutePolicy {
    /// Unique among the routes. Empty for an event that no route matched.
    pub name: String,
    /// What checkpoints and dead letters remember it by. It is unique too.
    pub id: RouteId,
    /// The route's place in the config, or one past the last if no route matched.
    pub index: usize,
    /// Its broker and protocol.
    pub sink: Sink,
    /// How strictly it keeps a key's order.
    pub ordering: Ordering,
    /// What it does with a returned message.
    pub unroutable: Unroutable,
    /// Whether a key's order is kept within this route only.
    pub is_independent: bool,
    /// Whether its exchange chooses queues by a message's headers.
    pub routes_by_headers: bool,
}

/// Rises each time that a message of a burst is not confirmed.
pub type BurstNumber = u32;

/// What keeps a route's messages in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discipline {
    /// A message is answered before the next of its key is sent.
    OneAtATime,
    /// Any number of a key's messages may await their answers.
    Pipelined,
    /// As `Pipelined`, for a key of a `OneAtATime` route, while the broker is known to refuse nothing.
    /// If a message fails all the same, the sink gives back those behind it.
    Burst(BurstNumber),
    /// All keys leave strictly in commit order. The destination drops repeats by their sequence
    /// numbers, and so would also drop a message that a later one has overtaken.
    Fifo,
}

impl RoutePolicy {
    /// What keeps its messages in order.
    pub fn discipline(&self) -> Discipline {
        match (self.sink.protocol, self.ordering) {
            (Protocol::Stream, _) => Discipline::Fifo,
            (Protocol::Amqp, Ordering::Key) => Discipline::OneAtATime,
            (Protocol::Amqp, Ordering::Pipelined) => Discipline::Pipelined,
        }
    }
}

/// Why an event was not delivered. The names are stored, shown and used as metric labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The broker returned it.
    Unroutable,
    /// No route matched it.
    NoRoute,
    /// Its templated exchange doesn't exist.
    ExchangeMissing,
    /// The relay's user may not publish it.
    Forbidden,
    /// Its body, headers or a property is past a limit.
    TooLarge,
    /// A template or `when` failed on it.
    Template,
    /// One of its columns can't be read as the field it stands for.
    Invalid,
    /// Its payload breaks its contract.
    Contract,
    /// The broker closed the channel over it, or a consumer gave up on it.
    Rejected,
    /// An earlier event of its key is parked.
    Held,
    /// The application could not publish it directly.
    PublishFailed,
}

impl Reason {
    /// Every reason.
    pub const ALL: [Self; 11] = [
        Self::Unroutable,
        Self::NoRoute,
        Self::ExchangeMissing,
        Self::Forbidden,
        Self::TooLarge,
        Self::Template,
        Self::Invalid,
        Self::Contract,
        Self::Rejected,
        Self::Held,
        Self::PublishFailed,
    ];

    /// The fixed name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unroutable => "unroutable",
            Self::NoRoute => "no_route",
            Self::ExchangeMissing => "exchange_missing",
            Self::Forbidden => "forbidden",
            Self::TooLarge => "too_large",
            Self::Template => "template",
            Self::Invalid => "invalid",
            Self::Contract => "contract",
            Self::Rejected => "rejected",
            Self::Held => "held",
            Self::PublishFailed => "publish_failed",
        }
    }
}

/// Which routes a failure concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Only that of its dispatch.
    OneRoute,
    /// Also the later routes of the same sink, since any of them might have wanted the event.
    LaterRoutes,
}

/// Why one message was not delivered.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The kind of failure.
    pub reason: Reason,
    /// For the operator. It may quote the event, so it is stored but never logged.
    pub detail: String,
    /// Which routes it concerns.
    pub extent: Extent,
}

impl Failure {
    /// A failure of this kind.
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self {
            reason,
            detail: detail.into(),
            extent: Extent::OneRoute,
        }
    }
}

/// What one route makes of one record.
#[derive(Clone, Debug)]
pub struct Dispatch {
    /// The route.
    pub route: Arc<RoutePolicy>,
    /// None for an event without a key.
    pub key: Option<KeyId>,
    /// The message, or why there is none.
    pub message: Result<Arc<Message>, Failure>,
}

impl Dispatch {
    /// Whether routing failed before it was known which routes want the event.
    pub fn is_unrouted(&self) -> bool {
        matches!(&self.message, Err(failure) if failure.extent == Extent::LaterRoutes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_has_another_id_on_each_broker_and_can_be_followed_there() {
        let [eu, us] = [1, 2].map(BrokerId);
        let on = |broker| KeyId::of(Sink::amqp(broker), b"order", b"42");
        assert_ne!(on(eu), on(us));
        assert_eq!(on(eu).moved(eu, us), on(us));
    }

    #[test]
    fn key_ids_keep_the_values_that_dead_letters_store() {
        assert_eq!(
            KeyId::of(Sink::AMQP, b"order", b"42"),
            KeyId(9_230_421_106_384_216_511)
        );
        assert_eq!(
            KeyId::of(Sink::STREAM, b"order", b"42"),
            KeyId(8_013_611_947_320_613_555)
        );
        assert_ne!(
            KeyId::of(Sink::AMQP, b"order4", b"2"),
            KeyId::of(Sink::AMQP, b"order", b"42")
        );
    }
}
