//! Changes to a table's storage: those that make Postgres skip rows, and routine ones.

use postrider_testkit::{Result, Stack};

use crate::{CLEAN, When, drained_ids, stack};

/// Rows of the aggregate type `order` and the type `Placed` go to `old`, and all others to `new`.
async fn partitioned() -> Result<Stack> {
    let stack = stack().await?;
    let schema = "DROP TABLE outbox;
        CREATE TABLE outbox (id bigserial, aggregate_type text DEFAULT 'order', aggregate_id text, type text DEFAULT 'Placed',
            payload text, published_at timestamptz, PRIMARY KEY (id, type)) PARTITION BY LIST (type);
        CREATE TABLE old PARTITION OF outbox FOR VALUES IN ('Placed');
        CREATE TABLE new PARTITION OF outbox FOR VALUES IN ('Paid')";
    stack.sql.run(schema).await.map(|()| stack)
}

/// Detaches `old` in the middle of a statement that writes to it.
async fn detach_under_a_writer(stack: &Stack) -> Result<()> {
    let writer = stack.postgres.connect().await?;
    let detacher = stack.postgres.connect().await?;
    stack.sql.run("SELECT pg_advisory_lock(1)").await?;
    let write = writer.run(
        "BEGIN; SAVEPOINT s; INSERT INTO outbox (payload)
            SELECT n || CASE WHEN n = 50 THEN pg_advisory_xact_lock(1)::text ELSE '' END FROM generate_series(1, 200) n; COMMIT",
    );
    let detach = async {
        stack
            .sql
            .until("SELECT count(*) = 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
            .await?;
        let release = async {
            stack
                .sql
                .until("SELECT bool_or(inhdetachpending) FROM pg_inherits")
                .await?;
            stack.sql.run("SELECT pg_advisory_unlock(1)").await
        };
        tokio::try_join!(
            detacher.run("ALTER TABLE outbox DETACH PARTITION old CONCURRENTLY"),
            release
        )
    };
    tokio::try_join!(write, detach).map(drop)
}

/// Postgres 14 goes on publishing a partition during its detach, so that there is no hole to find.
pub(crate) async fn skips_rows_during_a_detach(stack: &Stack) -> Result<bool> {
    Ok(stack.sql.version().await? > 14)
}

/// Expects that the 200 rows which were written during a detach arrive without an alarm.
pub(crate) async fn expect_all_rows(stack: &Stack) -> Result<()> {
    stack.once().await?;
    assert_eq!(drained_ids(stack).await?.len(), 200);
    Ok(())
}

#[tokio::test]
async fn a_partition_that_is_detached_under_a_writer_halts_a_running_relay() -> Result<()> {
    let stack = partitioned().await?;
    let relay = stack.relay().await?;
    detach_under_a_writer(&stack).await?;
    if !skips_rows_during_a_detach(&stack).await? {
        relay.publishes(200).await?;
        relay.terminate().await?;
        return expect_all_rows(&stack).await;
    }
    assert!(
        relay
            .reaches("halted")
            .await?
            .contains("public.old was detached concurrently")
    );

    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack
        .sql
        .run("INSERT INTO outbox (type) VALUES ('Paid')")
        .await?;
    postrider_testkit::eventually("the next event", async || {
        Ok(drained_ids(&stack).await?.contains(&"201".into()))
    })
    .await
}

#[tokio::test]
async fn a_partition_that_was_detached_under_a_writer_halts_the_next_relay() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    detach_under_a_writer(&stack).await?;
    if !skips_rows_during_a_detach(&stack).await? {
        return expect_all_rows(&stack).await;
    }
    stack
        .cli(&["check"])
        .await?
        .expect(78, &["detached concurrently"])?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["detached concurrently", "may be missing"])
}

