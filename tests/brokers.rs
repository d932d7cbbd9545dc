//! Several brokers: none waits for another, and nothing is lost or reordered when routes move between them.

use futures_util::StreamExt;
use postrider_testkit::{
    Amqp, Audit, Proxy, QUEUE, RabbitMq, Relay, Result, Stack, eventually, http_get,
};
use serde_json::{Value, json};

use crate::{CLEAN, page::rendered, reloads::reload, stack, streams::URL};

/// Every event goes to the default broker and to "eu".
const TO_BOTH: &str = "[[route]]\ncontinue = true\n[[route]]\nbroker = 'eu'\n";
/// Each event needs a member `n` in its payload.
const DEMANDING: &str = "headers = { n = '{{ payload.n }}' }\n";

/// A further virtual host with the usual queue, behind proxies that can cut it off.
struct Further {
    vhost: String,
    amqp: Amqp,
    proxy: Proxy,
    stream_proxy: Proxy,
}

impl Further {
    async fn new() -> Result<Self> {
        let broker = RabbitMq::shared().await?;
        let vhost = broker.new_vhost()?;
        let amqp = Amqp::connect(&RabbitMq::url_at(broker.port, &vhost)).await?;
        amqp.declare_queue(QUEUE, &[]).await?;
        amqp.bind(QUEUE, "outbox", "order.*").await?;
        Ok(Self {
            vhost,
            amqp,
            proxy: Proxy::to(broker.port)?,
            stream_proxy: Proxy::to(broker.stream_port)?,
        })
    }

    fn section(&self, name: &str) -> String {
        let url = RabbitMq::url_at(self.proxy.port, &self.vhost);
        let stream_url = RabbitMq::url_at(self.stream_proxy.port, &self.vhost);
        let stream_url = stream_url.replace("amqp://", "rabbitmq-stream://");
        format!("[[broker]]\nname = '{name}'\nurl = '{url}'\nstream_url = '{stream_url}'\n")
    }

    fn set_down(&self, is_down: bool) {
        self.proxy.set_down(is_down);
        self.stream_proxy.set_down(is_down);
    }

    /// Empties the queue, and compares it with the rows that meet a condition.
    async fn audit(&self, stack: &Stack, condition: &str) -> Result<Audit> {
        let arrived = self.amqp.drain(QUEUE).await?;
        Ok(stack.expected(condition).await?.audit(&arrived))
    }

    async fn queue_holds(&self, count: usize) -> Result<()> {
        let what = format!("{count} messages on the further broker");
        eventually(&what, async || Ok(self.amqp.depth(QUEUE).await? >= count)).await
    }
}

async fn metric_reaches(relay: &Relay, series: &str, value: f64) -> Result<()> {
    eventually(series, async || Ok(relay.metric(series)? == value)).await
}

#[tokio::test]
async fn a_broker_that_is_down_at_the_start_or_falls_silent_delays_no_other() -> Result<()> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let limits = "[relay]\nwindow_events = 200\n";
    stack.configure(&[limits, &eu.section("eu"), TO_BOTH].concat())?;
    eu.set_down(true);
    let relay = stack.spawn()?;
    let reason = relay.reaches("reconnecting").await?;
    assert!(reason.starts_with("broker \"eu\": "), "{reason}");
    stack.insert(5000, 1000).await?;
    stack.queue_holds(QUEUE, 5000).await?;
    stack.settled().await?;
    assert_eq!(stack.spooled().await?, 5001);
    assert_eq!(relay.metric("postrider_broker_up{broker=\"eu\"}")?, 0.0);
    assert_eq!(
        relay.metric("postrider_broker_up{broker=\"default\"}")?,
        1.0
    );
    stack
        .cli(&["status"])
        .await?
        .expect(0, &["broker \"eu\": "])?;
    let findings = [
        "broker \"default\": the broker accepts",
        "broker \"eu\": can't use",
    ];
    stack.cli(&["check"]).await?.expect(1, &findings)?;

    // It falls silent in the middle of its backlog, with as many messages unanswered as it may have.
    eu.set_down(false);
    eu.queue_holds(500).await?;
    eu.proxy.silence("");
    stack.insert(5000, 1000).await?;
    stack.queue_holds(QUEUE, 10_001).await?;
    stack.settled().await?;
    assert_eq!(stack.audit().await?, CLEAN);

    eu.proxy.cut();
    stack.spool_holds(..1).await?;
    assert_eq!(eu.audit(&stack, "true").await?.but_for_repeats(), CLEAN);
    metric_reaches(&relay, "postrider_broker_up{broker=\"eu\"}", 1.0).await
}

