//! Tables as other tools make them, rows that were there before the slot, and cleaning up.

mod keys;
mod mapping;
mod shapes;

use std::time::Duration;

use postrider_testkit::{Expected, QUEUE, Received, Result, Sql, Writers, eventually};

use crate::{CLEAN, drained_ids, stack, stack_with};

#[tokio::test]
async fn odd_tables_give_the_same_messages_from_the_wal_and_from_a_backfill() -> Result<()> {
    let stack =
        stack_with("bytea_output = escape\ndatestyle = 'SQL, DMY'\ntimezone = 'Asia/Tokyo'")
            .await?;
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    stack
        .sql
        .run(
            r#"CREATE SCHEMA "My App"; CREATE DOMAIN blob AS bytea;
            CREATE TABLE "My App"."Outbox""Events" ("EventId" text, "AggregateId" int,
            "EventType" char(3), "Payload" blob, "CreatedAt" timestamp, "Flag" bool);
            CREATE TABLE bare (payload varchar(20));
            CREATE TABLE parted (id int, month int, payload jsonb, PRIMARY KEY (id, month))
            PARTITION BY LIST (month);
            CREATE TABLE january PARTITION OF parted FOR VALUES IN (1)"#,
        )
        .await?;
    stack.configure(
        r#"outbox = [{ table = '"My App"."Outbox""Events"' }, { table = "BARE" }, { table = "parted" }]
        route = [{ headers = { table = "{{ table }}", flag = "{{ row.Flag | default('-') }}" } }]"#,
    )?;
    stack.setup().await?;
    stack
        .sql
        .run(
            r#"INSERT INTO "My App"."Outbox""Events"
            VALUES ('e1', 7, 'A', '\x00ff5c', '2020-01-02 00:00', true);
            INSERT INTO bare VALUES ('plain é'); UPDATE bare SET payload = payload;
            CREATE TABLE february (payload jsonb, month int NOT NULL, id int NOT NULL);
            ALTER TABLE parted ATTACH PARTITION february FOR VALUES IN (2);
            INSERT INTO parted VALUES (1, 1, '{"m":1}'), (2, 2, '{"m":2}')"#,
        )
        .await?;
    stack.once().await?;
    let describe = |message: &Received| {
        let table = message.header("table").unwrap();
        let flag = message.header("flag").unwrap();
        format!(
            "{table}|{flag}|{}|{}|{}",
            message.routing_key,
            message.properties.content_type().as_ref().unwrap(),
            message.body.escape_ascii()
        )
    };
    let wanted = [
        r#"My App.Outbox"Events|true|A  |application/octet-stream|\x00\xff\\"#,
        r"public.bare|-||text/plain|plain \xc3\xa9",
        r#"public.parted|-||application/json|{\"m\": 1}"#,
        r#"public.parted|-||application/json|{\"m\": 2}"#,
    ];
    for _ in ["the WAL", "a backfill"] {
        let messages = stack.amqp.drain(QUEUE).await?;
        assert_eq!(messages.iter().map(describe).collect::<Vec<_>>(), wanted);
        assert_eq!(messages[0].id(), "e1");
        assert_eq!(*messages[0].properties.timestamp(), Some(1_577_923_200));
        assert_eq!(
            Some(messages[1].id().into()),
            messages[1].header("event-position")
        );
        stack.cli(&["backfill"]).await?.ok()?;
    }
    Ok(())
}

