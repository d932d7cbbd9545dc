//! The ways to the brokers.

use std::fmt;

use crate::BrokerId;

/// What carries a route's messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Protocol {
    /// AMQP 0-9-1, to exchanges.
    #[default]
    Amqp,
    /// RabbitMQ's stream protocol.
    Stream,
}

impl Protocol {
    /// Every protocol.
    pub const ALL: [Self; 2] = [Self::Amqp, Self::Stream];

    fn name(self) -> &'static str {
        match self {
            Self::Amqp => "amqp",
            Self::Stream => "stream",
        }
    }
}

/// One protocol to one broker. It is displayed as it is stored: `amqp`, or `amqp@5f0c91ab` for a
/// broker other than the default one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Sink {
    /// The broker.
    pub broker: BrokerId,
    /// The protocol.
    pub protocol: Protocol,
}

impl Sink {
    /// To the default broker's exchanges.
    pub const AMQP: Self = Self::amqp(BrokerId::DEFAULT);
    /// To the default broker's streams.
    pub const STREAM: Self = Self::stream(BrokerId::DEFAULT);

    /// To a broker's exchanges.
    pub const fn amqp(broker: BrokerId) -> Self {
        Self {
            broker,
            protocol: Protocol::Amqp,
        }
    }

    /// To a broker's streams.
    pub const fn stream(broker: BrokerId) -> Self {
        Self {
            broker,
            protocol: Protocol::Stream,
        }
    }

    /// The sink with this stored name.
    pub fn named(name: &str) -> Option<Self> {
        let (protocol, broker) = name.split_once('@').unwrap_or((name, "0"));
        let mut protocols = Protocol::ALL.into_iter();
        Some(Self {
            broker: BrokerId(u32::from_str_radix(broker, 16).ok()?),
            protocol: protocols.find(|known| known.name() == protocol)?,
        })
    }
}

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.protocol.name())?;
        match self.broker {
            BrokerId::DEFAULT => Ok(()),
            BrokerId(hash) => write!(f, "@{hash:08x}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sinks_keep_the_names_that_are_stored() {
        for (sink, name) in [
            (Sink::AMQP, "amqp"),
            (Sink::STREAM, "stream"),
            (Sink::stream(BrokerId(0xabc)), "stream@00000abc"),
        ] {
            assert_eq!(sink.to_string(), name);
            assert_eq!(Sink::named(name), Some(sink));
        }
    }
}
