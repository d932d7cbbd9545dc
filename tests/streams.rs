//! Exactly once into streams. Every count is of stored messages, never of confirms.

use std::time::Duration;

use postrider_testkit::{
    Amqp, QUEUE, RabbitMq, Received, Result, Signal, Stack, Writers, eventually,
};
use serde_json::{Value, json};

use crate::{BINARY, CLEAN, stack};

pub(crate) const URL: &str = "[rabbitmq]\nstream_url = '${STREAM_URL}'\n";

pub(crate) fn has_super_streams(broker: &RabbitMq) -> Result<bool> {
    let overview: Value = serde_json::from_str(&broker.manage("GET", "overview", &Value::Null)?)?;
    let numbers = overview["rabbitmq_version"]
        .as_str()
        .unwrap()
        .split('.')
        .take(2)
        .map(str::parse);
    Ok(numbers.collect::<Result<Vec<u32>, _>>()? >= vec![3, 13])
}

fn in_commit_order(messages: &[Received]) -> bool {
    messages
        .iter()
        .map(|message| message.header("event-position"))
        .is_sorted()
}

#[tokio::test]
async fn fifty_kills_with_takeovers_and_broker_restarts_store_each_event_once_in_order()
-> Result<()> {
    let mut broker = RabbitMq::start("").await?;
    let mut random = fastrand::Rng::with_seed(5);
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    let (second, partitions) = if has_super_streams(&broker)? {
        ("super_stream = 'parts'", 3)
    } else {
        ("stream = 'parts-0'", 1)
    };
    stack.configure(&format!(
        "{URL}[[route]]\nstream = 'all'\ncontinue = true\n[[route]]\n{second}"
    ))?;
    stack.setup().await?;
    let writers = Writers::start(&stack.postgres_url, 1, Duration::from_millis(10));
    let mut standby = None;
    for round in 0..50 {
        stack
            .insert(if round % 10 == 0 { 10_000 } else { 300 }, 500)
            .await?;
        let relay = standby.take().map_or_else(|| stack.spawn(), Ok)?;
        relay.publishes(random.u64(1..600)).await?;
        standby = (round % 5 == 0).then(|| stack.spawn()).transpose()?;
        if round % 20 == 10 {
            broker.kill();
            broker.resume().await?;
            relay.publishes(relay.published()? + 100).await?;
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..40))).await;
    }
    writers.stop().await?;
    stack.once().await?;

    stack.amqp = Amqp::connect(&stack.amqp_url).await?;
    let all = stack.amqp.read_stream("all").await?;
    assert!(in_commit_order(&all));
    assert_eq!(stack.expected("true").await?.audit(&all), CLEAN);
    let mut expected = stack.expected("true").await?;
    for partition in 0..partitions {
        let stored = stack
            .amqp
            .read_stream(&format!("parts-{partition}"))
            .await?;
        assert!(in_commit_order(&stored) && !stored.is_empty());
        expected.audit(&stored);
    }
    assert_eq!(expected.audit(&[]), CLEAN);
    Ok(())
}

#[tokio::test]
async fn super_streams_partition_as_rabbitmqs_own_clients_do() -> Result<()> {
    let stack = stack().await?;
    stack.configure(&format!(
        "{URL}[[route]]\nsuper_stream = 'invoices'\npartitions = 7"
    ))?;
    stack.setup().await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_id) SELECT unnest('{hello,brave,new,world}'::text[])")
        .await?;
    if !has_super_streams(RabbitMq::shared().await?)? {
        return stack
            .cli(&["run", "--once"])
            .await?
            .expect(78, &["3.13 or later"]);
    }
    stack.once().await?;
    let mut placed = Vec::new();
    for partition in 0..7 {
        placed.extend(
            stack
                .amqp
                .read_stream(&format!("invoices-{partition}"))
                .await?
                .iter()
                .map(|message| (message.header("event-key").unwrap(), partition)),
        );
    }
    placed.sort();
    // MurmurHash3 with the seed 104729, modulo 7.
    assert_eq!(
        placed,
        [("brave", 6), ("hello", 5), ("new", 5), ("world", 3)]
            .map(|(key, partition)| (key.to_owned(), partition))
    );
    Ok(())
}

