//! Rows and messages as JSON, for people to read and write.

use std::collections::BTreeMap;

use postrider_delivery::Brokers;
use postrider_event::{Column, ColumnKind, Destination, Dispatch, Relation, Tuple};
use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

/// A row's members, each with its JSON text untouched.
pub(crate) type JsonRow = BTreeMap<String, Box<RawValue>>;

fn raw(value: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("strings and nulls always serialize")
}

pub(crate) fn to_json(relation: &Relation, tuple: &Tuple) -> JsonRow {
    let member = |(column, value): (&Column, Option<&[u8]>)| {
        let text = value.map(String::from_utf8_lossy);
        let as_written = match (column.kind, text.as_deref()) {
            (ColumnKind::Json | ColumnKind::Number, Some(text)) => {
                RawValue::from_string(text.into()).ok()
            }
            (ColumnKind::Boolean, Some(text)) => Some(raw(&(text == "t"))),
            _ => None,
        };
        (
            column.name.clone(),
            as_written.unwrap_or_else(|| raw(&text)),
        )
    };
    relation
        .columns
        .iter()
        .zip(tuple.values())
        .map(member)
        .collect()
}

/// A member as Postgres would print it in a column of this kind.
pub(crate) fn column_text(kind: ColumnKind, member: &RawValue) -> Option<String> {
    match (kind, member.get()) {
        (_, "null") => None,
        (ColumnKind::Json, json) => Some(json.into()),
        (ColumnKind::Boolean, boolean @ ("true" | "false")) => Some(boolean[..1].into()),
        (_, json) => Some(serde_json::from_str(json).unwrap_or_else(|_| json.into())),
    }
}

/// The columns that a row suggests, where there is no table to ask.
pub(crate) fn guess_columns(row: &JsonRow) -> Vec<Column> {
    let kind = |member: &RawValue| match member.get().as_bytes()[0] {
        b'{' | b'[' => ColumnKind::Json,
        b't' | b'f' => ColumnKind::Boolean,
        b'"' | b'n' => ColumnKind::Text,
        _ => ColumnKind::Number,
    };
    row.iter()
        .map(|(name, member)| Column {
            name: name.clone(),
            kind: kind(member),
        })
        .collect()
}

/// A message as `route` prints it, or the reason that there is none.
pub(crate) fn dispatch_json(dispatch: &Dispatch, delivery: &Brokers) -> Value {
    let mut shown = message_json(dispatch, delivery);
    if let Some(name) = delivery.label_of(&dispatch.route) {
        shown["broker"] = json!(name);
    }
    shown
}

fn message_json(dispatch: &Dispatch, delivery: &Brokers) -> Value {
    let route = &dispatch.route.name;
    let message = match &dispatch.message {
        Ok(message) => message,
        Err(failure) => {
            let reason = failure.reason.name();
            return json!({ "route": route, "reason": reason, "error": failure.detail });
        }
    };

    let headers: BTreeMap<_, _> = message
        .headers
        .iter()
        .map(|(name, value)| (&**name, value))
        .collect();
    let given = &message.properties;
    let mut properties = json!({
        "message_id": given.message_id,
        "app_id": given.app_id,
        "type": given.kind,
        "timestamp": given.timestamp,
        "content_type": given.content_type,
        "content_encoding": given.content_encoding,
        "priority": given.priority,
        "correlation_id": given.correlation_id,
        "reply_to": given.reply_to,
        "expiration": given.expiration,
    });
    if let Value::Object(properties) = &mut properties {
        properties.retain(|_, value| !value.is_null());
    }
    let mut shown = json!({
        "route": route,
        "routing_key": message.routing_key,
        "properties": properties,
        "headers": headers,
    });
    match &message.destination {
        Destination::Exchange(name) => shown["exchange"] = json!(name),
        Destination::Stream(number) => {
            shown["stream"] = json!(delivery.stream_name(dispatch.route.sink.broker, *number))
        }
    }
    match str::from_utf8(&message.body) {
        Ok(text) => shown["body"] = json!(text),
        Err(_) => shown["body_hex"] = json!(const_hex::encode(&message.body)),
    }
    shown
}
