//! Clients and commands that must not be able to take the relay down, or to make it tell a secret.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    process::Command,
    time::Duration,
};

use postrider_testkit::{Relay, Result, free_port, http_get};
use serde_json::Value;

use crate::{BINARY, CLEAN, stack};

#[tokio::test]
async fn idle_http_connections_neither_starve_the_relay_of_files_nor_keep_a_probe_out() -> Result<()>
{
    let stack = stack().await?;
    let mut limited = Command::new("/bin/sh");
    limited
        .args(["-c", r#"ulimit -n 128 && exec "$0" run"#, BINARY])
        .env_clear();
    limited
        .env("POSTRIDER_POSTGRES", &stack.postgres_url)
        .env("POSTRIDER_AMQP", &stack.amqp_url);
    let relay = Relay::spawn(limited)?;
    relay.reaches("streaming").await?;

    let greetings = [
        "",
        "GET /metrics HTTP/1.1\r\nhost: slow",
        "GET / HTTP/1.1\r\nhost: unread\r\n\r\n",
    ];
    let mut idle = Vec::new();
    for greeting in greetings.iter().cycle().take(210) {
        let mut connection = TcpStream::connect(("127.0.0.1", relay.port))?;
        connection.write_all(greeting.as_bytes())?;
        idle.push(connection);
    }
    assert_eq!(http_get(relay.port, "/livez")?.0, 200);
    assert_eq!(http_get(relay.port, "/metrics")?.0, 200);

    let end_sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = 'postrider'";
    stack.sql.run(end_sessions).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);

    for mut connection in idle {
        connection.set_read_timeout(Some(Duration::from_secs(90)))?;
        let closed = connection
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(
            matches!(closed, Ok(_) | Err(ErrorKind::ConnectionReset)),
            "{closed:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn json_and_logs_escape_control_and_bidi_characters_and_keep_their_value() -> Result<()> {
    const AWKWARD: &str = "a\u{7f}\u{9b}\u{61c}\u{200f}\u{2028}\u{202e}\u{2066}z";
    let is_inert = |text: &str| {
        !text.contains(|letter: char| !letter.is_alphabetic() && AWKWARD.contains(letter))
    };
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox ALTER id TYPE text")
        .await?;
    stack.configure(&format!(
        "[[route]]\nname = '{}'",
        AWKWARD.replace('\u{7f}', "")
    ))?;
    stack.setup().await?;
    let insert_unroutable =
        format!("INSERT INTO outbox (id, aggregate_type) VALUES ('{AWKWARD}', 'stray')");

    stack.sql.run(&insert_unroutable).await?;
    let log = stack
        .cli(&["run", "--once", "--log-format", "json"])
        .await?
        .stderr;
    assert!(is_inert(&log), "{log:?}");
    let lines = log
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<Vec<Value>, _>>()?;
    assert!(
        lines.iter().any(|line| line["event_id"] == AWKWARD),
        "{log}"
    );

    let list = stack.cli(&["dlq", "list", "--json"]).await?.ok()?;
    assert!(is_inert(&list), "{list:?}");
    assert_eq!(
        serde_json::from_str::<Value>(&list)?[0]["event_id"],
        AWKWARD
    );

    let relay = stack.relay().await?;
    stack
        .sql
        .run(&format!("TRUNCATE outbox; {insert_unroutable}"))
        .await?;
    stack
        .sql
        .until("SELECT count(*) = 2 FROM postrider.dead_letters")
        .await?;
    let status = http_get(relay.port, "/status")?.1;
    assert!(
        is_inert(&status) && status.contains(r"\u202e"),
        "{status:?}"
    );
    let log = relay.terminate().await?;
    assert!(is_inert(&log) && log.contains(r"\u{202e}"), "{log:?}");
    Ok(())
}

#[tokio::test]
async fn a_management_url_that_fails_keeps_its_password() -> Result<()> {
    const SECRET: &str = "zq7";
    let stack = stack().await?;
    let closed = free_port();
    for start in [
        "http://app:SECRET",
        "htp://app:SECRET",
        "app:SECRET",
        "http://app:SECRET SECRET",
    ] {
        let url = format!("{}@127.0.0.1:{closed}", start.replace("SECRET", SECRET));
        stack.configure(&format!("[rabbitmq]\nmanagement_url = '{url}'"))?;
        let finished = stack.cli(&["check"]).await?;
        let printed = finished.stdout + &finished.stderr;
        assert!(
            !printed.is_empty() && !printed.to_lowercase().contains(SECRET),
            "{url} gave: {printed}"
        );
    }
    Ok(())
}
