//! Reads events from the rows of one shape, whose columns have been matched with an event's fields.

use std::sync::Arc;

use bytes::Bytes;
use postrider_event::{
    Column, ColumnKind, Event, EventLabels, Failure, Reason, Record, Relation, Result, Text,
};

use crate::{
    columns::Columns,
    content_type,
    fields::Field,
    headers, joined_key,
    recognition::{FieldColumns, find_columns},
    table_config::{TableConfig, entries},
    times::{due_time, microseconds_since_1970},
};

const LABEL_CHARACTERS: usize = 500;

/// The meaning of one relation's columns.
#[derive(Debug)]
pub struct Binding {
    pub(crate) relation: Arc<Relation>,
    pub(crate) source: Text,
    columns: FieldColumns,
    /// The fields that each column stands for, so that a row is read in one pass.
    fields_by_column: Vec<Vec<Field>>,
}

/// A record's values by field.
pub(crate) struct Values<'a> {
    stored: [Option<&'a [u8]>; Field::ALL.len()],
    /// A key of several columns is not in the row as such.
    joined_key: Option<Bytes>,
}

impl Values<'_> {
    pub(crate) fn get(&self, field: Field) -> Option<&[u8]> {
        match &self.joined_key {
            Some(key) if field == Field::Key => Some(key),
            _ => self.stored[field as usize],
        }
    }

    /// The value, in the memory that it already has.
    fn shared(&self, field: Field, record: &Record) -> Option<Bytes> {
        match &self.joined_key {
            Some(key) if field == Field::Key => Some(key.clone()),
            _ => Some(record.tuple.bytes().slice_ref(self.stored[field as usize]?)),
        }
    }
}

struct Payload {
    bytes: Bytes,
    content_type: &'static str,
}

impl Binding {
    /// Recognises the relation's columns.
    pub fn new(relation: Arc<Relation>, config: &TableConfig) -> Result<Self> {
        let columns = find_columns(&relation, config)?;
        let mut fields_by_column = vec![Vec::new(); relation.columns.len()];
        for (field, places) in Field::ALL.into_iter().zip(&columns) {
            if let [place] = places[..] {
                fields_by_column[place].push(field);
            }
        }
        let source = config.source.as_deref().unwrap_or(&relation.source).into();
        Ok(Self {
            relation,
            source,
            columns,
            fields_by_column,
        })
    }

    /// Whether any column stands for a field.
    pub fn has(&self, field: Field) -> bool {
        !self.columns[field as usize].is_empty()
    }

    /// The columns that stand for a field.
    pub fn columns(&self, field: Field) -> Columns {
        let places = self.columns[field as usize].iter();
        places
            .map(|&place| &*self.relation.columns[place].name)
            .collect()
    }

    /// Says which columns give which field, as a config would.
    pub fn summary(&self) -> String {
        let fields = Field::ALL.into_iter().filter(|&field| self.has(field));
        entries(fields.map(|field| (field, self.columns(field))))
    }

    /// What each of the key's columns holds in the rows that have this key. None is NULL. The list has
    /// another length than the key has columns if no row can have the key.
    pub fn values_of_key(&self, key: &str) -> Vec<Option<String>> {
        match self.columns[Field::Key as usize][..] {
            [_, _, ..] => joined_key::split(key),
            _ => vec![Some(key.into())],
        }
    }

    /// The name of the column that stands for a field, unless that is a key of several.
    pub fn column_name(&self, field: Field) -> Option<&str> {
        Some(&self.column(field)?.name)
    }

    fn column(&self, field: Field) -> Option<&Column> {
        match self.columns[field as usize][..] {
            [place] => Some(&self.relation.columns[place]),
            _ => None,
        }
    }

