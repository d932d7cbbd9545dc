//! The application's side of Postrider: emit events with your data, and consume each exactly once.
//!
//! ```no_run
//! # async fn place_order(client: &mut tokio_postgres::Client) -> Result<(), tokio_postgres::Error> {
//! use postrider_client::Event;
//!
//! let transaction = client.transaction().await?;
//! transaction.execute("INSERT INTO orders (id) VALUES (42)", &[]).await?;
//! Event::new("order", "OrderPlaced", serde_json::json!({ "total": 9 })).key(42).emit(&transaction).await?;
//! transaction.commit().await
//! # }
//! ```
//!
//! # Features
//!
//! [`Event`] is always there. A producer can turn off the default features, which are:
//!
//! - `consumer`: `Consumer`, `Incoming` and `Event::caused_by`.
//! - `half-outbox`: `HalfOutbox`.

#[cfg(feature = "consumer")]
mod consumer;
mod event;
#[cfg(feature = "half-outbox")]
mod half_outbox;

#[cfg(feature = "consumer")]
pub use consumer::{Consumer, HandlerError, Incoming};
pub use event::Event;
#[cfg(feature = "half-outbox")]
pub use half_outbox::{HalfOutbox, Sent};
#[cfg(any(feature = "consumer", feature = "half-outbox"))]
pub use postrider_event::Fault;
