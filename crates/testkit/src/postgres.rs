//! A private Postgres.

use std::{
    ops::Deref,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::Signal,
    unistd::{Uid, User},
};
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use crate::{
    Daemon, Finished, Scratch, eventually, free_port,
    install::{self, checked},
};

/// A server with the superuser `postgres`, whose password is [`Postgres::PASSWORD`].
pub struct Postgres {
    daemon: Option<Daemon>,
    /// Its port on 127.0.0.1.
    pub port: u16,
    programs: PathBuf,
    /// Postgres refuses to run as root.
    owner: Option<User>,
    /// The variables that make libfaketime shift the server's clock.
    clock: Vec<(&'static str, String)>,
    scratch: Scratch,
}

impl Postgres {
    /// Distinctive, so that tests can look for leaks.
    pub const PASSWORD: &str = "pg-s3cret";

    fn prepare(programs: PathBuf) -> Result<Self> {
        let owner = if Uid::effective().is_root() {
            Some(User::from_name("nobody")?.context("there is no user nobody")?)
        } else {
            None
        };
        let server = Self {
            daemon: None,
            port: free_port(),
            programs,
            owner,
            clock: Vec::new(),
            scratch: Scratch::new()?,
        };
        server.give_to_owner(server.scratch.path())?;
        Ok(server)
    }

    /// Creates a cluster and starts it, with these lines added to its settings.
    pub async fn start(settings: &str) -> Result<Self> {
        let mut server = Self::create(install::postgres()?, settings, &[])?;
        server.resume().await?;
        Ok(server)
    }

    /// Creates and starts a cluster of this major version, which can be [upgraded](Self::upgrade).
    pub async fn start_version(major: u32) -> Result<Self> {
        let mut server = Self::create_version(major)?;
        server.resume().await?;
        Ok(server)
    }

    /// `pg_upgrade` needs both clusters to agree on checksums, and versions differ in their default.
    fn create_version(major: u32) -> Result<Self> {
        Self::create(install::postgres_version(major)?, "", &["--data-checksums"])
    }

    /// Stops this server, takes it to a new cluster with `pg_upgrade`, and starts that on the same port.
    pub async fn upgrade(&mut self, major: u32) -> Result<()> {
        self.stop(Signal::SIGINT, 30).await?;
        let mut new = Self::create_version(major)?;
        let mut upgrade = new.command("pg_upgrade");
        upgrade
            .env("PGPASSWORD", Self::PASSWORD)
            .args(["--username=postgres", "--no-sync", "--new-datadir=data"])
            .arg(format!("--old-port={}", self.port))
            .arg(format!("--new-port={}", new.port))
            .arg("--old-bindir")
            .arg(&self.programs)
            .arg("--old-datadir")
            .arg(self.folder().join("data"));
        Finished::run(upgrade, "").await?.ok()?;
        new.port = self.port;
        new.configure("")?;
        new.resume().await?;
        *self = new;
        Ok(())
    }

    /// The database `postgres`, as `pg_dump` writes it.
    pub async fn dump(&self) -> Result<String> {
        let mut dump = self.command("pg_dump");
        dump.arg(self.url());
        Finished::run(dump, "").await?.ok()
    }

    /// Loads a dump into the database `postgres`.
    pub async fn restore(&self, dump: &str) -> Result<()> {
        let file = self.write_private("dump.sql", dump)?;
        let mut psql = self.command("psql");
        psql.args(["-v", "ON_ERROR_STOP=1", &self.url(), "-f"])
            .arg(file);
        Finished::run(psql, "").await?.ok()?;
        Ok(())
    }

    /// Restarts a new cluster so that its transaction ids wrap around after this many more.
    pub async fn approach_wraparound(&mut self, transactions: u32) -> Result<()> {
        const LAST_STATUS_FILE: &str = "data/pg_xact/0FFF";
        const STATUS_FILE_BYTES: usize = 256 << 10;

        self.stop(Signal::SIGINT, 30).await?;
        let next = (u32::MAX - transactions).to_string();
        checked(
            self.command("pg_resetwal")
                .args(["-x", &next, "-u", &next, "data"]),
        )?;
        self.write_private(LAST_STATUS_FILE, vec![0; STATUS_FILE_BYTES])?;
        self.resume().await
    }

    fn create(programs: PathBuf, settings: &str, more_options: &[&str]) -> Result<Self> {
        let server = Self::prepare(programs)?;
        let password = server.write_private("password", Self::PASSWORD)?;
        let options = [
            "-U",
            "postgres",
            "-A",
            "scram-sha-256",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
            "-D",
            "data",
            "--pwfile",
        ];
        checked(
            server
                .command("initdb")
                .args(more_options)
                .args(options)
                .arg(password),
        )?;
        server.configure(&format!(
            "wal_level = logical\nfsync = off\nshared_buffers = 32MB\n{settings}"
        ))?;
        Ok(server)
    }

    /// Copies this server and starts the copy as its standby, on a physical slot called `standby`.
    pub async fn standby(&self, settings: &str) -> Result<Self> {
        let mut standby = Self::prepare(self.programs.clone())?;
        let options = [
            "-D",
            "data",
            "-R",
            "-C",
            "-S",
            "standby",
            "--checkpoint=fast",
            "--no-sync",
            "-d",
            &self.url(),
        ];
        checked(standby.command("pg_basebackup").args(options))?;
        standby.configure(settings)?;
        standby.resume().await?;
        Ok(standby)
    }

