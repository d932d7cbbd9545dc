//! A backfill resumes where it stopped, and reaches only those whom it is for.

use postrider_testkit::{Daemon, QUEUE, Result, Signal, Stack};
use serde_json::json;

use crate::{
    BILLING, CLEAN, drained_ids,
    recovery::{drop_slot, recover},
    stack,
};

const MARK: &str = "[[outbox]]\nafter_publish = 'mark'\n";
const TWO_ROUTES: &str = "[[route]]\nname = 'main'\ncontinue = true
    [[route]]\nname = 'audit'\nrouting_key = 'audit'\n";
/// The second can't be sent until its headers are repaired, and only `main` sends the third nowhere.
const ROWS: &str = "INSERT INTO outbox (aggregate_type, aggregate_id, headers)
    VALUES ('order', 'a', NULL), ('order', 'b', '5'), ('invoice', 'c', NULL)";
const STORED: &str =
    "SELECT (SELECT count(*) FROM postrider.spool) + (SELECT count(*) FROM postrider.backfills)";

async fn skip_existing(stack: &Stack) -> Result<()> {
    let setup = ["setup", "--existing-rows", "skip"];
    stack.cli(&setup).await?.ok()?;
    Ok(())
}

/// Starts a backfill that would take minutes, and waits until it has saved some progress.
async fn start_slowly(stack: &Stack) -> Result<Daemon> {
    let mut command = stack.command(&["backfill", "--where", "id > 0", "--rate", "20"]);
    let log = stack.files.path().join("backfill");
    let backfill = Daemon::start(&mut command, log, Signal::SIGKILL)?;
    let has_begun = "SELECT count(*) = 1 FROM postrider.backfills WHERE sent > 0";
    stack.sql.until(has_begun).await?;
    Ok(backfill)
}

async fn ids_in(stack: &Stack, queue: &str) -> Result<Vec<String>> {
    let messages = stack.amqp.drain(queue).await?;
    let mut ids: Vec<String> = messages.iter().map(|message| message.id().into()).collect();
    ids.sort();
    Ok(ids)
}

async fn repair_and_replay(stack: &Stack) -> Result<()> {
    stack.sql.run("UPDATE outbox SET headers = NULL").await?;
    let replay = ["dlq", "replay", "--all", "--from-table"];
    stack.cli(&replay).await?.ok()?;
    stack.once().await
}

