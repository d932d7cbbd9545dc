//! A busy key sends without waiting for each confirm, where the broker shows that nothing can refuse it.

use std::time::Duration;

use futures_util::StreamExt;
use postrider_testkit::{Proxy, QUEUE, RabbitMq, Relay, Result, Stack, eventually};

use crate::{CLEAN, spool::limit, stack};

async fn with_api(url: &str) -> Result<Stack> {
    let stack = stack().await?;
    stack.configure(&format!("[rabbitmq]\nmanagement_url = '{url}'"))?;
    Ok(stack)
}

fn sent_in_bursts(relay: &Relay) -> Result<f64> {
    relay.metric("postrider_burst_messages_total")
}

#[tokio::test]
async fn a_burst_keeps_its_order_past_a_kill_and_stops_at_an_event_that_the_broker_rejects()
-> Result<()> {
    let stack = with_api(&RabbitMq::shared().await?.management_url()).await?;
    let relay = stack.relay().await?;
    stack.insert(20_000, 1).await?;
    eventually("a burst", async || Ok(sent_in_bursts(&relay)? > 1000.0)).await?;
    drop(relay);

    let too_large = "INSERT INTO outbox (aggregate_id, payload)
        SELECT 0, CASE n WHEN 2000 THEN repeat('x', 17 << 20) END FROM generate_series(1, 2500) n";
    stack.sql.run(too_large).await?;
    let config = std::fs::read_to_string(stack.files.path().join("postrider.toml"))?;
    stack.configure(&format!("{config}\n[relay]\nwindow_bytes = 100000000"))?;
    let relay = stack.relay().await?;
    stack
        .sql
        .until("SELECT count(*) = 501 FROM postrider.dead_letters")
        .await?;
    assert!(sent_in_bursts(&relay)? > 0.0);
    assert_eq!(
        stack.audit_where("id < 22000").await?.but_for_repeats(),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn a_limit_that_is_put_on_a_queue_just_before_a_burst_is_seen() -> Result<()> {
    let stack = with_api(&RabbitMq::shared().await?.management_url()).await?;
    let relay = stack.relay().await?;
    stack.insert(3000, 1).await?;
    relay.publishes(3000).await?;
    // The last reading is still fresh, and says that nothing can refuse.
    let before = sent_in_bursts(&relay)?;
    limit(&stack, QUEUE, Some(3020)).await?;
    stack.insert(1000, 1).await?;
    stack.queue_holds(QUEUE, 3020).await?;

    let mut expected = stack.expected("true").await?;
    let mut consumer = stack.amqp.subscribe(QUEUE, 10, false).await?;
    for _ in 0..4000 {
        let next = tokio::time::timeout(Duration::from_secs(60), consumer.next());
        let delivery = next.await?.unwrap()?;
        delivery.ack(Default::default()).await?;
        expected.see(
            delivery.properties.message_id().as_ref().unwrap().as_str(),
            &delivery.data,
        );
    }
    assert_eq!(expected.audit(&[]), CLEAN);
    assert!(before > 0.0);
    assert_eq!(sent_in_bursts(&relay)?, before);
    Ok(())
}

async fn assert_each_confirm_is_awaited(url: &str, stack: Stack) -> Result<()> {
    stack.configure(&format!("[rabbitmq]\nmanagement_url = '{url}'"))?;
    let relay = stack.relay().await?;
    stack.insert(3000, 1).await?;
    relay.publishes(3000).await?;
    assert_eq!(
        (sent_in_bursts(&relay)?, stack.audit().await?),
        (0.0, CLEAN)
    );
    Ok(())
}

#[tokio::test]
async fn there_is_no_burst_while_the_api_is_down_or_slow() -> Result<()> {
    let port = RabbitMq::shared().await?.management_port;
    let down = Proxy::to(port)?;
    down.set_down(true);
    let slow = Proxy::with_delay(port, Duration::from_millis(600))?;
    for api in [down, slow] {
        let url = format!("http://127.0.0.1:{}", api.port);
        assert_each_confirm_is_awaited(&url, stack().await?).await?;
    }
    Ok(())
}

#[tokio::test]
async fn there_is_no_burst_on_the_word_of_another_broker() -> Result<()> {
    let stack = stack().await?;
    let other = RabbitMq::start("").await?;
    // It looks the same as the relay's broker.
    let vhost = &stack.vhost;
    other.manage("PUT", &format!("vhosts/{vhost}"), &serde_json::json!({}))?;
    let twin = postrider_testkit::Amqp::connect(&RabbitMq::url_at(other.port, vhost)).await?;
    twin.declare_queue(QUEUE, &[]).await?;
    twin.bind(QUEUE, "outbox", "order.*").await?;
    assert_each_confirm_is_awaited(&other.management_url(), stack).await
}
