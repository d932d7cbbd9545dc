//! The traits by which a route is recognised after its config has changed.

use postrider_event::{BrokerId, RouteId, RouteTraits, Sink};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use crate::RouteConfig;

fn hash(value: &Value) -> u64 {
    xxh3_64(value.to_string().as_bytes())
}

/// Settings that are left out don't count, so that a new kind of setting changes no stored id.
fn without_unset(value: Value) -> Value {
    let Value::Object(settings) = value else {
        return value;
    };
    let settings = settings
        .into_iter()
        .map(|(name, value)| (name, without_unset(value)));
    settings
        .filter(|(_, value)| !value.is_null() && *value != json!({}))
        .collect()
}

fn messages(route: &RouteConfig) -> u64 {
    hash(&without_unset(json!({
        "broker": Some(&route.broker).filter(|broker| !broker.is_default()),
        "exchange": route.exchange,
        "stream": route.stream,
        "super_stream": route.super_stream,
        "routing_key": route.routing_key,
        "properties": route.properties,
        "headers": route.headers,
        "format": route.format,
        "body": route.body,
    })))
}

fn destination(route: &RouteConfig) -> u64 {
    hash(&json!([
        route.name,
        route.exchange,
        route.stream,
        route.super_stream
    ]))
}

/// The id of what stands in for a route. It names its sink, unless that is the default broker's.
pub(super) fn of_stand_in(name: &str, sink: Sink) -> RouteId {
    if sink.broker == BrokerId::DEFAULT {
        return name.into();
    }
    let traits = RouteTraits {
        sink,
        messages: 0,
        destination: None,
    };
    RouteId::new(name, traits)
}

/// The traits of the route at `index`.
pub(super) fn traits(routes: &[RouteConfig], index: usize, sink: Sink) -> RouteTraits {
    let route = &routes[index];
    let earlier_twins = routes[..index]
        .iter()
        .filter(|other| messages(other) == messages(route))
        .count();
    let same_destination = routes
        .iter()
        .filter(|other| other.broker == route.broker && destination(other) == destination(route))
        .count();
    RouteTraits {
        sink,
        messages: messages(route).wrapping_add(earlier_twins as u64),
        destination: (same_destination == 1).then(|| destination(route)),
    }
}
