//! Each committed insert arrives, byte for byte, and nothing else does.

use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use postrider_testkit::{
    Expected, QUEUE, RabbitMq, Received, Result, Stack, Writers, http_get, within,
};

use crate::{ALWAYS_FULL, BINARY, CLEAN, stack};

#[tokio::test]
async fn a_first_run_without_config_sends_the_documented_message() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run(
            "ALTER TABLE outbox ALTER payload TYPE json USING NULL, ADD correlation_id text,
            ADD causation_id text,
            ADD traceparent text, ADD version int, ADD created_at timestamptz",
        )
        .await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(
            r#"INSERT INTO outbox VALUES (7, 'order', '42', 'Placed', '{"total":  9.50}',
            '{"tenant": "é", "n": 3, "on": true}',
            NULL, 'talk-1', 'event-6', '00-ab-cd-01', 2, '2020-01-01 01:00+01')"#,
        )
        .await?;
    relay.publishes(1).await?;

    let [message] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not one message")
    };
    assert_eq!(&*message.exchange, "outbox");
    assert_eq!(&*message.routing_key, "order.Placed");
    assert_eq!(message.id(), "7");
    assert_eq!(message.text(), r#"{"total":  9.50}"#);
    let given = &message.properties;
    let texts = [given.kind(), given.content_type(), given.correlation_id()]
        .map(|text| text.as_ref().unwrap().as_str());
    assert_eq!(texts, ["Placed", "application/json", "talk-1"]);
    assert_eq!(*given.delivery_mode(), Some(2));
    assert_eq!(*given.timestamp(), Some(1_577_836_800));
    assert!(
        given
            .app_id()
            .as_ref()
            .unwrap()
            .as_str()
            .starts_with("postgres/public.outbox@")
    );
    let headers = [
        "event-key",
        "event-version",
        "causation-id",
        "traceparent",
        "tenant",
        "n",
        "on",
    ]
    .map(|name| message.header(name).unwrap());
    assert_eq!(
        headers,
        ["42", "2", "event-6", "00-ab-cd-01", "é", "3", "true"]
    );
    assert_eq!(message.header("event-position").unwrap().len(), 29);

    assert_eq!(
        [
            http_get(relay.port, "/livez")?.0,
            http_get(relay.port, "/readyz")?.0
        ],
        [200, 200]
    );
    assert_eq!(
        relay.metric(r#"postrider_events_published_total{route="default"}"#)?,
        1.0
    );
    assert_eq!(
        stack.cli(&["status", "--json"]).await?.json()?["state"],
        "streaming"
    );
    Ok(())
}

#[tokio::test]
async fn every_way_to_commit_arrives_and_no_way_to_roll_back_does() -> Result<()> {
    let stack = stack().await?;
    // The ledger outlives deletes, and rolls back with the outbox.
    stack
        .sql
        .run(
            "CREATE TABLE ledger (id bigint, key text, payload text);
            ALTER TABLE outbox DROP CONSTRAINT outbox_pkey;
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO ledger VALUES (NEW.id, NEW.aggregate_id, NEW.payload); RETURN NEW; END';
            CREATE TRIGGER note BEFORE INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION note()",
        )
        .await?;
    let relay = stack.relay().await?;
    let writers = Writers::start(&stack.postgres_url, 4, Duration::from_millis(2));
    let insert = |payload: &str| {
        format!("INSERT INTO outbox (aggregate_id, payload) VALUES ('a', {payload})")
    };
    let steps = [
        format!("BEGIN; {}; ROLLBACK", insert("'rolled back'")),
        format!(
            "BEGIN; {}; SAVEPOINT s; {}; ROLLBACK TO s; SAVEPOINT t; {}; RELEASE t; COMMIT",
            insert("'kept'"),
            insert("'undone'"),
            insert("'released'")
        ),
        format!(
            "BEGIN; {}; DELETE FROM outbox WHERE payload = 'fleeting'; COMMIT",
            insert("'fleeting'")
        ),
        insert("(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 32768) n)"),
        insert("repeat('é\\\"\n', 250000)"),
        format!("{}; {}", insert("NULL"), insert("''")),
        format!(
            "ALTER TABLE outbox ADD extra int DEFAULT 5; {}",
            insert("'after add'")
        ),
        format!(
            "BEGIN; {}; ALTER TABLE outbox DROP headers; {}; COMMIT",
            insert("'before drop'"),
            insert("'after drop'")
        ),
        "UPDATE outbox SET published_at = now() WHERE aggregate_id = 'a';
        DELETE FROM outbox WHERE aggregate_id = 'a'"
            .into(),
    ];
    for step in steps {
        stack.sql.run(&step).await?;
        relay.publishes(relay.published()? + 50).await?;
    }
    let mut copy = std::pin::pin!(
        stack
            .sql
            .copy_in("COPY outbox (aggregate_id, payload) FROM STDIN")
            .await?
    );
    copy.send(std::io::Cursor::new(
        (0..3000)
            .map(|n| format!("c{}\tcopied {n}\n", n % 40))
            .collect::<String>(),
    ))
    .await?;
    copy.finish().await?;
    writers.stop().await?;
    stack.caught_up().await?;

    let mut expected = Expected::from_query(
        &stack.sql,
        "SELECT id::text, key, payload FROM ledger ORDER BY ledger.id",
    )
    .await?;
    assert_eq!(expected.audit(&stack.amqp.drain(QUEUE).await?), CLEAN);
    assert_eq!(relay.published()?, expected.count() as u64);
    Ok(())
}

#[tokio::test]
async fn order_is_that_of_commits_and_not_of_inserts() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let slow = stack.postgres.connect().await?;
    slow.run("BEGIN; INSERT INTO outbox (aggregate_id) VALUES ('a')")
        .await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_id) VALUES ('a')")
        .await?;
    slow.run("COMMIT").await?;
    stack.once().await?;
    let messages = stack.amqp.drain(QUEUE).await?;
    assert_eq!(
        messages.iter().map(Received::id).collect::<Vec<_>>(),
        ["2", "1"]
    );
    assert!(
        messages
            .iter()
            .map(|message| message.header("event-position"))
            .is_sorted()
    );
    Ok(())
}

