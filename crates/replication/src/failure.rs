//! Judges an error that ends the stream.

use postrider_event::{Fault, Lsn, ReadFailure};

/// Whether reading again can get past an error that Postgres reported inside `transaction`.
pub(crate) fn judge(fault: Fault, transaction: Option<Lsn>) -> ReadFailure {
    // The classes of errors that concern the connection, the server or the slot, and not the WAL's content.
    const PASSING: [&str; 8] = ["08", "25", "28", "40", "53", "55", "57", "58"];
    const NO_PUBLICATION: &str = "42704";
    let code = fault.sqlstate.as_deref().unwrap_or_default();
    if PASSING.iter().any(|class| code.starts_with(class)) {
        ReadFailure::Lost(fault)
    } else if code == NO_PUBLICATION {
        // The transactions after this one are as unreadable, until the publication is there.
        ReadFailure::Undecodable {
            cause: "the publication did not exist at that point".into(),
            transaction: None,
        }
    } else {
        // Postgres' own words may quote a value, as when a row filter fails on it.
        let cause = format!("Postgres fails on it with SQLSTATE {code}, and its log says why");
        ReadFailure::Undecodable { cause, transaction }
    }
}
