//! Tells which message a `basic.return` is about, since it has no delivery tag.

use amq_protocol::{frame::AMQPContentHeader, protocol::basic::Return, types::AMQPValue};
use postrider_event::{Failure, HeaderValue, Message, Reason};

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

/// Whether it has the header that an exchange of the type `x-delayed-message` acts on.
pub(super) fn asks_for_delay(message: &Message) -> bool {
    message.headers.iter().any(|(name, _)| name == "x-delay")
}

/// Why a message that the broker has returned failed.
pub(super) fn unroutable(message: &Message) -> Failure {
    let exchange = exchange(message);
    let key: &str = &message.routing_key;
    let mut detail =
        format!("no queue is bound to exchange {exchange:?} for the routing key {key:?}");
    if asks_for_delay(message) {
        detail += ". If that is an x-delayed-message exchange, it will deliver the message all the \
            same: discard this letter, and set `unroutable = \"drop\"` on the route";
    }
    Failure::new(Reason::Unroutable, detail)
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
