//! What happens to a message that is not confirmed, and what an operator can do about it.

use postrider_testkit::{QUEUE, RabbitMq, Result, eventually};
use serde_json::json;

use crate::{CLEAN, drained_ids, stack};

pub(crate) const COLUMNS: &str = "INSERT INTO outbox (aggregate_id, type, payload, headers) VALUES";
pub(crate) const BY_AGGREGATE: &str =
    "[[route]]\nexchange = '{{ aggregate }}'\nrouting_key = 'order.x'\n";

#[tokio::test]
async fn a_trickle_with_every_tenth_event_unroutable_parks_exactly_those() -> Result<()> {
    // A quorum queue confirms late, which is when lapin gives returns to the wrong confirms.
    let stack = postrider_testkit::Stack::start(
        crate::BINARY,
        RabbitMq::shared().await?,
        "",
        &[("x-queue-type", "quorum")],
    )
    .await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(
            "DO $$ BEGIN FOR n IN 1..6000 LOOP
            INSERT INTO outbox (aggregate_type, aggregate_id, payload)
            VALUES (CASE n % 10 WHEN 0 THEN 'stray' ELSE 'order' END, n % 700, n);
            COMMIT; PERFORM count(*) FROM generate_series(1, 1500); END LOOP; END $$",
        )
        .await?;
    stack.caught_up().await?;
    let mut parked = stack.letters().await?;
    parked.sort_by_key(|letter| letter.split(':').next().unwrap().parse::<u32>().unwrap());
    assert_eq!(
        parked,
        (1..=600)
            .map(|n| format!("{n}0:dead:unroutable"))
            .collect::<Vec<_>>()
    );
    assert_eq!(stack.audit_where("aggregate_type = 'order'").await?, CLEAN);
    assert_eq!(relay.published()?, 5401);
    assert_eq!(relay.metric("postrider_returns_total")?, 600.0);
    assert!(relay.log().lines().count() < 60, "{}", relay.log());

    stack
        .cli(&["dlq", "replay", "--all"])
        .await?
        .expect(1, &["600 failed again"])?;
    stack.amqp.bind(QUEUE, "outbox", "stray.*").await?;
    stack
        .cli(&["dlq", "replay", "--reason", "unroutable"])
        .await?
        .expect(0, &["Delivered 600 of 600"])?;
    assert_eq!(stack.audit_where("aggregate_type = 'stray'").await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn unsendable_events_between_good_ones_hold_only_their_keys_until_they_are_fixed()
-> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack
        .sql
        .run(&format!(
            "{COLUMNS} ('good', 'A', '1', NULL), ('body', 'A', repeat('x', 17 << 20), NULL),
            ('good', 'A', '3', NULL),
            ('key', repeat('k', 250), '4', NULL), ('good', 'A', '5', NULL),
            ('headers', 'A', '6', jsonb_build_object('h', repeat('h', 200000))),
            ('list', 'A', '7', '[1]'), ('body', 'A', '8', NULL), ('key', 'A', '9', NULL),
            ('good', repeat('k', 249), '10', NULL)"
        ))
        .await?;
    stack.once().await?;
    // Held keys survive a restart.
    stack
        .sql
        .run(&format!(
            "{COLUMNS} ('body', 'A', '11', NULL), ('headers', 'A', '12', NULL),
            ('good', 'A', '13', NULL)"
        ))
        .await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .until("SELECT count(*) = 8 FROM postrider.dead_letters")
        .await?;
    relay.publishes(1).await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "3", "5", "10", "13"]);
    let mut letters = stack.letters().await?;
    letters.sort();
    let wanted = [
        "11:held:held",
        "12:held:held",
        "2:dead:too_large",
        "4:dead:too_large",
        "6:dead:too_large",
        "7:dead:invalid",
        "8:held:held",
        "9:held:held",
    ];
    assert_eq!(letters, wanted);

    let id_of = async |event: u32| {
        stack
            .sql
            .text(&format!(
                "SELECT id FROM postrider.dead_letters WHERE event_id = '{event}'"
            ))
            .await
    };
    stack
        .cli(&["dlq", "replay", &id_of(8).await?])
        .await?
        .expect(1, &["still held"])?;
    stack
        .cli(&["dlq", "edit", &id_of(2).await?, "--payload", "small"])
        .await?
        .ok()?;
    stack
        .cli(&["dlq", "replay", &id_of(2).await?])
        .await?
        .ok()?;
    relay.publishes(4).await?;
    let released = stack.amqp.drain(QUEUE).await?;
    assert_eq!(
        released
            .iter()
            .map(|message| message.text())
            .collect::<Vec<_>>(),
        ["small", "8", "11"]
    );

    stack
        .cli(&["dlq", "discard", &id_of(6).await?])
        .await?
        .ok()?;
    relay.publishes(5).await?;
    stack
        .cli(&["dlq", "discard", "--key", "key"])
        .await?
        .expect(2, &["--yes"])?;
    stack
        .cli(&["dlq", "discard", "--key", "key", "--yes"])
        .await?
        .expect(0, &["Discarded 2 of 2"])?;
    assert_eq!(drained_ids(&stack).await?, ["12"]);
    assert_eq!(stack.letters().await?, ["7:dead:invalid"]);
    Ok(())
}

