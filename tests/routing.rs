//! Routes, templates and the commands that try them.

use postrider_testkit::{QUEUE, RabbitMq, Result};
use serde_json::Value;

use crate::stack;

#[tokio::test]
async fn a_route_that_names_no_tables_column_fails_before_any_event() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[[route]]\nheaders = { tenant = '{{ row.tenant_idd }}' }")?;
    stack
        .cli(&["run"])
        .await?
        .expect(78, &["\"tenant_idd\", which no outbox table has"])
}

#[tokio::test]
async fn row_data_adds_no_route_and_closes_no_channel() -> Result<()> {
    let stack = stack().await?;
    stack.amqp.declare_queue("secret", &[]).await?;
    stack.amqp.bind("secret", "outbox", "secret").await?;
    stack.configure(
        "[[route]]\nproperties = { expiration = '{{ headers.ttl | default(\"\") }}', priority = 3 }",
    )?;
    stack.setup().await?;
    stack
        .sql
        .run(
            r#"INSERT INTO outbox (headers)
            VALUES ('{"CC": ["secret"], "BCC": "secret", "user_id": "root", "event-position": "0"}'),
            ('{"ttl": -1}'),
            ('{"ttl": 60000}')"#,
        )
        .await?;
    stack.once().await?;
    let [first, last] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not two messages")
    };
    assert_eq!(first.header("CC"), None);
    assert_eq!(first.properties.user_id(), &None);
    assert_eq!(first.header("event-position").unwrap().len(), 29);
    assert_eq!(
        last.properties.expiration().as_ref().unwrap().as_str(),
        "60000"
    );
    assert_eq!(*last.properties.priority(), Some(3));
    assert_eq!(stack.amqp.depth("secret").await?, 0);
    assert_eq!(stack.letters().await?, ["2:dead:template"]);
    Ok(())
}

#[tokio::test]
async fn absent_exchanges_and_queues_are_declared_and_existing_ones_are_left_alone() -> Result<()> {
    let stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    stack.configure(
        "[[route]]\n\
         continue = true\n\
         exchange_type = 'fanout'\n\
         [[route]]\n\
         exchange = 'new'\n\
         exchange_type = 'direct'\n\
         [[queue]]\n\
         name = 'billing'\n\
         bindings = [{ exchange = 'new', routing_key = 'order.Placed' }]\n\
         [[queue]]\n\
         name = 'orders'",
    )?;
    stack.setup().await?;
    stack.insert(1, 1).await?;
    stack.once().await?;
    let declared: Value = serde_json::from_str(&broker.manage(
        "GET",
        &format!("definitions/{}", stack.vhost),
        &Value::Null,
    )?)?;
    let find = |kind: &str, name: &str| {
        declared[kind]
            .as_array()
            .unwrap()
            .iter()
            .find(|object| object["name"] == name)
            .unwrap()
    };
    assert_eq!(
        [
            &find("exchanges", "outbox")["type"],
            &find("exchanges", "new")["type"]
        ],
        ["topic", "direct"]
    );
    assert_eq!(
        find("queues", "billing")["arguments"]["x-queue-type"],
        "quorum"
    );
    assert_ne!(
        find("queues", "orders")["arguments"]["x-queue-type"],
        "quorum"
    );

    let rejected =
        futures_util::StreamExt::next(&mut stack.amqp.subscribe("billing", 1, false).await?)
            .await
            .unwrap()?;
    rejected.reject(Default::default()).await?;
    postrider_testkit::eventually("the rejected message", async || {
        Ok(stack.amqp.depth("billing.dlq").await? == 1)
    })
    .await
}

#[tokio::test]
async fn init_writes_a_config_that_check_and_route_accept() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run(
            r#"CREATE TABLE "Outbox Messages" ("Id" int, "EventId" text, "Type" text,
            "Content" jsonb);
            INSERT INTO "Outbox Messages" VALUES (1, 'e1', 'A', '{}')"#,
        )
        .await?;
    let config = stack
        .cli(&["init", "--table", "Outbox Messages"])
        .await?
        .ok()?;
    assert!(
        config.contains(r#"columns = { id = "EventId", payload = "Content" }"#)
            && !config.contains("s3cret"),
        "{config}"
    );
    stack.configure(&config)?;
    stack.cli(&["check"]).await?.ok()?;
    assert_eq!(
        stack
            .cli(&["route", "--sample", "5", "--json"])
            .await?
            .json()?[0]["properties"]["message_id"],
        "e1"
    );
    Ok(())
}

#[tokio::test]
async fn check_finds_what_breaks_in_production_and_gives_each_fix() -> Result<()> {
    let stack = crate::stack_with("max_replication_slots = 1\nmax_wal_senders = 0").await?;
    let broker = RabbitMq::shared().await?;
    stack
        .sql
        .run("SELECT pg_create_physical_replication_slot('other')")
        .await?;
    stack.sql.run("CREATE PUBLICATION postrider").await?;
    let routes = "[[route]]\n\
        name = 'all'\n\
        continue = true\n\
        [[route]]\n\
        name = 'topic'\n\
        exchange = 'amq.topic'\n\
        [[route]]\n\
        name = 'never'\n\
        exchange = 'gone'\n\
        declare = false";
    stack.configure(&format!(
        "[rabbitmq]\nmanagement_url = 'http://127.0.0.1:{}'\n{routes}",
        broker.management_port
    ))?;
    let phrases = [
        "ALTER SYSTEM SET max_replication_slots = 5",
        "ALTER SYSTEM SET max_wal_senders = 4",
        "ALTER PUBLICATION \"postrider\" ADD TABLE public.outbox",
        "ALTER SYSTEM SET max_slot_wal_keep_size",
        "failover",
        "\"outbox\" has a binding",
        "nothing is bound to \"amq.topic\"",
        "exchange \"gone\" does not exist",
        "route \"never\" is shadowed",
    ];
    stack.cli(&["check"]).await?.expect(78, &phrases)
}
