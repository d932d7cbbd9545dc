//! Events that are written to the WAL only.

use postrider_testkit::{QUEUE, Result, Sql};

use crate::{drained_ids, stack};

#[tokio::test]
async fn emitted_events_need_no_table_and_share_their_transactions_fate() -> Result<()> {
    let stack = stack().await?;
    stack.sql.run("DROP TABLE outbox").await?;
    stack.configure("outbox = []")?;
    stack.setup().await?;
    let emit = |rest: &str| {
        format!(
            "SELECT postrider.emit(aggregate => 'order', key => '42', type => 'Placed', {rest})"
        )
    };
    let arguments = r#"payload => '{"total":  9}', version => 2, correlation_id => 'c',
        causation_id => 'd', traceparent => 't', headers => '{"a": "é"}'"#;
    let id = stack.sql.text(&emit(arguments)).await?;
    stack
        .sql
        .run(&format!("BEGIN; {}; ROLLBACK", emit("id => 'rolled back'")))
        .await?;
    stack
        .sql
        .run(&format!(
            "BEGIN; SAVEPOINT s; {}; ROLLBACK TO s; {}; RELEASE s; COMMIT",
            emit("id => 'undone'"),
            emit("id => 'kept', payload => jsonb_build_object('a', 1)")
        ))
        .await?;
    stack
        .sql
        .query(&emit("id => 'bound', payload => $1"), &[&"plain"])
        .await?;
    for refused in [
        "payload => 5",
        "headers => '[]'",
        "slot => 'other'",
        "payload => repeat('x', 17 << 20)",
    ] {
        assert!(stack.sql.run(&emit(refused)).await.is_err(), "{refused}");
    }
    stack.once().await?;

    let messages = stack.amqp.drain(QUEUE).await?;
    let seen: Vec<_> = messages
        .iter()
        .map(|message| {
            (
                message.id(),
                message.text(),
                message.properties.content_type().as_ref().unwrap().as_str(),
            )
        })
        .collect();
    assert_eq!(
        seen,
        [
            (&*id, r#"{"total":  9}"#, "application/json"),
            ("kept", r#"{"a": 1}"#, "application/json"),
            ("bound", "plain", "text/plain")
        ]
    );
    assert_eq!(
        [
            "event-key",
            "event-version",
            "causation-id",
            "traceparent",
            "a"
        ]
        .map(|name| messages[0].header(name).unwrap()),
        ["42", "2", "d", "t", "é"]
    );
    Ok(())
}

#[tokio::test]
async fn a_role_without_the_grant_can_neither_publish_nor_wedge_the_relay() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE ROLE app LOGIN PASSWORD 'pg-s3cret' IN ROLE pg_read_all_data")
        .await?;
    stack.setup().await?;
    let app = Sql::connect(&stack.postgres_url.replace("//postgres", "//app")).await?;
    let emit = |id: &str| {
        format!("SELECT postrider.emit(aggregate => 'order', type => 'Placed', id => '{id}')")
    };
    assert_eq!(
        app.number("SELECT count(*) FROM postrider.emit_keys")
            .await?,
        0
    );
    for refused in [&*emit("refused"), "SELECT postrider.emit_key(NULL)"] {
        assert!(
            format!("{:?}", app.run(refused).await).contains("permission denied"),
            "{refused}"
        );
    }
    stack.sql.run(&emit("genuine")).await?;
    let peek = "SELECT substr(data, 35) FROM pg_logical_slot_peek_binary_changes('postrider',
        NULL, NULL, 'proto_version', '1',
        'publication_names', 'postrider', 'messages', 'true')
        WHERE position('genuine' IN data) > 0";
    let copied = stack.sql.text(peek).await?;
    assert!(copied.starts_with("\\x01"));
    let unsigned = "'\\x01'::bytea || decode(repeat('00', 16), 'hex')
        || postrider.event_tuple('forged', 'order', '', 'A', 1, '', '', '', NULL, '')";
    for content in [
        &*format!("'{copied}'::bytea"),
        unsigned,
        "''",
        "'\\x01'::bytea",
        "repeat('x', 100 << 20)",
    ] {
        for transactional in [true, false] {
            app.run(&format!(
                "SELECT pg_logical_emit_message({transactional}, 'postrider:postrider', {content})"
            ))
            .await?;
        }
    }
    stack
        .sql
        .run("GRANT EXECUTE ON FUNCTION postrider.emit TO app")
        .await?;
    app.run(&emit("granted")).await?;

    let relay = stack.relay().await?;
    relay.publishes(2).await?;
    assert_eq!(drained_ids(&stack).await?, ["genuine", "granted"]);
    assert_eq!(stack.letters().await?.len(), 0);
    assert!(relay.metric("process_resident_memory_bytes")? < 90e6);
    Ok(())
}

#[tokio::test]
async fn relays_that_share_a_database_each_take_their_own_events() -> Result<()> {
    let stack = stack().await?;
    let second = ["--no-table", "--slot", "second", "--publication", "second"];
    stack.setup().await?;
    stack.cli(&[&["setup"], &second[..]].concat()).await?.ok()?;
    assert!(format!("{:?}", stack.sql.run("SELECT postrider.emit()").await).contains("several"));
    stack
        .sql
        .run(
            "SELECT postrider.emit('order', type => 'A', id => slot, slot => slot)
            FROM postrider.checkpoints",
        )
        .await?;
    stack.once().await?;
    assert_eq!(drained_ids(&stack).await?, ["postrider"]);
    stack
        .cli(&["teardown"])
        .await?
        .expect(0, &["Kept schema"])?;
    stack
        .cli(&[&["run", "--once"], &second[..]].concat())
        .await?
        .ok()?;
    assert_eq!(drained_ids(&stack).await?, ["second"]);
    Ok(())
}