#[tokio::test]
async fn a_missing_exchange_is_retried_up_to_the_maximum_and_its_key_is_released_in_order()
-> Result<()> {
    let stack = stack().await?;
    stack.amqp.bind(QUEUE, "order", "#").await?;
    stack.configure(&format!(
        "[relay]\nmax_attempts = 4\nretry_delay = '300ms'\n{BY_AGGREGATE}"
    ))?;
    let relay = stack.relay().await?;
    let insert = "INSERT INTO outbox (aggregate_type, aggregate_id)
        SELECT CASE n % 3 WHEN 0 THEN 'late' ELSE 'order' END, n % 2
        FROM generate_series(1, 1500) n";
    stack.sql.run(insert).await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type, aggregate_id) VALUES ('never', 'a')")
        .await?;
    stack
        .sql
        .until(
            "SELECT count(*) > 0 FROM postrider.dead_letters WHERE state = 'retrying'
            AND aggregate = 'late'",
        )
        .await?;
    stack
        .sql
        .until(
            "SELECT count(*) = 3 FROM postrider.dead_letters WHERE state = 'dead' AND attempts = 4",
        )
        .await?;
    relay.publishes(1000).await?;

    stack.amqp.bind(QUEUE, "late", "#").await?;
    stack
        .cli(&["dlq", "replay", "--state", "dead"])
        .await?
        .expect(1, &["Delivered 2 of 3", "1 failed again"])?;
    stack.sql.run(insert).await?;
    relay.publishes(3000).await?;
    let query = "SELECT id::text, aggregate_type || aggregate_id, payload FROM outbox
        WHERE aggregate_type <> 'never' ORDER BY outbox.id";
    assert_eq!(
        postrider_testkit::Expected::from_query(&stack.sql, query)
            .await?
            .audit(&stack.amqp.drain(QUEUE).await?),
        CLEAN
    );
    eventually("one letter", async || {
        Ok(stack.letters().await? == ["1501:dead:exchange_missing"])
    })
    .await
}

