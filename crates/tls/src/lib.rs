//! TLS client settings and logins, shared by the connections to Postgres and RabbitMQ.

mod chain;
mod channel_binding;
mod failure;
#[cfg(test)]
mod fixtures;
mod provider;
mod revocation;
mod server_url;
mod settings;
pub mod url_parts;
mod verifier;

pub use channel_binding::end_point_hash;
pub use failure::{SUPPORTED, is_refusal, may_be_our_limit};
pub use provider::crypto_provider;
pub use server_url::{ServerUrl, UrlSource};
pub use settings::{Roots, TlsSettings, server_name};
use tokio::io::{AsyncRead, AsyncWrite};

/// What a [`Socket`] can do.
pub trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// A byte stream to a server, with or without TLS.
pub type Socket = Box<dyn Duplex>;
