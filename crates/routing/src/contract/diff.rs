//! Whether consumers written for one schema can read what the next one allows.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use self::Compatibility::{Additive, Breaking, Unknown};

/// What a change means for existing consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Compatibility {
    /// They go on working.
    Additive,
    /// It takes a person to tell.
    Unknown,
    /// They can break.
    Breaking,
}

/// One difference between two schemas.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    /// What it means.
    pub compatibility: Compatibility,
    /// The field, such as `payload.lines[].sku`.
    pub field: String,
    /// What changed.
    pub what: String,
}

/// Keywords that by themselves say nothing of which payloads are allowed.
const NEUTRAL: [&str; 13] = [
    "$schema",
    "$id",
    "$comment",
    "$defs",
    "definitions",
    "$ref",
    "title",
    "description",
    "examples",
    "default",
    "deprecated",
    "readOnly",
    "writeOnly",
];

/// Keywords whose changes this tool understands.
const COMPARED: [&str; 5] = ["type", "enum", "properties", "required", "items"];

/// The keywords that hold the schemas that a `$ref` can point to.
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// The differences between two schemas.
pub fn diff(old: &Value, new: &Value) -> Vec<Change> {
    let mut comparison = Comparison {
        old_root: old,
        new_root: new,
        changes: Vec::new(),
        followed: BTreeSet::new(),
    };
    comparison.compare("payload", old, new);
    comparison.changes
}

struct Comparison<'a> {
    old_root: &'a Value,
    new_root: &'a Value,
    changes: Vec<Change>,
    /// The pairs of schemas that references have led to. Each is compared once, so that a
    /// comparison of recursive schemas ends.
    followed: BTreeSet<[*const Value; 2]>,
}

impl<'a> Comparison<'a> {
    fn report(&mut self, compatibility: Compatibility, field: &str, what: impl Into<String>) {
        self.changes.push(Change {
            compatibility,
            field: field.into(),
            what: what.into(),
        });
    }

    /// Compares the schemas of one field. A schema that is absent is null here.
    fn compare(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        let either_has = |keyword| old.get(keyword).is_some() || new.get(keyword).is_some();
        if either_has("$ref") {
            self.follow_references(field, old, new);
            return;
        }
        if old != new && (old.is_boolean() || new.is_boolean()) {
            self.report(
                Unknown,
                field,
                "its schema changed to or from true or false",
            );
            return;
        }
        self.compare_allowed_values(field, "type", old, new);
        self.compare_allowed_values(field, "enum", old, new);
        self.compare_members(field, old, new);
        if either_has("items") {
            self.compare(&format!("{field}[]"), &old["items"], &new["items"]);
        }
        if old != new && (old.is_array() || new.is_array()) {
            self.report(Unknown, field, "its list of schemas changed");
        }
        self.compare_other_keywords(field, old, new);
    }

    /// Consumers go on working only if every value that is allowed now was allowed before.
    fn compare_allowed_values(&mut self, field: &str, keyword: &str, old: &Value, new: &Value) {
        let before = allowed_values(old, keyword);
        let after = allowed_values(new, keyword);
        if before == after {
            return;
        }
        let is_narrower = match (&before, &after) {
            (_, None) => false,
            (None, Some(_)) => true,
            (Some(before), Some(after)) => after.iter().all(|value| includes(before, value)),
        };
        let compatibility = if is_narrower { Additive } else { Breaking };
        let what = format!("its {keyword} was {} and is {}", old[keyword], new[keyword]);
        self.report(compatibility, field, what);
    }

    fn compare_members(&mut self, object: &str, old: &'a Value, new: &'a Value) {
        let before = member_names(old);
        let after = member_names(new);
        for &name in before.union(&after) {
            let field = &format!("{object}.{name}");
            if !after.contains(name) {
                self.report(Breaking, field, "it was removed or renamed");
            } else if before.contains(name) {
                match (is_required(old, name), is_required(new, name)) {
                    (true, false) => self.report(Breaking, field, "it is no longer required"),
                    (false, true) => self.report(Additive, field, "it is now required"),
                    _ => {}
                }
                self.compare(field, &old["properties"][name], &new["properties"][name]);
            } else if old["additionalProperties"] == false {
                let what = "it was added where no other field was allowed, \
                    so it can't tell whether consumers refuse it";
                self.report(Unknown, field, what);
            } else {
                self.report(Additive, field, "it was added");
            }
        }
    }

    fn compare_other_keywords(&mut self, field: &str, old: &Value, new: &Value) {
        let definitions_differ = DEFINITIONS
            .iter()
            .any(|name| self.old_root[name] != self.new_root[name]);
        let keywords: BTreeSet<_> = keys(old).chain(keys(new)).collect();
        for keyword in keywords {
            if NEUTRAL.contains(&keyword) || COMPARED.contains(&keyword) {
                continue;
            }
            let may_refer_to_a_change = definitions_differ && has_reference(&new[keyword]);
            if old[keyword] != new[keyword] || may_refer_to_a_change {
                let what = format!("`{keyword}` changed, and this tool can't tell what that means");
                self.report(Unknown, field, what);
            }
        }
    }

    fn follow_references(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        if let Some(old) = resolve(old, self.old_root)
            && let Some(new) = resolve(new, self.new_root)
        {
            let is_first_visit = self.followed.insert([old, new]);
            if is_first_visit {
                self.compare(field, old, new);
            }
        } else if self.old_root != self.new_root {
            let what = "it has a `$ref` that this tool can't tell the meaning of";
            self.report(Unknown, field, what);
        }
    }
}

/// The schema that a `$ref` points to, or `schema` itself if it has none. None if that can't be told.
fn resolve<'a>(schema: &'a Value, root: &'a Value) -> Option<&'a Value> {
    let Some(reference) = schema.get("$ref") else {
        return Some(schema);
    };
    // Other keywords beside a reference apply as well, and this tool does not combine schemas.
    if keys(schema).any(|keyword| !NEUTRAL.contains(&keyword)) {
        return None;
    }
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

/// A keyword's values, each as JSON text. None if the keyword is absent, which allows everything.
fn allowed_values(schema: &Value, keyword: &str) -> Option<BTreeSet<String>> {
    match schema.get(keyword)? {
        Value::Array(values) => Some(values.iter().map(Value::to_string).collect()),
        value => Some(BTreeSet::from([value.to_string()])),
    }
}

/// Whether a value is among the allowed ones. The type `number` includes the type `integer`.
fn includes(allowed: &BTreeSet<String>, value: &str) -> bool {
    allowed.contains(value) || (value == r#""integer""# && allowed.contains(r#""number""#))
}

/// The names of the members that a schema describes or requires.
fn member_names(schema: &Value) -> BTreeSet<&str> {
    keys(&schema["properties"])
        .chain(required_names(schema))
        .collect()
}

fn required_names(schema: &Value) -> impl Iterator<Item = &str> {
    let names = schema["required"].as_array().into_iter().flatten();
    names.filter_map(Value::as_str)
}

fn is_required(schema: &Value, name: &str) -> bool {
    required_names(schema).any(|required| required == name)
}

/// An object's keys. Any other value has none.
fn keys(value: &Value) -> impl Iterator<Item = &str> {
    let members = value.as_object().into_iter().flatten();
    members.map(|(key, _)| key.as_str())
}

fn has_reference(value: &Value) -> bool {
    value.to_string().contains(r#""$ref":"#)
}
