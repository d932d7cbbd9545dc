//! What is stuck waits in Postgres, so that it delays no other key and holds no WAL.

use postrider_testkit::{Expected, Proxy, QUEUE, RabbitMq, Relay, Result, Stack, eventually};

use crate::{CLEAN, dead_letters::COLUMNS, stack, stack_with};

/// Inserts events of an aggregate over this many keys, in one transaction.
pub(crate) async fn insert_of(
    stack: &Stack,
    aggregate: &str,
    events: usize,
    keys: usize,
) -> Result<()> {
    let insert = format!(
        "INSERT INTO outbox (aggregate_type, aggregate_id, payload)
        SELECT '{aggregate}', n % {keys}, n FROM generate_series(1, {events}) n"
    );
    stack.sql.run(&insert).await
}

/// Lets a queue take at most this many messages, or any number.
pub(crate) async fn limit(stack: &Stack, queue: &str, length: Option<usize>) -> Result<()> {
    RabbitMq::shared()
        .await?
        .limit_queue(&stack.vhost, queue, length)
}

/// A stack with a second queue, which takes the events of invoices and is full at 50.
async fn with_full_queue(config: &str) -> Result<Stack> {
    let stack = stack().await?;
    stack.configure(config)?;
    stack.amqp.declare_queue("invoices", &[]).await?;
    stack.amqp.bind("invoices", "outbox", "invoice.*").await?;
    limit(&stack, "invoices", Some(50)).await?;
    Ok(stack)
}

async fn assert_all_invoices_arrive(stack: &Stack) -> Result<()> {
    let mut expected = stack.expected("aggregate_type = 'invoice'").await?;
    let audit = expected.audit(&stack.amqp.drain("invoices").await?);
    assert_eq!(audit.but_for_repeats(), CLEAN);
    Ok(())
}

/// Kills the relay as soon as the spool's size is in this range, and starts another.
async fn kill_when_spool_holds(
    stack: &Stack,
    relay: Relay,
    range: impl std::ops::RangeBounds<i64> + std::fmt::Debug,
) -> Result<Relay> {
    stack.spool_holds(range).await?;
    drop(relay);
    stack.spawn()
}

#[tokio::test]
async fn a_full_queue_delays_no_other_key_through_kills_while_spooling_and_draining() -> Result<()>
{
    let stack = with_full_queue("").await?;
    let relay = stack.relay().await?;
    // There are more keys than a line remembers exactly.
    insert_of(&stack, "invoice", 40_000, 20_000).await?;
    stack.insert(1000, 100).await?;
    let relay = kill_when_spool_holds(&stack, relay, 1..).await?;
    stack.queue_holds(QUEUE, 1000).await?;
    stack.settled().await?;
    stack.spool_holds(39_950..=39_950).await?;
    assert_eq!(stack.audit_where("aggregate_type = 'order'").await?, CLEAN);
    assert_eq!(stack.letters().await?.len(), 0);
    assert!(relay.reaches("blocked").await?.contains("full"));

    limit(&stack, "invoices", None).await?;
    let relay = kill_when_spool_holds(&stack, relay, ..35_000).await?;
    insert_of(&stack, "invoice", 5000, 20_000).await?;
    stack.caught_up().await?;
    relay.reaches("streaming").await?;
    assert_all_invoices_arrive(&stack).await
}

