//! Finds the fields of a table that is being set up, from its columns' names, types and sampled values.
//!
//! A column is taken only if its name is known and nothing speaks against it. Where a wrong choice would
//! cost events their body, id, order or type, doubt becomes a question for the user.

mod facts;
mod names;
#[cfg(test)]
mod tests;
mod version;

use std::collections::BTreeMap;

use postrider_event::{Fault, FaultKind, Result};

pub use self::{
    facts::{ColumnFacts, Uniqueness, ValueType},
    names::{names_a_due_time, names_a_state, names_a_tenant},
};
use crate::{
    columns::Columns,
    fields::{Field, is_same_name},
    reading::{Mapping, Reading},
    table_config::TableConfig,
};

/// A column goes to the first field that takes it, and some fields are judged by earlier ones.
const ORDER: [Field; 13] = [
    Field::Payload,
    Field::Id,
    Field::Key,
    Field::Aggregate,
    Field::Type,
    Field::Version,
    Field::CorrelationId,
    Field::CausationId,
    Field::Traceparent,
    Field::Tracestate,
    Field::Headers,
    Field::CreatedAt,
    Field::PublishedAt,
];

/// What could be told of a table.
#[derive(Clone, Debug)]
pub struct Guess {
    /// Its mapping has no entry for a field that is in question.
    pub reading: Reading,
    /// What only the user can settle.
    pub questions: Vec<Question>,
}

/// A field whose column is in doubt.
#[derive(Clone, Debug)]
pub struct Question {
    /// The field.
    pub field: Field,
    /// The doubt and the question, in words.
    pub text: String,
    /// The likeliest answer.
    pub suggestion: Columns,
}

enum Verdict<'a> {
    Take(&'a ColumnFacts),
    Absent,
    Ask { text: String, suggestion: Columns },
}

impl Guess {
    /// Looks for each field that the config leaves open.
    pub fn new(config: &TableConfig, columns: &[ColumnFacts]) -> Self {
        let mut search = Search {
            columns,
            chosen: config.clone(),
        };
        let mut found = BTreeMap::new();
        let mut questions = Vec::new();
        for field in ORDER {
            if config.columns.contains_key(&field) {
                continue;
            }
            let choice = match search.verdict(field) {
                Verdict::Take(column) => found.entry(field).or_insert((*column.name).into()),
                // A missing payload is refused by the binding, and `published_at` may be added later.
                Verdict::Absent if field == Field::Payload || !field.is_sent() => continue,
                Verdict::Absent => found.entry(field).or_insert(Columns::NONE),
                Verdict::Ask { text, suggestion } => {
                    // Going on with the suggestion lets all questions be asked at once.
                    search.chosen.columns.insert(field, suggestion.clone());
                    questions.push(Question {
                        field,
                        text,
                        suggestion,
                    });
                    continue;
                }
            };
            search.chosen.columns.insert(field, choice.clone());
        }
        let reading = Reading {
            config: config.clone(),
            mapping: Mapping {
                found,
                ..Mapping::default()
            },
        };
        Self { reading, questions }
    }

    /// The reading, with each question answered as it suggests.
    pub fn with_suggestions(&self) -> Reading {
        let mut reading = self.reading.clone();
        for question in &self.questions {
            let answer = question.suggestion.clone();
            reading.config.columns.insert(question.field, answer);
        }
        reading
    }

    /// The reading. If there are questions, it fails with them and with the line that answers them.
    pub fn require_answers(self, table: &str) -> Result<Reading> {
        if self.questions.is_empty() {
            return Ok(self.reading);
        }
        let texts: Vec<&str> = self.questions.iter().map(|asked| &*asked.text).collect();
        let what = format!("table {table} needs an answer. {}", texts.join(" "));
        let fix = format!(
            "Answer under [[outbox]] in the --config file, where \"\" says that there is none: {}",
            self.with_suggestions().config.line_with([])
        );
        Err(Fault::new(FaultKind::Config, what).with_fix(fix))
    }
}

