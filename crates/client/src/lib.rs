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

mod consumer;
mod crashes;
mod event;
mod half_outbox;
mod incoming;
mod rejection;

pub use consumer::{Consumer, HandlerError};
pub use event::Event;
pub use half_outbox::{HalfOutbox, Sent};
pub use incoming::Incoming;
pub use postrider_event::Fault;
