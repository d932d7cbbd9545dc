//! The application's side: the client crate, the inbox, the half outbox, imports and contracts.

use std::{cell::RefCell, time::Duration};

use futures_util::StreamExt;
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable},
};
use postrider_client::{Consumer, Event, HalfOutbox, Sent};
use postrider_testkit::{
    Amqp, Daemon, Proxy, QUEUE, RabbitMq, Relay, Result, Signal, Sql, Stack, collector, eventually,
};
use serde_json::{Value, json};

use crate::{BINARY, drained_ids, stack};

/// Ending these tasks' futures drops their sockets in mid-transaction, which is all that the servers
/// see of a killed process.
async fn until<T>(
    work: impl Future<Output = Result<T>>,
    end: impl Future<Output = Result<()>>,
) -> Result<()> {
    tokio::select! {
        ended = work => ended.and_then(|_| anyhow::bail!("it ended by itself")),
        ended = end => ended,
    }
}

async fn for_a_while(random: &RefCell<fastrand::Rng>) -> Result<()> {
    let milliseconds = random.borrow_mut().u64(100..900);
    tokio::time::sleep(Duration::from_millis(milliseconds)).await;
    Ok(())
}

#[tokio::test]
async fn each_transfer_is_applied_once_with_everything_killed_at_random_and_duplicates_forced()
-> Result<()> {
    let mut broker = RabbitMq::start("").await?;
    let (stack, (endpoint, _)) = (
        Stack::start(BINARY, &broker, "", &[("x-queue-type", "quorum")]).await?,
        collector()?,
    );
    stack.sql.run("DROP TABLE outbox; CREATE TABLE accounts AS SELECT id, 1000::bigint AS balance FROM generate_series(0, 9) id;
        CREATE TABLE transfers (id text, amount bigint, trace text); CREATE TABLE credits (id text)").await?;
    // Every event is published twice, on top of what the kills repeat.
    stack.configure(
        "[[route]]\ncontinue = true\nwhen = \"aggregate == 'order'\"\n[[route]]
        [[queue]]\nname = 'receipts'\nbindings = [{ exchange = 'outbox', routing_key = 'receipt.*' }]",
    )?;
    stack.setup().await?;
    let (random, url) = (
        RefCell::new(fastrand::Rng::with_seed(3)),
        &stack.postgres_url,
    );
    let produce = async || {
        let mut client = Sql::client(url).await?;
        loop {
            let (from, to, amount, trace) = {
                let mut random = random.borrow_mut();
                (
                    random.i32(0..10),
                    random.i32(0..10),
                    random.i64(1..50),
                    format!("{:032x}", random.u128(1..)),
                )
            };
            let event = Event::new("order", "Transfer", json!({ "to": to, "amount": amount }))
                .key(to)
                .traceparent(format!("00-{trace}-00f067aa0ba902b7-01"));
            let transaction = client.transaction().await?;
            transaction
                .execute(
                    "UPDATE accounts SET balance = balance - $1 WHERE id = $2",
                    &[&amount, &from],
                )
                .await?;
            if amount % 2 == 0 {
                event.emit(&transaction).await?
            } else {
                event.insert(&transaction, "outbox").await?
            }
            transaction
                .execute(
                    "INSERT INTO transfers VALUES ($1, $2, $3)",
                    &[&event.id(), &amount, &trace],
                )
                .await?;
            tokio::time::sleep(Duration::from_millis(5)).await;
            transaction.commit().await?;
        }
        #[allow(unreachable_code, reason = "it names the type")]
        Result::<()>::Ok(())
    };
    let consumer = Consumer::new(&stack.amqp_url, QUEUE)?;
    let consume = async || {
        let run = consumer.run(
            async || Sql::client(url).await,
            async |transaction, transfer| {
                let payload: Value = transfer.json()?;
                transaction
                    .execute(
                        "UPDATE accounts SET balance = balance + $1 WHERE id = $2::bigint",
                        &[&payload["amount"].as_i64(), &payload["to"].as_i64()],
                    )
                    .await?;
                transaction
                    .execute("INSERT INTO credits VALUES ($1)", &[&transfer.id()])
                    .await?;
                Ok(Event::new("receipt", "Credited", "{}")
                    .caused_by(transfer)
                    .emit(transaction)
                    .await?)
            },
        );
        Result::<_>::Ok(run.await?)
    };
    let relay = || {
        Relay::spawn({
            let mut command = stack.command(&["run"]);
            command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint);
            command
        })
    };
    let keep_killing = async |what: u8| -> Result<()> {
        loop {
            match what {
                0 => until(produce(), for_a_while(&random)).await?,
                1 => until(consume(), for_a_while(&random)).await?,
                _ => drop((relay()?, for_a_while(&random).await)),
            }
        }
    };
    let kill_the_broker = async {
        for applied in [150, 400, 650] {
            stack
                .sql
                .until(&format!("SELECT count(*) > {applied} FROM credits"))
                .await?;
            broker.kill();
            broker.resume().await?;
        }
        Ok(())
    };
    until(
        async { tokio::try_join!(keep_killing(0), keep_killing(1), keep_killing(2)) },
        kill_the_broker,
    )
    .await?;

    let last = relay()?;
    let all_applied = async {
        stack
            .sql
            .until("SELECT NOT EXISTS (SELECT id FROM transfers EXCEPT TABLE credits)")
            .await?;
        let amqp = Amqp::connect(&stack.amqp_url).await?;
        eventually("an empty queue", async || Ok(amqp.depth(QUEUE).await? == 0)).await
    };
    until(consume(), all_applied).await?;
    last.terminate().await?;
    stack.once().await?;
    let counts = "SELECT concat_ws(' ', (SELECT sum(balance) FROM accounts), (SELECT count(*) FROM credits) - (SELECT count(*) FROM transfers))";
    assert_eq!(stack.sql.text(counts).await?, "10000 0");

    let receipts = Amqp::connect(&stack.amqp_url)
        .await?
        .drain("receipts")
        .await?;
    let hop = |receipt: &postrider_testkit::Received| {
        assert_eq!(
            receipt.header("causation-id").as_deref(),
            receipt
                .properties
                .correlation_id()
                .as_ref()
                .map(|id| id.as_str())
        );
        format!(
            "{} {}",
            receipt.header("causation-id").unwrap(),
            &receipt.header("traceparent").unwrap()[3..35]
        )
    };
    let hops: std::collections::BTreeSet<_> = receipts.iter().map(hop).collect();
    assert_eq!(
        hops,
        stack
            .sql
            .column("SELECT id || ' ' || trace FROM transfers")
            .await?
            .into_iter()
            .collect()
    );
    Ok(())
}

