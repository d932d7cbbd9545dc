//! First runs, adoption and teardown.

use postrider_testkit::{Finished, Result, Sql};

use crate::{CLEAN, drained_ids, stack, stack_with};

pub(crate) const OBJECTS: &str =
    "SELECT (SELECT count(*) FROM pg_replication_slots) + (SELECT count(*) FROM pg_publication)
    + (SELECT count(*) FROM pg_namespace WHERE nspname = 'postrider')";

#[tokio::test]
async fn a_server_without_logical_wal_is_named_with_its_fix() -> Result<()> {
    let stack = stack_with("wal_level = replica").await?;
    for command in ["run", "setup", "check"] {
        stack.cli(&[command]).await?.expect(
            78,
            &[
                "wal_level is replica",
                "ALTER SYSTEM SET wal_level = logical",
            ],
        )?;
    }
    assert_eq!(stack.sql.number(OBJECTS).await?, 0);
    Ok(())
}

#[tokio::test]
async fn teardown_refuses_while_anything_is_undelivered_and_then_removes_all_but_the_table()
-> Result<()> {
    let stack = stack().await?;
    stack.sql.run("DROP TABLE outbox").await?;
    stack
        .cli(&["setup"])
        .await?
        .expect(0, &["Created table public.outbox"])?;
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_type, payload) VALUES ('nowhere', '{}')")
        .await?;
    stack
        .cli(&["teardown"])
        .await?
        .expect(1, &["undelivered events", "--force"])?;
    let relay = stack.relay().await?;
    stack
        .sql
        .until("SELECT count(*) = 1 FROM postrider.dead_letters")
        .await?;
    stack
        .cli(&["teardown", "--force"])
        .await?
        .expect(78, &["Stop the relay"])?;
    relay.terminate().await?;
    stack
        .cli(&["teardown"])
        .await?
        .expect(1, &["1 dead letters"])?;
    stack.cli(&["dlq", "discard", "1"]).await?.ok()?;
    stack.once().await?;
    stack.cli(&["teardown"]).await?.ok()?;
    assert_eq!(stack.sql.number(OBJECTS).await?, 0);
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 1);
    Ok(())
}

#[tokio::test]
async fn an_existing_slot_and_publication_are_used_where_they_stand_and_never_dropped() -> Result<()>
{
    let stack = stack().await?;
    stack
        .sql
        .run(
            r#"CREATE TABLE other (payload text);
            CREATE PUBLICATION "It's mine" FOR TABLE outbox, other; CREATE PUBLICATION theirs"#,
        )
        .await?;
    stack.insert(3, 1).await?;
    stack
        .sql
        .run("SELECT pg_create_logical_replication_slot('mine', 'pgoutput')")
        .await?;
    stack
        .sql
        .run(
            "INSERT INTO other VALUES ('private'); INSERT INTO outbox (payload) VALUES ('backlog')",
        )
        .await?;
    stack
        .cli(&["run", "--once", "--slot", "mine"])
        .await?
        .expect(78, &["--publication"])?;
    stack.configure("[postgres]\nslot = 'mine'\npublication = \"It's mine\"")?;

    let mut reader = stack.postgres.command("pg_recvlogical");
    let options = [
        "-S",
        "mine",
        "--start",
        "-f",
        "-",
        "-o",
        "proto_version=1",
        "-o",
        "publication_names=theirs",
    ];
    reader
        .args(options)
        .args(["-F", "0", "-s", "0", "-d", &stack.postgres_url]);
    let reader = postrider_testkit::Daemon::start(
        &mut reader,
        stack.files.path().join("reader"),
        postrider_testkit::Signal::SIGKILL,
    )?;
    stack
        .sql
        .until("SELECT active FROM pg_replication_slots")
        .await?;
    stack
        .cli(&["run"])
        .await?
        .expect(78, &["being read by another program"])?;
    drop(reader);
    stack
        .sql
        .until("SELECT NOT active FROM pg_replication_slots")
        .await?;

    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["4"]);
    stack
        .cli(&["teardown"])
        .await?
        .expect(0, &["Kept slot", "Kept publication"])?;
    assert_eq!(stack.sql.number(OBJECTS).await?, 3);
    Ok(())
}

#[tokio::test]
async fn a_role_that_may_create_nothing_works_after_an_administrator_runs_the_printed_sql()
-> Result<()> {
    let mut stack = stack().await?;
    stack
        .sql
        .run(
            r#"CREATE ROLE "Relay" LOGIN PASSWORD 'pg-s3cret';
            REVOKE CREATE ON SCHEMA public FROM PUBLIC"#,
        )
        .await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'")?;
    let script = stack
        .cli(&["setup", "--print-sql", "--role", "Relay"])
        .await?
        .ok()?;
    assert_eq!(stack.sql.number(OBJECTS).await?, 0);
    stack.postgres_url = stack.postgres_url.replace("//postgres", "//Relay");
    stack
        .cli(&["check"])
        .await?
        .expect(78, &["REPLICATION", "GRANT SELECT, UPDATE"])?;

    let mut psql = stack.postgres.command("psql");
    psql.args(["-v", "ON_ERROR_STOP=1", &stack.postgres.url()]);
    Finished::run(psql, &script).await?.ok()?;
    stack.insert(10, 2).await?;
    stack.cli(&["check"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(
        stack
            .sql
            .number("SELECT count(published_at) FROM outbox")
            .await?,
        10
    );
    assert!(
        Sql::connect(&stack.postgres_url)
            .await?
            .run("CREATE TABLE postrider.mine ()")
            .await
            .is_err()
    );
    Ok(())
}

#[tokio::test]
async fn a_schema_from_a_newer_version_is_refused() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack
        .sql
        .run("INSERT INTO postrider.migrations (version) VALUES (999)")
        .await?;
    stack
        .cli(&["run"])
        .await?
        .expect(78, &["version 999", "Upgrade Postrider"])
}

#[tokio::test]
async fn a_first_run_does_not_stop_a_subscriber_to_all_tables() -> Result<()> {
    let stack = stack().await?;
    let subscriber = postrider_testkit::Postgres::start("").await?;
    let copy = subscriber.connect().await?;
    stack
        .sql
        .run("CREATE PUBLICATION everything FOR ALL TABLES")
        .await?;
    copy.run(postrider_testkit::OUTBOX).await?;
    let source = &stack.postgres_url;
    copy.run(&format!(
        "CREATE SUBSCRIPTION copy CONNECTION '{source}' PUBLICATION everything WITH (copy_data = false)"
    ))
    .await?;
    stack
        .sql
        .until("SELECT count(*) = 1 FROM pg_stat_replication WHERE state = 'streaming'")
        .await?;
    stack
        .cli(&["run", "--once"])
        .await?
        .expect(78, &["subscription \"copy\"", "setup --inbox"])?;

    stack
        .cli(&["setup", "--inbox", "--postgres", &subscriber.url()])
        .await?
        .ok()?;
    stack.sql.run("CREATE SCHEMA postrider").await?;
    stack.once().await?;
    stack.insert(1, 1).await?;
    copy.until("SELECT count(*) = 1 FROM outbox").await
}
