//! The names that templates and `when` can use. Each value is made when it is first asked for.

use std::sync::{Arc, OnceLock};

use minijinja::{
    Value,
    value::{Enumerator, Object},
};
use postrider_event::{ColumnKind, Event, HeaderValue, Record, Text};

use crate::{budget, cloudevents::rfc3339, content_type::JSON, headers, template::values};

/// Every name that [`Context`] answers to.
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

/// One event, as its templates see it.
#[derive(Debug)]
pub(crate) struct Context {
    event: Event,
    record: Arc<Record>,
    source: Text,
    payload: Cached,
    payload_text: Cached,
    headers: Cached,
    row: Cached,
}

/// A value that is made once for all of an event's templates.
#[derive(Debug, Default)]
struct Cached(OnceLock<Value>);

impl Cached {
    /// If the budget runs out while the value is made, the value is incomplete and is not cached.
    /// The next template has a budget of its own, and tries again.
    fn get_or_make(&self, make: impl FnOnce() -> Option<Value>) -> Option<Value> {
        if let Some(value) = self.0.get() {
            return Some(value.clone());
        }
        let value = make()?;
        if !budget::is_left() {
            return None;
        }
        Some(self.0.get_or_init(|| value).clone())
    }
}

impl Context {
    pub(crate) fn value(event: &Event, record: &Arc<Record>, source: &Text) -> Value {
        Value::from_object(Self {
            event: event.clone(),
            record: record.clone(),
            source: source.clone(),
            payload: Cached::default(),
            payload_text: Cached::default(),
            headers: Cached::default(),
            row: Cached::default(),
        })
    }

    fn payload(&self) -> Option<Value> {
        if self.event.content_type != JSON {
            return self.payload_text();
        }
        self.payload.get_or_make(|| {
            let text = Text::try_from(self.event.payload.clone()).ok()?;
            Some(values::from_json(&text))
        })
    }

    fn payload_text(&self) -> Option<Value> {
        self.payload_text.get_or_make(|| {
            budget::scan(self.event.payload.len())?;
            Some(values::from_text(str::from_utf8(&self.event.payload).ok()?))
        })
    }

    fn headers(&self) -> Option<Value> {
        let pairs = self
            .event
            .headers
            .iter()
            .map(|(name, value)| (&**name, header_value(value)));
        self.headers.get_or_make(|| Some(Value::from_pairs(pairs)))
    }

    fn row(&self) -> Option<Value> {
        self.row.get_or_make(|| {
            let mut columns = Vec::new();
            columns.resize_with(self.record.relation.columns.len(), Cached::default);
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
        let optional =
            |text: &Option<Text>| text.as_deref().map_or(Value::from(()), values::from_text);
        Some(match name {
            "id" => values::from_text(&event.id),
            "aggregate" => optional(&event.aggregate),
            "key" => optional(&event.key),
            "type" => optional(&event.kind),
            "payload" => self.payload()?,
            "payload_text" => self.payload_text()?,
            "version" => header_value(&headers::version(event)),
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

fn header_value(value: &HeaderValue) -> Value {
    match value {
        HeaderValue::Text(text) => values::from_text(text),
        HeaderValue::Integer(integer) => Value::from(*integer),
        HeaderValue::Boolean(boolean) => Value::from(*boolean),
    }
}

/// The value of `row`: each column by its name.
#[derive(Debug)]
struct Row {
    record: Arc<Record>,
    columns: Vec<Cached>,
}

impl Row {
    fn read(&self, column: usize) -> Option<Value> {
        let Record {
            relation, tuple, ..
        } = &*self.record;
        let Some(value) = tuple.value(column) else {
            return Some(Value::from(()));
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
        self.columns[column].get_or_make(|| self.read(column))
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        let columns = &self.record.relation.columns;
        let names = columns.iter().map(|column| Value::from(&column.name));
        Enumerator::Values(names.collect())
    }
}
