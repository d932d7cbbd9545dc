//! Runs cargo, and finds what it has built.

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

/// A cargo subcommand in the repository's root, which may not change the lock file.
pub(crate) fn cargo(subcommand: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` set these for this program. Build scripts watch them, so they would cause rebuilds.
    for (name, _) in std::env::vars() {
        if name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command
        .current_dir(postrider_install::repository())
        .args([subcommand, "--locked"]);
    command
}

pub(crate) fn run(command: &mut Command) -> Result<()> {
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}

pub(crate) fn target_folder() -> Result<PathBuf> {
    let xtask = std::env::current_exe()?;
    let folder = xtask
        .ancestors()
        .nth(2)
        .context("xtask is not in a target folder")?;
    Ok(folder.into())
}

/// Builds these packages, and returns the folder with their programs.
///
/// It is one build, so that a dependency that they share is compiled once, with the features of all.
pub(crate) fn build(profile: &str, packages: &[&str]) -> Result<PathBuf> {
    let mut command = cargo("build");
    command.args(["--profile", profile]);
    for package in packages {
        command.args(["--package", package]);
    }
    run(&mut command)?;
    Ok(target_folder()?.join(profile))
}