#[tokio::test]
async fn partitions_count_under_a_publication_that_sends_them_by_their_own_names() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run(
            "DROP TABLE outbox; CREATE PUBLICATION postrider FOR ALL TABLES;
            CREATE TABLE outbox (id int PRIMARY KEY, aggregate_type text DEFAULT 'order',
            type text DEFAULT 'A', payload text) PARTITION BY RANGE (id)",
        )
        .await?;
    stack.configure("[[outbox]]\nafter_publish = 'delete'")?;
    stack.setup().await?;
    stack
        .sql
        .run(
            "CREATE TABLE low PARTITION OF outbox FOR VALUES FROM (0) TO (10);
            CREATE TABLE high PARTITION OF outbox DEFAULT;
            CREATE TABLE archive (LIKE outbox INCLUDING ALL);
            INSERT INTO archive (id) VALUES (5); INSERT INTO outbox (id) VALUES (1), (11)",
        )
        .await?;
    stack.sql.run("DROP TABLE low").await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["11"]);
    assert_eq!(stack.sql.number("SELECT count(*) FROM outbox").await?, 0);
    // Nothing is left to show that the dropped table was a partition, so an operator decides.
    assert_eq!(stack.letters().await?, ["1:dead:invalid"]);

    stack.sql.run("INSERT INTO outbox (id) VALUES (12)").await?;
    stack
        .sql
        .run("ALTER TABLE outbox DETACH PARTITION high")
        .await?;
    stack.sql.run("INSERT INTO high (id) VALUES (13)").await?;
    stack.once().await?;
    assert_eq!(
        stack.letters().await?,
        ["1:dead:invalid", "12:dead:invalid"]
    );
    Ok(())
}

#[tokio::test]
async fn a_lock_on_an_old_partition_holds_up_no_event() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run(
            "DROP TABLE outbox;
            CREATE TABLE outbox (id int, aggregate_type text DEFAULT 'order',
            type text DEFAULT 'A', payload text)
            PARTITION BY LIST (id);
            CREATE TABLE old PARTITION OF outbox FOR VALUES IN (0);
            CREATE TABLE new PARTITION OF outbox FOR VALUES IN (1)",
        )
        .await?;
    stack.setup().await?;
    let locker = stack.postgres.connect().await?;
    // With no unlogged table anywhere, the planner would not need to look at any partition.
    locker.run("CREATE UNLOGGED TABLE scratch ()").await?;
    locker.run("BEGIN; LOCK old").await?;
    stack.sql.run("INSERT INTO outbox (id) VALUES (1)").await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1"]);
    Ok(())
}

async fn text_arrives_as(encoding: &str, text: &str, wanted: &[u8]) -> Result<()> {
    let mut stack = stack().await?;
    stack
        .sql
        .run(&format!(
            "CREATE DATABASE \"{encoding}\" ENCODING '{encoding}' TEMPLATE template0"
        ))
        .await?;
    stack.postgres_url = format!("{}?dbname={encoding}", stack.postgres.url());
    stack.configure(&format!("[postgres]\nslot = '{}'", encoding.to_lowercase()))?;
    let sql = Sql::connect(&stack.postgres_url).await?;
    sql.run(postrider_testkit::OUTBOX).await?;
    stack.setup().await?;
    sql.run(&format!(
        "SELECT pg_logical_emit_message(true, E'\\x98', '');
        INSERT INTO outbox (aggregate_type, aggregate_id, payload)
        VALUES ('stray', E'{text}', ''), ('order', 'a', E'{text}')"
    ))
    .await?;
    stack.once().await?;
    assert_eq!(stack.amqp.drain(QUEUE).await?[0].body, wanted, "{encoding}");
    assert_eq!(
        stack.cli(&["dlq", "list", "--json"]).await?.json()?[0]["key"],
        *String::from_utf8_lossy(wanted)
    );
    Ok(())
}

#[tokio::test]
async fn a_latin1_database_gives_utf8() -> Result<()> {
    text_arrives_as("LATIN1", r"caf\xe9", "café".as_bytes()).await
}

#[tokio::test]
async fn a_win1251_database_gives_utf8() -> Result<()> {
    text_arrives_as("WIN1251", r"\xe4\xe0", "да".as_bytes()).await
}

#[tokio::test]
async fn an_sql_ascii_database_gives_its_bytes_unchanged() -> Result<()> {
    text_arrives_as("SQL_ASCII", r"raw \xff", b"raw \xff").await
}

#[tokio::test]
async fn a_table_that_is_added_to_the_config_is_no_hole() -> Result<()> {
    let stack = stack().await?;
    stack.once().await?;
    stack
        .sql
        .run("CREATE TABLE second (LIKE outbox INCLUDING ALL)")
        .await?;
    stack.configure("outbox = [{}, { table = 'second' }]")?;
    stack.once().await?;
    stack
        .sql
        .run("INSERT INTO second DEFAULT VALUES; INSERT INTO outbox DEFAULT VALUES")
        .await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["1", "2"]);
    Ok(())
}

