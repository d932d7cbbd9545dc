//! The checkpoint never moves past a hole, and harmless changes raise no alarm.

use postrider_testkit::{OUTBOX, Result, Signal, Stack, http_get};

use crate::{CLEAN, When, drained_ids, stack};

pub(crate) const LOST: &str = "INSERT INTO outbox (id, payload) VALUES (-1, 'in the hole')";
pub(crate) const AFTER: &str = "INSERT INTO outbox (id, payload) VALUES (-2, 'after the hole')";

/// Makes a hole with `change`, checks the halt, and goes on with `reset`.
pub(crate) async fn halts_and_resets(
    stack: &Stack,
    change: &[&str],
    when: When,
    cause: &str,
) -> Result<()> {
    let running = match when {
        When::Running => Some(stack.relay().await?),
        When::Stopped => {
            stack.once().await?;
            None
        }
    };
    let before = stack.sql.text("SELECT pg_current_wal_lsn()").await?;
    for statement in change.iter().chain([&AFTER]) {
        stack.sql.run(statement).await?;
    }
    let relay = match running {
        Some(relay) => relay,
        None => stack.spawn()?,
    };
    let reason = relay.reaches("halted").await?;
    assert!(
        [cause, "may be missing", "reset --accept-gap"]
            .iter()
            .all(|phrase| reason.contains(phrase)),
        "{change:?}: {reason}"
    );
    assert_eq!(http_get(relay.port, "/readyz")?.0, 503);
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["may be missing"])?;
    stack
        .cli(&["check"])
        .await?
        .expect(78, &["may be missing"])?;
    assert_eq!(
        stack.cli(&["status", "--json"]).await?.json()?["state"],
        "halted"
    );
    assert_eq!(drained_ids(stack).await?, [""; 0], "{change:?}");
    assert_eq!(
        stack
            .sql
            .text(&format!(
                "SELECT lsn <= '{before}' FROM postrider.checkpoints"
            ))
            .await?,
        "t",
        "{change:?}"
    );

    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack
        .caught_up()
        .await
        .map_err(|error| error.context(relay.log()))?;
    stack.cli(&["backfill", "--where", "id < 0"]).await?.ok()?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN, "{change:?}");
    relay.terminate().await?;
    stack.sql.run("TRUNCATE outbox").await
}

pub(crate) async fn halts_running_or_stopped(
    stack: &Stack,
    change: &[&str],
    cause: &str,
) -> Result<()> {
    halts_and_resets(stack, change, When::Running, cause).await?;
    halts_and_resets(stack, change, When::Stopped, cause).await
}

#[tokio::test]
async fn a_table_that_leaves_the_publication_and_returns_halts_the_relay() -> Result<()> {
    let change = "ALTER PUBLICATION postrider DROP TABLE outbox";
    let undo = "ALTER PUBLICATION postrider ADD TABLE outbox";
    halts_running_or_stopped(&stack().await?, &[change, LOST, undo], "publication").await
}

#[tokio::test]
async fn a_publication_that_sent_no_inserts_for_a_while_halts_the_relay() -> Result<()> {
    let change = "ALTER PUBLICATION postrider SET (publish = 'truncate')";
    let undo = "ALTER PUBLICATION postrider SET (publish = 'insert')";
    halts_running_or_stopped(&stack().await?, &[change, LOST, undo], "publication").await
}

#[tokio::test]
async fn a_publication_that_had_another_name_for_a_while_halts_the_relay() -> Result<()> {
    let change = "ALTER PUBLICATION postrider RENAME TO elsewhere";
    let undo = "ALTER PUBLICATION elsewhere RENAME TO postrider";
    halts_running_or_stopped(&stack().await?, &[change, LOST, undo], "publication").await
}

#[tokio::test]
async fn a_publication_that_is_dropped_and_created_again_halts_the_relay() -> Result<()> {
    let change = "DROP PUBLICATION postrider";
    let undo = "CREATE PUBLICATION postrider FOR TABLE outbox WITH (publish = 'insert')";
    halts_running_or_stopped(&stack().await?, &[change, LOST, undo], "publication").await
}

#[tokio::test]
async fn a_publication_that_is_dropped_halts_the_relay() -> Result<()> {
    let change = "DROP PUBLICATION postrider";
    halts_running_or_stopped(&stack().await?, &[change, LOST], "publication").await
}