#[tokio::test]
async fn a_consumer_keeps_a_keys_order_gives_up_on_poison_and_its_replay_reaches_only_that_queue()
-> Result<()> {
    let stack = stack().await?;
    stack.configure(
        "[[queue]]\nname = 'billing'\nbindings = [{ exchange = 'outbox', routing_key = 'order.*' }]",
    )?;
    let _relay = stack.relay().await?;
    stack.insert(60, 3).await?;
    let (seen, mended) = (RefCell::new(Vec::new()), RefCell::new(false));
    let consumer =
        Consumer::new(&stack.amqp_url, "billing")?.retries(3, Duration::from_millis(200));
    let run = consumer.run(
        async || Sql::client(&stack.postgres_url).await,
        async |transaction, order| {
            seen.borrow_mut()
                .push((order.id().parse::<u32>()?, order.routing_key().to_owned()));
            if order.id() == "4" && !*mended.borrow() {
                // A handler that swallows an SQL error must not count as done.
                let _ = transaction.execute("SELECT 1 / 0", &[]).await;
            }
            Ok(())
        },
    );
    let operate = async {
        stack
            .sql
            .until("SELECT count(*) = 59 FROM postrider.inbox")
            .await?;
        let ids: Vec<u32> = seen.borrow().iter().map(|(id, _)| *id).collect();
        assert!(
            (0..3).all(|key| ids.iter().filter(|id| *id % 3 == key).is_sorted())
                && ids.iter().filter(|&&id| id == 4).count() == 3,
            "{ids:?}"
        );
        assert!(ids.iter().position(|&id| id == 5) < ids.iter().rposition(|&id| id == 4));
        assert_eq!(drained_ids(&stack).await?.len(), 60);

        stack
            .cli(&["dlq", "import", "--queue", "billing.dlq"])
            .await?
            .expect(0, &["Imported 1"])?;
        stack
            .cli(&["dlq", "show", "--all"])
            .await?
            .expect(0, &["current transaction is aborted", "billing"])?;
        mended.replace(true);
        stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
        stack
            .sql
            .until("SELECT count(*) = 60 FROM postrider.inbox")
            .await
    };
    until(async { Ok(run.await?) }, operate).await?;
    assert_eq!(seen.borrow().last(), Some(&(4, "order.Placed".into())));
    assert_eq!(
        [
            stack.amqp.depth(QUEUE).await?,
            stack.amqp.depth("billing.dlq").await?
        ],
        [0, 0]
    );
    Ok(())
}

