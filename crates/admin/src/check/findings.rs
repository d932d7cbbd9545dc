//! What the checks found.

use postrider_event::{Fault, Result};
use serde::Serialize;

/// How much a finding matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// All is well.
    Ok,
    /// It works today, and may not after a restart, an outage or a failover.
    Warning,
    /// The relay can't do its work.
    Error,
}

/// The outcome of one check.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The check's name.
    pub check: &'static str,
    /// How much it matters.
    pub level: Level,
    /// What was found.
    pub message: String,
    /// The next step.
    pub fix: Option<String>,
}

/// The outcomes of all checks so far.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    /// In the order of the checks.
    pub all: Vec<Finding>,
    /// Whether any error lasts until a person acts.
    pub needs_a_person: bool,
}

impl Findings {
    /// Records a check that passed.
    pub fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.all.push(Finding {
            check,
            level: Level::Ok,
            message: message.into(),
            fix: None,
        });
    }

    pub(super) fn warn(
        &mut self,
        check: &'static str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.all.push(Finding {
            check,
            level: Level::Warning,
            message: message.into(),
            fix: Some(fix.into()),
        });
    }

    /// Records a fault that does not stop the relay for certain.
    pub(super) fn warn_of(&mut self, check: &'static str, fault: Fault) {
        self.warn(check, fault.what, fault.fix.unwrap_or_default());
    }

    /// Records a check that failed.
    pub fn fail(&mut self, check: &'static str, fault: Fault) {
        self.needs_a_person |= fault.needs_a_person();
        self.all.push(Finding {
            check,
            level: Level::Error,
            message: fault.what,
            fix: fault.fix,
        });
    }

    /// Records a check's outcome, with `message` if it passed.
    pub(super) fn record(&mut self, check: &'static str, outcome: Result<()>, message: &str) {
        match outcome {
            Ok(()) => self.ok(check, message),
            Err(fault) => self.fail(check, fault),
        }
    }

    /// Whether any check failed.
    pub fn has_error(&self) -> bool {
        self.all.iter().any(|finding| finding.level == Level::Error)
    }
}
