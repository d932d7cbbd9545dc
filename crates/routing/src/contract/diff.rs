//! Whether consumers written for one schema can read what the next one allows.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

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

/// The differences between two schemas.
pub fn diff(old: &Value, new: &Value) -> Vec<Change> {
    let mut comparison = Comparison {
        roots: [old, new],
        changes: Vec::new(),
        followed: BTreeSet::new(),
    };
    comparison.compare("payload", old, new);
    comparison.changes
}

struct Comparison<'a> {
    roots: [&'a Value; 2],
    changes: Vec<Change>,
    /// Pairs of schemas that references have led to, so that recursive ones end.
    followed: BTreeSet<[*const Value; 2]>,
}

/// A keyword's values as a set, or None if it allows everything.
fn allowed(schema: &Value, keyword: &str) -> Option<BTreeSet<String>> {
    let values = schema.get(keyword)?;
    Some(
        values
            .as_array()
            .map_or(std::slice::from_ref(values), Vec::as_slice)
            .iter()
            .map(Value::to_string)
            .collect(),
    )
}

fn has_reference(value: &Value) -> bool {
    value.to_string().contains("\"$ref\":")
}

impl<'a> Comparison<'a> {
    fn note(&mut self, compatibility: Compatibility, field: &str, what: impl Into<String>) {
        self.changes.push(Change {
            compatibility,
            field: field.into(),
            what: what.into(),
        });
    }

    fn compare(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        if old.get("$ref").is_some() || new.get("$ref").is_some() {
            return self.follow(field, [old, new]);
        } else if old != new && (old.is_boolean() || new.is_boolean()) {
            return self.note(
                Compatibility::Unknown,
                field,
                "its schema changed to or from true or false",
            );
        }
        self.compare_allowed_values(field, old, new);
        self.compare_fields(field, old, new);
        if old.get("items").is_some() || new.get("items").is_some() {
            self.compare(&format!("{field}[]"), &old["items"], &new["items"]);
        }
        if old != new && (old.is_array() || new.is_array()) {
            self.note(Compatibility::Unknown, field, "its list of schemas changed");
        }
        self.compare_other_keywords(field, old, new);
    }

    fn compare_allowed_values(&mut self, field: &str, old: &Value, new: &Value) {
        for keyword in ["type", "enum"] {
            let before = allowed(old, keyword);
            let after = allowed(new, keyword);
            let was_allowed = |value: &String| {
                before.as_ref().is_none_or(|set| {
                    set.contains(value) || value == "\"integer\"" && set.contains("\"number\"")
                })
            };
            if before != after {
                let narrowed = after.is_some_and(|after| after.iter().all(was_allowed));
                let what = format!("its {keyword} was {} and is {}", old[keyword], new[keyword]);
                self.note(
                    if narrowed {
                        Compatibility::Additive
                    } else {
                        Compatibility::Breaking
                    },
                    field,
                    what,
                );
            }
        }
    }

    fn compare_other_keywords(&mut self, field: &str, old: &Value, new: &Value) {
        let keywords: BTreeSet<_> = [old, new]
            .into_iter()
            .filter_map(Value::as_object)
            .flat_map(|schema| schema.keys())
            .collect();
        let definitions_differ = ["$defs", "definitions"]
            .iter()
            .any(|name| self.roots[0][name] != self.roots[1][name]);
        let is_known = |keyword: &str| NEUTRAL.contains(&keyword) || COMPARED.contains(&keyword);
        for keyword in keywords.into_iter().filter(|keyword| !is_known(keyword)) {
            if old[keyword] != new[keyword] || definitions_differ && has_reference(&new[keyword]) {
                self.note(
                    Compatibility::Unknown,
                    field,
                    format!("`{keyword}` changed, and this tool can't tell what that means"),
                );
            }
        }
    }

    fn compare_fields(&mut self, field: &str, old: &'a Value, new: &'a Value) {
        let names = |schema: &'a Value| {
            let required = schema["required"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(Value::as_str);
            schema["properties"]
                .as_object()
                .into_iter()
                .flat_map(|fields| fields.keys().map(String::as_str))
                .chain(required)
                .collect::<BTreeSet<_>>()
        };
        let is_required = |schema: &Value, name: &str| {
            schema["required"]
                .as_array()
                .is_some_and(|names| names.contains(&name.into()))
        };
        let before = names(old);
        let after = names(new);
        for &name in before.union(&after) {
            let field = &format!("{field}.{name}");
            match (before.contains(name), after.contains(name)) {
                (true, false) => {
                    self.note(Compatibility::Breaking, field, "it was removed or renamed")
                }
                (false, _) if old["additionalProperties"] == false => {
                    self.note(Compatibility::Unknown, field, "it was added where no other field was allowed, so it can't tell whether consumers refuse it");
                }
                (false, _) => self.note(Compatibility::Additive, field, "it was added"),
                (true, true) => {
                    match (is_required(old, name), is_required(new, name)) {
                        (true, false) => {
                            self.note(Compatibility::Breaking, field, "it is no longer required")
                        }
                        (false, true) => {
                            self.note(Compatibility::Additive, field, "it is now required")
                        }
                        _ => {}
                    }
                    self.compare(field, &old["properties"][name], &new["properties"][name]);
                }
            }
        }
    }

    fn follow(&mut self, field: &str, schemas: [&'a Value; 2]) {
        let target = |side: usize| match schemas[side].get("$ref") {
            None => Some(schemas[side]),
            // Other keywords beside a reference apply as well, which is more than this compares.
            Some(_)
                if schemas[side]
                    .as_object()?
                    .keys()
                    .any(|keyword| !NEUTRAL.contains(&keyword.as_str())) =>
            {
                None
            }
            Some(reference) => self.roots[side].pointer(reference.as_str()?.strip_prefix('#')?),
        };
        match (target(0), target(1)) {
            (Some(old), Some(new)) if self.followed.insert([old, new]) => {
                self.compare(field, old, new)
            }
            (Some(_), Some(_)) => {}
            _ if self.roots[0] == self.roots[1] => {}
            _ => self.note(
                Compatibility::Unknown,
                field,
                "it has a `$ref` that this tool can't tell the meaning of",
            ),
        }
    }
}
