//! Whether the config binds a queue for a message.

use postrider_event::{HeaderValue, Message};
use serde_json::Value;

use super::{encode, returned::asks_for_delay};
use crate::settings::{Binding, QueueConfig, Settings};

impl Settings {
    /// Whether a `[[queue]]` may be meant to take this message. An exchange that exists can be of
    /// any type, whatever the config says, so this errs towards yes.
    pub(super) fn may_bind(&self, message: &Message) -> bool {
        // A delaying exchange returns the message and also keeps it, so a second try is a repeat.
        if asks_for_delay(message) {
            return false;
        }
        self.queues.iter().any(|queue| self.binds(queue, message))
    }

    /// Whether the bindings of this `[[queue]]` take a message for an exchange.
    pub fn binds(&self, queue: &QueueConfig, message: &Message) -> bool {
        let exchange = encode::exchange(message);
        let is_fanout = self.exchanges.get(exchange) == Some(&Some("fanout"));
        match exchange {
            // The default exchange routes to the queue that the routing key names.
            "" => *queue.name == *message.routing_key,
            _ => queue.bindings.iter().any(|binding| {
                binding.exchange == exchange && (is_fanout || takes(binding, message))
            }),
        }
    }
}

/// A binding with arguments is taken to be on a headers exchange, and any other on a topic one.
fn takes(binding: &Binding, message: &Message) -> bool {
    if binding.arguments.keys().any(|name| name != "x-match") {
        return matches_headers(binding, message);
    }
    binding.routing_key.is_empty() || matches_topic(&binding.routing_key, &message.routing_key)
}

fn matches_headers(binding: &Binding, message: &Message) -> bool {
    let arguments = binding.arguments.iter();
    let mut wanted = arguments.filter(|(name, _)| *name != "x-match");
    let has = |(name, value): (&String, &Value)| {
        let mut headers = message.headers.iter();
        headers.any(|(header, own)| header == name.as_str() && is_same(own, value))
    };
    match binding.arguments.get("x-match").and_then(Value::as_str) {
        Some("any" | "any-with-x") => wanted.any(has),
        _ => wanted.filter(|(name, _)| !name.starts_with("x-")).all(has),
    }
}

fn is_same(header: &HeaderValue, argument: &Value) -> bool {
    match header {
        HeaderValue::Text(text) => argument == &**text,
        HeaderValue::Integer(integer) => argument == integer,
        HeaderValue::Boolean(boolean) => argument == boolean,
    }
}

/// To RabbitMQ, the empty text has no words.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split('.').filter(move |_| !text.is_empty())
}

/// Whether a topic binding matches. `*` stands for one word, and `#` for any number.
pub fn matches_topic(pattern: &str, routing_key: &str) -> bool {
    let parts = words(pattern);
    let words: Vec<&str> = words(routing_key).collect();
    // For each length, whether the pattern so far matches that many words.
    let mut matched: Vec<bool> = (0..=words.len()).map(|length| length == 0).collect();
    for part in parts {
        matched = (0..=words.len())
            .map(|length| match (part, length) {
                ("#", _) => matched[..=length].contains(&true),
                (_, 0) => false,
                _ => matched[length - 1] && (part == "*" || part == words[length - 1]),
            })
            .collect();
    }
    matched[words.len()]
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::test_messages::full;

    #[test]
    fn a_headers_binding_needs_all_its_arguments_unless_it_says_any() {
        let takes_with = |arguments| {
            let binding = json!({"exchange": "outbox", "arguments": arguments});
            takes(&serde_json::from_value(binding).unwrap(), &full())
        };
        assert!(takes_with(json!({"integer": -7, "boolean": true})));
        assert!(!takes_with(json!({"integer": -7, "boolean": false})));
        assert!(takes_with(
            json!({"x-match": "any", "integer": -7, "boolean": false})
        ));
    }

    #[test]
    fn a_message_with_a_delay_gets_no_second_try() {
        let queue = json!({"name": "a", "bindings": [{"exchange": "outbox", "routing_key": "#"}]});
        let settings = Settings {
            queues: vec![serde_json::from_value(queue).unwrap()],
            ..Settings::default()
        };
        let mut message = full();
        assert!(settings.may_bind(&message));
        message.set_header("x-delay".into(), HeaderValue::Integer(1));
        assert!(!settings.may_bind(&message));
    }

    #[test]
    fn topic_patterns_match_as_rabbitmqs_do() {
        for (pattern, key) in [
            ("#", ""),
            ("#", "a.b"),
            ("a.*", "a.b"),
            ("a.#", "a"),
            ("#.c.#", "a.b.c"),
            ("a", "a"),
        ] {
            assert!(matches_topic(pattern, key), "{pattern} {key}");
        }
        for (pattern, key) in [
            ("a.*", "a"),
            ("a.*", "a.b.c"),
            ("#.c", "c.a"),
            ("a", "b"),
            ("*", ""),
        ] {
            assert!(!matches_topic(pattern, key), "{pattern} {key}");
        }
    }
}
