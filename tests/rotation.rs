//! Passwords and certificates change under a running relay.

use postrider_testkit::{Finished, Proxy, RabbitMq, Relay, Result, Stack, eventually};
use serde_json::json;

use crate::{CLEAN, stack};

/// Each has characters that would need escaping in a URL, in TOML or in a shell.
const FIRST: &str = "zq7 @:/?#%41\"\\${one}";
const SECOND: &str = "zq7 =&;,[é]two";

/// Servers behind proxies, on which the relay has logins of its own.
struct Rotation {
    stack: Stack,
    broker: &'static RabbitMq,
    postgres: Proxy,
    amqp: Proxy,
    streams: Proxy,
}

impl Rotation {
    async fn start() -> Result<Self> {
        let stack = stack().await?;
        let broker = RabbitMq::shared().await?;
        Ok(Self {
            postgres: Proxy::to(stack.postgres.port)?,
            amqp: Proxy::to(broker.port)?,
            streams: Proxy::to(broker.stream_port)?,
            stack,
            broker,
        })
    }

    /// The broker is shared, so a user's name is made unique by the virtual host.
    fn user(&self, suffix: &str) -> String {
        format!("{}_{suffix}", self.stack.vhost)
    }

    /// Gives a user this password on both servers, and creates the user if need be.
    async fn admit(&self, user: &str, password: &str) -> Result<()> {
        let sql = format!(
            "DO $$ BEGIN CREATE ROLE {user}; EXCEPTION WHEN duplicate_object THEN END $$;
            ALTER ROLE {user} LOGIN SUPERUSER PASSWORD '{password}'"
        );
        self.stack.sql.run(&sql).await?;
        let account = json!({ "password": password, "tags": "management" });
        self.broker
            .manage("PUT", &format!("users/{user}"), &account)?;
        let path = format!("permissions/{}/{user}", self.stack.vhost);
        let everything = json!({ "configure": ".*", "write": ".*", "read": ".*" });
        self.broker.manage("PUT", &path, &everything)?;
        Ok(())
    }

    /// The config's routes go to a stream and to an exchange, and its queue takes a connection of its own.
    fn configure(&self, postgres: &str, rabbitmq: &str) -> Result<()> {
        let management_port = self.broker.management_port;
        self.stack.configure(&format!(
            "[postgres]\n{postgres}\n\
             [rabbitmq]\n{rabbitmq}\nmanagement_url = 'http://127.0.0.1:{management_port}'\n\
             [[route]]\nstream = 'audit'\ncontinue = true\n[[route]]\n\
             [[queue]]\nname = 'watched'"
        ))
    }

    /// A command that has no URLs but the config's.
    fn command(&self, arguments: &[&str]) -> std::process::Command {
        let mut command = self.stack.command(arguments);
        command
            .env_remove("POSTRIDER_POSTGRES")
            .env_remove("POSTRIDER_AMQP");
        command
    }

    async fn deliver_some(&self) -> Result<()> {
        self.stack.insert(50, 5).await?;
        self.stack.caught_up().await
    }

    async fn assert_all_arrived(&self, relay: Relay) -> Result<()> {
        let log = relay.terminate().await?;
        assert!(!log.contains("zq7"), "{log}");
        assert_eq!(self.stack.audit().await?, CLEAN);
        let streamed = self.stack.amqp.read_stream("audit").await?;
        assert_eq!(self.stack.expected("true").await?.audit(&streamed), CLEAN);
        Ok(())
    }
}

async fn says(relay: &Relay, phrase: &str) -> Result<()> {
    let condition = async || Ok(relay.status()?["reason"].to_string().contains(phrase));
    eventually(phrase, condition)
        .await
        .map_err(|error| error.context(relay.log()))
}