async fn full_queue_keeps_order(kind: &str) -> Result<()> {
    let arguments = [
        ("x-queue-type", kind),
        ("x-max-length", "5"),
        ("x-overflow", "reject-publish"),
    ];
    let stack = Stack::start(BINARY, RabbitMq::shared().await?, "", &arguments).await?;
    let relay = stack.relay().await?;
    stack.insert(400, 20).await?;
    assert!(relay.reaches("blocked").await?.contains("queue is full"));

    let mut expected = stack.expected("true").await?;
    let mut consumer = stack.amqp.subscribe(QUEUE, 1, false).await?;
    while expected.audit(&[]).lost > 0 {
        let delivery = tokio::time::timeout(Duration::from_secs(60), consumer.next())
            .await?
            .unwrap()?;
        tokio::time::sleep(Duration::from_millis(2)).await;
        delivery.ack(Default::default()).await?;
        expected.audit(&[delivery.into()]);
    }
    assert_eq!(expected.audit(&[]), CLEAN, "{kind}");
    assert!(relay.metric("postrider_nacks_total")? > 20.0 && stack.letters().await?.is_empty());
    relay.reaches("streaming").await?;
    Ok(())
}

#[tokio::test]
async fn a_full_classic_queue_with_a_slow_consumer_keeps_each_keys_order() -> Result<()> {
    full_queue_keeps_order("classic").await
}

#[tokio::test]
async fn a_full_quorum_queue_with_a_slow_consumer_keeps_each_keys_order() -> Result<()> {
    full_queue_keeps_order("quorum").await
}

#[tokio::test]
async fn a_slow_consumer_of_a_bounded_queue_causes_few_repeats_in_a_sibling_queue() -> Result<()> {
    const EVENTS: usize = 6000;
    let stack = stack().await?;
    let bounded = [("x-max-length", "100"), ("x-overflow", "reject-publish")];
    stack.amqp.declare_queue("slow", &bounded).await?;
    stack.amqp.bind("slow", "outbox", "#").await?;
    let relay = stack.relay().await?;
    stack.insert(EVENTS, EVENTS).await?;

    let mut consumer = stack.amqp.subscribe("slow", 10, false).await?;
    for _ in 0..EVENTS {
        let next = tokio::time::timeout(Duration::from_secs(60), consumer.next());
        let delivery = next.await?.unwrap()?;
        tokio::time::sleep(Duration::from_millis(1)).await;
        delivery.ack(Default::default()).await?;
    }
    relay.terminate().await?;
    let sibling = stack.audit_where("true").await?;
    assert_eq!((sibling.lost, sibling.out_of_order), (0, 0));
    assert!(sibling.repeated < EVENTS, "{sibling:?}");
    Ok(())
}

#[tokio::test]
async fn an_idle_slot_follows_another_databases_wal_and_the_relay_stays_quiet() -> Result<()> {
    let stack = stack().await?;
    let _relay = stack.relay().await?;
    stack.sql.run("CREATE DATABASE busy").await?;
    let busy =
        postrider_testkit::Sql::connect(&format!("{}?dbname=busy", stack.postgres_url)).await?;
    busy.run("CREATE TABLE noise AS SELECT generate_series(1, 200000)")
        .await?;
    let written = stack.sql.text("SELECT pg_current_wal_lsn()").await?;
    let follows = format!("SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots");
    within(30, "the slot to follow", async || {
        Ok(stack.sql.text(&follows).await? == "t")
    })
    .await?;

    // Each save makes WAL and so a keepalive. Unchecked, that would be thousands of saves a second.
    stack
        .sql
        .run(
            "CREATE SEQUENCE saves;
            CREATE FUNCTION count_save() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM nextval(''saves''); RETURN NEW; END';
            CREATE TRIGGER count_save BEFORE UPDATE ON postrider.checkpoints
            FOR EACH ROW EXECUTE FUNCTION count_save()",
        )
        .await?;
    tokio::time::sleep(Duration::from_secs(5)).await;
    assert!(stack.sql.number("SELECT nextval('saves') - 1").await? <= 2);
    Ok(())
}

#[tokio::test]
async fn a_queue_that_stays_full_does_not_flood_the_others_with_repeats() -> Result<()> {
    let stack = stack().await?;
    stack.amqp.declare_queue("full", &ALWAYS_FULL).await?;
    stack.amqp.bind("full", "outbox", "#").await?;
    let relay = stack.relay().await?;
    stack.insert(1000, 1000).await?;
    relay.reaches("blocked").await?;
    stack
        .amqp
        .channel()
        .await?
        .queue_delete("full".into(), Default::default())
        .await?;
    stack.caught_up().await?;
    // One try of each that was under way, and then ten a second in all.
    let audit = stack.audit().await?;
    assert!(
        audit.but_for_repeats() == CLEAN && audit.repeated < 6000,
        "{audit:?}"
    );
    Ok(())
}
