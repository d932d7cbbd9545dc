//! From one libpq-style URL to both kinds of Postgres connection, and the `postrider` schema.

mod allowed_methods;
mod authentication;
mod charset;
mod connect;
mod connection;
mod conninfo;
mod deadline;
mod error;
mod handshake;
mod keywords;
mod login_guard;
mod other_drivers;
mod redaction;
pub mod schema;
mod session;
mod socket;
mod target;
mod tls_rules;

pub use charset::Charset;
pub use connection::Connection;
pub use deadline::within;
pub use error::{OrFault, server_fault};
pub use postgres_protocol::escape::{
    escape_identifier as quote_identifier, escape_literal as quote_literal,
};
pub use postrider_tls::Socket;
pub use redaction::redact;
pub use target::Target;
