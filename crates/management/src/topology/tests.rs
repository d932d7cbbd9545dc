use postrider_event::{HeaderValue, Properties};
use serde_json::{Value, json};

use super::*;

/// Exchanges are written as `name:type`, and bindings as `source key destination`. A destination
/// that is no exchange is a queue without limits, unless `more` has queues.
fn topology(exchanges: &[&str], bindings: &[&str], more: Value) -> Topology {
    let mut answers = json!({"exchanges": [], "bindings": [], "queues": []});
    let mut push = |list: &str, item| answers[list].as_array_mut().unwrap().push(item);
    for exchange in exchanges {
        let parts: Vec<_> = exchange.split(':').collect();
        let arguments = json!({"alternate-exchange": parts.get(2)});
        push(
            "exchanges",
            json!({"name": parts[0], "type": parts[1], "arguments": arguments}),
        );
    }
    for binding in bindings {
        let parts: Vec<_> = binding.split(' ').collect();
        let prefix = format!("{}:", parts[2]);
        let is_exchange = exchanges.iter().any(|own| own.starts_with(&prefix));
        let kind = if is_exchange { "exchange" } else { "queue" };
        let arguments = parts.get(3).map(|text| text.parse::<Value>().unwrap());
        push(
            "bindings",
            json!({
                "source": parts[0], "routing_key": parts[1], "destination": parts[2],
                "destination_type": kind, "arguments": arguments,
            }),
        );
        push("queues", queue(parts[2], json!({})));
    }
    for (list, items) in more.as_object().into_iter().flatten() {
        answers[list] = items.clone();
    }
    Topology::new(serde_json::from_value(answers).unwrap())
}

fn queue(name: &str, fields: Value) -> Value {
    let mut queue = json!({"name": name, "type": "classic", "state": "running"});
    for (field, value) in fields.as_object().unwrap() {
        queue[field] = value.clone();
    }
    queue
}

fn limited(name: &str) -> Value {
    let arguments = json!({"x-overflow": "reject-publish", "x-max-length": 5});
    queue(name, json!({"arguments": arguments, "messages_ready": 5}))
}

fn message(exchange: &str, routing_key: &str) -> Message {
    Message {
        destination: Destination::Exchange(exchange.into()),
        routing_key: routing_key.into(),
        properties: Properties::default(),
        headers: vec![
            ("region".into(), HeaderValue::Text("eu".into())),
            ("size".into(), HeaderValue::Integer(2)),
        ],
        body: "".into(),
    }
}

/// The queues that take a message, with `?` behind those that only may.
fn taking(topology: &Topology, exchange: &str, routing_key: &str) -> String {
    let shown = |queue: TakingQueue| match queue.certainty {
        Certainty::Certain => queue.name.to_owned(),
        Certainty::Possible => format!("{}?", queue.name),
    };
    let queues = topology.queues_taking(&message(exchange, routing_key));
    queues.into_iter().map(shown).collect::<Vec<_>>().join(" ")
}

fn address<'a>(exchange: &'a str, routing_key: Option<&'a str>) -> Address<'a> {
    Address {
        exchange: Some(exchange),
        routing_key,
    }
}

#[test]
fn messages_follow_exchange_bindings_through_a_cycle() {
    let exchanges = ["a:topic", "b:direct", "c:fanout"];
    let bindings = [
        "a x.* one",
        "a # b",
        "b x.y c",
        "c - two",
        "c - a",
        "b z three",
    ];
    let topology = topology(&exchanges, &bindings, json!({}));
    assert_eq!(taking(&topology, "a", "x.y"), "one two");
    assert_eq!(taking(&topology, "a", "z"), "three");
    assert_eq!(taking(&topology, "a", "other"), "");
    assert_eq!(topology.bound_queues("a"), ["one", "three", "two"]);
    assert!(topology.cannot_refuse(&message("a", "x.y")));
    assert!(!topology.cannot_refuse(&message("a", "other")));
}

#[test]
fn an_alternate_exchange_gets_only_what_no_binding_matches() {
    let exchanges = ["a:topic:rest", "rest:fanout", "empty:topic"];
    let bindings = ["a x one", "a y empty", "rest - full"];
    let queues = json!({"queues": [queue("one", json!({})), limited("full")]});
    let topology = topology(&exchanges, &bindings, queues);
    assert_eq!(taking(&topology, "a", "x"), "one");
    assert_eq!(taking(&topology, "a", "y"), "");
    assert_eq!(taking(&topology, "a", "z"), "full");
    assert!(topology.cannot_refuse(&message("a", "x")));
    assert!(!topology.cannot_refuse(&message("a", "z")));
    let full = RefusingQueue {
        name: "full",
        limit: 5,
        depth: 5,
    };
    assert_eq!(topology.refusing_queues(), [full]);
}

#[test]
fn a_policy_names_the_alternate_exchange_unless_an_argument_does() {
    let more = json!({
        "exchanges": [
            {"name": "a", "type": "topic", "policy": "p"},
            {"name": "b", "type": "topic", "policy": "p", "arguments": {"alternate-exchange": ""}},
            {"name": "rest", "type": "fanout"},
            {"name": "", "type": "direct"},
        ],
        "policies": [{"name": "p", "pattern": "", "definition": {"alternate-exchange": "rest"}}],
    });
    let topology = topology(&[], &["rest - one", "none - two"], more);
    assert_eq!(taking(&topology, "a", "two"), "one");
    assert_eq!(taking(&topology, "b", "two"), "two");
}

