//! A database that moves to another server: by a promotion, by `pg_upgrade`, or in a dump.

use postrider_testkit::{OUTBOX, Postgres, Result, Signal, Stack};

use crate::{
    CLEAN,
    inbox::{Consumed, app_id},
    recovery::{OPEN_TRANSACTION, RECOVER_ALONE, add, load, recover, writes_some},
    stack,
};

async fn move_to(stack: &mut Stack, postgres: Postgres) -> Result<()> {
    stack.sql = postgres.connect().await?;
    stack.postgres_url = postgres.url();
    stack.postgres = postgres;
    Ok(())
}

#[tokio::test]
async fn a_relay_recovers_by_itself_from_a_promotion_without_its_slot() -> Result<()> {
    let mut stack = stack().await?;
    let standby = stack.postgres.standby("").await?;
    let hosts = format!(":{},127.0.0.1:{}/", stack.postgres.port, standby.port);
    let old_host = format!(":{}/", stack.postgres.port);
    stack.postgres_url = stack.postgres.url().replace(&old_host, &hosts);
    stack.configure(RECOVER_ALONE)?;
    let relay = stack.relay().await?;
    let writers = load(&format!(
        "{}?target_session_attrs=read-write",
        stack.postgres_url
    ));
    relay.publishes(1000).await?;

    // Later transactions are settled while this one is open, and it commits when the relay can't read it.
    let open = stack.postgres.connect().await?;
    open.run(OPEN_TRANSACTION).await?;
    writes_some(&stack).await?;
    stack.caught_up().await?;
    stack.caught_up().await?;
    relay.signal(Signal::SIGSTOP)?;
    let end_stream = "SELECT pg_terminate_backend(active_pid, 5000) FROM pg_replication_slots
        WHERE slot_name = 'postrider'";
    stack.sql.run(end_stream).await?;
    open.run("COMMIT").await?;
    writes_some(&stack).await?;
    stack.postgres.stop(Signal::SIGINT, 30).await?;
    move_to(&mut stack, standby).await?;
    stack.sql.run("SELECT pg_promote()").await?;
    writes_some(&stack).await?;
    relay.signal(Signal::SIGCONT)?;

    let is_recovered = "SELECT count(*) = 1 FROM postrider.holes WHERE state = 'recovered'";
    stack.sql.until(is_recovered).await?;
    writes_some(&stack).await?;
    writers.stop().await?;
    stack.caught_up().await?;
    assert_eq!(Consumed::from(&stack).await?.audit(&stack).await?, CLEAN);
    Ok(())
}

/// Returns the report of the recovery.
async fn upgrades_with_no_repeat(from: u32) -> Result<serde_json::Value> {
    let mut stack = stack().await?;
    move_to(&mut stack, Postgres::start_version(from).await?).await?;
    stack.sql.run(OUTBOX).await?;
    let relay = stack.relay().await?;
    let writers = load(&stack.postgres_url);
    relay.publishes(1000).await?;
    relay.terminate().await?;
    writes_some(&stack).await?;
    writers.stop().await?;
    stack.once().await?;

    stack.postgres.upgrade(18).await?;
    stack.sql = stack.postgres.connect().await?;
    let writers = load(&stack.postgres_url);
    writes_some(&stack).await?;
    let relay = stack.spawn()?;
    assert!(relay.reaches("halted").await?.contains("postrider recover"));
    let report = recover(&stack).await?;
    relay.reaches("streaming").await?;
    writes_some(&stack).await?;
    writers.stop().await?;
    stack.caught_up().await?;

    let consumed = Consumed::from(&stack).await?;
    assert_eq!(consumed.audit(&stack).await?, CLEAN);
    assert_eq!(consumed.dropped, 0);
    let first = app_id(&consumed.handled[0]);
    assert!(
        consumed
            .handled
            .iter()
            .all(|message| app_id(message) == first)
    );
    Ok(report)
}

#[tokio::test]
async fn pg_upgrade_from_16_loses_the_slot_and_one_recovery_repeats_nothing() -> Result<()> {
    assert_eq!(upgrades_with_no_repeat(16).await?["kept_slot"], false);
    Ok(())
}

