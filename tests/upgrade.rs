//! What the first release stored opens whole, and its configs give the same messages.

use std::{path::Path, process::Command};

use futures_util::StreamExt;
use postrider_testkit::{
    Amqp, Expected, Finished, FirstRelease, OUTBOX, Postgres, QUEUE, Received, Relay, Result,
    Scratch, Signal, Stack, eventually,
};

use crate::{ALWAYS_FULL, BINARY, CLEAN, stack, streams::send_and_forget};

const STREAM: &str = "[rabbitmq]\nstream_url = '${STREAM_URL}'\n[[route]]\nstream = 'all'\n";

async fn stack_of_first_release(config: &str) -> Result<Stack> {
    let release = tokio::task::spawn_blocking(FirstRelease::build).await??;
    let mut stack = stack().await?;
    stack.binary = release.binary;
    stack.configure(config).map(|()| stack)
}

fn app_ids(messages: &[Received]) -> Vec<String> {
    let mut all: Vec<_> = messages
        .iter()
        .filter_map(|message| message.properties.app_id().clone())
        .collect();
    all.sort();
    all.dedup();
    all.iter().map(ToString::to_string).collect()
}

/// Emits an event, and notes it in a table that no relay reads.
async fn emit(stack: &Stack, id: &str) -> Result<()> {
    let sql = format!(
        "CREATE TABLE IF NOT EXISTS emitted (id text);
        INSERT INTO emitted SELECT postrider.emit('order', 'e', 'Placed', '', id => '{id}')"
    );
    stack.sql.run(&sql).await
}

async fn all_events(stack: &Stack) -> Result<Expected> {
    let query = "(SELECT id::text, aggregate_id, payload FROM outbox ORDER BY outbox.id) UNION ALL (SELECT id, 'e', '' FROM emitted ORDER BY id)";
    Expected::from_query(&stack.sql, query).await
}

#[tokio::test]
async fn a_stop_inside_a_transaction_with_letters_of_every_kind_goes_on_with_no_loss_or_repeat()
-> Result<()> {
    let routes = "continue = true\n[[route]]\ncontinue = true\n[[route]]\nexchange = 'second'\n";
    let billing = "[[queue]]\nname = 'billing'\nbindings = [{ exchange = 'outbox', routing_key = 'order.Billed' }]";
    let mut stack = stack_of_first_release(&[STREAM, routes, billing].concat()).await?;
    stack
        .amqp
        .declare_queue(
            "short",
            &[("x-max-length", "100"), ("x-overflow", "reject-publish")],
        )
        .await?;
    stack.amqp.bind("short", "second", "order.Placed").await?;
    stack.setup().await?;

    // A dead letter that is edited and holds another, and one that only its last route could not deliver.
    stack.sql.run("INSERT INTO outbox (aggregate_id, type, headers) VALUES ('h', 'Placed', '5'), ('h', 'Placed', NULL), ('b', 'Billed', NULL)").await?;
    emit(&stack, "emitted early").await?;
    stack.once().await?;
    for id in stack
        .sql
        .column("SELECT id FROM postrider.dead_letters WHERE reason = 'invalid'")
        .await?
    {
        stack
            .cli(&["dlq", "edit", &id, "--null", "headers"])
            .await?
            .ok()?;
    }
    let rejecter = Amqp::connect(&stack.amqp_url).await?;
    rejecter
        .subscribe("billing", 1, false)
        .await?
        .next()
        .await
        .unwrap()?
        .reject(Default::default())
        .await?;
    eventually("the rejection", async || {
        Ok(stack.amqp.depth("billing.dlq").await? == 1)
    })
    .await?;
    drop(rejecter);
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;

    let relay = stack.relay().await?;
    stack.insert(300, 300).await?;
    relay.publishes(690).await?;
    relay.terminate().await?;
    let is_inside = "SELECT ordinal > 0 AND partly_settled <> '[]' FROM postrider.checkpoints";
    assert_eq!(stack.sql.text(is_inside).await?, "t");
    emit(&stack, "emitted late").await?;
    let mut orders = stack.amqp.drain(QUEUE).await?;
    let first_app_ids = app_ids(&orders);
    let claim = format!(
        "SELECT postrider.inbox_claim('billing', '{}', '3')",
        first_app_ids[0]
    );
    assert_eq!(stack.sql.text(&claim).await?, "t");

    stack.binary = BINARY.into();
    let mut second = stack.amqp.drain("short").await?;
    stack
        .amqp
        .channel()
        .await?
        .queue_delete("short".into(), Default::default())
        .await?;
    stack.amqp.declare_queue("roomy", &[]).await?;
    stack.amqp.bind("roomy", "second", "#").await?;
    assert_eq!(
        stack.cli(&["status", "--json"]).await?.json()?["dead_letters"]["dead"],
        4
    );
    stack.once().await?;
    // The letters now know their routes, though each gets another number.
    stack.configure(
        &[
            STREAM,
            "continue = true\n[[route]]\nwhen = 'false'\nexchange = 'new'\n",
            routes,
            billing,
        ]
        .concat(),
    )?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;

    orders.extend(stack.amqp.drain(QUEUE).await?);
    second.extend(stack.amqp.drain("roomy").await?);
    for messages in [orders, second, stack.amqp.read_stream("all").await?] {
        assert_eq!(all_events(&stack).await?.audit(&messages), CLEAN);
        assert_eq!(app_ids(&messages), first_app_ids);
    }
    assert_eq!(
        stack
            .expected("id = 3")
            .await?
            .audit(&stack.amqp.drain("billing").await?),
        CLEAN
    );
    assert_eq!(
        (stack.letters().await?.len(), stack.sql.text(&claim).await?),
        (0, "f".into())
    );
    Ok(())
}