#[tokio::test]
async fn a_key_waits_for_its_own_refused_event_and_no_longer() -> Result<()> {
    let routes = "[[route]]\nrouting_key = '{{ type }}.x'\n[relay]\nwindow_events = 100";
    let stack = with_full_queue(routes).await?;
    let _relay = stack.relay().await?;
    let insert = |kind: &str, keys: &str| {
        format!(
            "INSERT INTO outbox (aggregate_id, type) SELECT n, '{kind}' FROM generate_series({keys}) n;"
        )
    };
    // Each order comes behind hundreds of invoices of other keys.
    stack.sql.run(&insert("invoice", "1, 600")).await?;
    stack.sql.run(&insert("order", "1, 700")).await?;
    stack.spool_holds(1100..).await?;
    let is_free = "type = 'order' AND (aggregate_id::int > 600 OR aggregate_id = ANY ('{KEYS}'))";

    limit(&stack, "invoices", Some(100)).await?;
    stack.queue_holds(QUEUE, 200).await?;
    limit(&stack, "invoices", Some(0)).await?;
    let invoices = stack.amqp.drain("invoices").await?;
    let keys: Vec<_> = invoices
        .iter()
        .filter_map(|one| one.header("event-key"))
        .collect();
    let free = is_free.replace("KEYS", &keys.join(","));
    assert_eq!(stack.audit_where(&free).await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_headers_exchange_with_one_full_queue_serves_its_others() -> Result<()> {
    let stack = stack().await?;
    stack.configure(
        "[relay]\nwindow_events = 200
        [[route]]\nexchange = 'by-region'\nexchange_type = 'headers'
        [[queue]]\nname = 'eu'\ntype = 'classic'\narguments = { x-max-length = 0, x-overflow = 'reject-publish' }
        bindings = [{ exchange = 'by-region', arguments = { region = 'eu' } }]
        [[queue]]\nname = 'us'\nbindings = [{ exchange = 'by-region', arguments = { region = 'us' } }]",
    )?;
    let _relay = stack.relay().await?;
    let insert = "INSERT INTO outbox (aggregate_id, headers)
        SELECT n, jsonb_build_object('region', CASE n % 4 WHEN 0 THEN 'us' ELSE 'eu' END)
        FROM generate_series(1, 2000) n";
    stack.sql.run(insert).await?;
    stack.queue_holds("us", 500).await?;
    stack.spool_holds(1500..=1500).await
}

#[tokio::test]
async fn a_hot_key_lets_other_keys_pass_and_keeps_its_order_through_kills() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[relay]\nwindow_events = 500")?;
    stack.amqp.declare_queue("hot", &[]).await?;
    stack.amqp.bind("hot", "outbox", "import.*").await?;
    let relay = stack.relay().await?;
    insert_of(&stack, "import", 12_000, 1).await?;
    stack.insert(100, 100).await?;
    let relay = kill_when_spool_holds(&stack, relay, 1..).await?;
    stack.queue_holds(QUEUE, 100).await?;
    assert!(stack.amqp.depth("hot").await? < 11_000);

    let status = stack.cli(&["status", "--json"]).await?.json()?;
    assert_eq!(status["busiest_keys"][0]["aggregate"], "import");
    stack.spool_holds(2000..).await?;
    kill_when_spool_holds(&stack, relay, ..2000)
        .await?
        .terminate()
        .await?;
    eventually("the slot to be free", async || {
        Ok(stack.once().await.is_ok())
    })
    .await?;
    let mut expected = stack.expected("aggregate_type = 'import'").await?;
    let audit = expected.audit(&stack.amqp.drain("hot").await?);
    assert_eq!(
        (audit.but_for_repeats(), stack.spooled().await?),
        (CLEAN, 0)
    );
    Ok(())
}

#[tokio::test]
async fn one_bad_event_on_a_busy_key_stops_only_that_key() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[relay]\nmax_held = 10\nwindow_events = 200")?;
    let relay = stack.relay().await?;
    let bad_event = |key| format!("{COLUMNS} ('{key}', 'A', 'bad', '[1]')");
    stack.sql.run(&bad_event("0")).await?;
    stack.insert(3000, 1).await?;
    let relay = kill_when_spool_holds(&stack, relay, 1..).await?;
    // Another key can still get a letter of its own.
    stack.sql.run(&bad_event("other")).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit_where("aggregate_id = 'last'").await?, CLEAN);
    assert_eq!(
        (stack.letters().await?.len(), stack.spooled().await?),
        (11, 2991)
    );
    assert!(relay.is("streaming")?);
    let status = stack.cli(&["status"]).await?;
    status.expect(0, &["2991 events", "a dead letter holds their key", "3001"])?;

    stack
        .cli(&["dlq", "discard", "--state", "dead", "--yes"])
        .await?
        .ok()?;
    let _relay = kill_when_spool_holds(&stack, relay, ..2500).await?;
    stack.spool_holds(..1).await?;
    let audit = stack.audit_where("aggregate_id = '0' AND id > 1").await?;
    assert_eq!(audit.but_for_repeats(), CLEAN);
    Ok(())
}

