//! Runs other programs.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

/// The repository's root.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("the crate is two folders deep")
        .into()
}

/// Runs a command and returns its standard output. If it fails, the error holds all that it printed.
pub fn checked(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("can't run {command:?}"))?;
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?} failed: {stdout}{stderr}"
    );
    Ok(stdout.into_owned())
}

/// Runs a package manager, and lets the user see its output.
pub(crate) fn run_installer(command: &mut Command) -> Result<()> {
    eprintln!("Installing: {command:?}");
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}
