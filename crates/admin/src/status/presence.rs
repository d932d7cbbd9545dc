//! Which relay speaks for a slot.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::Connection;
use postrider_replication::slot::Slot;

use super::record::{self, Recorded};

const POLL: Duration = Duration::from_millis(100);
/// A relay that has just taken the slot needs a moment to say so.
const POLLS_FOR_AN_ANSWER: u32 = 15;

/// Whether a relay is there to answer for a slot.
#[derive(Clone, Debug, PartialEq)]
pub enum Presence {
    /// The leader answers. If there is none, a relay that is trying to become it does.
    Answering(Recorded),
    /// The slot is held by something that gives no current answer.
    Silent {
        /// The server process that holds the slot.
        reader_pid: i32,
        /// What its relay last said.
        last: Option<Recorded>,
    },
    /// No relay is alive.
    Absent {
        /// What the last one said.
        last: Option<Recorded>,
    },
}

impl Presence {
    /// Reads the slot and its relays' answers.
    pub async fn find(connection: &Connection, slot: &str) -> Result<Self> {
        for _ in 0..POLLS_FOR_AN_ANSWER {
            match Self::look(connection, slot).await? {
                Self::Silent { .. } => tokio::time::sleep(POLL).await,
                found => return Ok(found),
            }
        }
        Self::look(connection, slot).await
    }

    async fn look(connection: &Connection, slot: &str) -> Result<Self> {
        let found = Slot::find(connection, slot).await?;
        let reader_pid = found.and_then(|slot| slot.active_pid);
        let answers = record::read(connection, slot).await?;
        Ok(Self::judge(reader_pid, &answers))
    }

    /// `answers` has the newest first.
    fn judge(reader_pid: Option<i32>, answers: &[Recorded]) -> Self {
        let current = || answers.iter().filter(|recorded| recorded.is_current);
        let Some(reader_pid) = reader_pid else {
            // Of several relays that have lost the slot, one that knows why is the one to hear.
            let troubled = current().find(|recorded| recorded.answer.reason.is_some());
            return match troubled.or(current().next()) {
                Some(recorded) => Self::Answering(recorded.clone()),
                None => Self::Absent {
                    last: answers.first().cloned(),
                },
            };
        };
        let is_leaders = |recorded: &&Recorded| recorded.answer.reader_pid == Some(reader_pid);
        let leaders = answers.iter().find(is_leaders);
        // A relay holds the slot without a reader of its own while it creates or searches the slot.
        let troubled = current().find(|recorded| recorded.answer.reason.is_some());
        match leaders.or(troubled) {
            Some(recorded) if recorded.is_current => Self::Answering(recorded.clone()),
            last => Self::Silent {
                reader_pid,
                last: last.cloned(),
            },
        }
    }
}

/// Says that the process that holds the slot gives no answer.
pub(crate) fn silence(reader_pid: i32) -> Fault {
    let what = format!(
        "server process {reader_pid} holds the slot, but no relay gives a current answer for it"
    );
    let fix = "It may serve `run --once`, an older version, another program, or a relay that is \
        frozen or can't write to postrider.relay_states. See that relay's status page and log.";
    Fault::new(FaultKind::Unknown, what).with_fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::{record::Answer, state::State};

    fn current(state: State, reader_pid: Option<i32>) -> Recorded {
        let reason = (state != State::Streaming).then(|| Fault::new(FaultKind::Setup, "why"));
        Recorded {
            answer: Answer {
                state,
                reason,
                reader_pid,
            },
            age_seconds: 0.0,
            is_current: true,
        }
    }

    #[test]
    fn the_leader_is_heard_ahead_of_a_newer_relay_that_has_halted() {
        let leader = current(State::Streaming, Some(7));
        let answers = [current(State::Halted, None), leader.clone()];
        assert_eq!(
            Presence::judge(Some(7), &answers),
            Presence::Answering(leader)
        );
        assert_eq!(
            Presence::judge(None, &answers),
            Presence::Answering(answers[0].clone())
        );
    }

    #[test]
    fn a_stale_answer_is_never_given_as_the_state() {
        let stale = Recorded {
            is_current: false,
            ..current(State::Streaming, Some(7))
        };
        let last = Some(stale.clone());
        let answers = [stale];
        let silent = Presence::Silent {
            reader_pid: 7,
            last: last.clone(),
        };
        assert_eq!(Presence::judge(Some(7), &answers), silent);
        assert_eq!(Presence::judge(None, &answers), Presence::Absent { last });
    }

    #[test]
    fn a_relay_that_has_lost_the_slot_unawares_does_not_vouch_for_its_new_holder() {
        let answers = [current(State::Streaming, Some(7))];
        let silent = Presence::Silent {
            reader_pid: 8,
            last: None,
        };
        assert_eq!(Presence::judge(Some(8), &answers), silent);
    }
}