#[tokio::test]
async fn a_table_that_is_dropped_and_created_again_halts_the_relay() -> Result<()> {
    let change = &format!("DROP TABLE outbox; {OUTBOX}");
    halts_running_or_stopped(&stack().await?, &[change, LOST], "dropped").await
}

#[tokio::test]
async fn a_table_that_is_replaced_by_another_of_its_name_halts_the_relay() -> Result<()> {
    let change = &format!(
        "DROP SCHEMA IF EXISTS old CASCADE;
        CREATE SCHEMA old; ALTER TABLE outbox SET SCHEMA old; {OUTBOX}"
    );
    halts_running_or_stopped(&stack().await?, &[change, LOST], "replaced").await
}

#[tokio::test]
async fn a_row_filter_that_was_there_for_a_while_halts_the_relay() -> Result<()> {
    let stack = stack().await?;
    let change = "ALTER PUBLICATION postrider SET TABLE outbox WHERE (id > 0)";
    let undo = "ALTER PUBLICATION postrider SET TABLE outbox";
    if stack.sql.version().await? < 15 {
        // Postgres 14 has no row filters, so this hole can't be made there.
        stack.setup().await?;
        assert!(stack.sql.run(change).await.is_err());
        return Ok(());
    }
    halts_running_or_stopped(&stack, &[change, LOST, undo], "filtered").await
}

#[tokio::test]
async fn harmless_changes_raise_no_alarm() -> Result<()> {
    let mut stack = stack().await?;
    let relay = stack.relay().await?;
    let changes = [
        "CREATE TABLE other (payload text);
        ALTER PUBLICATION postrider ADD TABLE other; INSERT INTO other VALUES ('private')",
        "ALTER PUBLICATION postrider DROP TABLE other",
        "VACUUM FULL",
        "VACUUM FREEZE",
        "ALTER TABLE outbox RENAME TO renamed;
        INSERT INTO renamed (payload) VALUES ('under another name');
        CREATE VIEW outbox AS SELECT * FROM renamed;
        INSERT INTO outbox (payload) VALUES ('through a view')",
    ];
    for change in changes {
        stack.insert(5, 2).await?;
        stack.sql.run(change).await?;
    }
    stack.postgres.stop(Signal::SIGQUIT, 30).await?;
    stack.postgres.resume().await?;
    stack.sql = stack.postgres.connect().await?;
    relay.reaches("streaming").await?;
    stack
        .sql
        .run("DROP VIEW outbox; ALTER TABLE renamed RENAME TO outbox")
        .await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    assert!(!relay.log().contains("halted"), "{}", relay.log());
    Ok(())
}

#[tokio::test]
async fn a_mapped_column_that_goes_halts_until_the_config_is_corrected() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox RENAME aggregate_id TO order_id")
        .await?;
    stack.configure("[[outbox]]\ncolumns = { key = 'order_id' }")?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run("INSERT INTO outbox (order_id) VALUES ('a')")
        .await?;
    stack
        .sql
        .run(
            "ALTER TABLE outbox RENAME order_id TO sale_id;
            INSERT INTO outbox (sale_id) VALUES ('a')",
        )
        .await?;
    assert!(
        relay
            .reaches("halted")
            .await?
            .contains("no column \"order_id\"")
    );
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    assert_eq!(stack.letters().await?.len(), 0);
    relay.terminate().await?;
    stack.configure("[[outbox]]\ncolumns = { key = 'sale_id' }")?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["2"]);
    Ok(())
}

#[tokio::test]
async fn a_table_that_was_unlogged_for_a_while_stays_a_hole() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE PUBLICATION postrider FOR ALL TABLES")
        .await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(&format!("ALTER TABLE outbox SET UNLOGGED; {LOST}"))
        .await?;
    relay.reaches("halted").await?;
    stack.sql.run("ALTER TABLE outbox SET LOGGED").await?;
    relay.terminate().await?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["made unlogged", "may be missing"])
}

