//! Which column of a table is which field, and reading an event by that.

use std::sync::Arc;

use bytes::Bytes;
use postrider_event::{
    ColumnKind, Event, EventLabels, Failure, Fault, Reason, Record, Relation, Result, Text,
};

use crate::{Field, TableConfig, fields::alike, headers};

pub(crate) const JSON: &str = "application/json";
const LABEL_CHARACTERS: usize = 500;

/// The meaning of one relation's columns.
#[derive(Debug)]
pub struct Binding {
    pub(crate) relation: Arc<Relation>,
    pub(crate) source: Text,
    columns: [Option<usize>; Field::ALL.len()],
    /// For each column, the fields that it stands for, as bits.
    roles: Vec<u16>,
}

/// A record's values by field.
pub(crate) struct Values<'a>([Option<&'a [u8]>; Field::ALL.len()]);

impl<'a> Values<'a> {
    pub(crate) fn get(&self, field: Field) -> Option<&'a [u8]> {
        self.0[field as usize]
    }
}

impl Binding {
    /// Recognises the relation's columns.
    pub fn new(relation: Arc<Relation>, config: &TableConfig) -> Result<Self> {
        let table = &relation.table;
        let names = || relation.columns.iter().map(|column| &*column.name);
        let listed = names().collect::<Vec<_>>().join(", ");
        let named = |wanted: &str| {
            relation
                .column(wanted)
                .or_else(|| names().position(|name| alike(name, wanted)))
        };
        let mut columns = [None; Field::ALL.len()];
        for (field, name) in config.columns.iter().filter(|(_, name)| !name.is_empty()) {
            columns[*field as usize] = Some(named(name).ok_or_else(|| {
                let what = format!(
                    "table {table} has no column {name:?}, which `columns` gives for {}",
                    field.name()
                );
                Fault::setup(
                    what,
                    format!("Correct `columns`. The table's rows have: {listed}."),
                )
            })?);
        }
        let mapped = columns;
        for field in Field::ALL
            .into_iter()
            .filter(|field| !config.columns.contains_key(field))
        {
            let mut candidates = names()
                .enumerate()
                .filter(|&(n, name)| field.recognises(name) && !mapped.contains(&Some(n)));
            let (first, second) = (candidates.next(), candidates.next());
            if let (Some((_, one)), Some((_, other))) = (first, second) {
                return Err(Fault::setup(
                    format!(
                        "columns {one:?} and {other:?} of table {table} could both be the event's {}",
                        field.name()
                    ),
                    format!(
                        "Choose one under [[outbox]]: columns = {{ {} = {other:?} }}",
                        field.name()
                    ),
                ));
            }
            columns[field as usize] = first.map(|(n, _)| n);
        }
        if columns[Field::Payload as usize].is_none() {
            return Err(Fault::setup(
                format!("table {table} has no payload column"),
                format!(
                    "Name it under [[outbox]] with columns = {{ payload = \"...\" }}. The table's rows have: {listed}."
                ),
            ));
        }
        let mut roles = vec![0; relation.columns.len()];
        for (field, column) in columns.iter().enumerate() {
            column.inspect(|&column| roles[column] |= 1 << field);
        }
        let source = config.source.as_deref().unwrap_or(&relation.source).into();
        Ok(Self {
            relation,
            source,
            columns,
            roles,
        })
    }

    /// The name of the column that stands for a field.
    pub fn column_name(&self, field: Field) -> Option<&str> {
        Some(&self.relation.columns[self.columns[field as usize]?].name)
    }

    fn kind(&self, field: Field) -> Option<ColumnKind> {
        Some(self.relation.columns[self.columns[field as usize]?].kind)
    }

    pub(crate) fn values<'a>(&self, record: &'a Record) -> Values<'a> {
        let mut values = [None; Field::ALL.len()];
        for (value, &roles) in record.tuple.values().zip(&self.roles) {
            let mut roles = roles;
            while roles != 0 {
                values[roles.trailing_zeros() as usize] = value;
                roles &= roles - 1;
            }
        }
        Values(values)
    }

    /// What people look the record's event up by, whatever is wrong with it.
    pub fn labels(&self, record: &Record) -> EventLabels {
        let values = self.values(record);
        let label = |field| {
            Some(
                String::from_utf8_lossy(values.get(field)?)
                    .chars()
                    .take(LABEL_CHARACTERS)
                    .collect(),
            )
        };
        EventLabels {
            id: label(Field::Id).unwrap_or_else(|| record.position.to_sortable()),
            aggregate: label(Field::Aggregate),
            key: label(Field::Key),
            kind: label(Field::Type),
            correlation_id: label(Field::CorrelationId),
        }
    }

    pub(crate) fn event(
        &self,
        record: &Record,
        values: &Values<'_>,
        position: &Text,
    ) -> Result<Event, Failure> {
        let invalid = |field, problem: &str| {
            Failure::new(
                Reason::Invalid,
                format!(
                    "column {} {problem}",
                    self.column_name(field).unwrap_or_default()
                ),
            )
        };
        let bytes = |field| {
            values
                .get(field)
                .map(|value| record.tuple.bytes().slice_ref(value))
        };
        let text = |field| {
            bytes(field)
                .map(Text::try_from)
                .transpose()
                .map_err(|_| invalid(field, "is not valid UTF-8"))
        };
        let stored = bytes(Field::Payload).unwrap_or_default();
        let (payload, content_type) = match self.kind(Field::Payload) {
            Some(ColumnKind::Json) => (stored, JSON),
            Some(ColumnKind::Bytea) => {
                let raw = const_hex::decode(stored.strip_prefix(b"\\x").unwrap_or(&stored));
                (
                    Bytes::from(raw.map_err(|_| invalid(Field::Payload, "is not bytea in hex"))?),
                    "application/octet-stream",
                )
            }
            _ => (stored.clone(), media_type(&stored)),
        };
        let mut event = Event {
            id: text(Field::Id)?.unwrap_or_else(|| position.clone()),
            aggregate: text(Field::Aggregate)?,
            key: text(Field::Key)?,
            kind: text(Field::Type)?,
            payload,
            content_type,
            version: text(Field::Version)?,
            correlation_id: text(Field::CorrelationId)?,
            causation_id: text(Field::CausationId)?,
            traceparent: text(Field::Traceparent)?,
            tracestate: text(Field::Tracestate)?,
            headers: Vec::new(),
            created_at: values
                .get(Field::CreatedAt)
                .and_then(microseconds)
                .unwrap_or(record.committed_at),
        };
        if let Some(json) = text(Field::Headers)? {
            event.headers = headers::from_json(&json)
                .ok_or_else(|| invalid(Field::Headers, "is not a JSON object"))?;
        }
        headers::gather_trace_context(&mut event);
        Ok(event)
    }
}

/// Connections are pinned to ISO dates. A time without a zone is taken as UTC.
fn microseconds(timestamp: &[u8]) -> Option<i64> {
    let pieces = jiff::fmt::temporal::Pieces::parse(timestamp).ok()?;
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    Some(
        pieces
            .to_numeric_offset()
            .unwrap_or(jiff::tz::Offset::UTC)
            .to_timestamp(civil)
            .ok()?
            .as_microsecond(),
    )
}

pub(crate) fn media_type(text: &[u8]) -> &'static str {
    if serde_json::from_slice::<serde::de::IgnoredAny>(text).is_ok() {
        JSON
    } else {
        "text/plain"
    }
}
