//! Sees the broker through RabbitMQ's management API.
//!
//! [`Management::read`] makes sure that the API belongs to the broker that the relay publishes to,
//! and then reads a [`Topology`]: exchanges, bindings, and queues with their limits. The topology
//! is plain data, and says where a message would go and whether a queue could refuse it.
//!
//! Nothing here changes the broker. The user needs the `management` tag, and no permission.

mod answers;
mod api;
mod binding;
mod endpoint;
mod management;
mod policies;
mod queue;
mod queue_list;
mod reading;
mod topology;
mod witness;

pub use binding::Certainty;
pub use endpoint::validate_url;
pub use management::Management;
pub use queue::{Queue, QueueKind};
pub use topology::{Address, RefusingQueue, TakingQueue, Topology};
