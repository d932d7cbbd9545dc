//! `postrider contract diff` tells additive changes from breaking ones, and says when it can't.

use std::process::Command;

use postrider_testkit::{Finished, Result, Scratch};
use serde_json::{Value, json};

use crate::BINARY;

/// Compares an order's schema with a copy that has `value` at the JSON pointer.
async fn diff(pointer: &str, value: Value) -> Result<Finished> {
    let old = json!({
        "required": ["total"],
        "properties": {
            "total": { "type": "number" },
            "lines": { "items": { "$ref": "#/$defs/line" } },
        },
        "$defs": {
            "line": {
                "properties": { "sku": { "type": "string" }, "parts": { "$ref": "#/$defs/line" } },
            },
        },
    });
    let mut new = old.clone();
    *new.pointer_mut(pointer).unwrap() = value;
    let files = Scratch::new()?;
    let mut command = Command::new(BINARY);
    command
        .args(["contract", "diff"])
        .arg(files.write("old", old.to_string())?)
        .arg(files.write("new", new.to_string())?);
    Finished::run(command, "").await
}

#[tokio::test]
async fn a_new_description_is_additive() -> Result<()> {
    let finished = diff(
        "/properties/total",
        json!({ "type": "number", "description": "in euros" }),
    )
    .await?;
    finished.expect(0, &["additive"])
}

#[tokio::test]
async fn a_narrower_type_is_additive() -> Result<()> {
    let finished = diff("/properties/total/type", json!("integer")).await?;
    finished.expect(0, &["additive"])
}

#[tokio::test]
async fn a_new_required_field_is_additive() -> Result<()> {
    let finished = diff("/required", json!(["total", "currency"])).await?;
    finished.expect(0, &["payload.currency: it was added"])
}

#[tokio::test]
async fn a_field_that_becomes_optional_is_breaking() -> Result<()> {
    let finished = diff("/required", json!([])).await?;
    finished.expect(1, &["payload.total: it is no longer required"])
}

#[tokio::test]
async fn a_wider_type_is_breaking() -> Result<()> {
    let finished = diff("/properties/total/type", json!(["number", "null"])).await?;
    finished.expect(1, &["breaks consumers"])
}

#[tokio::test]
async fn a_field_removed_behind_a_recursive_reference_is_breaking() -> Result<()> {
    let finished = diff("/$defs/line/properties", json!({ "code": {} })).await?;
    finished.expect(1, &["payload.lines[].sku: it was removed or renamed"])
}

#[tokio::test]
async fn a_new_one_of_can_not_be_judged() -> Result<()> {
    let finished = diff(
        "/properties/total",
        json!({ "type": "number", "oneOf": [{}] }),
    )
    .await?;
    finished.expect(1, &["Can't tell"])
}
