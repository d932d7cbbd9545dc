//! One message, from its routing until it is settled.

use std::sync::Arc;

use postrider_event::{Discipline, Dispatch, KeyId, LetterId, Message};

use crate::ledger::EntryId;

/// Where a message comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// An event that was read from the source.
    Live {
        entry: EntryId,
        /// The number by which a stream drops repeats.
        sequence: Option<u64>,
    },
    /// A stored letter.
    Replay(LetterId),
}

/// Names the messages that keep their order among each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum LineId {
    /// A key's live events, and the stored letters that they wait for.
    Main(KeyId),
    /// Replays of a key's letters that hold nothing. Later events have long overtaken those, so they
    /// neither wait for the key nor make it wait.
    Late(KeyId),
}

pub(crate) struct Flight {
    pub origin: Origin,
    /// None for an event without a key.
    pub line: Option<LineId>,
    pub dispatch: Dispatch,
}

impl Flight {
    /// For a flight that is sent.
    pub(crate) fn message(&self) -> &Arc<Message> {
        self.dispatch
            .message
            .as_ref()
            .expect("a failure is never sent")
    }

    /// A replay has no sequence number, and a later letter must be able to stay stored if it fails.
    pub(crate) fn discipline(&self) -> Discipline {
        match self.origin {
            Origin::Live { .. } => self.dispatch.route.discipline(),
            Origin::Replay(_) => Discipline::OneAtATime,
        }
    }
}
