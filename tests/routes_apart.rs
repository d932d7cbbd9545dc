//! Routes wait for each other on a key only if they may reach the same queue.

use postrider_testkit::{Proxy, QUEUE, RabbitMq, Result, Stack, eventually};

use crate::{ALWAYS_FULL, CLEAN, dead_letters::COLUMNS, spool::limit, stack};

const ROUTES: &str =
    "[[route]]\nname = 'audit'\nexchange = 'audit'\ncontinue = true\n[[route]]\nname = 'orders'\n";

/// The first route has a queue of its own, which is full.
async fn with_full_first_route(config: &str) -> Result<Stack> {
    let stack = stack().await?;
    stack.configure(config)?;
    stack.amqp.declare_queue("audit", &[]).await?;
    stack.amqp.bind("audit", "audit", "#").await?;
    limit(&stack, "audit", Some(50)).await?;
    Ok(stack)
}

async fn assert_first_route_catches_up(stack: &Stack) -> Result<()> {
    limit(stack, "audit", None).await?;
    stack.spool_holds(..1).await?;
    let arrived = stack.amqp.drain("audit").await?;
    let audit = stack.expected("true").await?.audit(&arrived);
    assert_eq!(audit.but_for_repeats(), CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_route_waits_for_another_until_it_is_made_independent() -> Result<()> {
    let stack = with_full_first_route(ROUTES).await?;
    let relay = stack.relay().await?;
    stack.insert(5000, 100).await?;
    stack.spool_holds(9900..).await?;
    assert_eq!(stack.amqp.depth(QUEUE).await?, 50);
    relay.terminate().await?;

    stack.configure(&format!("{ROUTES}independent = true"))?;
    let _relay = stack.spawn()?;
    stack.insert(5000, 100).await?;
    stack.queue_holds(QUEUE, 10_000).await?;
    assert_eq!(stack.audit().await?, CLEAN);
    stack.settled().await?;
    assert_first_route_catches_up(&stack).await
}

#[tokio::test]
async fn routes_are_apart_only_while_the_bindings_show_it() -> Result<()> {
    let api = Proxy::to(RabbitMq::shared().await?.management_port)?;
    let url = format!(
        "[rabbitmq]\nmanagement_url = 'http://127.0.0.1:{}'\n",
        api.port
    );
    let stack = with_full_first_route(&format!("{url}{ROUTES}")).await?;
    let relay = stack.relay().await?;
    stack.insert(10_000, 100).await?;
    stack.spool_holds(1..).await?;
    stack.queue_holds(QUEUE, 10_000).await?;
    assert_eq!(stack.audit().await?, CLEAN);

    let says =
        async |words: &str| eventually(words, async || Ok(relay.log().contains(words))).await;
    api.set_down(true);
    says("routes wait for each other again").await?;
    stack.insert(100, 100).await?;
    stack.spool_holds(9950 + 200..).await?;
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
    api.set_down(false);
    stack.queue_holds(QUEUE, 100).await?;
    assert_eq!(stack.audit_where("id > 10000").await?, CLEAN);

    // A queue that both routes reach joins them, also through another exchange.
    stack.amqp.declare_queue("both", &ALWAYS_FULL[..1]).await?;
    stack.amqp.bind("both", "outbox", "#").await?;
    stack.amqp.bind("both", "further", "#").await?;
    let binding = format!("bindings/{}/e/audit/e/further", stack.vhost);
    let everything = serde_json::json!({"routing_key": "#"});
    RabbitMq::shared()
        .await?
        .manage("POST", &binding, &everything)?;
    says(r#"[["audit", "orders"]]"#).await?;
    assert_first_route_catches_up(&stack).await
}

#[tokio::test]
async fn a_letter_holds_an_independent_route_only_if_it_may_be_owed_to_it() -> Result<()> {
    let stack = stack().await?;
    stack.amqp.declare_queue("audit", &[]).await?;
    stack.amqp.bind("audit", "audit", "#").await?;
    let first = "[[route]]\nexchange = 'audit'\nrouting_key = '{{ payload.kind }}'\ncontinue = true\n[[route]]\n";
    stack.configure(first)?;
    stack.setup().await?;
    let good = r#"'A', '{"kind": "a"}'"#;
    // The first event can't be read, and the second fails only the first route's template.
    let failing = format!("{COLUMNS} ('unreadable', {good}, '[1]'), ('narrow', 'A', '{{}}', NULL)");
    stack.sql.run(&failing).await?;
    stack.once().await?;

    stack.configure(&format!("{first}independent = true"))?;
    let later = format!("{COLUMNS} ('unreadable', {good}, NULL), ('narrow', {good}, NULL)");
    stack.sql.run(&later).await?;
    stack.once().await?;
    assert_eq!(stack.audit_where("aggregate_id = 'narrow'").await?, CLEAN);

    let letter = "SELECT min(id) FROM postrider.dead_letters";
    let letter = stack.sql.text(letter).await?;
    stack
        .cli(&["dlq", "edit", &letter, "--null", "headers"])
        .await?
        .ok()?;
    stack.cli(&["dlq", "replay", &letter]).await?.ok()?;
    stack.once().await?;
    assert_eq!(
        stack.audit_where("aggregate_id = 'unreadable'").await?,
        CLEAN
    );
    Ok(())
}
