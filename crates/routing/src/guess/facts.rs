//! What is known of a column besides its name, and what its sampled values suggest.

use std::collections::HashSet;

/// What a column's type can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// `json` or `jsonb`.
    Json,
    /// `bytea`.
    Bytes,
    /// `oid`, which refers to a large object.
    LargeObject,
    /// Any string type, or an enum.
    Text,
    /// `uuid`.
    Uuid,
    /// An integer of any size.
    Integer,
    /// `boolean`.
    Boolean,
    /// `timestamptz` or `timestamp`.
    Time,
    /// Anything else.
    Other,
}

/// A column's part in the table's unique indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uniqueness {
    /// It is in none.
    None,
    /// It is unique only together with other columns.
    WithOthers,
    /// No two rows have the same value.
    Alone,
}

/// What the catalog and some rows say of a column.
#[derive(Clone, Debug)]
pub struct ColumnFacts {
    /// Its name, unquoted.
    pub name: String,
    /// What it can hold.
    pub value_type: ValueType,
    /// Whether its values can repeat.
    pub uniqueness: Uniqueness,
    /// Whether it is NULL in a row that is inserted without it.
    pub starts_null: bool,
    /// Whether a sequence fills it.
    pub is_serial: bool,
    /// How its value begins in each sampled row, as Postgres prints it. None is NULL.
    pub samples: Vec<Option<String>>,
}

/// A JSON column with fewer unfit values than this more likely has bad rows than another meaning.
const FEWEST_UNFIT_IN_JSON: usize = 3;

impl ColumnFacts {
    /// A column of which nothing else is known.
    pub fn new(name: &str, value_type: ValueType) -> Self {
        Self {
            name: name.into(),
            value_type,
            uniqueness: Uniqueness::None,
            starts_null: true,
            is_serial: false,
            samples: Vec::new(),
        }
    }

    /// The sampled values that are not NULL.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        self.samples.iter().flatten().map(String::as_str)
    }

    /// Whether there are rows, and none has a value here.
    pub(super) fn is_unused(&self) -> bool {
        !self.samples.is_empty() && self.values().all(str::is_empty)
    }

    pub(super) fn distinct_values(&self) -> usize {
        self.values().collect::<HashSet<_>>().len()
    }

    pub(super) fn has_repeats(&self) -> bool {
        self.uniqueness != Uniqueness::Alone && self.distinct_values() < self.values().count()
    }

    fn most_values(&self, test: impl Fn(&str) -> bool) -> bool {
        self.values().filter(|value| test(value)).count() * 2 > self.values().count()
    }

    /// Whether its type or its values show that it holds whole documents.
    pub(super) fn holds_documents(&self) -> bool {
        match self.value_type {
            ValueType::Json | ValueType::Bytes | ValueType::LargeObject => true,
            ValueType::Text => self.most_values(is_document),
            _ => false,
        }
    }

    /// Whether it may hold names, such as those of types.
    pub(super) fn may_hold_names(&self) -> bool {
        self.value_type == ValueType::Text
            && self.uniqueness != Uniqueness::Alone
            && !self.most_values(|value| is_document(value) || is_uuid(value))
    }

    /// Whether it may say which thing an event is about.
    pub(super) fn may_hold_keys(&self) -> bool {
        let has_fit_type = matches!(
            self.value_type,
            ValueType::Text | ValueType::Uuid | ValueType::Integer | ValueType::Bytes
        );
        has_fit_type && self.uniqueness != Uniqueness::Alone
    }

    /// Whether it may hold JSON objects.
    pub(super) fn may_hold_headers(&self) -> bool {
        let unfit = self.values().filter(|value| !self.is_object(value)).count();
        match self.value_type {
            ValueType::Json if unfit < FEWEST_UNFIT_IN_JSON => true,
            ValueType::Json | ValueType::Text | ValueType::Bytes => {
                unfit * 2 <= self.values().count()
            }
            _ => false,
        }
    }

    fn is_object(&self, value: &str) -> bool {
        let bytes = match value.strip_prefix("\\x") {
            Some(hex) if self.value_type == ValueType::Bytes => {
                const_hex::decode(hex).unwrap_or_default()
            }
            _ => value.into(),
        };
        matches!(bytes.trim_ascii(), [] | [b'{', ..] | b"[]" | b"null")
    }
}

fn is_document(value: &str) -> bool {
    value.trim_start().starts_with(['{', '[', '<'])
}

fn is_uuid(value: &str) -> bool {
    let groups = value.split('-').map(str::len);
    groups.eq([8, 4, 4, 4, 12])
}
