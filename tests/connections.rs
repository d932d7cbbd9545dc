//! Poolers, a role's own settings, and sessions that end early.

use postrider_testkit::{
    OptionsDropper, PgBouncer, Postgres, Proxy, QUEUE, Relay, Result, Signal, Stack,
};

use crate::{CLEAN, stack};

/// A query that gives true once the creation of a slot has waited a second for an open transaction.
const SLOT_CREATION_WAITS: &str =
    "SELECT EXISTS (SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE backend_type = 'walsender' AND NOT granted AND waitstart < now() - interval '1 s')";

/// Gives later sessions of the superuser settings that would each break a relay that kept them.
async fn set_awkward_defaults(stack: &Stack) -> Result<()> {
    let mut settings = vec![
        "statement_timeout = 300",
        "lock_timeout = 300",
        "idle_session_timeout = 300",
        "idle_in_transaction_session_timeout = 300",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
        "exit_on_error = on",
        "quote_all_identifiers = on",
        "standard_conforming_strings = off",
        "array_nulls = off",
        "bytea_output = escape",
        "client_min_messages = error",
    ];
    if stack.sql.version().await? >= 17 {
        settings.push("transaction_timeout = 300");
    }
    for setting in settings {
        stack
            .sql
            .run(&format!("ALTER ROLE postgres SET {setting}"))
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_roles_settings_do_not_break_a_set_up_that_waits_for_a_transaction() -> Result<()> {
    let stack = stack().await?;
    let application = stack.postgres.connect().await?;
    set_awkward_defaults(&stack).await?;
    application.run("CREATE TABLE other (n int)").await?;
    application
        .run("BEGIN; INSERT INTO other VALUES (1)")
        .await?;
    let relay = stack.spawn()?;
    stack.sql.until(SLOT_CREATION_WAITS).await?;
    application.run("COMMIT").await?;
    relay.reaches("streaming").await?;
    stack.insert(20, 2).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_roles_settings_do_not_break_a_slow_backfill() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox ALTER payload TYPE bytea USING NULL")
        .await?;
    stack.setup().await?;
    stack
        .sql
        .run(r"INSERT INTO outbox (aggregate_id, payload) VALUES ('a', '\x00ff5c')")
        .await?;
    set_awkward_defaults(&stack).await?;
    stack
        .cli(&["backfill", "--where", "pg_sleep(0.6) IS NOT NULL"])
        .await?
        .ok()?;
    let bodies: Vec<_> = stack
        .amqp
        .drain(QUEUE)
        .await?
        .into_iter()
        .map(|message| message.body)
        .collect();
    assert_eq!(bodies, [b"\x00\xff\\"]);
    Ok(())
}

#[tokio::test]
async fn a_pooler_is_refused_by_name_and_a_plain_proxy_is_not() -> Result<()> {
    let mut stack = stack().await?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    let refusal = [
        "a pooler such as PgBouncer is in the way",
        "the database's own host and port",
    ];
    let strict = PgBouncer::start(&stack.postgres, "").await?;
    let lenient = PgBouncer::start(&stack.postgres, "ignore_startup_parameters = options").await?;
    let for_all = OptionsDropper::start(&stack.postgres, "user")?;
    for port in [for_all.port, lenient.port, strict.port] {
        stack.postgres_url = Postgres::url_at(port) + "?sslmode=disable";
        for command in [
            &["check"][..],
            &["backfill", "--where", "true"],
            &["run", "--once"],
        ] {
            let finished = stack.cli(command).await?;
            assert_ne!(finished.code, 0, "{finished:?}");
            finished.expect(finished.code, &refusal)?;
        }
    }
    let for_replication = OptionsDropper::start(&stack.postgres, "replication")?;
    stack.postgres_url = Postgres::url_at(for_replication.port) + "?sslmode=disable";
    let finished = stack.cli(&["check"]).await?;
    assert_ne!(finished.code, 0, "{finished:?}");
    finished.expect(finished.code, &refusal)?;

    let proxy = Proxy::to(stack.postgres.port)?;
    stack.postgres_url = Postgres::url_at(proxy.port);
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_process_that_ends_while_the_slot_is_created_leaves_nothing_that_holds_it() -> Result<()>
{
    let stack = stack().await?;
    let application = stack.postgres.connect().await?;
    application.run("CREATE TABLE other (n int)").await?;
    application
        .run("BEGIN; INSERT INTO other VALUES (1)")
        .await?;
    for (command, signal) in [
        ("run", Signal::SIGTERM),
        ("run", Signal::SIGKILL),
        ("setup", Signal::SIGTERM),
    ] {
        let mut process = Relay::spawn(stack.command(&[command]))?;
        stack.sql.until(SLOT_CREATION_WAITS).await?;
        process.signal(signal)?;
        process.wait(30).await?;
        stack
            .sql
            .until("SELECT count(*) = 0 FROM pg_replication_slots")
            .await?;
    }
    application.run("COMMIT").await?;
    stack.setup().await
}
