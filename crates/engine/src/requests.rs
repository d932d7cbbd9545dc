//! Which of an operator's requests wins, and what a stored letter's row asks of the leader.

use postrider_event::{Due, Letter, Request};

/// Where a letter is when an operator asks for something.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    /// Only in the table.
    Stored,
    /// A leader has loaded it, and may have handed it to the broker. Nothing can call that back.
    BeingSent,
}

impl Whereabouts {
    /// Both.
    pub const ALL: [Self; 2] = [Self::Stored, Self::BeingSent];
}

/// Whether a new request takes the place of the `pending` one. If not, the operator must be told.
pub fn may_request(new: Request, pending: Option<Request>, whereabouts: Whereabouts) -> bool {
    match (new, pending) {
        // A discard is final from the moment in which it is accepted.
        (Request::Replay, Some(Request::Discard)) => false,
        (Request::Discard, Some(Request::Discard)) => true,
        // If the attempt under way fails, this request brings another.
        (Request::Replay, _) => true,
        (Request::Discard, _) => whereabouts == Whereabouts::Stored,
    }
}

/// Whether an edit would be what the broker gets. If not, the operator must be told.
pub fn may_edit(whereabouts: Whereabouts) -> bool {
    whereabouts == Whereabouts::Stored
}

/// What the leader does with a letter that it has fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    Discard,
    /// Send it, because a replay or a retry is due.
    Release,
    /// Leave it, and those behind it, until its replay or retry is due.
    Postpone,
    /// Send it if it only waited for the letters before it.
    FollowOn,
}

pub(crate) fn intent(letter: &Letter) -> Intent {
    match (letter.request, letter.due) {
        (Some(Request::Discard), _) => Intent::Discard,
        (_, Due::Now) => Intent::Release,
        (_, Due::Later) => Intent::Postpone,
        (_, Due::Never) => Intent::FollowOn,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_discard_beats_a_replay_unless_the_letter_is_being_sent() {
        assert!(may_request(
            Request::Discard,
            Some(Request::Replay),
            Whereabouts::Stored
        ));
        assert!(!may_request(
            Request::Discard,
            Some(Request::Replay),
            Whereabouts::BeingSent
        ));
        assert!(!may_request(
            Request::Replay,
            Some(Request::Discard),
            Whereabouts::Stored
        ));
    }
}
