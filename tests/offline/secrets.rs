//! A password in a malformed or misplaced URL is never printed.

use std::process::Command;

use postrider_testkit::{Finished, Postgres, RabbitMq, Result, Scratch, free_port};
use serde_json::Value;

use crate::BINARY;

/// Each word of a test password has this in it.
const SECRET: &str = "zq7";

/// A home folder with a config file, and a port on which nothing listens.
struct Machine {
    files: Scratch,
    port: u16,
}

impl Machine {
    fn new() -> Result<Self> {
        let files = Scratch::new()?;
        files.write("postrider.toml", "")?;
        Ok(Self {
            files,
            port: free_port(),
        })
    }

    /// The binary, with a valid URL for each server and nothing of the caller's environment.
    fn command(&self, arguments: &[&str]) -> Command {
        let home = self.files.path();
        let mut command = Command::new(BINARY);
        command
            .args(arguments)
            .current_dir(home)
            .env_clear()
            .env("HOME", home)
            .env("POSTRIDER_CONFIG", home.join("postrider.toml"))
            .env("POSTRIDER_POSTGRES", Postgres::url_at(self.port))
            .env("POSTRIDER_AMQP", RabbitMq::url_at(self.port, "shop"));
        command
    }

    fn postgres_urls(&self, password: &str) -> [String; 8] {
        let port = self.port;
        [
            self.ordinary_url(password),
            format!("postgres:/app:{password}@127.0.0.1:{port}/postgres?sslmode=disable"),
            format!("postgres://app@127.0.0.1:{port}/postgres?password={password}"),
            format!("host=127.0.0.1 port={port} user=app password={password}"),
            format!("Host=127.0.0.1;Port={port};Password={password}"),
            format!("jdbc:postgresql://127.0.0.1:{port}/postgres?user=app&password={password}"),
            format!("postgresql+psycopg2://app:{password}@127.0.0.1:{port}/postgres"),
            format!("{}?schema=public", self.ordinary_url(password)),
        ]
    }

    fn ordinary_url(&self, password: &str) -> String {
        format!("postgres://app:{password}@127.0.0.1:{}/postgres", self.port)
    }

    fn broker_urls(&self, scheme: &str, password: &str) -> [String; 3] {
        let port = self.port;
        [
            format!("{scheme}://app:{password}@127.0.0.1:{port}/shop"),
            format!("{scheme}://127.0.0.1:{port}/shop?password={password}"),
            format!("{scheme}://app:{password}"),
        ]
    }

    async fn assert_flags_keep_secret(&self, arguments: &[&str]) -> Result<()> {
        let finished = Finished::run(self.command(arguments), "").await?;
        let printed = finished.stdout + &finished.stderr;
        assert!(
            !printed.is_empty() && !printed.to_lowercase().contains(SECRET),
            "{arguments:?} gave: {printed}"
        );
        Ok(())
    }

    /// Checks a config that ends with `key`, whose value is the URL.
    async fn assert_config_keeps_secret(&self, key: &str, url: &str) -> Result<()> {
        let config = format!("{key} = {}", Value::from(url));
        self.files.write("postrider.toml", &config)?;
        let mut command = self.command(&["check", "--offline"]);
        command.env_remove("POSTRIDER_POSTGRES");
        let finished = Finished::run(command, "").await?;
        assert!(
            !format!("{finished:?}").contains(SECRET),
            "{config} gave: {finished:?}"
        );
        Ok(())
    }
}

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

fn awkward_passwords() -> Vec<String> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut passwords: Vec<String> = (0..40).map(|_| awkward_password(&mut random)).collect();
    passwords.push(format!("{SECRET}/x?{SECRET}=1"));
    passwords.push(format!("a${{{SECRET}}}"));
    passwords
}

