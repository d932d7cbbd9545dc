use postrider_event::{Event, Reason};
use serde_json::{Value, json};

use super::{Compatibility, Contract, diff};
use crate::route::tests::{array, nested};

fn check(schema: &str, payload: &str) -> Result<(), String> {
    let contract = Contract::new("Placed".into(), 1, false, schema).unwrap();
    let event = Event {
        payload: payload.to_owned().into(),
        ..Event::default()
    };
    contract.check(&event).map_err(|failure| {
        assert_eq!(failure.reason, Reason::Contract);
        failure.detail
    })
}

#[track_caller]
fn assert_fails(schema: &str, payload: &str, phrase: &str) {
    let detail = check(schema, payload).expect_err(schema);
    assert!(detail.contains(phrase), "{schema}: {detail}");
}

/// A tree whose every level has two alternatives that both go on to the next.
fn recursive(combinator: &str) -> String {
    let level =
        |name| json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": [name]});
    let [with_a, with_b] = ["a", "b"].map(level);
    let levels = match combinator {
        "allOf" => json!({"allOf": [with_a, with_a]}),
        "if" => json!({"if": with_b, "then": with_a, "else": with_a}),
        "unevaluatedProperties" => {
            json!({"anyOf": [with_b, with_a], "unevaluatedProperties": false})
        }
        _ => json!({combinator: [with_b, with_a]}),
    };
    json!({"oneOf": [{"type": "integer"}, levels]}).to_string()
}

