//! The state machine of one key. Live events and replays both leave through it.
//!
//! A key goes between `Idle` and `Sending` until a message becomes a dead letter that holds it. It is then
//! `Parked`. Once its first letter is released, it goes between `Loading` and `Replaying` until a letter fails
//! again, or until none is left and it is `Saving`. docs/architecture.md has the diagram.

use std::collections::VecDeque;

use postrider_event::{Discipline, LineNumber, Ticket};

use crate::letter_line::{LetterLine, WaitsFor};

/// What a key is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeyState {
    /// It has nothing with the broker, and no stored letters.
    #[default]
    Idle,
    /// It has messages with the broker, and no stored letters.
    Sending {
        /// How many they are.
        unanswered: u32,
        /// Their discipline, which says whether more may follow.
        discipline: Discipline,
    },
    /// Its first stored letter waits for an operator or for its next retry.
    Parked,
    /// Its first stored letter is free to go, once it has been fetched.
    Loading,
    /// A message of its first stored letter is with the broker.
    Replaying,
    /// Its last stored letter is gone, but a crash would still bring it back.
    Saving,
}

/// What a key needs to know of the message at the front of one of its queues.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    /// Whether it belongs to one of the stored letters that the key waits for.
    pub is_awaited_letter: bool,
    pub discipline: Discipline,
    /// Whether routing or the broker has failed on it.
    pub has_failed: bool,
}

/// What happens to that message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    Send,
    /// Its failure is final: a live message becomes a dead letter, and a replay's letter stays one.
    Fail,
    /// It is stored behind the key's letters.
    Store,
    /// It waits for the broker's answer to an earlier message.
    AwaitAnswer,
    /// It waits for the key's last few letters to leave.
    AwaitLetters,
}

