//! A relay as the database sees it, whether or not it is running.

pub(crate) mod presence;
mod record;
mod state;

use postrider_event::{Fault, FaultKind, Result, Retry};
use postrider_postgres::Connection;

pub use self::{
    presence::Presence,
    record::{Answer, AnswerSession, Recorded},
    state::State,
};
use crate::{Purpose, SourceConfig, can_run, readiness::find_hole};

/// What can be told of a relay's state without reaching the relay.
#[derive(Clone, Debug, PartialEq)]
pub struct ObservedState {
    /// Whether a relay answers, and what it says or last said.
    pub presence: Presence,
    /// Why a relay with the asker's config could not start.
    obstacle: Option<Fault>,
    hole: Option<Fault>,
}

impl ObservedState {
    /// The state of this config's relay.
    pub async fn find(connection: &Connection, config: &SourceConfig) -> Result<Self> {
        let presence = Presence::find(connection, &config.slot).await?;
        let readiness = async {
            let plan = config.plan(connection).await?;
            can_run(connection, &plan, Purpose::Report).await
        };
        let obstacle = readiness.await.err();
        let hole = match &obstacle {
            Some(fault) if fault.kind == FaultKind::Hole => Some(fault.clone()),
            Some(_) => find_hole(connection, &config.slot).await,
            None => None,
        };
        Ok(Self {
            presence,
            obstacle,
            hole,
        })
    }

    /// The state that a relay gives, or that any relay would be in.
    pub fn state(&self) -> Option<State> {
        match &self.presence {
            Presence::Answering(recorded) => Some(recorded.answer.state),
            _ => self.halt().map(|_| State::Halted),
        }
    }

    /// The name that users see.
    pub fn name(&self) -> &'static str {
        match (self.state(), &self.presence) {
            (Some(state), _) => state.name(),
            (None, Presence::Silent { .. }) => "unknown",
            (None, _) => "stopped",
        }
    }

    /// What is wrong and what to do about it, unless all is well.
    pub fn reason(&self) -> Option<Fault> {
        match (&self.presence, self.halt()) {
            (Presence::Answering(recorded), _) => recorded.answer.reason.clone(),
            (_, Some(halt)) => Some(halt.clone()),
            (Presence::Silent { reader_pid, .. }, None) => Some(presence::silence(*reader_pid)),
            (Presence::Absent { .. }, None) => Some(self.absence()),
        }
    }

    /// A hole that the reason does not report, because the relay has met something else first.
    pub fn other_hole(&self) -> Option<&Fault> {
        let reason = self.reason();
        let is_reported = reason.is_some_and(|fault| fault.kind == FaultKind::Hole);
        self.hole.as_ref().filter(|_| !is_reported)
    }

    /// What a relay said before it fell silent or ended.
    pub fn stale_answer(&self) -> Option<&Recorded> {
        match &self.presence {
            Presence::Answering(_) => None,
            Presence::Silent { last, .. } | Presence::Absent { last } => last.as_ref(),
        }
    }

    /// What keeps any relay from going on until a person has decided.
    fn halt(&self) -> Option<&Fault> {
        // A relay that is running may have another config than the one that was asked about.
        let is_absent = matches!(self.presence, Presence::Absent { .. });
        let obstacle = self.obstacle.as_ref().filter(|_| is_absent);
        let decision = obstacle.filter(|fault| fault.retry() == Retry::AfterDecision);
        self.hole.as_ref().or(decision)
    }

    fn absence(&self) -> Fault {
        match self.obstacle.clone() {
            Some(fault) => fault.context("no relay is running, and this config can't start one"),
            None => Fault::setup("no relay is running", "Start one with `postrider run`."),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ABSENT: Presence = Presence::Absent { last: None };
    const SILENT: Presence = Presence::Silent {
        reader_pid: 7,
        last: None,
    };

    fn observed(presence: Presence, kind: Option<FaultKind>) -> ObservedState {
        let obstacle = kind.map(|kind| Fault::new(kind, "it can't run"));
        ObservedState {
            presence,
            hole: obstacle.clone().filter(|_| kind == Some(FaultKind::Hole)),
            obstacle,
        }
    }

    #[test]
    fn a_silent_relay_is_halted_by_a_hole_but_not_by_the_askers_config() {
        assert_eq!(observed(SILENT, Some(FaultKind::Hole)).name(), "halted");
        assert_eq!(observed(SILENT, Some(FaultKind::Unsafe)).name(), "unknown");
    }

    #[test]
    fn no_relay_means_stopped_unless_a_decision_is_needed() {
        assert_eq!(observed(ABSENT, None).name(), "stopped");
        assert_eq!(observed(ABSENT, Some(FaultKind::Unsafe)).name(), "halted");
        let unfit = observed(ABSENT, Some(FaultKind::Setup));
        assert_eq!(unfit.name(), "stopped");
        assert!(unfit.reason().unwrap().what.ends_with("it can't run"));
    }
}
