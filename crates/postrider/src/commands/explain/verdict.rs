//! The state of one message, and how that is known. There is no I/O here.

use postrider_admin::operator::Entry;
use postrider_event::{Cause, LetterId};
use serde::Serialize;

use super::cases::RowMark;
use crate::output;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum State {
    Unread,
    Scheduled,
    Spooled,
    DeadLetter,
    Discarded,
    Delivered,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Basis {
    /// The database says so.
    Record,
    /// It follows from what the database does not say.
    Inferred,
}

#[derive(Debug, Serialize)]
pub(super) struct Verdict {
    pub state: State,
    pub basis: Basis,
    pub why: String,
    /// The message's own dead letter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub letter: Option<LetterId>,
    /// The dead letter that it waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub behind: Option<LetterId>,
}

/// What is known of a message that waits nowhere.
#[derive(Clone, Copy)]
pub(super) struct Absence<'a> {
    pub row: Option<&'a RowMark>,
    /// Whether another route of its event waits, which shows that the relay has read the event.
    pub event_was_read: bool,
    /// Whether the slot was searched to its end, and has no hole.
    pub slot_was_searched: bool,
    /// Whether today's config can make the message at all.
    pub can_be_made: bool,
    /// Whether the event has no other message.
    pub is_only_message: bool,
}

impl Verdict {
    fn new(state: State, basis: Basis, why: impl Into<String>) -> Self {
        Self {
            state,
            basis,
            why: why.into(),
            letter: None,
            behind: None,
        }
    }

    pub(super) fn unread() -> Self {
        let why = "the relay has yet to read it, or to save that it was sent. If that lasts, see `postrider status`";
        Self::new(State::Unread, Basis::Record, why)
    }

    /// `due_at` is in microseconds since 1970.
    pub(super) fn scheduled(due_at: i64) -> Self {
        let time = jiff::Timestamp::from_microsecond(due_at).unwrap_or(jiff::Timestamp::MAX);
        let why = format!(
            "it waits in Postgres until {time}, and then goes through the routes of that time"
        );
        Self::new(State::Scheduled, Basis::Record, why)
    }

    /// `holder` is the oldest letter that holds the message's key.
    pub(super) fn spooled(cause: Cause, holder: Option<LetterId>) -> Self {
        let mut why = format!("it waits in Postgres because {}", cause.explanation());
        if let Some(id) = holder {
            why += &format!(". See `postrider dlq show {id}`");
        }
        Self {
            behind: holder,
            ..Self::new(State::Spooled, Basis::Record, why)
        }
    }

    pub(super) fn letter(entry: &Entry, holder: Option<LetterId>) -> Self {
        let Entry {
            id, state, reason, ..
        } = entry;
        let behind = holder.filter(|holder| entry.holds_key && holder < id);
        let why = match behind {
            Some(first) => format!(
                "letter {id} is held behind letter {first}. See `postrider dlq show {first}`"
            ),
            None => format!(
                "letter {id} is {state}, as {reason}: {}. See `postrider dlq show {id}`",
                output::abridged(&entry.error)
            ),
        };
        Self {
            letter: Some(*id),
            behind,
            ..Self::new(State::DeadLetter, Basis::Record, why)
        }
    }

    pub(super) fn absent(absence: Absence<'_>) -> Self {
        let unknown = |why| Self::new(State::Unknown, Basis::Inferred, why);
        let delivered = |why| Self::new(State::Delivered, Basis::Inferred, why);
        match absence {
            Absence {
                row: Some(RowMark::Published(time)),
                ..
            } => {
                let why = format!("its row was marked as published at {time}");
                Self::new(State::Delivered, Basis::Record, why)
            }
            Absence {
                row: Some(RowMark::Discarded),
                is_only_message: true,
                ..
            } => {
                let why = "its dead letter was discarded, or it was scheduled and cancelled. Only a backfill can have sent it";
                Self::new(State::Discarded, Basis::Record, why)
            }
            Absence {
                row: Some(RowMark::Discarded),
                ..
            } => unknown("a dead letter of its event was discarded, on this route or another"),
            Absence {
                row: Some(RowMark::InGap),
                event_was_read: false,
                ..
            } => unknown(
                "it waits nowhere, and its row may be from a hole that was not recovered. See `postrider status`",
            ),
            Absence {
                slot_was_searched: false,
                event_was_read: false,
                ..
            } => unknown("it is not stored, but it may still be in the slot or in a hole"),
            Absence {
                can_be_made: false, ..
            } => unknown(
                "today's config would make it a dead letter, and it is none: it was sent under \
                 another config or after an edit, or it was discarded",
            ),
            Absence {
                event_was_read: true,
                ..
            } => delivered(
                "the relay has read the event, and keeps nothing for this route. \
                 A discard or a route that was added since would look the same",
            ),
            Absence {
                row: Some(RowMark::NotCleanedUp),
                ..
            } => unknown(
                "it waits nowhere, yet its row is neither marked nor deleted: it was skipped \
                 at the set-up, or sent before `after_publish` was set",
            ),
            Absence { .. } => {
                delivered("it waits nowhere. A row that the set-up skipped would look the same")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Absence<'_> = Absence {
        row: Some(&RowMark::SaysNothing),
        event_was_read: false,
        slot_was_searched: true,
        can_be_made: true,
        is_only_message: false,
    };

    #[test]
    fn only_a_mark_makes_a_delivery_a_record() {
        assert_eq!(Verdict::absent(PLAIN).basis, Basis::Inferred);
        let published = RowMark::Published("noon".into());
        let marked = Verdict::absent(Absence {
            row: Some(&published),
            ..PLAIN
        });
        assert_eq!(
            (marked.state, marked.basis),
            (State::Delivered, Basis::Record)
        );
    }

    #[test]
    fn a_message_is_not_called_delivered_against_any_sign_that_it_was_not() {
        assert_eq!(Verdict::absent(PLAIN).state, State::Delivered);
        for doubtful in [
            Absence {
                slot_was_searched: false,
                ..PLAIN
            },
            Absence {
                can_be_made: false,
                ..PLAIN
            },
            Absence {
                row: Some(&RowMark::NotCleanedUp),
                ..PLAIN
            },
            Absence {
                row: Some(&RowMark::Discarded),
                ..PLAIN
            },
        ] {
            assert_eq!(Verdict::absent(doubtful).state, State::Unknown);
        }
    }

    #[test]
    fn a_row_stays_unmarked_while_another_route_waits() {
        let row = Some(&RowMark::NotCleanedUp);
        assert_eq!(
            Verdict::absent(Absence {
                row,
                event_was_read: true,
                ..PLAIN
            })
            .state,
            State::Delivered
        );
    }
}
