//! `postrider tail` shows what commits, and costs the relay and the database nothing.

use std::process::Stdio;

use postrider_testkit::{Daemon, Result, Signal, Stack, eventually};
use serde_json::Value;

use crate::{CLEAN, stack, stack_with};

const NO_TAIL_IS_LEFT: &str =
    "SELECT NOT EXISTS (SELECT FROM pg_replication_slots WHERE temporary)";
const STARTED: &str = "Ctrl-C ends it.\n";

fn spawn(stack: &Stack, log: &str, arguments: &str) -> Result<Daemon> {
    let words: Vec<&str> = ["tail"]
        .into_iter()
        .chain(arguments.split_whitespace())
        .collect();
    let log = stack.files.write(log, "")?;
    Daemon::start(&mut stack.command(&words), log, Signal::SIGKILL)
}

async fn says(tail: &Daemon, phrase: &str) -> Result<()> {
    let outcome = eventually(phrase, async || Ok(tail.log().contains(phrase))).await;
    outcome.map_err(|error| error.context(tail.log()))
}

async fn start(stack: &Stack, log: &str, arguments: &str) -> Result<Daemon> {
    let tail = spawn(stack, log, arguments)?;
    says(&tail, STARTED).await?;
    Ok(tail)
}

/// What a tail with a limit has printed by its end.
async fn output(mut tail: Daemon) -> Result<String> {
    assert!(tail.wait(30).await?.success(), "{}", tail.log());
    Ok(tail.log().split_once(STARTED).unwrap().1.to_owned())
}

/// Each event of a JSON tail, as `id:routes`.
async fn events(tail: Daemon) -> Result<Vec<String>> {
    let mut events = Vec::new();
    for line in output(tail).await?.lines() {
        let event: Value = serde_json::from_str(line)?;
        let messages = event["messages"].as_array().unwrap();
        let routes: Vec<_> = messages
            .iter()
            .map(|message| message["route"].as_str().unwrap())
            .collect();
        events.push(format!(
            "{}:{}",
            event["id"].as_str().unwrap(),
            routes.join("+")
        ));
    }
    Ok(events)
}

#[tokio::test]
async fn each_filter_shows_its_events_in_commit_order_beside_a_running_relay() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE TABLE notes (id text, payload text)")
        .await?;
    stack.configure(
        "outbox = [{ table = 'public.outbox' }, { table = 'public.notes' }]\n\
         [[route]]\nname = 'paid'\nwhen = 'type == \"Paid\" and row.headers is defined'\n\
         exchange = 'paid'\nunroutable = 'drop'\ncontinue = true\n\
         [[route]]\nname = 'all'\nunroutable = 'drop'",
    )?;
    let relay = stack.relay().await?;
    let epoch = stack
        .sql
        .number("SELECT epoch FROM postrider.checkpoints")
        .await?;
    stack.insert(1, 1).await?;
    let all = start(&stack, "all", "--json --limit 5").await?;
    let by_table = start(&stack, "table", "--json --limit 1 --table notes").await?;
    let by_key_and_type = start(&stack, "key", "--json --limit 1 --key b --type Paid").await?;
    let by_route = start(&stack, "route", "--json --limit 2 --route paid").await?;
    let write = "INSERT INTO outbox (aggregate_id, type, payload) VALUES ('a', 'Paid', ''), ('b', 'Placed', '');
        SELECT postrider.emit('other', 'b', 'Sent', id => 'e');
        INSERT INTO notes VALUES ('n', '');
        INSERT INTO outbox (aggregate_id, type, payload) VALUES ('b', 'Paid', '')";
    stack.sql.run(write).await?;

    assert_eq!(
        events(all).await?,
        ["2:paid+all", "3:all", "e:all", "n:all", "4:paid+all"]
    );
    assert_eq!(events(by_table).await?, ["n:all"]);
    assert_eq!(events(by_key_and_type).await?, ["4:paid+all"]);
    assert_eq!(events(by_route).await?, ["2:paid", "4:paid"]);
    stack
        .cli(&["tail", "--route", "payd"])
        .await?
        .expect(1, &["The routes are: paid, all"])?;

    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert!(relay.is("streaming")?);
    assert_eq!(
        stack
            .sql
            .number("SELECT epoch FROM postrider.checkpoints")
            .await?,
        epoch
    );
    Ok(())
}

