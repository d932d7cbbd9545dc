//! The keywords that compare numbers, by their exact values. The validator's own go through floats.

use std::{cell::Cell, cmp::Ordering, collections::HashMap, sync::Arc};

use jsonschema::{Keyword, ValidationError, json::Node};
use serde_json::{Map, Value};

use super::instance::{Instance, Options, Payload, Tree};
use crate::{
    budget,
    json::{self, decimal::Decimal},
};

type Compiled = Result<Box<dyn for<'i> Keyword<'i, Payload>>, ValidationError<'static>>;

/// `text` is what `schema` was parsed from.
pub(super) fn compare_exactly<'a>(
    mut options: Options<'a>,
    schema: &Value,
    text: &str,
) -> Options<'a> {
    let exact_texts = Arc::new(ExactTexts::of(schema, text));
    for keyword in [
        "minimum",
        "maximum",
        "exclusiveMinimum",
        "exclusiveMaximum",
        "multipleOf",
    ] {
        let exact_texts = exact_texts.clone();
        options = options.with_keyword(keyword, move |parent, value, _| {
            bound(keyword, parent, value, exact_texts.text(value))
        });
    }
    // The validator's own `const` and `enum` let it skip the alternatives that can't match, and they
    // are exact unless parsing the schema rounded a number.
    if !exact_texts.0.is_empty() {
        for keyword in ["const", "enum"] {
            let exact_texts = exact_texts.clone();
            options = options.with_keyword(keyword, move |_, value, _| {
                choices(keyword, &exact_texts.text(value))
            });
        }
    }
    options
}

/// The text of each part of a schema that holds a number which parsing rounded, by that part's address.
struct ExactTexts(HashMap<usize, String>);

impl ExactTexts {
    fn of(schema: &Value, text: &str) -> Self {
        let gather = || {
            let mut exact_texts = Self(HashMap::new());
            exact_texts.gather(schema, text);
            exact_texts
        };
        budget::run(usize::MAX, gather).unwrap_or_else(|_| Self(HashMap::new()))
    }

    fn gather(&mut self, value: &Value, text: &str) {
        let known = self.0.len();
        match value {
            Value::Array(items) => {
                for (item, text) in items
                    .iter()
                    .zip(json::items(text, |item| item).unwrap_or_default())
                {
                    self.gather(item, text);
                }
            }
            Value::Object(_) => {
                for (name, text) in json::members(text, |member| member).unwrap_or_default() {
                    self.gather(&value[&*name], text);
                }
            }
            _ => {}
        }
        let is_rounded = value.is_number() && !Decimal::are_equal(&value.to_string(), text);
        if is_rounded || self.0.len() > known {
            self.0.insert(std::ptr::from_ref(value).addr(), text.into());
        }
    }

    fn text(&self, value: &Value) -> String {
        self.0
            .get(&std::ptr::from_ref(value).addr())
            .cloned()
            .unwrap_or_else(|| value.to_string())
    }
}

/// A keyword as a test, and what to say of a value that fails it.
struct Rule<F> {
    holds: F,
    problem: String,
}

impl<'i, F: Fn(Instance<'_>) -> bool + Send + Sync> Keyword<'i, Payload> for Rule<F> {
    fn validate(&self, instance: Instance<'i>) -> Result<(), ValidationError<'i>> {
        if (self.holds)(instance) {
            Ok(())
        } else {
            Err(ValidationError::custom(&*self.problem))
        }
    }

    fn is_valid(&self, instance: Instance<'i>) -> bool {
        (self.holds)(instance)
    }
}

pub(super) fn rule(
    problem: String,
    holds: impl Fn(Instance<'_>) -> bool + Send + Sync + 'static,
) -> Compiled {
    Ok(Box::new(Rule { holds, problem }))
}

fn bound(keyword: &str, parent: &Map<String, Value>, value: &Value, limit: String) -> Compiled {
    // In draft 4 the exclusive keywords are booleans, which change the meaning of the other two.
    let is_set = |name| parent.get(name) == Some(&Value::Bool(true));
    let (problem, allows): (_, fn(Ordering) -> bool) = match keyword {
        "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => {
            return rule(String::new(), |_| true);
        }
        _ if !value.is_number() => {
            return Err(ValidationError::custom(format!(
                "`{keyword}` is not a number"
            )));
        }
        "multipleOf" => return multiple_of(limit),
        "minimum" if !is_set("exclusiveMinimum") => ("less than the minimum", Ordering::is_ge),
        "maximum" if !is_set("exclusiveMaximum") => ("greater than the maximum", Ordering::is_le),
        "minimum" | "exclusiveMinimum" => ("less than or equal to the minimum", Ordering::is_gt),
        _ => ("greater than or equal to the maximum", Ordering::is_lt),
    };
    rule(format!("value is {problem} of {limit}"), move |instance| {
        instance
            .as_number()
            .is_none_or(|number| allows(number.decimal().compare(&Decimal::new(&limit))))
    })
}

fn multiple_of(divisor: String) -> Compiled {
    if Decimal::new(&divisor).significand().is_none() {
        return Err(ValidationError::custom(
            "`multipleOf` has more than 37 significant digits",
        ));
    }
    rule(
        format!("value is not a multiple of {divisor}"),
        move |instance| {
            instance
                .as_number()
                .is_none_or(|number| number.decimal().is_multiple_of(&Decimal::new(&divisor)))
        },
    )
}

fn choices(keyword: &str, text: &str) -> Compiled {
    let read = || {
        let texts = if keyword == "enum" {
            json::items(text, |item| item)?
        } else {
            vec![text]
        };
        let read_one = |text| canonical(Instance::root(&Tree::new(text), 0, &Cell::default()));
        texts.into_iter().map(read_one).collect::<Option<Vec<_>>>()
    };
    let allowed = budget::run(usize::MAX, read).ok().flatten();
    let allowed =
        allowed.ok_or_else(|| ValidationError::custom(format!("`{keyword}` is not valid")))?;
    rule(
        format!("value is not allowed by the {keyword} {text}"),
        move |instance| canonical(instance).is_some_and(|value| allowed.contains(&value)),
    )
}

fn canonical(instance: Instance<'_>) -> Option<String> {
    let mut text = String::new();
    instance.write_canonical(&mut text)?;
    Some(text)
}
