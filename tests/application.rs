//! The application's side: producer to consumer, the inbox, the half outbox and contracts.

use std::{cell::RefCell, time::Duration};

use postrider_client::{Consumer, Event, HalfOutbox, Sent};
use postrider_testkit::{
    Amqp, Proxy, QUEUE, RabbitMq, Relay, Result, Sql, Stack, collector, eventually,
};
use serde_json::{Value, json};

use crate::{BINARY, drained_ids, stack};

/// Runs `work` until `end` is done. Dropping `work` closes its sockets in mid-transaction, which is
/// all that the servers see of a killed process.
pub(crate) fn until<T>(
    work: impl Future<Output = Result<T>>,
    end: impl Future<Output = Result<()>>,
) -> impl Future<Output = Result<()>> {
    Box::pin(async {
        tokio::select! {
            ended = work => ended.and_then(|_| anyhow::bail!("it ended by itself")),
            ended = end => ended,
        }
    })
}

enum Victim {
    Producer,
    Consumer,
    Relay,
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
    let stack = Stack::start(BINARY, &broker, "", &[("x-queue-type", "quorum")]).await?;
    let (endpoint, _) = collector()?;
    stack
        .sql
        .run(
            "DROP TABLE outbox;
            CREATE TABLE accounts AS SELECT id, 1000::bigint AS balance
            FROM generate_series(0, 9) id;
            CREATE TABLE transfers (id text, amount bigint, trace text);
            CREATE TABLE credits (id text)",
        )
        .await?;
    // Every event is published twice, on top of what the kills repeat.
    stack.configure(
        "[[route]]\n\
         continue = true\n\
         when = \"aggregate == 'order'\"\n\
         [[route]]\n\
         [[queue]]\n\
         name = 'receipts'\n\
         bindings = [{ exchange = 'outbox', routing_key = 'receipt.*' }]",
    )?;
    stack.setup().await?;
    let random = RefCell::new(fastrand::Rng::with_seed(3));
    let url = &stack.postgres_url;
    let produce = async || {
        let mut client = Sql::client(url).await?;
        loop {
            let from = random.borrow_mut().i32(0..10);
            let to = random.borrow_mut().i32(0..10);
            let amount = random.borrow_mut().i64(1..50);
            let trace = format!("{:032x}", random.borrow_mut().u128(1..));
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
    let keep_killing = async |victim: Victim| -> Result<()> {
        loop {
            match victim {
                Victim::Producer => until(produce(), for_a_while(&random)).await?,
                Victim::Consumer => until(consume(), for_a_while(&random)).await?,
                Victim::Relay => {
                    let _relay = relay()?;
                    for_a_while(&random).await?;
                }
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
        async {
            tokio::try_join!(
                keep_killing(Victim::Producer),
                keep_killing(Victim::Consumer),
                keep_killing(Victim::Relay)
            )
        },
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
    let counts = "SELECT concat_ws(' ', (SELECT sum(balance) FROM accounts),
        (SELECT count(*) FROM credits) - (SELECT count(*) FROM transfers))";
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
    let stack = stack().await?;
    let proxy = Proxy::to(RabbitMq::shared().await?.port)?;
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
            .number(
                "SELECT (SELECT count(*) FROM outbox) + (SELECT count(*)
                FROM postrider.dead_letters)"
            )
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
        assert_eq!(source, "shop");
        assert_eq!(message.text(), r#"{"total":9}"#);
        assert_eq!(&*message.header("tenant").unwrap(), "t");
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
    stack
        .sql
        .run(
            r#"INSERT INTO outbox (version, payload)
            VALUES (NULL, '{}'), (2, '{"total": 1}'), (2, '{"total": "1"}'), (2, '{}'),
            (3, 'free')"#,
        )
        .await?;
    stack.caught_up().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2", "6"]);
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
    let unknown = letters[2]["error"].as_str().unwrap();
    assert!(unknown.contains("none for version \"3\""), "{unknown}");
    assert_eq!(
        relay.metric(
            r#"postrider_deprecated_events_total{type="Placed",version="1",table="public.outbox"}"#
        )?,
        2.0
    );
    Ok(())
}
