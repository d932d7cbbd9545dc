//! The limits that can be judged without asking the broker.

use postrider_event::{Destination, Failure, Message, Reason, SHORT_TEXT_MAX};

use crate::settings::Settings;

/// More than either protocol adds to one header or property.
const OVERHEAD_PER_FIELD: usize = 16;
/// How many fields of fixed size, section headers and frame headers to allow for.
const FIXED_FIELDS: usize = 16;
const DEFAULT_AMQP_FRAME_MAX: usize = 128 << 10;

/// The texts that AMQP 0-9-1 limits to 255 bytes, each with its name for a failure.
fn short_texts(message: &Message) -> impl Iterator<Item = (&'static str, &str)> {
    let properties = &message.properties;
    let exchange = match &message.destination {
        Destination::Exchange(name) => Some(name),
        Destination::Stream(_) => None,
    };
    let fields = [
        ("exchange", exchange),
        ("routing key", Some(&message.routing_key)),
        ("message id", Some(&properties.message_id)),
        ("app id", Some(&properties.app_id)),
        ("content type", Some(&properties.content_type)),
        ("content encoding", properties.content_encoding.as_ref()),
        ("type", properties.kind.as_ref()),
        ("correlation id", properties.correlation_id.as_ref()),
        ("reply-to", properties.reply_to.as_ref()),
    ];
    let fields = fields
        .into_iter()
        .filter_map(|(name, text)| Some((name, &**text?)));
    let headers = message.headers.iter();
    fields.chain(headers.map(|(name, _)| ("name of a header", &**name)))
}

/// An upper bound on the encoded size of all but the body.
pub(crate) fn envelope_bytes(message: &Message) -> usize {
    let texts: usize = short_texts(message)
        .map(|(_, text)| text.len() + OVERHEAD_PER_FIELD)
        .sum();
    texts + message.header_bytes() + FIXED_FIELDS * OVERHEAD_PER_FIELD
}

pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Failure {
    Failure::new(
        Reason::TooLarge,
        format!("the {what} has {bytes} bytes, and the limit is {limit}"),
    )
}

impl Settings {
    /// Fails if the message can never be sent as it is.
    pub(crate) fn check(&self, message: &Message) -> Result<(), Failure> {
        if matches!(message.destination, Destination::Exchange(_)) && !self.uses_amqp {
            return Err(Failure::new(
                Reason::Invalid,
                "this relay has no AMQP connection: list the queue as a [[queue]]",
            ));
        }
        check_short_texts(message)?;
        if let Destination::Stream(_) = message.destination {
            self.check_stream_sizes(message)?;
        }
        Ok(())
    }

    fn check_stream_sizes(&self, message: &Message) -> Result<(), Failure> {
        // A stream would keep such headers, and they would disconnect each AMQP 0-9-1 consumer.
        let envelope = envelope_bytes(message);
        if envelope > DEFAULT_AMQP_FRAME_MAX {
            return Err(too_large("header frame", envelope, DEFAULT_AMQP_FRAME_MAX));
        }
        let bytes = message.body.len() + envelope;
        let limit = self.stream_frame_max as usize;
        if bytes > limit {
            let what = "message, which must fit one stream frame,";
            return Err(too_large(what, bytes, limit));
        }
        Ok(())
    }
}

/// Streams have no such limits, but their AMQP 0-9-1 consumers do.
fn check_short_texts(message: &Message) -> Result<(), Failure> {
    for (what, text) in short_texts(message) {
        if text.len() > SHORT_TEXT_MAX {
            return Err(too_large(what, text.len(), SHORT_TEXT_MAX));
        }
        if text.contains('\0') {
            let detail = format!("the {what} has a NUL in it");
            return Err(Failure::new(Reason::Invalid, detail));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use postrider_event::HeaderValue;

    use super::*;
    use crate::test_messages::plain;

    const STREAM_FRAME_MAX: usize = 1 << 20;

    fn refusal(message: &Message) -> Option<Reason> {
        let settings = Settings {
            uses_amqp: true,
            stream_frame_max: STREAM_FRAME_MAX as u32,
            ..Settings::default()
        };
        settings.check(message).err().map(|failure| failure.reason)
    }

    fn for_stream() -> Message {
        Message {
            destination: Destination::Stream(0),
            ..plain("")
        }
    }

    #[test]
    fn a_short_text_may_have_255_bytes_however_few_characters_they_make() {
        for mut message in [plain("outbox"), for_stream()] {
            message.routing_key = "a".repeat(255).into();
            assert_eq!(refusal(&message), None);
            message.routing_key = "é".repeat(128).into();
            assert_eq!(refusal(&message), Some(Reason::TooLarge));
        }
    }

    #[test]
    fn a_nul_is_invalid_in_a_headers_name_but_not_in_its_value() {
        let mut message = plain("outbox");
        message.set_header("name".into(), HeaderValue::Text("a\0b".into()));
        assert_eq!(refusal(&message), None);
        message.set_header("a\0b".into(), HeaderValue::Boolean(true));
        assert_eq!(refusal(&message), Some(Reason::Invalid));
    }

    #[test]
    fn only_a_stream_message_must_fit_one_frame() {
        let mut message = for_stream();
        let room = STREAM_FRAME_MAX - envelope_bytes(&message);
        message.body = vec![0; room].into();
        assert_eq!(refusal(&message), None);
        message.body = vec![0; room + 1].into();
        assert_eq!(refusal(&message), Some(Reason::TooLarge));
        message.destination = Destination::Exchange("outbox".into());
        assert_eq!(refusal(&message), None);
    }

    #[test]
    fn stream_headers_that_an_amqp_consumer_could_not_read_are_too_large() {
        let mut message = for_stream();
        let long = "x".repeat(DEFAULT_AMQP_FRAME_MAX);
        message.set_header("long".into(), HeaderValue::Text(long.into()));
        assert_eq!(refusal(&message), Some(Reason::TooLarge));
    }

    #[test]
    fn a_message_for_an_exchange_is_invalid_without_an_amqp_connection() {
        let failure = Settings::default().check(&plain("outbox")).unwrap_err();
        assert_eq!(failure.reason, Reason::Invalid);
    }
}