#[tokio::test]
async fn a_rows_control_characters_are_escaped_and_a_dead_letter_shows_its_reason() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let text = start(&stack, "text", "--limit 2").await?;
    let json = start(&stack, "json", "--limit 1 --json").await?;
    let awkward = "a\u{1b}[2J\r\n\u{9b}\u{202e}";
    let write = format!(
        "INSERT INTO outbox (aggregate_id, type, payload, headers)
        VALUES ('{awkward}', '{awkward}', '{awkward}', NULL), ('b', 'A', '', '5')"
    );
    stack.sql.run(&write).await?;
    let text = output(text).await?;
    let json = output(json).await?;
    for printed in [&text, &json] {
        let is_plain = |letter: char| letter == '\n' || (' '..='~').contains(&letter);
        assert!(printed.chars().all(is_plain), "{printed:?}");
    }
    assert_eq!(text.lines().count(), 4, "{text}");
    assert!(
        text.contains("route default: a dead letter (invalid): column headers"),
        "{text}"
    );
    assert_eq!(
        serde_json::from_str::<Value>(&json)?["messages"][0]["body"],
        awkward
    );
    Ok(())
}

#[tokio::test]
async fn a_killed_tail_leaves_no_slot_even_while_it_waits_for_a_transaction() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let tail = start(&stack, "streaming", "").await?;
    assert_eq!(stack.sql.text(NO_TAIL_IS_LEFT).await?, "f");
    tail.signal(Signal::SIGKILL)?;
    stack.sql.until(NO_TAIL_IS_LEFT).await?;

    let application = stack.postgres.connect().await?;
    application
        .run("BEGIN; INSERT INTO outbox DEFAULT VALUES")
        .await?;
    let tail = spawn(&stack, "waiting", "")?;
    says(&tail, "Waiting for the transactions").await?;
    stack
        .sql
        .until(&format!("SELECT NOT ({NO_TAIL_IS_LEFT})"))
        .await?;
    tail.signal(Signal::SIGKILL)?;
    stack.sql.until(NO_TAIL_IS_LEFT).await?;
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM pg_replication_slots")
            .await?,
        1
    );
    Ok(())
}

#[tokio::test]
async fn a_tail_releases_the_wal_that_it_has_read_and_gives_up_when_nobody_reads_its_output()
-> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    let tail = start(&stack, "reading", "").await?;
    stack.insert(10, 1).await?;
    let written = stack.sql.text("SELECT pg_current_wal_lsn()").await?;
    let has_passed = format!(
        "SELECT confirmed_flush_lsn >= '{written}' FROM pg_replication_slots WHERE temporary"
    );
    stack.sql.until(&has_passed).await?;
    drop(tail);
    stack.sql.until(NO_TAIL_IS_LEFT).await?;

    let mut command = stack.command(&["tail", "--max-lag-bytes", "1000000"]);
    let log = stack.files.write("stalled", "")?;
    let mut stalled = command
        .stdout(Stdio::piped())
        .stderr(std::fs::File::create(&log)?)
        .spawn()?;
    let has_said = |phrase| Ok(std::fs::read_to_string(&log)?.contains(phrase));
    eventually("the tail to start", async || has_said(STARTED)).await?;
    stack.insert(20_000, 10).await?;
    eventually("the tail to end", async || {
        Ok(stalled.try_wait()?.is_some())
    })
    .await?;
    assert!(has_said("--max-lag-bytes")?);
    stack.sql.until(NO_TAIL_IS_LEFT).await
}

#[tokio::test]
async fn a_tail_does_not_take_the_walsender_that_a_stopped_relay_needs() -> Result<()> {
    let stack = stack_with("max_wal_senders = 2").await?;
    stack.setup().await?;
    stack
        .sql
        .until("SELECT count(*) = 0 FROM pg_stat_replication")
        .await?;
    let _first = start(&stack, "first", "").await?;
    stack
        .cli(&["tail"])
        .await?
        .expect(1, &["max_wal_senders leaves 1 free"])?;
    stack.relay().await?;
    Ok(())
}