#[tokio::test]
async fn pg_upgrade_from_17_takes_a_drained_slot_and_one_recovery_repeats_nothing() -> Result<()> {
    assert_eq!(upgrades_with_no_repeat(17).await?["kept_slot"], true);
    Ok(())
}

#[tokio::test]
async fn a_dump_that_was_taken_under_load_is_recovered_where_it_is_restored() -> Result<()> {
    let mut stack = stack().await?;
    let relay = stack.relay().await?;
    let writers = load(&stack.postgres_url);
    relay.publishes(1000).await?;
    relay.terminate().await?;
    writes_some(&stack).await?;
    let dump = stack.postgres.dump().await?;
    writers.stop().await?;

    move_to(&mut stack, Postgres::start("").await?).await?;
    // The old horizon then lies among this server's ids, after those of the restored rows.
    stack.postgres.restore(&dump).await?;
    let burn = "DO $$ BEGIN FOR n IN 1..5000 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$";
    stack.sql.run(burn).await?;
    let writers = load(&stack.postgres_url);
    writes_some(&stack).await?;
    stack
        .cli(&["recover", "--dry-run"])
        .await?
        .expect(0, &["they all count as missed", "new rows have the app_id"])?;
    recover(&stack).await?;
    let _relay = stack.relay().await?;
    writes_some(&stack).await?;
    writers.stop().await?;
    stack.caught_up().await?;
    assert_eq!(Consumed::from(&stack).await?.audit(&stack).await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn ids_that_are_used_again_after_a_restore_pass_the_inbox_and_restored_rows_do_not()
-> Result<()> {
    let mut stack = stack().await?;
    stack.setup().await?;
    add(&stack, "sent before the dump").await?;
    stack.once().await?;
    add(&stack, "sent after the dump").await?;
    let dump = stack.postgres.dump().await?;
    add(&stack, "erased").await?;
    stack.once().await?;

    move_to(&mut stack, Postgres::start("").await?).await?;
    stack.postgres.restore(&dump).await?;
    add(&stack, "has the erased id").await?;
    recover(&stack).await?;
    add(&stack, "live").await?;
    stack.once().await?;
    let expected = [
        "sent before the dump",
        "sent after the dump",
        "erased",
        "has the erased id",
        "live",
    ];
    assert_eq!(Consumed::from(&stack).await?.bodies(), expected);
    Ok(())
}

#[tokio::test]
async fn random_ids_keep_their_app_id_through_a_dump_and_marked_rows_stay_unsent() -> Result<()> {
    let mut stack = stack().await?;
    stack.sql.run("DROP TABLE outbox").await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'")?;
    stack.setup().await?;
    let insert = "INSERT INTO outbox (aggregate_type, type) VALUES ('order', 'Placed')";
    stack.sql.run(insert).await?;
    stack.once().await?;
    stack.sql.run(insert).await?;
    let dump = stack.postgres.dump().await?;

    move_to(&mut stack, Postgres::start("").await?).await?;
    stack.postgres.restore(&dump).await?;
    assert_eq!(recover(&stack).await?["rows"], 1);
    stack.sql.run(insert).await?;
    stack.once().await?;
    stack.cli(&["check"]).await?.ok()?;
    let handled = Consumed::from(&stack).await?.handled;
    let app_ids: Vec<&str> = handled.iter().map(app_id).collect();
    assert_eq!(app_ids, [app_ids[0]; 3]);
    Ok(())
}

#[tokio::test]
async fn a_drained_database_that_is_restored_in_its_own_cluster_can_go_on_with_no_repeat()
-> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack.insert(20, 2).await?;
    stack.once().await?;
    let dump = stack.postgres.dump().await?;
    stack.insert(5, 2).await?;
    stack.once().await?;
    let erase = "DROP SCHEMA postrider CASCADE; DROP PUBLICATION postrider; DROP TABLE outbox";
    stack.sql.run(erase).await?;
    stack.postgres.restore(&dump).await?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack.cli(&["recover", "--dismiss"]).await?.ok()?;
    stack.insert(5, 2).await?;
    stack.once().await?;
    let consumed = Consumed::from(&stack).await?;
    assert_eq!(consumed.handled.len(), 30);
    assert_eq!(consumed.dropped, 0);
    Ok(())
}
