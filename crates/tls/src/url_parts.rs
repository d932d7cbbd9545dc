//! Recognises the parts of a server's URL that a password has slipped into.
//!
//! Errors quote hosts, users, databases and paths, and servers quote them back. So a URL with such a
//! part is refused before it is used.

use std::net::Ipv6Addr;

const PASSWORD_SETTINGS: [&str; 5] = ["password", "sslpassword", "passwd", "pass", "pwd"];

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
    let has_login = text
        .split_once("://")
        .is_some_and(|(_, rest)| rest.contains('@'));
    let sets_password = text
        .match_indices('=')
        .any(|(at, _)| PASSWORD_SETTINGS.contains(&last_word(&text[..at])));
    has_login || sets_password
}

fn last_word(text: &str) -> &str {
    let is_separator = |letter: char| !letter.is_alphanumeric() && !"._".contains(letter);
    text.trim_end()
        .rsplit(is_separator)
        .next()
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_addresses_are_hosts_and_pieces_of_a_login_are_not() {
        for host in ["db-1.example", "db_1", "192.0.2.1", "::1", "fe80::1%eth0"] {
            assert!(is_host(host), "{host}");
        }
        for other in ["app:secret", "secret@db", "db;password=secret", "db one"] {
            assert!(!is_host(other), "{other}");
        }
    }

    #[test]
    fn a_password_is_found_in_settings_and_urls_but_not_in_longer_words() {
        for text in ["db;Password = x", "a&pwd=x", "amqp://app:x@broker"] {
            assert!(holds_password(text), "{text}");
        }
        for text in [
            "-c bypass=on",
            "-c app.password=x",
            "password",
            "amqp://broker",
        ] {
            assert!(!holds_password(text), "{text}");
        }
    }
}
