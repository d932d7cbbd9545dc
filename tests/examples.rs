//! Runs the programs in examples/ as they are. Triggers on their table make their handler fail or wait.

use std::process::Command;

use anyhow::Context;
use postrider_testkit::{
    Daemon, Finished, Proxy, QUEUE, RabbitMq, Received, Relay, Result, Stack, install,
};

use crate::{
    scripts::{Project, prints},
    stack,
};

/// What happens to the handler of an order. The order's total tells the triggers.
#[derive(Clone, Copy)]
enum Fate {
    Succeeds = 0,
    AlwaysFails = 1,
    FailsTwice = 2,
    LosesTheDatabaseFiveTimes = 3,
    WaitsInTheHandler = 4,
    WaitsInTheCommit = 5,
}

/// Sequences count the tries, since a rollback leaves them as they are.
const TRIGGERS: &str = "CREATE SEQUENCE refusals; CREATE SEQUENCE slips;
    CREATE SEQUENCE disconnections;
    CREATE FUNCTION meet_fate() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF NEW.total_cents = 1 THEN
            RAISE 'the ledger refuses try %', nextval('refusals');
        ELSIF NEW.total_cents = 2 AND nextval('slips') <= 2 THEN
            RAISE 'the ledger is busy';
        ELSIF NEW.total_cents = 3 AND nextval('disconnections') <= 5 THEN
            PERFORM pg_terminate_backend(pg_backend_pid());
        ELSIF NEW.total_cents IN (4, 5) THEN
            PERFORM pg_advisory_xact_lock_shared(7);
        END IF;
        RETURN NEW;
    END $$;
    CREATE TRIGGER in_handler AFTER INSERT ON invoices
        FOR EACH ROW WHEN (NEW.total_cents <> 5) EXECUTE FUNCTION meet_fate();
    CREATE CONSTRAINT TRIGGER in_commit AFTER INSERT ON invoices INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.total_cents = 5) EXECUTE FUNCTION meet_fate()";
const CLOSE_GATE: &str = "SELECT pg_advisory_lock(7)";
const OPEN_GATE: &str = "SELECT pg_advisory_unlock(7)";

/// The example in one language.
struct Example {
    project: Project,
    producer: &'static str,
    consumer: &'static str,
    /// The line of the handler that parses the message.
    first_line: &'static str,
    /// What a careless handler could have in its place.
    ignored_sql_error: &'static str,
}

fn python() -> Result<Example> {
    Ok(Example {
        project: Project::python("examples/python")?,
        producer: "place_order.py",
        consumer: "billing.py",
        first_line: "order = json.loads(message.body)",
        ignored_sql_error: "return await asyncio.gather(database.execute('SELECT 1/0'), return_exceptions=True)",
    })
}

fn node() -> Result<Example> {
    Ok(Example {
        project: Project::node("examples/node")?,
        producer: "place-order.mjs",
        consumer: "billing.mjs",
        first_line: "const order = JSON.parse(message.content);",
        ignored_sql_error: "return database.query('SELECT 1/0').catch(() => {});",
    })
}

/// An example, on the examples' own tables and config.
struct Shop {
    example: Example,
    stack: Stack,
    /// The consumer reaches the broker through this.
    proxy: Proxy,
}

fn example_file(name: &str) -> Result<String> {
    let path = install::repository().join("examples").join(name);
    Ok(std::fs::read_to_string(path)?)
}

impl Shop {
    async fn new(example: Example) -> Result<Self> {
        let stack = stack().await?;
        stack.sql.run(&example_file("shop.sql")?).await?;
        stack.sql.run(TRIGGERS).await?;
        // With this queue, the relay could not tell that the example's own is missing.
        let channel = stack.amqp.channel().await?;
        channel
            .queue_delete(QUEUE.into(), Default::default())
            .await?;
        stack.configure(&example_file("postrider.toml")?)?;
        Ok(Self {
            example,
            stack,
            proxy: Proxy::to(RabbitMq::shared().await?.port)?,
        })
    }

    /// Starts the relay, and waits until it has made the consumer's queue.
    async fn relay(&self) -> Result<Relay> {
        let relay = self.stack.relay().await?;
        self.stack.queue_holds("billing", 0).await?;
        Ok(relay)
    }

    fn command(&self, script: &str) -> Command {
        let amqp_url = RabbitMq::url_at(self.proxy.port, &self.stack.vhost);
        let mut command = self.example.project.command(script);
        command
            .env("DATABASE_URL", &self.stack.postgres_url)
            .env("AMQP_URL", amqp_url)
            .env("RETRY_SECONDS", "0.01");
        command
    }

    fn consumer(&self) -> Result<Daemon> {
        let command = self.command(self.example.consumer);
        self.example.project.start(command)
    }