async fn idle_partition_detaches_without_alarm(when: When, how: &str) -> Result<()> {
    let stack = partitioned().await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'")?;
    stack.setup().await?;
    stack.insert(20, 3).await?;
    stack.once().await?;
    let relay = match when {
        When::Running => Some(stack.relay().await?),
        When::Stopped => None,
    };
    stack.insert(20, 3).await?;
    let mut expected = stack.expected("true").await?;
    stack
        .sql
        .run(&format!("ALTER TABLE outbox DETACH PARTITION old {how}"))
        .await?;
    // Postgres 14 goes on publishing a detached table for as long as the connection lasts.
    if stack.sql.version().await? > 14 {
        stack.sql.run("INSERT INTO old (id) VALUES (-1)").await?;
    }
    if let Some(relay) = relay {
        relay.publishes(20).await?;
        relay.terminate().await?;
    }
    stack.once().await?;
    assert_eq!(
        expected.audit(&stack.amqp.drain(postrider_testkit::QUEUE).await?),
        CLEAN
    );
    stack
        .sql
        .run("DROP TABLE old; CREATE TABLE old PARTITION OF outbox FOR VALUES IN ('Placed')")
        .await?;
    stack.insert(20, 3).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn detaching_an_idle_partition_while_no_relay_runs_raises_no_alarm() -> Result<()> {
    idle_partition_detaches_without_alarm(When::Stopped, "").await
}

#[tokio::test]
async fn detaching_an_idle_partition_under_a_running_relay_raises_no_alarm() -> Result<()> {
    idle_partition_detaches_without_alarm(When::Running, "").await
}

#[tokio::test]
async fn detaching_an_idle_partition_concurrently_while_no_relay_runs_raises_no_alarm() -> Result<()>
{
    idle_partition_detaches_without_alarm(When::Stopped, "CONCURRENTLY").await
}

#[tokio::test]
async fn detaching_an_idle_partition_concurrently_under_a_running_relay_raises_no_alarm()
-> Result<()> {
    idle_partition_detaches_without_alarm(When::Running, "CONCURRENTLY").await
}

const CREATE_SENT: &str = "CREATE TABLE sent (LIKE outbox INCLUDING DEFAULTS)";
const LOAD_SENT: &str = "INSERT INTO sent (id, type) VALUES (-1, 'Sent')";
const ATTACH_SENT: &str = "ALTER TABLE outbox ATTACH PARTITION sent FOR VALUES IN ('Sent')";
const INSERT_SENT: &str = "INSERT INTO outbox (type) VALUES ('Sent')";

/// Each statement is a transaction. The table that they attach has a row already.
async fn attach_loses_nothing_in_silence(statements: &[&str]) -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    for statement in statements {
        stack.sql.run(statement).await?;
    }
    stack.sql.run(INSERT_SENT).await?;
    if stack.sql.version().await? == 14 {
        let halted = stack.cli(&["run", "--once"]).await?;
        halted.expect(78, &["sent had rows when it was attached"])?;
        stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
        stack.cli(&["backfill", "--where", "id > 0"]).await?.ok()?;
    }
    stack.sql.run(INSERT_SENT).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2"]);
    Ok(())
}

#[tokio::test]
async fn a_table_that_is_loaded_and_then_attached_loses_no_later_row_in_silence() -> Result<()> {
    attach_loses_nothing_in_silence(&[CREATE_SENT, LOAD_SENT, ATTACH_SENT]).await
}

#[tokio::test]
async fn a_table_that_is_loaded_and_attached_in_one_transaction_loses_no_later_row_in_silence()
-> Result<()> {
    attach_loses_nothing_in_silence(&[&[CREATE_SENT, LOAD_SENT, ATTACH_SENT].join(";")]).await
}

#[tokio::test]
async fn an_empty_table_that_is_attached_and_written_to_at_once_raises_no_alarm() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    let statements = [CREATE_SENT, ATTACH_SENT, INSERT_SENT].join(";");
    stack.sql.run(&statements).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    Ok(())
}

async fn unlogged_partition_is_a_hole(history: [&str; 3]) -> Result<()> {
    let stack = partitioned().await?;
    stack.once().await?;
    for statement in history
        .into_iter()
        .chain(["VACUUM FULL outbox", "GRANT SELECT ON old TO PUBLIC"])
    {
        stack.sql.run(statement).await?;
    }
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["unlogged", "may be missing"])?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack.once().await?;
    Ok(())
}

#[tokio::test]
async fn a_partition_that_was_unlogged_while_no_relay_ran_is_a_hole() -> Result<()> {
    unlogged_partition_is_a_hole([
        "ALTER TABLE old SET UNLOGGED",
        "INSERT INTO outbox DEFAULT VALUES",
        "ALTER TABLE old SET LOGGED",
    ])
    .await
}

