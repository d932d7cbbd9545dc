//! Servers that go away, go silent, push back or fail over.

use std::time::Duration;

use postrider_testkit::{
    Amqp, Postgres, Proxy, RabbitMq, Result, Signal, Stack, Writers, eventually, http_get, within,
};

use crate::{BINARY, CLEAN, stack, stack_with};

/// A stack whose commands reach each server through a proxy.
struct Proxied {
    stack: Stack,
    database: Proxy,
    broker: Proxy,
}

async fn proxied() -> Result<Proxied> {
    let mut stack = stack().await?;
    let database = Proxy::to(stack.postgres.port)?;
    let broker = Proxy::to(RabbitMq::shared().await?.port)?;
    stack.postgres_url = Postgres::url_at(database.port);
    stack.amqp_url = RabbitMq::url_at(broker.port, &stack.vhost);
    Ok(Proxied {
        stack,
        database,
        broker,
    })
}

#[tokio::test]
async fn outages_of_either_server_are_outlasted_and_make_no_dead_letters() -> Result<()> {
    let Proxied {
        stack,
        database,
        broker,
    } = proxied().await?;
    stack.configure("[relay]\nmax_attempts = 1")?;
    stack.setup().await?;
    let writers = Writers::start(&stack.postgres.url(), 2, Duration::from_millis(5));
    database.set_down(true);
    broker.set_down(true);
    let relay = stack.spawn()?;
    eventually("a complaint", async || {
        Ok(relay.status()?["reason"].is_string())
    })
    .await?;
    database.set_down(false);
    broker.set_down(false);
    for proxy in [&broker, &database].repeat(3) {
        relay.publishes(relay.published()? + 200).await?;
        proxy.set_down(true);
        relay.reaches("reconnecting").await?;
        assert_eq!(
            [
                http_get(relay.port, "/livez")?.0,
                http_get(relay.port, "/readyz")?.0
            ],
            [200, 503]
        );
        assert!(relay.metric("postrider_oldest_unsettled_seconds")? > 0.0);
        proxy.set_down(false);
        relay.reaches("streaming").await?;
    }
    writers.stop().await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    assert_eq!(stack.letters().await?.len(), 0);
    for server in ["postgres", "rabbitmq"] {
        assert!(
            relay.metric(&format!(
                "postrider_reconnects_total{{server=\"{server}\"}}"
            ))? >= 3.0
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_connection_that_goes_silent_is_replaced_within_30_s() -> Result<()> {
    let scenario = async |side: &str, marker: &str, events: usize| {
        let Proxied {
            stack,
            database,
            broker,
        } = proxied().await?;
        let relay = stack.relay().await?;
        stack.caught_up().await?;
        let proxy = if side == "postgres" {
            &database
        } else {
            &broker
        };
        proxy.silence(marker);
        if events > 0 {
            stack.insert(events, 10).await?;
        }
        let reconnects = format!("postrider_reconnects_total{{server=\"{side}\"}}");
        within(
            30,
            &format!("a new {side} {marker} connection"),
            async || Ok(relay.metric(&reconnects)? > 0.0 && relay.is("streaming")?),
        )
        .await?;
        stack.caught_up().await?;
        assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
        Result::<()>::Ok(())
    };
    // Each scenario mostly waits, so they run side by side.
    tokio::try_join!(
        scenario("postgres", "", 100),
        scenario("postgres", "replication", 0),
        scenario("rabbitmq", "", 100),
        scenario("rabbitmq", "", 0)
    )?;
    Ok(())
}

#[tokio::test]
async fn sigterm_ends_the_relay_within_10_s_when_neither_server_answers() -> Result<()> {
    let Proxied {
        stack,
        database,
        broker,
    } = proxied().await?;
    let relay = stack.relay().await?;
    broker.silence("");
    stack.insert(100, 10).await?;
    eventually("unconfirmed messages", async || {
        Ok(relay.metric("postrider_unconfirmed_messages")? > 0.0)
    })
    .await?;
    database.silence("");
    relay.terminate().await?;
    database.cut();
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn an_alarm_shows_as_blocked_on_one_connection_and_holds_up_no_shutdown() -> Result<()> {
    let broker = RabbitMq::start("").await?;
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    let proxy = Proxy::to(broker.port)?;
    stack.amqp_url = RabbitMq::url_at(proxy.port, &stack.vhost);
    let relay = stack.relay().await?;
    let walsender = "SELECT active_pid FROM pg_replication_slots";
    let before = (proxy.connections(), stack.sql.text(walsender).await?);
    broker.set_alarm(true)?;
    stack.insert(40_000, 10_000).await?;
    assert!(relay.reaches("blocked").await?.contains("alarm"));

    // Past wal_sender_timeout, the heartbeat's timeout and the deadline for confirms.
    tokio::time::sleep(Duration::from_secs(25)).await;
    assert!(
        relay.is("blocked")? && relay.metric("postrider_oldest_unsettled_seconds")? > 25.0,
        "{}",
        relay.log()
    );
    stack.spool_holds(40_000..).await?;
    assert_eq!(
        (proxy.connections(), stack.sql.text(walsender).await?),
        before
    );

    stack.postgres.stop(Signal::SIGINT, 5).await?;
    stack.postgres.resume().await?;
    stack.sql = stack.postgres.connect().await?;
    relay.reaches("blocked").await?;
    relay.terminate().await?;
    let relay = stack.spawn()?;
    relay.reaches("blocked").await?;
    broker.set_alarm(false)?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    assert_eq!(stack.letters().await?.len(), 0);
    stack.postgres.stop(Signal::SIGINT, 5).await
}

#[tokio::test]
async fn the_relay_is_never_taken_for_a_synchronous_standby() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    stack.caught_up().await?;
    let standby = stack.postgres.standby("").await?;
    stack
        .sql
        .run("ALTER SYSTEM SET synchronous_standby_names = '*'")
        .await?;
    stack.sql.run("SELECT pg_reload_conf()").await?;
    let states = "SELECT string_agg(application_name || ':' || sync_state, ' '
        ORDER BY application_name) = 'postrider:async walreceiver:sync'
        FROM pg_stat_replication";
    stack.sql.until(states).await?;
    tokio::time::timeout(Duration::from_secs(60), stack.insert_singly(200, 5)).await??;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    // The relay shows as `sync` for the moment in which it acknowledges.
    stack.sql.until(states).await?;
    drop(standby);
    drop(relay);
    Ok(())
}

#[tokio::test]
async fn a_promoted_standby_is_found_and_goes_on_if_it_has_the_slot() -> Result<()> {
    let mut stack = stack_with("hot_standby_feedback = on").await?;
    let synchronises_slots = stack.sql.version().await? >= 17;
    let standby = stack
        .postgres
        .standby(if synchronises_slots {
            "sync_replication_slots = on"
        } else {
            ""
        })
        .await?;
    let on_standby = standby.connect().await?;
    stack.postgres_url = stack
        .postgres
        .url()
        .replace('@', &format!("@127.0.0.1:{},", standby.port));
    if synchronises_slots {
        stack
            .postgres
            .configure("synchronized_standby_slots = 'standby'")?;
        stack.sql.run("SELECT pg_reload_conf()").await?;
    }
    let relay = stack.relay().await?;
    let writers = Writers::start(&stack.postgres.url(), 2, Duration::from_millis(20));
    if synchronises_slots {
        let synchronised = async || {
            stack.sql.run("SELECT pg_log_standby_snapshot()").await?;
            Ok(on_standby
                .number("SELECT count(*) FROM pg_replication_slots WHERE synced AND NOT temporary")
                .await?
                == 1)
        };
        eventually("the slot's copy", synchronised).await?;
        assert!(
            stack
                .cli(&["check"])
                .await?
                .ok()?
                .contains("it is a failover slot")
        );
    }
    relay.publishes(relay.published()? + 500).await?;

    stack.postgres.stop(Signal::SIGQUIT, 30).await?;
    writers.stop().await?;
    on_standby.run("SELECT pg_promote()").await?;
    stack.sql = on_standby;
    if synchronises_slots {
        stack.caught_up().await?;
        assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
        assert!(!relay.log().contains("halted"), "{}", relay.log());
    } else {
        assert!(relay.reaches("halted").await?.contains("is gone"));
    }
    Ok(())
}

/// Leaves the relay caught up, and the stack's consumer on the second node.
pub(crate) async fn lose_first_node_under_load(
    stack: &mut Stack,
    nodes: &mut [RabbitMq],
    relay: &postrider_testkit::Relay,
) -> Result<()> {
    let load = Writers::start(&stack.postgres_url, 2, Duration::from_millis(10));
    relay.publishes(1000).await?;
    nodes[0].kill();
    relay.publishes(relay.published()? + 1000).await?;
    load.stop().await?;
    stack.amqp = Amqp::connect(&RabbitMq::url_at(nodes[1].port, &stack.vhost)).await?;
    stack.caught_up().await
}

#[tokio::test]
async fn a_lost_node_of_three_loses_nothing() -> Result<()> {
    let mut nodes = RabbitMq::cluster(3, "").await?;
    let mut stack = Stack::start(BINARY, &nodes[0], "", &[("x-queue-type", "quorum")]).await?;
    stack.amqp_url = stack.amqp_url.replace(
        "/vhost",
        &format!(
            ",127.0.0.1:{},127.0.0.1:{}/vhost",
            nodes[1].port, nodes[2].port
        ),
    );
    let relay = stack.relay().await?;
    lose_first_node_under_load(&mut stack, &mut nodes, &relay).await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    assert_eq!(stack.letters().await?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_backlog_takes_more_connections_and_their_loss_keeps_each_keys_order() -> Result<()> {
    let Proxied {
        stack,
        database: _database,
        broker,
    } = proxied().await?;
    stack.configure("[[route]]\nwhen = \"key == '0'\"\nordering = 'pipelined'\n[[route]]")?;
    stack.setup().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_id, payload) SELECT n % 2 * (n % 5000), n
            FROM generate_series(1, 60000) n",
        )
        .await?;
    let relay = stack.spawn()?;
    // One declares, and four publish.
    postrider_testkit::eventually("the extra connections", async || {
        Ok(broker.connections() >= 6)
    })
    .await?;
    relay.publishes(relay.published()? + 5000).await?;
    broker.cut();
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    assert_eq!(stack.letters().await?.len(), 0);
    Ok(())
}