#[tokio::test]
async fn existing_rows_that_were_being_sent_at_a_crash_are_stored_once() -> Result<()> {
    let mut stack = stack_of_first_release(STREAM).await?;
    stack.insert(30_000, 300).await?;
    let relay = Relay::spawn(stack.command(&["run", "--existing-rows", "publish"]))?;
    relay.publishes(1).await?;
    drop(relay);
    assert_eq!(
        stack
            .sql
            .text("SELECT phase FROM postrider.checkpoints")
            .await?,
        "backfilling"
    );
    stack.insert(10, 5).await?;

    stack.binary = BINARY.into();
    stack.once().await?;
    let stored = stack.amqp.read_stream("all").await?;
    assert_eq!(
        (
            stack.expected("true").await?.audit(&stored),
            app_ids(&stored).len()
        ),
        (CLEAN, 1)
    );
    Ok(())
}

#[tokio::test]
async fn a_stream_drops_what_the_first_release_sent_and_did_not_save() -> Result<()> {
    let mut stack = stack_of_first_release(STREAM).await?;
    stack.setup().await?;
    stack.insert_singly(50, 5).await?;
    emit(&stack, "emitted early").await?;
    stack.insert(50, 5).await?;
    send_and_forget(&stack).await?;
    emit(&stack, "emitted late").await?;

    stack.binary = BINARY.into();
    for _ in 0..2 {
        stack.insert(50, 5).await?;
        stack.once().await?;
    }
    assert_eq!(
        all_events(&stack)
            .await?
            .audit(&stack.amqp.read_stream("all").await?),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn a_table_of_the_first_release_is_read_as_before_whatever_is_recognised_today() -> Result<()>
{
    let mut stack = stack_of_first_release(&format!("{STREAM}continue = true\n[[route]]")).await?;
    let table = "DROP TABLE outbox;
        CREATE TABLE outbox (id serial, aggregate_type text DEFAULT 'order', key text DEFAULT 'k',
            customer_id int DEFAULT 7, event_name text DEFAULT 'Paid', payload text DEFAULT '{}',
            occurred_at timestamptz DEFAULT '2020-01-01')";
    stack.sql.run(table).await?;
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    stack.setup().await?;
    stack.sql.run("INSERT INTO outbox DEFAULT VALUES").await?;
    send_and_forget(&stack).await?;

    stack.binary = BINARY.into();
    stack.once().await?;
    let change = "ALTER TABLE outbox ADD type text DEFAULT 'New', ADD metadata text DEFAULT 'v2';
        INSERT INTO outbox DEFAULT VALUES";
    stack.sql.run(change).await?;
    stack.once().await?;
    let messages = stack.amqp.drain(QUEUE).await?;
    let ids: Vec<&str> = messages.iter().map(Received::id).collect();
    assert_eq!(ids, ["1", "1", "2"]);
    assert_eq!(messages[1].properties, messages[0].properties);
    for message in &messages {
        assert_eq!(message.routing_key, "order");
        assert_eq!(message.header("event-key"), None);
    }
    // The stream drops the repeat only if the producer has kept its name.
    assert_eq!(stack.amqp.read_stream("all").await?.len(), 2);
    Ok(())
}

/// One row with every column that the samples name, and one that breaks their contracts.
const ROWS: [&str; 2] = [
    r#"{"id": "e1", "uuid": "u1", "aggregate_type": "order", "aggregate_id": "42", "order_id": 42, "tenant_id": 7, "destination": "orders", "type": "OrderPlaced", "payload": {"total": 1000.50, "note": "<é>"}, "headers": {"PARTITION_ID": "p", "n": 1}, "processed_at": null, "created_at": "2027-01-02 03:04:05+01"}"#,
    r#"{"id": "e2", "uuid": "u2", "order_id": null, "tenant_id": null, "destination": "orders", "type": "OrderPlaced", "payload": "plain", "processed_at": null}"#,
];

async fn route(binary: &Path, config: &str) -> Result<Finished> {
    let scratch = Scratch::new()?;
    std::fs::create_dir(scratch.path().join("contracts"))?;
    for schema in config
        .split('"')
        .filter(|text| text.starts_with("contracts/"))
    {
        scratch.write(schema, r#"{"type": "object", "required": ["total"]}"#)?;
    }
    let mut command = Command::new(binary);
    command.env_clear().envs([
        ("DATABASE_URL", "postgres://app@localhost/shop"),
        ("AMQP_URL", "amqp://localhost"),
    ]);
    command
        .args(["route", "--json", "--config"])
        .arg(scratch.write("config.toml", config)?);
    Finished::run(command, &ROWS.join("\n")).await
}

/// The messages, and the reasons for those that fail. The words of an error may change.
fn outcomes(finished: &Finished) -> Result<Vec<serde_json::Value>> {
    let mut all: Vec<serde_json::Value> =
        serde_json::from_str(&finished.stdout).map_err(|_| anyhow::anyhow!("{finished:?}"))?;
    for outcome in &mut all {
        outcome["error"].take();
    }
    Ok(all)
}

#[tokio::test]
async fn every_config_in_the_first_releases_manual_gives_the_same_messages() -> Result<()> {
    let release = tokio::task::spawn_blocking(FirstRelease::build).await??;
    let pages = std::fs::read_dir(release.source.join("docs"))?
        .flatten()
        .map(|entry| entry.path());
    let mut configs = Vec::new();
    for page in pages.filter(|path| path.extension().is_some_and(|end| end == "md")) {
        let text = std::fs::read_to_string(page)?;
        configs.extend(
            text.split("```toml\n")
                .skip(1)
                .filter_map(|block| block.split("```").next())
                .map(String::from),
        );
    }
    assert!(configs.len() > 10);
    for config in configs {
        let then = outcomes(&route(&release.binary, &config).await?)?;
        assert!(then[0]["body"].is_string(), "{config}");
        assert_eq!(
            outcomes(&route(Path::new(BINARY), &config).await?)?,
            then,
            "{config}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_upgrade_does_not_stop_a_subscriber_to_all_tables() -> Result<()> {
    let mut stack = stack_of_first_release("").await?;
    let subscriber = Postgres::start("").await?;
    let set_up_subscriber = ["setup", "--inbox", "--postgres", &subscriber.url()];
    stack.setup().await?;
    stack.cli(&set_up_subscriber).await?.ok()?;
    let publish = "CREATE PUBLICATION everything FOR ALL TABLES";
    stack.sql.run(publish).await?;
    let copy = subscriber.connect().await?;
    copy.run(OUTBOX).await?;
    let subscribe = format!(
        "CREATE SUBSCRIPTION copy CONNECTION '{}' PUBLICATION everything WITH (copy_data = false)",
        stack.postgres_url
    );
    copy.run(&subscribe).await?;
    let is_streaming = "SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'";
    stack.sql.until(is_streaming).await?;

    stack.binary = BINARY.into();
    let way_on = "COMMENT ON SCHEMA postrider IS 'subscribers have version 9';";
    let refused = stack.cli(&["run", "--once"]).await?;
    refused.expect(78, &["subscription \"copy\"", "setup --inbox", way_on])?;

    stack.cli(&set_up_subscriber).await?.ok()?;
    stack.sql.run(way_on).await?;
    stack.once().await?;
    stack.insert(1, 1).await?;
    copy.until("SELECT count(*) = 1 FROM outbox").await
}

#[tokio::test]
async fn a_standby_of_the_first_release_does_not_take_over_a_spool() -> Result<()> {
    let mut stack = stack_of_first_release("").await?;
    stack.amqp.declare_queue("full", &ALWAYS_FULL).await?;
    stack.amqp.bind("full", "outbox", "#").await?;
    let first = stack.relay().await?;
    let old_standby = stack.spawn()?;
    old_standby.reaches("standby").await?;
    old_standby.signal(Signal::SIGSTOP)?;
    first.terminate().await?;

    stack.binary = BINARY.into();
    let leader = stack.relay().await?;
    stack.insert(100, 1).await?;
    stack.spool_holds(100..).await?;
    old_standby.signal(Signal::SIGCONT)?;
    let epoch = "SELECT epoch FROM postrider.checkpoints";
    let epoch_before = stack.sql.number(epoch).await?;
    leader.terminate().await?;
    assert!(
        old_standby
            .reaches("halted")
            .await?
            .contains("Upgrade Postrider")
    );
    assert_eq!(stack.sql.number(epoch).await?, epoch_before);
    Ok(())
}

#[tokio::test]
async fn whoever_could_emit_still_can_and_can_now_schedule() -> Result<()> {
    let mut stack = stack_of_first_release("").await?;
    stack.setup().await?;
    let application = "CREATE ROLE app; CREATE ROLE stranger;
        GRANT EXECUTE ON FUNCTION postrider.emit TO app;
        CREATE FUNCTION bound() RETURNS text LANGUAGE sql RETURN postrider.emit('order', 'k', 'Placed', id => 'bound')";
    stack.sql.run(application).await?;
    stack.binary = BINARY.into();
    stack.setup().await?;

    let emit =
        "SELECT postrider.emit('order', 'k', 'Due', deliver_at => now() + interval '1 hour')";
    let as_stranger = format!("SET LOCAL ROLE stranger; {emit}");
    assert!(stack.sql.run(&as_stranger).await.is_err());
    let as_application = format!("SET LOCAL ROLE app; {emit}; SELECT bound()");
    stack.sql.run(&as_application).await?;
    stack.once().await?;
    assert_eq!(crate::drained_ids(&stack).await?, ["bound"]);
    let scheduled = "SELECT count(*) FROM postrider.scheduled";
    assert_eq!(stack.sql.number(scheduled).await?, 1);
    Ok(())
}