#[tokio::test]
async fn existing_rows_meet_live_ones_without_gap_or_overlap_through_stops() -> Result<()> {
    let stack = stack().await?;
    stack.insert(30_000, 3000).await?;
    let writers = Writers::start(&stack.postgres_url, 2, Duration::from_millis(2));
    stack
        .sql
        .until("SELECT count(*) > 30500 FROM outbox")
        .await?;
    for _ in 0..3 {
        let relay =
            postrider_testkit::Relay::spawn(stack.command(&["run", "--existing-rows", "publish"]))?;
        relay.publishes(1000).await?;
        relay.terminate().await?;
        assert_eq!(
            stack
                .sql
                .text("SELECT phase FROM postrider.checkpoints")
                .await?,
            "backfilling"
        );
    }
    writers.stop().await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM postrider.spool")
            .await?,
        0
    );
    Ok(())
}

#[tokio::test]
async fn a_crash_while_existing_rows_are_copied_or_sent_loses_none() -> Result<()> {
    let stack = stack().await?;
    stack.insert(20_000, 3000).await?;
    // An open transaction holds the slot's creation up, until a lock is in place that stops the copy.
    let locker = stack.postgres.connect().await?;
    locker.run("BEGIN; SELECT txid_current()").await?;
    let relay =
        postrider_testkit::Relay::spawn(stack.command(&["run", "--existing-rows", "publish"]))?;
    stack
        .sql
        .until("SELECT count(*) = 1 FROM pg_replication_slots")
        .await?;
    let blocker = stack.postgres.connect().await?;
    blocker
        .run("BEGIN; LOCK postrider.spool IN EXCLUSIVE MODE")
        .await?;
    locker.run("COMMIT").await?;
    stack
        .sql
        .until(
            "SELECT count(*) = 1 FROM pg_locks WHERE NOT granted
            AND relation = 'postrider.spool'::regclass",
        )
        .await?;
    drop(relay);
    blocker.run("COMMIT").await?;
    stack.insert(100, 3000).await?;

    let relay = stack.spawn()?;
    relay.publishes(5000).await?;
    stack
        .sql
        .run("CREATE TABLE kept AS TABLE outbox; TRUNCATE outbox")
        .await?;
    drop(relay);
    stack.once().await?;
    let mut expected = Expected::from_query(
        &stack.sql,
        "SELECT id::text, aggregate_id, payload FROM kept ORDER BY kept.id",
    )
    .await?;
    assert_eq!(
        expected
            .audit(&stack.amqp.drain(QUEUE).await?)
            .but_for_repeats(),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn skipped_rows_can_be_backfilled_by_a_condition() -> Result<()> {
    let stack = stack().await?;
    stack.insert(9000, 30).await?;
    stack
        .sql
        .run("UPDATE outbox SET aggregate_type = 'stray' WHERE id = 5000")
        .await?;
    stack
        .cli(&["run", "--once", "--existing-rows", "skip"])
        .await?
        .expect(0, &["Published 0"])?;
    stack
        .cli(&["backfill", "--where", "nope > 1"])
        .await?
        .expect(1, &["\"nope\" does not exist", "--where"])?;
    stack
        .cli(&[
            "backfill",
            "--where",
            "true); DELETE FROM outbox WHERE (true",
        ])
        .await?
        .expect(1, &["--where"])?;
    let report = stack
        .cli(&["backfill", "--json", "--where", "id > 1000 -- the gap"])
        .await?
        .json()?;
    assert_eq!(
        report,
        serde_json::json!({ "rows": 8000, "published": 7999, "dead_letters": 1 })
    );
    assert_eq!(stack.audit_where("id > 1000 AND id <> 5000").await?, CLEAN);
    assert_eq!(stack.letters().await?, ["5000:dead:unroutable"]);
    Ok(())
}

/// `left` is the condition that a row meets until it is cleaned up.
async fn only_delivered_rows_are_cleaned_up(cleanup: &str, left: &str) -> Result<()> {
    let stack = stack().await?;
    stack.configure(&format!("[[outbox]]\nafter_publish = '{cleanup}'"))?;
    stack.setup().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_type, aggregate_id, headers)
            VALUES ('stray', 's', NULL), ('order', 'h', '[1]'), ('order', 'h', NULL)",
        )
        .await?;
    stack.insert(15_000, 2000).await?;
    let mut expected = stack.expected("id > 3").await?;
    for _ in 0..2 {
        stack.spawn()?.publishes(3000).await?;
        let lost = expected.audit(&stack.amqp.drain(QUEUE).await?).lost;
        assert!(
            stack
                .sql
                .number(&format!(
                    "SELECT count(*) FROM outbox WHERE id > 3 AND {left}"
                ))
                .await?
                >= lost as i64
        );
    }
    stack.once().await?;
    let remaining = format!("SELECT id FROM outbox WHERE {left} ORDER BY id");
    assert_eq!(stack.sql.column(&remaining).await?, ["1", "2", "3"]);
    stack.amqp.bind(QUEUE, "outbox", "stray.*").await?;
    stack
        .cli(&["dlq", "replay", "--reason", "unroutable"])
        .await?
        .ok()?;
    stack
        .cli(&["dlq", "discard", "--reason", "invalid", "--yes"])
        .await?
        .ok()?;
    stack.once().await?;
    assert_eq!(stack.sql.column(&remaining).await?, ["2"]);
    Ok(())
}

