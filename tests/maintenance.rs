//! Maintenance of an outbox table: what must halt the relay, and what must not.

use postrider_testkit::{Finished, Result, Stack};

use crate::{
    CLEAN, drained_ids,
    partitions::{expect_all_rows, skips_rows_during_a_detach},
    recovery::RECOVER_ALONE,
    stack,
};

/// Rows of the type `Placed` go to `placed`, and those of the type `Paid` to `paid`.
const PARTITIONED: &str = "DROP TABLE outbox;
    CREATE TABLE outbox (
        id bigserial, aggregate_type text DEFAULT 'order', aggregate_id varchar(50),
        type text DEFAULT 'Placed', payload text, note text, PRIMARY KEY (id, type))
        PARTITION BY LIST (type);
    CREATE TABLE placed PARTITION OF outbox FOR VALUES IN ('Placed');
    CREATE TABLE paid PARTITION OF outbox FOR VALUES IN ('Paid')";
const ADD_PARTITION: &str = "CREATE TABLE sent PARTITION OF outbox FOR VALUES IN ('Sent')";
const DETACH: &str = "ALTER TABLE outbox DETACH PARTITION placed";
const DETACH_CONCURRENTLY: &str = "ALTER TABLE outbox DETACH PARTITION placed CONCURRENTLY";
const IS_DETACHING: &str = "SELECT bool_or(inhdetachpending) FROM pg_inherits";
const HOLD_UP_DETACH: &str = "BEGIN; LOCK ONLY outbox IN ACCESS SHARE MODE";

async fn partitioned() -> Result<Stack> {
    let stack = stack().await?;
    stack.sql.run(PARTITIONED).await?;
    Ok(stack)
}

/// Runs each statement in a transaction of its own.
async fn run_each(stack: &Stack, statements: &[&str]) -> Result<()> {
    for statement in statements {
        stack.sql.run(statement).await?;
    }
    Ok(())
}

/// Runs `meanwhile` during a concurrent detach of `sent` that has made Postgres skip rows.
async fn detach_under_a_writer(
    stack: &Stack,
    meanwhile: impl Future<Output = Result<()>>,
) -> Result<()> {
    let reader = stack.postgres.connect().await?;
    let writer = stack.postgres.connect().await?;
    let detacher = stack.postgres.connect().await?;
    reader.run(HOLD_UP_DETACH).await?;
    stack.sql.run("SELECT pg_advisory_lock(1)").await?;
    let write = async {
        let sql = "INSERT INTO outbox (type, payload) SELECT 'Sent',
                n || CASE WHEN n = 50 THEN pg_advisory_xact_lock(1)::text ELSE '' END
            FROM generate_series(1, 200) n";
        writer.run(sql).await?;
        meanwhile.await?;
        reader.run("COMMIT").await
    };
    let detach = async {
        let is_waiting = "SELECT bool_or(NOT granted) FROM pg_locks WHERE locktype = 'advisory'";
        stack.sql.until(is_waiting).await?;
        detacher
            .run("ALTER TABLE outbox DETACH PARTITION sent CONCURRENTLY")
            .await
    };
    let release = async {
        stack.sql.until(IS_DETACHING).await?;
        stack.sql.run("SELECT pg_advisory_unlock(1)").await
    };
    tokio::try_join!(write, detach, release)?;
    Ok(())
}

async fn expect_detach_is_judged(stack: &Stack) -> Result<()> {
    if skips_rows_during_a_detach(stack).await? {
        expect_hole(stack, "public.sent was detached").await
    } else {
        expect_all_rows(stack).await
    }
}

async fn expect_hole(stack: &Stack, cause: &str) -> Result<()> {
    stack.cli(&["check"]).await?.expect(78, &[cause])?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &[cause, "may be missing"])
}

/// Sets up for a role with no more than the printed grants, and has the relay log in as that role.
async fn use_limited_role(stack: &mut Stack) -> Result<()> {
    stack
        .sql
        .run("CREATE ROLE relay LOGIN PASSWORD 'pg-s3cret'")
        .await?;
    let script = stack
        .cli(&["setup", "--print-sql", "--role", "relay"])
        .await?
        .ok()?;
    let mut psql = stack.postgres.command("psql");
    psql.args(["-v", "ON_ERROR_STOP=1", &stack.postgres.url()]);
    Finished::run(psql, &script).await?.ok()?;
    stack.postgres_url = stack.postgres_url.replace("//postgres", "//relay");
    Ok(())
}

/// Keeps a detach of `placed` pending while a row that was written to it earlier commits.
async fn commit_during_a_detach(stack: &Stack) -> Result<()> {
    let relay = stack.relay().await?;
    let reader = stack.postgres.connect().await?;
    let writer = stack.postgres.connect().await?;
    let detacher = stack.postgres.connect().await?;
    reader.run(HOLD_UP_DETACH).await?;
    writer
        .run("BEGIN; INSERT INTO outbox DEFAULT VALUES")
        .await?;
    // Each save looks at the partitions first.
    let save = async || {
        let insert =
            "INSERT INTO outbox (type) VALUES ('Paid') RETURNING pg_current_wal_insert_lsn()";
        let lsn = stack.sql.text(insert).await?;
        let is_acknowledged = format!(
            "SELECT bool_and(confirmed_flush_lsn > '{lsn}')
            FROM pg_replication_slots WHERE slot_name = 'postrider'"
        );
        stack.sql.until(&is_acknowledged).await
    };
    let commit = async {
        stack.sql.until(IS_DETACHING).await?;
        save().await?;
        writer.run("COMMIT").await?;
        save().await?;
        save().await?;
        reader.run("COMMIT").await
    };
    tokio::try_join!(detacher.run(DETACH_CONCURRENTLY), commit)?;
    save().await?;
    assert!(relay.is("streaming")?);
    assert_eq!(drained_ids(stack).await?.len(), 5);
    Ok(())
}

