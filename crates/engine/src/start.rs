//! What an engine is told when it starts.

use postrider_event::{BrokerId, Hold, Lsn, Progress, Sink};

use crate::{limits::Limits, routes::Routes};

/// Where the events come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// A replication slot, after any rows that its tables held when it was made.
    Slot {
        /// Where the slot stood when it was created or adopted.
        start_lsn: Lsn,
        /// An operator has accepted that events before this may be missing.
        gap_until: Lsn,
        /// Whether a connection that has read WAL from inside that gap may skip later events too.
        is_misled_by_gap: bool,
    },
    /// A scan of a table, beside the leader. Its events are late anyway. So they get no sequence
    /// numbers, nothing is spooled, their dead letters hold no key, and the stored letters are left to the leader.
    Scan,
}

/// How long to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Until told to stop. Nobody waits for the result, so every outage is outlasted.
    Forever,
    /// Until all that committed before this is settled.
    Until(Lsn),
    /// Until the source has no more events.
    EndOfSource,
}

/// All that an engine needs to begin.
#[derive(Clone, Debug)]
pub struct Start {
    /// The bounds to keep.
    pub limits: Limits,
    /// Where the events come from.
    pub source: Source,
    /// How long to go on.
    pub goal: Goal,
    /// Today's routes.
    pub routes: Routes,
    /// Changes whenever the same event might become different messages.
    pub routing: u64,
    /// The brokers for which the driver can answer [`Command::ReadBroker`](crate::Command::ReadBroker).
    pub readable_brokers: Vec<BrokerId>,
    /// The sinks that are running.
    pub sinks: Vec<Sink>,
    /// The saved progress.
    pub progress: Progress,
    /// The stored letters that keys wait for, oldest first.
    pub holds: Vec<Hold>,
    /// Whether saves list the delivered records, so that their rows can be marked or deleted.
    pub lists_delivered: bool,
    /// Whether to keep a [`Note`](crate::Note) of each decision.
    pub keeps_notes: bool,
}