/// A stack that sends each event to an exchange and to two streams, through proxies.
struct Outage {
    stack: Stack,
    amqp: Proxy,
    streams: Proxy,
}

impl Outage {
    async fn new(postgres_settings: &str, config: &str) -> Result<Self> {
        let mut stack = stack_with(postgres_settings).await?;
        let broker = RabbitMq::shared().await?;
        let amqp = Proxy::to(broker.port)?;
        let streams = Proxy::to(broker.stream_port)?;
        stack.amqp_url = RabbitMq::url_at(amqp.port, &stack.vhost);
        let ports = [broker.stream_port, streams.port].map(|port| format!(":{port}"));
        let stream_url = broker
            .stream_url(&stack.vhost)
            .replace(&ports[0], &ports[1]);
        stack.configure(&format!(
            "{config}\n[rabbitmq]\nstream_url = '{stream_url}'
            [[route]]\nstream = 'first'\ncontinue = true
            [[route]]\nstream = 'second'\ncontinue = true
            [[route]]\nname = 'orders'"
        ))?;
        Ok(Self {
            stack,
            amqp,
            streams,
        })
    }

    fn set_down(&self, is_down: bool) {
        self.amqp.set_down(is_down);
        self.streams.set_down(is_down);
    }

    async fn assert_all_arrived(
        &self,
        mut expected: impl AsyncFnMut() -> Result<Expected>,
    ) -> Result<()> {
        let amqp = &self.stack.amqp;
        let audit = expected().await?.audit(&amqp.drain(QUEUE).await?);
        assert_eq!(audit.but_for_repeats(), CLEAN);
        for stream in ["first", "second"] {
            assert_eq!(
                expected().await?.audit(&amqp.read_stream(stream).await?),
                CLEAN
            );
        }
        Ok(())
    }
}

#[tokio::test]
async fn the_slot_outlives_a_broker_outage_and_streams_get_each_event_once() -> Result<()> {
    let settings = "max_slot_wal_keep_size = 64MB\nmax_wal_size = 48MB\nmin_wal_size = 32MB";
    let outage = Outage::new(settings, "").await?;
    let stack = &outage.stack;
    stack.sql.run("CREATE TABLE noise (filler text)").await?;
    outage.set_down(true);
    let mut relay = stack.spawn()?;
    relay.reaches("reconnecting").await?;
    for round in 0..12 {
        stack.insert(1000, 300).await?;
        if round == 5 {
            relay = kill_when_spool_holds(stack, relay, 15_001..).await?;
        }
        let noise = "INSERT INTO noise VALUES ('x'); SELECT pg_switch_wal(); CHECKPOINT";
        stack.sql.run(noise).await?;
        stack.settled().await?;
    }
    let slot = "SELECT wal_status FROM pg_replication_slots";
    assert_ne!(stack.sql.text(slot).await?, "lost");
    assert_eq!(stack.spooled().await?, 3 * 12_012);

    outage.set_down(false);
    for left in [35_000, 20_000] {
        relay = kill_when_spool_holds(stack, relay, ..left).await?;
        stack.insert(500, 300).await?;
    }
    stack.caught_up().await?;
    outage
        .assert_all_arrived(async || stack.expected("true").await)
        .await
}