#[tokio::test]
async fn a_new_partition_whose_detach_is_pending_and_skipped_rows_is_a_hole() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    stack.sql.run(ADD_PARTITION).await?;
    detach_under_a_writer(&stack, expect_detach_is_judged(&stack)).await
}

#[tokio::test]
async fn a_new_partition_whose_detach_is_over_and_skipped_rows_is_a_hole() -> Result<()> {
    let stack = partitioned().await?;
    // No relay recovers from this by itself, since the rows have left the table.
    stack.configure(RECOVER_ALONE)?;
    stack.setup().await?;
    stack.sql.run(ADD_PARTITION).await?;
    detach_under_a_writer(&stack, async { Ok(()) }).await?;
    expect_detach_is_judged(&stack).await
}

#[tokio::test]
async fn a_table_that_is_being_prepared_as_a_partition_raises_no_alarm() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    let preparation = [
        "CREATE TABLE sent (LIKE outbox)",
        "INSERT INTO sent (id, type) VALUES (-1, 'Sent')",
        "ALTER TABLE sent ADD CHECK (type = 'Sent')",
        "GRANT SELECT ON sent TO PUBLIC",
    ];
    run_each(&stack, &preparation).await?;
    stack.once().await
}

#[tokio::test]
async fn a_change_of_columns_that_rewrites_nothing_hides_no_unlogged_spell() -> Result<()> {
    let stack = partitioned().await?;
    stack.once().await?;
    for change in [
        "ALTER TABLE outbox ALTER aggregate_id TYPE varchar(100)",
        "ALTER TABLE outbox ALTER aggregate_id TYPE text",
        "ALTER TABLE outbox ADD remark text",
    ] {
        let history = [
            "ALTER TABLE placed SET UNLOGGED",
            "INSERT INTO outbox DEFAULT VALUES",
            "ALTER TABLE placed SET LOGGED",
            change,
        ];
        run_each(&stack, &history).await?;
        expect_hole(&stack, "unlogged")
            .await
            .map_err(|error| error.context(change))?;
        stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
        stack.once().await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_drain_with_only_the_printed_grants_recovers_from_an_unlogged_spell() -> Result<()> {
    let mut stack = partitioned().await?;
    stack.configure(RECOVER_ALONE)?;
    use_limited_role(&mut stack).await?;
    stack.once().await?;
    let history = [
        "INSERT INTO outbox (aggregate_id) VALUES ('k')",
        "ALTER TABLE placed SET UNLOGGED",
        "INSERT INTO outbox (aggregate_id) VALUES ('k')",
        "INSERT INTO outbox (aggregate_id, type) VALUES ('k', 'Paid')",
        "ALTER TABLE placed SET LOGGED",
    ];
    run_each(&stack, &history).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_new_column_that_is_filled_by_a_default_since_dropped_raises_no_alarm() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    stack.insert(5, 2).await?;
    let migration = [
        "ALTER TABLE outbox ADD token uuid DEFAULT gen_random_uuid()",
        "ALTER TABLE outbox ALTER token DROP DEFAULT",
    ];
    run_each(&stack, &migration).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_row_that_is_delivered_while_a_detach_is_pending_raises_no_alarm() -> Result<()> {
    commit_during_a_detach(&partitioned().await?).await
}

#[tokio::test]
async fn a_plain_detach_after_an_update_of_delivered_rows_raises_no_alarm() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    stack.insert(5, 2).await?;
    stack.once().await?;
    run_each(&stack, &["UPDATE outbox SET note = 'audited'", DETACH]).await?;
    stack.once().await
}

#[tokio::test]
async fn a_concurrent_detach_after_a_column_was_added_over_a_backlog_raises_no_alarm() -> Result<()>
{
    let stack = partitioned().await?;
    stack.setup().await?;
    stack.insert(5, 2).await?;
    let migration = "ALTER TABLE outbox ADD region text DEFAULT 'eu'";
    run_each(&stack, &[migration, DETACH_CONCURRENTLY]).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?.len(), 5);
    Ok(())
}

#[tokio::test]
async fn an_idle_writer_raises_no_alarm_for_a_role_that_may_not_read_the_partition() -> Result<()> {
    let mut stack = partitioned().await?;
    use_limited_role(&mut stack).await?;
    let privileges = "REVOKE ALL ON placed FROM relay; GRANT pg_read_all_stats TO relay";
    stack.sql.run(privileges).await?;
    commit_during_a_detach(&stack).await
}

#[tokio::test]
async fn the_printed_grants_cover_partitions_and_check_names_a_later_one() -> Result<()> {
    let mut stack = partitioned().await?;
    use_limited_role(&mut stack).await?;
    stack.sql.run(ADD_PARTITION).await?;
    stack
        .cli(&["check"])
        .await?
        .expect(0, &["GRANT SELECT ON public.sent TO \"relay\";"])
}

#[tokio::test]
async fn rows_whose_key_changed_its_type_stay_and_later_rows_are_deleted() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[[outbox]]\nafter_publish = 'delete'")?;
    stack.setup().await?;
    stack.insert(5, 2).await?;
    let migration = "ALTER TABLE outbox ALTER id DROP DEFAULT,
        ALTER id TYPE uuid USING gen_random_uuid(), ALTER id SET DEFAULT gen_random_uuid()";
    stack.sql.run(migration).await?;
    stack.insert(3, 2).await?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(0, &["no longer fit"])?;
    assert_eq!(drained_ids(&stack).await?.len(), 8);
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 5);
    Ok(())
}