impl Candidate {
    /// Its step if nothing is in its way.
    pub(crate) fn unhindered(self) -> Step {
        if self.has_failed {
            Step::Fail
        } else {
            Step::Send
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Key {
    state: KeyState,
    /// Most keys never have any, so they take no room here.
    letters: Option<Box<LetterLine>>,
    /// The messages in memory that come after those letters, in commit order.
    pub waiting: VecDeque<Ticket>,
    /// The line of the spool that its latest message came from, or 0 for the source.
    pub last_origin: Option<LineNumber>,
}

impl Key {
    pub(crate) fn state(&self) -> KeyState {
        self.state
    }

    /// Whether forgetting it would change nothing.
    pub(crate) fn is_unused(&self) -> bool {
        self.state == KeyState::Idle && self.waiting.is_empty()
    }

    /// `few_letters` is as many letters as a live message waits for in memory.
    pub(crate) fn step(&self, message: Candidate, few_letters: usize) -> Step {
        match self.state {
            KeyState::Idle => message.unhindered(),
            KeyState::Sending { discipline, .. } => {
                let is_alone =
                    discipline != message.discipline || discipline == Discipline::OneAtATime;
                // A letter must not be stored while an earlier message is unsettled. After a crash,
                // that message would find its key held by a later one.
                if is_alone || message.has_failed {
                    Step::AwaitAnswer
                } else {
                    Step::Send
                }
            }
            KeyState::Replaying if message.is_awaited_letter => Step::AwaitAnswer,
            KeyState::Loading if message.is_awaited_letter => message.unhindered(),
            KeyState::Parked | KeyState::Loading | KeyState::Replaying | KeyState::Saving => {
                // If every new event of a busy key were stored, its letters would never run out.
                let is_nearly_free = self.letters().is_some_and(|letters| {
                    !letters.has_unreleased() && letters.len() <= few_letters
                });
                if is_nearly_free {
                    Step::AwaitLetters
                } else {
                    Step::Store
                }
            }
        }
    }

    /// Takes note of a [`Step::Send`].
    pub(crate) fn sent(&mut self, discipline: Discipline) {
        self.state = match self.state {
            KeyState::Idle => KeyState::Sending {
                unanswered: 1,
                discipline,
            },
            KeyState::Sending { unanswered, .. } => KeyState::Sending {
                unanswered: unanswered + 1,
                discipline,
            },
            KeyState::Loading => KeyState::Replaying,
            state => unreachable!("nothing is sent while a key is {state:?}"),
        };
    }

    /// Takes note of the broker's final answer to a message. A nack is not final.
    pub(crate) fn answered(&mut self) {
        self.state = match self.state {
            KeyState::Sending { unanswered: 1, .. } => KeyState::Idle,
            KeyState::Sending {
                unanswered,
                discipline,
            } => KeyState::Sending {
                unanswered: unanswered - 1,
                discipline,
            },
            KeyState::Replaying => KeyState::Loading,
            state => unreachable!("nothing is answered while a key is {state:?}"),
        };
    }

    pub(crate) fn letters(&self) -> Option<&LetterLine> {
        self.letters.as_deref()
    }

    /// Changes its stored letters, and enters the state that they then call for.
    pub(crate) fn change_letters<T>(&mut self, change: impl FnOnce(&mut LetterLine) -> T) -> T {
        assert!(
            !matches!(self.state, KeyState::Sending { .. }),
            "a key that has live messages with the broker gets no letters"
        );
        let letters = self.letters.get_or_insert_default();
        let outcome = change(letters);
        self.state = match letters.first() {
            _ if self.state == KeyState::Replaying => KeyState::Replaying,
            Some(WaitsFor::Release) => KeyState::Parked,
            Some(WaitsFor::ItsTurn) => KeyState::Loading,
            None if letters.is_finished() => KeyState::Idle,
            None => KeyState::Saving,
        };
        if self.state == KeyState::Idle {
            self.letters = None;
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FEW: usize = 2;
    const LIVE: Candidate = Candidate {
        is_awaited_letter: false,
        discipline: Discipline::OneAtATime,
        has_failed: false,
    };
    const PIPELINED: Candidate = Candidate {
        discipline: Discipline::Pipelined,
        ..LIVE
    };
    const REPLAY: Candidate = Candidate {
        is_awaited_letter: true,
        ..LIVE
    };

    #[test]
    fn only_pipelined_messages_follow_each_other_unanswered() {
        let mut key = Key::default();
        key.sent(Discipline::OneAtATime);
        assert_eq!(
            [LIVE, PIPELINED].map(|next| key.step(next, FEW)),
            [Step::AwaitAnswer; 2]
        );
        key.answered();
        key.sent(Discipline::Pipelined);
        assert_eq!(
            [LIVE, PIPELINED].map(|next| key.step(next, FEW)),
            [Step::AwaitAnswer, Step::Send]
        );
    }

    #[test]
    fn a_failed_message_is_parked_only_once_the_earlier_ones_are_answered() {
        let failed = Candidate {
            has_failed: true,
            ..PIPELINED
        };
        let mut key = Key::default();
        key.sent(Discipline::Pipelined);
        assert_eq!(key.step(failed, FEW), Step::AwaitAnswer);
        key.answered();
        assert_eq!(key.step(failed, FEW), Step::Fail);
    }

    #[test]
    fn a_parked_key_goes_through_a_replay_and_a_save_before_it_is_free() {
        let mut key = Key::default();
        key.change_letters(|letters| letters.push(Some(1), WaitsFor::Release));
        assert_eq!(
            (key.state(), key.step(LIVE, FEW)),
            (KeyState::Parked, Step::Store)
        );

        key.change_letters(|letters| letters.set_waits_for(1, WaitsFor::ItsTurn));
        assert_eq!(
            (key.state(), key.step(REPLAY, FEW)),
            (KeyState::Loading, Step::Send)
        );

        key.sent(Discipline::OneAtATime);
        assert_eq!(
            (key.state(), key.step(REPLAY, FEW)),
            (KeyState::Replaying, Step::AwaitAnswer)
        );

        key.answered();
        key.change_letters(|letters| {
            letters.remove(1);
            letters.change_made();
        });
        assert_eq!(
            (key.state(), key.step(LIVE, FEW)),
            (KeyState::Saving, Step::AwaitLetters)
        );

        key.change_letters(LetterLine::change_saved);
        assert!(key.is_unused());
    }

    #[test]
    fn a_live_message_is_stored_behind_many_letters_and_waits_behind_few() {
        let mut key = Key::default();
        for (id, step) in [
            (1, Step::AwaitLetters),
            (2, Step::AwaitLetters),
            (3, Step::Store),
        ] {
            key.change_letters(|letters| letters.push(Some(id), WaitsFor::ItsTurn));
            assert_eq!(key.step(LIVE, FEW), step);
        }
    }
}
