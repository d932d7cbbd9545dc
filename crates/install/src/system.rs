//! The programs that the system has, and its package managers.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use nix::unistd::Uid;

pub(crate) const APT_SCRIPT: &str = include_str!("apt.sh");
pub(crate) const DNF_SCRIPT: &str = r#"dnf install -y "$1""#;

fn find_in(folders: impl IntoIterator<Item = PathBuf>, program: &str) -> Option<PathBuf> {
    folders
        .into_iter()
        .map(|folder| folder.join(program))
        .find(|file| file.is_file())
}

pub(crate) fn on_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    find_in(std::env::split_paths(&path), program)
}

/// A program that the system has, where its packages put it.
pub fn installed(program: &str) -> Option<PathBuf> {
    let mut folders = Vec::new();
    if let Ok(versions) = Path::new("/usr/lib/postgresql").read_dir() {
        folders.extend(versions.flatten().map(|version| version.path().join("bin")));
    }
    // The newest Postgres comes first.
    folders.sort();
    folders.reverse();
    // The wrapper on the PATH would switch to the system's rabbitmq user.
    folders.push("/usr/lib/rabbitmq/bin".into());
    find_in(folders, program)
        .or_else(|| on_path(program))
        // Debian leaves this folder off the PATH of ordinary users.
        .or_else(|| find_in(["/usr/sbin".into()], program))
}

/// Whether commands can run as root without a password.
pub(crate) fn may_be_root() -> bool {
    if Uid::effective().is_root() {
        return true;
    }
    let trial = Command::new("sudo").args(["-n", "true"]).output();
    trial.is_ok_and(|output| output.status.success())
}

/// Runs a script that takes a package's name.
pub(crate) fn install_as_root(script: &str, package: &str) -> Result<()> {
    let mut shell = Command::new("sh");
    if !Uid::effective().is_root() {
        shell = Command::new("sudo");
        shell.arg("sh");
    }
    shell.args(["-c", script, "sh", package]);
    eprintln!("Installing the system's package {package}");
    ensure!(shell.status()?.success(), "can't install {package}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use anyhow::Context;

    use super::*;

    const ENABLED_BEFORE: &str = "postgresql-backup.service enabled enabled\n";

    struct Installation {
        succeeded: bool,
        enabled_units: String,
    }

    /// Installs with stand-ins for apt and systemd.
    fn install_with_fakes(apt_exit_code: u8) -> Result<Installation> {
        let machine = tempfile::tempdir()?;
        std::fs::write(machine.path().join("enabled"), ENABLED_BEFORE)?;
        let apt = format!(
            r#"[ "$1" = install ] || exit 0
            printf '%s enabled enabled\n' postgresql.service epmd.socket >> enabled
            exit {apt_exit_code}"#
        );
        let systemctl = r#"case "$1 $2" in
            "list-unit-files --state=enabled") cat enabled ;;
            "disable --now") grep -v "^$3 " enabled > left; mv left enabled ;;
            *) exit 1 ;;
            esac"#;
        for (name, script) in [("apt-get", &*apt), ("systemctl", systemctl)] {
            let program = machine.path().join(name);
            std::fs::write(&program, format!("#!/bin/sh\n{script}\n"))?;
            std::fs::set_permissions(program, std::fs::Permissions::from_mode(0o755))?;
        }
        // The real apt and systemctl must be out of reach, even where the stand-ins can't be run.
        for name in ["cat", "cut", "grep", "mv"] {
            std::os::unix::fs::symlink(on_path(name).context(name)?, machine.path().join(name))?;
        }
        let status = Command::new("/bin/sh")
            .args(["-c", APT_SCRIPT, "sh", "postgresql"])
            .current_dir(machine.path())
            .env("PATH", machine.path())
            .status()?;
        Ok(Installation {
            succeeded: status.success(),
            enabled_units: std::fs::read_to_string(machine.path().join("enabled"))?,
        })
    }

    #[test]
    fn apt_leaves_enabled_only_what_was_enabled_before_even_if_it_fails() -> Result<()> {
        for exit_code in [0, 100] {
            let installation = install_with_fakes(exit_code)?;
            assert_eq!(installation.succeeded, exit_code == 0);
            assert_eq!(installation.enabled_units, ENABLED_BEFORE);
        }
        Ok(())
    }
}
