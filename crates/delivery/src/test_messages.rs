//! Messages for unit tests.

use std::sync::Arc;

use postrider_event::{Company, Destination, HeaderValue, Message, Properties, Publish, Ticket};

/// A small message with only the properties that every message has.
pub(crate) fn plain(exchange: &str) -> Message {
    Message {
        destination: Destination::Exchange(exchange.into()),
        routing_key: "order.placed".into(),
        properties: Properties {
            message_id: "17".into(),
            app_id: "shop".into(),
            content_type: "application/json".into(),
            timestamp: 1_700_000_000,
            ..Properties::default()
        },
        headers: Vec::new(),
        body: "{}".into(),
    }
}

/// A message with every property, and a header of each type.
pub(crate) fn full() -> Message {
    let mut message = plain("outbox");
    message.properties = Properties {
        content_encoding: Some("gzip".into()),
        kind: Some("Placed".into()),
        correlation_id: Some("request-4".into()),
        reply_to: Some("replies".into()),
        expiration: Some(60_000),
        priority: Some(5),
        ..message.properties
    };
    message.headers = vec![
        ("text".into(), HeaderValue::Text("naïve".into())),
        ("integer".into(), HeaderValue::Integer(-7)),
        ("boolean".into(), HeaderValue::Boolean(true)),
    ];
    message
}

/// A live event's message, which has its key to itself.
pub(crate) fn publish(ticket: usize, message: Message) -> Publish {
    Publish {
        broker: Default::default(),
        ticket: Ticket(ticket),
        message: Arc::new(message),
        sequence: Some(ticket as u64),
        is_replay: false,
        company: Company::None,
    }
}
