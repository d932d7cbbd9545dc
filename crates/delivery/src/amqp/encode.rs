//! The frames of one publish.
//!
//! They are written straight from the message, because going through the codec's types takes twenty
//! allocations for each. Every other frame does use the codec.

use amq_protocol::protocol::constants::{FRAME_BODY, FRAME_END, FRAME_HEADER, FRAME_METHOD};
use bytes::{BufMut, BytesMut};
use postrider_event::{Destination, Failure, HeaderValue, Message, SHORT_TEXT_MAX};

use crate::limits::too_large;

/// The one channel of a publishing connection, which is opened again whenever it is closed.
pub(super) const CHANNEL: u16 = 1;
const BASIC_CLASS: u16 = 60;
const PUBLISH_METHOD: u16 = 40;
const MANDATORY: u8 = 1;
const PERSISTENT: u8 = 2;
const FIRST_PROPERTY_FLAG: u16 = 1 << 15;
/// The value of the fields that the specification reserves.
const RESERVED: u16 = 0;
/// The bytes of a frame's type, channel, size and end marker.
pub(super) const FRAME_OVERHEAD: usize = 8;

pub(super) fn exchange(message: &Message) -> &str {
    match &message.destination {
        Destination::Exchange(name) => name,
        Destination::Stream(_) => unreachable!("stream messages go to the stream sink"),
    }
}

fn short_text(out: &mut BytesMut, text: &str) {
    assert!(
        text.len() <= SHORT_TEXT_MAX,
        "messages are judged before they are published"
    );
    out.put_u8(text.len() as u8);
    out.put_slice(text.as_bytes());
}

/// Writes `content` behind its length, and returns that length.
fn sized(out: &mut BytesMut, content: impl FnOnce(&mut BytesMut)) -> usize {
    out.put_u32(0);
    let start = out.len();
    content(out);
    let size = out.len() - start;
    out[start - 4..start].copy_from_slice(&(size as u32).to_be_bytes());
    size
}

/// Returns the frame's whole size.
fn frame(out: &mut BytesMut, kind: u8, payload: impl FnOnce(&mut BytesMut)) -> usize {
    out.put_u8(kind);
    out.put_u16(CHANNEL);
    let size = sized(out, payload);
    out.put_u8(FRAME_END);
    size + FRAME_OVERHEAD
}

fn headers(out: &mut BytesMut, message: &Message) {
    for (name, value) in &message.headers {
        short_text(out, name);
        match value {
            HeaderValue::Text(text) => {
                out.put_u8(b'S');
                sized(out, |out| out.put_slice(text.as_bytes()));
            }
            HeaderValue::Integer(integer) => {
                out.put_u8(b'l');
                out.put_i64(*integer);
            }
            HeaderValue::Boolean(boolean) => out.put_slice(&[b't', u8::from(*boolean)]),
        }
    }
}

#[derive(Clone, Copy)]
enum Property<'a> {
    Text(&'a str),
    Octet(u8),
    Timestamp(u64),
    Headers,
}

fn properties(out: &mut BytesMut, message: &Message) {
    let given = &message.properties;
    let expiration = given.expiration.map(|expiration| expiration.to_string());
    // In the order of the specification's flags, from the highest bit down.
    let all = [
        Some(Property::Text(&given.content_type)),
        given.content_encoding.as_deref().map(Property::Text),
        Some(Property::Headers),
        Some(Property::Octet(PERSISTENT)),
        given.priority.map(Property::Octet),
        given.correlation_id.as_deref().map(Property::Text),
        given.reply_to.as_deref().map(Property::Text),
        expiration.as_deref().map(Property::Text),
        Some(Property::Text(&given.message_id)),
        Some(Property::Timestamp(given.timestamp)),
        given.kind.as_deref().map(Property::Text),
        None, // user-id
        Some(Property::Text(&given.app_id)),
    ];
    let mut flags = 0;
    for (index, property) in all.iter().enumerate() {
        if property.is_some() {
            flags |= FIRST_PROPERTY_FLAG >> index;
        }
    }
    out.put_u16(flags);
    for property in all.into_iter().flatten() {
        match property {
            Property::Text(text) => short_text(out, text),
            Property::Octet(octet) => out.put_u8(octet),
            Property::Timestamp(seconds) => out.put_u64(seconds),
            Property::Headers => {
                sized(out, |out| headers(out, message));
            }
        }
    }
}