#[tokio::test]
async fn a_row_is_deleted_only_once_no_route_has_it_spooled() -> Result<()> {
    let outage = Outage::new("", "[[outbox]]\nafter_publish = 'delete'").await?;
    let stack = &outage.stack;
    let keep_copy = "CREATE TABLE copy (LIKE outbox);
        CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN INSERT INTO copy SELECT NEW.*; RETURN NEW; END';
        CREATE TRIGGER keep AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION keep()";
    stack.sql.run(keep_copy).await?;
    outage.set_down(true);
    let relay = stack.spawn()?;
    relay.reaches("reconnecting").await?;
    stack.insert(500, 50).await?;
    stack.spool_holds(1500..).await?;
    outage.streams.set_down(false);
    stack.spool_holds(..=500).await?;
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 500);

    relay.terminate().await?;
    let refused = stack.cli(&["teardown"]).await?;
    refused.expect(1, &["500 spooled events", "run --once"])?;
    outage.set_down(false);
    stack.once().await?;
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 0);
    stack.cli(&["teardown"]).await?.ok()?;
    let query = "SELECT id::text, aggregate_id, payload FROM copy ORDER BY copy.id";
    outage
        .assert_all_arrived(async || Expected::from_query(&stack.sql, query).await)
        .await
}

#[tokio::test]
async fn at_its_limit_the_spool_blocks_the_relay_and_a_standby_goes_on_with_it() -> Result<()> {
    let stack = with_full_queue("[relay]\nmax_spool_bytes = 100000\nwindow_events = 200").await?;
    let leader = stack.relay().await?;
    let standby = stack.spawn()?;
    standby.reaches("standby").await?;
    insert_of(&stack, "invoice", 5000, 500).await?;
    stack.insert(10, 10).await?;
    eventually("the limit", async || {
        Ok(leader.reaches("blocked").await?.contains("max_spool_bytes"))
    })
    .await?;
    assert!(stack.spooled().await? < 1500);
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);

    leader.terminate().await?;
    limit(&stack, "invoices", None).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit_where("aggregate_type = 'order'").await?, CLEAN);
    assert_all_invoices_arrive(&stack).await
}

#[tokio::test]
async fn spooled_events_follow_an_edit_of_their_route_ahead_of_newer_ones() -> Result<()> {
    let stack = with_full_queue("[[route]]\nname = 'all'").await?;
    limit(&stack, "invoices", Some(0)).await?;
    let relay = stack.relay().await?;
    insert_of(&stack, "invoice", 3000, 100).await?;
    stack.spool_holds(3000..).await?;
    relay.terminate().await?;

    insert_of(&stack, "invoice", 1000, 100).await?;
    stack.configure("[[route]]\nname = 'all'\nrouting_key = 'order.moved'")?;
    stack.once().await?;
    assert_eq!((stack.audit().await?, stack.spooled().await?), (CLEAN, 0));
    Ok(())
}

#[tokio::test]
async fn a_healthy_backlog_stores_nothing() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let refuse =
        "ALTER TABLE postrider.spool ADD CHECK (cause <> 'busy_key' AND cause <> 'refused')";
    stack.sql.run(refuse).await?;
    stack.insert(20_000, 100).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_damaged_chunk_stops_the_relay_and_is_named() -> Result<()> {
    let stack = with_full_queue("").await?;
    let relay = stack.relay().await?;
    insert_of(&stack, "invoice", 500, 500).await?;
    stack.spool_holds(450..).await?;
    relay.terminate().await?;
    limit(&stack, "invoices", None).await?;
    let last = "number = (SELECT max(number) FROM postrider.spool)";
    let damage = format!("UPDATE postrider.spool SET tuples = '\\x00' || tuples WHERE {last}");
    stack.sql.run(&damage).await?;
    let relay = stack.spawn()?;
    assert!(
        relay
            .reaches("blocked")
            .await?
            .contains("postrider.spool is damaged")
    );

    let repair = format!("UPDATE postrider.spool SET tuples = substr(tuples, 2) WHERE {last}");
    stack.sql.run(&repair).await?;
    stack.spool_holds(..1).await?;
    assert_all_invoices_arrive(&stack).await
}
