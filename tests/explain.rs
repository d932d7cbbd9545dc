//! `postrider explain` finds an event wherever it is, and never calls it delivered without cause.

use postrider_testkit::{RabbitMq, Result, Stack};
use serde_json::{Value, json};

use crate::{CLEAN, stack};

async fn explain(stack: &Stack, arguments: &str) -> Result<Value> {
    let words: Vec<&str> = ["explain", "--json"]
        .into_iter()
        .chain(arguments.split(' '))
        .collect();
    stack.cli(&words).await?.json()
}

/// Each message as `event route state basis`.
async fn states(stack: &Stack, arguments: &str) -> Result<Vec<String>> {
    let mut states = Vec::new();
    for event in explain(stack, arguments).await?.as_array().unwrap() {
        for message in event["messages"].as_array().unwrap() {
            let parts = [
                &event["id"],
                &message["route"],
                &message["state"],
                &message["basis"],
            ];
            states.push(parts.map(|part| part.as_str().unwrap()).join(" "));
        }
    }
    Ok(states)
}

async fn insert(stack: &Stack, values: &str) -> Result<()> {
    let insert =
        format!("INSERT INTO outbox (aggregate_id, type, payload, headers) VALUES {values}");
    stack.sql.run(&insert).await
}

#[tokio::test]
async fn a_keys_events_are_found_delivered_dead_held_and_unread() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    insert(
        &stack,
        "('k', 'A', '', NULL), ('other', 'A', '', NULL), ('k', 'A', '', '5'), ('k', 'A', '', NULL)",
    )
    .await?;
    stack.once().await?;
    insert(&stack, "('k', 'A', '', NULL)").await?;
    stack
        .sql
        .run("SELECT postrider.emit('order', 'k', 'A', id => 'emitted')")
        .await?;
    let slot = "SELECT string_agg(slot_name || confirmed_flush_lsn, ' ') FROM pg_replication_slots";
    let before = stack.sql.text(slot).await?;

    assert_eq!(
        states(&stack, "--key k").await?,
        [
            "emitted default unread record",
            "1 default delivered inferred",
            "3 default dead_letter record",
            "4 default dead_letter record",
            "5 default unread record",
        ]
    );
    let held = &explain(&stack, "--id 4").await?[0]["messages"][0];
    assert_eq!([&held["letter"], &held["behind"]], [2, 1]);
    assert_eq!(
        states(&stack, "--id emitted").await?,
        ["emitted default unread record"]
    );
    assert_eq!(
        states(&stack, "--key k --limit 1").await?,
        ["3 default dead_letter record", "5 default unread record"]
    );
    for absent in ["003", "o'; --"] {
        stack
            .cli(&["explain", "--id", absent])
            .await?
            .expect(1, &["No such event"])?;
    }
    stack.cli(&["explain"]).await?.expect(2, &["--key"])?;
    stack
        .sql
        .until(&format!("SELECT ({slot}) = '{before}'"))
        .await
}

#[tokio::test]
async fn it_names_the_bound_queue_that_does_not_take_an_event_and_each_routes_own_state()
-> Result<()> {
    let stack = stack().await?;
    let port = RabbitMq::shared().await?.management_port;
    stack.configure(&format!(
        "[rabbitmq]\nmanagement_url = 'http://127.0.0.1:{port}'\n[[outbox]]\nafter_publish = 'mark'\n\
         [[route]]\nname = 'audit'\nwhen = 'type == \"Audited\"'\nexchange = 'audit'\ncontinue = true\n\
         [[route]]\nname = 'main'\n\
         [[queue]]\nname = 'billing'\nbindings = [{{ exchange = 'outbox', routing_key = 'order.Paid' }}]"
    ))?;
    let relay = stack.relay().await?;
    insert(
        &stack,
        "('4711', 'Placed', '', NULL), ('4711', 'Audited', '', NULL)",
    )
    .await?;
    stack.caught_up().await?;

    assert_eq!(
        states(&stack, "--key 4711").await?,
        [
            "1 main delivered record",
            "2 audit dead_letter record",
            "2 main delivered inferred"
        ]
    );
    let events = explain(&stack, "--key 4711").await?;
    let placed = &events[0]["messages"][0];
    assert_eq!(
        [&placed["exchange"], &placed["routing_key"]],
        ["outbox", "order.Placed"]
    );
    assert_eq!(placed["queues"], json!(["orders"]));
    assert_eq!(placed["other_queues"], json!(["billing"]));
    assert_eq!(events[1]["messages"][0]["queues"], json!([]));
    stack
        .cli(&["explain", "--id", "1"])
        .await?
        .expect(0, &["delivered (on record)", "Not by", "billing"])?;

    stack.caught_up().await?;
    assert!(relay.is("streaming")?);
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn existing_rows_are_unread_and_a_row_in_a_hole_is_not_called_delivered() -> Result<()> {
    let stack = stack().await?;
    insert(&stack, "('k', 'A', '', NULL)").await?;
    stack
        .cli(&["setup", "--existing-rows", "publish"])
        .await?
        .ok()?;
    assert_eq!(states(&stack, "--id 1").await?, ["1 default unread record"]);
    stack.once().await?;
    assert_eq!(
        states(&stack, "--id 1").await?,
        ["1 default delivered inferred"]
    );

    stack
        .sql
        .run("ALTER PUBLICATION postrider DROP TABLE outbox")
        .await?;
    insert(&stack, "('k', 'A', '', NULL)").await?;
    stack
        .sql
        .run("ALTER PUBLICATION postrider ADD TABLE outbox")
        .await?;
    assert_eq!(
        states(&stack, "--id 2").await?,
        ["2 default unknown inferred"]
    );
    Ok(())
}

#[tokio::test]
async fn an_event_in_the_spool_is_found_with_the_letter_that_it_waits_for() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[relay]\nmax_held = 2")?;
    let _relay = stack.relay().await?;
    insert(&stack, "('0', 'A', '', '5')").await?;
    stack.insert(5000, 1).await?;
    stack
        .sql
        .until("SELECT count(*) > 0 FROM postrider.spool")
        .await?;
    let message = &explain(&stack, "--id 10").await?[0]["messages"][0];
    assert_eq!(
        [&message["state"], &message["basis"]],
        ["spooled", "record"]
    );
    assert_eq!(message["behind"], 1);
    Ok(())
}

#[tokio::test]
async fn a_discarded_event_and_one_in_a_gap_are_not_called_delivered() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    insert(&stack, "('k', 'A', '', NULL), ('k', 'A', '', '5')").await?;
    stack.once().await?;
    stack
        .cli(&["dlq", "discard", "--all", "--yes"])
        .await?
        .ok()?;
    stack.once().await?;
    crate::recovery::drop_slot(&stack).await?;
    insert(&stack, "('k', 'A', '', NULL)").await?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    insert(&stack, "('k', 'A', '', NULL)").await?;
    stack.once().await?;
    let expected = [
        "1 default delivered inferred",
        "2 default discarded record",
        "3 default unknown inferred",
        "4 default delivered inferred",
    ];
    assert_eq!(states(&stack, "--key k").await?, expected);
    Ok(())
}