    /// Emits an event, whose id is the order's.
    async fn order(&self, id: u32, customer: &str, fate: Fate) -> Result<()> {
        let total = fate as u8;
        let emit = format!(
            "SELECT postrider.emit(id => '{id}', aggregate => 'order', key => '{customer}',
            type => 'OrderPlaced', payload => json_build_object(
                'order_id', {id}, 'customer', '{customer}', 'total_cents', {total}))"
        );
        self.stack.sql.run(&emit).await
    }

    /// Waits for the last of these orders, and then expects just their invoices, in this order.
    async fn assert_billed(&self, consumer: &Daemon, customer: &str, orders: &[u32]) -> Result<()> {
        let sql = &self.stack.sql;
        let last = orders.last().context("no orders")?;
        sql.until(&format!(
            "SELECT count(*) > 0 FROM invoices WHERE order_id = {last}"
        ))
        .await
        .with_context(|| consumer.log())?;
        let query =
            format!("SELECT order_id FROM invoices WHERE customer = '{customer}' ORDER BY number");
        let expected: Vec<String> = orders.iter().map(u32::to_string).collect();
        assert_eq!(sql.column(&query).await?, expected, "{}", consumer.log());
        Ok(())
    }

    async fn waits_at_gate(&self, consumer: &Daemon, handlers: u8) -> Result<()> {
        let query = format!(
            "SELECT count(*) = {handlers} FROM pg_locks WHERE locktype = 'advisory' AND objid = 7
            AND NOT granted"
        );
        let waiting = self.stack.sql.until(&query).await;
        waiting.with_context(|| consumer.log())
    }

    /// Kills the consumer, and lets the sessions that it has left at the gate come to their end.
    async fn kill(&self, consumer: Daemon) -> Result<()> {
        drop(consumer);
        self.stack.sql.run(OPEN_GATE).await?;
        self.stack.sql.run(CLOSE_GATE).await
    }

    async fn only_dead_letter(&self, consumer: &Daemon) -> Result<Received> {
        let arrived = self.stack.queue_holds("billing.dlq", 1).await;
        arrived.with_context(|| consumer.log())?;
        let letters = self.stack.amqp.drain("billing.dlq").await?;
        let [letter] = letters.try_into().expect("one letter");
        Ok(letter)
    }
}

async fn repeats_and_failures(example: Example) -> Result<()> {
    let shop = Shop::new(example).await?;
    let stack = &shop.stack;
    let start = async || Finished::run(shop.command(shop.example.consumer), "").await;
    start()
        .await?
        .expect(1, &["\"postrider\" does not exist"])?;
    stack.cli(&["setup", "--inbox"]).await?.ok()?;
    start().await?.expect(1, &["no queue 'billing'"])?;

    let _relay = shop.relay().await?;
    let consumer = shop.consumer()?;
    let mut place = shop.command(shop.example.producer);
    place.args(["ann", "900"]);
    Finished::run(place, "")
        .await?
        .expect(0, &["placed order 1"])?;
    shop.order(2, "ann", Fate::Succeeds).await?;
    shop.order(2, "ann", Fate::Succeeds).await?;
    shop.order(3, "ann", Fate::FailsTwice).await?;
    shop.order(4, "ann", Fate::AlwaysFails).await?;
    shop.order(5, "ann", Fate::Succeeds).await?;
    shop.order(6, "bob", Fate::LosesTheDatabaseFiveTimes)
        .await?;
    shop.order(7, "bob", Fate::Succeeds).await?;
    shop.assert_billed(&consumer, "ann", &[1, 2, 3, 5]).await?;

    // While the dead-letter queue is missing, the message stays, and its key waits.
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;
    let channel = stack.amqp.channel().await?;
    channel
        .queue_delete("billing.dlq".into(), Default::default())
        .await?;
    shop.order(8, "cat", Fate::AlwaysFails).await?;
    shop.order(9, "cat", Fate::Succeeds).await?;
    prints(&consumer, "its key waits").await?;
    let early = "SELECT count(*) FROM invoices WHERE customer = 'cat'";
    assert_eq!(stack.sql.number(early).await?, 0);
    stack.amqp.declare_queue("billing.dlq", &[]).await?;
    let letter = shop.only_dead_letter(&consumer).await?;
    assert_eq!(letter.id(), "8");
    assert_eq!(
        letter.header("postrider-routing-key").unwrap(),
        "order.OrderPlaced"
    );
    let error = letter.header("postrider-error").unwrap();
    assert!(error.contains("the ledger refuses try 10"), "{error}");
    shop.assert_billed(&consumer, "cat", &[9]).await?;
    shop.assert_billed(&consumer, "bob", &[6, 7]).await?;

    stack.sql.run("DROP TRIGGER in_handler ON invoices").await?;
    stack
        .cli(&["dlq", "replay", "--route", "postrider.import"])
        .await?
        .ok()?;
    shop.assert_billed(&consumer, "ann", &[1, 2, 3, 5, 4])
        .await?;

    // This is more than the broker sends without acknowledgements.
    let many: Vec<u32> = (100..400).collect();
    for &id in &many {
        shop.order(id, "dan", Fate::Succeeds).await?;
    }
    shop.assert_billed(&consumer, "dan", &many).await?;
    assert!(
        !consumer.log().contains("total_cents"),
        "{}",
        consumer.log()
    );
    Ok(())
}

