//! Tells which message a `basic.return` is about, since it has no delivery tag.

use amq_protocol::{frame::AMQPContentHeader, protocol::basic::Return, types::AMQPValue};
use postrider_event::{HeaderValue, Message};

use super::encode::exchange;

/// The broker's interceptors may overwrite these headers.
const BROKERS_HEADERS: [&str; 2] = ["timestamp_in_ms", "x-routed-by"];

/// The id alone is not enough: ids need not be unique, and one event can take two routes.
pub(super) fn is_return_of(method: &Return, header: &AMQPContentHeader, message: &Message) -> bool {
    let id = header.properties.message_id().as_ref();
    id.map_or("", |id| id.as_str()) == &*message.properties.message_id
        && method.exchange.as_str() == exchange(message)
        && method.routing_key.as_str() == &*message.routing_key
        && header.body_size == message.body.len() as u64
        && has_headers_of(header, message)
}

/// The broker may add headers, so further ones don't count.
fn has_headers_of(header: &AMQPContentHeader, message: &Message) -> bool {
    let table = header.properties.headers().as_ref();
    message.headers.iter().all(|(name, sent)| {
        let returned = table.and_then(|table| table.inner().get(&**name));
        BROKERS_HEADERS.contains(&&**name) || returned.is_some_and(|value| is_same(value, sent))
    })
}

fn is_same(returned: &AMQPValue, sent: &HeaderValue) -> bool {
    match (returned, sent) {
        (AMQPValue::LongString(returned), HeaderValue::Text(sent)) => {
            returned.as_bytes() == &sent.as_bytes()[..]
        }
        (AMQPValue::LongLongInt(returned), HeaderValue::Integer(sent)) => returned == sent,
        (AMQPValue::Boolean(returned), HeaderValue::Boolean(sent)) => returned == sent,
        _ => false,
    }
}