/// Appends the message's frames, or nothing if it can't be sent on this connection.
pub(super) fn publish(
    out: &mut BytesMut,
    message: &Message,
    frame_max: usize,
) -> Result<(), Failure> {
    let start = out.len();
    frame(out, FRAME_METHOD, |out| {
        out.put_u16(BASIC_CLASS);
        out.put_u16(PUBLISH_METHOD);
        out.put_u16(RESERVED);
        short_text(out, exchange(message));
        short_text(out, &message.routing_key);
        out.put_u8(MANDATORY);
    });
    let header_frame = frame(out, FRAME_HEADER, |out| {
        out.put_u16(BASIC_CLASS);
        out.put_u16(RESERVED);
        out.put_u64(message.body.len() as u64);
        properties(out, message);
    });
    // Headers can't be split across frames, and one frame too large ends the whole connection.
    if header_frame > frame_max {
        out.truncate(start);
        return Err(too_large("header frame", header_frame, frame_max));
    }
    for part in message.body.chunks(frame_max - FRAME_OVERHEAD) {
        frame(out, FRAME_BODY, |out| out.put_slice(part));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use amq_protocol::{
        frame::{AMQPContentHeader, AMQPFrame, parse_frame},
        protocol::{AMQPClass, BasicProperties, basic},
        types::{AMQPValue, FieldTable},
    };
    use postrider_event::Reason;

    use super::*;
    use crate::test_messages::{full, plain};

    const FRAME_MAX: usize = 4096;

    fn round_trip(message: &Message) -> Vec<AMQPFrame> {
        let mut out = BytesMut::new();
        publish(&mut out, message, FRAME_MAX).unwrap();
        let mut bytes = &out[..];
        let mut frames = Vec::new();
        while !bytes.is_empty() {
            let (rest, frame) = parse_frame(bytes).unwrap();
            assert!(bytes.len() - rest.len() <= FRAME_MAX);
            frames.push(frame);
            bytes = rest;
        }
        frames
    }

    fn plain_properties() -> BasicProperties {
        BasicProperties::default()
            .with_content_type("application/json".into())
            .with_headers(FieldTable::default())
            .with_delivery_mode(2)
            .with_message_id("17".into())
            .with_timestamp(1_700_000_000)
            .with_app_id("shop".into())
    }

    fn header_frame(body_size: u64, properties: BasicProperties) -> AMQPFrame {
        let header = AMQPContentHeader {
            class_id: 60,
            body_size,
            properties,
        };
        AMQPFrame::Header(CHANNEL, header)
    }

    #[test]
    fn a_plain_message_decodes_as_mandatory_and_persistent() {
        let method = basic::AMQPMethod::Publish(basic::Publish {
            exchange: "outbox".into(),
            routing_key: "order.placed".into(),
            mandatory: true,
            immediate: false,
        });
        let expected = [
            AMQPFrame::Method(CHANNEL, AMQPClass::Basic(method)),
            header_frame(2, plain_properties()),
            AMQPFrame::Body(CHANNEL, b"{}".to_vec()),
        ];
        assert_eq!(round_trip(&plain("outbox")), expected);
    }

    #[test]
    fn every_property_and_header_decodes_to_what_was_sent() {
        let mut headers = FieldTable::default();
        headers.insert("text".into(), AMQPValue::LongString("naïve".into()));
        headers.insert("integer".into(), AMQPValue::LongLongInt(-7));
        headers.insert("boolean".into(), AMQPValue::Boolean(true));
        let properties = plain_properties()
            .with_content_encoding("gzip".into())
            .with_headers(headers)
            .with_priority(5)
            .with_correlation_id("request-4".into())
            .with_reply_to("replies".into())
            .with_expiration("60000".into())
            .with_type("Placed".into());
        assert_eq!(round_trip(&full())[1], header_frame(2, properties));
    }

    #[test]
    fn a_body_takes_as_few_frames_as_fit_and_an_empty_one_takes_none() {
        let room = FRAME_MAX - FRAME_OVERHEAD;
        for (length, body_frames) in [(0, 0), (room, 1), (room + 1, 2)] {
            let mut message = plain("outbox");
            message.body = (0..length).map(|n| n as u8).collect();
            let mut parts = Vec::new();
            for frame in round_trip(&message) {
                if let AMQPFrame::Body(_, part) = frame {
                    parts.push(part);
                }
            }
            assert_eq!(parts.len(), body_frames);
            assert_eq!(parts.concat(), message.body);
        }
    }

    #[test]
    fn headers_that_exceed_a_frame_fail_and_leave_the_output_as_it_was() {
        let mut message = plain("outbox");
        let long = HeaderValue::Text("x".repeat(FRAME_MAX).into());
        message.set_header("long".into(), long);
        let mut out = BytesMut::from("earlier");
        let failure = publish(&mut out, &message, FRAME_MAX).unwrap_err();
        assert_eq!(failure.reason, Reason::TooLarge);
        assert_eq!(out, "earlier");
    }
}