#[tokio::test]
async fn a_malformed_postgres_url_in_a_flag_keeps_its_password() -> Result<()> {
    let machine = Machine::new()?;
    for password in awkward_passwords() {
        for url in machine.postgres_urls(&password) {
            machine
                .assert_flags_keep_secret(&["check", "--offline", "--postgres", &url])
                .await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_malformed_postgres_url_in_the_config_keeps_its_password() -> Result<()> {
    let machine = Machine::new()?;
    for password in awkward_passwords() {
        for url in machine.postgres_urls(&password) {
            machine
                .assert_config_keeps_secret("[postgres]\nurl", &url)
                .await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_malformed_amqp_url_in_a_flag_keeps_its_password() -> Result<()> {
    let machine = Machine::new()?;
    for password in awkward_passwords() {
        for url in machine.broker_urls("amqp", &password) {
            machine
                .assert_flags_keep_secret(&["check", "--offline", "--amqp", &url])
                .await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_malformed_stream_url_in_the_config_keeps_its_password() -> Result<()> {
    let machine = Machine::new()?;
    for password in awkward_passwords() {
        for url in machine.broker_urls("rabbitmq-stream", &password) {
            machine
                .assert_config_keeps_secret("[rabbitmq]\nstream_url", &url)
                .await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_url_under_the_wrong_flag_keeps_its_password() -> Result<()> {
    let machine = Machine::new()?;
    for password in awkward_passwords() {
        let url = machine.ordinary_url(&password);
        machine
            .assert_flags_keep_secret(&["check", "--offline", "--config", &url])
            .await?;
        machine
            .assert_flags_keep_secret(&["run", "--slot", &url])
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_url_under_the_wrong_key_keeps_its_password() -> Result<()> {
    let machine = Machine::new()?;
    for password in awkward_passwords() {
        let url = machine.ordinary_url(&password);
        for key in [
            "postgres",
            "[rabbitmq]\nstream_frame_max",
            "[[outbox]]\nafter_publish",
        ] {
            machine.assert_config_keeps_secret(key, &url).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_password_that_has_slipped_into_another_part_of_a_url_is_refused_before_connecting()
-> Result<()> {
    let machine = Machine::new()?;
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
        let mut command = machine.command(&["check", "--offline", flag, &url]);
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
async fn a_url_in_the_wrong_place_on_the_command_line_is_not_shown_with_its_password() -> Result<()>
{
    const URL: &str = "postgres://app:hunter2@localhost/shop";
    for arguments in [
        &["run", URL][..],
        &["check", "--offline", "--slot", URL],
        &["run", "--listen", URL],
    ] {
        let mut command = Command::new(BINARY);
        command.env_clear().args(arguments);
        let finished = Finished::run(command, "").await?;
        let shown = finished.stdout + &finished.stderr;
        assert!(
            finished.code != 0 && shown.contains("localhost") && !shown.contains("hunter2"),
            "{shown}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn commands_that_need_no_server_need_none_of_its_secrets() -> Result<()> {
    let machine = Machine::new()?;
    let config = "[postgres]\nurl = 'postgres://app@localhost/shop?sslmode=verify-full'\n\
        password = '${file:absent}'\n\
        [rabbitmq]\nurl = '${file:absent}'\nmanagement_url = '${NOT_SET}'";
    machine.files.write("postrider.toml", config)?;
    let run = async |arguments: &[&str]| {
        let mut command = machine.command(arguments);
        command
            .env_remove("POSTRIDER_POSTGRES")
            .env_remove("POSTRIDER_AMQP")
            .env("POSTRIDER_POSTGRES_PASSWORD_FILE", "absent");
        Finished::run(command, r#"{"type": "Placed", "payload": {}}"#).await
    };
    let skipped = "postrider.toml:3: can't read absent";
    run(&["check", "--offline"])
        .await?
        .expect(0, &["it is valid", skipped])?;
    run(&["route"])
        .await?
        .expect(0, &["\"routing_key\":\"Placed\""])?;
    run(&["check"]).await?.expect(78, &[skipped])?;

    machine
        .files
        .write("postrider.toml", "[[route]]\nexchange = '${NOT_SET}'")?;
    run(&["check", "--offline"])
        .await?
        .expect(78, &["NOT_SET is not set"])
}
