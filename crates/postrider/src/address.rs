//! The address that a relay listens on.

use std::net::{SocketAddr, ToSocketAddrs};

/// Resolves a host and port, preferring IPv4.
pub(crate) fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let found = text
        .to_socket_addrs()
        .ok()
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| format!("{text:?} is not an address and port, such as 127.0.0.1:9877"))
}
