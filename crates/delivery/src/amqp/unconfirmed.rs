//! The messages in flight on one channel, by delivery tag.

use std::collections::VecDeque;

use amq_protocol::{frame::AMQPContentHeader, protocol::basic::Return, types::AMQPValue};
use postrider_event::{HeaderValue, Message, Publish};

use super::encode;

#[derive(Default)]
pub(super) struct Unconfirmed {
    /// Each with whether it was returned. An answered one leaves a gap until those before it are answered.
    slots: VecDeque<Option<(Publish, bool)>>,
    /// How many tags come before the first slot's.
    before: u64,
    /// The tag of the last message that was returned. Returns come in publishing order.
    last_returned: u64,
}

impl Unconfirmed {
    pub(super) fn push(&mut self, publish: Publish) {
        self.slots.push_back(Some((publish, false)));
    }

    /// How many tags there are from the oldest unanswered one on.
    pub(super) fn span(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn oldest(&self) -> Option<&Publish> {
        self.slots.front()?.as_ref().map(|(publish, _)| publish)
    }

    /// Takes out the message with this tag, or all up to it, each with whether it was returned.
    pub(super) fn answer(&mut self, tag: u64, multiple: bool, mut take: impl FnMut(Publish, bool)) {
        let end = if tag == 0 {
            self.slots.len()
        } else {
            (tag.saturating_sub(self.before) as usize).min(self.slots.len())
        };
        let answered = self
            .slots
            .range_mut(if multiple { 0 } else { end.saturating_sub(1) }..end);
        answered
            .filter_map(Option::take)
            .for_each(|(publish, returned)| take(publish, returned));
        while self.slots.pop_front_if(|slot| slot.is_none()).is_some() {
            self.before += 1;
        }
    }

    /// A return has no tag, so it is matched by what is inside it. Returns whether it matched.
    pub(super) fn mark_returned(&mut self, method: &Return, header: &AMQPContentHeader) -> bool {
        let later = self
            .slots
            .iter_mut()
            .zip(self.before + 1..)
            .skip(self.last_returned.saturating_sub(self.before) as usize);
        let mut in_flight = later.filter_map(|(slot, tag)| Some((slot.as_mut()?, tag)));
        let Some(((_, returned), tag)) =
            in_flight.find(|((publish, _), _)| is_return_of(method, header, &publish.message))
        else {
            return false;
        };
        (*returned, self.last_returned) = (true, tag);
        true
    }
}

/// Ids need not be unique, and one event can take two routes. The broker may add headers.
fn is_return_of(method: &Return, header: &AMQPContentHeader, message: &Message) -> bool {
    let has = |name: &str, value: &HeaderValue| match (
        header
            .properties
            .headers()
            .as_ref()
            .and_then(|headers| headers.inner().get(name)),
        value,
    ) {
        (Some(AMQPValue::LongString(returned)), HeaderValue::Text(sent)) => {
            returned.as_bytes() == &sent.as_bytes()[..]
        }
        (Some(AMQPValue::LongLongInt(returned)), HeaderValue::Integer(sent)) => returned == sent,
        (Some(AMQPValue::Boolean(returned)), HeaderValue::Boolean(sent)) => returned == sent,
        _ => false,
    };
    // The broker may also overwrite its own.
    let mut ours = message
        .headers
        .iter()
        .filter(|(name, _)| !matches!(&**name, "timestamp_in_ms" | "x-routed-by"));
    header
        .properties
        .message_id()
        .as_ref()
        .map_or("", |id| id.as_str())
        == &*message.properties.message_id
        && method.exchange.as_str() == encode::exchange(message)
        && method.routing_key.as_str() == &*message.routing_key
        && header.body_size == message.body.len() as u64
        && ours.all(|(name, value)| has(name, value))
}
