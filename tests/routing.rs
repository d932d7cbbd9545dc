//! Routes, templates and the commands that try them.

use postrider_testkit::{Finished, QUEUE, RabbitMq, Result, Scratch};
use serde_json::{Value, json};

use crate::{BINARY, stack};

async fn offline(arguments: &[&str], config: &str, input: &str) -> Result<Finished> {
    let (scratch, mut command) = (Scratch::new()?, std::process::Command::new(BINARY));
    scratch.write("secret", "from a file\r\n")?;
    command
        .env_clear()
        .env("WORD", "a \"word\"")
        .args(arguments)
        .arg("--config")
        .arg(scratch.write("config.toml", config)?);
    Finished::run(command, input).await
}

async fn routed(config: &str, row: &str) -> Result<Value> {
    Ok(serde_json::from_str(
        &offline(&["route", "--json"], config, row).await?.stdout,
    )?)
}

#[tokio::test]
async fn route_reads_a_row_with_its_types_and_a_config_with_its_variables() -> Result<()> {
    let row =
        r#"{"id": 5, "Tenant": null, "ok": true, "price": 2.50, "payload": {"total": 10.50}}"#;
    let cases = [
        (
            r#"{{ {"sum": payload.total, "price": row.price, "who": row["Tenant"], "ok": row.ok} | tojson }}"#,
            r#"{"ok":true,"price":2.50,"sum":10.50,"who":null}"#,
        ),
        (
            "${WORD} ${file:secret} $${kept} ${{ id }}",
            "a \"word\" from a file ${kept} $5",
        ),
    ];
    for (template, wanted) in cases {
        assert_eq!(
            routed(&format!("[[route]]\nbody = '''{template}'''"), row).await?[0]["body"],
            wanted
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_mistake_in_a_route_fails_before_any_event() -> Result<()> {
    let mistakes = [
        ("routing_key = '{{ agregate }}'", "unknown name `agregate`"),
        (
            "properties = { user_id = '{{ key }}' }",
            "unknown field `user_id`",
        ),
        (
            "unroutable = 'Drop'",
            "expected one of `park`, `drop`, `hold`",
        ),
    ];
    for (line, phrase) in mistakes {
        offline(&["check", "--offline"], &format!("[[route]]\n{line}"), "")
            .await?
            .expect(78, &[phrase])?;
    }
    offline(&["check", "--offline"], "[route]\nname = 'a'", "")
        .await?
        .expect(78, &["[[double brackets]]"])?;
    let stack = stack().await?;
    stack.configure("[[route]]\nheaders = { tenant = '{{ row.tenant_idd }}' }")?;
    stack
        .cli(&["run"])
        .await?
        .expect(78, &["\"tenant_idd\", which no outbox table has"])
}

#[tokio::test]
async fn files_saved_with_crlf_or_a_byte_order_mark_work() -> Result<()> {
    let (config, rows) = (
        "[[route]]\nbody = '''\n{{ id }}\nsecond line'''\n",
        "{\"id\": 1, \"payload\": 1}\n\n{\"id\": 2, \"payload\": 1}\n",
    );
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let clean = routed(config, rows).await?;
    assert_eq!(
        (
            &clean[1]["body"],
            &routed(&windows(config), &windows(rows)).await?
        ),
        (&json!("2\nsecond line"), &clean)
    );
    Ok(())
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
    stack.sql.run(r#"INSERT INTO outbox (headers) VALUES ('{"CC": ["secret"], "BCC": "secret", "user_id": "root", "event-position": "0"}'), ('{"ttl": -1}'), ('{"ttl": 60000}')"#).await?;
    stack.once().await?;
    let [first, last] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not two messages")
    };
    assert_eq!(
        (
            first.header("CC"),
            first.properties.user_id(),
            first.header("event-position").unwrap().len()
        ),
        (None, &None, 29)
    );
    assert_eq!(
        (
            last.properties.expiration().as_ref().unwrap().as_str(),
            *last.properties.priority()
        ),
        ("60000", Some(3))
    );
    assert_eq!(
        (stack.amqp.depth("secret").await?, stack.letters().await?),
        (0, vec!["2:dead:template".to_owned()])
    );
    Ok(())
}

#[tokio::test]
async fn absent_exchanges_and_queues_are_declared_and_existing_ones_are_left_alone() -> Result<()> {
    let (stack, broker) = (stack().await?, RabbitMq::shared().await?);
    stack.configure("[[route]]\ncontinue = true\nexchange_type = 'fanout'\n[[route]]\nexchange = 'new'\nexchange_type = 'direct'
        [[queue]]\nname = 'billing'\nbindings = [{ exchange = 'new', routing_key = 'order.Placed' }]\n[[queue]]\nname = 'orders'")?;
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
    stack.sql.run(r#"CREATE TABLE "Outbox Messages" ("Id" int, "EventId" text, "Type" text, "Content" jsonb); INSERT INTO "Outbox Messages" VALUES (1, 'e1', 'A', '{}')"#).await?;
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
    let (stack, broker) = (
        crate::stack_with("max_replication_slots = 1\nmax_wal_senders = 0").await?,
        RabbitMq::shared().await?,
    );
    stack
        .sql
        .run("SELECT pg_create_physical_replication_slot('other')")
        .await?;
    stack.sql.run("CREATE PUBLICATION postrider").await?;
    let routes = "[[route]]\nname = 'all'\ncontinue = true\n[[route]]\nname = 'topic'\nexchange = 'amq.topic'\n[[route]]\nname = 'never'\nexchange = 'gone'\ndeclare = false";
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