#[tokio::test]
async fn a_running_relay_follows_a_password_file_through_a_late_and_an_interrupted_rotation()
-> Result<()> {
    let rotation = Rotation::start().await?;
    let Rotation {
        stack,
        postgres,
        amqp,
        streams,
        ..
    } = &rotation;
    let user = rotation.user("relay");
    let vhost = &stack.vhost;
    rotation.admit(&user, FIRST).await?;
    let file = stack.files.write("password", format!("{FIRST}\r\n"))?;
    let login = format!("user = '{user}'\npassword = '${{file:password}}'");
    rotation.configure(
        &format!(
            "url = 'postgres://127.0.0.1:{}/postgres'\n{login}",
            postgres.port
        ),
        &format!(
            "url = 'amqp://127.0.0.1:{}/{vhost}'\n\
             stream_url = 'rabbitmq-stream://127.0.0.1:{}/{vhost}'\n{login}",
            amqp.port, streams.port
        ),
    )?;
    let relay = Relay::spawn(rotation.command(&["run"]))?;
    relay.reaches("streaming").await?;
    rotation.deliver_some().await?;

    // The servers change first, and the file only after the relay has been refused.
    rotation.admit(&user, SECOND).await?;
    amqp.cut();
    streams.cut();
    says(&relay, "refused the login").await?;
    stack.files.write("password", SECOND)?;
    rotation.deliver_some().await?;

    rotation.admit(&user, FIRST).await?;
    postgres.cut();
    says(&relay, "password authentication failed").await?;
    std::fs::remove_file(file)?;
    says(&relay, "can't read password").await?;
    stack.files.write("password", FIRST)?;
    rotation.deliver_some().await?;

    // Only the management API can tell which queue takes an event.
    let explain = rotation.command(&["explain", "--id", "1"]);
    Finished::run(explain, "").await?.expect(0, &["Taken by"])?;
    rotation.assert_all_arrived(relay).await
}

#[tokio::test]
async fn a_running_relay_takes_a_new_user_from_urls_in_files() -> Result<()> {
    let rotation = Rotation::start().await?;
    let Rotation {
        stack,
        broker,
        postgres,
        amqp,
        streams,
    } = &rotation;
    let write_urls = |user: &str| -> Result<()> {
        let vhost = &stack.vhost;
        let at = |proxy: &Proxy| format!("{user}:zq7@127.0.0.1:{}", proxy.port);
        stack
            .files
            .write("postgres", format!("postgres://{}/postgres", at(postgres)))?;
        stack
            .files
            .write("amqp", format!("amqp://{}/{vhost}", at(amqp)))?;
        stack.files.write(
            "streams",
            format!("rabbitmq-stream://{}/{vhost}", at(streams)),
        )?;
        Ok(())
    };
    let old = rotation.user("old");
    let new = rotation.user("new");
    rotation.admit(&old, "zq7").await?;
    write_urls(&old)?;
    rotation.configure(
        "url = '${file:postgres}'",
        "url = ['${file:amqp}']\nstream_url = '${file:streams}'",
    )?;
    let relay = Relay::spawn(rotation.command(&["run"]))?;
    relay.reaches("streaming").await?;
    rotation.deliver_some().await?;

    rotation.admit(&new, "zq7").await?;
    write_urls(&new)?;
    stack.sql.run(&format!("ALTER ROLE {old} NOLOGIN")).await?;
    broker.manage("DELETE", &format!("users/{old}"), &json!({}))?;
    postgres.cut();
    rotation.deliver_some().await?;
    rotation.assert_all_arrived(relay).await
}

#[tokio::test]
async fn password_files_work_without_a_config_and_a_missing_one_is_reported() -> Result<()> {
    let mut rotation = Rotation::start().await?;
    let user = rotation.user("flags");
    rotation.admit(&user, FIRST).await?;
    let stack = &mut rotation.stack;
    stack.postgres_url = format!(
        "postgres://{user}@127.0.0.1:{}/postgres",
        stack.postgres.port
    );
    stack.amqp_url = format!(
        "amqp://{user}@127.0.0.1:{}/{}",
        rotation.broker.port, stack.vhost
    );
    let once = [
        "run",
        "--once",
        "--postgres-password-file",
        "secret",
        "--amqp-password-file",
        "secret",
    ];
    stack
        .cli(&once)
        .await?
        .expect(78, &["can't read the password file"])?;
    stack.files.write("secret", format!("{FIRST}\n"))?;
    stack.cli(&once).await?.ok()?;
    stack.insert(3, 1).await?;
    stack.cli(&once).await?.ok()?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}
