//! A save that fails publishes nothing again, leaks nothing, and harms no application.

use postrider_testkit::{Postgres, Proxy, QUEUE, RabbitMq, Result, Stack, eventually, http_get};

use crate::{CLEAN, drained_ids, stack};

const DELETE: &str = "[[outbox]]\nafter_publish = 'delete'";
const IS_EMPTY: &str = "SELECT count(*) = 0 FROM outbox";

/// Runs `body` for each row that is deleted from, or inserted into, a table. `tries` counts the calls.
async fn add_trigger(stack: &Stack, when: &str, body: &str) -> Result<()> {
    let sql = format!(
        "CREATE SEQUENCE tries; CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS $$
            DECLARE try bigint := nextval('public.tries'); BEGIN {body}; RETURN NULL; END $$;
        CREATE TRIGGER meddle AFTER {when} FOR EACH ROW EXECUTE FUNCTION meddle()"
    );
    stack.sql.run(&sql).await
}

#[tokio::test]
async fn a_full_disk_under_the_dead_letters_blocks_and_repeats_nothing() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    add_trigger(
        &stack,
        "INSERT ON postrider.dead_letters",
        "RAISE disk_full",
    )
    .await?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type) VALUES ('stray')")
        .await?;
    stack.insert(3000, 300).await?;
    let relay = stack.spawn()?;
    stack.sql.until("SELECT last_value > 5 FROM tries").await?;
    assert!(stack.amqp.depth(QUEUE).await? <= 3000);
    assert!(relay.reaches("blocked").await?.contains("disk is full"));

    stack.sql.run("DROP FUNCTION meddle CASCADE").await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit_where("id > 1").await?, CLEAN);
    assert_eq!(stack.letters().await?, ["1:dead:unroutable"]);
    Ok(())
}

async fn refused_cleanup_repeats_and_shows_nothing(code: &str) -> Result<()> {
    let stack = stack().await?;
    stack.configure(DELETE)?;
    let relay = stack.relay().await?;
    let refuse = format!("RAISE EXCEPTION 'append-only: %', OLD USING ERRCODE = '{code}'");
    add_trigger(&stack, "DELETE ON outbox", &refuse).await?;
    stack
        .sql
        .run("INSERT INTO outbox (payload) VALUES ('s3cret')")
        .await?;
    stack.sql.until("SELECT last_value > 3 FROM tries").await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    assert!(relay.reaches("blocked").await?.contains(code));
    let shown = relay.log() + &http_get(relay.port, "/status")?.1;
    assert!(!shown.contains("s3cret"), "{shown}");

    stack.sql.run("DROP FUNCTION meddle CASCADE").await?;
    stack.sql.until(IS_EMPTY).await?;
    assert_eq!(drained_ids(&stack).await?, [""; 0]);
    Ok(())
}

#[tokio::test]
async fn a_trigger_that_refuses_a_cleanup_causes_no_repeat_and_its_words_stay_out_of_sight()
-> Result<()> {
    refused_cleanup_repeats_and_shows_nothing("0A000").await
}

#[tokio::test]
async fn a_trigger_that_refuses_with_the_code_of_a_lock_causes_no_repeat() -> Result<()> {
    refused_cleanup_repeats_and_shows_nothing("55P03").await
}

#[tokio::test]
async fn a_trigger_that_refuses_with_the_code_of_a_shutdown_causes_no_repeat() -> Result<()> {
    refused_cleanup_repeats_and_shows_nothing("57P01").await
}

#[tokio::test]
async fn a_trigger_that_refuses_retention_keeps_its_words_out_of_the_log() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'\nretention = '1s'")?;
    let relay = stack.relay().await?;
    add_trigger(
        &stack,
        "DELETE ON outbox",
        "RAISE EXCEPTION 'append-only: %', OLD",
    )
    .await?;
    stack
        .sql
        .run("INSERT INTO outbox (payload) VALUES ('s3cret')")
        .await?;
    eventually("the warning", async || {
        Ok(relay.log().contains("retention"))
    })
    .await?;
    assert!(!relay.log().contains("s3cret"), "{}", relay.log());
    Ok(())
}

#[tokio::test]
async fn a_save_whose_session_is_ended_each_time_repeats_nothing() -> Result<()> {
    let stack = stack().await?;
    stack.configure(DELETE)?;
    let _relay = stack.relay().await?;
    let end_session = "IF try < 4 THEN PERFORM pg_terminate_backend(pg_backend_pid()); END IF";
    add_trigger(&stack, "DELETE ON outbox", end_session).await?;
    stack.insert(1, 1).await?;
    stack.sql.until(IS_EMPTY).await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    Ok(())
}

#[tokio::test]
async fn a_cleanup_that_takes_longer_than_any_deadline_is_waited_for() -> Result<()> {
    let stack = stack().await?;
    stack.configure(DELETE)?;
    let _relay = stack.relay().await?;
    add_trigger(&stack, "DELETE ON outbox", "PERFORM pg_sleep(22)").await?;
    stack.insert(1, 1).await?;
    stack.sql.until(IS_EMPTY).await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    Ok(())
}

