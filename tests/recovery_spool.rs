//! A hole that opens while events are spooled.

use postrider_testkit::{Expected, QUEUE, Result, Stack};

use crate::{
    CLEAN,
    inbox::Consumed,
    recovery::{drop_slot, recover},
    spool::limit,
    stack,
    streams::URL,
};

const COMMITTED: &str =
    "SELECT id::text, aggregate_id, payload FROM committed ORDER BY committed.id";

/// Loses the slot while a full queue keeps events in the spool, and recovers before the queue has room.
async fn recovered(config: &str) -> Result<Stack> {
    let stack = stack().await?;
    let keep_copies = "CREATE TABLE committed (LIKE outbox);
        CREATE FUNCTION copy() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO committed SELECT NEW.*; RETURN NULL; END';
        CREATE TRIGGER copy AFTER INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION copy()";
    stack.sql.run(keep_copies).await?;
    stack.configure(&format!("{config}\n[relay]\nwindow_events = 200"))?;
    limit(&stack, QUEUE, Some(50)).await?;
    let relay = stack.relay().await?;
    stack.insert(1000, 20).await?;
    stack.spool_holds(950..).await?;
    relay.terminate().await?;
    stack.insert(100, 20).await?;
    drop_slot(&stack).await?;
    stack.insert(100, 20).await?;

    let copied = recover(&stack).await?["rows"].as_u64().unwrap();
    assert!((200..=250).contains(&copied), "{copied}");
    stack.insert(100, 20).await?;
    let relay = stack.spawn()?;
    stack.spool_holds(1250..).await?;
    limit(&stack, QUEUE, None).await?;
    stack.caught_up().await?;
    relay.terminate().await?;
    let handled = Consumed::from(&stack).await?.handled;
    let mut expected = Expected::from_query(&stack.sql, COMMITTED).await?;
    assert_eq!(expected.audit(&handled), CLEAN);
    Ok(stack)
}

#[tokio::test]
async fn spooled_events_go_ahead_of_recovered_rows_that_are_kept() -> Result<()> {
    recovered("").await?;
    Ok(())
}

#[tokio::test]
async fn spooled_events_go_ahead_of_recovered_rows_that_are_deleted() -> Result<()> {
    let stack = recovered("[[outbox]]\nafter_publish = 'delete'").await?;
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_stream_loses_nothing_to_a_recovery_while_another_route_is_spooled() -> Result<()> {
    let routes = format!("{URL}[[route]]\nstream = 'all'\ncontinue = true\n[[route]]");
    let stack = recovered(&routes).await?;
    let mut expected = Expected::from_query(&stack.sql, COMMITTED).await?;
    let stored = stack.amqp.read_stream("all").await?;
    assert_eq!(expected.audit(&stored).but_for_repeats(), CLEAN);
    Ok(())
}