#[tokio::test]
async fn a_refused_login_stops_a_start_only_if_no_broker_is_left() -> Result<()> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let refused = eu.section("eu").replace(RabbitMq::PASSWORD, "wrong");
    stack.configure(&format!("{refused}[[route]]\nbroker = 'eu'"))?;
    let refusal = stack.cli(&["run"]).await?;
    assert!(
        refusal.code != 0 && refusal.stderr.contains("broker \"eu\": "),
        "{refusal:?}"
    );
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM pg_replication_slots")
            .await?,
        0
    );

    stack.configure(&[&refused, TO_BOTH].concat())?;
    let relay = stack.spawn()?;
    assert!(
        relay
            .reaches("blocked")
            .await?
            .starts_with("broker \"eu\": ")
    );
    stack.insert(100, 10).await?;
    stack.queue_holds(QUEUE, 100).await?;
    reload(&stack, &relay, &[&refused, TO_BOTH].concat(), "failure").await?;
    reload(
        &stack,
        &relay,
        &[&eu.section("eu"), TO_BOTH].concat(),
        "success",
    )
    .await?;
    stack.caught_up().await?;
    assert_eq!(eu.audit(&stack, "true").await?, CLEAN);
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

/// Inserts an event that a [`DEMANDING`] route fails on, and one more of its key.
async fn insert_failing(stack: &Stack) -> Result<()> {
    let rows = r#"('0', '{}'), ('0', '{"n": 0}')"#;
    let insert = format!("INSERT INTO outbox (aggregate_id, payload) VALUES {rows}");
    stack.sql.run(&insert).await
}

async fn letters_reach(stack: &Stack, count: usize) -> Result<()> {
    let condition = format!("SELECT count(*) = {count} FROM postrider.dead_letters");
    stack.sql.until(&condition).await
}

#[tokio::test]
async fn a_letter_holds_its_key_only_on_its_own_broker_also_after_a_restart() -> Result<()> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let config = [&eu.section("eu"), TO_BOTH, DEMANDING].concat();
    stack.configure(&config)?;
    stack.setup().await?;
    insert_failing(&stack).await?;
    // The second time, the routes have changed. The default broker's still has had both letters' events.
    for config in [config.clone(), config.replace("{ n =", "{ m =")] {
        stack.once().await?;
        stack.configure(&config)?;
        stack.insert(10, 2).await?;
    }
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(eu.audit(&stack, "aggregate_id = '1'").await?, CLEAN);

    stack.configure(&[&eu.section("eu"), TO_BOTH].concat())?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(eu.audit(&stack, "aggregate_id = '0'").await?, CLEAN);
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
    Ok(())
}

