//! A JSON Schema for one version of one type of event.
//!
//! The validator reads the payload through [`instance`], which charges each read to a budget. The
//! keywords in [`numbers`] and [`patterns`] replace its own, which round numbers and match without a budget.

mod diff;
mod instance;
mod numbers;
mod patterns;
#[cfg(test)]
mod tests;

use std::{cell::Cell, sync::OnceLock};

use jsonschema::{ValidationError, Validator, error::ValidationErrorKind};
use postrider_event::{Event, Failure, Reason, major_version};
use serde_json::Value;

pub use self::diff::{Change, Compatibility, diff};
use self::instance::{Instance, Payload, Tree};
use crate::{
    budget::{self, Limit},
    content_type::JSON,
    json,
};

/// A payload's size adds to its budget, so that a schema which reads each value a few times always fits.
const STEPS_PER_BYTE: usize = 4;
/// The text of a problem can quote names from the payload, which may be of any length.
const PROBLEM_CHARACTERS: usize = 2000;

/// A row's version may be text of any length.
const VERSION_CHARACTERS: usize = 40;

/// Fails if some of the contracts are for the event's type, and none is for its version. A wrong version
/// would otherwise get any payload past them.
pub fn require_known_version(contracts: &[Contract], event: &Event) -> Result<(), Failure> {
    let mut of_its_type = contracts
        .iter()
        .filter(|contract| event.kind.as_deref() == Some(&contract.kind))
        .peekable();
    let Some(Contract { kind, .. }) = of_its_type.peek().copied() else {
        return Ok(());
    };
    if of_its_type.any(|contract| contract.applies_to(event)) {
        return Ok(());
    }
    let version = event.version.as_deref().unwrap_or("1");
    let version: String = version.chars().take(VERSION_CHARACTERS).collect();
    let detail = format!(
        "{kind} has contracts, but none for version {version:?}; add one, or if that column is not \
        the version of the payload's schema, set columns = {{ version = \"\" }}"
    );
    Err(Failure::new(Reason::Contract, detail))
}

/// A compiled `[[contract]]`.
pub struct Contract {
    /// The event type.
    pub kind: String,
    /// Its version.
    pub version: u32,
    /// Whether producers should have stopped sending it.
    pub deprecated: bool,
    validator: Validator<Payload>,
    /// What each member's name costs, beyond reading it.
    steps_per_name: usize,
}

impl Contract {
    /// Fails on a schema that is not valid, or that refers to anything outside itself.
    /// The schema comes as text, so that its numbers keep the digits that a [`Value`] has no room for.
    pub fn new(kind: String, version: u32, deprecated: bool, text: &str) -> Result<Self, String> {
        let schema: Value = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let options = jsonschema::options_for::<Payload>()
            .offline()
            .should_validate_formats(true);
        let options = options.with_content_media_type(JSON, |text| json::valid(text).is_some());
        let options = numbers::compare_exactly(options, &schema, text.trim());
        let options = patterns::limit_backtracking(options, &schema);
        let validator = options
            .build(&schema)
            .map_err(|error| format!("it must be valid and have no remote references: {error}"))?;
        Ok(Self {
            kind,
            version,
            deprecated,
            validator,
            steps_per_name: patterns::steps_per_name(&schema),
        })
    }

    pub(crate) fn applies_to(&self, event: &Event) -> bool {
        event.kind.as_deref() == Some(&self.kind)
            && major_version(event.version.as_deref().unwrap_or("1")) == Some(self.version.into())
    }

    pub(crate) fn check(&self, event: &Event) -> Result<(), Failure> {
        let Self { kind, version, .. } = self;
        let detail = match self.problem(&event.payload) {
            Ok(None) => return Ok(()),
            Ok(Some(problem)) => format!("it breaks {kind} version {version}: {problem}"),
            Err(limit) => format!("checking it against {kind} version {version} went past {limit}"),
        };
        Err(Failure::new(Reason::Contract, detail))
    }

    fn problem(&self, payload: &[u8]) -> Result<Option<String>, Limit> {
        let Some(text) = str::from_utf8(payload).ok().and_then(json::valid) else {
            return Ok(Some("the payload is not JSON".into()));
        };
        let steps = budget::STEPS + text.len() * STEPS_PER_BYTE;
        let is_valid = budget::run(steps, || {
            let tree = Tree::new(text);
            self.validator
                .is_valid(Instance::root(&tree, self.steps_per_name, &Cell::default()))
        })?;
        Ok((!is_valid).then(|| self.explain(text, steps)))
    }

    /// The validator goes on after the first error, to gather those of every alternative, and their
    /// number can double with each level. Only the first is reported, so the budget may run out after it.
    fn explain(&self, text: &str, steps: usize) -> String {
        let explanation = OnceLock::new();
        let outcome = budget::run(steps, || {
            let tree = Tree::new(text);
            let found_error = Cell::default();
            let error = self
                .validator
                .validate(Instance::root(&tree, self.steps_per_name, &found_error))
                .err();
            if let Some(error) = error.filter(|_| found_error.get() || budget::is_left()) {
                explanation.get_or_init(|| describe(&error));
            }
        });
        explanation.into_inner().unwrap_or_else(|| match outcome {
            Ok(()) => "the payload is not valid".into(),
            Err(limit) => format!("the search for the cause went past {limit}"),
        })
    }
}

fn describe(error: &ValidationError<'_>) -> String {
    let what = match error.kind() {
        // The validator's own text counts the items in a copy of the array, and `Instance` makes none.
        ValidationErrorKind::AdditionalItems { limit } => {
            format!("value has more than {limit} items")
        }
        _ => error.masked().to_string(),
    };
    format!("payload{}: {what}", error.instance_path())
        .chars()
        .take(PROBLEM_CHARACTERS)
        .collect()
}
