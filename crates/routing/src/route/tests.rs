//! Tests of routes, and the rows and routers that this crate's other tests share.

use std::sync::Arc;

use postrider_event::{
    Column, ColumnKind, Dispatch, Failure, HeaderValue, Message, Position, Reason, Record,
    Relation, Tuple,
};
use serde_json::{Value, json};

use crate::{Binding, RouteConfig, Router, TableConfig, imported};

/// A column's name, its kind and its text.
pub(crate) type Cell<'a> = (&'a str, ColumnKind, &'a str);

pub(crate) fn payload(text: &str) -> Cell<'_> {
    ("payload", ColumnKind::Json, text)
}

pub(crate) fn text<'a>(column: &'a str, text: &'a str) -> Cell<'a> {
    (column, ColumnKind::Text, text)
}

/// JSON with `leaf` inside this many levels.
pub(crate) fn nested(opening: &str, leaf: &str, closing: &str, depth: usize) -> String {
    [&opening.repeat(depth), leaf, &closing.repeat(depth)].concat()
}

/// A JSON array of this many items.
pub(crate) fn array(length: usize, item: impl Fn(usize) -> String) -> String {
    format!("[{}]", (0..length).map(item).collect::<Vec<_>>().join(","))
}

fn router(routes: &[&str]) -> postrider_event::Result<Router> {
    let configs: Vec<RouteConfig> = routes
        .iter()
        .map(|route| toml::from_str(route).unwrap())
        .collect();
    Router::new(&configs)
}

fn dispatch_record(
    router: &Router,
    relation: Arc<Relation>,
    tuple: Tuple,
    table: &TableConfig,
) -> Vec<Dispatch> {
    let binding = Binding::new(relation.clone(), table).unwrap();
    let record = Record {
        relation,
        position: Position::default(),
        committed_at: 0,
        xid: None,
        tuple,
    };
    let mut dispatches = Vec::new();
    router.route(&binding, &Arc::new(record), &mut dispatches);
    dispatches
}