#[tokio::test]
async fn a_partition_that_was_created_unlogged_while_no_relay_ran_is_a_hole() -> Result<()> {
    unlogged_partition_is_a_hole([
        "CREATE UNLOGGED TABLE late PARTITION OF outbox DEFAULT",
        "INSERT INTO outbox (type) VALUES ('Sent')",
        "ALTER TABLE late SET LOGGED",
    ])
    .await
}

#[tokio::test]
async fn a_table_of_short_rows_that_was_unlogged_under_a_publication_of_all_tables_is_a_hole()
-> Result<()> {
    let stack = stack().await?;
    stack.sql.run("DROP TABLE outbox; CREATE TABLE outbox (payload varchar(20)); CREATE PUBLICATION postrider FOR ALL TABLES").await?;
    stack.setup().await?;
    for routine in [
        "INSERT INTO outbox VALUES ('a')",
        "VACUUM FULL outbox",
        "TRUNCATE outbox",
    ] {
        stack.sql.run(routine).await?;
        stack.once().await?;
    }
    for statement in [
        "ALTER TABLE outbox SET UNLOGGED",
        "INSERT INTO outbox VALUES ('b')",
        "ALTER TABLE outbox SET LOGGED",
    ] {
        stack.sql.run(statement).await?;
    }
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["unlogged", "may be missing"])
}

#[tokio::test]
async fn routine_rewrites_of_partitions_raise_no_alarm() -> Result<()> {
    let stack = partitioned().await?;
    stack.setup().await?;
    let routines: [&[&str]; 7] = [
        &["VACUUM FULL outbox"],
        &["CLUSTER old USING old_pkey", "REINDEX TABLE old"],
        &["TRUNCATE new"],
        &[
            "ALTER TABLE outbox ALTER aggregate_id TYPE varchar(50)",
            "ALTER TABLE outbox ALTER aggregate_id SET NOT NULL",
        ],
        &["ALTER TABLE outbox ALTER payload TYPE text USING payload || ''"],
        &[
            "ALTER TABLE outbox ADD token uuid DEFAULT gen_random_uuid()",
            "ALTER TABLE outbox ALTER token SET NOT NULL",
        ],
        &[
            "CREATE UNLOGGED TABLE loaded (LIKE outbox)",
            "ALTER TABLE loaded SET LOGGED",
            "ALTER TABLE outbox ATTACH PARTITION loaded DEFAULT",
        ],
    ];
    for routine in routines {
        stack.insert(5, 2).await?;
        for statement in routine {
            stack.sql.run(statement).await?;
        }
        stack
            .once()
            .await
            .map_err(|error| error.context(routine[0]))?;
    }
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_table_that_is_rewritten_while_anothers_existing_rows_are_copied_loses_none() -> Result<()>
{
    let stack = stack().await?;
    stack.sql.run("CREATE TABLE second (LIKE outbox INCLUDING ALL); INSERT INTO outbox DEFAULT VALUES; INSERT INTO second DEFAULT VALUES").await?;
    stack.configure("outbox = [{}, { table = 'second' }]")?;
    // An open transaction holds the slot's creation up, until a lock is in place that stops the first copy.
    let delayer = stack.postgres.connect().await?;
    let blocker = stack.postgres.connect().await?;
    delayer.run("BEGIN; SELECT txid_current()").await?;
    let rewrite = async {
        stack
            .sql
            .until("SELECT count(*) = 1 FROM pg_replication_slots")
            .await?;
        blocker
            .run("BEGIN; LOCK postrider.spool IN EXCLUSIVE MODE")
            .await?;
        delayer.run("COMMIT").await?;
        stack.sql.until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted AND relation = 'postrider.spool'::regclass").await?;
        stack
            .sql
            .run("ALTER TABLE second ALTER id TYPE integer")
            .await?;
        blocker.run("COMMIT").await
    };
    let (setup, ()) =
        tokio::try_join!(stack.cli(&["setup", "--existing-rows", "publish"]), rewrite)?;
    setup.ok()?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2"]);
    Ok(())
}
