//! Everything that speaks AMQP 0-9-1: the sink for exchanges, and requests about queues.

pub(crate) mod bindings;
pub(crate) mod broker;
mod connection;
mod encode;
mod faults;
pub(crate) mod rejected;
pub(crate) mod resender;
mod returned;
pub(crate) mod sink;
mod socket;
pub(crate) mod topology;
mod trials;
mod unconfirmed;
