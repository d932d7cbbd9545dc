//! The ways to the broker.

/// The protocol that carries a route's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sink {
    /// AMQP 0-9-1, to exchanges.
    Amqp,
    /// RabbitMQ's stream protocol.
    Stream,
}

impl Sink {
    /// Every sink.
    pub const ALL: [Self; 2] = [Self::Amqp, Self::Stream];
}
