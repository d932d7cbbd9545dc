//! The names that templates and `when` can use. Each value is made when it is first asked for.

use std::sync::{Arc, OnceLock};

use minijinja::{
    Value,
    value::{Enumerator, Object},
};
use postrider_event::{ColumnKind, Event, HeaderValue, Record, Text};

use crate::{binding::JSON, cloudevents::rfc3339, json::budget, template::values};

pub(crate) const NAMES: [&str; 17] = [
    "id",
    "aggregate",
    "key",
    "type",
    "payload",
    "payload_text",
    "version",
    "correlation_id",
    "causation_id",
    "traceparent",
    "tracestate",
    "headers",
    "created_at",
    "position",
    "source",
    "table",
    "row",
];

#[derive(Debug)]
pub(crate) struct Context {
    event: Event,
    record: Arc<Record>,
    source: Text,
    payload: Kept,
    payload_text: Kept,
    headers: Kept,
    row: Kept,
}

/// A value that is made once for all of an event's templates.
#[derive(Debug, Default)]
struct Kept(OnceLock<Value>);

impl Kept {
    /// A value that one template's budget cut short is not kept, since the next has a budget of its own.
    fn get(&self, make: impl FnOnce() -> Option<Value>) -> Option<Value> {
        if let Some(value) = self.0.get() {
            return Some(value.clone());
        }
        let value = make().filter(|_| budget::is_left())?;
        Some(self.0.get_or_init(|| value).clone())
    }
}

impl Context {
    pub(crate) fn value(event: &Event, record: &Arc<Record>, source: &Text) -> Value {
        Value::from_object(Self {
            event: event.clone(),
            record: record.clone(),
            source: source.clone(),
            payload: Kept::default(),
            payload_text: Kept::default(),
            headers: Kept::default(),
            row: Kept::default(),
        })
    }

    fn payload(&self) -> Option<Value> {
        if self.event.content_type != JSON {
            return self.payload_text();
        }
        self.payload.get(|| {
            Some(values::from_json(
                &Text::try_from(self.event.payload.clone()).ok()?,
            ))
        })
    }

    fn payload_text(&self) -> Option<Value> {
        self.payload_text.get(|| {
            budget::scan(self.event.payload.len())?;
            Some(values::from_text(str::from_utf8(&self.event.payload).ok()?))
        })
    }

    fn headers(&self) -> Option<Value> {
        let pairs = self
            .event
            .headers
            .iter()
            .map(|(name, value)| (&**name, header(value)));
        self.headers.get(|| Some(Value::from_pairs(pairs)))
    }

    fn row(&self) -> Option<Value> {
        self.row.get(|| {
            let columns = self
                .record
                .relation
                .columns
                .iter()
                .map(|_| Kept::default())
                .collect();
            Some(Value::from_object(Row {
                record: self.record.clone(),
                columns,
            }))
        })
    }
}

impl Object for Context {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, name: &str) -> Option<Value> {
        let event = &self.event;
        let optional = |text: &Option<Text>| text.as_deref().map_or(().into(), values::from_text);
        Some(match name {
            "id" => values::from_text(&event.id),
            "aggregate" => optional(&event.aggregate),
            "key" => optional(&event.key),
            "type" => optional(&event.kind),
            "payload" => self.payload()?,
            "payload_text" => self.payload_text()?,
            "version" => header(&crate::route::version(event)),
            "correlation_id" => optional(&event.correlation_id),
            "causation_id" => optional(&event.causation_id),
            "traceparent" => optional(&event.traceparent),
            "tracestate" => optional(&event.tracestate),
            "headers" => self.headers()?,
            "created_at" => rfc3339(event.created_at).into(),
            "position" => self.record.position.to_sortable().into(),
            "source" => Value::from(&*self.source),
            "table" => Value::from(&self.record.relation.table),
            "row" => self.row()?,
            _ => return None,
        })
    }
}

fn header(value: &HeaderValue) -> Value {
    match value {
        HeaderValue::Text(text) => values::from_text(text),
        HeaderValue::Integer(integer) => Value::from(*integer),
        HeaderValue::Boolean(boolean) => Value::from(*boolean),
    }
}

#[derive(Debug)]
struct Row {
    record: Arc<Record>,
    columns: Vec<Kept>,
}

impl Row {
    fn read(&self, column: usize) -> Option<Value> {
        let Record {
            relation, tuple, ..
        } = &*self.record;
        let Some(value) = tuple.value(column) else {
            return Some(().into());
        };
        budget::scan(value.len())?;
        let text = Text::try_from(tuple.bytes().slice_ref(value)).ok()?;
        Some(match relation.columns[column].kind {
            ColumnKind::Json => values::from_json(&text),
            ColumnKind::Number => values::from_number(text),
            ColumnKind::Boolean => (text == "t").into(),
            ColumnKind::Bytea | ColumnKind::Text => values::from_text(&text),
        })
    }
}

impl Object for Row {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        let column = self.record.relation.column(key.as_str()?)?;
        self.columns[column].get(|| self.read(column))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(
            self.record
                .relation
                .columns
                .iter()
                .map(|column| Value::from(&column.name))
                .collect(),
        )
    }
}
