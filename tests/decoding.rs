//! Nothing that Postgres may send wedges the stream.

use postrider_testkit::{OUTBOX, QUEUE, Result, Sql, Stack};

use crate::{drained_ids, stack, stack_with};

#[tokio::test]
async fn a_large_job_that_is_rolled_back_holds_up_no_later_event() -> Result<()> {
    let stack = stack_with("logical_decoding_work_mem = 64kB").await?;
    stack.sql.run("CREATE TABLE other (note text)").await?;
    stack.setup().await?;
    let job = "BEGIN; SAVEPOINT s; INSERT INTO other VALUES ('a'); RELEASE s;
        INSERT INTO other SELECT repeat('x', 1000) FROM generate_series(1, 2000); ROLLBACK";
    stack.sql.run(job).await?;
    stack.insert(1, 1).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    Ok(())
}

#[tokio::test]
async fn updates_deletes_truncates_and_origins_are_no_events() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run(
            "CREATE PUBLICATION postrider FOR ALL TABLES;
            SELECT pg_replication_origin_create('far')",
        )
        .await?;
    stack.setup().await?;
    stack
        .sql
        .run("SELECT pg_replication_origin_session_setup('far')")
        .await?;
    stack.insert(2, 1).await?;
    stack
        .sql
        .run(
            "UPDATE outbox SET payload = repeat('x', 5000000);
            DELETE FROM outbox WHERE id = 1; TRUNCATE outbox",
        )
        .await?;
    stack.insert(1, 1).await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2", "3"]);
    Ok(())
}

#[tokio::test]
async fn a_two_phase_slot_is_refused_or_halts_and_the_printed_fix_loses_nothing() -> Result<()> {
    let stack = stack_with("max_prepared_transactions = 2").await?;
    let create = "SELECT pg_create_logical_replication_slot('postrider', 'pgoutput', false, true)";
    stack
        .sql
        .run("CREATE PUBLICATION postrider FOR TABLE outbox")
        .await?;
    stack.sql.run(create).await?;
    stack.cli(&["setup"]).await?.expect(78, &["two_phase"])?;

    // The first release adopted such a slot.
    stack
        .sql
        .run("SELECT pg_drop_replication_slot('postrider')")
        .await?;
    stack.setup().await?;
    stack
        .sql
        .run("SELECT pg_drop_replication_slot('postrider')")
        .await?;
    stack.sql.run(create).await?;
    stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
    let relay = stack.relay().await?;
    if stack.sql.version().await? == 14 {
        // Its pgoutput sends a prepared transaction only at the commit, whatever the slot says.
        let transaction = "BEGIN; INSERT INTO outbox DEFAULT VALUES; PREPARE TRANSACTION 'p'";
        for end in ["ROLLBACK PREPARED 'p'", "COMMIT PREPARED 'p'"] {
            stack.sql.run(transaction).await?;
            stack.sql.run(end).await?;
        }
        relay.publishes(1).await?;
        assert_eq!(drained_ids(&stack).await?, ["2"]);
        return Ok(());
    }
    for end in ["ROLLBACK", "COMMIT"] {
        stack
            .sql
            .run("BEGIN; INSERT INTO outbox DEFAULT VALUES; PREPARE TRANSACTION 'p'")
            .await?;
        relay.reaches("halted").await?;
        stack.sql.run(&format!("{end} PREPARED 'p'")).await?;
    }
    let reason = relay.reaches("halted").await?;
    stack
        .sql
        .run(reason.split("Run: ").nth(1).expect("a fix"))
        .await?;
    relay.publishes(1).await?;
    assert_eq!(drained_ids(&stack).await?, ["2"]);
    Ok(())
}

/// Returns false on Postgres 14, after seeing that it has no row filters.
async fn publish_where(stack: &Stack, filter: &str) -> Result<bool> {
    let created = stack
        .sql
        .run(&format!(
            "CREATE PUBLICATION postrider FOR TABLE outbox WHERE ({filter})"
        ))
        .await;
    assert_eq!(created.is_ok(), stack.sql.version().await? >= 15);
    Ok(created.is_ok())
}