#[tokio::test]
async fn delivered_rows_and_no_others_are_marked_through_kills() -> Result<()> {
    only_delivered_rows_are_cleaned_up("mark", "published_at IS NULL").await
}

#[tokio::test]
async fn delivered_rows_and_no_others_are_deleted_through_kills() -> Result<()> {
    only_delivered_rows_are_cleaned_up("delete", "true").await
}

#[tokio::test]
async fn a_row_that_is_delivered_before_it_is_visible_is_still_deleted() -> Result<()> {
    // A commit that waits for a standby is decoded, but no other session sees it.
    let stack = stack().await?;
    stack.configure("[[outbox]]\nafter_publish = 'delete'")?;
    let relay = stack.relay().await?;
    let set_standby = async |names: &str| {
        stack
            .sql
            .run(&format!(
                "ALTER SYSTEM SET synchronous_standby_names = '{names}'"
            ))
            .await?;
        stack.sql.run("SELECT pg_reload_conf()").await?;
        stack
            .sql
            .until(&format!(
                "SELECT current_setting('synchronous_standby_names') = '{names}'"
            ))
            .await
    };
    set_standby("absent").await?;
    let writer = stack.postgres.connect().await?;
    let commit = writer.run("INSERT INTO outbox DEFAULT VALUES");
    let release = async {
        relay.publishes(1).await?;
        stack
            .sql
            .until(
                "SELECT count(*) > 0 FROM pg_locks
                WHERE relation = 'postrider.dead_letters'::regclass AND pid IN
                (SELECT pid FROM pg_locks WHERE relation = 'outbox'::regclass
                AND mode = 'RowExclusiveLock')",
            )
            .await?;
        set_standby("").await
    };
    tokio::try_join!(commit, release)?;
    stack.sql.until("SELECT count(*) = 0 FROM outbox").await
}

#[tokio::test]
async fn retention_deletes_only_rows_published_long_enough_ago() -> Result<()> {
    let stack = stack().await?;
    stack.insert(12_000, 1).await?;
    stack
        .sql
        .run(
            "UPDATE outbox SET published_at =
                now() - CASE WHEN id = 2 THEN interval '1h' ELSE interval '8d' END
        WHERE id > 1",
        )
        .await?;
    stack.configure("[[outbox]]\nafter_publish = 'mark'\nretention = '7d'")?;
    stack
        .cli(&["setup", "--existing-rows", "skip"])
        .await?
        .ok()?;
    let _relay = stack.relay().await?;
    eventually("old rows to go", async || {
        Ok(stack
            .sql
            .column("SELECT id FROM outbox ORDER BY id LIMIT 3")
            .await?
            == ["1", "2"])
    })
    .await
}
