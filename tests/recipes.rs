//! Runs the configs in docs/recipes.md.

use anyhow::Context;
use lapin::{ExchangeKind, options::ExchangeDeclareOptions};
use postrider_testkit::{QUEUE, Received, Result, Stack, eventually, install};
use serde_json::{Value, json};

use crate::{
    CLEAN,
    scripts::{Project, prints},
    stack,
};

async fn stack_for(heading: &str, schema: &str) -> Result<Stack> {
    let stack = stack().await?;
    let page = std::fs::read_to_string(install::repository().join("docs/recipes.md"))?;
    let section = page
        .split("\n## ")
        .find(|section| section.starts_with(heading))
        .expect("the recipe");
    stack.configure(
        section
            .split("```toml")
            .nth(1)
            .and_then(|block| block.split("```").next())
            .expect("its config"),
    )?;
    stack.sql.run(schema).await.map(|()| stack)
}

async fn the_message(stack: &Stack, insert: &str, queue: &str) -> Result<Received> {
    stack.setup().await?;
    stack.sql.run(insert).await?;
    stack.once().await?;
    let [message] = stack
        .amqp
        .drain(queue)
        .await?
        .try_into()
        .expect("one message");
    Ok(message)
}

const ORDER: &str = r#"INSERT INTO outbox (payload) VALUES ('{"total": 10.50, "note": "<é>"}')"#;