fn dispatch(router: &Router, row: &[Cell<'_>], table: &TableConfig) -> Vec<Dispatch> {
    let columns = row
        .iter()
        .map(|&(name, kind, _)| Column {
            name: name.into(),
            kind,
        })
        .collect();
    let relation = Relation {
        table: "public.outbox".into(),
        source: "shop".into(),
        columns,
        backfill: None,
    };
    let values: Vec<_> = row.iter().map(|(_, _, text)| Some(text)).collect();
    dispatch_record(
        router,
        Arc::new(relation),
        Tuple::from_values(&values),
        table,
    )
}

/// What one route, given as TOML, makes of a row.
pub(crate) fn message(route: &str, row: &[Cell<'_>]) -> Result<Arc<Message>, Failure> {
    dispatch(&router(&[route]).unwrap(), row, &TableConfig::default())
        .remove(0)
        .message
}

fn cloudevent(source: &str, row: &[Cell<'_>]) -> Value {
    let table = TableConfig {
        source: Some(source.into()),
        ..TableConfig::default()
    };
    let message = dispatch(&router(&["format = 'cloudevents'"]).unwrap(), row, &table)
        .remove(0)
        .message
        .unwrap();
    assert_eq!(
        message.properties.content_type,
        "application/cloudevents+json"
    );
    serde_json::from_slice(&message.body).unwrap()
}

fn header_names(message: &Message) -> Vec<&str> {
    message.headers.iter().map(|(name, _)| &**name).collect()
}

#[test]
fn the_first_matching_route_wins_unless_it_continues() {
    let routes = [
        "name = 'audit'\nstream = 'audit'\ncontinue = true",
        "name = 'big'\nwhen = 'payload.total >= 100'",
        "name = 'rest'",
    ];
    let router = router(&routes).unwrap();
    let outcome = |dispatch: &Dispatch| match &dispatch.message {
        Ok(_) => dispatch.route.name.clone(),
        Err(failure) => format!("{}:{}", dispatch.route.name, failure.reason.name()),
    };
    for (text, wanted) in [
        (r#"{"total": 100.0}"#, ["audit", "big"]),
        (r#"{"total": 99.99}"#, ["audit", "rest"]),
        ("{}", ["audit", "big:template"]),
    ] {
        let dispatches = dispatch(&router, &[payload(text)], &TableConfig::default());
        assert_eq!(dispatches.iter().map(outcome).collect::<Vec<_>>(), wanted);
    }
}

#[test]
fn a_mistake_in_a_route_is_found_when_it_is_compiled() {
    for (route, phrase) in [
        ("routing_key = '{{ agregate }}'", "unknown name `agregate`"),
        ("routing_key = '{{ type'", "not a valid template"),
        ("when = 'type =='", "not a valid expression"),
        ("when = 'type is od'", "unknown filter or test `od`"),
        (
            "body = '{% if false %}{{ type | lowr }}{% endif %}'",
            "unknown filter or test `lowr`",
        ),
        ("headers = { CC = 'elsewhere' }", "reserved"),
        ("properties = { expiration = 'soon' }", "milliseconds"),
        ("stream = 's'\nexchange = 'e'", "more than one"),
    ] {
        let fault = router(&[route]).err().unwrap();
        assert!(fault.what.contains(phrase), "{route}: {fault}");
    }
}

#[test]
fn created_at_is_read_with_its_zone() {
    for time in [
        "2020-01-01T00:00:00Z",
        "2020-01-01T05:30:00+05:30",
        "2020-01-01 00:00:00.2+00",
        "2020-01-01",
    ] {
        let message = message("", &[payload("1"), text("created_at", time)]).unwrap();
        assert_eq!(message.properties.timestamp, 1_577_836_800, "{time}");
    }
}

#[test]
fn any_valid_json_in_a_text_column_is_sent_as_json() {
    for json in [
        &nested("[", "1", "]", 100_000),
        "1e999",
        r#"{"\ud800": "\udc00"}"#,
    ] {
        assert_eq!(
            message("", &[text("payload", json)])
                .unwrap()
                .properties
                .content_type,
            "application/json"
        );
    }
    assert_eq!(
        message("", &[text("payload", "{")])
            .unwrap()
            .properties
            .content_type,
        "text/plain"
    );
}

#[test]
fn any_json_object_gives_headers() {
    let deep = nested("[", "", "]", 200);
    let headers = format!(
        r#"{{"a": 1e999, "b": {deep}, "c": "x\ud800", "d": 7, "e": true, "f": null, "\udc00": 1.50}}"#
    );
    let message = message("", &[payload("1"), text("headers", &headers)]).unwrap();
    let values: Vec<_> = message
        .headers
        .iter()
        .take(6)
        .map(|(_, value)| value)
        .collect();
    assert_eq!(
        json!(values),
        json!(["1e999", deep, "x\u{fffd}", 7, true, "1.50"])
    );
}

#[test]
fn headers_may_be_empty_but_not_of_another_type() {
    for empty in ["", "null", "{}", "[]", " [ ] "] {
        let message = message("", &[payload("1"), text("headers", empty)]).unwrap();
        assert_eq!(header_names(&message), ["event-position", "event-version"]);
    }
    for other in ["[1]", "1", "{", "v2"] {
        assert_eq!(
            message("", &[payload("1"), text("headers", other)])
                .unwrap_err()
                .reason,
            Reason::Invalid
        );
    }
}

#[test]
fn a_row_can_not_forge_the_notes_of_a_rejection() {
    let headers = r#"{"postrider-rejected-by": "q", "postrider-error": "e", "postrider-routing-key": "k", "x-death": [],
        "x-first-death-queue": "q", "x-last-death-reason": "r", "x-tenant": "t", "BCC": "q"}"#;
    let message = message("", &[payload("1"), text("headers", headers)]).unwrap();
    assert_eq!(
        header_names(&message),
        ["x-tenant", "event-position", "event-version"]
    );
}

#[test]
fn an_imported_message_keeps_its_first_routing_key() {
    let mut rejected = Message::clone(&message("", &[payload("1")]).unwrap());
    rejected.set_header(
        "postrider-routing-key".into(),
        HeaderValue::Text("order.Placed".into()),
    );
    rejected.set_header(
        "postrider-rejected-by".into(),
        HeaderValue::Text("other".into()),
    );
    let (tuple, body_is_text) = imported::tuple(&Default::default(), "billing", &rejected);
    let relation = imported::relation(body_is_text);
    let mut dispatches = dispatch_record(
        &router(&[]).unwrap(),
        relation,
        tuple,
        &TableConfig::default(),
    );
    let replayed = dispatches.remove(0).message.unwrap();
    assert_eq!(replayed.routing_key, "billing");
    assert_eq!(
        replayed.header("postrider-routing-key"),
        Some("order.Placed")
    );
    assert_eq!(replayed.header("postrider-rejected-by"), None);
}

#[test]
fn a_cloudevent_carries_the_payload_as_its_data() {
    let row = [
        text("id", "e1"),
        text("aggregate_id", "7"),
        text("type", "Placed"),
        text("created_at", "2020-01-01 00:00:00.5+00"),
        payload(r#"{"total": 10.50}"#),
    ];
    let event = cloudevent("/shop", &row);
    let attributes =
        ["specversion", "id", "source", "type", "subject", "time"].map(|name| &event[name]);
    assert_eq!(
        json!(attributes),
        json!([
            "1.0",
            "e1",
            "/shop",
            "Placed",
            "7",
            "2020-01-01T00:00:00.5Z"
        ])
    );
    assert!(
        message("format = 'cloudevents'", &row)
            .unwrap()
            .body
            .ends_with(br#""data":{"total": 10.50}}"#)
    );
}

#[test]
fn a_cloudevents_source_is_a_uri_reference() {
    let source = |source| cloudevent(source, &[text("type", "A"), payload("1")])["source"].clone();
    for valid in [
        "shop/public.outbox@0a1b2c3d",
        "urn:a:b",
        "https://u@[::1]:1/a%20b?c=d#e",
        "/shop",
    ] {
        assert_eq!(source(valid), valid);
    }
    for (invalid, wanted) in [
        (
            "shop/public.\"My Outbox\"@0a",
            "shop/public.%22My%20Outbox%22@0a",
        ),
        (
            "https://shop.example/my orders?a=é",
            "https://shop.example/my%20orders?a=%C3%A9",
        ),
        ("100%", "100%25"),
        ("1:2/t", "1%3A2/t"),
        ("a#b#c", "a%23b%23c"),
        ("", "shop"),
    ] {
        assert_eq!(source(invalid), wanted);
    }
}

#[test]
fn a_cloudevent_has_an_id_and_no_control_characters() {
    let row = [
        text("id", ""),
        text("type", "A\u{85}"),
        text("aggregate_id", "é\n\u{ffff}"),
        payload("1"),
    ];
    let event = cloudevent("/shop", &row);
    assert_eq!(event["id"], event["sequence"]);
    assert_eq!(event["type"], "A%C2%85");
    assert_eq!(event["subject"], "é%0A%EF%BF%BF");
}
