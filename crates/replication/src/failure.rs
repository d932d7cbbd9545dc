//! Why a stream ends, and whether reading it again can help.

use postrider_event::{Fault, Lsn};

/// The end of a stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Break {
    /// The connection or the server failed. The same WAL can be read again.
    Lost(Fault),
    /// What comes next in the slot can never be read.
    Undecodable {
        /// Why. It quotes no row.
        cause: String,
        /// Where its transaction commits, if Postgres had begun to send it.
        transaction: Option<Lsn>,
    },
    /// The slot sends prepared transactions before their outcome is known.
    TwoPhase,
}

impl From<Fault> for Break {
    fn from(fault: Fault) -> Self {
        Self::Lost(fault)
    }
}

impl Break {
    /// Judges an error that Postgres reported inside `transaction`.
    pub(crate) fn reported(fault: Fault, transaction: Option<Lsn>) -> Self {
        // The classes of errors that concern the connection, the server or the slot, and not the WAL's content.
        const PASSING: [&str; 8] = ["08", "25", "28", "40", "53", "55", "57", "58"];
        const NO_PUBLICATION: &str = "42704";
        let code = fault.sqlstate.as_deref().unwrap_or_default();
        if PASSING.iter().any(|class| code.starts_with(class)) {
            Self::Lost(fault)
        } else if code == NO_PUBLICATION {
            // The transactions after this one are as unreadable, until the publication is there.
            Self::Undecodable {
                cause: "the publication did not exist at that point".into(),
                transaction: None,
            }
        } else {
            // Postgres' own words may quote a value, as when a row filter fails on it.
            let cause = format!("Postgres fails on it with SQLSTATE {code}, and its log says why");
            Self::Undecodable { cause, transaction }
        }
    }
}
