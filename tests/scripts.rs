//! Runs the repository's Python and Node programs.

use std::{
    path::PathBuf,
    process::Command,
    sync::atomic::{AtomicUsize, Ordering},
};

use anyhow::Context;
use postrider_testkit::{Daemon, Result, Scratch, Signal, eventually, install};

/// A copy of a folder of scripts, with the libraries that it names.
pub(crate) struct Project {
    interpreter: PathBuf,
    pub files: Scratch,
    started: AtomicUsize,
}

impl Project {
    pub(crate) fn python(folder: &str) -> Result<Self> {
        let python = install::python_for(&install::repository().join(folder))?;
        Self::copy(folder, python)
    }

    pub(crate) fn node(folder: &str) -> Result<Self> {
        let node = install::node_for(&install::repository().join(folder))?;
        let project = Self::copy(folder, node.program)?;
        std::os::unix::fs::symlink(node.modules, project.files.path().join("node_modules"))?;
        Ok(project)
    }

    fn copy(folder: &str, interpreter: PathBuf) -> Result<Self> {
        let files = Scratch::new()?;
        for entry in install::repository().join(folder).read_dir()? {
            let entry = entry?;
            if entry.file_type()?.is_file() {
                std::fs::copy(entry.path(), files.path().join(entry.file_name()))?;
            }
        }
        Ok(Self {
            interpreter,
            files,
            started: AtomicUsize::new(0),
        })
    }

    /// A script, with nothing of the caller's environment.
    pub(crate) fn command(&self, script: &str) -> Command {
        let mut command = Command::new(&self.interpreter);
        command
            .arg(script)
            .current_dir(self.files.path())
            .env_clear()
            .env("HOME", self.files.path());
        command
    }

    /// Starts a command, with a log of its own. Dropping the result kills it.
    pub(crate) fn start(&self, mut command: Command) -> Result<Daemon> {
        let number = self.started.fetch_add(1, Ordering::Relaxed);
        let log = self.files.path().join(format!("{number}.log"));
        Daemon::start(&mut command, log, Signal::SIGKILL)
    }
}

/// Waits until a process has printed a whole line with this phrase, and returns the rest of that line.
pub(crate) async fn prints(process: &Daemon, phrase: &str) -> Result<String> {
    let rest_of_line = || {
        let log = process.log();
        Some(log.split_once(phrase)?.1.split_once('\n')?.0.to_owned())
    };
    eventually(phrase, async || Ok(rest_of_line().is_some()))
        .await
        .with_context(|| process.log())?;
    rest_of_line().context("the log has shrunk")
}
