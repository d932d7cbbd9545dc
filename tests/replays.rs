//! Operators' replays and edits of dead letters.

use postrider_testkit::{Finished, QUEUE, Result};
use serde_json::json;

use crate::{dead_letters::COLUMNS, drained_ids, stack};

#[tokio::test]
async fn requests_wait_for_a_relay_and_go_through_todays_routes() -> Result<()> {
    let stack = stack().await?;
    stack.configure(
        "[[route]]\n\
         name = 'fine'\n\
         continue = true\n\
         [[route]]\n\
         name = 'broken'\n\
         routing_key = '{{ payload.missing }}'",
    )?;
    stack.setup().await?;
    stack
        .sql
        .run(&format!(
            "{COLUMNS} (E'\\x1b[2Jk', 'A', '{{\"amount\": 10.50}}', NULL)"
        ))
        .await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);

    let listed = stack
        .cli(&[
            "dlq", "list", "--json", "--since", "1h", "--route", "broken",
        ])
        .await?
        .json()?;
    let fields = ["id", "event_id", "key", "state", "reason", "attempts"]
        .map(|field| listed[0][field].clone());
    assert_eq!(
        json!(fields),
        json!([1, "1", "\u{1b}[2Jk", "dead", "template", 1])
    );
    assert_eq!(
        stack
            .cli(&["dlq", "list", "--json", "--since", "2999-01-01"])
            .await?
            .json()?,
        json!([])
    );
    for command in [
        &["list"][..],
        &["summary"],
        &["show", "1"],
        &["replay", "1", "--dry-run"],
    ] {
        let printed = stack.cli(&[&["dlq"], command].concat()).await?.ok()?;
        assert!(
            printed.contains("template") && !printed.contains('\u{1b}'),
            "{printed}"
        );
    }
    stack
        .cli(&["dlq", "show", "99"])
        .await?
        .expect(1, &["no dead letter 99"])?;
    stack
        .cli(&["dlq", "edit", "1", "--set", "headers={"])
        .await?
        .expect(1, &["takes JSON"])?;
    let mut edit = stack.command(&["dlq", "edit", "1"]);
    edit.env("EDITOR", "sed -i.old s/10.50/11.50/");
    Finished::run(edit, "").await?.ok()?;
    let shown = stack.cli(&["dlq", "show", "1", "--json"]).await?.json()?;
    assert_eq!(
        [&shown["row"]["payload"], &shown["original_row"]["payload"]],
        ["{\"amount\": 11.50}", "{\"amount\": 10.50}"]
    );

    stack
        .cli(&["dlq", "replay", "1"])
        .await?
        .expect(0, &["queued", "no relay is running"])?;
    stack.configure(
        "[[route]]\n\
         name = 'fine'\n\
         continue = true\n\
         [[route]]\n\
         name = 'mended'\n\
         routing_key = 'order.mended'",
    )?;
    stack.once().await?;
    let [message] = &stack.amqp.drain(QUEUE).await?[..] else {
        panic!("not one message")
    };
    assert_eq!(message.id(), "1");
    assert_eq!(&*message.routing_key, "order.mended");
    assert_eq!(message.text(), "{\"amount\": 11.50}");
    assert!(stack.letters().await?.is_empty());
    Ok(())
}

#[tokio::test]
async fn a_rate_spreads_a_replay_out() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type) SELECT 'stray' FROM generate_series(1, 1000)")
        .await?;
    stack.once().await?;
    stack.amqp.bind(QUEUE, "outbox", "stray.*").await?;
    stack
        .cli(&["dlq", "replay", "--all", "--rate", "2"])
        .await?
        .ok()?;
    assert_eq!(
        stack
            .sql
            .text("SELECT max(due_at) - min(due_at) FROM postrider.dead_letters")
            .await?,
        "00:08:19.5"
    );
    let relay = stack.relay().await?;
    relay.publishes(4).await?;
    relay.terminate().await?;
    let sent = drained_ids(&stack).await?;
    assert!(
        sent.len() < 500 && sent[..4] == ["1", "2", "3", "4"],
        "{sent:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_replay_that_has_nothing_to_send_keeps_its_letter() -> Result<()> {
    let stack = stack().await?;
    stack.configure(
        "[[route]]\ncontinue = true\n[[route]]\nwhen = \"type == 'A'\"\nrouting_key = 'nowhere'",
    )?;
    let _relay = stack.relay().await?;
    stack
        .sql
        .run(&format!("{COLUMNS} ('k', 'A', '1', NULL)"))
        .await?;
    stack
        .sql
        .until("SELECT count(*) = 1 FROM postrider.dead_letters")
        .await?;
    for (mistake, letter) in [
        ("type=B", "1:dead:no_route"),
        ("headers=[1]", "1:dead:invalid"),
    ] {
        stack
            .cli(&["dlq", "edit", "1", "--set", mistake])
            .await?
            .ok()?;
        stack
            .cli(&["dlq", "replay", "1"])
            .await?
            .expect(1, &["1 failed again"])?;
        assert_eq!(stack.letters().await?, [letter]);
    }
    Ok(())
}