#[tokio::test]
async fn cleanup_follows_a_table_through_renames_a_wider_id_and_a_returned_grant() -> Result<()> {
    let mut stack = stack().await?;
    let role = format!(
        "CREATE ROLE relay LOGIN REPLICATION PASSWORD '{}'",
        Postgres::PASSWORD
    );
    stack
        .sql
        .run(&format!("{role}; ALTER TABLE outbox ALTER id TYPE integer"))
        .await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'")?;
    let script = stack
        .cli(&[
            "setup",
            "--print-sql",
            "--role",
            "relay",
            "--existing-rows",
            "skip",
        ])
        .await?
        .ok()?;
    let mut psql = stack.postgres.command("psql");
    psql.args(["-v", "ON_ERROR_STOP=1", &stack.postgres.url()]);
    postrider_testkit::Finished::run(psql, &script)
        .await?
        .ok()?;
    stack.postgres_url = stack.postgres_url.replace("//postgres", "//relay");
    let relay = stack.relay().await?;

    let all_marked = "SELECT count(*) = count(published_at) FROM renamed";
    for change in [
        "ALTER TABLE outbox RENAME TO renamed; INSERT INTO renamed VALUES (1)",
        "ALTER TABLE renamed ALTER id TYPE bigint; INSERT INTO renamed VALUES (5000000000)",
        "ALTER TABLE renamed RENAME id TO event_id; INSERT INTO renamed VALUES (3)",
    ] {
        stack.sql.run(change).await?;
        stack
            .sql
            .until(all_marked)
            .await
            .map_err(|error| error.context(relay.log()))?;
    }
    stack
        .sql
        .run("REVOKE UPDATE ON renamed FROM relay; INSERT INTO renamed VALUES (4)")
        .await?;
    assert!(
        relay
            .reaches("blocked")
            .await?
            .contains("lacks a privilege")
    );
    stack.sql.run("GRANT UPDATE ON renamed TO relay").await?;
    stack.sql.until(all_marked).await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "5000000000", "3", "4"]);
    Ok(())
}

#[tokio::test]
async fn a_cleanup_that_a_lock_or_a_constraint_holds_up_blocks_until_that_is_gone() -> Result<()> {
    let stack = stack().await?;
    stack.configure(DELETE)?;
    stack.setup().await?;
    stack.insert(1, 1).await?;
    let locker = stack.postgres.connect().await?;
    locker.run("BEGIN; SELECT FROM outbox FOR UPDATE").await?;
    let relay = stack.spawn()?;
    assert!(relay.reaches("blocked").await?.contains("locks"));
    locker.run("COMMIT").await?;
    relay.reaches("streaming").await?;

    stack.sql.run("CREATE TABLE child (id bigint REFERENCES outbox INITIALLY DEFERRED); INSERT INTO outbox DEFAULT VALUES; INSERT INTO child VALUES (2)").await?;
    assert!(relay.reaches("blocked").await?.contains("SQLSTATE 23503"));
    stack.sql.run("DELETE FROM child").await?;
    stack.sql.until(IS_EMPTY).await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2"]);
    Ok(())
}

#[tokio::test]
async fn marking_rows_never_makes_an_application_the_victim_of_a_deadlock() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'")?;
    stack.setup().await?;
    stack.insert(2, 2).await?;
    let application = stack.postgres.connect().await?;
    // Whoever looks for the deadlock first is its victim.
    stack
        .sql
        .run("ALTER ROLE postgres SET deadlock_timeout = '1min'")
        .await?;
    application
        .run("SET deadlock_timeout = '500ms'; BEGIN; UPDATE outbox SET type = 'B' WHERE id = 2")
        .await?;
    let relay = stack.spawn()?;
    relay.reaches("blocked").await?;
    application
        .run("UPDATE outbox SET type = 'B' WHERE id = 1; COMMIT")
        .await?;
    stack
        .sql
        .until("SELECT count(published_at) = 2 FROM outbox")
        .await
}

#[tokio::test]
async fn a_backfill_that_waits_for_the_broker_holds_up_no_migration() -> Result<()> {
    let mut stack = stack().await?;
    let broker = Proxy::to(RabbitMq::shared().await?.port)?;
    stack.amqp_url = RabbitMq::url_at(broker.port, &stack.vhost);
    stack.configure("[[outbox]]\nafter_publish = 'mark'")?;
    stack.sql.run("INSERT INTO outbox (aggregate_id, payload) SELECT n % 500, repeat('x', 1000) FROM generate_series(1, 30000) n").await?;
    stack
        .cli(&["setup", "--existing-rows", "skip"])
        .await?
        .ok()?;
    let migrate = async {
        stack
            .sql
            .until("SELECT count(published_at) > 0 FROM outbox")
            .await?;
        broker.set_down(true);
        let altered = stack
            .sql
            .run("SET lock_timeout = '20s'; ALTER TABLE outbox ADD note text")
            .await;
        broker.set_down(false);
        altered
    };
    let (backfill, ()) = tokio::try_join!(stack.cli(&["backfill"]), migrate)?;
    backfill.ok()?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    assert_eq!(
        stack
            .sql
            .number("SELECT count(published_at) FROM outbox")
            .await?,
        30_000
    );
    Ok(())
}
