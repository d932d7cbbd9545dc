//! Rows that would take unbounded time or memory, and values that must arrive as they were written.

use std::process::Command;

use postrider_testkit::{Finished, Result, Scratch};
use serde_json::{Value, json};

use crate::BINARY;

const CONTRACT: &str = "[[contract]]\ntype = 'Placed'\nschema = 'schema.json'";

/// What `postrider route` makes of one event, with 1 GB of memory and a minute of processor time.
async fn routed(config: &str, schema: &Value, payload: &str) -> Result<Value> {
    let scratch = Scratch::new()?;
    scratch.write("schema.json", schema.to_string())?;
    let mut command = Command::new("/bin/sh");
    command
        .env_clear()
        .args(["-c", r#"ulimit -v 1000000; ulimit -t 60; exec "$@""#, "sh"]);
    command
        .args([BINARY, "route", "--json", "--config"])
        .arg(scratch.write("config.toml", config)?);
    let finished = Finished::run(
        command,
        &format!(r#"{{"type": "Placed", "payload": {payload}}}"#),
    )
    .await?;
    anyhow::ensure!(!finished.stdout.is_empty(), "{finished:#?}");
    Ok(serde_json::from_str::<Value>(&finished.stdout)?[0].take())
}

async fn rendered(template: &str, payload: &str) -> Result<Value> {
    routed(
        &format!("[[route]]\nbody = '''{template}'''"),
        &Value::Null,
        payload,
    )
    .await
}

fn nested(opening: &str, leaf: &str, closing: &str, depth: usize) -> String {
    [&opening.repeat(depth), leaf, &closing.repeat(depth)].concat()
}

#[tokio::test]
async fn a_bad_leaf_under_a_recursive_contract_is_a_dead_letter() -> Result<()> {
    let level =
        |name| json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": [name]});
    let schema = json!({"oneOf": [{"type": "integer"}, level("a"), level("b"), level("c")]});
    let outcome = routed(CONTRACT, &schema, &nested(r#"{"a":"#, "null", "}", 14)).await?;
    assert_eq!(outcome["reason"], "contract");
    Ok(())
}

#[tokio::test]
async fn a_huge_size_in_a_template_is_a_dead_letter_that_names_the_limit() -> Result<()> {
    let outcome = rendered("{{ type | indent(payload.n) }}", r#"{"n": 100000000000}"#).await?;
    assert_eq!(outcome["reason"], "template");
    assert!(
        outcome.to_string().contains("the limit of 64 MiB"),
        "{outcome}"
    );
    Ok(())
}

#[tokio::test]
async fn comparing_deep_payloads_is_a_dead_letter() -> Result<()> {
    let payload = format!("[{0},{0}]", nested("[", "1", "]", 20_000));
    assert_eq!(
        rendered("{{ payload[0] == payload[1] }}", &payload).await?["reason"],
        "template"
    );
    Ok(())
}

#[tokio::test]
async fn sorting_by_a_path_that_some_items_lack_is_a_dead_letter() -> Result<()> {
    let item = |n: u32| {
        if n.is_multiple_of(5) {
            json!({})
        } else {
            json!({"a": {"b": n * 7919 % 101}})
        }
    };
    let payload = Value::from_iter((0..60).map(item)).to_string();
    assert_eq!(
        rendered("{{ payload | sort(attribute='a.b') }}", &payload).await?["reason"],
        "template"
    );
    Ok(())
}

#[tokio::test]
async fn numbers_that_are_equal_as_floats_keep_their_own_digits() -> Result<()> {
    let template = r#"{{ {"from": payload.a, "to": payload.b} | tojson }}"#;
    let outcome = rendered(
        template,
        r#"{"a": 12345678901234567890.01, "b": 12345678901234567890.02}"#,
    )
    .await?;
    assert_eq!(
        outcome["body"],
        r#"{"from":12345678901234567890.01,"to":12345678901234567890.02}"#
    );
    Ok(())
}

#[tokio::test]
async fn deep_json_and_huge_numbers_keep_a_contract() -> Result<()> {
    let schema = json!({"items": {"$ref": "#"}, "minimum": 0});
    for payload in [&nested("[", "1", "]", 130), "[1e999]", r#"["\ud800"]"#] {
        assert_eq!(routed(CONTRACT, &schema, payload).await?["body"], payload);
    }
    Ok(())
}

#[tokio::test]
async fn a_cloudevents_source_is_a_uri_reference() -> Result<()> {
    let config = "[[outbox]]\nsource = 'my shop'\n[[route]]\nformat = 'cloudevents'";
    let outcome = routed(config, &Value::Null, "1").await?;
    let event: Value = serde_json::from_str(outcome["body"].as_str().unwrap())?;
    assert_eq!(event["source"], "my%20shop");
    assert_eq!(outcome["properties"]["app_id"], "my shop");
    Ok(())
}