#[tokio::test]
async fn a_consumer_whose_connection_breaks_on_its_side_only_keeps_a_keys_order() -> Result<()> {
    let (stack, proxy) = (stack().await?, Proxy::to(RabbitMq::shared().await?.port)?);
    let _relay = stack.relay().await?;
    stack.insert(1, 1).await?;
    let (seen, url) = (
        RefCell::new(Vec::new()),
        RabbitMq::url_at(proxy.port, &stack.vhost) + "?heartbeat=2",
    );
    let consumer = Consumer::new(&url, QUEUE)?;
    let run = consumer.run(
        async || Sql::client(&stack.postgres_url).await,
        async |_, order| {
            seen.borrow_mut().push(order.id().to_owned());
            if seen.borrow().len() == 1 {
                proxy.cut_clients();
                std::future::pending::<()>().await;
            }
            Ok(())
        },
    );
    let operate = async {
        eventually("the first try", async || Ok(!seen.borrow().is_empty())).await?;
        // The broker gives some of these to the connection that is gone.
        eventually("more tries", async || {
            stack.insert(1, 1).await.map(|()| seen.borrow().len() >= 4)
        })
        .await
    };
    until(async { Ok(run.await?) }, operate).await?;
    assert_eq!(seen.borrow()[..4], ["1", "1", "2", "3"]);
    Ok(())
}

#[tokio::test]
async fn a_consumer_keeps_a_poison_message_until_its_dead_letter_queue_takes_it_for_good()
-> Result<()> {
    let (stack, dead_letters) = (stack().await?, format!("{QUEUE}.dlq"));
    stack
        .amqp
        .declare_queue(
            &dead_letters,
            &[("x-max-length", "0"), ("x-overflow", "reject-publish")],
        )
        .await?;
    stack.configure("[[route]]\nproperties = { expiration = 600000 }")?;
    let _relay = stack.relay().await?;
    stack.insert(1, 1).await?;
    let (proxy, tries) = (Proxy::to(RabbitMq::shared().await?.port)?, RefCell::new(0));
    let consumer = Consumer::new(&RabbitMq::url_at(proxy.port, &stack.vhost), QUEUE)?
        .retries(1, Duration::ZERO);
    let run = consumer.run(
        async || Sql::client(&stack.postgres_url).await,
        async |_, _| Err(format!("try {}", tries.replace_with(|tries| *tries + 1)).into()),
    );
    let operate = async {
        eventually("three refusals", async || Ok(proxy.connections() > 4)).await?;
        stack
            .amqp
            .channel()
            .await?
            .queue_delete(dead_letters.as_str().into(), Default::default())
            .await?;
        eventually("the dead letter", async || {
            Ok(stack.amqp.depth(&dead_letters).await? == 1)
        })
        .await
    };
    until(async { Ok(run.await?) }, operate).await?;
    let copy = stack.amqp.drain(&dead_letters).await?.remove(0);
    assert_eq!(
        (*tries.borrow(), copy.id(), copy.properties.expiration()),
        (1, "1", &None)
    );
    Ok(())
}

