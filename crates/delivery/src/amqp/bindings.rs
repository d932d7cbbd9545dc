//! Whether the config binds a queue for a message.

use postrider_event::{HeaderValue, Message};
use serde_json::Value;

use super::encode;
use crate::{Binding, Settings};

impl Settings {
    /// Whether a `[[queue]]` may be meant to take this message. An exchange that exists can be of any type,
    /// whatever the config says, so this errs towards yes.
    pub(super) fn may_bind(&self, message: &Message) -> bool {
        let exchange = encode::exchange(message);
        let is_fanout = self.exchanges.get(exchange) == Some(&Some("fanout"));
        self.queues.iter().any(|queue| match exchange {
            "" => *queue.name == *message.routing_key,
            _ => queue.bindings.iter().any(|binding| {
                binding.exchange == exchange && (is_fanout || takes(binding, message))
            }),
        })
    }
}

fn takes(binding: &Binding, message: &Message) -> bool {
    let mut wanted = binding
        .arguments
        .iter()
        .filter(|(name, _)| *name != "x-match")
        .peekable();
    if wanted.peek().is_none() {
        let pattern: Vec<&str> = binding.routing_key.split('.').collect();
        return binding.routing_key.is_empty() || matches_topic(&pattern, &message.routing_key);
    }
    let has = |(name, value): (&String, &Value)| {
        message
            .headers
            .iter()
            .any(|(header, own)| header == name.as_str() && is_same(own, value))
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

/// `*` stands for one word, and `#` for any number.
fn matches_topic(pattern: &[&str], routing_key: &str) -> bool {
    let words: Vec<&str> = routing_key.split('.').collect();
    // For each length, whether the pattern so far matches that many words.
    let mut matched: Vec<bool> = (0..=words.len()).map(|length| length == 0).collect();
    for &part in pattern {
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
    use super::*;

    #[test]
    fn topic_patterns_match_as_rabbitmqs_do() {
        let matches =
            |pattern: &str, key| matches_topic(&pattern.split('.').collect::<Vec<_>>(), key);
        for (pattern, key) in [
            ("#", ""),
            ("#", "a.b"),
            ("a.*", "a.b"),
            ("a.#", "a"),
            ("#.c.#", "a.b.c"),
            ("a", "a"),
        ] {
            assert!(matches(pattern, key), "{pattern} {key}");
        }
        for (pattern, key) in [("a.*", "a"), ("a.*", "a.b.c"), ("#.c", "c.a"), ("a", "b")] {
            assert!(!matches(pattern, key), "{pattern} {key}");
        }
    }
}
