//! Processes and folders that can't outlive their owner.
//!
//! Each has a shell beside it that waits for its pipe to close, which also happens on SIGKILL.

use std::{
    ffi::OsStr,
    fs::File,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock,
        atomic::{AtomicU16, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};

/// A shell that runs a script if this process dies. Dropping it cancels that.
struct DeathHandler(Child);

impl DeathHandler {
    fn spawn(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &format!("read _; {script}"), "sh"])
            .arg(argument)
            .process_group(0);
        Ok(Self(
            shell
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?,
        ))
    }
}

impl Drop for DeathHandler {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A temporary folder that any user can enter.
pub struct Scratch {
    folder: tempfile::TempDir,
    _death_handler: DeathHandler,
}

impl Scratch {
    /// Makes one. Its path is short enough for a Unix socket.
    pub fn new() -> Result<Self> {
        let folder = tempfile::Builder::new()
            .prefix("postrider-")
            .tempdir_in("/tmp")?;
        std::fs::set_permissions(folder.path(), std::fs::Permissions::from_mode(0o755))?;
        Ok(Self {
            _death_handler: DeathHandler::spawn(r#"sleep 1; rm -rf "$1""#, folder.path())?,
            folder,
        })
    }

    /// The folder.
    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file in it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<PathBuf> {
        let path = self.path().join(name);
        std::fs::write(&path, content)?;
        Ok(path)
    }
}

/// A process group, with its output in a file.
pub struct Daemon {
    child: Child,
    log: PathBuf,
    last_signal: Signal,
    death_handler: Option<DeathHandler>,
}

impl Daemon {
    /// Starts it. `last_signal` ends it when it is dropped, or when this process dies.
    pub fn start(command: &mut Command, log: PathBuf, last_signal: Signal) -> Result<Self> {
        let output = File::options().create(true).append(true).open(&log)?;
        let command = command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(output);
        let child = command
            .spawn()
            .with_context(|| format!("can't start {:?}", command.get_program()))?;
        let death_handler = DeathHandler::spawn(
            &format!("kill -{} -$1", last_signal as i32),
            child.id().to_string(),
        )?;
        Ok(Self {
            child,
            log,
            last_signal,
            death_handler: Some(death_handler),
        })
    }

    /// The first process.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// Signals the first process.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.child.try_wait()?;
        if status.is_some() {
            // The id may now go to another process, which must not be signalled.
            self.death_handler = None;
        }
        Ok(status)
    }

    /// Waits at most `seconds` for it to end.
    pub async fn wait(&mut self, seconds: u64) -> Result<ExitStatus> {
        crate::within(seconds, "a process to end", async || {
            Ok(self.ended()?.is_some())
        })
        .await?;
        Ok(self.child.wait()?)
    }

    /// All that it has printed.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if self.death_handler.is_some() {
            let _ = killpg(self.pid(), self.last_signal);
            let deadline = Instant::now() + Duration::from_secs(10);
            while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(2));
            }
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}

const PORTS_PER_BLOCK: u16 = 1000;

/// A block of ports below the range that outgoing connections use. Listening on its first port keeps
/// other test processes out of it, also while a server of ours is down.
struct PortBlock {
    first: u16,
    _claim: TcpListener,
}

static BLOCK: LazyLock<PortBlock> = LazyLock::new(|| {
    let claim = |first| {
        let _claim = TcpListener::bind(("127.0.0.1", first)).ok()?;
        Some(PortBlock { first, _claim })
    };
    (10_000..32_000)
        .step_by(PORTS_PER_BLOCK.into())
        .find_map(claim)
        .expect("some block of ports is free")
});

/// A loopback port that nothing listens on.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let mut candidates = (0..PORTS_PER_BLOCK)
        .map(|_| BLOCK.first + NEXT.fetch_add(1, Ordering::Relaxed) % PORTS_PER_BLOCK);
    candidates
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("some port is free")
}
