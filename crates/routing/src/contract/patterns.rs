//! Charges regular expressions for their backtracking.
//!
//! Most patterns match in one pass, which reading the string has paid for. One with a look-around or
//! a back-reference can take exponential time, and the validator limits only each single match.

use jsonschema::{
    PatternOptions, ValidationError, Validator, error::ValidationErrorKind, json::Node,
};
use serde_json::{Value, json};

use super::{instance::Options, numbers::rule};
use crate::budget;

/// The engine doesn't say how much it backtracked, so a match is tried with each of these limits in turn.
const BACKTRACK_LIMITS: [usize; 6] = [16, 128, 1024, 8192, 65_536, 1_000_000];
/// The one limit of `patternProperties`, which can't be replaced since other keywords depend on it.
const BACKTRACKS_PER_NAME: usize = 1000;

pub(super) fn limit_backtracking<'a>(options: Options<'a>, schema: &Value) -> Options<'a> {
    let options = options
        .with_pattern_options(PatternOptions::fancy_regex().backtrack_limit(BACKTRACKS_PER_NAME));
    let backtracks = |pattern: &Value| pattern.as_str().is_some_and(may_backtrack);
    if !has_keyword(schema, "pattern", &backtracks) {
        return options;
    }
    options.with_keyword("pattern", |_, pattern, _| {
        let matcher = Matcher::new(pattern)?;
        let source = pattern.as_str().unwrap_or_default();
        let problem = format!("value does not match \"{source}\"");
        rule(problem, move |instance| {
            let Some(text) = instance.as_string() else {
                return true;
            };
            matcher.matches(&Value::from(&*text), text.len()) == Some(true)
        })
    })
}

/// What to charge for each name in the payload, in case `patternProperties` backtracks on it.
pub(super) fn steps_per_name(schema: &Value) -> usize {
    let backtracks = |patterns: &Value| {
        patterns
            .as_object()
            .is_some_and(|patterns| patterns.keys().any(|pattern| may_backtrack(pattern)))
    };
    if has_keyword(schema, "patternProperties", &backtracks) {
        BACKTRACKS_PER_NAME / 10
    } else {
        0
    }
}

fn has_keyword(schema: &Value, keyword: &str, test: &dyn Fn(&Value) -> bool) -> bool {
    match schema {
        Value::Array(items) => items.iter().any(|item| has_keyword(item, keyword, test)),
        Value::Object(members) => {
            members.get(keyword).is_some_and(test)
                || members
                    .values()
                    .any(|member| has_keyword(member, keyword, test))
        }
        _ => false,
    }
}

/// The backtracking engine takes on word boundaries too, although the other could.
fn may_backtrack(pattern: &str) -> bool {
    pattern.contains("\\b") || pattern.contains("\\B") || in_one_pass(&pattern.into()).is_none()
}

fn in_one_pass(pattern: &Value) -> Option<Validator> {
    jsonschema::options()
        .with_pattern_options(PatternOptions::regex())
        .build(&json!({ "pattern": pattern }))
        .ok()
}

enum Matcher {
    OnePass(Validator),
    /// One for each of [`BACKTRACK_LIMITS`].
    Backtracking(Vec<Validator>),
}

impl Matcher {
    fn new(pattern: &Value) -> Result<Self, ValidationError<'static>> {
        if let Some(validator) = in_one_pass(pattern) {
            return Ok(Self::OnePass(validator));
        }
        let with_limit = |limit| {
            let engine = PatternOptions::fancy_regex().backtrack_limit(limit);
            jsonschema::options()
                .with_pattern_options(engine)
                .build(&json!({ "pattern": pattern }))
        };
        BACKTRACK_LIMITS
            .into_iter()
            .map(with_limit)
            .collect::<Result<_, _>>()
            .map(Self::Backtracking)
    }

    /// None if the budget runs out.
    fn matches(&self, text: &Value, bytes: usize) -> Option<bool> {
        let validators = match self {
            Self::OnePass(validator) => return Some(validator.is_valid(text)),
            Self::Backtracking(validators) => validators,
        };
        for (validator, limit) in validators.iter().zip(BACKTRACK_LIMITS) {
            // After each step back, a look-around may scan the whole text again.
            budget::spend(limit.saturating_mul(1 + bytes / 256))?;
            match validator.validate(text) {
                Ok(()) => return Some(true),
                Err(error) if matches!(error.kind(), ValidationErrorKind::Pattern { .. }) => {
                    return Some(false);
                }
                Err(_) => {}
            }
        }
        budget::stop(budget::Limit::Steps(
            BACKTRACK_LIMITS[BACKTRACK_LIMITS.len() - 1],
        ))
    }
}
