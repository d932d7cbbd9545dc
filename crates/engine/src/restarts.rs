//! What a relay does after a fault has ended its term, or has kept one from beginning.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Retry};

use crate::pause::pause_after;

/// How often a halted relay looks whether a person has acted.
const HALT_POLL: Duration = Duration::from_secs(1);
/// A fault after an attempt of this length starts a new series of pauses.
const STEADY_ATTEMPT: Duration = Duration::from_secs(3);
/// A term that lasts this long without progress may have been waiting for a huge transaction.
const LONG_TERM: Duration = Duration::from_secs(20);

/// The pauses after this many slow faults in a row add up to about 30 s.
const ONCE_FAILURES: u32 = 12;

/// How long to relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Until told to stop.
    Forever,
    /// Until all that was committed before the start is settled. Someone waits for the result.
    Once,
}

/// What to do about a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Restart {
    /// Exit with it.
    Never,
    /// Log it, and start over.
    AtOnce,
    /// Show this state, and start over after the pause.
    After(Duration, Stall),
}

/// Why a relay is neither leader nor standby.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stall {
    /// It has yet to reach Postgres.
    Starting,
    /// It has lost Postgres.
    Reconnecting,
    /// Postgres answers with an error that is not expected to pass soon.
    Blocked,
    /// A person must act.
    Halted,
}

/// What a relay remembers from one attempt to lead to the next.
#[derive(Clone, Debug)]
pub struct Restarts {
    mode: Mode,
    has_started: bool,
    failures: u32,
    fruitless_terms: u32,
}

impl Restarts {
    /// For a relay that has done nothing yet.
    pub fn new(mode: Mode) -> Self {
        Self {
            mode,
            has_started: false,
            failures: 0,
            fruitless_terms: 0,
        }
    }

    /// How long it relays.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Takes note that the config was found to fit the database. From now on, a relay that runs for
    /// ever halts where it would have exited.
    pub fn handle_started(&mut self) {
        self.has_started = true;
    }

    /// Whether [`Self::handle_started`] was called, or the relay has halted.
    pub fn has_started(&self) -> bool {
        self.has_started
    }

    /// Takes note of a term that has ended with a fault.
    pub fn handle_failed_term(&mut self, lasted: Duration, has_progressed: bool) {
        if has_progressed {
            self.failures = 0;
            self.fruitless_terms = 0;
        } else if lasted > LONG_TERM {
            self.fruitless_terms += 1;
        }
    }

    /// How many terms since the last progress have read for long, and failed.
    pub fn fruitless_terms(&self) -> u32 {
        self.fruitless_terms
    }

    /// Whether the relay would exit on this fault.
    pub fn is_fatal(&self, fault: &Fault) -> bool {
        self.stall(fault.retry()).is_none()
    }

    /// Takes the fault that ended an attempt of this length.
    pub fn handle_fault(&mut self, fault: &Fault, lasted: Duration) -> Restart {
        if fault.kind == FaultKind::TableChanged {
            return Restart::AtOnce;
        }
        let Some(stall) = self.stall(fault.retry()) else {
            return Restart::Never;
        };
        if stall == Stall::Halted {
            self.has_started = true;
            return Restart::After(HALT_POLL, stall);
        }
        if lasted > STEADY_ATTEMPT {
            self.failures = 0;
        }
        let pause = pause_after(fault.retry(), self.failures);
        self.failures += 1;
        Restart::After(pause, stall)
    }

    /// None if the relay exits.
    fn stall(&self, retry: Retry) -> Option<Stall> {
        match (self.mode, self.has_started, retry) {
            (Mode::Once, true, Retry::Soon) => Some(Stall::Reconnecting),
            (Mode::Once, true, Retry::Slowly) if self.failures < ONCE_FAILURES => {
                Some(Stall::Blocked)
            }
            (Mode::Once, _, _) => None,
            // A mistake in a new config should fail the deployment that brings it.
            (Mode::Forever, false, Retry::AfterChange | Retry::Never) => None,
            (Mode::Forever, false, Retry::Soon | Retry::Slowly) => Some(Stall::Starting),
            (Mode::Forever, true, Retry::Soon) => Some(Stall::Reconnecting),
            (Mode::Forever, true, Retry::Slowly) => Some(Stall::Blocked),
            (Mode::Forever, true, Retry::AfterChange | Retry::Never)
            | (Mode::Forever, _, Retry::AfterDecision) => Some(Stall::Halted),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn react(restarts: &mut Restarts, kind: FaultKind) -> Restart {
        restarts.handle_fault(&Fault::new(kind, ""), Duration::ZERO)
    }

    fn started(mode: Mode) -> Restarts {
        let mut restarts = Restarts::new(mode);
        restarts.handle_started();
        restarts
    }

    #[test]
    fn a_wrong_password_fails_a_new_relay_and_halts_a_running_one() {
        assert_eq!(
            react(&mut Restarts::new(Mode::Forever), FaultKind::PostgresLogin),
            Restart::Never
        );
        assert_eq!(
            react(&mut started(Mode::Forever), FaultKind::PostgresLogin),
            Restart::After(HALT_POLL, Stall::Halted)
        );
    }

    #[test]
    fn an_unknown_error_blocks_a_running_relay_with_pauses_that_grow() {
        let mut restarts = started(Mode::Forever);
        let reactions = [(); 9].map(|()| react(&mut restarts, FaultKind::Unknown));
        let expected = [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000]
            .map(|millis| Restart::After(Duration::from_millis(millis), Stall::Blocked));
        assert_eq!(reactions, expected);
    }

    #[test]
    fn a_drain_outlasts_a_lost_connection_but_no_lasting_error() {
        let mut restarts = started(Mode::Once);
        assert!(matches!(
            react(&mut restarts, FaultKind::ConnectionLost),
            Restart::After(_, Stall::Reconnecting)
        ));
        for _ in 1..ONCE_FAILURES {
            assert_ne!(react(&mut restarts, FaultKind::Unknown), Restart::Never);
        }
        for kind in [FaultKind::Unknown, FaultKind::Hole, FaultKind::Privilege] {
            assert_eq!(react(&mut restarts, kind), Restart::Never);
        }
    }

    #[test]
    fn only_long_terms_without_progress_count_as_fruitless() {
        let mut restarts = started(Mode::Forever);
        let counts =
            [(30, false), (1, false), (30, false), (1, true)].map(|(seconds, has_progressed)| {
                restarts.handle_failed_term(Duration::from_secs(seconds), has_progressed);
                restarts.fruitless_terms()
            });
        assert_eq!(counts, [1, 1, 2, 0]);
    }
}
