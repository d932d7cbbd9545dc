//! Finds the programs that tests need, and installs those that are missing.

use std::{
    fs::File,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Uid;

/// `newest` or `oldest` asks for those supported versions. Otherwise what is installed is used.
pub const SERVERS_VARIABLE: &str = "POSTRIDER_TEST_SERVERS";

const APT_SCRIPT: &str = include_str!("install/apt.sh");

/// Where a program can come from.
struct Package {
    program: &'static str,
    /// conda-forge's package and its oldest and newest supported versions.
    conda: Option<(&'static str, [&'static str; 2])>,
    debian: &'static str,
    fedora: &'static str,
    homebrew: &'static str,
}

fn on_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path)
        .map(|folder| folder.join(program))
        .find(|file| file.is_file())
}

/// A program that the system has, where its packages put it.
pub fn installed(program: &str) -> Option<PathBuf> {
    let versions = std::fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let mut folders: Vec<PathBuf> = versions.map(|version| version.path().join("bin")).collect();
    folders.sort_by(|one, other| other.cmp(one));
    // The wrapper on the PATH would switch to the system's rabbitmq user.
    folders.push("/usr/lib/rabbitmq/bin".into());
    let packaged = folders
        .into_iter()
        .map(|folder| folder.join(program))
        .find(|file| file.is_file());
    // Debian leaves this folder off the PATH of ordinary users.
    let in_sbin = || Some(Path::new("/usr/sbin").join(program)).filter(|file| file.is_file());
    packaged.or_else(|| on_path(program)).or_else(in_sbin)
}

/// A folder that outlives `cargo clean`, and that the unprivileged user who runs Postgres can read.
fn cache() -> Result<PathBuf> {
    let folder = PathBuf::from(format!("/var/tmp/postrider-servers-{}", Uid::effective()));
    std::fs::create_dir_all(&folder)?;
    ensure!(
        folder.symlink_metadata()?.uid() == Uid::effective().as_raw(),
        "{} belongs to another user",
        folder.display()
    );
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o755))?;
    Ok(folder)
}

fn run(command: &mut Command) -> Result<()> {
    eprintln!("Installing: {command:?}");
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}

impl Package {
    fn find(&self) -> Result<PathBuf> {
        let versions = std::env::var(SERVERS_VARIABLE).unwrap_or_default();
        let pinned = matches!(&*versions, "oldest" | "newest")
            && self
                .conda
                .is_some_and(|(_, [oldest, newest])| oldest != newest);
        if !pinned && let Some(found) = installed(self.program) {
            return Ok(found);
        }
        let lock = File::create(cache()?.join("lock"))?;
        lock.lock()?;
        if let Some((package, [oldest, newest])) = self.conda {
            let version = if versions == "oldest" { oldest } else { newest };
            let prefix = cache()?.join(format!("{package}-{}", version.replace('*', "any")));
            let (program, complete) = (
                prefix.join("bin").join(self.program),
                prefix.join("complete"),
            );
            if !complete.exists()
                && let Some(micromamba) = on_path("micromamba")
            {
                let arguments = [
                    "create",
                    "--yes",
                    "--quiet",
                    "--override-channels",
                    "-c",
                    "conda-forge",
                    "-p",
                ];
                run(Command::new(micromamba)
                    .args(arguments)
                    .arg(&prefix)
                    .arg(format!("{package}={version}")))?;
                File::create(&complete)?;
            }
            if complete.exists() {
                return Ok(program);
            }
            ensure!(
                !pinned,
                "the {versions} servers come from conda-forge: install micromamba, or use the installed ones"
            );
        }
        installed(self.program).map_or_else(|| self.install_system_package(), Ok)
    }