#[tokio::test]
async fn an_import_takes_a_message_from_the_broker_only_once_it_is_stored() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox ALTER payload TYPE bytea USING NULL")
        .await?;
    stack.configure(
        "[[queue]]\nname = 'billing'\nbindings = [{ exchange = 'outbox', routing_key = '#' }]",
    )?;
    stack.setup().await?;
    stack
        .sql
        .run(r#"INSERT INTO outbox (aggregate_id, payload, headers) VALUES ('k', '\xff00', '{"n": 1}')"#)
        .await?;
    stack.once().await?;
    let original = stack.amqp.drain(QUEUE).await?.remove(0);
    stack
        .cli(&["dlq", "import", "--queue", "billing"])
        .await?
        .expect(1, &["still there"])?;
    let rejecter = Amqp::connect(&stack.amqp_url).await?;
    rejecter
        .subscribe("billing", 1, false)
        .await?
        .next()
        .await
        .unwrap()?
        .reject(Default::default())
        .await?;
    let is_dead = async || Ok(stack.amqp.depth("billing.dlq").await? == 1);
    eventually("the rejection", is_dead).await?;
    drop(rejecter);

    stack
        .sql
        .run("ALTER TABLE postrider.dead_letters ADD CONSTRAINT refuse CHECK (false)")
        .await?;
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .expect(1, &["refuse"])?;
    eventually("the message to go back", is_dead).await?;
    stack
        .sql
        .run("ALTER TABLE postrider.dead_letters DROP CONSTRAINT refuse")
        .await?;
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;
    assert_eq!(
        (
            stack.letters().await?,
            stack.amqp.depth("billing.dlq").await?
        ),
        (vec!["1:dead:rejected".into()], 0)
    );
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    let [again] = &stack.amqp.drain("billing").await?[..] else {
        panic!("not one message")
    };
    let essentials = |message: &postrider_testkit::Received| {
        (
            message.body.clone(),
            message.properties.clone().with_headers(Default::default()),
            ["n", "event-key", "event-position"].map(|name| message.header(name)),
        )
    };
    assert_eq!(
        (essentials(again), stack.amqp.depth(QUEUE).await?),
        (essentials(&original), 0)
    );
    Ok(())
}

#[tokio::test]
async fn the_inbox_installs_without_a_slot_and_forgets_old_ids() -> Result<()> {
    let stack = crate::stack_with("wal_level = replica").await?;
    stack.cli(&["setup", "--inbox"]).await?.ok()?;
    let claim = async |arguments: &str| {
        stack
            .sql
            .text(&format!("SELECT postrider.inbox_claim({arguments})"))
            .await
    };
    stack
        .sql
        .run("BEGIN; SELECT postrider.inbox_claim('a', 's', '1'); ROLLBACK")
        .await?;
    let claims = [
        claim("'a', 's', '1'").await?,
        claim("'a', 's', '1'").await?,
        claim("'b', 's', '1'").await?,
        claim("'a', 't', '1'").await?,
    ];
    assert_eq!(claims, ["t", "f", "t", "t"]);
    assert!(claim("'a', 's', NULL").await.is_err());
    claim("'old', 's', '1', keep => '-1 s'").await?;
    for n in 0..130 {
        claim(&format!("'a', 's', 'later {n}'")).await?;
    }
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM postrider.inbox")
            .await?,
        133
    );
    Ok(())
}

