//! Encodes a message in AMQP 1.0, such that RabbitMQ can convert it for AMQP 0-9-1 consumers.
//!
//! The official crate's encoder gives wrong lengths for some properties and headers. The broker
//! stores such a message, and it then disconnects every consumer that reaches it.

use postrider_event::{HeaderValue, Message, Properties};
use serde::{Serialize, Serializer};
use serde_amqp::primitives::{SymbolRef, Timestamp};

/// The format codes that begin a section: a described type, whose descriptor is one byte.
const SECTION_PREFIX: [u8; 2] = [0x00, 0x53];
const PERSISTENT: u8 = 2;

/// Where a broker looks for the AMQP 0-9-1 properties that AMQP 1.0 lacks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    Current,
    Before3_13,
}

/// Each with its descriptor.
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

/// Serializes pairs as a map, without collecting them first.
struct Map<I>(I);

impl<K: Serialize, V: Serialize, I: Iterator<Item = (K, V)> + Clone> Serialize for Map<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.clone())
    }
}

fn section(out: &mut Vec<u8>, section: Section, content: impl Serialize) {
    out.extend(SECTION_PREFIX);
    out.push(section as u8);
    content
        .serialize(&mut serde_amqp::ser::Serializer::new(out))
        .expect("a message that fits a frame can be encoded");
}

/// Appends the message's sections.
pub(super) fn message(out: &mut Vec<u8>, message: &Message, dialect: Dialect) {
    if dialect == Dialect::Current {
        header(out, &message.properties);
    }
    annotations(out, message, dialect);
    properties(out, &message.properties);
    application_properties(out, message, dialect);
    section(out, Section::Data, Value::Binary(&message.body));
}

fn header(out: &mut Vec<u8>, given: &Properties) {
    let durable = true;
    let time_to_live = given
        .expiration
        .map(|milliseconds| u32::try_from(milliseconds).unwrap_or(u32::MAX));
    section(
        out,
        Section::Header,
        (durable, given.priority, time_to_live),
    );
}

fn annotations(out: &mut Vec<u8>, message: &Message, dialect: Dialect) {
    let given = &message.properties;
    let routing_key = ("x-routing-key", Some(Value::Text(&message.routing_key)));
    let kind = ("x-basic-type", given.kind.as_deref().map(Value::Text));
    match dialect {
        Dialect::Current => annotations_with_values(out, &[routing_key, kind]),
        // An older broker takes these from annotations, and not from the header section.
        Dialect::Before3_13 => {
            let expiration = given.expiration.map(|expiration| expiration.to_string());
            let all = [
                routing_key,
                kind,
                ("x-basic-delivery-mode", Some(Value::Byte(PERSISTENT))),
                ("x-basic-priority", given.priority.map(Value::Byte)),
                ("x-basic-expiration", expiration.as_deref().map(Value::Text)),
            ];
            annotations_with_values(out, &all);
        }
    }
}

fn annotations_with_values(out: &mut Vec<u8>, annotations: &[(&str, Option<Value>)]) {
    let present = annotations
        .iter()
        .filter_map(|(name, value)| Some((SymbolRef(name), value.as_ref()?)));
    section(out, Section::Annotations, Map(present));
}

fn properties(out: &mut Vec<u8>, given: &Properties) {
    let milliseconds = (given.timestamp as i64).saturating_mul(1000);
    // The specification's list, in which `()` leaves a field null.
    let fields = (
        &*given.message_id,
        (), // user-id
        (), // to
        (), // subject
        given.reply_to.as_deref(),
        given.correlation_id.as_deref(),
        SymbolRef(&given.content_type),
        given.content_encoding.as_deref().map(SymbolRef),
        (), // absolute-expiry-time
        Timestamp::from_milliseconds(milliseconds),
        &*given.app_id, // group-id
    );
    section(out, Section::Properties, fields);
}

