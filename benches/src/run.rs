//! What one row of a report measures.

use std::time::Duration;

/// The config that sends events to a stream.
pub(crate) const STREAM: &str =
    "[rabbitmq]\nstream_url = '${STREAM_URL}'\n[[route]]\nstream = 'orders'";

/// The config that lets the relay see the broker.
pub(crate) const MANAGEMENT: &str = "[rabbitmq]\nmanagement_url = '${MANAGEMENT_URL}'";

/// The program that is measured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Program {
    /// `postrider run --once`, serving metrics.
    Postrider,
    /// `postrider` with these arguments.
    Command(&'static [&'static str]),
    Debezium(DebeziumSink),
    /// Only publishes, to find the broker's ceiling.
    BarePublisher {
        connections: usize,
        content: Content,
    },
    /// Only reads the slot, to find Postgres' ceiling.
    BareReader,
}

/// Where Debezium sends its events.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DebeziumSink {
    RabbitMq,
    Nowhere,
}

/// What a bare publisher's messages carry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    /// The properties and headers that the relay sends.
    LikeTheRelay,
    BodyOnly,
}

/// How the relay reaches the servers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Network {
    Loopback,
    /// Through proxies that add this round trip to each server.
    Delayed(Duration),
    UnixSocketToPostgres,
    Tls,
}

/// One row of a report.
#[derive(Clone)]
pub(crate) struct Run {
    pub name: &'static str,
    pub program: Program,
    pub events: usize,
    pub per_transaction: usize,
    pub payload_bytes: usize,
    /// An SQL expression over the event's number `n`.
    pub key: &'static str,
    pub queue_type: &'static str,
    pub config: String,
    /// The variables that turn tracing on, if any.
    pub tracing: &'static [(&'static str, &'static str)],
    /// Whether events are written to the WAL only, and not to the table.
    pub emitted: bool,
    /// Whether the queue is bound, so that events arrive.
    pub routable: bool,
    /// SQL that each transaction also runs.
    pub noise: &'static str,
    pub network: Network,
}

impl Default for Run {
    fn default() -> Self {
        Self {
            name: "Postrider",
            program: Program::Postrider,
            events: 100_000,
            per_transaction: 1,
            payload_bytes: 250,
            // Keys are scattered, so that a key is sometimes in flight twice.
            key: "abs(hashint4(n) % 10000)",
            queue_type: "quorum",
            config: String::new(),
            tracing: &[],
            emitted: false,
            routable: true,
            noise: "",
            network: Network::Loopback,
        }
    }
}

impl Run {
    pub(crate) fn named(name: &'static str) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }
}
