//! A record of each decision, for the debug log and for the simulation's traces.

use std::{fmt, sync::Arc};

use postrider_event::{Cause, LetterId, LetterState, Reason, Record, RoutePolicy};

use crate::key::KeyState;

/// What happened to an event or to one of its messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Happening {
    /// It was read from the source.
    Read,
    /// It was read again, and an earlier leader had settled it.
    AlreadySettled,
    /// It waits for its key, which is in this state.
    Waits(KeyState),
    /// It was handed to its sink.
    Sent,
    /// The broker took it.
    Confirmed,
    /// The broker refused it for now.
    Nacked,
    /// No queue took it, and its route lets that pass.
    Dropped,
    /// The next save stores it as a dead letter, or keeps it one.
    Stored(LetterState, Reason),
    /// The next save puts it into the spool.
    Spooled(Cause),
    /// It was loaded from the spool.
    Unspooled,
    /// The next save stores it until its time.
    Scheduled,
    /// It was loaded, because its time has come.
    Due,
    /// Its sink gave it back, because an earlier message of its burst was not confirmed.
    GivenBack,
    /// Its letter was loaded to be sent.
    Loaded,
    /// Its letter is to be sent once the earlier letters of its key are gone.
    Queued,
    /// Its letter is dropped, as an operator asked.
    Discarded,
}

impl fmt::Display for Happening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read => f.write_str("read"),
            Self::AlreadySettled => f.write_str("skipped, because it was settled before"),
            Self::Waits(KeyState::Idle) => f.write_str("waits behind other events"),
            Self::Waits(KeyState::Sending { .. }) => {
                f.write_str("waits for the broker to answer an earlier event of its key")
            }
            Self::Waits(_) => f.write_str("waits for the dead letters of its key"),
            Self::Sent => f.write_str("sent"),
            Self::Confirmed => f.write_str("confirmed"),
            Self::Nacked => f.write_str("refused by the broker for now, and will be sent again"),
            Self::Dropped => f.write_str("dropped, because no queue takes it"),
            Self::Stored(state, reason) => write!(
                f,
                "stored as a {} letter, with the reason {}",
                state.name(),
                reason.name()
            ),
            Self::Spooled(cause) => write!(f, "spooled, because {}", cause.explanation()),
            Self::Unspooled => f.write_str("loaded from the spool"),
            Self::Scheduled => f.write_str("stored until it is due"),
            Self::Due => f.write_str("loaded, because it is due"),
            Self::GivenBack => f.write_str("given back by its sink, and will be sent again"),
            Self::Loaded => f.write_str("loaded from the dead letters"),
            Self::Queued => f.write_str("queued behind an earlier dead letter of its key"),
            Self::Discarded => f.write_str("discarded"),
        }
    }
}

/// One decision about one event.
#[derive(Clone, Debug)]
pub struct Note {
    /// What happened.
    pub happening: Happening,
    /// The event. It has the payload, so only its id and position may be shown.
    pub record: Arc<Record>,
    /// The route, if only its message is meant.
    pub route: Option<Arc<RoutePolicy>>,
    /// The stored letter, if the event came from one.
    pub letter: Option<LetterId>,
}

/// Collects notes, or nothing if nobody wants them.
pub(crate) struct Notes(Option<Vec<Note>>);

impl Notes {
    pub(crate) fn new(are_wanted: bool) -> Self {
        Self(are_wanted.then(Vec::new))
    }

    pub(crate) fn are_wanted(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn add(&mut self, note: impl FnOnce() -> Note) {
        if let Some(notes) = &mut self.0 {
            notes.push(note());
        }
    }

    pub(crate) fn take(&mut self) -> Vec<Note> {
        self.0.as_mut().map(std::mem::take).unwrap_or_default()
    }
}