struct Search<'a> {
    columns: &'a [ColumnFacts],
    /// The config, and every choice so far.
    chosen: TableConfig,
}

impl<'a> Search<'a> {
    fn free_columns(&self) -> impl Iterator<Item = &'a ColumnFacts> {
        let columns = self.columns.iter();
        columns.filter(|column| !self.chosen.takes(&column.name))
    }

    fn chosen_for(&self, field: Field) -> Vec<&'a ColumnFacts> {
        let names = self.chosen.columns.get(&field).into_iter();
        let facts_of = |name: &String| {
            let mut columns = self.columns.iter();
            columns.find(|column| is_same_name(&column.name, name))
        };
        names
            .flat_map(Columns::names)
            .filter_map(facts_of)
            .collect()
    }

    fn verdict(&self, field: Field) -> Verdict<'a> {
        match self.best_candidates(field)[..] {
            [] => self.ask_about_likely_columns(field),
            [only] => self.judge(field, only),
            // The commit time stands in for the one, and the other is asked for where it is needed.
            _ if matches!(field, Field::CreatedAt | Field::PublishedAt) => Verdict::Absent,
            ref rivals @ [.., last] => Verdict::Ask {
                text: format!(
                    "Which of the columns {} is the event's {}?",
                    listed(rivals, "and"),
                    field.name()
                ),
                suggestion: (*last.name).into(),
            },
        }
    }

    fn rank(&self, field: Field, column: &ColumnFacts) -> Option<usize> {
        let goes_with = |key: &&ColumnFacts| names::is_aggregate_of(&key.name, &column.name);
        if field == Field::Aggregate && self.chosen_for(Field::Key).iter().any(goes_with) {
            return Some(usize::MAX);
        }
        names::rank(field, &column.name)
    }

    /// The columns with the best claim to the field. What the rows show counts for more than the name.
    fn best_candidates(&self, field: Field) -> Vec<&'a ColumnFacts> {
        let mut candidates: Vec<&ColumnFacts> = self
            .free_columns()
            .filter(|column| self.rank(field, column).is_some() && fits(field, column))
            .collect();
        if field.is_sent() {
            prefer(&mut candidates, |column| !column.is_unused());
        }
        if field == Field::Id {
            prefer(&mut candidates, |column| !column.has_repeats());
        }
        let ranks = candidates.iter().map(|column| self.rank(field, column));
        let best = ranks.min().flatten();
        candidates.retain(|column| self.rank(field, column) == best);
        if field == Field::Id {
            // Beside a unique `event_id`, an `id` only numbers the rows.
            prefer(&mut candidates, |column| {
                column.uniqueness == Uniqueness::Alone && !is_same_name(&column.name, "id")
            });
        }
        candidates
    }

    /// Takes the only candidate, unless the rows speak against it.
    fn judge(&self, field: Field, column: &'a ColumnFacts) -> Verdict<'a> {
        let name = &column.name;
        let key = [Field::Aggregate, Field::Key].map(|field| self.chosen_for(field));
        let key = if key[1].is_empty() {
            Vec::new()
        } else {
            key.concat()
        };
        match field {
            Field::Id if column.has_repeats() => Verdict::Ask {
                text: format!(
                    "Column {name:?} has the same value in several rows, \
                    which consumers would take for repeats. Which column is the event's id?"
                ),
                suggestion: Columns::NONE,
            },
            Field::Id if self.may_count_per_tenant(column) => Verdict::Ask {
                text: format!(
                    "Column {name:?} may be unique only within a tenant, and consumers would then \
                    take different events for repeats. Which column is the event's id?"
                ),
                suggestion: Columns::NONE,
            },
            Field::Key if column.is_unused() => match self.ask_about_likely_columns(field) {
                Verdict::Absent => Verdict::Take(column),
                question => question,
            },
            Field::Version if version::counts_changes(column, &key) => Verdict::Ask {
                text: format!(
                    "Column {name:?} seems to count changes. \
                    Is it the version of the payload's schema?"
                ),
                suggestion: Columns::NONE,
            },
            Field::Payload | Field::Type if column.is_unused() && !field.recognises(name) => {
                Verdict::Ask {
                    text: format!(
                        "Column {name:?} is empty in the rows that were sampled. \
                        Is it the event's {}?",
                        field.name()
                    ),
                    suggestion: (**name).into(),
                }
            }
            _ => Verdict::Take(column),
        }
    }

    /// The sample settles this only if it has rows of several tenants.
    fn may_count_per_tenant(&self, id: &ColumnFacts) -> bool {
        let is_unproven_tenant = |column: &ColumnFacts| {
            names_a_tenant(&column.name)
                && column.uniqueness == Uniqueness::WithOthers
                && column.distinct_values() < 2
        };
        id.value_type == ValueType::Integer
            && id.uniqueness == Uniqueness::WithOthers
            && !id.is_serial
            && self.columns.iter().any(is_unproven_tenant)
    }

    fn ask_about_likely_columns(&self, field: Field) -> Verdict<'a> {
        let mut likely: Vec<&ColumnFacts> = self
            .free_columns()
            .filter(|column| is_likely(field, column))
            .collect();
        likely.sort_by_key(|column| (column.is_unused(), names_a_tenant(&column.name)));
        let Some(first) = likely.first() else {
            return Verdict::Absent;
        };
        let stake = match field {
            Field::Key => " Events keep their order only within a key.",
            Field::Type => " The default routing key is made of it.",
            _ => "",
        };
        Verdict::Ask {
            text: format!(
                "Is {} the event's {}?{stake}",
                listed(&likely, "or"),
                field.name()
            ),
            suggestion: (*first.name).into(),
        }
    }
}

