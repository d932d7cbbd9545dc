//! Messages that a consumer rejected, as records, and back again.

use std::sync::Arc;

use postrider_event::{
    Column, ColumnKind, Destination, Failure, KEY_HEADER, Message, Properties, Reason, Record,
    Relation, Text, Tuple,
};

use crate::{Binding, headers};

/// The `table` and the route of imported messages.
pub const IMPORTED: &str = "postrider.import";

const COLUMNS: [(&str, ColumnKind); 13] = [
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
    let kind = |kind| {
        if kind == ColumnKind::Bytea && body_is_text {
            ColumnKind::Text
        } else {
            kind
        }
    };
    let columns = COLUMNS
        .map(|(name, declared)| Column {
            name: name.into(),
            kind: kind(declared),
        })
        .into();
    Arc::new(Relation {
        table: IMPORTED.into(),
        source: String::new(),
        columns,
    })
}

/// The values of a message that `queue` rejected, and whether its body is text.
pub fn tuple(queue: &str, message: &Message) -> (Tuple, bool) {
    let headers = serde_json::Value::from_iter(
        message
            .headers
            .iter()
            .map(|(name, value)| (name.to_string(), serde_json::json!(value))),
    )
    .to_string();
    let given = &message.properties;
    let text = str::from_utf8(&message.body).ok();
    let priority = given.priority.map(|priority| priority.to_string());
    let timestamp = given.timestamp.to_string();
    let hex = text
        .is_none()
        .then(|| format!("\\x{}", const_hex::encode(&message.body)));
    let values: [Option<&str>; COLUMNS.len()] = [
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
        text.or(hex.as_deref()),
    ];
    (Tuple::from_values(&values), text.is_some())
}

/// The default exchange delivers to the one queue that the routing key names.
pub(crate) fn message(binding: &Binding, record: &Record) -> Result<Message, Failure> {
    let mut event = binding.event(record, &binding.values(record), &Text::new())?;
    // The routing key below is the queue's name, so the consumer needs the note of the first one.
    event
        .headers
        .retain(|(name, _)| name == headers::FIRST_ROUTING_KEY || !headers::is_note(name));
    let text = |name| {
        Some(Text::from(
            str::from_utf8(record.tuple.value(record.relation.column(name)?)?).ok()?,
        ))
    };
    Ok(Message {
        destination: Destination::Exchange(Text::new()),
        routing_key: text("queue")
            .ok_or_else(|| Failure::new(Reason::Invalid, "column queue is empty"))?,
        properties: Properties {
            message_id: event.id,
            app_id: text("app_id").unwrap_or_default(),
            content_type: text("content_type").unwrap_or_default(),
            content_encoding: text("content_encoding"),
            kind: event.kind,
            correlation_id: event.correlation_id,
            reply_to: text("reply_to"),
            expiration: None,
            priority: text("priority").and_then(|priority| priority.parse().ok()),
            timestamp: text("timestamp")
                .and_then(|seconds| seconds.parse().ok())
                .unwrap_or_default(),
        },
        headers: event.headers,
        body: event.payload,
    })
}
