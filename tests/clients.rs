//! Clients and commands that must not be able to take the relay down, or to make it tell a secret.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
    process::Command,
    time::Duration,
};

use postrider_testkit::{Finished, Relay, Result, Stack, free_port, http_get};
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

    let end_sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'postrider'";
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

/// Each word of a test password has this in it.
const SECRET: &str = "zq7";

/// Secret words with up to three characters between them that mean something in a URL or a config file.
fn awkward_password(random: &mut fastrand::Rng) -> String {
    let joints = [
        "/", "?", "#", "@", ":", "=", "&", ";", ",", " ", "'", "\"", "`", "\\", "%", "[", "${", "}",
    ];
    let mut password = SECRET.to_owned();
    for _ in 0..random.usize(..4) {
        password += joints[random.usize(..joints.len())];
        password += SECRET;
    }
    password
}

async fn assert_keeps_secret(stack: &Stack, arguments: &[&str], given: &str) -> Result<()> {
    let finished = stack.cli(arguments).await?;
    let printed = finished.stdout + &finished.stderr;
    assert!(
        !printed.is_empty() && !printed.to_lowercase().contains(SECRET),
        "{given} gave: {printed}"
    );
    Ok(())
}

#[tokio::test]
async fn no_malformed_url_gets_a_part_of_its_password_printed() -> Result<()> {
    let stack = stack().await?;
    let port = stack.postgres.port;
    let closed = free_port();
    let postgres_urls = [
        format!("postgres://app:PASSWORD@127.0.0.1:{port}/postgres"),
        format!("postgres:/app:PASSWORD@127.0.0.1:{port}/postgres?sslmode=disable"),
        format!("postgres://app@127.0.0.1:{port}/postgres?password=PASSWORD"),
        format!("host=127.0.0.1 port={port} user=app password=PASSWORD"),
        format!("Host=127.0.0.1;Port={port};Password=PASSWORD"),
    ];
    let broker_urls = [
        format!("SCHEME://app:PASSWORD@127.0.0.1:{closed}/shop"),
        format!("SCHEME://127.0.0.1:{closed}/shop?password=PASSWORD"),
        "SCHEME://app:PASSWORD".to_owned(),
    ];
    let misplaced = [
        "postgres = URL",
        "[rabbitmq]\nstream_frame_max = URL",
        "[[outbox]]\nafter_publish = URL",
    ];
    let mut random = fastrand::Rng::with_seed(1);
    let passwords = std::iter::repeat_with(|| awkward_password(&mut random)).take(40);
    for password in passwords.chain([format!("{SECRET}/x?{SECRET}=1"), format!("a${{{SECRET}}}")]) {
        let mut configs = Vec::new();
        for url in postgres_urls
            .iter()
            .map(|url| url.replace("PASSWORD", &password))
        {
            stack.configure("")?;
            assert_keeps_secret(&stack, &["check", "--offline", "--postgres", &url], &url).await?;
            configs.push(("[postgres]\nurl = URL", url));
        }
        for url in broker_urls
            .iter()
            .map(|url| url.replace("PASSWORD", &password))
        {
            let amqp_url = url.replace("SCHEME", "amqp");
            assert_keeps_secret(
                &stack,
                &["check", "--offline", "--amqp", &amqp_url],
                &amqp_url,
            )
            .await?;
            configs.push((
                "[rabbitmq]\nstream_url = URL",
                url.replace("SCHEME", "rabbitmq-stream"),
            ));
        }
        let url = postgres_urls[0].replace("PASSWORD", &password);
        assert_keeps_secret(&stack, &["check", "--offline", "--config", &url], &url).await?;
        assert_keeps_secret(&stack, &["run", "--slot", &url], &url).await?;
        configs.extend(misplaced.map(|config| (config, url.clone())));
        for (config, url) in configs {
            let config = config.replace("URL", &Value::from(url).to_string());
            stack.configure(&config)?;
            let mut command = stack.command(&["check", "--offline"]);
            command.env_remove("POSTRIDER_POSTGRES");
            let finished = Finished::run(command, "").await?;
            assert!(
                !format!("{finished:?}").contains(SECRET),
                "{config} gave: {finished:?}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_password_that_has_slipped_into_another_part_of_a_url_is_refused_before_connecting()
-> Result<()> {
    let stack = stack().await?;
    let cases = [
        ("--postgres", "host=localhost;port=5432;password=SECRET"),
        ("--postgres", "host=localhost user= password=SECRET"),
        (
            "--postgres",
            "host=localhost dbname=postgres://app:SECRET@localhost/shop",
        ),
        ("--postgres", "host=app:SECRET@localhost"),
        ("--postgres", "postgres://localhost/shop;Password=SECRET"),
        (
            "--postgres",
            "postgres://localhost/shop?user=app;pwd=SECRET",
        ),
        ("--postgres", "postgres://app%3ASECRET%40localhost/shop"),
        ("--amqp", "amqp://localhost;password=SECRET"),
        ("--amqp", "amqp://localhost/shop&password=SECRET"),
        ("--amqp", "amqp://app%3ASECRET%40localhost"),
        (
            "--amqp",
            "amqps://localhost?cacertfile=ca.pem;password=SECRET",
        ),
    ];
    for (flag, url) in cases {
        let url = url.replace("SECRET", SECRET);
        let mut command = stack.command(&["check", "--offline", flag, &url]);
        command.env("USER", "app");
        let finished = Finished::run(command, "").await?;
        finished
            .expect(78, &["URL is not valid"])
            .map_err(|error| error.context(url.clone()))?;
        assert!(
            !format!("{finished:?}").contains(SECRET),
            "{url} gave: {finished:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_management_url_that_fails_keeps_its_password() -> Result<()> {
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
        assert_keeps_secret(&stack, &["check"], &url).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_url_in_the_wrong_place_on_the_command_line_is_not_shown_with_its_password() -> Result<()>
{
    const URL: &str = "postgres://app:hunter2@localhost/shop";
    for arguments in [
        &["run", URL][..],
        &["check", "--offline", "--slot", URL],
        &["run", "--listen", URL],
    ] {
        let mut command = std::process::Command::new(crate::BINARY);
        command.env_clear().args(arguments);
        let finished = postrider_testkit::Finished::run(command, "").await?;
        let shown = finished.stdout + &finished.stderr;
        assert!(
            finished.code != 0 && shown.contains("localhost") && !shown.contains("hunter2"),
            "{shown}"
        );
    }
    Ok(())
}