#[test]
fn headers_decide_who_takes_a_message_but_never_that_it_cannot_be_refused() {
    let bindings = [
        r#"h - all {"region":"eu","size":2,"x-ignored":1}"#,
        r#"h - any {"x-match":"any","region":"us","size":2}"#,
        r#"h - neither {"region":"eu","size":"2"}"#,
        r#"h - void {"region":"undefined"}"#,
        r#"h - with-x {"x-match":"all-with-x","x-counted":1}"#,
    ];
    let topology = topology(&["h:headers"], &bindings, json!({}));
    assert_eq!(taking(&topology, "h", ""), "all any void?");
    assert!(!topology.cannot_refuse(&message("h", "")));
}

#[test]
fn a_limited_queue_behind_a_headers_exchange_can_refuse_whatever_the_headers() {
    let bindings = ["a # one", "a # h", r#"h - full {"region":"us"}"#];
    let queues = json!({"queues": [queue("one", json!({})), limited("full")]});
    let topology = topology(&["a:topic", "h:headers"], &bindings, queues);
    assert_eq!(taking(&topology, "a", "x"), "one");
    assert!(!topology.cannot_refuse(&message("a", "x")));
}

#[test]
fn an_exchange_of_an_unknown_type_or_name_leaves_everything_in_doubt() {
    let exchanges = ["a:topic", "hash:x-consistent-hash", "b:topic"];
    let bindings = ["a # one", "a # hash", "hash 1 two", "b # three"];
    let topology = topology(&exchanges, &bindings, json!({}));
    assert_eq!(taking(&topology, "a", "x"), "one two?");
    for exchange in ["a", "absent", ""] {
        assert!(!topology.cannot_refuse(&message(exchange, "one")));
        assert!(topology.may_share_queue(address(exchange, None), address("b", None)));
    }
}

#[test]
fn a_delaying_exchange_is_recognised_and_never_trusted() {
    let topology = topology(&["a:x-delayed-message", "b:topic"], &["a # one"], json!({}));
    assert!(topology.delays_messages("a") && !topology.delays_messages("b"));
    assert!(!topology.cannot_refuse(&message("a", "x")));
}

#[test]
fn a_queue_can_refuse_if_any_source_gives_it_a_limit_and_any_makes_it_reject() {
    let policy = |name, pattern, definition| json!({"name": name, "pattern": pattern, "definition": definition});
    let cannot_refuse = |fields: &Value, operator_pattern| {
        let more = json!({
            "queues": [queue("q", fields.clone())],
            "policies": [
                policy("rejects", "", json!({"overflow": "reject-publish-dlx"})),
                policy("bytes", "", json!({"max-length-bytes": 9})),
            ],
            "operator_policies": [policy("op", operator_pattern, json!({"max-length": 9}))],
        });
        topology(&["a:fanout"], &["a - q"], more).cannot_refuse(&message("a", ""))
    };
    let rejecting = json!({"arguments": {"x-overflow": "reject-publish"}});
    for harmless in [
        rejecting.clone(),
        json!({"arguments": {"x-max-length": 1}, "policy": "bytes"}),
        json!({"type": "stream", "policy": "rejects", "arguments": {"x-max-length-bytes": 1}}),
        json!({"arguments": [], "policy": null, "online": null, "messages_ready": ""}),
    ] {
        assert!(cannot_refuse(&harmless, "^other"), "{harmless}");
    }
    for refusing in [
        json!({"arguments": {"x-max-length": 0}, "policy": "rejects"}),
        json!({"arguments": {"x-overflow": "reject-publish"}, "policy": "bytes"}),
        json!({"policy": "deleted meanwhile"}),
        json!({"state": "down"}),
        json!({"type": "quorum", "members": ["a", "b"], "online": ["a"]}),
        json!({"type": "MQTT QoS 0"}),
        json!({"name": "deleted meanwhile"}),
    ] {
        assert!(!cannot_refuse(&refusing, "^other"), "{refusing}");
    }
    assert!(!cannot_refuse(&rejecting, "^q$"));
    assert!(!cannot_refuse(&rejecting, "^(?!amq)"));
}

#[test]
fn routes_are_apart_only_where_their_queues_are_known_and_differ() {
    let exchanges = ["a:topic", "b:fanout", "unbound:topic", ":direct"];
    let bindings = ["a x one", "a y two", "b - two"];
    let topology = topology(&exchanges, &bindings, json!({}));
    let shares_with_b = |other| topology.may_share_queue(other, address("b", None));
    assert!(!shares_with_b(address("a", Some("x"))));
    assert!(!shares_with_b(address("", Some("one"))));
    for other in [
        address("a", Some("y")),
        address("a", None),
        address("", Some("two")),
        address("", None),
        address("unbound", None),
        Address::default(),
    ] {
        assert!(shares_with_b(other), "{other:?}");
    }
}
