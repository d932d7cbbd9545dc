//! The first release, built from git history, so that tests can have data that it really wrote.

use std::{fs::File, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::command::{checked, repository};

const COMMIT: &str = "dd9bcf8";

/// Its source and its program.
pub struct FirstRelease {
    /// A copy of the repository at that commit.
    pub source: PathBuf,
    /// Its `postrider`.
    pub binary: PathBuf,
}

impl FirstRelease {
    /// Builds it, unless that was done before. It takes a few minutes.
    pub fn build() -> Result<Self> {
        let folder = repository().join("target/first-release");
        let release = Self {
            source: folder.join("source"),
            binary: folder.join("postrider"),
        };
        std::fs::create_dir_all(&release.source)?;
        let lock = File::create(folder.join("lock"))?;
        lock.lock()?;
        if release.binary.exists() {
            return Ok(release);
        }
        eprintln!("Building the first release, for the upgrade tests");
        let archive = folder.join("source.tar");
        checked(
            Command::new("git")
                .current_dir(repository())
                .args(["archive", COMMIT, "-o"])
                .arg(&archive),
        )
        .context("the upgrade tests need a clone with its history: run `git fetch --unshallow`")?;
        checked(
            Command::new("tar")
                .arg("-xf")
                .arg(&archive)
                .current_dir(&release.source),
        )?;
        let built = folder.join("build");
        let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
        cargo
            .current_dir(&release.source)
            .args(["build", "--locked", "--package", "postrider"]);
        // It relays few events, so the time to build it counts for more than its speed.
        cargo
            .args(["--config", r#"profile.dev.package."*".opt-level=0"#])
            .arg("--target-dir")
            .arg(&built);
        checked(&mut cargo)?;
        std::fs::rename(built.join("debug/postrider"), &release.binary)?;
        std::fs::remove_dir_all(built)?;
        Ok(release)
    }
}
