//! A stream drops repeats, but never a new event, whatever has happened to the set-up or to Postgres.

use postrider_testkit::{Finished, RabbitMq, Received, Result, Signal, Stack};
use serde_json::{Value, json};

use crate::{
    CLEAN, stack,
    streams::{URL, has_super_streams, send_and_forget},
};

fn configure_route(stack: &Stack, rest: &str) -> Result<()> {
    stack.configure(&format!("{URL}[[route]]\nstream = 'all'\n{rest}"))
}

/// Checks that the stream holds every row and nothing else, and returns how many repeats it holds.
async fn assert_all_stored(stack: &Stack) -> Result<usize> {
    let stored = stack.amqp.read_stream("all").await?;
    let audit = stack.expected("true").await?.audit(&stored);
    assert_eq!(audit.lost, 0);
    assert_eq!(audit.unexpected, 0);
    Ok(audit.repeated)
}

/// A stream that holds the events 1 to 50, which were sent twice because of a crash.
async fn stream_with_history() -> Result<Stack> {
    let stack = stack().await?;
    configure_route(&stack, "")?;
    stack.setup().await?;
    stack.insert(50, 5).await?;
    send_and_forget(&stack).await?;
    stack.once().await?;
    Ok(stack)
}

#[tokio::test]
async fn a_crash_repeats_nothing_in_a_stream() -> Result<()> {
    let stack = stream_with_history().await?;
    assert_eq!(assert_all_stored(&stack).await?, 0);
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_a_change_of_route() -> Result<()> {
    let stack = stream_with_history().await?;
    configure_route(&stack, "when = 'row.id % 2 == 0'")?;
    stack.insert(50, 5).await?;
    send_and_forget(&stack).await?;
    stack.sql.run("DELETE FROM postrider.dead_letters").await?;
    configure_route(&stack, "")?;
    stack.once().await?;
    assert_all_stored(&stack).await?;
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_a_replay_and_a_release() -> Result<()> {
    let stack = stream_with_history().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_id, headers)
            VALUES ('1', '[1]'), ('1', NULL), ('2', NULL)",
        )
        .await?;
    stack.once().await?;
    let dead = stack
        .sql
        .text("SELECT min(id) FROM postrider.dead_letters")
        .await?;
    stack
        .cli(&["dlq", "edit", &dead, "--null", "headers"])
        .await?
        .ok()?;
    stack.cli(&["dlq", "replay", &dead]).await?.ok()?;
    stack.once().await?;
    assert_all_stored(&stack).await?;
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_a_reset_and_a_backfill() -> Result<()> {
    let stack = stream_with_history().await?;
    stack
        .sql
        .run("SELECT pg_drop_replication_slot('postrider')")
        .await?;
    stack.insert(10, 5).await?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    stack.insert(10, 5).await?;
    stack.once().await?;
    stack
        .cli(&["backfill", "--where", "id BETWEEN 51 AND 60"])
        .await?
        .ok()?;
    assert_all_stored(&stack).await?;
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_a_new_set_up() -> Result<()> {
    let stack = stream_with_history().await?;
    stack.cli(&["teardown"]).await?.ok()?;
    stack.insert(10, 5).await?;
    stack
        .cli(&["run", "--once", "--existing-rows", "publish"])
        .await?
        .ok()?;
    assert_all_stored(&stack).await?;
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_the_streams_deletion() -> Result<()> {
    let stack = stream_with_history().await?;
    let relay = stack.relay().await?;
    RabbitMq::shared().await?.manage(
        "DELETE",
        &format!("queues/{}/all", stack.vhost),
        &Value::Null,
    )?;
    stack.sql.run("TRUNCATE outbox").await?;
    stack.insert(10, 5).await?;
    relay.publishes(10).await?;
    assert_eq!(assert_all_stored(&stack).await?, 0);
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_a_change_of_partitions() -> Result<()> {
    let stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    stack.configure(&format!("{URL}[[route]]\nsuper_stream = 'parts'"))?;
    stack.setup().await?;
    if !has_super_streams(broker)? {
        return stack
            .cli(&["run", "--once"])
            .await?
            .expect(78, &["3.13 or later"]);
    }
    stack.insert(300, 100).await?;
    send_and_forget(&stack).await?;
    broker.manage(
        "DELETE",
        &format!("queues/{}/parts-2", stack.vhost),
        &Value::Null,
    )?;
    stack.once().await?;
    let stored = [
        stack.amqp.read_stream("parts-0").await?,
        stack.amqp.read_stream("parts-1").await?,
    ]
    .concat();
    assert_eq!(stack.expected("true").await?.audit(&stored).lost, 0);
    Ok(())
}

/// Runs a script in the folder of a Postgres that is stopped.
async fn shell(stack: &Stack, script: &str) -> Result<String> {
    let mut command = stack.postgres.command("/bin/sh");
    command.args(["-c", script]);
    Finished::run(command, "").await?.ok()
}

/// `may_read` is the RabbitMQ user's read permission.
async fn restored_disk_with_a_late_clock_loses_nothing(may_read: &str) -> Result<()> {
    let broker = RabbitMq::shared().await?;
    let mut stack = stack().await?;
    let user = format!("{}-user", stack.vhost);
    broker.manage(
        "PUT",
        &format!("users/{user}"),
        &json!({ "password": RabbitMq::PASSWORD, "tags": "" }),
    )?;
    let permissions = json!({ "configure": ".*", "write": ".*", "read": may_read });
    broker.manage(
        "PUT",
        &format!("permissions/{}/{user}", stack.vhost),
        &permissions,
    )?;
    let url = broker
        .stream_url(&stack.vhost)
        .replace("//app:", &format!("//{user}:"));
    stack.configure(&format!(
        "[rabbitmq]\nstream_url = '{url}'\n[[route]]\nstream = 'all'"
    ))?;
    stack.setup().await?;
    for (age, change, clock) in [
        ("erased", "cp -a data copy", "+0"),
        ("new", "rm -r data; mv copy data", "-10m"),
    ] {
        stack.postgres.stop(Signal::SIGINT, 30).await?;
        shell(&stack, change).await?;
        stack.postgres.resume().await?;
        stack.restart_postgres_with_clock(clock).await?;
        stack
            .sql
            .run(&format!(
                "INSERT INTO outbox (payload) SELECT '{age}' FROM generate_series(1, 100)"
            ))
            .await?;
        stack.restart_postgres_with_clock(clock).await?;
        stack.once().await?;
    }
    let stored = stack.amqp.read_stream("all").await?;
    assert_eq!(
        stored.iter().map(Received::text).collect::<Vec<_>>(),
        [["erased"; 100], ["new"; 100]].concat()
    );
    Ok(())
}

#[tokio::test]
async fn a_restored_disk_whose_clock_is_behind_loses_no_event_however_often_it_is_started()
-> Result<()> {
    restored_disk_with_a_late_clock_loses_nothing(".*").await
}

#[tokio::test]
async fn a_restored_disk_whose_clock_is_behind_loses_no_event_for_a_user_who_may_not_read()
-> Result<()> {
    restored_disk_with_a_late_clock_loses_nothing("^$").await
}

#[tokio::test]
async fn a_restart_of_postgres_with_its_clock_set_back_repeats_nothing() -> Result<()> {
    let mut stack = stack().await?;
    stack.configure(&format!("{URL}[[route]]\nstream = 'all'"))?;
    stack.setup().await?;
    stack.insert(1000, 50).await?;
    send_and_forget(&stack).await?;
    stack.restart_postgres_with_clock("-10m").await?;
    stack.insert(10, 5).await?;
    stack.once().await?;
    assert_eq!(
        stack
            .expected("true")
            .await?
            .audit(&stack.amqp.read_stream("all").await?),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn nothing_is_deduplicated_away_after_a_restore_or_a_failover() -> Result<()> {
    let mut stack = stack().await?;
    stack.configure(&format!("{URL}[[route]]\nstream = 'all'"))?;
    stack.setup().await?;
    let mut wanted = Vec::new();
    // The copy has the slot, and the same timeline unless it is promoted.
    for (age, change) in [
        ("first", "cp -a data copy"),
        ("restored", "rm -r data; cp -a copy data"),
        (
            "promoted",
            "rm -r data; mv copy data; touch data/recovery.signal",
        ),
    ] {
        stack.postgres.stop(Signal::SIGINT, 30).await?;
        shell(&stack, change).await?;
        stack
            .postgres
            .configure("restore_command = 'false'\nhot_standby = off")?;
        stack.postgres.resume().await?;
        stack.sql = stack.postgres.connect().await?;
        stack
            .sql
            .run(&format!(
                "INSERT INTO outbox (payload) SELECT '{age}' FROM generate_series(1, 20)"
            ))
            .await?;
        stack.once().await?;
        wanted.extend([age; 20]);
        assert_eq!(
            stack
                .amqp
                .read_stream("all")
                .await?
                .iter()
                .map(Received::text)
                .collect::<Vec<_>>(),
            wanted
        );
    }
    assert_eq!(
        stack
            .sql
            .text("SELECT substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8)")
            .await?,
        "00000002"
    );
    Ok(())
}