/// Sends a backlog, and then takes the checkpoint and the slot back to before it, as a crash can leave them.
pub(crate) async fn send_and_forget(stack: &Stack) -> Result<()> {
    stack
        .sql
        .run("DROP TABLE IF EXISTS before; CREATE TABLE before AS TABLE postrider.checkpoints")
        .await?;
    stack
        .sql
        .run("SELECT pg_copy_logical_replication_slot('postrider', 'before')")
        .await?;
    stack.once().await?;
    stack
        .sql
        .run(
            "SELECT pg_drop_replication_slot('postrider');
            SELECT pg_copy_logical_replication_slot('before', 'postrider');
            SELECT pg_drop_replication_slot('before')",
        )
        .await?;
    stack
        .sql
        .run("DELETE FROM postrider.checkpoints; INSERT INTO postrider.checkpoints TABLE before")
        .await
}

#[tokio::test]
async fn crashes_of_postgres_under_load_repeat_nothing() -> Result<()> {
    let mut stack = stack().await?;
    stack.configure(&format!("{URL}[[route]]\nstream = 'all'"))?;
    let relay = stack.relay().await?;
    let writers = Writers::start(&stack.postgres_url, 2, Duration::from_millis(2));
    for _ in 0..3 {
        relay.publishes(relay.published()? + 500).await?;
        stack.postgres.stop(Signal::SIGQUIT, 30).await?;
        stack.postgres.resume().await?;
    }
    writers.stop().await?;
    stack.sql = stack.postgres.connect().await?;
    stack.caught_up().await?;
    assert_eq!(
        stack
            .expected("true")
            .await?
            .audit(&stack.amqp.read_stream("all").await?),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn a_message_too_large_for_a_frame_is_a_dead_letter_only_for_the_stream() -> Result<()> {
    let stack = stack().await?;
    stack.configure(&format!(
        "{URL}[[route]]\nstream = 'all'\ncontinue = true\n[[route]]"
    ))?;
    stack.setup().await?;
    let sizes = "(1, 1047000), (2, 1 << 20), (2, 1), (3, 600000), (3, 600000)";
    stack
        .sql
        .run(&format!(
            "INSERT INTO outbox (aggregate_id, payload) SELECT key, repeat('x', size)
            FROM (VALUES {sizes}) v(key, size)"
        ))
        .await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(stack.letters().await?, ["2:dead:too_large", "3:held:held"]);
    assert_eq!(
        stack
            .expected("aggregate_id <> '2'")
            .await?
            .audit(&stack.amqp.read_stream("all").await?),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn a_stream_outlasts_the_loss_of_its_leaders_node() -> Result<()> {
    let mut nodes = RabbitMq::cluster(3, "").await?;
    let mut stack = Stack::start(BINARY, &nodes[0], "", &[]).await?;
    // The stream's leader is where it is declared, and the relay is told only of the other two nodes.
    stack
        .amqp
        .declare_queue("all", &[("x-queue-type", "stream")])
        .await?;
    stack.configure(&format!(
        "[rabbitmq]\nstream_url = {:?}\n[[route]]\nstream = 'all'",
        [1, 2].map(|n| nodes[n].stream_url(&stack.vhost))
    ))?;
    let relay = stack.relay().await?;
    crate::outages::lose_first_node_under_load(&mut stack, &mut nodes, &relay).await?;
    eventually("the stream", async || {
        Ok(stack
            .expected("true")
            .await?
            .audit(&stack.amqp.read_stream("all").await?)
            == CLEAN)
    })
    .await
}

#[tokio::test]
async fn consumers_of_either_protocol_read_what_the_exchange_route_delivers() -> Result<()> {
    let stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    let mut random = fastrand::Rng::with_seed(7);
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    stack
        .sql
        .run(
            "DROP TABLE outbox;
            CREATE TABLE outbox (id text, aggregate_id text, type text, correlation_id text,
            headers json, payload bytea)",
        )
        .await?;
    let properties = "properties = { content_encoding = 'identity', priority = 4, \
        reply_to = 'replies', expiration = 600000 }";
    stack.configure(&format!(
        "{URL}[[route]]\nstream = 'all'\ncontinue = true\n{properties}\n[[route]]\n{properties}"
    ))?;
    stack.setup().await?;
    let insert = stack
        .sql
        .prepare("INSERT INTO outbox VALUES ($1, $2, $3, $4, $5, $6)")
        .await?;
    // Every length around the encoders' one-byte limits comes up, alone and in sums.
    for n in 0..1500_usize {
        let mut text = |bytes: usize| {
            let letters = std::iter::repeat_with(|| random.choice(['a', '"', 'é', '😀']).unwrap());
            let start: String = letters.take(bytes / 8).collect();
            format!("{start}{}", "x".repeat(bytes - start.len()))
        };
        let id = text(1 + n % 255);
        let kind = text(n * 7 % 256);
        let correlation = text(n * 3 % 256);
        let key = text(n % 300);
        let integers = [n as i64 % 300 - 150, i64::MIN, i64::MAX, 1 << (n % 63)];
        let mut headers = json!({
            "integer": integers[n % 4],
            "small": integers[0],
            "flag": n % 2 == 0,
            "text": text(n % 280),
        });
        headers[text(1 + n % 255)] = json!([1.5]);
        let headers = if n % 3 == 0 { json!({}) } else { headers };
        let body: Vec<u8> = std::iter::repeat_with(|| random.u8(..))
            .take(if n % 100 == 99 { n * 100 } else { n % 300 })
            .collect();
        let optional = |text, every| (n % every != 0).then_some(text);
        stack
            .sql
            .execute(
                &insert,
                &[
                    &id,
                    &optional(key, 11),
                    &optional(kind, 5),
                    &optional(correlation, 2),
                    &headers,
                    &body,
                ],
            )
            .await?;
    }
    stack.once().await?;

    let queued = stack.amqp.drain(QUEUE).await?;
    let streamed = stack.amqp.read_stream("all").await?;
    let native = broker.read_stream(&stack.vhost, "all", 1500)?;
    let mut queued: Vec<_> = queued
        .into_iter()
        .map(|message| (message.header("event-position"), message))
        .collect();
    queued.sort_by(|one, other| one.0.cmp(&other.0));
    assert_eq!(queued.len(), 1500);
    assert_eq!(streamed.len(), 1500);
    for (((_, queued), streamed), native) in queued.iter().zip(&streamed).zip(&native) {
        let own_headers = streamed
            .properties
            .headers()
            .iter()
            .flat_map(|headers| headers.inner())
            .filter(|(name, _)| !name.as_str().starts_with("x-"));
        let own_headers: std::collections::BTreeMap<_, _> = own_headers
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        assert_eq!(
            &streamed.properties.clone().with_headers(own_headers.into()),
            &queued.properties
        );
        assert_eq!(&streamed.body, &queued.body);
        let routing_key = streamed
            .header("x-routing-key")
            .unwrap_or(streamed.routing_key.clone());
        assert_eq!(&*routing_key, &*queued.routing_key);
        assert_eq!(&*native.id, queued.id());
        assert_eq!(&native.body, &queued.body);
        assert!(
            native
                .headers
                .iter()
                .all(|(name, value)| name.starts_with("x-")
                    || queued.header(name).as_ref() == Some(value))
                && native.headers.len() >= 2
        );
    }
    Ok(())
}
