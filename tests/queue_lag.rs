//! The depth and consumers of the broker's queues, listed or not.

use postrider_testkit::{Amqp, Proxy, QUEUE, RabbitMq, Relay, Result, Stack, eventually, http_get};
use serde_json::json;

use crate::{BILLING, BINARY, CLEAN, stack};

fn with_api(port: u16, rest: &str) -> String {
    format!("[rabbitmq]\nmanagement_url = 'http://127.0.0.1:{port}'\n{rest}")
}

fn series(figure: &str, queue: &str, role: &str) -> String {
    format!(r#"postrider_queue_{figure}{{queue="{queue}",role="{role}"}}"#)
}

/// Waits until a series has a value, which may be NaN.
async fn shows(relay: &Relay, series: &str, wanted: f64) -> Result<()> {
    let has_value = async || Ok(relay.metric(series)?.to_string() == wanted.to_string());
    eventually(&format!("{series} = {wanted}"), has_value).await
}

#[tokio::test]
async fn every_bound_queue_is_measured_for_as_long_as_it_is_bound() -> Result<()> {
    let mut stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    let limited = [
        ("x-queue-type", "quorum"),
        ("x-overflow", "reject-publish"),
        ("x-max-length", "20"),
    ];
    stack.amqp.declare_queue("far", &limited).await?;
    stack.amqp.bind("far", "inner", "#").await?;
    let link = format!("bindings/{}/e/outbox/e/inner", stack.vhost);
    broker.manage("POST", &link, &json!({"routing_key": "#"}))?;
    stack
        .amqp
        .declare_queue("history", &[("x-queue-type", "stream")])
        .await?;
    stack.amqp.bind("history", "outbox", "#").await?;
    stack.amqp.declare_queue("unrelated", &[]).await?;
    stack.amqp.bind("unrelated", "other", "#").await?;
    stack.amqp_url = broker.add_user(&stack.vhost, ["^$", "^outbox$", "^$"])?;
    stack.configure(&with_api(broker.management_port, ""))?;
    let relay = stack.relay().await?;
    stack.insert(5, 5).await?;

    shows(&relay, &series("messages", QUEUE, "main"), 5.0).await?;
    shows(&relay, &series("consumers", QUEUE, "main"), 0.0).await?;
    shows(&relay, &series("fill_ratio", "far", "main"), 0.25).await?;
    let _consumers = [
        stack.amqp.subscribe(QUEUE, 1, false).await?,
        stack.amqp.subscribe("history", 1, true).await?,
    ];
    shows(&relay, &series("messages", QUEUE, "main"), 4.0).await?;
    shows(&relay, &series("consumers", QUEUE, "main"), 1.0).await?;
    shows(&relay, &series("consumers", "history", "stream"), 1.0).await?;
    broker.manage("DELETE", &format!("queues/{}/far", stack.vhost), &json!({}))?;
    eventually("the deleted queue's series to go", async || {
        Ok(!http_get(relay.port, "/metrics")?
            .1
            .contains(r#"queue="far""#))
    })
    .await?;
    assert!(!http_get(relay.port, "/metrics")?.1.contains("unrelated"));
    Ok(())
}

#[tokio::test]
async fn an_api_that_is_down_or_silent_gives_nan_and_delays_nothing() -> Result<()> {
    let stack = stack().await?;
    let api = Proxy::to(RabbitMq::shared().await?.management_port)?;
    stack.configure(&with_api(api.port, BILLING))?;
    let relay = stack.relay().await?;
    let unlisted = series("messages", QUEUE, "main");
    shows(&relay, &unlisted, 0.0).await?;

    api.set_down(true);
    shows(&relay, "postrider_management_up", 0.0).await?;
    stack.insert(5, 5).await?;
    shows(&relay, &series("messages", "billing", "main"), 5.0).await?;
    assert!(relay.metric(&unlisted)?.is_nan());
    api.set_down(false);
    shows(&relay, &unlisted, 5.0).await?;

    eventually("a reading that times out", async || {
        api.silence("");
        Ok(relay.status()?["problems"]
            .to_string()
            .contains("no answer"))
    })
    .await?;
    stack.insert(5, 5).await?;
    stack.caught_up().await?;
    assert!(relay.is("streaming")?);
    assert!(!relay.terminate().await?.contains(RabbitMq::PASSWORD));
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn another_brokers_queues_are_never_exported() -> Result<()> {
    let stack = stack().await?;
    let twin = RabbitMq::start(RabbitMq::WITH_STATISTICS).await?;
    twin.manage("PUT", &format!("vhosts/{}", stack.vhost), &json!({}))?;
    let amqp = Amqp::connect(&RabbitMq::url_at(twin.port, &stack.vhost)).await?;
    amqp.declare_queue("foreign", &[]).await?;
    amqp.bind("foreign", "outbox", "#").await?;
    stack.configure(&with_api(twin.management_port, ""))?;
    let relay = stack.relay().await?;
    stack.insert(5, 5).await?;
    eventually("a reading", async || {
        Ok(relay.status()?["management"] != "starting")
    })
    .await?;
    assert_eq!(relay.metric("postrider_management_up")?, 0.0);
    let status = relay.status()?;
    assert_eq!(status["queues"], json!([]));
    assert!(status["problems"].to_string().contains("another broker"));
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

/// These nodes collect no statistics, so the consumers come from AMQP.
#[tokio::test]
async fn a_quorum_queue_that_is_down_shows_nan_and_is_named() -> Result<()> {
    let mut nodes = RabbitMq::cluster(3, "").await?;
    let stack = Stack::start(BINARY, &nodes[0], "", &[]).await?;
    let far_node = Amqp::connect(&RabbitMq::url_at(nodes[2].port, &stack.vhost)).await?;
    let one_member = [
        ("x-queue-type", "quorum"),
        ("x-quorum-initial-group-size", "1"),
    ];
    far_node.declare_queue("billing", &one_member).await?;
    // With a route to the default exchange, the queues are read as a list.
    let by_name = "[[route]]\nwhen = \"type == 'Job'\"\nexchange = ''\n[[route]]";
    stack.configure(&with_api(
        nodes[0].management_port,
        &format!("{by_name}\n{BILLING}"),
    ))?;
    let relay = stack.relay().await?;
    stack.insert(5, 5).await?;
    let depth = series("messages", "billing", "main");
    shows(&relay, &depth, 5.0).await?;
    shows(&relay, &series("consumers", QUEUE, "main"), 0.0).await?;

    nodes[2].kill();
    eventually("the problem", async || {
        Ok(relay.status()?["problems"]
            .to_string()
            .contains(r#"\"billing\" is down"#))
    })
    .await?;
    assert!(relay.metric(&depth)?.is_nan());
    shows(&relay, &series("messages", QUEUE, "main"), 5.0).await
}
