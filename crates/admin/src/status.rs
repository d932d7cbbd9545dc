//! A relay as the database sees it, whether or not it is running.

use postrider_event::{Fault, FaultKind, Result, Retry};
use postrider_postgres::Connection;

use crate::{Measurements, Purpose, SourceConfig, can_run};

/// A leader saves every ten seconds even when idle, as long as it can settle what it reads.
const STALLED_SECONDS: f64 = 30.0;

/// What can be told of a relay's state without asking the relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ObservedState {
    /// It holds the slot, and saves.
    Streaming,
    /// It holds the slot, and has not saved for long.
    Blocked,
    /// Nothing holds the slot.
    Stopped,
    /// No relay can go on until a person has decided about this.
    Halted(Fault),
}

impl ObservedState {
    /// The state of the relay that was just measured.
    pub async fn find(
        connection: &Connection,
        config: &SourceConfig,
        measured: &Measurements,
    ) -> Self {
        let readiness = async {
            let plan = config.plan(connection).await?;
            can_run(connection, &plan, Purpose::Report).await?;
            Ok(())
        };
        Self::judge(readiness.await, measured)
    }

    fn judge(readiness: Result<()>, measured: &Measurements) -> Self {
        let is_stalled =
            measured.checkpoint_age_seconds > STALLED_SECONDS && measured.slot_lag_bytes > 0;
        match readiness {
            Err(fault) if fault.kind == FaultKind::Hole => Self::Halted(fault),
            // A relay that is running may have another config than the one that was asked about.
            _ if measured.active && is_stalled => Self::Blocked,
            _ if measured.active => Self::Streaming,
            Err(fault) if fault.retry() == Retry::AfterDecision => Self::Halted(fault),
            _ => Self::Stopped,
        }
    }

    /// The name that users see.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Streaming => "streaming",
            Self::Blocked => "blocked",
            Self::Stopped => "stopped",
            Self::Halted(_) => "halted",
        }
    }

    /// What is wrong and what to do about it, unless all is well.
    pub fn reason(&self) -> Option<String> {
        let reason = match self {
            Self::Streaming => return None,
            Self::Halted(fault) => return Some(fault.to_string()),
            Self::Blocked => {
                "a relay holds the slot but is not getting on. Its log and its status page say why."
            }
            Self::Stopped => {
                "no relay is reading the slot. Start one with `postrider run`, or see its log."
            }
        };
        Some(reason.into())
    }
}

#[cfg(test)]
mod tests {
    use postrider_event::Lsn;

    use super::*;

    fn running() -> Measurements {
        Measurements {
            slot: "orders".into(),
            active: true,
            checkpoint_lsn: Lsn(0),
            checkpoint_age_seconds: 1.0,
            slot_lag_bytes: 8,
            retained_wal_bytes: 8,
            wal_headroom_bytes: None,
            existing_rows_left: 0,
            spool: Default::default(),
            holes: Vec::new(),
            dead_letters: Default::default(),
            dead_letter_groups: Vec::new(),
        }
    }

    fn state(fault: Option<FaultKind>, measured: &Measurements) -> &'static str {
        let readiness = fault.map_or(Ok(()), |kind| Err(Fault::new(kind, "it can't run")));
        ObservedState::judge(readiness, measured).name()
    }

    #[test]
    fn a_running_relay_is_halted_by_a_hole_but_not_by_the_askers_config() {
        assert_eq!(state(Some(FaultKind::Hole), &running()), "halted");
        assert_eq!(state(Some(FaultKind::Unsafe), &running()), "streaming");
    }

    #[test]
    fn a_free_slot_means_stopped_unless_a_decision_is_needed() {
        let free = Measurements {
            active: false,
            ..running()
        };
        assert_eq!(state(None, &free), "stopped");
        assert_eq!(state(Some(FaultKind::Setup), &free), "stopped");
        assert_eq!(state(Some(FaultKind::Unsafe), &free), "halted");
    }

    #[test]
    fn an_old_checkpoint_means_blocked_only_with_lag() {
        let mut old = Measurements {
            checkpoint_age_seconds: 31.0,
            ..running()
        };
        assert_eq!(state(None, &old), "blocked");
        old.slot_lag_bytes = 0;
        assert_eq!(state(None, &old), "streaming");
    }
}
