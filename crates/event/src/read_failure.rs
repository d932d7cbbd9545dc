//! Why a source of events ends, and whether reading it again can help.

use crate::{Fault, Lsn};

/// Why nothing more can be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReadFailure {
    /// The connection or the server failed. The same WAL can be read again.
    Lost(Fault),
    /// What comes next in the slot can never be read.
    Undecodable {
        /// Why. It quotes no row.
        cause: String,
        /// Where its transaction commits, if Postgres had begun to send it.
        transaction: Option<Lsn>,
    },
    /// What comes next can't be relayed until a person acts.
    Unsupported(Fault),
}

impl From<Fault> for ReadFailure {
    fn from(fault: Fault) -> Self {
        Self::Lost(fault)
    }
}

/// How the cause of a hole begins if Postgres can't decode what comes next.
pub const UNDECODABLE: &str = "the slot can't be read any further";