async fn interruptions(example: Example) -> Result<()> {
    let shop = Shop::new(example).await?;
    let sql = &shop.stack.sql;
    // Without a single active consumer, the order after a lost connection is up to the example.
    let config = example_file("postrider.toml")?.replace("consumer = true", "consumer = false");
    shop.stack.configure(&config)?;
    let _relay = shop.relay().await?;

    // The kill finds one order written, and another committed but not acknowledged.
    sql.run(CLOSE_GATE).await?;
    let consumer = shop.consumer()?;
    shop.order(1, "ann", Fate::WaitsInTheHandler).await?;
    shop.order(2, "ann", Fate::Succeeds).await?;
    shop.order(3, "bob", Fate::WaitsInTheCommit).await?;
    shop.order(4, "bob", Fate::Succeeds).await?;
    shop.order(5, "cat", Fate::Succeeds).await?;
    shop.waits_at_gate(&consumer, 2).await?;
    shop.assert_billed(&consumer, "cat", &[5]).await?;
    shop.kill(consumer).await?;
    let billed = "SELECT order_id FROM invoices ORDER BY order_id";
    assert_eq!(sql.column(billed).await?, ["3", "5"]);
    sql.run(OPEN_GATE).await?;
    let consumer = shop.consumer()?;
    shop.assert_billed(&consumer, "ann", &[1, 2]).await?;
    shop.assert_billed(&consumer, "bob", &[3, 4]).await?;

    // The connection breaks, and for a while the broker goes on sending to it.
    sql.run(CLOSE_GATE).await?;
    shop.order(6, "dan", Fate::WaitsInTheHandler).await?;
    shop.order(7, "dan", Fate::Succeeds).await?;
    shop.waits_at_gate(&consumer, 1).await?;
    shop.proxy.cut_clients();
    prints(&consumer, "waiting for the broker to let go").await?;
    for id in 8..=10 {
        shop.order(id, "dan", Fate::Succeeds).await?;
    }
    sql.run(OPEN_GATE).await?;
    shop.proxy.cut();
    shop.assert_billed(&consumer, "dan", &[6, 7, 8, 9, 10])
        .await?;

    // The broker ends the subscription by deleting the queue, which the relay then makes again.
    let channel = shop.stack.amqp.channel().await?;
    channel
        .queue_delete("billing".into(), Default::default())
        .await?;
    shop.order(20, "gus", Fate::Succeeds).await?;
    shop.assert_billed(&consumer, "gus", &[20]).await?;

    // One message ends the process each time: twice among the others, and twice alone.
    sql.run(CLOSE_GATE).await?;
    shop.order(11, "eve", Fate::WaitsInTheHandler).await?;
    shop.order(12, "eve", Fate::Succeeds).await?;
    let mut consumer = consumer;
    for _ in 0..4 {
        shop.waits_at_gate(&consumer, 1).await?;
        shop.kill(consumer).await?;
        consumer = shop.consumer()?;
    }
    shop.assert_billed(&consumer, "eve", &[12]).await?;
    let letter = shop.only_dead_letter(&consumer).await?;
    assert_eq!(letter.id(), "11");
    assert!(
        letter
            .header("postrider-error")
            .unwrap()
            .contains("ended twice")
    );

    // A handler that ignores an SQL error has done nothing, so its message must not count as handled.
    drop(consumer);
    let example = &shop.example;
    let source = std::fs::read_to_string(example.project.files.path().join(example.consumer))?;
    let careless = source.replace(example.first_line, example.ignored_sql_error);
    example.project.files.write(example.consumer, careless)?;
    shop.order(13, "fay", Fate::Succeeds).await?;
    assert_eq!(shop.only_dead_letter(&shop.consumer()?).await?.id(), "13");
    Ok(())
}

#[tokio::test]
async fn python_bills_a_repeat_once_retries_in_order_and_gives_up_on_poison() -> Result<()> {
    repeats_and_failures(python()?).await
}

#[tokio::test]
async fn node_bills_a_repeat_once_retries_in_order_and_gives_up_on_poison() -> Result<()> {
    repeats_and_failures(node()?).await
}

#[tokio::test]
async fn python_bills_once_and_in_order_through_kills_and_a_lost_connection() -> Result<()> {
    interruptions(python()?).await
}

#[tokio::test]
async fn node_bills_once_and_in_order_through_kills_and_a_lost_connection() -> Result<()> {
    interruptions(node()?).await
}
