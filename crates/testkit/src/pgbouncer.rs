//! Poolers in front of a private Postgres.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Weak},
};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;

use crate::{Daemon, Postgres, eventually, free_port, install};

/// A real PgBouncer, which admits the superuser.
pub struct PgBouncer {
    /// Its port on 127.0.0.1.
    pub port: u16,
    _daemon: Daemon,
}

impl PgBouncer {
    /// Starts it, with these lines added to its settings.
    pub async fn start(postgres: &Postgres, settings: &str) -> Result<Self> {
        let port = free_port();
        let users = postgres.write_private(
            "users",
            format!("\"postgres\" \"{}\"\n", Postgres::PASSWORD),
        )?;
        let config = format!(
            "[databases]\n* = host=127.0.0.1 port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}
unix_socket_dir =\nauth_type = scram-sha-256\nauth_file = {}\n{settings}\n",
            postgres.port,
            users.display()
        );
        let config = postgres.write_private(&format!("pgbouncer-{port}.ini"), config)?;
        let mut command = postgres.command(&install::pgbouncer()?.to_string_lossy());
        let daemon = Daemon::start(
            command.arg(&config),
            config.with_extension("log"),
            Signal::SIGKILL,
        )?;
        eventually("PgBouncer to listen", async || {
            Ok(TcpStream::connect(("127.0.0.1", port)).is_ok())
        })
        .await
        .with_context(|| daemon.log())?;
        Ok(Self {
            port,
            _daemon: daemon,
        })
    }
}

/// Stands in for PgBouncer 1.23 and later with `ignore_startup_parameters = options`, which passes
/// replication connections on without their options. Its clients must not ask for TLS.
pub struct OptionsDropper {
    /// Its port on 127.0.0.1.
    pub port: u16,
    _alive: Arc<()>,
}

impl OptionsDropper {
    /// Drops the options of each connection whose startup packet has the parameter `marker`.
    pub fn start(postgres: &Postgres, marker: &'static str) -> Result<Self> {
        let port = free_port();
        let server_port = postgres.port;
        let listener = TcpListener::bind(("127.0.0.1", port))?;
        let alive = Arc::new(());
        let owner = Arc::downgrade(&alive);
        std::thread::spawn(move || {
            for client in listener
                .incoming()
                .flatten()
                .take_while(|_| Weak::strong_count(&owner) > 0)
            {
                std::thread::spawn(move || pass_on(client, server_port, marker));
            }
        });
        Ok(Self {
            port,
            _alive: alive,
        })
    }
}

fn pass_on(mut client: TcpStream, server_port: u16, marker: &str) -> Result<()> {
    let mut header = [0; 8];
    client.read_exact(&mut header)?;
    let (length, protocol) = header.split_at(4);
    let mut parameters = vec![0; u32::from_be_bytes(length.try_into()?) as usize - header.len()];
    client.read_exact(&mut parameters)?;

    let parameters = String::from_utf8(parameters)?;
    let mut words: Vec<&str> = parameters.split('\0').collect();
    if words.contains(&marker)
        && let Some(name) = words.iter().position(|&word| word == "options")
    {
        words.drain(name..=name + 1);
    }
    let parameters = words.join("\0");
    let length = (header.len() + parameters.len()) as u32;

    let mut server = TcpStream::connect(("127.0.0.1", server_port))?;
    server.write_all(&[&length.to_be_bytes(), protocol, parameters.as_bytes()].concat())?;
    let from_server = server.try_clone()?;
    let to_client = client.try_clone()?;
    std::thread::spawn(move || copy_until_closed(from_server, to_client));
    copy_until_closed(client, server);
    Ok(())
}

fn copy_until_closed(mut from: TcpStream, mut to: TcpStream) {
    let _ = std::io::copy(&mut from, &mut to);
    let _ = to.shutdown(Shutdown::Both);
}