#[tokio::test]
async fn a_key_column_or_a_checkpoint_that_vanishes_halts_a_running_relay() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(
            "ALTER TABLE outbox RENAME aggregate_id TO order_id; INSERT INTO outbox DEFAULT VALUES",
        )
        .await?;
    assert!(
        relay
            .reaches("halted")
            .await?
            .contains("which was the event's key")
    );
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["which was the event's key"])?;
    stack.cli(&["teardown", "--force"]).await?.ok()?;
    postrider_testkit::eventually("the new reason", async || {
        Ok(relay.reaches("halted").await?.contains("is set up"))
    })
    .await?;
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM pg_replication_slots")
            .await?,
        0
    );
    assert_eq!(drained_ids(&stack).await?.len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_config_that_leaves_out_a_relayed_table_skips_none_of_its_rows_until_a_reset()
-> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack.insert(1, 1).await?;
    stack
        .cli(&["run", "--once", "--no-table"])
        .await?
        .expect(78, &["public.outbox", "leaves out"])?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    stack
        .cli(&["reset", "--accept-gap", "--no-table"])
        .await?
        .ok()?;
    stack.cli(&["run", "--once", "--no-table"]).await?.ok()?;
    Ok(())
}

#[tokio::test]
async fn a_table_whose_rows_would_come_under_another_name_is_refused_or_halts() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run("CREATE TABLE heir () INHERITS (outbox)")
        .await?;
    assert!(relay.reaches("halted").await?.contains("inherit"));
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["other tables inherit"])?;

    stack
        .sql
        .run(
            "CREATE TABLE whole (payload text) PARTITION BY LIST (payload);
            CREATE TABLE part PARTITION OF whole DEFAULT;
            CREATE PUBLICATION whole FOR TABLE whole WITH (publish_via_partition_root)",
        )
        .await?;
    let adopt = [
        "setup",
        "--table",
        "part",
        "--slot",
        "second",
        "--publication",
        "whole",
    ];
    stack
        .cli(&adopt)
        .await?
        .expect(78, &["partition public.part as its own"])
}

#[tokio::test]
async fn a_table_that_was_out_of_the_publication_while_no_relay_ran_is_a_hole() -> Result<()> {
    let stack = stack().await?;
    let publication;
    let change;
    if stack.sql.version().await? >= 15 {
        publication = "TABLES IN SCHEMA public";
        change = [
            "ALTER TABLE outbox SET SCHEMA away",
            LOST,
            "ALTER TABLE away.outbox SET SCHEMA public",
        ];
    } else {
        publication = "ALL TABLES";
        change = [
            "ALTER TABLE outbox SET UNLOGGED",
            LOST,
            "ALTER TABLE outbox SET LOGGED",
        ];
    }
    stack
        .sql
        .run(&format!(
            "CREATE SCHEMA away;
            SET search_path = public, away; CREATE PUBLICATION postrider FOR {publication}"
        ))
        .await?;
    halts_and_resets(&stack, &change, When::Stopped, "table").await
}

#[tokio::test]
async fn a_table_that_a_publication_of_all_tables_excepts_is_not_covered() -> Result<()> {
    let stack = stack().await?;
    // This is how Postgres 19 stores FOR ALL TABLES EXCEPT.
    stack
        .sql
        .run(
            "CREATE PUBLICATION postrider FOR TABLE outbox;
            UPDATE pg_publication SET puballtables = true",
        )
        .await?;
    stack
        .cli(&["setup"])
        .await?
        .expect(78, &["does not include table public.outbox"])
}

#[tokio::test]
async fn a_hole_report_gives_no_time_that_a_corrected_clock_has_yet_to_reach() -> Result<()> {
    let mut stack = stack().await?;
    stack.setup().await?;
    for offset in ["+2d", "+0"] {
        stack.restart_postgres_with_clock(offset).await?;
        stack.insert(1, 1).await?;
        stack.once().await?;
    }
    stack
        .sql
        .run("SELECT pg_drop_replication_slot('postrider')")
        .await?;
    let report = stack.cli(&["run", "--once"]).await?.stderr;
    let since = report
        .split("committed since ")
        .nth(1)
        .and_then(|rest| rest.split(" (").next())
        .expect(&report);
    assert_eq!(
        stack
            .sql
            .text(&format!(
                "SELECT '{since}' BETWEEN now() - interval '1h' AND now()"
            ))
            .await?,
        "t"
    );
    Ok(())
}