    fn give_to_owner(&self, path: &Path) -> Result<()> {
        if let Some(owner) = &self.owner {
            nix::unistd::chown(path, Some(owner.uid), Some(owner.gid))?;
        }
        Ok(())
    }

    /// Writes a file that only the server's user can read, beside or under `data`.
    pub fn write_private(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.scratch.write(name, content)?;
        std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o600))?;
        self.give_to_owner(&path)?;
        Ok(path)
    }

    /// Adds lines to the settings, for the next start or reload.
    pub fn configure(&self, settings: &str) -> Result<()> {
        let before = std::fs::read_to_string(self.folder().join("data/postgresql.conf"))?;
        let port = self.port;
        let sockets = self.folder().display();
        let address = format!(
            "port = {port}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = '{sockets}'"
        );
        self.write_private(
            "data/postgresql.conf",
            format!("{before}\n{address}\n{settings}\n"),
        )?;
        Ok(())
    }

    /// The folder with its Unix socket and its `data`.
    pub fn folder(&self) -> &Path {
        self.scratch.path()
    }

    /// One of Postgres' programs, or any other by its full path, run as the server's user in its folder.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command
            .current_dir(self.folder())
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.folder());
        if let Some(owner) = &self.owner {
            command.uid(owner.uid.as_raw()).gid(owner.gid.as_raw());
        }
        command
    }

    /// Shifts the server's clock from its next start on, by an offset such as `-10m`.
    pub fn set_clock(&mut self, offset: &str) -> Result<()> {
        let library = checked(Command::new(install::faketime()?).args([
            "-f",
            "+0",
            "printenv",
            "LD_PRELOAD",
        ]))?;
        self.clock = vec![
            ("LD_PRELOAD", library.trim().into()),
            ("FAKETIME", offset.into()),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into()),
        ];
        Ok(())
    }

    /// Starts the server, and waits until it takes connections.
    pub async fn resume(&mut self) -> Result<()> {
        let daemon = Daemon::start(
            self.command("postgres")
                .args(["-D", "data"])
                .envs(self.clock.clone()),
            self.folder().join("log"),
            Signal::SIGQUIT,
        )?;
        self.daemon = Some(daemon);
        let state = self.folder().join("data/postmaster.pid");
        let is_ready =
            |text: String| text.contains("ready") && text.starts_with(&format!("{}\n", self.pid()));
        eventually("Postgres to start", async || {
            Ok(is_ready(std::fs::read_to_string(&state)?))
        })
        .await
        .with_context(|| self.log())
    }

    /// Stops the server: SIGINT is a fast shutdown, and SIGQUIT a crash.
    pub async fn stop(&mut self, signal: Signal, seconds: u64) -> Result<()> {
        let mut daemon = self.daemon.take().context("Postgres is not running")?;
        daemon.signal(signal)?;
        daemon.wait(seconds).await?;
        Ok(())
    }

    /// The postmaster.
    pub fn pid(&self) -> i32 {
        self.daemon
            .as_ref()
            .map_or(0, |daemon| daemon.pid().as_raw())
    }

    /// The server's log.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder().join("log")).unwrap_or_default()
    }

    /// The superuser's URL for the database `postgres`.
    pub fn url(&self) -> String {
        Self::url_at(self.port)
    }

    /// The same on another port, such as a proxy's.
    pub fn url_at(port: u16) -> String {
        format!(
            "postgres://postgres:{}@127.0.0.1:{port}/postgres",
            Self::PASSWORD
        )
    }

    /// A superuser's session.
    pub async fn connect(&self) -> Result<Sql> {
        Sql::connect(&self.url()).await
    }
}

/// An SQL session.
pub struct Sql(Client);

impl Sql {
    /// Connects without TLS.
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self(Self::client(url).await?))
    }

    /// The same, as an application has it.
    pub async fn client(url: &str) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// Runs statements.
    pub async fn run(&self, sql: &str) -> Result<()> {
        self.0
            .batch_execute(sql)
            .await
            .with_context(|| sql.chars().take(300).collect::<String>())
    }

    /// The first column of a query, as text.
    pub async fn column(&self, sql: &str) -> Result<Vec<String>> {
        let rows = self
            .0
            .simple_query(sql)
            .await
            .with_context(|| sql.to_owned())?
            .into_iter()
            .filter_map(|message| match message {
                SimpleQueryMessage::Row(row) => Some(row.get(0).unwrap_or_default().to_owned()),
                _ => None,
            });
        Ok(rows.collect())
    }

    /// The one value of a query, as text.
    pub async fn text(&self, sql: &str) -> Result<String> {
        self.column(sql)
            .await?
            .pop()
            .with_context(|| format!("no row from {sql}"))
    }

    /// The one value of a query, as a number.
    pub async fn number(&self, sql: &str) -> Result<i64> {
        Ok(self.text(sql).await?.parse()?)
    }

    /// Waits until a query gives true.
    pub async fn until(&self, sql: &str) -> Result<()> {
        eventually(sql, async || Ok(self.text(sql).await? == "t")).await
    }

    /// The server's major version.
    pub async fn version(&self) -> Result<i64> {
        Ok(self.number("SHOW server_version_num").await? / 10_000)
    }
}

impl Deref for Sql {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.0
    }
}
