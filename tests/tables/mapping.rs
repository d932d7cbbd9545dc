//! What a set-up has found stays, and what can't be read rightly is refused or pointed out.

use postrider_testkit::{QUEUE, Result, Stack};

use crate::stack;

async fn stack_with_outbox(definition: &str) -> Result<Stack> {
    let stack = stack().await?;
    let create = format!("DROP TABLE outbox; CREATE TABLE outbox {definition}");
    stack.sql.run(&create).await?;
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    Ok(stack)
}

/// Each message as `routing key|key`.
async fn drained(stack: &Stack) -> Result<Vec<String>> {
    let mut described = Vec::new();
    for message in stack.amqp.drain(QUEUE).await? {
        let key = message.header("event-key").unwrap_or_default();
        described.push(format!("{}|{key}", message.routing_key));
    }
    Ok(described)
}

#[tokio::test]
async fn a_column_that_is_added_later_changes_nothing_until_the_config_names_it() -> Result<()> {
    let stack = stack_with_outbox("(id serial, event_name text DEFAULT 'Paid', body text)").await?;
    let insert = "INSERT INTO outbox DEFAULT VALUES";
    let relay = stack.relay().await?;
    let add = "ALTER TABLE outbox ADD type text, ADD event_id int, ADD payload text,
        ADD metadata text DEFAULT 'v2', ADD aggregate_id text DEFAULT 'k'";
    stack.sql.run(&format!("{add}; {insert}")).await?;
    relay.publishes(1).await?;
    let log = relay.terminate().await?;
    assert!(
        log.contains("event_name") && log.contains("its events have no order"),
        "{log}"
    );

    stack.sql.run(insert).await?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(drained(&stack).await?, ["Paid|", "Paid|"]);
    let line = r#"columns = { key = "aggregate_id" }"#;
    let findings = [
        r#"public.outbox has id = "id", type = "event_name", payload = "body""#,
        "its events have no order",
        line,
    ];
    stack.cli(&["check"]).await?.expect(0, &findings)?;

    stack.configure(&format!("[[outbox]]\n{line}"))?;
    stack.sql.run(insert).await?;
    stack.once().await?;
    assert_eq!(drained(&stack).await?, ["Paid|k"]);

    let rename = "ALTER TABLE outbox DROP type; ALTER TABLE outbox RENAME event_name TO what";
    stack.sql.run(rename).await?;
    let report = stack.cli(&["check"]).await?;
    report.expect(
        0,
        &[r#""event_name" of public.outbox gave the event's type"#],
    )
}

#[tokio::test]
async fn a_question_stops_every_first_run_and_an_empty_name_answers_it() -> Result<()> {
    let stack = stack_with_outbox("(id serial, customer_id int, payload text)").await?;
    let question = [r#"Is "customer_id" the event's key?"#];
    for command in [&["run"][..], &["check"], &["setup", "--print-sql"]] {
        stack.cli(command).await?.expect(78, &question)?;
    }
    stack.cli(&["init"]).await?.expect(0, &question)?;

    stack.configure("[[outbox]]\ncolumns = { key = '' }")?;
    let run = stack.cli(&["run", "--once"]).await?;
    run.expect(0, &["its events have no order"])?;

    // The event is unroutable without a type, and an edit can give it one though the table has no such column.
    let channel = stack.amqp.channel().await?;
    let unbind = channel.queue_unbind(
        QUEUE.into(),
        "outbox".into(),
        "#".into(),
        Default::default(),
    );
    unbind.await?;
    stack.sql.run("INSERT INTO outbox DEFAULT VALUES").await?;
    stack.once().await?;
    for value in ["type=wrong", "type=order.Paid"] {
        stack
            .cli(&["dlq", "edit", "1", "--set", value])
            .await?
            .ok()?;
    }
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(drained(&stack).await?, ["order.Paid|"]);
    Ok(())
}

#[tokio::test]
async fn large_objects_are_refused_with_sql_that_makes_payloads_of_them() -> Result<()> {
    let stack = stack_with_outbox("(id serial, payload oid)").await?;
    stack
        .cli(&["setup"])
        .await?
        .expect(78, &["large objects"])?;
    let rows = "CREATE TABLE texts (id serial, payload text);
        INSERT INTO outbox (payload) VALUES (lo_from_bytea(0, 'whole'));
        INSERT INTO texts (payload) VALUES (lo_from_bytea(0, 'whole'))";
    stack.sql.run(rows).await?;
    for table in ["outbox", "texts"] {
        let sample = ["route", "--sample", "1", "--json", "--table", table];
        let refusal = stack.cli(&sample).await?;
        refusal.expect(78, &["large objects", "@Lob"])?;
        let (_, fix) = refusal.stderr.split_once("run: ").unwrap();
        stack.sql.run(fix).await?;
        assert_eq!(stack.cli(&sample).await?.json()?[0]["body"], "whole");
    }
    Ok(())
}

#[tokio::test]
async fn check_points_to_deliver_at_which_must_be_a_time_and_to_rows_that_updates_move()
-> Result<()> {
    let stack = stack_with_outbox(
        "(id serial, payload text, available_at timestamp, day date, status text DEFAULT 'new')
            PARTITION BY RANGE (id);
        CREATE TABLE first PARTITION OF outbox DEFAULT PARTITION BY LIST (lower(status));
        CREATE TABLE waiting PARTITION OF first FOR VALUES IN ('new');
        CREATE TABLE done PARTITION OF first DEFAULT",
    )
    .await?;
    stack.setup().await?;
    let insert = "INSERT INTO outbox (available_at) VALUES (now() AT TIME ZONE 'UTC')";
    stack.sql.run(insert).await?;
    let report = stack.cli(&["check"]).await?.ok()?;
    assert!(report.contains("partitioned by \"status\""), "{report}");
    assert!(!report.contains("partitioned by \"id\""), "{report}");
    assert!(!report.contains("deliver_at"), "{report}");

    let update = "UPDATE outbox SET available_at = available_at + '1h', status = 'done'";
    stack.sql.run(update).await?;
    stack.once().await?;
    assert_eq!(drained(&stack).await?.len(), 2);
    let line = r#"columns = { deliver_at = "available_at" }"#;
    let report = stack.cli(&["check"]).await?;
    report.expect(0, &["has times in the future", line])?;

    stack.configure(&format!("[[outbox]]\n{line}"))?;
    let report = stack.cli(&["check"]).await?.ok()?;
    assert!(
        report.contains(r#"deliver_at = "available_at""#),
        "{report}"
    );
    assert!(!report.contains("in the future"), "{report}");
    for column in ["day", "status"] {
        stack.configure(&format!(
            "[[outbox]]\ncolumns = {{ deliver_at = '{column}' }}"
        ))?;
        let refusal = stack.cli(&["setup"]).await?;
        refusal.expect(78, &[column, "neither timestamptz nor timestamp"])?;
    }
    Ok(())
}
