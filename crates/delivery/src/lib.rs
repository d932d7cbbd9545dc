//! Publishes messages to RabbitMQ, and reports one outcome for each.
//!
//! [`Delivery`] runs a *sink* for each broker and protocol in use: exchanges, and streams. A
//! sink outlasts any outage. It reconnects, and sends the messages that it has no answer for again,
//! in their first order. So an outage yields no outcomes, only a [`Report`] of the sink's state.

mod amqp;
mod brokers;
mod connect;
mod delivery;
mod limits;
mod mailbox;
mod names;
mod node;
mod pauses;
mod permissions;
mod settings;
mod stream;
#[cfg(test)]
mod test_messages;

pub use amqp::{
    bindings::matches_topic,
    broker::Broker,
    rejected::{ERROR_HEADER, REJECTED_BY_HEADER, ROUTING_KEY_HEADER, Rejected, RejectedMessages},
    resender::Resender,
    topology::QueueDepth,
};
pub use brokers::Brokers;
pub use delivery::Delivery;
pub use mailbox::Report;
pub use names::Names;
pub use node::{Login, Node};
pub use pauses::Pauses;
pub use permissions::Permissions;
pub use settings::{Binding, QueueConfig, QueueType, Settings, StreamRoute};
pub use stream::sink::Producer;