    pub(crate) fn values<'a>(&self, record: &'a Record) -> Values<'a> {
        let mut stored = [None; Field::ALL.len()];
        for (value, fields) in record.tuple.values().zip(&self.fields_by_column) {
            for &field in fields {
                stored[field as usize] = value;
            }
        }
        let joined_key = match &self.columns[Field::Key as usize][..] {
            places @ [_, _, ..] => {
                let parts = places.iter().map(|&place| record.tuple.value(place));
                joined_key::join(parts).map(Bytes::from)
            }
            _ => None,
        };
        Values { stored, joined_key }
    }

    /// The record's `deliver_at`, in microseconds since 1970.
    pub fn deliver_at(&self, record: &Record) -> Option<i64> {
        let &column = self.columns[Field::DeliverAt as usize].first()?;
        record.tuple.values().nth(column)?.map(due_time)
    }

    /// What people look the record's event up by, whatever is wrong with it.
    pub fn labels(&self, record: &Record) -> EventLabels {
        let values = self.values(record);
        let label = |field| {
            let text = String::from_utf8_lossy(values.get(field)?);
            Some(text.chars().take(LABEL_CHARACTERS).collect())
        };
        EventLabels {
            id: label(Field::Id).unwrap_or_else(|| record.position.to_sortable()),
            aggregate: label(Field::Aggregate),
            key: label(Field::Key),
            kind: label(Field::Type),
            correlation_id: label(Field::CorrelationId),
        }
    }

    /// The record's event. If the row has no id, `position` takes its place.
    pub(crate) fn event(
        &self,
        record: &Record,
        values: &Values<'_>,
        position: &Text,
    ) -> Result<Event, Failure> {
        // The event shares the row's memory.
        let bytes = |field| values.shared(field, record);
        let text = |field| match bytes(field).map(Text::try_from) {
            None => Ok(None),
            Some(Ok(text)) => Ok(Some(text)),
            Some(Err(_)) => Err(self.invalid(field, "is not valid UTF-8")),
        };
        let payload = self.payload(bytes(Field::Payload).unwrap_or_default())?;
        let created_at = values
            .get(Field::CreatedAt)
            .and_then(microseconds_since_1970);
        let mut event = Event {
            id: text(Field::Id)?.unwrap_or_else(|| position.clone()),
            aggregate: text(Field::Aggregate)?,
            key: text(Field::Key)?,
            kind: text(Field::Type)?,
            payload: payload.bytes,
            content_type: payload.content_type,
            version: text(Field::Version)?,
            correlation_id: text(Field::CorrelationId)?,
            causation_id: text(Field::CausationId)?,
            traceparent: text(Field::Traceparent)?,
            tracestate: text(Field::Tracestate)?,
            headers: Vec::new(),
            created_at: created_at.unwrap_or(record.committed_at),
        };
        if let Some(stored) = bytes(Field::Headers) {
            let json = Text::try_from(self.decoded(Field::Headers, stored)?)
                .map_err(|_| self.invalid(Field::Headers, "is not valid UTF-8"))?;
            event.headers = headers::from_json(&json)
                .ok_or_else(|| self.invalid(Field::Headers, "is not a JSON object"))?;
        }
        headers::gather_trace_context(&mut event);
        Ok(event)
    }

    fn payload(&self, stored: Bytes) -> Result<Payload, Failure> {
        match self.column(Field::Payload).map(|column| column.kind) {
            Some(ColumnKind::Json) => Ok(Payload {
                bytes: stored,
                content_type: content_type::JSON,
            }),
            Some(ColumnKind::Bytea) => Ok(Payload {
                bytes: self.decoded(Field::Payload, stored)?,
                content_type: content_type::BINARY,
            }),
            _ => Ok(Payload {
                content_type: content_type::of_text(&stored),
                bytes: stored,
            }),
        }
    }

    /// The bytes that a value stands for, which Postgres prints in hex if the column is `bytea`.
    fn decoded(&self, field: Field, stored: Bytes) -> Result<Bytes, Failure> {
        if self.column(field).map(|column| column.kind) != Some(ColumnKind::Bytea) {
            return Ok(stored);
        }
        let hex = stored.strip_prefix(b"\\x").unwrap_or(&stored);
        let decoded =
            const_hex::decode(hex).map_err(|_| self.invalid(field, "is not bytea in hex"))?;
        Ok(decoded.into())
    }

    fn invalid(&self, field: Field, problem: &str) -> Failure {
        let column = self.columns(field).names().join(" or ");
        Failure::new(Reason::Invalid, format!("column {column} {problem}"))
    }
}
