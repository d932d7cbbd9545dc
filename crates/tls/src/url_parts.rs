//! Recognises the parts of a server's URL that a password has slipped into.
//!
//! Errors quote hosts, users, databases and paths, and servers quote them back. So a URL with such a
//! part is refused before it is used.

use std::net::Ipv6Addr;

/// Whether this has only what a host's name or address can have.
pub fn is_host(text: &str) -> bool {
    let is_name = |text: &str| {
        text.chars()
            .all(|letter| letter.is_alphanumeric() || "-._".contains(letter))
    };
    let (address, zone) = text.split_once('%').unwrap_or((text, ""));
    is_name(text) || (address.parse::<Ipv6Addr>().is_ok() && is_name(zone))
}

/// Whether this holds a setting such as `password=`, or a URL with a login.
pub fn holds_password(text: &str) -> bool {
    let text = text.to_lowercase();
    let sets_password = |(at, _): (usize, &str)| {
        let before = text[..at].trim_end();
        let name = before
            .rsplit(|letter: char| !letter.is_alphanumeric() && !"._".contains(letter))
            .next();
        matches!(
            name,
            Some("password" | "sslpassword" | "passwd" | "pass" | "pwd")
        )
    };
    let has_login = text
        .split_once("://")
        .is_some_and(|(_, rest)| rest.contains('@'));
    has_login || text.match_indices('=').any(sets_password)
}
