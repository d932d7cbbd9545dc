//! CloudEvents 1.0 in its structured JSON format.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_STANDARD};
use fluent_uri::UriRef;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use postrider_event::{Event, Failure, Reason};

use crate::{
    content_type::{JSON, TEXT},
    json::quoted,
};

pub(crate) const CONTENT_TYPE: &str = "application/cloudevents+json";

pub(crate) fn rfc3339(microseconds: i64) -> String {
    jiff::Timestamp::from_microsecond(microseconds)
        .unwrap_or_default()
        .to_string()
}

pub(crate) fn body(event: &Event, source: &str, position: &str) -> Result<Vec<u8>, Failure> {
    let kind = event.kind.as_deref().filter(|kind| !kind.is_empty());
    let kind = kind.ok_or_else(|| {
        Failure::new(
            Reason::Invalid,
            "a CloudEvent needs a type, and the event has none",
        )
    })?;
    let id = if event.id.is_empty() {
        position
    } else {
        &event.id
    };
    let source = uri_reference(source);
    // RFC 3339 has no years before 0000.
    let time = Some(rfc3339(event.created_at)).filter(|time| !time.starts_with('-'));
    let attributes = [
        ("id", Some(id)),
        ("source", Some(&*source)),
        ("type", Some(kind)),
        ("subject", event.key.as_deref()),
        ("time", time.as_deref()),
        ("datacontenttype", Some(event.content_type)),
        ("sequence", Some(position)),
        ("partitionkey", event.key.as_deref()),
        ("dataversion", Some(event.version.as_deref().unwrap_or("1"))),
        ("correlationid", event.correlation_id.as_deref()),
        ("causationid", event.causation_id.as_deref()),
        ("traceparent", event.traceparent.as_deref()),
        ("tracestate", event.tracestate.as_deref()),
    ];
    let mut body = String::with_capacity(event.payload.len() + 400) + r#"{"specversion":"1.0""#;
    for (name, value) in attributes {
        if let Some(value) = value.filter(|value| !value.is_empty()) {
            let value = quoted(&percent_encoded(value, is_forbidden_in_attribute));
            body.extend([",\"", name, "\":", &value]);
        }
    }
    match (str::from_utf8(&event.payload), event.content_type) {
        (Ok(""), _) => {}
        (Ok(json), JSON) => body.extend([",\"data\":", json]),
        (Ok(text), TEXT) => body.extend([",\"data\":", &quoted(text)]),
        _ => body.extend([
            ",\"data_base64\":\"",
            &BASE64_STANDARD.encode(&event.payload),
            "\"",
        ]),
    }
    Ok((body + "}").into_bytes())
}

/// The source as it is if that is a URI-reference, and otherwise with as little encoded as makes it one.
fn uri_reference(source: &str) -> Cow<'_, str> {
    if UriRef::parse(source).is_ok() {
        return Cow::Borrowed(source);
    }
    let is_in_path = |character: char| {
        character.is_ascii_alphanumeric() || "/-._~!$&'()*+,;=".contains(character)
    };
    let with_delimiters = percent_encoded(source, |character| {
        !is_in_path(character) && !":@?#%".contains(character)
    });
    if UriRef::parse(&*with_delimiters).is_ok() {
        return with_delimiters;
    }
    percent_encoded(source, |character| !is_in_path(character))
}

/// CloudEvents allows neither control characters nor Unicode's noncharacters.
fn is_forbidden_in_attribute(character: char) -> bool {
    let code = u32::from(character);
    character.is_control() || (0xFDD0..=0xFDEF).contains(&code) || code & 0xFFFE == 0xFFFE
}

fn percent_encoded(text: &str, must_encode: impl Fn(char) -> bool) -> Cow<'_, str> {
    if !text.contains(&must_encode) {
        return Cow::Borrowed(text);
    }
    let mut encoded = String::new();
    for character in text.chars() {
        if must_encode(character) {
            encoded.extend(utf8_percent_encode(
                character.encode_utf8(&mut [0; 4]),
                NON_ALPHANUMERIC,
            ));
        } else {
            encoded.push(character);
        }
    }
    Cow::Owned(encoded)
}
