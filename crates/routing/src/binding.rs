//! Reads events from the rows of one shape, whose columns have been matched with an event's fields.

use std::sync::Arc;

use bytes::Bytes;
use postrider_event::{
    Column, ColumnKind, Event, EventLabels, Failure, Reason, Record, Relation, Result, Text,
};

use crate::{
    content_type,
    fields::Field,
    headers,
    recognition::{FieldColumns, find_columns},
    table_config::TableConfig,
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
pub(crate) struct Values<'a>([Option<&'a [u8]>; Field::ALL.len()]);

impl<'a> Values<'a> {
    pub(crate) fn get(&self, field: Field) -> Option<&'a [u8]> {
        self.0[field as usize]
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
        for (field, column) in Field::ALL.into_iter().zip(columns) {
            if let Some(column) = column {
                fields_by_column[column].push(field);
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

    /// The name of the column that stands for a field.
    pub fn column_name(&self, field: Field) -> Option<&str> {
        Some(&self.column(field)?.name)
    }

    fn column(&self, field: Field) -> Option<&Column> {
        let index = self.columns[field as usize]?;
        Some(&self.relation.columns[index])
    }

    pub(crate) fn values<'a>(&self, record: &'a Record) -> Values<'a> {
        let mut values = [None; Field::ALL.len()];
        for (value, fields) in record.tuple.values().zip(&self.fields_by_column) {
            for &field in fields {
                values[field as usize] = value;
            }
        }
        Values(values)
    }

    /// The record's `deliver_at`, in microseconds since 1970.
    pub fn deliver_at(&self, record: &Record) -> Option<i64> {
        let column = self.columns[Field::DeliverAt as usize]?;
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
        let bytes = |field| Some(record.tuple.bytes().slice_ref(values.get(field)?));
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
        if let Some(json) = text(Field::Headers)? {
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
            Some(ColumnKind::Bytea) => {
                let hex = stored.strip_prefix(b"\\x").unwrap_or(&stored);
                let decoded = const_hex::decode(hex)
                    .map_err(|_| self.invalid(Field::Payload, "is not bytea in hex"))?;
                Ok(Payload {
                    bytes: decoded.into(),
                    content_type: content_type::BINARY,
                })
            }
            _ => Ok(Payload {
                content_type: content_type::of_text(&stored),
                bytes: stored,
            }),
        }
    }

    fn invalid(&self, field: Field, problem: &str) -> Failure {
        let column = self.column_name(field).unwrap_or_default();
        Failure::new(Reason::Invalid, format!("column {column} {problem}"))
    }
}