fn application_properties(out: &mut Vec<u8>, message: &Message, dialect: Dialect) {
    let headers = message.headers.iter().map(|(name, value)| {
        let value = match value {
            HeaderValue::Text(text) => Value::Text(text),
            HeaderValue::Integer(integer) => Value::Long(*integer),
            HeaderValue::Boolean(boolean) => Value::Boolean(*boolean),
        };
        (&**name, value)
    });
    let given = &message.properties;
    let for_older_brokers: &[_] = match dialect {
        Dialect::Current => &[],
        Dialect::Before3_13 => &[
            ("x-basic-type", given.kind.as_deref()),
            ("x-basic-app-id", Some(&*given.app_id)),
        ],
    };
    let added = for_older_brokers
        .iter()
        .filter_map(|&(name, text)| Some((name, Value::Text(text?))));
    section(
        out,
        Section::ApplicationProperties,
        Map(headers.chain(added)),
    );
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;
    use serde_amqp::{
        Value as Decoded, de::Deserializer, descriptor::Descriptor, read::SliceReader,
    };

    use super::*;
    use crate::test_messages::{full, plain};

    /// The sections, by descriptor.
    fn round_trip(original: &Message, dialect: Dialect) -> BTreeMap<u64, Decoded> {
        let mut bytes = Vec::new();
        message(&mut bytes, original, dialect);
        let mut deserializer = Deserializer::new(SliceReader::new(&bytes));
        let mut sections = BTreeMap::new();
        while !sections.contains_key(&(Section::Data as u64)) {
            let Decoded::Described(section) = Decoded::deserialize(&mut deserializer).unwrap()
            else {
                panic!("a section is a described value");
            };
            let Descriptor::Code(code) = section.descriptor else {
                panic!("a section's descriptor is a code");
            };
            sections.insert(code, section.value);
        }
        sections
    }

    fn text(text: &str) -> Decoded {
        Decoded::String(text.into())
    }

    fn symbol(text: &str) -> Decoded {
        Decoded::Symbol(text.into())
    }

    fn entry<'a>(section: &'a Decoded, key: &Decoded) -> Option<&'a Decoded> {
        match section {
            Decoded::Map(map) => map.get(key),
            other => panic!("{other:?} is not a map"),
        }
    }

    #[test]
    fn every_property_and_header_decodes_to_what_was_sent() {
        let sections = round_trip(&full(), Dialect::Current);
        let header = vec![
            Decoded::Bool(true),
            Decoded::Ubyte(5),
            Decoded::Uint(60_000),
        ];
        assert_eq!(sections[&0x70], Decoded::List(header));
        for (name, value) in [
            ("x-routing-key", "order.placed"),
            ("x-basic-type", "Placed"),
        ] {
            assert_eq!(entry(&sections[&0x72], &symbol(name)), Some(&text(value)));
        }
        let properties = vec![
            text("17"),
            Decoded::Null,
            Decoded::Null,
            Decoded::Null,
            text("replies"),
            text("request-4"),
            symbol("application/json"),
            symbol("gzip"),
            Decoded::Null,
            Decoded::Timestamp(Timestamp::from_milliseconds(1_700_000_000_000)),
            text("shop"),
        ];
        assert_eq!(sections[&0x73], Decoded::List(properties));
        for (name, value) in [
            ("text", text("naïve")),
            ("integer", Decoded::Long(-7)),
            ("boolean", Decoded::Bool(true)),
        ] {
            assert_eq!(entry(&sections[&0x74], &text(name)), Some(&value));
        }
        assert_eq!(sections[&0x75], Decoded::Binary(b"{}".to_vec().into()));
    }

    #[test]
    fn an_older_broker_gets_annotations_in_place_of_the_header_section() {
        let sections = round_trip(&full(), Dialect::Before3_13);
        assert!(!sections.contains_key(&0x70));
        for (name, value) in [
            ("x-basic-delivery-mode", Decoded::Ubyte(2)),
            ("x-basic-priority", Decoded::Ubyte(5)),
            ("x-basic-expiration", text("60000")),
        ] {
            assert_eq!(entry(&sections[&0x72], &symbol(name)), Some(&value));
        }
        let app_id = entry(&sections[&0x74], &text("x-basic-app-id"));
        assert_eq!(app_id, Some(&text("shop")));
    }

    #[test]
    fn sizes_and_integers_on_both_sides_of_the_one_byte_encodings_decode() {
        for length in 0..=300 {
            let integer = length as i64 - 150;
            let mut original = plain("");
            original.properties.message_id = "i".repeat(length.min(255)).into();
            original.set_header("n".into(), HeaderValue::Integer(integer));
            original.set_header("t".into(), HeaderValue::Text("t".repeat(length).into()));
            original.body = vec![1; length].into();
            let sections = round_trip(&original, Dialect::Current);
            let header = entry(&sections[&0x74], &text("n"));
            assert_eq!(header, Some(&Decoded::Long(integer)));
            assert_eq!(sections[&0x75], Decoded::Binary(vec![1; length].into()));
        }
    }
}