#[tokio::test]
async fn a_killed_backfill_resumes_from_its_copy_and_keeps_earlier_marks() -> Result<()> {
    let stack = stack().await?;
    stack.configure(MARK)?;
    stack.insert(5000, 50).await?;
    let mark = "UPDATE outbox SET published_at = '2020-01-01' WHERE id % 2 = 0";
    stack.sql.run(mark).await?;
    skip_existing(&stack).await?;
    let mut expected = stack.expected("true").await?;
    let again = ["backfill", "--json", "--where", "id > 0"];

    let backfill = start_slowly(&stack).await?;
    stack.cli(&again).await?.expect(1, &["another command"])?;
    drop(backfill);
    // A relay leaves the copy alone.
    let once = stack.cli(&["run", "--once"]).await?;
    once.expect(0, &["Published 0"])?;
    let status = stack.cli(&["status"]).await?;
    let command = "postrider backfill --slot postrider --table public.outbox --where 'id > 0'";
    status.expect(0, &["rows left", command])?;
    stack
        .cli(&["teardown"])
        .await?
        .expect(1, &["--abandon 1"])?;
    stack.sql.run("DELETE FROM outbox WHERE id = 5000").await?;

    let report = stack.cli(&again).await?.json()?;
    let sent_before = report["resumed_after"].as_u64().unwrap();
    assert!((1..2500).contains(&sent_before), "{report}");
    assert_eq!(report["rows"], 5000 - sent_before);
    assert!(report["published"].as_u64().unwrap() <= 5000 - sent_before);
    let messages = stack.amqp.drain(QUEUE).await?;
    assert_eq!(expected.audit(&messages).but_for_repeats(), CLEAN);
    for message in &messages {
        assert_eq!(message.header("event-backfill").as_deref(), Some("true"));
    }
    let is_marked_once =
        "SELECT count(*) FROM outbox WHERE (published_at = '2020-01-01') = (id % 2 = 0)";
    assert_eq!(stack.sql.number(is_marked_once).await?, 4999);
    assert_eq!(stack.sql.number(STORED).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_backfill_that_is_previewed_refused_or_abandoned_leaves_nothing() -> Result<()> {
    let stack = stack().await?;
    stack.sql.run(ROWS).await?;
    stack.insert(2000, 50).await?;
    skip_existing(&stack).await?;
    let preview = stack.cli(&["backfill", "--dry-run", "--json"]).await?;
    let counts = json!({ "rows": 2003, "published": 2002, "dead_letters": 1 });
    assert_eq!(preview.json()?, counts);
    for (flag, value, complaint) in [
        ("--route", "nope", "The routes are: default"),
        ("--queue", "nope", "does not exist"),
        ("--where", "1 / (id - 9) > 0", "division by zero"),
        ("--abandon", "7", "no unfinished backfill 7"),
    ] {
        let refused = stack.cli(&["backfill", flag, value]).await?;
        refused.expect(1, &[complaint])?;
    }
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
    assert_eq!(stack.sql.number(STORED).await?, 0);

    let backfill = start_slowly(&stack).await?;
    let id = stack.sql.text("SELECT id FROM postrider.backfills").await?;
    let abandon = ["backfill", "--abandon", &id];
    stack.cli(&abandon).await?.expect(1, &["another command"])?;
    drop(backfill);
    stack.cli(&abandon).await?.ok()?;
    assert_eq!(stack.sql.number(STORED).await?, 0);
    Ok(())
}

#[tokio::test]
async fn only_the_named_queue_gets_what_its_bindings_take_and_the_replay() -> Result<()> {
    let seen_in_broker = "[rabbitmq]\nmanagement_url = '${MANAGEMENT_URL}'";
    for bindings in [BILLING, seen_in_broker] {
        let stack = stack().await?;
        stack.configure(&format!("{MARK}{bindings}"))?;
        if bindings == seen_in_broker {
            stack.amqp.declare_queue("billing", &[]).await?;
            stack.amqp.bind("billing", "outbox", "order.*").await?;
        }
        stack.sql.run(ROWS).await?;
        skip_existing(&stack).await?;
        stack.cli(&["backfill", "--queue", "billing"]).await?.ok()?;
        assert_eq!(stack.letters().await?, ["2:dead:invalid"]);
        repair_and_replay(&stack).await?;

        let messages = stack.amqp.drain("billing").await?;
        let ids: Vec<&str> = messages.iter().map(|message| message.id()).collect();
        assert_eq!(ids, ["1", "2"]);
        for message in &messages {
            assert_eq!(message.header("event-backfill").as_deref(), Some("true"));
            let routing_key = message.header("postrider-routing-key");
            assert_eq!(routing_key.as_deref(), Some("order.Placed"));
        }
        assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
        let marked = "SELECT count(published_at) FROM outbox";
        assert_eq!(stack.sql.number(marked).await?, 0);
    }
    Ok(())
}

#[tokio::test]
async fn only_the_named_route_gets_the_rows_and_the_replay() -> Result<()> {
    let stack = stack().await?;
    stack.configure(TWO_ROUTES)?;
    stack.amqp.declare_queue("audit", &[]).await?;
    stack.amqp.bind("audit", "outbox", "audit").await?;
    stack.sql.run(ROWS).await?;
    skip_existing(&stack).await?;
    stack.cli(&["backfill", "--route", "audit"]).await?.ok()?;
    assert_eq!(stack.letters().await?, ["2:dead:invalid"]);
    repair_and_replay(&stack).await?;
    assert_eq!(ids_in(&stack, "audit").await?, ["1", "2", "3"]);
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_letter_for_one_queue_keeps_no_row_out_of_a_recovery() -> Result<()> {
    let stack = stack().await?;
    stack.configure(BILLING)?;
    stack.setup().await?;
    drop_slot(&stack).await?;
    let rows = "INSERT INTO outbox (aggregate_id, headers) VALUES ('a', '5'), ('b', '5')";
    stack.sql.run(rows).await?;
    stack.cli(&["backfill", "--queue", "billing"]).await?.ok()?;
    let discard = ["dlq", "discard", "--event-id", "1", "--yes"];
    stack.cli(&discard).await?.ok()?;
    stack.sql.run("UPDATE outbox SET headers = NULL").await?;
    // This is what a leader does with that request.
    let carry_out = "DELETE FROM postrider.dead_letters WHERE request = 'discard'";
    stack.sql.run(carry_out).await?;
    assert_eq!(stack.letters().await?, ["2:dead:invalid"]);
    recover(&stack).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2"]);
    Ok(())
}
