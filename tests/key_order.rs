//! A key never loses its order in silence.

use postrider_testkit::{Expected, QUEUE, Result, Stack, eventually};

use crate::{CLEAN, stack};

async fn keyed_by(column: &str) -> Result<Stack> {
    let stack = stack().await?;
    stack
        .sql
        .run(&format!(
            "ALTER TABLE outbox RENAME aggregate_id TO {column}"
        ))
        .await?;
    stack.configure(&format!("[[outbox]]\ncolumns = {{ key = '{column}' }}"))?;
    stack.setup().await.map(|()| stack)
}

async fn drained_keys(stack: &Stack) -> Result<Vec<String>> {
    let mut messages = stack.amqp.drain(QUEUE).await?;
    messages.sort_by_key(|message| message.header("event-position"));
    Ok(messages
        .iter()
        .map(|message| message.header("event-key").unwrap_or_default())
        .collect())
}

#[tokio::test]
async fn a_backlog_keeps_its_keys_when_the_column_and_the_config_are_renamed_together() -> Result<()>
{
    let stack = keyed_by("order_id").await?;
    stack
        .sql
        .run("INSERT INTO outbox (order_id) VALUES ('a')")
        .await?;
    stack
        .sql
        .run(
            "ALTER TABLE outbox RENAME order_id TO interim;
            INSERT INTO outbox (interim) VALUES ('b')",
        )
        .await?;
    stack
        .sql
        .run(
            "ALTER TABLE outbox RENAME interim TO sale_id;
            INSERT INTO outbox (sale_id) VALUES ('c')",
        )
        .await?;
    stack.configure("[[outbox]]\ncolumns = { key = 'sale_id' }")?;
    stack.once().await?;
    assert_eq!(drained_keys(&stack).await?, ["a", "b", "c"]);
    Ok(())
}

#[tokio::test]
async fn a_backlog_and_a_dead_letter_keep_their_keys_when_a_new_column_takes_over() -> Result<()> {
    let stack = keyed_by("order_id").await?;
    stack
        .sql
        .run("INSERT INTO outbox (order_id, type) VALUES ('a', 'not.bound')")
        .await?;
    stack.once().await?;
    stack
        .sql
        .run("INSERT INTO outbox (order_id) VALUES ('b')")
        .await?;
    stack
        .sql
        .run("ALTER TABLE outbox ADD sale_id text; INSERT INTO outbox (sale_id) VALUES ('c')")
        .await?;
    stack.configure("[[outbox]]\ncolumns = { key = 'sale_id' }")?;
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(drained_keys(&stack).await?, ["a", "b", "c"]);
    Ok(())
}

#[tokio::test]
async fn rows_from_before_a_table_had_a_key_go_without_one() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox DROP aggregate_id; ALTER TABLE outbox ADD note text")
        .await?;
    stack.once().await?;
    stack
        .sql
        .run("INSERT INTO outbox (note) VALUES ('private')")
        .await?;
    stack
        .sql
        .run(
            "ALTER TABLE outbox DROP note, ADD aggregate_id text;
            INSERT INTO outbox (aggregate_id) VALUES ('a')",
        )
        .await?;
    stack.configure("[[outbox]]\ncolumns = { key = 'aggregate_id' }")?;
    stack.once().await?;
    assert_eq!(drained_keys(&stack).await?, ["", "a"]);
    Ok(())
}

#[tokio::test]
async fn a_restart_does_not_get_past_rows_that_have_lost_their_key() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run("ALTER TABLE outbox DROP aggregate_id; INSERT INTO outbox DEFAULT VALUES")
        .await?;
    relay.reaches("halted").await?;
    relay.terminate().await?;
    stack
        .sql
        .run("ALTER TABLE outbox ADD aggregate_id text")
        .await?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["which was the event's key"])?;
    assert_eq!(drained_keys(&stack).await?, [""; 0]);

    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(stack.letters().await?, ["1:dead:invalid"]);
    Ok(())
}

#[tokio::test]
async fn a_relay_goes_on_by_itself_once_the_key_column_has_its_name_back() -> Result<()> {
    let stack = keyed_by("order_id").await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run("ALTER TABLE outbox RENAME order_id TO oops; INSERT INTO outbox (oops) VALUES ('a')")
        .await?;
    relay.reaches("halted").await?;
    stack
        .sql
        .run("ALTER TABLE outbox RENAME oops TO order_id")
        .await?;
    relay.publishes(1).await?;
    assert_eq!(drained_keys(&stack).await?, ["a"]);
    Ok(())
}