#[tokio::test]
async fn the_half_outbox_writes_no_row_while_the_broker_is_up_and_loses_nothing_while_it_is_not()
-> Result<()> {
    let (stack, proxy) = (stack().await?, Proxy::to(RabbitMq::shared().await?.port)?);
    stack.setup().await?;
    let half = HalfOutbox::new(&RabbitMq::url_at(proxy.port, &stack.vhost), "shop")?
        .deadline(Duration::from_secs(4));
    let ids = RefCell::new(std::collections::BTreeSet::new());
    let send = async || {
        let event = Event::new("order", "Placed", json!({ "total": 9 }))
            .key(1)
            .header("tenant", "t");
        ids.borrow_mut().insert(event.id().to_owned());
        half.send(&*stack.sql, &event).await
    };
    for _ in 0..50 {
        assert_eq!(send().await?, Sent::Direct);
    }
    assert_eq!(
        stack
            .sql
            .number("SELECT (SELECT count(*) FROM outbox) + (SELECT count(*) FROM postrider.dead_letters)")
            .await?,
        0
    );

    proxy.silence("");
    let outage = async {
        for _ in 0..50 {
            assert_eq!(send().await?, Sent::Stored);
        }
        Result::<()>::Ok(())
    };
    // Fifty deadlines would take 200 s.
    tokio::time::timeout(Duration::from_secs(18), outage).await??;
    assert!(
        stack
            .letters()
            .await?
            .iter()
            .all(|letter| letter.ends_with(":retrying:publish_failed"))
    );
    proxy.cut();
    eventually("direct sends again", async || {
        Ok(send().await? == Sent::Direct)
    })
    .await?;
    stack.once().await?;

    let messages = stack.amqp.drain(QUEUE).await?;
    assert_eq!(
        messages
            .iter()
            .map(|message| message.id().to_owned())
            .collect::<std::collections::BTreeSet<_>>(),
        ids.take()
    );
    for message in &messages {
        let source = message.properties.app_id().as_ref().unwrap().as_str();
        assert_eq!(
            (source, message.text(), &*message.header("tenant").unwrap()),
            ("shop", r#"{"total":9}"#, "t")
        );
    }
    Ok(())
}

#[tokio::test]
async fn an_event_that_breaks_its_contract_names_the_field_and_a_deprecated_version_is_counted()
-> Result<()> {
    let stack = stack().await?;
    stack.sql.run("ALTER TABLE outbox ADD version int").await?;
    let contract = |version, rest: &str| {
        format!(
            "[[contract]]\ntype = 'Placed'\nversion = {version}\nschema = 'v{version}.json'\n{rest}\n"
        )
    };
    stack.configure(&(contract(1, "deprecated = true") + &contract(2, "")))?;
    stack.files.write(
        "v1.json",
        r#"{"$ref": "https://example.invalid/order.json"}"#,
    )?;
    stack.files.write(
        "v2.json",
        "\u{feff}{\"required\": [\"total\"],\r\n\"properties\": {\"total\": {\"type\": \"number\"}}}",
    )?;
    stack
        .cli(&["check", "--offline"])
        .await?
        .expect(78, &["v1.json", "no remote references"])?;
    stack.files.write("v1.json", "{}")?;
    let relay = stack.relay().await?;
    stack.sql.run(r#"INSERT INTO outbox (version, payload) VALUES (NULL, '{}'), (2, '{"total": 1}'), (2, '{"total": "1"}'), (2, '{}'), (3, 'free')"#).await?;
    stack.caught_up().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2", "5", "6"]);
    let letters = stack
        .cli(&["dlq", "list", "--json", "--reason", "contract"])
        .await?
        .json()?;
    assert!(
        letters[0]["error"]
            .as_str()
            .unwrap()
            .contains("payload/total")
            && letters[1]["error"]
                .as_str()
                .unwrap()
                .contains("\"total\" is a required")
    );
    assert_eq!(
        relay.metric(
            r#"postrider_deprecated_events_total{type="Placed",version="1",table="public.outbox"}"#
        )?,
        2.0
    );
    Ok(())
}

#[tokio::test]
async fn contract_diff_tells_additive_from_breaking_and_says_when_it_cannot() -> Result<()> {
    let files = postrider_testkit::Scratch::new()?;
    let old = json!({ "required": ["total"], "properties": { "total": { "type": "number" }, "lines": { "items": { "$ref": "#/$defs/line" } } },
        "$defs": { "line": { "properties": { "sku": { "type": "string" }, "parts": { "$ref": "#/$defs/line" } } } } });
    let cases = [
        (
            "/properties/total",
            json!({ "type": "number", "description": "in euros" }),
            0,
            "additive",
        ),
        ("/properties/total/type", json!("integer"), 0, "additive"),
        (
            "/required",
            json!(["total", "currency"]),
            0,
            "payload.currency: it was added",
        ),
        (
            "/required",
            json!([]),
            1,
            "payload.total: it is no longer required",
        ),
        (
            "/properties/total/type",
            json!(["number", "null"]),
            1,
            "breaks consumers",
        ),
        (
            "/$defs/line/properties",
            json!({ "code": {} }),
            1,
            "payload.lines[].sku: it was removed or renamed",
        ),
        (
            "/properties/total",
            json!({ "type": "number", "oneOf": [{}] }),
            1,
            "Can't tell",
        ),
    ];
    for (pointer, value, code, phrase) in cases {
        let (mut new, mut command) = (old.clone(), std::process::Command::new(BINARY));
        *new.pointer_mut(pointer).unwrap() = value;
        command.args(["contract", "diff"]).args([
            files.write("old", old.to_string())?,
            files.write("new", new.to_string())?,
        ]);
        postrider_testkit::Finished::run(command, "")
            .await?
            .expect(code, &[phrase])?;
    }
    Ok(())
}

const BILLING: &str =
    "[[queue]]\nname = 'billing'\nbindings = [{ exchange = 'outbox', routing_key = 'order.*' }]";

/// The test starts itself again as the consumer's process, with the servers' URLs in these variables.
const CRASHING_CONSUMER: [&str; 2] = ["CRASHING_CONSUMER_AMQP", "CRASHING_CONSUMER_POSTGRES"];

/// Ends the process on the events 7, 8 and 150, and on its first try of event 40.
async fn consume_and_crash(amqp_url: &str, postgres_url: &str) -> Result<()> {
    let consumer = Consumer::new(amqp_url, "billing")?;
    let run = consumer.run(
        async || Sql::client(postgres_url).await,
        async |transaction, order| {
            let crashes = match order.id() {
                "7" | "8" | "150" => true,
                "40" => transaction
                    .query_one("SELECT nextval('tries') = 1", &[])
                    .await?
                    .get(0),
                _ => false,
            };
            if crashes {
                nix::sys::signal::raise(Signal::SIGKILL)?;
            }
            let record = "INSERT INTO handled (id, key) VALUES ($1::text::int, $2)";
            transaction
                .execute(record, &[&order.id(), &order.key()])
                .await?;
            Ok(())
        },
    );
    let Err(fault) = run.await;
    Err(fault.into())
}

#[tokio::test]
async fn only_the_messages_that_end_a_consumers_process_are_given_up_on() -> Result<()> {
    if let [Ok(amqp_url), Ok(postgres_url)] = CRASHING_CONSUMER.map(std::env::var) {
        return consume_and_crash(&amqp_url, &postgres_url).await;
    }
    let stack = stack().await?;
    // This is the default from RabbitMQ 4 on.
    stack.configure(&format!(
        "{BILLING}\narguments = {{ x-delivery-limit = 20 }}"
    ))?;
    stack
        .sql
        .run("CREATE TABLE handled (turn serial, id int, key text); CREATE SEQUENCE tries")
        .await?;
    stack.setup().await?;
    stack.insert(400, 5).await?;
    stack.once().await?;

    let start_consumer = || {
        let mut command = std::process::Command::new(std::env::current_exe()?);
        command.arg("only_the_messages_that_end_a_consumers_process_are_given_up_on");
        command.envs(
            CRASHING_CONSUMER
                .into_iter()
                .zip([&stack.amqp_url, &stack.postgres_url]),
        );
        Daemon::start(
            &mut command,
            stack.files.path().join("consumer.log"),
            Signal::SIGKILL,
        )
    };
    let mut consumer = start_consumer()?;
    eventually("every message to be settled", async || {
        if consumer.ended()?.is_some() {
            consumer = start_consumer()?;
        }
        let handled = stack.sql.number("SELECT count(*) FROM handled").await? as usize;
        Ok(handled + stack.amqp.depth("billing.dlq").await? >= 400)
    })
    .await?;

    let given_up = stack.amqp.drain("billing.dlq").await?;
    assert_eq!(
        given_up
            .iter()
            .map(|message| message.id())
            .collect::<Vec<_>>(),
        ["7", "8", "150"]
    );
    let overtaken = "SELECT count(*) FROM handled a JOIN handled b USING (key) WHERE a.id < b.id AND a.turn > b.turn";
    assert_eq!(stack.sql.number(overtaken).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_handlers_panic_is_a_failed_attempt() -> Result<()> {
    let stack = stack().await?;
    stack.configure(BILLING)?;
    let _relay = stack.relay().await?;
    stack.insert(3, 1).await?;
    let seen = RefCell::new(Vec::new());
    let consumer = Consumer::new(&stack.amqp_url, "billing")?.retries(2, Duration::ZERO);
    let run = consumer.run(
        async || Sql::client(&stack.postgres_url).await,
        async |_, order| {
            seen.borrow_mut().push(order.id().to_owned());
            assert!(order.id() != "2", "no such customer");
            Ok(())
        },
    );
    until(
        async { Ok(run.await?) },
        stack.sql.until("SELECT count(*) = 2 FROM postrider.inbox"),
    )
    .await?;
    assert_eq!(seen.take(), ["1", "2", "2", "3"]);
    let given_up = stack.amqp.drain("billing.dlq").await?.remove(0);
    assert_eq!(
        given_up.header("postrider-error").unwrap(),
        "the handler panicked: no such customer"
    );
    Ok(())
}

#[tokio::test]
async fn a_version_that_is_no_integer_is_not_taken_for_the_first() -> Result<()> {
    let stack = stack().await?;
    stack.sql.run("ALTER TABLE outbox ADD version text").await?;
    let _relay = stack.relay().await?;
    let insert = "INSERT INTO outbox (aggregate_id, version) SELECT 'k', unnest('{NULL,3,2.1,v4,beta}'::text[])";
    stack.sql.run(insert).await?;
    let seen = RefCell::new(Vec::new());
    let consumer = Consumer::new(&stack.amqp_url, QUEUE)?;
    let run = consumer.run(
        async || Sql::client(&stack.postgres_url).await,
        async |_, order| {
            seen.borrow_mut()
                .push(format!("{} {}", order.version(), order.version_text()));
            Ok(())
        },
    );
    until(
        async { Ok(run.await?) },
        stack.sql.until("SELECT count(*) = 5 FROM postrider.inbox"),
    )
    .await?;
    assert_eq!(seen.take(), ["1 1", "3 3", "2 2.1", "4 v4", "0 beta"]);
    Ok(())
}

#[tokio::test]
async fn a_publishers_header_does_not_choose_where_an_imported_message_is_replayed() -> Result<()> {
    let stack = stack().await?;
    stack.configure(BILLING)?;
    stack.once().await?;
    let mut headers = FieldTable::default();
    headers.insert(
        "postrider-rejected-by".into(),
        AMQPValue::LongString(QUEUE.into()),
    );
    let properties = BasicProperties::default()
        .with_headers(headers)
        .with_message_id("1".into());
    let channel = stack.amqp.channel().await?;
    channel
        .basic_publish(
            "".into(),
            "billing".into(),
            Default::default(),
            b"{}",
            properties,
        )
        .await?;
    eventually("the message", async || {
        Ok(stack.amqp.depth("billing").await? == 1)
    })
    .await?;
    channel
        .basic_get("billing".into(), Default::default())
        .await?
        .unwrap()
        .reject(Default::default())
        .await?;
    eventually("the rejection", async || {
        Ok(stack.amqp.depth("billing.dlq").await? == 1)
    })
    .await?;

    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(
        [
            stack.amqp.depth("billing").await?,
            stack.amqp.depth(QUEUE).await?
        ],
        [1, 0]
    );
    Ok(())
}
