//! Holes that come from a lost, moved or adopted slot.

use postrider_testkit::{OUTBOX, Result, Signal};

use crate::{
    When, drained_ids,
    holes::{AFTER, LOST, halts_and_resets, halts_running_or_stopped},
    stack, stack_with,
};

const CREATE_SLOT: &str = "SELECT pg_create_logical_replication_slot('postrider', 'pgoutput')";
const DROP_SLOT: &str = "pg_drop_replication_slot('postrider')";
const ADVANCE_SLOT: &str = "pg_replication_slot_advance('postrider', pg_current_wal_lsn())";

pub(crate) const LITTLE_WAL: &str = "max_slot_wal_keep_size = 1MB\nmin_wal_size = 32MB";

/// A slot that is being read can only be changed in the moment after its reader is thrown out.
fn with_slot_free(call: &str) -> String {
    format!(
        "DO $$ BEGIN LOOP BEGIN
            PERFORM pg_terminate_backend(active_pid) FROM pg_replication_slots;
            PERFORM {call};
            EXIT;
        EXCEPTION WHEN object_in_use THEN PERFORM pg_sleep(0.001); END; END LOOP; END $$"
    )
}

#[tokio::test]
async fn a_slot_that_is_dropped_halts_the_relay() -> Result<()> {
    let drop = with_slot_free(DROP_SLOT);
    halts_running_or_stopped(&stack().await?, &[&drop, LOST], "is gone").await
}

#[tokio::test]
async fn a_slot_that_is_dropped_and_created_again_halts_the_relay() -> Result<()> {
    let drop = with_slot_free(DROP_SLOT);
    let change = [&drop, LOST, CREATE_SLOT];
    halts_running_or_stopped(&stack().await?, &change, "slot \"postrider\"").await
}

#[tokio::test]
async fn a_slot_that_is_advanced_halts_the_next_relay() -> Result<()> {
    let advance = with_slot_free(ADVANCE_SLOT);
    let change = [LOST, &advance];
    halts_and_resets(&stack().await?, &change, When::Stopped, "was advanced").await
}

#[tokio::test]
async fn a_slot_that_is_advanced_halts_a_running_relay() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    relay.signal(Signal::SIGSTOP)?;
    stack
        .sql
        .run("SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots")
        .await?;
    stack.sql.run(LOST).await?;
    stack.sql.run(&with_slot_free(ADVANCE_SLOT)).await?;
    relay.signal(Signal::SIGCONT)?;
    assert!(relay.reaches("halted").await?.contains("was advanced"));
    Ok(())
}

/// Statements that write more WAL than [`LITTLE_WAL`] lets a slot keep.
pub(crate) fn overflow() -> Vec<&'static str> {
    let next_segment = [
        "CREATE TEMP TABLE IF NOT EXISTS t (); SELECT txid_current(), pg_switch_wal()",
        "SELECT txid_current()",
    ];
    let mut statements = next_segment.repeat(4);
    statements.push("CHECKPOINT");
    statements
}

#[tokio::test]
async fn an_invalidated_slot_halts_the_next_relay() -> Result<()> {
    let stack = stack_with(LITTLE_WAL).await?;
    let change = [vec![LOST], overflow()].concat();
    halts_and_resets(&stack, &change, When::Stopped, "invalidated").await
}

#[tokio::test]
async fn an_invalidated_slot_halts_a_running_relay() -> Result<()> {
    let stack = stack_with(LITTLE_WAL).await?;
    let relay = stack.relay().await?;
    relay.signal(Signal::SIGSTOP)?;
    for statement in overflow() {
        stack.sql.run(statement).await?;
    }
    relay.signal(Signal::SIGCONT)?;
    assert!(relay.reaches("halted").await?.contains("invalidated"));
    Ok(())
}

#[tokio::test]
async fn a_reset_keeps_the_backlog_of_a_slot_that_is_still_valid() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    stack
        .sql
        .run(&format!("DROP TABLE outbox; {OUTBOX}"))
        .await?;
    stack.configure("[[outbox]]\nafter_publish = 'delete'")?;
    stack.insert(2, 1).await?;
    stack.cli(&["reset"]).await?.expect(2, &["--accept-gap"])?;
    stack
        .cli(&["reset", "--accept-gap"])
        .await?
        .expect(0, &["Kept the slot"])?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2", "3"]);
    // The new table's rows have the same ids, and were never delivered.
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 2);
    Ok(())
}

async fn adopted_slot_halts_after(history: &[&str]) -> Result<()> {
    let stack = stack().await?;
    for statement in history {
        stack.sql.run(statement).await?;
    }
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["may be missing"])?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack.sql.run(AFTER).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["-2"]);
    Ok(())
}

#[tokio::test]
async fn an_adopted_slot_that_is_older_than_its_publication_halts() -> Result<()> {
    // The rows are deleted, so only Postgres' own complaint is left to show the hole.
    adopted_slot_halts_after(&[
        CREATE_SLOT,
        LOST,
        "TRUNCATE outbox",
        "CREATE PUBLICATION postrider FOR TABLE outbox",
    ])
    .await
}

#[tokio::test]
async fn an_adopted_slot_that_is_older_than_the_tables_place_in_its_publication_halts() -> Result<()>
{
    adopted_slot_halts_after(&[
        "CREATE PUBLICATION postrider",
        CREATE_SLOT,
        LOST,
        "ALTER PUBLICATION postrider ADD TABLE outbox",
    ])
    .await
}