#[tokio::test]
async fn a_config_that_loses_its_key_is_refused_until_it_says_so() -> Result<()> {
    let stack = keyed_by("order_id").await?;
    stack.once().await?;
    stack.configure("")?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["\"order_id\", which was the event's key"])?;
    stack.configure("[[outbox]]\ncolumns = { key = '' }")?;
    stack.once().await
}

#[tokio::test]
async fn a_publication_whose_column_list_lacks_the_key_is_refused() -> Result<()> {
    let stack = stack().await?;
    let created = stack
        .sql
        .run("CREATE PUBLICATION postrider FOR TABLE outbox (id, aggregate_type, type, payload)")
        .await;
    if stack.sql.version().await? < 15 {
        assert!(created.is_err());
        return Ok(());
    }
    stack
        .cli(&["setup"])
        .await?
        .expect(78, &["leaves out column \"aggregate_id\""])
}

async fn existing_rows_go_oldest_first(shape: &str) -> Result<()> {
    let stack = stack().await?;
    let table = format!(
        "DROP TABLE outbox;
        CREATE TABLE outbox (aggregate_type text DEFAULT 'order', type text DEFAULT 'A',
        aggregate_id text, payload text, {shape});
        INSERT INTO outbox (tenant_id, id, aggregate_id, payload)
        SELECT n % 2, n, n % 5, n FROM generate_series(1, 1000) n;
        UPDATE outbox SET type = 'B' WHERE tenant_id = 0"
    );
    stack.sql.run(&table).await?;
    stack.configure("[[outbox]]\ncolumns = { id = 'id' }")?;
    stack
        .cli(&["run", "--once", "--existing-rows", "publish"])
        .await?
        .ok()?;
    let query = "SELECT id::text, aggregate_id, payload FROM outbox ORDER BY payload::int";
    let mut expected = Expected::from_query(&stack.sql, query).await?;
    assert_eq!(
        expected.audit(&stack.amqp.drain(QUEUE).await?),
        CLEAN,
        "{shape}"
    );
    stack.cli(&["teardown"]).await?.ok()?;
    Ok(())
}

#[tokio::test]
async fn existing_rows_go_oldest_first_when_the_primary_key_begins_with_a_tenant() -> Result<()> {
    existing_rows_go_oldest_first("tenant_id int, id bigint, PRIMARY KEY (tenant_id, id)").await
}

#[tokio::test]
async fn existing_rows_go_oldest_first_when_the_primary_key_is_text() -> Result<()> {
    existing_rows_go_oldest_first("tenant_id int, id text PRIMARY KEY, place bigserial").await
}

#[tokio::test]
async fn a_configured_queue_or_binding_that_is_deleted_is_declared_again_and_makes_no_dead_letter()
-> Result<()> {
    let stack = stack().await?;
    stack.configure(
        "[[route]]\n\
         exchange = 'own'\n\
         [[queue]]\n\
         name = 'billing'\n\
         bindings = [{ exchange = 'own', routing_key = 'order.*' }]",
    )?;
    let relay = stack.relay().await?;
    let channel = stack.amqp.channel().await?;
    channel
        .queue_delete("billing".into(), Default::default())
        .await?;
    stack.insert(500, 20).await?;
    relay.publishes(500).await?;
    channel
        .queue_unbind(
            "billing".into(),
            "own".into(),
            "order.*".into(),
            Default::default(),
        )
        .await?;
    stack.insert(500, 20).await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type) VALUES ('stray')")
        .await?;
    stack.caught_up().await?;
    assert_eq!(stack.letters().await?, ["1001:dead:unroutable"]);
    assert_eq!(
        stack
            .expected("id <> 1001")
            .await?
            .audit(&stack.amqp.drain("billing").await?),
        CLEAN
    );

    channel
        .queue_delete("billing".into(), Default::default())
        .await?;
    eventually("the queue to come back with no event", async || {
        stack.amqp.depth("billing").await.map(|_| true)
    })
    .await
}
