//! Publish frames, with messages in AMQP 1.0 as RabbitMQ converts them for AMQP 0-9-1 consumers.
//!
//! The official crate's encoder gives wrong lengths for some properties and headers. The broker
//! stores such a message, and it then disconnects every consumer that reaches it.

use bytes::BufMut;
use postrider_event::{HeaderValue, Message, Text};
use serde::{Serialize, Serializer};
use serde_amqp::primitives::{SymbolRef, Timestamp};

const PUBLISH_KEY_AND_VERSION: [u8; 4] = [0, 2, 0, 1];
/// Size, key, version, publisher and count.
const FRAME_HEADER: usize = 13;
/// The broker decodes a frame only when it has all of it, so smaller ones flow better.
const PREFERRED_FRAME: usize = 256 << 10;

/// Where a broker looks for the AMQP 0-9-1 properties that AMQP 1.0 lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Current,
    Before3_13,
}

#[derive(Clone, Copy)]
enum Section {
    Header = 0x70,
    Annotations = 0x72,
    Properties = 0x73,
    ApplicationProperties = 0x74,
    Data = 0x75,
}

enum Value<'a> {
    Text(&'a str),
    Long(i64),
    Byte(u8),
    Boolean(bool),
    Binary(&'a [u8]),
}

impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Text(text) => serializer.serialize_str(text),
            Self::Long(integer) => serializer.serialize_i64(integer),
            Self::Byte(byte) => serializer.serialize_u8(byte),
            Self::Boolean(boolean) => serializer.serialize_bool(boolean),
            Self::Binary(bytes) => serializer.serialize_bytes(bytes),
        }
    }
}

struct Map<I>(I);

impl<K: Serialize, V: Serialize, I: Iterator<Item = (K, V)> + Clone> Serialize for Map<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.clone())
    }
}

fn section(out: &mut Vec<u8>, section: Section, content: impl Serialize) {
    out.extend([0x00, 0x53, section as u8]);
    content
        .serialize(&mut serde_amqp::ser::Serializer::new(out))
        .expect("a message that fits a frame can be encoded");
}

fn encode(out: &mut Vec<u8>, message: &Message, dialect: Dialect) {
    fn text(text: &Option<Text>) -> Option<&str> {
        text.as_deref()
    }
    let given = &message.properties;
    let expiration = given
        .expiration
        .filter(|_| dialect == Dialect::Before3_13)
        .map(|milliseconds| milliseconds.to_string());
    let annotations = [
        ("x-routing-key", Some(Value::Text(&message.routing_key))),
        ("x-basic-type", text(&given.kind).map(Value::Text)),
        ("x-basic-delivery-mode", Some(Value::Byte(2))),
        ("x-basic-priority", given.priority.map(Value::Byte)),
        ("x-basic-expiration", expiration.as_deref().map(Value::Text)),
    ];
    let annotations = match dialect {
        Dialect::Before3_13 => &annotations[..],
        Dialect::Current => {
            let time_to_live = given
                .expiration
                .map(|milliseconds| u32::try_from(milliseconds).unwrap_or(u32::MAX));
            section(out, Section::Header, (true, given.priority, time_to_live));
            &annotations[..2]
        }
    };
    section(
        out,
        Section::Annotations,
        Map(annotations
            .iter()
            .filter_map(|(name, value)| Some((SymbolRef(name), value.as_ref()?)))),
    );
    let created = Timestamp::from_milliseconds((given.timestamp as i64).saturating_mul(1000));
    let (content_type, encoding) = (
        SymbolRef(&given.content_type),
        text(&given.content_encoding).map(SymbolRef),
    );
    let (id, correlation, group) = (
        &*given.message_id,
        text(&given.correlation_id),
        &*given.app_id,
    );
    section(
        out,
        Section::Properties,
        (
            id,
            (),
            (),
            (),
            text(&given.reply_to),
            correlation,
            content_type,
            encoding,
            (),
            created,
            group,
        ),
    );
    let headers = message.headers.iter().map(|(name, value)| {
        let value = match value {
            HeaderValue::Text(text) => Value::Text(text),
            HeaderValue::Integer(integer) => Value::Long(*integer),
            HeaderValue::Boolean(boolean) => Value::Boolean(*boolean),
        };
        (&**name, value)
    });
    let among_headers = [
        ("x-basic-type", text(&given.kind)),
        ("x-basic-app-id", Some(&*given.app_id)),
    ];
    let among_headers = among_headers
        .into_iter()
        .filter(|_| dialect == Dialect::Before3_13);
    section(
        out,
        Section::ApplicationProperties,
        Map(headers
            .chain(among_headers.filter_map(|(name, text)| Some((name, Value::Text(text?)))))),
    );
    section(out, Section::Data, Value::Binary(&message.body));
}

/// Publish frames for one connection, in the making.
pub(super) struct Frames {
    bytes: Vec<u8>,
    dialect: Dialect,
    frame_max: usize,
    /// The last frame: its publisher, where it starts, and how many messages it has.
    open: Option<(u8, usize, u32)>,
}

impl Frames {
    pub(super) fn new(dialect: Dialect, frame_max: usize) -> Self {
        Self {
            bytes: Vec::new(),
            dialect,
            frame_max: frame_max.min(PREFERRED_FRAME),
            open: None,
        }
    }

    pub(super) fn add(&mut self, publisher: u8, publishing_id: u64, message: &Message) {
        let at_most = message.body.len() + crate::limits::envelope_bytes(message);
        let (start, count) = match self.open {
            Some((open, start, count))
                if open == publisher && self.bytes.len() - start + at_most <= self.frame_max =>
            {
                (start, count + 1)
            }
            _ => {
                let start = self.bytes.len();
                self.bytes
                    .extend([[0; 4], PUBLISH_KEY_AND_VERSION].as_flattened());
                self.bytes.extend([publisher, 0, 0, 0, 0]);
                (start, 1)
            }
        };
        self.open = Some((publisher, start, count));
        self.bytes.put_u64(publishing_id);
        let length_at = self.bytes.len();
        self.bytes.put_u32(0);
        encode(&mut self.bytes, message, self.dialect);
        let length_after = |at: usize, bytes: &[u8]| (bytes.len() - at - 4) as u32;
        for (at, value) in [
            (length_at, length_after(length_at, &self.bytes)),
            (start, length_after(start, &self.bytes)),
            (start + FRAME_HEADER - 4, count),
        ] {
            self.bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
        }
    }

    pub(super) fn finish(self) -> Vec<u8> {
        self.bytes
    }
}
