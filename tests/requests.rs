//! An operator's request is carried out, or the command says that it was not.

use postrider_testkit::{Proxy, QUEUE, RabbitMq, Result, Stack, eventually};

use crate::{drained_ids, stack};

/// Makes dead letters of three events that no queue takes.
async fn park_three(stack: &Stack) -> Result<()> {
    stack.setup().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_type, payload) SELECT 'stray', 'first' FROM generate_series(1, 3)",
        )
        .await?;
    stack.once().await
}

#[tokio::test]
async fn a_discard_and_an_edit_win_over_a_replay_that_waits_for_the_broker() -> Result<()> {
    let mut stack = stack().await?;
    let broker = Proxy::to(RabbitMq::shared().await?.port)?;
    stack.amqp_url = RabbitMq::url_at(broker.port, &stack.vhost);
    park_three(&stack).await?;
    stack.amqp.bind(QUEUE, "outbox", "stray.*").await?;
    let relay = stack.relay().await?;
    broker.set_down(true);
    relay.reaches("reconnecting").await?;

    let change = async {
        stack
            .sql
            .until("SELECT count(request) = 3 FROM postrider.dead_letters")
            .await?;
        // A letter of its own shows when the leader has looked at the requests.
        stack.cli(&["dlq", "discard", "3"]).await?.ok()?;
        stack.cli(&["dlq", "discard", "2"]).await?.ok()?;
        stack
            .cli(&["dlq", "edit", "1", "--payload", "second"])
            .await?
            .ok()?;
        broker.set_down(false);
        Ok(())
    };
    let (replay, ()) = tokio::try_join!(stack.cli(&["dlq", "replay", "--all"]), change)?;
    replay.expect(1, &["2 were not replayed, because they are discarded"])?;
    stack
        .sql
        .until("SELECT count(*) = 0 FROM postrider.dead_letters")
        .await?;
    let [message] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not one message")
    };
    assert_eq!((message.id(), message.text()), ("1", "second"));
    Ok(())
}

#[tokio::test]
async fn a_letter_that_is_being_sent_is_neither_discarded_nor_edited_and_the_command_says_so()
-> Result<()> {
    let stack = stack().await?;
    park_three(&stack).await?;
    stack
        .amqp
        .declare_queue(
            "full",
            &[("x-max-length", "0"), ("x-overflow", "reject-publish")],
        )
        .await?;
    stack.amqp.bind("full", "outbox", "stray.*").await?;
    let relay = stack.relay().await?;
    stack
        .cli(&["dlq", "replay", "1", "--no-wait"])
        .await?
        .ok()?;
    eventually("a refusal", async || {
        Ok(relay.metric("postrider_nacks_total")? > 0.0)
    })
    .await?;
    stack
        .cli(&["dlq", "edit", "1", "--payload", "second"])
        .await?
        .expect(1, &["was not edited"])?;
    stack
        .cli(&["dlq", "discard", "1", "2"])
        .await?
        .expect(1, &["Discarded 1", "1 were not discarded"])?;

    relay.terminate().await?;
    stack.cli(&["dlq", "discard", "1"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(stack.letters().await?, ["3:dead:unroutable"]);
    Ok(())
}

#[tokio::test]
async fn a_replay_does_not_undo_a_discard_that_is_queued() -> Result<()> {
    let stack = stack().await?;
    park_three(&stack).await?;
    stack.amqp.bind(QUEUE, "outbox", "stray.*").await?;
    stack.cli(&["dlq", "discard", "2"]).await?.ok()?;
    stack
        .cli(&["dlq", "replay", "--all"])
        .await?
        .expect(1, &["1 were not replayed"])?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "3"]);
    Ok(())
}

#[tokio::test]
async fn a_key_goes_on_when_the_letter_that_holds_it_is_deleted_by_sql() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_id, headers) VALUES ('k', '5'), ('k', NULL), ('k', NULL)")
        .await?;
    stack
        .sql
        .until("SELECT count(*) = 3 FROM postrider.dead_letters")
        .await?;
    stack
        .sql
        .run("DELETE FROM postrider.dead_letters WHERE state = 'dead'")
        .await?;
    relay.publishes(2).await?;
    assert_eq!(drained_ids(&stack).await?, ["2", "3"]);
    Ok(())
}

#[tokio::test]
async fn a_damaged_letter_fails_alone() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let store = "SELECT postrider.store_failed(source => NULL, id => n::text, error => '', aggregate => 'order', type => 'A')
        FROM generate_series(1, 5) n";
    stack.sql.run(store).await?;
    let damage = [
        "relation = '{'",
        "tuple = '\\x00ff'",
        "other_routes = '{NULL}', attempts = -1, committed_at = 'infinity', created_at = '-infinity'",
        "due_at = 'infinity'",
    ];
    for (change, id) in damage.iter().zip(1..) {
        stack
            .sql
            .run(&format!(
                "UPDATE postrider.dead_letters SET {change} WHERE id = {id}"
            ))
            .await?;
    }
    for command in [
        &["list"][..],
        &["summary"],
        &["show", "--all"],
        &["replay", "--all", "--dry-run"],
    ] {
        stack.cli(&[&["dlq"], command].concat()).await?.ok()?;
    }
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["3", "5"]);
    assert_eq!(
        stack.letters().await?,
        [
            "1:dead:invalid",
            "2:dead:invalid",
            "4:retrying:publish_failed"
        ]
    );
    stack
        .cli(&["dlq", "show", "1"])
        .await?
        .expect(0, &["is damaged"])
}