/// The broker "old" goes down for good, with letters that hold a key and with spooled events. The new config, which
/// may keep that broker's section, then sends all events to "new".
async fn assert_all_follows_to_the_new_broker(new_config: fn(String) -> String) -> Result<()> {
    let stack = stack().await?;
    let old = Further::new().await?;
    let new = Further::new().await?;
    let before = format!(
        "{}[[route]]\nname = 'orders'\nbroker = 'old'\n{DEMANDING}",
        old.section("old")
    );
    stack.configure(&before)?;
    let relay = stack.relay().await?;
    insert_failing(&stack).await?;
    letters_reach(&stack, 2).await?;
    old.set_down(true);
    stack.insert(1000, 10).await?;
    // Those of the held key become letters.
    stack.spool_holds(900..).await?;

    let after = new.section("new") + &new_config(old.section("old"));
    reload(&stack, &relay, &after, "success").await?;
    stack.insert(1000, 10).await?;
    stack.caught_up().await?;
    assert_eq!(new.audit(&stack, "aggregate_id <> '0'").await?, CLEAN);

    // The key still waits after a restart.
    relay.terminate().await?;
    let _relay = stack.spawn()?;
    stack.insert(1, 1).await?;
    stack.caught_up().await?;
    let arrived = new.amqp.drain(QUEUE).await?;
    assert!(
        arrived
            .iter()
            .all(|message| message.header("event-key").unwrap() == "last")
    );
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.spool_holds(..1).await?;
    assert_eq!(new.audit(&stack, "aggregate_id = '0'").await?, CLEAN);
    assert_eq!(old.amqp.depth(QUEUE).await?, 0);
    Ok(())
}

#[tokio::test]
async fn letters_held_keys_and_spooled_events_follow_a_route_off_a_broker_that_stays_down()
-> Result<()> {
    const REST: &str =
        "[[route]]\nname = 'orders'\nbroker = 'new'\n[[queue]]\nname = 'other'\nbroker = 'old'";
    assert_all_follows_to_the_new_broker(|old| old + REST).await
}

#[tokio::test]
async fn letters_held_keys_and_spooled_events_outlive_their_route_and_their_broker() -> Result<()> {
    assert_all_follows_to_the_new_broker(|_| "[[route]]\nbroker = 'new'".into()).await
}

#[tokio::test]
async fn a_held_key_keeps_its_order_when_a_condition_moves_it_or_its_broker_is_renamed()
-> Result<()> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let main = format!("[[route]]\nname = 'main'\n{DEMANDING}");
    stack.configure(&main)?;
    stack.setup().await?;
    insert_failing(&stack).await?;
    stack.once().await?;

    for name in ["eu", "europe"] {
        let moved = format!("[[route]]\nwhen = \"key == '0'\"\nbroker = '{name}'\n");
        stack.configure(&[eu.section(name), moved, main.clone()].concat())?;
        stack.insert(10, 2).await?;
        stack.once().await?;
        assert_eq!(eu.amqp.depth(QUEUE).await?, 0);
    }
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(eu.audit(&stack, "aggregate_id = '0'").await?, CLEAN);
    assert_eq!(stack.audit_where("aggregate_id = '1'").await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn streams_get_each_event_once_through_kills_outages_and_reordered_sections() -> Result<()> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let route =
        |broker| format!("[[route]]\nbroker = '{broker}'\nstream = 'all'\ncontinue = true\n");
    let routes = ["default", "eu", "twin"].map(route).concat();
    // "twin" leads to the very stream that "eu" does, which must thus get each event twice.
    let mut sections = [eu.section("eu"), eu.section("twin")];
    stack.configure(&[URL, &sections.concat(), &routes].concat())?;
    stack.setup().await?;
    for round in 0..6 {
        sections.reverse();
        stack.configure(&[URL, &sections.concat(), &routes].concat())?;
        eu.set_down(round % 3 == 1);
        stack.insert(3000, 100).await?;
        let relay = stack.spawn()?;
        relay.publishes(1000).await?;
        if round == 4 {
            stack.settled().await?;
        }
    }
    stack.once().await?;

    let own = stack.amqp.read_stream("all").await?;
    assert_eq!(stack.expected("true").await?.audit(&own), CLEAN);
    let mut expected = stack.expected("true").await?;
    let twice = Audit {
        repeated: expected.count(),
        ..CLEAN
    };
    assert_eq!(expected.audit(&eu.amqp.read_stream("all").await?), twice);
    Ok(())
}