#[tokio::test]
async fn the_message_that_closes_a_channel_is_found_among_many_in_flight() -> Result<()> {
    let stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    let permissions = json!({ "exchange": "outbox", "write": "^order\\.Placed$", "read": ".*" });
    broker.manage(
        "PUT",
        &format!("topic-permissions/{}/app", stack.vhost),
        &permissions,
    )?;
    stack.configure("[relay]\nmax_attempts = 1")?;
    stack.setup().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_id, type)
            SELECT n, CASE WHEN n IN (200, 201, 450) THEN 'Secret' ELSE 'Placed' END
            FROM generate_series(1, 600) n",
        )
        .await?;
    stack.once().await?;
    assert_eq!(
        stack.letters().await?,
        [
            "200:dead:forbidden",
            "201:dead:forbidden",
            "450:dead:forbidden"
        ]
    );
    assert_eq!(
        stack
            .audit_where("type = 'Placed'")
            .await?
            .but_for_repeats(),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn a_forbidden_fixed_exchange_blocks_and_makes_no_dead_letters() -> Result<()> {
    let stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    let allow = |write: &str| {
        broker.manage(
            "PUT",
            &format!("permissions/{}/app", stack.vhost),
            &json!({ "configure": ".*", "write": write, "read": ".*" }),
        )
    };
    allow("^$")?;
    let relay = stack.relay().await?;
    stack.insert(50, 5).await?;
    assert!(relay.reaches("blocked").await?.contains("set_permissions"));
    allow(".*")?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(stack.letters().await?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_route_can_drop_or_hold_what_is_unroutable() -> Result<()> {
    let stack = stack().await?;
    stack.configure(
        "[relay]\n\
         retry_delay = '100ms'\n\
         [[route]]\n\
         when = \"aggregate == 'news'\"\n\
         unroutable = 'drop'\n\
         [[route]]\n\
         when = \"aggregate == 'command'\"\n\
         unroutable = 'hold'",
    )?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_type, aggregate_id)
            VALUES ('news', 'a'), ('command', 'a'), ('command', 'a'), ('other', 'a')",
        )
        .await?;
    let sorted = async || {
        stack
            .letters()
            .await
            .map(|mut letters| (letters.sort(), letters).1)
    };
    eventually("the letters", async || {
        Ok(sorted().await? == ["2:retrying:unroutable", "3:held:held", "4:dead:no_route"])
    })
    .await?;
    stack.amqp.bind(QUEUE, "outbox", "command.*").await?;
    relay.publishes(2).await?;
    assert_eq!(drained_ids(&stack).await?, ["2", "3"]);
    Ok(())
}

#[tokio::test]
async fn at_max_held_and_without_a_spool_the_rest_stays_in_the_wal() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[relay]\nmax_held = 10\nmax_spool_bytes = 0")?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(&format!("{COLUMNS} ('0', 'A', 'bad', '[1]')"))
        .await?;
    stack.insert(300, 1).await?;
    assert!(relay.reaches("blocked").await?.contains("max_held"));
    stack
        .sql
        .until("SELECT count(*) = 10 FROM postrider.dead_letters")
        .await?;
    stack
        .cli(&["dlq", "discard", "--state", "dead", "--yes"])
        .await?
        .ok()?;
    relay.publishes(300).await?;
    assert_eq!(stack.audit_where("id > 1").await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_header_that_crashes_the_brokers_channel_holds_up_no_other_key() -> Result<()> {
    let stack = stack().await?;
    stack
        .amqp
        .declare_queue("stream", &[("x-queue-type", "stream")])
        .await?;
    stack.amqp.bind("stream", "outbox", "#").await?;
    stack.setup().await?;
    stack
        .sql
        .run(&format!(
            r#"{COLUMNS} ('a', 'A', '1', NULL),
            ('b', 'A', '2', '{{"x-stream-filter-value": 42}}'), ('c', 'A', '3', NULL)"#
        ))
        .await?;
    stack.once().await?;
    let stored = stack.amqp.read_stream("stream").await?;
    // Brokers before 3.13 don't look at that header.
    let is_stored = stored.iter().any(|message| message.id() == "2");
    assert_eq!(
        stack.letters().await?,
        if is_stored {
            vec![]
        } else {
            vec!["2:dead:rejected"]
        }
    );
    assert_eq!(stack.expected("id <> 2").await?.audit(&stored).lost, 0);
    Ok(())
}