#[tokio::test]
async fn an_update_that_is_sent_as_an_insert_without_its_payload_is_a_dead_letter() -> Result<()> {
    let stack = stack().await?;
    if publish_where(&stack, "id > 0").await? {
        stack
            .sql
            .run("ALTER TABLE outbox ALTER payload SET STORAGE EXTERNAL")
            .await?;
        stack.setup().await?;
        stack
            .sql
            .run("INSERT INTO outbox (id, payload) VALUES (-5, repeat('x', 9000))")
            .await?;
        stack
            .sql
            .run("UPDATE outbox SET id = 5; INSERT INTO outbox DEFAULT VALUES")
            .await?;
        stack.cli(&["run", "--once"]).await?.ok()?;
        stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
        stack.once().await?;
        assert_eq!(stack.letters().await?, ["5:dead:invalid"]);

        stack
            .cli(&["dlq", "edit", "1", "--payload", "mended"])
            .await?
            .ok()?;
        stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
        stack.once().await?;
        assert_eq!(drained_ids(&stack).await?, ["1", "5"]);
    }
    Ok(())
}

#[tokio::test]
async fn a_row_filter_that_fails_halts_without_quoting_the_row_and_a_reset_skips_its_transaction()
-> Result<()> {
    let stack = stack().await?;
    if publish_where(&stack, "pg_size_bytes(payload) > 0").await? {
        stack.setup().await?;
        stack
            .sql
            .run("INSERT INTO outbox (payload) VALUES ('1'), ('s3cret')")
            .await?;
        stack
            .sql
            .run("INSERT INTO outbox (payload) VALUES ('3')")
            .await?;
        let relay = stack.spawn()?;
        assert!(relay.reaches("halted").await?.contains("SQLSTATE 22023"));
        stack.cli(&["reset", "--accept-gap"]).await?.ok()?;
        stack
            .sql
            .until("SELECT hole IS NULL AND lsn >= gap_until FROM postrider.checkpoints")
            .await?;
        assert!(drained_ids(&stack).await?.ends_with(&["3".into()]));
        assert!(!relay.log().contains("s3cret"), "{}", relay.log());
    }
    Ok(())
}

/// `lacking` is a character that Unicode lacks, as escaped bytes. `text` can be converted.
async fn only_the_unconvertible_row_is_a_dead_letter(
    encoding: &str,
    lacking: &str,
    text: &str,
) -> Result<()> {
    let mut stack = stack().await?;
    let name = encoding.to_lowercase();
    stack
        .sql
        .run(&format!(
            "CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0"
        ))
        .await?;
    stack.postgres_url = format!("{}?dbname={name}", stack.postgres.url());
    stack.configure(&format!(
        "[postgres]\nslot = '{name}'\npublication = '{text}'"
    ))?;
    let sql = Sql::connect(&stack.postgres_url).await?;
    let rows = format!(
        "INSERT INTO outbox (aggregate_id, payload) VALUES (E'{lacking}', ''), ('k', '{text}')"
    );
    sql.run(&format!("{OUTBOX}; {rows}")).await?;
    stack
        .cli(&["setup", "--existing-rows", "publish"])
        .await?
        .ok()?;
    sql.run(&format!(
        "SELECT pg_logical_emit_message(true, E'{lacking}', ''); {rows}"
    ))
    .await?;
    stack.once().await?;

    let messages = stack.amqp.drain(QUEUE).await?;
    assert_eq!(
        messages
            .iter()
            .map(|message| message.text())
            .collect::<Vec<_>>(),
        [text; 2]
    );
    let letters = sql
        .column("SELECT event_id || ' ' || lower(key) FROM postrider.dead_letters ORDER BY id")
        .await?;
    assert_eq!(letters, [format!("1 {lacking}"), format!("3 {lacking}")]);
    Ok(())
}

#[tokio::test]
async fn an_euc_jp_character_that_unicode_lacks_halts_nothing_and_its_row_is_a_dead_letter()
-> Result<()> {
    only_the_unconvertible_row_is_a_dead_letter("EUC_JP", r"\xa9\xa1", "日本～ｱ丂").await
}

#[tokio::test]
async fn an_euc_tw_character_that_unicode_lacks_halts_nothing_and_its_row_is_a_dead_letter()
-> Result<()> {
    only_the_unconvertible_row_is_a_dead_letter("EUC_TW", r"\xfe\xfe", "臺乂").await
}
