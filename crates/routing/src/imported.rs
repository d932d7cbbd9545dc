//! Messages that a consumer rejected, as records, and back again.

use std::{borrow::Cow, str::FromStr, sync::Arc};

use postrider_event::{
    BrokerName, Column, ColumnKind, Destination, Failure, KEY_HEADER, Message, Properties, Reason,
    Record, Relation, Text, Tuple,
};

use crate::{binding::Binding, headers};

/// The `table` and the route of imported messages.
pub const IMPORTED: &str = "postrider.import";

const COLUMNS: [(&str, ColumnKind); 14] = [
    ("broker", ColumnKind::Text),
    ("queue", ColumnKind::Text),
    ("message_id", ColumnKind::Text),
    ("app_id", ColumnKind::Text),
    ("aggregate_id", ColumnKind::Text),
    ("type", ColumnKind::Text),
    ("correlation_id", ColumnKind::Text),
    ("content_type", ColumnKind::Text),
    ("content_encoding", ColumnKind::Text),
    ("reply_to", ColumnKind::Text),
    ("priority", ColumnKind::Number),
    ("timestamp", ColumnKind::Number),
    ("headers", ColumnKind::Json),
    ("payload", ColumnKind::Bytea),
];

/// The shape of an imported message. A body that is text is kept as text, so that it can be read and edited.
pub fn relation(body_is_text: bool) -> Arc<Relation> {
    let mut columns = Vec::new();
    for (name, kind) in COLUMNS {
        let kind = if name == "payload" && body_is_text {
            ColumnKind::Text
        } else {
            kind
        };
        columns.push(Column {
            name: name.into(),
            kind,
        });
    }
    Arc::new(Relation {
        table: IMPORTED.into(),
        source: String::new(),
        columns,
        backfill: None,
    })
}

/// The values of a message that a queue of `broker` rejected, and whether its body is text.
pub fn tuple(broker: &BrokerName, queue: &str, message: &Message) -> (Tuple, bool) {
    let given = &message.properties;
    let headers = headers_as_json(message);
    let priority = given.priority.map(|priority| priority.to_string());
    let timestamp = given.timestamp.to_string();
    let body_as_text = str::from_utf8(&message.body).ok();
    let payload = match body_as_text {
        Some(text) => Cow::Borrowed(text),
        None => Cow::Owned(format!("\\x{}", const_hex::encode(&message.body))),
    };
    let values: [Option<&str>; COLUMNS.len()] = [
        Some(broker.as_str()),
        Some(queue),
        Some(&given.message_id),
        Some(&given.app_id),
        message.header(KEY_HEADER),
        given.kind.as_deref(),
        given.correlation_id.as_deref(),
        Some(&given.content_type),
        given.content_encoding.as_deref(),
        given.reply_to.as_deref(),
        priority.as_deref(),
        Some(&timestamp),
        Some(&headers),
        Some(&payload),
    ];
    (Tuple::from_values(&values), body_as_text.is_some())
}

fn headers_as_json(message: &Message) -> String {
    let mut object = serde_json::Map::new();
    for (name, value) in &message.headers {
        object.insert(name.to_string(), serde_json::json!(value));
    }
    serde_json::Value::Object(object).to_string()
}

/// The broker of the queue that rejected it. A letter that names none is from the default broker.
pub(crate) fn broker(record: &Record) -> Result<BrokerName, Failure> {
    let name = column_text(record, "broker").map(str::parse).transpose();
    name.map(Option::unwrap_or_default)
        .map_err(|problem| Failure::new(Reason::Invalid, format!("column broker: {problem}")))
}

/// The message as it was, addressed to the one queue that rejected it.
pub(crate) fn message(binding: &Binding, record: &Record) -> Result<Message, Failure> {
    let mut event = binding.event(record, &binding.values(record), &Text::new())?;
    // The routing key becomes the queue's name, so the consumer needs the header with the first one.
    event.headers.retain(|(name, _)| {
        name == headers::FIRST_ROUTING_KEY || !headers::is_rejection_note(name)
    });
    let text = |column| column_text(record, column).map(Text::from);
    let queue =
        text("queue").ok_or_else(|| Failure::new(Reason::Invalid, "column queue is empty"))?;
    Ok(Message {
        // The default exchange delivers to the queue that the routing key names.
        destination: Destination::Exchange(Text::new()),
        routing_key: queue,
        properties: Properties {
            message_id: event.id,
            app_id: text("app_id").unwrap_or_default(),
            content_type: text("content_type").unwrap_or_default(),
            content_encoding: text("content_encoding"),
            kind: event.kind,
            correlation_id: event.correlation_id,
            reply_to: text("reply_to"),
            expiration: None,
            priority: column_number(record, "priority"),
            timestamp: column_number(record, "timestamp").unwrap_or_default(),
        },
        headers: event.headers,
        body: event.payload,
    })
}

fn column_text<'a>(record: &'a Record, column: &str) -> Option<&'a str> {
    let index = record.relation.column(column)?;
    str::from_utf8(record.tuple.value(index)?).ok()
}

fn column_number<T: FromStr>(record: &Record, column: &str) -> Option<T> {
    column_text(record, column)?.parse().ok()
}
