//! The limits that can be judged without asking the broker.

use postrider_event::{Destination, Dispatch, Failure, Message, Reason, SHORT_TEXT_MAX};

use crate::settings::Settings;

/// More than either protocol adds to one header or property.
const OVERHEAD_PER_FIELD: usize = 16;

const DEFAULT_AMQP_FRAME_MAX: usize = 128 << 10;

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
    fields.chain(
        message
            .headers
            .iter()
            .map(|(name, _)| ("name of a header", &**name)),
    )
}

/// An upper bound on the encoded size of all but the body.
pub(crate) fn envelope_bytes(message: &Message) -> usize {
    let texts: usize = short_texts(message)
        .map(|(_, text)| text.len() + OVERHEAD_PER_FIELD)
        .sum();
    texts + message.header_bytes() + 16 * OVERHEAD_PER_FIELD
}

pub(crate) fn too_large(what: &str, bytes: usize, limit: usize) -> Failure {
    Failure::new(
        Reason::TooLarge,
        format!("the {what} has {bytes} bytes, and the limit is {limit}"),
    )
}

impl Settings {
    /// Turns each message that can never be sent as it is into a failure.
    pub fn judge(&self, dispatches: &mut [Dispatch]) {
        for dispatch in dispatches {
            if let Ok(message) = &dispatch.message
                && let Err(failure) = self.check(message)
            {
                dispatch.message = Err(failure);
            }
        }
    }

    fn check(&self, message: &Message) -> Result<(), Failure> {
        if matches!(message.destination, Destination::Exchange(_)) && !self.uses_amqp {
            return Err(Failure::new(
                Reason::Invalid,
                "this relay has no AMQP connection: list the queue as a [[queue]]",
            ));
        }
        // Streams have no such limit, but their AMQP 0-9-1 consumers do.
        for (what, text) in short_texts(message) {
            if text.len() > SHORT_TEXT_MAX {
                return Err(too_large(what, text.len(), SHORT_TEXT_MAX));
            } else if text.contains('\0') {
                return Err(Failure::new(
                    Reason::Invalid,
                    format!("the {what} has a NUL in it"),
                ));
            }
        }
        if let Destination::Stream(_) = message.destination {
            // Stored for good, it would disconnect each AMQP 0-9-1 consumer that reaches it.
            let envelope = envelope_bytes(message);
            if envelope > DEFAULT_AMQP_FRAME_MAX {
                return Err(too_large("header frame", envelope, DEFAULT_AMQP_FRAME_MAX));
            }
            let (bytes, limit) = (
                message.body.len() + envelope,
                self.stream_frame_max as usize,
            );
            if bytes > limit {
                return Err(too_large(
                    "message, which must fit one stream frame,",
                    bytes,
                    limit,
                ));
            }
        }
        Ok(())
    }
}