#[test]
fn a_recursive_schema_decides_a_deep_tree() {
    for combinator in ["oneOf", "anyOf", "allOf", "if", "unevaluatedProperties"] {
        let schema = recursive(combinator);
        for depth in [14, 100, 900] {
            assert_eq!(
                check(&schema, &nested(r#"{"a":"#, "1", "}", depth)),
                Ok(()),
                "{combinator} {depth}"
            );
            assert_fails(
                &schema,
                &nested(r#"{"a":"#, "null", "}", depth),
                "payload: value is not valid under any",
            );
        }
    }
}

#[test]
fn depth_is_limited_only_where_the_schema_looks() {
    let deep = nested("[", "", "]", 50_000);
    assert_eq!(
        check(r#"{"type": "array", "items": {"type": "array"}}"#, &deep),
        Ok(())
    );
    for schema in [r##"{"items": {"$ref": "#"}}"##, r#"{"uniqueItems": true}"#] {
        assert_fails(schema, &format!("[{deep},1]"), "the limit of 1000 levels");
    }
}

#[test]
fn any_valid_json_can_keep_a_contract() {
    let schema = r#"{"type": "object", "additionalProperties": {"type": ["integer", "string"], "maxLength": 1}}"#;
    assert_eq!(
        check(
            schema,
            r#" {"a": 1e999, "\ud800": "\udc00", "b": null, "b": 1.0} "#
        ),
        Ok(())
    );
    assert_fails(schema, r#"{"a": }"#, "the payload is not JSON");
    let embedded = r#"{"$schema": "http://json-schema.org/draft-07/schema#", "contentMediaType": "application/json"}"#;
    assert_eq!(check(embedded, r#""[1e999]""#), Ok(()));
    assert_fails(embedded, r#""[""#, "application/json");
}

#[test]
fn numbers_are_compared_exactly() {
    for (schema, valid, invalid) in [
        (r#"{"maximum": 100}"#, "1.00e2", "100.00000000000000000001"),
        (r#"{"minimum": 0.1}"#, "1e999", "0.09999999999999999999999"),
        (r#"{"exclusiveMinimum": 0}"#, "1e-999", "-0"),
        (
            r#"{"exclusiveMaximum": 18446744073709551617}"#,
            "18446744073709551616",
            "18446744073709551617",
        ),
        (
            r#"{"multipleOf": 0.01}"#,
            "12345678901234567890.12",
            "12345678901234567890.123",
        ),
        (r#"{"multipleOf": 4}"#, "1e999999999999", "1e-999999999999"),
        (r#"{"multipleOf": 3}"#, "3e999999999999", "1e999999999999"),
        (r#"{"type": "integer"}"#, "1.0", "1.00000000000000000001"),
        (r#"{"const": 0.1}"#, "0.10", "0.10000000000000000001"),
        (r#"{"const": 1}"#, "1.0", "1.00000000000000000001"),
        (
            r#"{"const": 1e30}"#,
            "10e29",
            "1000000000000000000000000000001",
        ),
        (r#"{"enum": [1, 2]}"#, "2.0", "2.00000000000000000001"),
        (
            r#"{"const": 12345678901234567890123}"#,
            "12345678901234567890123.0",
            "12345678901234567890124",
        ),
        (
            r#"{"enum": ["a", [0.10000000000000000001]]}"#,
            "[0.100000000000000000010]",
            "[0.1]",
        ),
        (
            r#"{"uniqueItems": true}"#,
            r#"[1e30, 1000000000000000000000000000001, "1", 1]"#,
            r#"[{"a":1,"b":2},{"b":2.0,"a":1}]"#,
        ),
        (
            r#"{"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": true}"#,
            "2",
            "1",
        ),
    ] {
        assert_eq!(check(schema, valid), Ok(()), "{schema}");
        assert_fails(schema, invalid, "it breaks Placed version 1");
    }
}

#[test]
fn verdicts_and_causes_are_those_of_the_validator_on_parsed_json() {
    let schemas = [
        json!({"type": "object", "required": ["a"], "additionalProperties": false, "properties": {"a": {"type": "string"}}}),
        json!({"items": {"minimum": 2}}),
        json!({"exclusiveMaximum": 1.5}),
        json!({"multipleOf": 2}),
        json!({"propertyNames": {"maxLength": 1}}),
        json!({"prefixItems": [true], "unevaluatedItems": false}),
        json!({"properties": {"a": true}, "unevaluatedProperties": false}),
        json!({"contains": {"const": 2}, "minItems": 2}),
        json!({"uniqueItems": true, "maxProperties": 1}),
        json!({"enum": [null, [1, 2], {"a": "x"}, 1.5]}),
        json!({"not": {"type": "string"}}),
        json!({"format": "date"}),
        json!({"pattern": "^(?!x)\\w+$"}),
        json!({"patternProperties": {"^(?!a)": {"type": "string"}}}),
        json!({"dependentRequired": {"a": ["bb"]}}),
    ];
    let payloads = [
        "null",
        "1.5",
        "4",
        "\"x\"",
        "\"2020-01-01\"",
        "\"y\"",
        "[]",
        "[1,2]",
        "[2,2.0]",
        "{}",
    ];
    for schema in &schemas {
        let validator = jsonschema::options()
            .should_validate_formats(true)
            .build(schema)
            .unwrap();
        for payload in
            payloads
                .into_iter()
                .chain([r#"{"a":"x"}"#, r#"{"a":1}"#, r#"{"bb":1,"a":"x"}"#])
        {
            let parsed: Value = serde_json::from_str(payload).unwrap();
            let wanted = validator.validate(&parsed).map_err(|error| {
                format!(
                    "it breaks Placed version 1: payload{}: {}",
                    error.instance_path(),
                    error.masked()
                )
            });
            assert_eq!(
                check(&schema.to_string(), payload),
                wanted,
                "{schema} {payload}"
            );
        }
    }
    let closed = r#"{"$schema": "http://json-schema.org/draft-07/schema#", "items": [true], "additionalItems": false}"#;
    assert_fails(closed, "[1, 2]", "more than 1 items");
}

#[test]
fn backtracking_is_limited_over_the_whole_payload() {
    let schema = r#"{"items": {"not": {"pattern": "^(a|aa)+\\1(?=b)"}}}"#;
    assert_eq!(check(schema, r#"["aaaa", "x"]"#), Ok(()));
    assert_fails(
        schema,
        &array(10_000, |_| format!("\"{}\"", "a".repeat(22))),
        "steps",
    );
    assert_fails(schema, &format!("[\"{}\"]", "a".repeat(100)), "steps");
    assert_fails(
        r#"{"pattern": "^(a+)+$"}"#,
        &format!("\"{}b\"", "a".repeat(10_000)),
        "does not match",
    );
}

#[test]
fn a_deeply_nested_regex_in_a_payload_is_no_danger() {
    let schema = r#"{"format": "regex"}"#;
    assert_fails(schema, &format!("\"{}\"", "(".repeat(200_000)), "regex");
}

#[test]
fn a_large_payload_keeps_a_linear_contract() {
    let schema = r#"{"uniqueItems": true, "items": {"properties": {"n": {"minimum": 0}, "note": {"pattern": "^[0-9]+$"}}}}"#;
    let payload = array(100_000, |n| format!(r#"{{"n": {n}, "note": "{n:0170}"}}"#));
    assert_eq!(check(schema, &payload), Ok(()));
}

#[test]
fn the_memory_for_the_items_of_a_payload_is_limited() {
    let payload = format!("[{}0]", "0,".repeat(12_000_000));
    assert_fails(
        r#"{"items": {"type": "integer"}}"#,
        &payload,
        "the limit of 256 MiB of memory",
    );
}

#[test]
fn many_errors_under_a_long_name_give_a_short_cause() {
    let schema =
        r#"{"additionalProperties": {"anyOf": [{"items": {"type": "string"}}, {"type": "null"}]}}"#;
    let payload = format!(
        r#"{{"{}": {}}}"#,
        "n".repeat(1_000_000),
        array(100_000, |_| "1".into())
    );
    assert!(check(schema, &payload).unwrap_err().len() < 3000);
}

#[test]
fn a_diff_tells_what_consumers_can_take() {
    use Compatibility::{Additive, Breaking, Unknown};
    let field = |schema: Value| json!({"properties": {"a": schema}});
    let referring = |kind| json!({"$ref": "#/$defs/a", "$defs": {"a": {"type": kind, "items": {"$ref": "#/$defs/a"}}}});
    for (old, new, wanted) in [
        (
            field(json!({"title": "A"})),
            field(json!({"title": "B"})),
            None,
        ),
        (json!({}), field(json!({})), Some(Additive)),
        (field(json!({})), json!({}), Some(Breaking)),
        (
            field(json!({"type": "number"})),
            field(json!({"type": "integer"})),
            Some(Additive),
        ),
        (
            field(json!({"enum": [1]})),
            field(json!({"enum": [1, 2]})),
            Some(Breaking),
        ),
        (
            field(json!({"minimum": 1})),
            field(json!({"minimum": 2})),
            Some(Unknown),
        ),
        (
            json!({"required": ["a"], "properties": {"a": {}}}),
            field(json!({})),
            Some(Breaking),
        ),
        (referring("array"), referring("string"), Some(Breaking)),
    ] {
        let worst = diff(&old, &new)
            .iter()
            .map(|change| change.compatibility)
            .max();
        assert_eq!(worst, wanted, "{old} to {new}");
    }
}
