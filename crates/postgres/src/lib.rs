//! From one libpq-style URL to both kinds of Postgres connection, and the `postrider` schema.

mod charset;
mod connection;
mod conninfo;
mod error;
mod handshake;
mod redaction;
pub mod schema;
mod target;

use std::time::Duration;

pub use charset::Charset;
pub use connection::Connection;
pub use error::{OrFault, server_fault};
pub use postgres_protocol::escape::{
    escape_identifier as quote_identifier, escape_literal as quote_literal,
};
use postrider_event::{Fault, Result};
pub use postrider_tls::Socket;
pub use redaction::redact;
pub use target::Target;

/// Gives up on a server that has gone silent.
pub async fn within<T>(
    limit: Duration,
    doing: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| {
        Err(Fault::transient(format!(
            "Postgres gave no answer within {} s while {doing}",
            limit.as_secs()
        )))
    })
}
