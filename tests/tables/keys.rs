//! Keys of several columns.

use postrider_testkit::{QUEUE, Result, Stack};

use crate::stack;

const BY_TENANT: &str = r#"columns = { key = ["tenant_id", "aggregate_id"] }"#;

async fn stack_with_tenants() -> Result<Stack> {
    let stack = stack().await?;
    let add = "ALTER TABLE outbox ADD tenant_id text";
    stack.sql.run(add).await.map(|()| stack)
}

/// Headers of `5` make a dead letter that holds its key.
async fn insert(stack: &Stack, rows: &str) -> Result<()> {
    let insert = format!("INSERT INTO outbox (tenant_id, aggregate_id, headers) VALUES {rows}");
    stack.sql.run(&insert).await
}

/// Each message as `id key`, in the order of the ids.
async fn drained(stack: &Stack) -> Result<Vec<String>> {
    let mut described = Vec::new();
    for message in stack.amqp.drain(QUEUE).await? {
        let key = message.header("event-key").unwrap_or_default();
        described.push(format!("{} {key}", message.id()));
    }
    described.sort();
    Ok(described)
}

async fn explained(stack: &Stack, key: &str) -> Result<Vec<String>> {
    let events = stack
        .cli(&["explain", "--json", "--key", key])
        .await?
        .json()?;
    let ids = events.as_array().unwrap().iter().map(|event| &event["id"]);
    let mut ids: Vec<String> = ids.map(|id| id.as_str().unwrap().into()).collect();
    ids.sort();
    Ok(ids)
}

#[tokio::test]
async fn a_dead_letter_holds_only_its_own_tenants_key_in_existing_live_and_recovered_rows()
-> Result<()> {
    let stack = stack_with_tenants().await?;
    stack.configure(&format!("[[outbox]]\n{BY_TENANT}"))?;
    insert(
        &stack,
        "('a:b', 'c', '5'), ('a', 'b:c', NULL), ('a:b', 'c', NULL)",
    )
    .await?;
    let first_run = ["run", "--once", "--existing-rows", "publish"];
    stack.cli(&first_run).await?.ok()?;
    insert(
        &stack,
        "(NULL, 'c', NULL), ('', 'c', NULL), (NULL, NULL, NULL)",
    )
    .await?;
    stack.once().await?;
    assert_eq!(
        drained(&stack).await?,
        ["2 a:b%3Ac", "4 %00:c", "5 :c", "6 "]
    );

    let drop_slot = "SELECT pg_drop_replication_slot('postrider')";
    stack
        .sql
        .until("SELECT NOT active FROM pg_replication_slots")
        .await?;
    stack.sql.run(drop_slot).await?;
    insert(&stack, "('a:b', 'c', NULL), ('z', 'c', NULL)").await?;
    stack.cli(&["recover"]).await?.ok()?;
    stack.once().await?;
    let recovered = drained(&stack).await?;
    assert!(recovered.contains(&"8 z:c".into()), "{recovered:?}");
    assert!(
        recovered
            .iter()
            .all(|message| !message.ends_with("a%3Ab:c")),
        "{recovered:?}"
    );

    assert_eq!(explained(&stack, "a%3Ab:c").await?, ["1", "3", "7"]);
    assert_eq!(explained(&stack, "a:b%3Ac").await?, ["2"]);
    assert_eq!(explained(&stack, "%00:c").await?, ["4"]);

    // The letters and the backlog keep their keys when one part is renamed.
    insert(&stack, "('y', 'c', NULL)").await?;
    stack
        .sql
        .run("ALTER TABLE outbox RENAME tenant_id TO shop")
        .await?;
    stack.configure("[[outbox]]\ncolumns = { key = ['shop', 'aggregate_id'] }")?;
    let edit = ["dlq", "edit", "--key", "a%3Ab:c", "--null", "headers"];
    stack.cli(&edit).await?.ok()?;
    stack
        .cli(&["dlq", "replay", "--key", "a%3Ab:c"])
        .await?
        .ok()?;
    stack.once().await?;
    let mut last = drained(&stack).await?;
    last.dedup();
    assert_eq!(last, ["1 a%3Ab:c", "3 a%3Ab:c", "7 a%3Ab:c", "9 y:c"]);
    Ok(())
}

#[tokio::test]
async fn check_suggests_the_tenant_and_the_key_changes_only_once_no_letter_holds_the_old_one()
-> Result<()> {
    let stack = stack_with_tenants().await?;
    stack.setup().await?;
    stack.cli(&["check"]).await?.expect(0, &[BY_TENANT])?;
    insert(&stack, "('a', 'k', '5')").await?;
    stack.once().await?;

    insert(&stack, "('a', 'k', NULL)").await?;
    stack.configure(&format!("[[outbox]]\n{BY_TENANT}"))?;
    let refusal = stack.cli(&["run", "--once"]).await?;
    refusal.expect(78, &["would pass 1 dead letters"])?;

    stack.configure("")?;
    stack.cli(&["dlq", "discard", "1", "--yes"]).await?.ok()?;
    stack.once().await?;
    stack.configure(&format!("[[outbox]]\n{BY_TENANT}"))?;
    insert(&stack, "('a', 'k', NULL)").await?;
    stack.once().await?;
    assert_eq!(drained(&stack).await?, ["2 k", "3 a:k"]);

    stack.configure("[[outbox]]\ncolumns = { type = ['type', 'tenant_id'] }")?;
    let refusal = stack.cli(&["check", "--offline"]).await?;
    refusal.expect(78, &["only the key can have several columns"])
}
