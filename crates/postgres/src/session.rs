//! The settings that every session needs, whatever the role, the database or the URL asks for.
//!
//! They are applied with `SET`, in the round trip that follows the login, so Postgres has confirmed each
//! of them before the session is used. The same round trip finds out whether a pooler is in the way.

use std::fmt::Write;

use postrider_event::{Fault, Result};

use crate::error::pooler_in_the_way;

/// Goes into the startup packet, after the URL's own options. See [`IS_DIRECT`].
pub(crate) const STARTUP_OPTIONS: &str = "-c statement_timeout=0 -c exit_on_error=off";

/// An SQL condition that holds if Postgres itself received our startup packet.
///
/// A pooler logs in with a packet of its own, and then drops our options or imitates them with `SET`.
/// Comparing process ids would not do: some hosts' proxies give each client a server process of its own,
/// and still replace its id in order to route cancel requests.
pub(crate) const IS_DIRECT: &str =
    "(SELECT source = 'client' FROM pg_catalog.pg_settings WHERE name = 'exit_on_error')";

const FIRST_VERSION_WITH_TRANSACTION_TIMEOUT: u32 = 17;

type Setting = (&'static str, &'static str);

const EVERY_SESSION: &[Setting] = &[
    // The relay keeps its own deadlines. A backfill, or the wait for a new slot, may take hours.
    ("statement_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    // Postgres reports some skipped rows with a warning alone.
    ("client_min_messages", "warning"),
    // Events are made from values as text, which follows these.
    ("bytea_output", "hex"),
    ("DateStyle", "ISO, MDY"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("quote_all_identifiers", "off"),
    // Our SQL is written for these.
    ("standard_conforming_strings", "on"),
    ("array_nulls", "on"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
];

const SQL_SESSION: &[Setting] = &[
    // A statement that is given up on must not go on waiting for a lock in the server.
    ("lock_timeout", "10s"),
    ("jit", "off"),
];

const REPLICATION_SESSION: &[Setting] = &[
    // Creating a slot waits for each open transaction, as for a lock.
    ("lock_timeout", "0"),
    // This is how soon Postgres frees the slot of a frozen leader.
    ("wal_sender_timeout", "10s"),
];

/// What a session is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Sql,
    Replication,
}

/// The statements that apply the settings, each with its semicolon.
pub(crate) fn set_statements(purpose: Purpose, server_version: u32) -> String {
    let mut sql = String::new();
    // This comes first because its timer is already running while these statements are.
    if server_version >= FIRST_VERSION_WITH_TRANSACTION_TIMEOUT {
        sql.push_str("SET transaction_timeout = 0; ");
    }
    let own_settings = match purpose {
        Purpose::Sql => SQL_SESSION,
        Purpose::Replication => REPLICATION_SESSION,
    };
    for (name, value) in EVERY_SESSION.iter().chain(own_settings) {
        let _ = write!(sql, "SET {name} = '{value}'; ");
    }
    sql
}

/// Fails unless the value of [`IS_DIRECT`], given as text, is true.
pub(crate) fn require_direct(is_direct: Option<&str>) -> Result<()> {
    match is_direct {
        Some("t") => Ok(()),
        _ => Err(pooler_in_the_way(
            "the connection's options did not reach Postgres",
        )),
    }
}

/// The major version in a `server_version` such as `17.2 (Debian 17.2-1)`, if it is supported.
pub(crate) fn supported_version(server_version: Option<&str>) -> Result<u32> {
    const OLDEST: u32 = 14;
    let text = server_version.unwrap_or_default();
    let major = text.split(|next: char| !next.is_ascii_digit()).next();
    match major.and_then(|digits| digits.parse().ok()) {
        Some(version) if version >= OLDEST => Ok(version),
        _ => Err(Fault::setup(
            "the server is too old",
            format!("Use Postgres {OLDEST} or later."),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_major_version_is_read_from_releases_and_betas_and_old_ones_are_refused() {
        assert_eq!(supported_version(Some("17.2 (Debian 17.2-1)")), Ok(17));
        assert_eq!(supported_version(Some("19beta1")), Ok(19));
        assert_eq!(supported_version(Some("14.0")), Ok(14));
        assert!(supported_version(Some("13.20")).is_err());
        assert!(supported_version(None).is_err());
    }

    #[test]
    fn the_transaction_timeout_is_turned_off_first_where_it_exists() {
        assert!(set_statements(Purpose::Sql, 17).starts_with("SET transaction_timeout = 0;"));
        assert!(!set_statements(Purpose::Sql, 16).contains("SET transaction_timeout"));
    }
}
