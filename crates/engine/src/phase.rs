//! The phases of a term as leader.
//!
//! ```text
//!  Reading ──▶ Draining ──▶ AwaitingAnswers ──▶ ClosingSinks ──▶ LastSave ──▶ Ended
//!     └───────────────────────────▲
//! ```
//!
//! From any phase, the term ends at once if nothing more can be saved.

use postrider_event::{BrokerId, Fault, Lsn, StreamAhead};

use crate::limits::Time;

/// Why a term ends, which says what the driver does next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    /// It was told to stop, or has reached its goal. Every answer is saved.
    Finished,
    /// It was told to stop, and Postgres did not take the last save in time.
    StoppedUnsaved,
    /// It was told to end, so that the next term can begin with other settings. Every answer is saved.
    Reconfigure,
    /// Start over, as far as the fault's retry class allows.
    Failed(Fault),
    /// What comes next in the slot stops the leader, and would again. Halt until a person acts.
    Stuck(Fault),
    /// The slot has skipped events, or can't be read any further. Record this cause as a hole.
    Hole(String),
    /// Move the slot to here without reading it, which an operator has accepted, and start over.
    Skip(Lsn),
    /// All before here is saved. Move the slot there, and read on with a new connection.
    Reopen(Lsn),
    /// A stream is past the checkpoint, or may be, and was sent nothing. Find out with an
    /// [`IdSearch`](crate::IdSearch) whether the database was restored, and start over.
    StreamAhead(BrokerId, StreamAhead),
}

/// What the leader is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It reads events and publishes them.
    Reading,
    /// It reads no more, and goes on publishing until all that it has read is settled.
    Draining(End),
    /// It publishes no more, and waits for the answers to what it has sent.
    AwaitingAnswers {
        /// Why.
        end: End,
        /// When it stops waiting.
        until: Time,
    },
    /// It waits for the sinks to close, after which no message can be answered.
    ClosingSinks(End),
    /// It saves the last answers.
    LastSave(End),
    /// The term is over.
    Ended(End),
}

impl Phase {
    /// Whether messages may be sent and stored letters loaded.
    pub(crate) fn publishes(&self) -> bool {
        matches!(self, Self::Reading | Self::Draining(_))
    }

    /// Its name in the log.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Reading => "reading",
            Self::Draining(_) => "draining",
            Self::AwaitingAnswers { .. } => "awaiting answers",
            Self::ClosingSinks(_) => "closing the sinks",
            Self::LastSave(_) => "making the last save",
            Self::Ended(_) => "ended",
        }
    }
}
