//! The ways to the broker.

/// The protocol that carries a route's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Sink {
    /// AMQP 0-9-1, to exchanges.
    #[default]
    Amqp,
    /// RabbitMQ's stream protocol.
    Stream,
}

impl Sink {
    /// Every sink.
    pub const ALL: [Self; 2] = [Self::Amqp, Self::Stream];

    /// The name that is stored.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amqp => "amqp",
            Self::Stream => "stream",
        }
    }

    /// The sink with this stored name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|sink| sink.name() == name)
    }
}