/// Whether a column that has one of the field's names can hold the field.
fn fits(field: Field, column: &ColumnFacts) -> bool {
    let value_type = column.value_type;
    match field {
        Field::Headers => column.may_hold_headers(),
        // The usual names stand for their fields with any type.
        _ if field.recognises(&column.name) => true,
        Field::Payload if names::is_vague_payload(&column.name) => column.holds_documents(),
        Field::Payload => column.holds_documents() || value_type == ValueType::Text,
        Field::Id => {
            matches!(value_type, ValueType::Uuid | ValueType::Text) && !column.has_repeats()
        }
        Field::Key => column.may_hold_keys(),
        Field::Aggregate | Field::Type => column.may_hold_names(),
        Field::Version => matches!(value_type, ValueType::Integer | ValueType::Text),
        Field::CreatedAt => value_type == ValueType::Time,
        // A column that every row is inserted with would make all rows seem published.
        Field::PublishedAt => value_type == ValueType::Time && column.starts_null,
        _ => false,
    }
}

/// Whether a column that was not recognised is worth a question.
fn is_likely(field: Field, column: &ColumnFacts) -> bool {
    let name = &column.name;
    match field {
        Field::Payload if names::is_vague_payload(name) => column.value_type == ValueType::Text,
        // Some frameworks store an enum as its number.
        Field::Type if column.value_type == ValueType::Integer => {
            names::rank(field, name).is_some()
        }
        _ if names::is_known(name) => false,
        Field::Payload => column.holds_documents(),
        Field::Key => names::is_likely_key(name) && column.may_hold_keys(),
        Field::Type => names::is_likely_type(name) && column.may_hold_names(),
        _ => false,
    }
}

/// Keeps only the columns that pass the test, if any does.
fn prefer(columns: &mut Vec<&ColumnFacts>, test: impl Fn(&ColumnFacts) -> bool) {
    if columns.iter().any(|column| test(column)) {
        columns.retain(|column| test(column));
    }
}

fn listed(columns: &[&ColumnFacts], conjunction: &str) -> String {
    let names = columns.iter().map(|column| format!("{:?}", column.name));
    names.collect::<Vec<_>>().join(&format!(" {conjunction} "))
}
