//! What the simulation writes on each message, to know it again at the broker.

use std::fmt;

use postrider_event::{LetterId, Message};

use crate::routes::Target;

/// Counts a schedule's events from 0.
pub(crate) type EventNumber = usize;

/// Which version of which stored letter a message was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Replayed {
    pub letter: LetterId,
    /// How often an operator had edited it. Any edit mends an event's flaw.
    pub edits: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Label {
    pub event: EventNumber,
    pub target: Target,
    /// None for a message made from the WAL.
    pub replayed: Option<Replayed>,
}

impl Label {
    /// It travels in the message's timestamp. Letter ids count from 1.
    pub(crate) fn to_timestamp(self) -> u64 {
        let letter = self.replayed.map_or(0, |replayed| replayed.letter as u64);
        let edits = self.replayed.map_or(0, |replayed| replayed.edits);
        letter << 48 | u64::from(edits) << 32 | (self.target as u64) << 16 | self.event as u64
    }

    pub(crate) fn of(message: &Message) -> Self {
        let part = |shift: u32| (message.properties.timestamp >> shift) as u16;
        let replayed = Replayed {
            letter: part(48).into(),
            edits: part(32),
        };
        Self {
            event: part(0).into(),
            target: Target::ALL[usize::from(part(16))],
            replayed: (replayed.letter > 0).then_some(replayed),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event {} for {}", self.event, self.target.name())?;
        match self.replayed {
            Some(Replayed { letter, edits }) => write!(f, " (letter {letter}, edit {edits})"),
            None => Ok(()),
        }
    }
}
