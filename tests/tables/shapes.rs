//! A table in a common shape is read rightly with no config, or its set-up asks.

mod list;

use postrider_testkit::{QUEUE, Received, Result, Stack};
use serde_json::Value;

use self::list::{SHAPES, Shape};
use crate::stack;

/// The `columns` line that the set-up prints with its question.
async fn printed_line(stack: &Stack, shape: &Shape, answer: &str) -> Result<String> {
    let line = format!("columns = {{ {answer} }}");
    let arguments = ["setup", "--existing-rows", "skip", "--table", shape.table];
    stack.cli(&arguments).await?.expect(78, &["?", &line])?;
    Ok(line)
}

/// What `check` shows of the table, as `field=column`.
fn fields_shown(findings: &Value, shape: &Shape) -> Vec<String> {
    let start = format!("public.{} has ", shape.table);
    let summary = findings
        .as_array()
        .unwrap()
        .iter()
        .find_map(|finding| finding["message"].as_str()?.strip_prefix(&start));
    let entries = summary.expect(shape.table).split(", ");
    entries.map(|entry| entry.replace([' ', '"'], "")).collect()
}

fn assert_is_event_of(shape: &Shape, message: &Received) {
    let has = |field: &str| {
        shape
            .fields
            .split_whitespace()
            .any(|entry| entry.starts_with(field))
    };
    let kind = message.properties.kind().as_ref().map(ToString::to_string);
    let region = message.header("region");
    let table = shape.table;
    assert_eq!(message.text(), r#"{"n": 1}"#, "{table}");
    assert_eq!(kind.as_deref(), has("type=").then_some("Paid"), "{table}");
    let key = message.header("event-key");
    assert_eq!(key.as_deref(), has("key=").then_some("k"), "{table}");
    assert_eq!(region.is_some(), shape.rows.contains("region"), "{table}");
}

async fn assert_every_row_arrives(stack: &Stack) -> Result<()> {
    let messages = stack.amqp.drain(QUEUE).await?;
    for shape in SHAPES {
        let table = format!("public.{}", shape.table);
        let is_its_own = |message: &&Received| message.header("table").as_ref() == Some(&table);
        let own: Vec<&Received> = messages.iter().filter(is_its_own).collect();
        let count = format!("SELECT count(*) FROM {table}");
        assert_eq!(own.len() as i64, stack.sql.number(&count).await?, "{table}");
        for message in own {
            assert_is_event_of(shape, message);
        }
    }
    Ok(())
}

#[tokio::test]
async fn every_common_shape_is_read_rightly_with_no_config_or_with_the_line_that_is_printed()
-> Result<()> {
    let stack = stack().await?;
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    let progress = "CREATE TYPE progress AS ENUM ('pending', 'done')";
    stack.sql.run(progress).await?;
    let mut config = String::from("route = [{ headers = { table = '{{ table }}' } }]\n");
    for shape in SHAPES {
        let Shape {
            table,
            columns,
            rows,
            ..
        } = shape;
        let create = format!("CREATE TABLE {table} ({columns}); INSERT INTO {table} VALUES {rows}");
        stack.sql.run(&create).await?;
        config += &format!("[[outbox]]\ntable = '{table}'\n");
        if let Some(answer) = shape.answer {
            config += &printed_line(&stack, shape, answer).await?;
            config += "\n";
        }
    }
    let slots = "SELECT count(*) FROM pg_replication_slots";
    assert_eq!(stack.sql.number(slots).await?, 0);

    stack.configure(&config)?;
    let first_run = ["run", "--once", "--existing-rows", "publish"];
    stack.cli(&first_run).await?.ok()?;
    assert_every_row_arrives(&stack).await?;

    for Shape { table, rows, .. } in SHAPES {
        let again = format!("DELETE FROM {table}; INSERT INTO {table} VALUES {rows}");
        stack.sql.run(&again).await?;
    }
    stack.once().await?;
    assert_every_row_arrives(&stack).await?;

    let findings = stack.cli(&["check", "--json"]).await?.json()?;
    for shape in SHAPES {
        let fields: Vec<&str> = shape.fields.split_whitespace().collect();
        assert_eq!(fields_shown(&findings, shape), fields, "{}", shape.table);
    }
    Ok(())
}