#[tokio::test]
async fn a_stream_drops_nothing_when_the_spools_of_two_brokers_come_together() -> Result<()> {
    let stack = stack().await?;
    let [odd, even] = [Further::new().await?, Further::new().await?];
    let to_odd =
        "[[route]]\nname = 'odd'\nwhen = 'payload.n is odd'\nbroker = 'odd'\nstream = 'all'\n";
    let to_even = "[[route]]\nname = 'even'\nbroker = 'even'\nstream = 'all'\n";
    let limits = "[relay]\nwindow_events = 100\n";
    let sections = [odd.section("odd"), even.section("even")];
    stack.configure(&[limits, &sections.concat(), to_odd, to_even].concat())?;
    odd.set_down(true);
    even.set_down(true);
    let relay = stack.spawn()?;
    relay.reaches("reconnecting").await?;
    stack.insert(10_000, 100).await?;
    stack.spool_holds(10_000..).await?;
    relay.terminate().await?;

    // The two lines have alternating numbers. Each new leader knows nothing of what the last one sent.
    stack.configure(&[limits, &sections[1], to_even].concat())?;
    even.set_down(false);
    while stack.spooled().await? > 1000 {
        let relay = stack.spawn()?;
        relay.publishes(1000).await?;
        relay.terminate().await?;
    }
    stack.once().await?;
    let arrived = even.amqp.read_stream("all").await?;
    assert_eq!(stack.expected("true").await?.audit(&arrived), CLEAN);
    Ok(())
}

/// Both brokers have a `[[queue]]` of the same name, and "eu" has a management API.
async fn with_billing_on_both() -> Result<(Stack, Further)> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let api = "management_url = '${MANAGEMENT_URL}'\n";
    let queues = format!("{0}\n{0}\nbroker = 'eu'", crate::BILLING);
    stack.configure(&[&eu.section("eu"), api, TO_BOTH, &queues].concat())?;
    Ok((stack, eu))
}

#[tokio::test]
async fn each_broker_has_its_own_queues_in_the_metrics_on_the_page_and_in_explain() -> Result<()> {
    let (stack, eu) = with_billing_on_both().await?;
    let relay = stack.relay().await?;
    stack.insert(3, 1).await?;
    relay.publishes(6).await?;
    stack.amqp.drain("billing").await?;
    let depth = |broker, queue| {
        format!("postrider_queue_messages{{broker=\"{broker}\",queue=\"{queue}\",role=\"main\"}}")
    };
    metric_reaches(&relay, &depth("default", "billing"), 0.0).await?;
    metric_reaches(&relay, &depth("eu", "billing"), 3.0).await?;
    metric_reaches(&relay, &depth("eu", QUEUE), 3.0).await?;
    assert_eq!(relay.metric("postrider_management_up{broker=\"eu\"}")?, 1.0);
    assert!(
        !http_get(relay.port, "/metrics")?
            .1
            .contains(&depth("default", QUEUE))
    );
    let page = rendered(&relay).await?;
    for words in [
        "Queue \"billing\" on broker \"eu\" has 3 messages",
        "billing on default",
        "not configured",
    ] {
        assert!(page.contains(words), "{words}: {page}");
    }

    let events = stack
        .cli(&["explain", "--id", "1", "--json"])
        .await?
        .json()?;
    let seen = |place: usize| {
        ["broker", "queues"].map(|member| events[0]["messages"][place][member].clone())
    };
    assert_eq!(seen(0), [json!("default"), Value::Null]);
    assert_eq!(seen(1), [json!("eu"), json!(["billing", QUEUE])]);
    let routed = stack
        .cli(&["route", "--sample", "1", "--json"])
        .await?
        .json()?;
    assert_eq!(
        [&routed[0]["broker"], &routed[1]["broker"]],
        ["default", "eu"]
    );
    let commands = stack.cli(&["setup", "--print-permissions"]).await?.ok()?;
    let own = format!(
        "# On broker \"eu\":\nrabbitmqctl set_permissions -p {} ",
        eu.vhost
    );
    assert!(
        commands.contains(&own) && commands.contains(&stack.vhost),
        "{commands}"
    );
    Ok(())
}

