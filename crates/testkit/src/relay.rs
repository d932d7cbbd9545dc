//! The real binary, as a process.

use std::{
    io::Write,
    ops::{Deref, DerefMut},
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{Daemon, Scratch, eventually, free_port};

pub(crate) fn agent() -> ureq::Agent {
    let config = ureq::Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false);
    config
        .timeout_global(Some(Duration::from_secs(30)))
        .build()
        .into()
}

/// The status and body of a page on a loopback port.
pub fn http_get(port: u16, path: &str) -> Result<(u16, String)> {
    let response = agent()
        .get(format!("http://127.0.0.1:{port}{path}"))
        .call()?;
    Ok((
        response.status().as_u16(),
        response.into_body().read_to_string()?,
    ))
}

/// A command that has ended.
#[derive(Debug)]
pub struct Finished {
    /// Its exit code.
    pub code: i32,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Finished {
    /// Runs a command with this standard input, for at most two minutes.
    pub async fn run(mut command: Command, input: &str) -> Result<Self> {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        // A command that takes no input may have ended already.
        let _ = child
            .stdin
            .take()
            .context("no standard input")?
            .write_all(input.as_bytes());
        let pid = nix::unistd::Pid::from_raw(child.id() as i32);
        let mut waiting = tokio::task::spawn_blocking(move || child.wait_with_output());
        let output = match tokio::time::timeout(Duration::from_secs(120), &mut waiting).await {
            Ok(output) => output??,
            Err(_) => {
                nix::sys::signal::kill(pid, Signal::SIGKILL)?;
                waiting.await??
            }
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        })
    }

    /// Its output, if it succeeded.
    pub fn ok(self) -> Result<String> {
        ensure!(self.code == 0, "{self:#?}");
        Ok(self.stdout)
    }

    /// Its output as JSON, if it succeeded.
    pub fn json(self) -> Result<Value> {
        Ok(serde_json::from_str(&self.ok()?)?)
    }

    /// Fails unless it ended with this code and said each of these things.
    pub fn expect(&self, code: i32, phrases: &[&str]) -> Result<()> {
        let said = |phrase: &&str| self.stdout.contains(phrase) || self.stderr.contains(phrase);
        ensure!(
            self.code == code && phrases.iter().all(said),
            "wanted exit code {code} and {phrases:?}, got {self:#?}"
        );
        Ok(())
    }
}

/// A running `postrider run`.
pub struct Relay {
    daemon: Daemon,
    /// Its HTTP port.
    pub port: u16,
    _scratch: Scratch,
}

impl Relay {
    /// Starts the command, on a port of its own.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let port = free_port();
        let scratch = Scratch::new()?;
        command.env("POSTRIDER_LISTEN", format!("127.0.0.1:{port}"));
        Ok(Self {
            daemon: Daemon::start(&mut command, scratch.path().join("log"), Signal::SIGKILL)?,
            port,
            _scratch: scratch,
        })
    }

    /// What `/status` says.
    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&http_get(self.port, "/status")?.1)?)
    }

    /// Whether it is in this state.
    pub fn is(&self, state: &str) -> Result<bool> {
        Ok(self.status()?["state"] == state)
    }

    /// Waits for a state, and returns its reason and fix.
    pub async fn reaches(&self, state: &str) -> Result<String> {
        let mut status = Value::Null;
        let reached = async || {
            status = self.status()?;
            Ok(status["state"] == state)
        };
        eventually(state, reached)
            .await
            .with_context(|| self.log())?;
        Ok(["reason", "fix"]
            .map(|part| status[part].as_str().unwrap_or_default())
            .join(" "))
    }

    /// How many messages the broker has confirmed to it.
    pub fn published(&self) -> Result<u64> {
        self.status()?["published"].as_u64().context("no count")
    }

    /// Waits until the broker has confirmed at least this many.
    pub async fn publishes(&self, count: u64) -> Result<()> {
        eventually(&format!("{count} confirms"), async || {
            Ok(self.published()? >= count)
        })
        .await
        .with_context(|| self.log())
    }

    /// The value of a series, written as `/metrics` writes it.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let text = http_get(self.port, "/metrics")?.1;
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        Ok(value
            .with_context(|| format!("no series {series}"))?
            .parse()?)
    }

    /// Sends SIGTERM. Fails unless it ends cleanly within the promised ten seconds.
    pub async fn terminate(mut self) -> Result<String> {
        // Its signal handler is in place before it listens.
        eventually("the relay to listen", async || self.status().map(|_| true))
            .await
            .with_context(|| self.log())?;
        self.signal(Signal::SIGTERM)?;
        let status = self.wait(10).await.with_context(|| self.log())?;
        ensure!(status.success(), "{status}: {}", self.log());
        Ok(self.log())
    }
}

impl Deref for Relay {
    type Target = Daemon;

    fn deref(&self) -> &Daemon {
        &self.daemon
    }
}

impl DerefMut for Relay {
    fn deref_mut(&mut self) -> &mut Daemon {
        &mut self.daemon
    }
}