    fn install_system_package(&self) -> Result<PathBuf> {
        let is_root = Uid::effective().is_root();
        let may_sudo = || {
            Command::new("sudo")
                .args(["-n", "true"])
                .output()
                .is_ok_and(|output| output.status.success())
        };
        let as_root = |script: &str, package: &str| {
            let mut command = if is_root {
                Command::new("sh")
            } else {
                Command::new("sudo")
            };
            command
                .args((!is_root).then_some("sh"))
                .args(["-c", script, "sh", package]);
            eprintln!("Installing the system's package {package}");
            ensure!(command.status()?.success(), "can't install {package}");
            Ok(())
        };
        if on_path("brew").is_some() {
            run(Command::new("brew").args(["install", self.homebrew]))?;
        } else if on_path("apt-get").is_some() && (is_root || may_sudo()) {
            as_root(APT_SCRIPT, self.debian)?;
        } else if on_path("dnf").is_some() && (is_root || may_sudo()) {
            as_root(r#"dnf install -y "$1""#, self.fedora)?;
        } else {
            let Self {
                program,
                debian,
                fedora,
                homebrew,
                ..
            } = self;
            let rootless = if self.conda.is_some() {
                "\n  or, without root, put micromamba on the PATH"
            } else {
                ""
            };
            bail!(
                "{program} is not installed. Run one of:\n  sudo apt-get install {debian}\n  sudo dnf install {fedora}\n  brew install {homebrew}{rootless}"
            );
        }
        installed(self.program)
            .with_context(|| format!("{} was installed, but is not on the PATH", self.program))
    }
}

/// The folder with Postgres' programs.
pub fn postgres() -> Result<PathBuf> {
    let conda = Some(("postgresql", ["14", "18"]));
    let found = Package {
        program: "initdb",
        conda,
        debian: "postgresql",
        fedora: "postgresql-server",
        homebrew: "postgresql",
    }
    .find()?;
    Ok(found
        .canonicalize()?
        .parent()
        .context("initdb has no folder")?
        .into())
}

/// The folder with RabbitMQ's own scripts, and the one to find Erlang in.
pub fn rabbitmq() -> Result<(PathBuf, PathBuf)> {
    let (program, conda) = (
        "rabbitmq-server",
        Some(("rabbitmq-server", ["3.10", "4.2"])),
    );
    let found = Package {
        program,
        conda,
        debian: program,
        fedora: program,
        homebrew: "rabbitmq",
    }
    .find()?;
    let folder = found.parent().context("rabbitmq-server has no folder")?;
    let conda_scripts = folder.join("../lib/rabbitmq/sbin");
    Ok((
        if conda_scripts.is_dir() {
            conda_scripts
        } else {
            folder.into()
        },
        folder.into(),
    ))
}

fn tool(
    program: &'static str,
    package: &'static str,
    conda: Option<&'static str>,
) -> Result<PathBuf> {
    Package {
        program,
        conda: conda.map(|name| (name, ["*", "*"])),
        debian: package,
        fedora: package,
        homebrew: package,
    }
    .find()
}

/// OpenSSL's command.
pub fn openssl() -> Result<PathBuf> {
    tool("openssl", "openssl", Some("openssl"))
}

/// PgBouncer.
pub fn pgbouncer() -> Result<PathBuf> {
    tool("pgbouncer", "pgbouncer", None)
}

/// Prometheus' server. `promtool` is beside it.
pub fn prometheus() -> Result<PathBuf> {
    // conda-forge has the server, but not promtool.
    if installed("promtool").is_none() {
        tool("prometheus", "prometheus", None)?;
    }
    // Where the server's package did not bring it, promtool has a package of its own.
    Ok(tool("promtool", "promtool", None)?.with_file_name("prometheus"))
}

/// libfaketime's command.
pub fn faketime() -> Result<PathBuf> {
    Package {
        program: "faketime",
        conda: None,
        debian: "faketime",
        fedora: "libfaketime",
        homebrew: "libfaketime",
    }
    .find()
}

/// A headless browser.
pub fn chromium() -> Result<PathBuf> {
    // Ubuntu 24.04 lets Chrome use its sandbox, but not a Chromium that came from an archive.
    ["google-chrome", "chromium-browser"]
        .into_iter()
        .find_map(on_path)
        .map_or_else(|| tool("chromium", "chromium", None), Ok)
}

/// The repository's root.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("the crate is two folders deep")
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scratch;

    /// Installs with stand-ins for apt and systemd. Returns whether that succeeded, and the enabled units.
    fn install_with_fakes(apt_exit_code: u8) -> Result<(bool, String)> {
        let machine = Scratch::new()?;
        machine.write("enabled", "postgresql-backup.service enabled enabled\n")?;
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
            let program = machine.write(name, format!("#!/bin/sh\n{script}\n"))?;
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
        Ok((
            status.success(),
            std::fs::read_to_string(machine.path().join("enabled"))?,
        ))
    }

    #[test]
    fn apt_leaves_enabled_only_what_was_enabled_before_even_if_it_fails() -> Result<()> {
        let before = "postgresql-backup.service enabled enabled\n".to_owned();
        assert_eq!(install_with_fakes(0)?, (true, before.clone()));
        assert_eq!(install_with_fakes(100)?, (false, before));
        Ok(())
    }
}