#[tokio::test]
async fn a_busy_key_sends_bursts_only_to_the_broker_that_can_be_read() -> Result<()> {
    let stack = stack().await?;
    let eu = Further::new().await?;
    let api = "management_url = '${MANAGEMENT_URL}'\n";
    let routes = "[[route]]\nwhen = \"key == 'eu'\"\nbroker = 'eu'\n[[route]]";
    stack.configure(&[&eu.section("eu"), api, routes].concat())?;
    let relay = stack.relay().await?;
    metric_reaches(&relay, "postrider_management_up{broker=\"eu\"}", 1.0).await?;
    stack.insert(1000, 1).await?;
    relay.publishes(1000).await?;
    assert_eq!(relay.metric("postrider_burst_messages_total")?, 0.0);

    let insert = "INSERT INTO outbox (aggregate_id) SELECT 'eu' FROM generate_series(1, 3000)";
    let is_bursting = async || {
        stack.sql.run(insert).await?;
        stack.caught_up().await?;
        Ok(relay.metric("postrider_burst_messages_total")? > 0.0)
    };
    eventually("a burst", is_bursting).await?;
    assert_eq!(eu.audit(&stack, "aggregate_id = 'eu'").await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_backfill_and_an_import_reach_only_the_queue_of_the_broker_that_is_named() -> Result<()> {
    let (mut stack, eu) = with_billing_on_both().await?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    stack.once().await?;
    stack.amqp.drain("billing").await?;
    let rejecter = Amqp::connect(&RabbitMq::url_at(eu.proxy.port, &eu.vhost)).await?;
    let mut deliveries = rejecter.subscribe("billing", 3, false).await?;
    for _ in 0..3 {
        let delivery = deliveries.next().await.unwrap()?;
        delivery.reject(Default::default()).await?;
    }
    eventually("the rejections", async || {
        Ok(eu.amqp.depth("billing.dlq").await? == 3)
    })
    .await?;
    eu.proxy.cut();

    let import = ["dlq", "import", "--queue", "billing.dlq", "--broker", "eu"];
    let backfill = ["backfill", "--queue", "billing", "--broker", "eu"];
    for unclear in [&import[..4], &backfill[..3]] {
        stack
            .cli(unclear)
            .await?
            .expect(1, &["Pass --broker with one of: default, eu."])?;
    }
    stack.cli(&import).await?.expect(0, &["Imported 3"])?;

    // A letter stays while its broker has another name, and can then be pointed at that.
    let config = std::fs::read_to_string(stack.files.path().join("postrider.toml"))?;
    stack.configure(&config.replace("'eu'", "'europe'"))?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(stack.letters().await?.len(), 3);
    stack
        .cli(&["dlq", "show", "--all"])
        .await?
        .expect(0, &["its broker is not in the config"])?;
    stack
        .cli(&["dlq", "edit", "--all", "--set", "broker=europe"])
        .await?
        .ok()?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(eu.amqp.drain("billing").await?.len(), 3);

    // The backfill needs no other broker than its own.
    stack.configure(&config)?;
    let unreachable = Proxy::to(RabbitMq::shared().await?.port)?;
    unreachable.set_down(true);
    stack.amqp_url = RabbitMq::url_at(unreachable.port, &stack.vhost);
    stack
        .cli(&backfill)
        .await?
        .expect(0, &["published 3 messages"])?;
    assert_eq!(eu.amqp.depth("billing").await?, 3);
    assert_eq!(eu.amqp.depth(QUEUE).await?, 3);
    assert_eq!(stack.amqp.depth("billing").await?, 0);
    Ok(())
}
