//! Verdicts as a statement's parameters.

use postrider_event::Verdict;
use tokio_postgres::types::{ToSql, Type};

/// A set of verdicts as one array per column.
#[derive(Default)]
pub(super) struct VerdictColumns<'a> {
    states: Vec<&'static str>,
    reasons: Vec<&'static str>,
    errors: Vec<&'a [u8]>,
    attempts: Vec<i32>,
    retry_seconds: Vec<Option<f64>>,
    held_keys: Vec<Option<i64>>,
}

impl<'a> VerdictColumns<'a> {
    /// The names of the columns, in the order of [`Self::parameters`].
    pub(super) const NAMES: &'static str = "state, reason, error, attempts, retry_seconds, lane";

    pub(super) fn push(&mut self, verdict: &'a Verdict) {
        self.states.push(verdict.state.name());
        self.reasons.push(verdict.failure.reason.name());
        self.errors.push(verdict.failure.detail.as_bytes());
        self.attempts.push(verdict.attempts as i32);
        self.retry_seconds
            .push(verdict.retry_in.map(|wait| wait.as_secs_f64()));
        self.held_keys.push(verdict.holds.map(|key| key.0 as i64));
    }

    /// A statement's parameters `$1` to `$6`.
    pub(super) fn parameters(&self) -> Vec<(&(dyn ToSql + Sync), Type)> {
        vec![
            (&self.states, Type::TEXT_ARRAY),
            (&self.reasons, Type::TEXT_ARRAY),
            (&self.errors, Type::BYTEA_ARRAY),
            (&self.attempts, Type::INT4_ARRAY),
            (&self.retry_seconds, Type::FLOAT8_ARRAY),
            (&self.held_keys, Type::INT8_ARRAY),
        ]
    }
}
