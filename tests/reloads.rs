//! SIGHUP loads the config again, with no repeat, loss or disorder.

use std::time::Duration;

use postrider_testkit::{
    Expected, QUEUE, Relay, Result, Signal, Stack, Writers, eventually, http_get,
};

use crate::{ALWAYS_FULL, BILLING, CLEAN, stack, streams::URL};

/// Gives the relay this config, and waits until it counts one more reload with this result.
pub(crate) async fn reload(stack: &Stack, relay: &Relay, config: &str, result: &str) -> Result<()> {
    let series = format!("postrider_config_reloads_total{{result=\"{result}\"}}");
    let before = relay.metric(&series)?;
    stack.configure(config)?;
    relay.signal(Signal::SIGHUP)?;
    let counted = eventually(result, async || Ok(relay.metric(&series)? > before)).await;
    counted.map_err(|error| error.context(relay.log()))
}

#[tokio::test]
async fn routes_queues_contracts_tables_and_limits_change_under_load() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE TABLE second (LIKE outbox INCLUDING ALL)")
        .await?;
    stack.files.write("refused.json", "false")?;
    let routes = |version: usize| {
        let header = format!("headers = {{ config = {version} }}");
        format!("{URL}[[route]]\nstream = 'all'\ncontinue = true\n{header}\n[[route]]\n{header}\n")
    };
    stack.configure(&routes(0))?;
    let relay = stack.relay().await?;
    let writers = Writers::start(&stack.postgres_url, 3, Duration::from_millis(1));
    let additions = [
        "",
        BILLING,
        "\n[relay]\nwindow_events = 50",
        "\n[[outbox]]\n[[outbox]]\ntable = 'second'",
        "\n[[contract]]\ntype = 'Refused'\nschema = 'refused.json'",
    ];
    for version in 1..=additions.len() {
        relay.publishes(relay.published()? + 500).await?;
        let config = routes(version) + &additions[..version].concat();
        reload(&stack, &relay, &config, "success").await?;
    }
    writers.stop().await?;
    stack.caught_up().await?;

    let arrived = stack.amqp.drain(QUEUE).await?;
    assert_eq!(arrived.last().unwrap().header("config").unwrap(), "5");
    for messages in [arrived, stack.amqp.read_stream("all").await?] {
        assert_eq!(stack.expected("true").await?.audit(&messages), CLEAN);
    }
    assert!(stack.amqp.depth("billing").await? > 0);
    assert_eq!(relay.metric("postrider_window_limit_messages")?, 50.0);
    let metrics = http_get(relay.port, "/metrics")?.1;
    assert_eq!(metrics.matches("postrider_build_info{").count(), 1);

    let insert = "INSERT INTO second (type, payload) VALUES ('Refused', '{}'), ('Placed', '{}')";
    stack.sql.run(insert).await?;
    stack
        .sql
        .until("SELECT count(*) = 2 FROM postrider.dead_letters WHERE reason = 'contract'")
        .await?;
    stack.queue_holds(QUEUE, 1).await?;
    let query = "SELECT id::text, aggregate_id, payload FROM second WHERE type = 'Placed'";
    let mut expected = Expected::from_query(&stack.sql, query).await?;
    assert_eq!(expected.audit(&stack.amqp.drain(QUEUE).await?), CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_bad_config_is_refused_with_its_cause_and_the_old_one_stays() -> Result<()> {
    let stack = stack().await?;
    stack.configure("")?;
    let relay = stack.relay().await?;
    let hash = relay.status()?["config_hash"].take();
    let epoch = "SELECT epoch FROM postrider.checkpoints";
    let first_epoch = stack.sql.number(epoch).await?;
    let cases = [
        ("[[route]", "line 1"),
        ("[[route]]\nrouting_key = '{{ row.absent }}'", "absent"),
        ("[[outbox]]\ntable = 'nowhere'", "nowhere"),
        ("outbox = []", "leaves out"),
        ("[[outbox]]\ncolumns = { key = 'no_such' }", "no_such"),
        ("[postgres]\nslot = 'other'", "can't change `slot`"),
        (
            "[[route]]\nexchange = 'undeclared'\ndeclare = false",
            "undeclared",
        ),
    ];
    for (config, cause) in cases {
        reload(&stack, &relay, config, "failure").await?;
        assert!(relay.log().contains(cause), "{cause}: {}", relay.log());
    }
    stack.insert(10, 2).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(relay.status()?["config_hash"], hash);
    assert_eq!(stack.sql.number(epoch).await?, first_epoch);
    Ok(())
}

#[tokio::test]
async fn a_reload_frees_a_route_from_a_full_queue_and_reaches_a_standby() -> Result<()> {
    let stack = stack().await?;
    stack.amqp.declare_queue("full", &ALWAYS_FULL).await?;
    stack.amqp.bind("full", "audit", "#").await?;
    let routes = "[[route]]\ncontinue = true\n[[route]]\nexchange = 'audit'\n";
    stack.configure(routes)?;
    let leader = stack.relay().await?;
    let standby = stack.spawn()?;
    standby.reaches("standby").await?;
    stack.insert(3000, 10).await?;
    stack.queue_holds(QUEUE, 10).await?;

    let changed = format!("{routes}independent = true");
    for relay in [&standby, &leader] {
        reload(&stack, relay, &changed, "success").await?;
    }
    stack.queue_holds(QUEUE, 3000).await?;
    assert_eq!(stack.audit().await?, CLEAN);
    standby.terminate().await?;
    leader.terminate().await?;
    Ok(())
}
