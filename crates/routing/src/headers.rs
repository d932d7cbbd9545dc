//! Headers and trace context that come from a row.

use postrider_event::{Event, HeaderValue, Text};

use crate::{
    budget,
    json::{self, Kind},
};

pub(crate) const POSITION: &str = "event-position";
pub(crate) const VERSION: &str = "event-version";
pub(crate) const CAUSATION: &str = "causation-id";
pub(crate) const TRACEPARENT: &str = postrider_event::TRACEPARENT_HEADER;
pub(crate) const TRACESTATE: &str = "tracestate";
/// The routing key that a message had before it was retried or rejected.
pub(crate) const FIRST_ROUTING_KEY: &str = "postrider-routing-key";

/// RabbitMQ routes a message by these as well, or closes the channel if they aren't lists.
pub(crate) fn adds_routes(name: &str) -> bool {
    matches!(name, "CC" | "BCC")
}

/// Whether consumers or the broker write this header on a message that was rejected. An import trusts
/// such headers, and replays the message to the queue that they name, so a row must not forge them.
pub(crate) fn is_rejection_note(name: &str) -> bool {
    matches!(
        name,
        "postrider-rejected-by" | "postrider-error" | FIRST_ROUTING_KEY | "x-death"
    ) || name.starts_with("x-first-death-")
        || name.starts_with("x-last-death-")
}

/// An event's version as a header. It is an integer where it can be, so that consumers can compare it.
pub(crate) fn version(event: &Event) -> HeaderValue {
    let Some(text) = &event.version else {
        return HeaderValue::Integer(1);
    };
    match text.parse() {
        Ok(integer) => HeaderValue::Integer(integer),
        Err(_) => HeaderValue::Text(text.clone()),
    }
}

/// A row's headers. None if the text is not a JSON object, or has millions of members.
pub(crate) fn from_json(text: &str) -> Option<Vec<(Text, HeaderValue)>> {
    if text.trim().is_empty() {
        return Some(Vec::new());
    }
    let text = json::valid(text)?;
    match Kind::of(text) {
        Kind::Object => {}
        Kind::Null => return Some(Vec::new()),
        // PHP writes an empty map as an empty array.
        Kind::Array if text[1..text.len() - 1].trim().is_empty() => return Some(Vec::new()),
        _ => return None,
    }
    let members = budget::run(budget::STEPS, || json::members(text, value)).ok()??;
    let mut headers = Vec::with_capacity(members.len());
    for (name, value) in members {
        if let Some(value) = value
            && !adds_routes(&name)
        {
            headers.push((Text::from(&*name), value));
        }
    }
    Some(headers)
}

/// Strings, booleans and integers keep their type. Other values keep their JSON text.
fn value(text: &str) -> Option<HeaderValue> {
    Some(match Kind::of(text) {
        Kind::Null => return None,
        Kind::Boolean => HeaderValue::Boolean(text == "true"),
        Kind::String => HeaderValue::Text(Text::from(&*json::unquoted(text))),
        Kind::Number if let Ok(integer) = text.parse() => HeaderValue::Integer(integer),
        Kind::Number | Kind::Array | Kind::Object => HeaderValue::Text(text.into()),
    })
}

/// Finds the trace context in Debezium's Java properties text, or else among the row's headers.
pub(crate) fn gather_trace_context(event: &mut Event) {
    if let Some(properties) = event.traceparent.take_if(|text| text.contains(['=', '\n'])) {
        let property = |wanted| {
            let value = properties
                .lines()
                .find_map(|line| line.trim().strip_prefix(wanted)?.strip_prefix('='))?;
            Some(Text::from(value.replace('\\', "")))
        };
        event.traceparent = property(TRACEPARENT);
        event.tracestate = property(TRACESTATE).or(event.tracestate.take());
    }
    if event.traceparent.is_none() {
        let header = |wanted| {
            event.headers.iter().find_map(|(name, value)| match value {
                HeaderValue::Text(text) if name == wanted => Some(text.clone()),
                _ => None,
            })
        };
        event.traceparent = header(TRACEPARENT);
        event.tracestate = header(TRACESTATE);
    }
}