#[tokio::test]
async fn debeziums_slot_is_taken_over_with_its_backlog_and_its_message_shape() -> Result<()> {
    let schema = "DROP TABLE outbox;
        CREATE TABLE customers (id int PRIMARY KEY, payload text);
        CREATE PUBLICATION dbz_publication FOR ALL TABLES;
        CREATE TABLE outbox (id uuid PRIMARY KEY, aggregatetype varchar(255),
        aggregateid varchar(255), type varchar(255), payload jsonb,
        tracingspancontext varchar(256))";
    let stack = stack_for("Taking over from Debezium", schema).await?;
    stack.amqp.bind(QUEUE, "outbox.event.Order", "").await?;
    stack
        .sql
        .run("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')")
        .await?;
    let write = |n: u8| {
        format!(
            r#"INSERT INTO customers VALUES ({n}, 'private');
            UPDATE customers SET payload = 'changed';
            INSERT INTO outbox VALUES ('00000000-0000-0000-0000-00000000000{n}', 'Order', '1',
            'Placed', '{{"n": {n}}}',
            E'#Sat Jan 02\ntraceparent=00-ab-cd-01\ntracestate=a\\=1\n'); DELETE FROM outbox"#
        )
    };
    stack.sql.run(&write(1)).await?;
    let relay = stack.relay().await?;
    stack.sql.run(&write(2)).await?;
    relay.publishes(2).await?;
    relay.terminate().await?;
    stack.once().await?;
    let [first, second] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not two messages")
    };
    assert_eq!(&*first.exchange, "outbox.event.Order");
    assert_eq!(&*first.routing_key, "");
    assert_eq!(first.text(), r#""{\"n\": 1}""#);
    assert_eq!(second.text(), r#""{\"n\": 2}""#);
    let headers = ["id", "traceparent", "tracestate"].map(|name| first.header(name).unwrap());
    assert_eq!(
        headers,
        [
            r#""00000000-0000-0000-0000-000000000001""#,
            "00-ab-cd-01",
            "a=1"
        ]
    );
    assert!(stack.letters().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_pollers_unpublished_rows_are_sent_and_marked() -> Result<()> {
    let stack = stack_for("Leaving a polling relay", "").await?;
    stack.insert(10, 2).await?;
    stack
        .sql
        .run(
            "UPDATE outbox SET published_at = now() WHERE id IN (1, 2, 5);
            UPDATE outbox SET type = type WHERE id = 3",
        )
        .await?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["already has rows", "--existing-rows"])?;
    stack
        .cli(&["run", "--once", "--existing-rows", "unpublished"])
        .await?
        .ok()?;
    assert_eq!(stack.audit_where("id NOT IN (1, 2, 5)").await?, CLEAN);
    assert_eq!(
        stack
            .sql
            .number("SELECT count(published_at) FROM outbox")
            .await?,
        10
    );
    Ok(())
}

#[tokio::test]
async fn eventuates_table_is_relayed() -> Result<()> {
    let schema = "CREATE SCHEMA eventuate;
        CREATE TABLE eventuate.message (id varchar(1000) PRIMARY KEY, destination text,
        headers text, payload text, published smallint, creation_time bigint)";
    let stack = stack_for("Eventuate", schema).await?;
    stack.amqp.bind(QUEUE, "com.shop.Order", "#").await?;
    let insert = r#"INSERT INTO eventuate.message
        VALUES ('0001-ab', 'com.shop.Order',
        '{"PARTITION_ID": "7", "event-type": "Placed"}', '{"a":1}', 0, 1)"#;
    let message = the_message(&stack, insert, QUEUE).await?;
    assert_eq!(message.id(), "0001-ab");
    assert_eq!(&*message.routing_key, "7");
    assert_eq!(message.text(), r#"{"a":1}"#);
    assert_eq!(&*message.header("event-type").unwrap(), "Placed");
    Ok(())
}

#[tokio::test]
async fn pg_transactional_outboxs_table_is_relayed_and_marked() -> Result<()> {
    let schema = "DROP TABLE outbox;
        CREATE TABLE outbox (id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
        aggregate_type text, aggregate_id text,
        message_type text, payload jsonb, metadata jsonb, segment text,
        created_at timestamptz DEFAULT now(), processed_at timestamptz)";
    let stack = stack_for("pg-transactional-outbox", schema).await?;
    let message = the_message(
        &stack,
        r#"INSERT INTO outbox VALUES (DEFAULT, 'order', '7', 'created', '{"a":1}',
        '{"tenant": "t"}')"#,
        QUEUE,
    )
    .await?;
    assert_eq!(&*message.routing_key, "order.created");
    assert_eq!(&*message.header("tenant").unwrap(), "t");
    assert_eq!(
        stack
            .sql
            .text("SELECT id FROM outbox WHERE processed_at IS NOT NULL")
            .await?,
        message.id()
    );
    Ok(())
}

#[tokio::test]
async fn watermills_table_is_relayed() -> Result<()> {
    let stack = stack_for(
        "Watermill",
        r#"CREATE TABLE watermill_orders ("offset" serial PRIMARY KEY, uuid varchar(36),
        payload json, metadata json)"#,
    )
    .await?;
    stack.amqp.bind(QUEUE, "orders", "#").await?;
    let message = the_message(
        &stack,
        r#"INSERT INTO watermill_orders VALUES (DEFAULT, 'u-1', '{"a":1}', '{"name": "Placed"}')"#,
        QUEUE,
    )
    .await?;
    assert_eq!(message.id(), "u-1");
    assert_eq!(&*message.header("_watermill_message_uuid").unwrap(), "u-1");
    assert_eq!(&*message.header("name").unwrap(), "Placed");
    Ok(())
}

#[tokio::test]
async fn spring_gets_its_content_type_and_class() -> Result<()> {
    let message = the_message(&stack_for("Spring AMQP", "").await?, ORDER, QUEUE).await?;
    assert_eq!(
        message.header("__TypeId__").unwrap(),
        "com.example.events.Placed"
    );
    assert_eq!(
        message.properties.content_type().as_ref().unwrap().as_str(),
        "application/json"
    );
    Ok(())
}

/// Runs a framework's consumer, which creates its own queue, and checks what its handler is called with.
async fn assert_handled(stack: &Stack, project: &Project, script: &str, queue: &str) -> Result<()> {
    let mut command = project.command(script);
    command.env("AMQP_URL", &stack.amqp_url);
    let consumer = project.start(command)?;
    eventually("its queue", async || {
        stack.amqp.depth(queue).await.map(|_| true)
    })
    .await
    .with_context(|| consumer.log())?;
    stack.setup().await?;
    stack.sql.run(ORDER).await?;
    stack.once().await?;
    let call: Value = serde_json::from_str(&prints(&consumer, "handled ").await?)?;
    assert_eq!(
        call,
        json!({ "id": "1", "order": { "total": 10.5, "note": "<é>" } })
    );
    Ok(())
}

#[tokio::test]
async fn nestjs_calls_its_event_handler() -> Result<()> {
    let project = Project::node("tests/frameworks/nestjs")?;
    let stack = stack_for("NestJS", "").await?;
    assert_handled(&stack, &project, "service.mjs", "nest").await
}

#[tokio::test]
async fn celery_runs_its_task() -> Result<()> {
    let project = Project::python("tests/frameworks/celery")?;
    let stack = stack_for("Celery", "").await?;
    assert_handled(&stack, &project, "tasks.py", "celery").await
}

#[tokio::test]
async fn masstransit_gets_its_envelope_once_its_consumer_has_made_the_exchange() -> Result<()> {
    const ID: &str = "0198c0de-0000-7000-8000-000000000001";
    let schema = format!(
        "ALTER TABLE outbox DROP id, ADD id uuid PRIMARY KEY DEFAULT '{ID}',
        ADD created_at timestamptz DEFAULT '2026-03-04 05:06:07.5Z'"
    );
    let stack = stack_for("MassTransit", &schema).await?;
    let relay = stack.relay().await?;
    stack.sql.run(ORDER).await?;
    let early = "SELECT count(*) = 1 FROM postrider.dead_letters WHERE reason = 'exchange_missing'";
    stack.sql.until(early).await?;

    // A consumer binds its queue's exchange to the type's, and both are fanouts.
    let channel = stack.amqp.channel().await?;
    let type_exchange = "Shop.Contracts:Placed";
    let durable = ExchangeDeclareOptions {
        durable: true,
        ..Default::default()
    };
    for name in [QUEUE, type_exchange] {
        channel
            .exchange_declare(
                name.into(),
                ExchangeKind::Fanout,
                durable,
                Default::default(),
            )
            .await?;
    }
    channel
        .queue_bind(
            QUEUE.into(),
            QUEUE.into(),
            "".into(),
            Default::default(),
            Default::default(),
        )
        .await?;
    channel
        .exchange_bind(
            QUEUE.into(),
            type_exchange.into(),
            "".into(),
            Default::default(),
            Default::default(),
        )
        .await?;
    relay.publishes(1).await?;

    let [message] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not one message")
    };
    assert_eq!(
        message.properties.content_type().as_ref().unwrap().as_str(),
        "application/vnd.masstransit+json"
    );
    assert_eq!(
        serde_json::from_str::<Value>(message.text())?,
        json!({
            "messageId": ID,
            "messageType": ["urn:message:Shop.Contracts:Placed"],
            "sentTime": "2026-03-04T05:06:07.5Z",
            "message": { "total": 10.5, "note": "<é>" },
        })
    );
    Ok(())
}

#[tokio::test]
async fn cap_gets_its_headers_and_the_bare_payload() -> Result<()> {
    let stack = stack_for("CAP", "").await?;
    stack
        .amqp
        .bind(QUEUE, "cap.default.router", "order.Placed")
        .await?;
    let message = the_message(&stack, ORDER, QUEUE).await?;
    let headers =
        ["cap-msg-id", "cap-msg-name", "cap-msg-type"].map(|name| message.header(name).unwrap());
    assert_eq!(headers, ["1", "order.Placed", "Placed"]);
    assert_eq!(message.text(), r#"{"total": 10.50, "note": "<é>"}"#);
    Ok(())
}
