//! The frames of one publish.
//!
//! These are written straight from the message. Going through the codec's types takes twenty
//! allocations a message, which was most of the relay's CPU time. Every other frame does use the codec.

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
/// Type, channel, size and end.
pub(super) const FRAME_OVERHEAD: usize = 8;

pub(crate) fn exchange(message: &Message) -> &str {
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

/// Writes `content` behind its length.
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

enum Property<'a> {
    Text(&'a str),
    Octet(u8),
    Timestamp(u64),
    Headers,
}

fn properties(out: &mut BytesMut, message: &Message) {
    let (given, expiration) = (
        &message.properties,
        message
            .properties
            .expiration
            .map(|milliseconds| milliseconds.to_string()),
    );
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
    out.put_u16(
        all.iter()
            .zip((0..16).rev())
            .map(|(property, bit)| u16::from(property.is_some()) << bit)
            .sum(),
    );
    for property in all.into_iter().flatten() {
        match property {
            Property::Text(text) => short_text(out, text),
            Property::Octet(octet) => out.put_u8(octet),
            Property::Timestamp(seconds) => out.put_u64(seconds),
            Property::Headers => _ = sized(out, |out| headers(out, message)),
        }
    }
}

/// Appends the message's frames, or nothing if it can't be sent on this connection.
pub(crate) fn publish(
    out: &mut BytesMut,
    message: &Message,
    frame_max: usize,
) -> Result<(), Failure> {
    let start = out.len();
    frame(out, FRAME_METHOD, |out| {
        [BASIC_CLASS, PUBLISH_METHOD, 0]
            .into_iter()
            .for_each(|field| out.put_u16(field));
        short_text(out, exchange(message));
        short_text(out, &message.routing_key);
        out.put_u8(MANDATORY);
    });
    let header_frame = frame(out, FRAME_HEADER, |out| {
        [BASIC_CLASS, 0]
            .into_iter()
            .for_each(|field| out.put_u16(field));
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
