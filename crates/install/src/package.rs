//! Chooses between the system's programs and conda-forge's, and installs one if there is none.

use std::{
    fs::{File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Uid;

use crate::{
    command::run_installer,
    system::{APT_SCRIPT, DNF_SCRIPT, install_as_root, installed, may_be_root, on_path},
};

/// `newest` or `oldest` asks for those supported versions. `none` forbids servers and installations.
/// Otherwise what is installed is used.
pub const SERVERS_VARIABLE: &str = "POSTRIDER_TEST_SERVERS";

/// Where a program can come from.
pub(crate) struct Package {
    pub(crate) program: &'static str,
    pub(crate) conda: Option<CondaPackage>,
    pub(crate) debian: &'static str,
    pub(crate) fedora: &'static str,
    pub(crate) homebrew: &'static str,
}

/// A package of conda-forge.
pub(crate) struct CondaPackage {
    pub(crate) name: &'static str,
    /// Only servers have these. Any version of a tool will do.
    pub(crate) versions: Option<SupportedVersions>,
}

pub(crate) struct SupportedVersions {
    pub(crate) oldest: &'static str,
    pub(crate) newest: &'static str,
}

impl Package {
    /// A tool whose package has its own name on every system.
    pub(crate) fn named(program: &'static str) -> Self {
        Self {
            program,
            conda: None,
            debian: program,
            fedora: program,
            homebrew: program,
        }
    }

    /// The program's path, after installing it if need be.
    pub(crate) fn find(&self) -> Result<PathBuf> {
        let servers = std::env::var(SERVERS_VARIABLE).unwrap_or_default();
        let versions = self
            .conda
            .as_ref()
            .and_then(|conda| conda.versions.as_ref());
        let is_server = versions.is_some();
        let wants_system_program = !is_server || !matches!(&*servers, "oldest" | "newest" | "none");
        if wants_system_program && let Some(found) = installed(self.program) {
            return Ok(found);
        }
        ensure_allowed(self.program)?;

        let lock = File::create(cache()?.join("lock"))?;
        lock.lock()?;
        if let Some(conda) = &self.conda {
            let version = match versions {
                Some(versions) if servers == "oldest" => versions.oldest,
                Some(versions) => versions.newest,
                None => "*",
            };
            if let Some(prefix) = conda_environment(conda.name, version)? {
                return Ok(prefix.join("bin").join(self.program));
            }
        }
        ensure!(
            wants_system_program,
            "the {servers} servers come from conda-forge: install micromamba, or use the installed ones"
        );
        // Another process may have installed it while this one waited for the lock.
        if installed(self.program).is_none() {
            self.install_system_package()?;
        }
        installed(self.program)
            .with_context(|| format!("{} was installed, but is not on the PATH", self.program))
    }

    fn install_system_package(&self) -> Result<()> {
        let Self {
            program,
            conda,
            debian,
            fedora,
            homebrew,
        } = self;
        if on_path("brew").is_some() {
            return run_installer(Command::new("brew").args(["install", homebrew]));
        }
        if on_path("apt-get").is_some() && may_be_root() {
            return install_as_root(APT_SCRIPT, debian);
        }
        if on_path("dnf").is_some() && may_be_root() {
            return install_as_root(DNF_SCRIPT, fedora);
        }
        let rootless = match conda {
            Some(_) => "\n  or, without root, put micromamba on the PATH",
            None => "",
        };
        bail!(
            "{program} is not installed. Run one of:\n  sudo apt-get install {debian}\n  \
             sudo dnf install {fedora}\n  brew install {homebrew}{rootless}"
        );
    }
}

/// Fails in the quick tests, which may install nothing.
pub(crate) fn ensure_allowed(need: &str) -> Result<()> {
    ensure!(
        std::env::var(SERVERS_VARIABLE).unwrap_or_default() != "none",
        "a test that needs {need} belongs with the end-to-end tests"
    );
    Ok(())
}

/// The folder with one version of a package. Only conda-forge has several side by side on every system.
pub(crate) fn exact_version(package: &str, version: &str) -> Result<PathBuf> {
    ensure_allowed(package)?;
    let lock = File::create(cache()?.join("lock"))?;
    lock.lock()?;
    conda_environment(package, version)?.with_context(|| {
        format!("{package} {version} comes from conda-forge: put micromamba on the PATH")
    })
}

/// The folder in which a package is installed, or nothing if that takes a micromamba that is missing.
fn conda_environment(package: &str, version: &str) -> Result<Option<PathBuf>> {
    let prefix = cache()?.join(format!("{package}-{}", version.replace('*', "any")));
    let complete = prefix.join("complete");
    if !complete.exists() {
        let Some(micromamba) = on_path("micromamba") else {
            return Ok(None);
        };
        let mut create = Command::new(micromamba);
        create
            .args(["create", "--yes", "--quiet"])
            .args(["--override-channels", "-c", "conda-forge"])
            .arg("-p")
            .arg(&prefix)
            .arg(format!("{package}={version}"));
        run_installer(&mut create)?;
        File::create(&complete)?;
    }
    Ok(Some(prefix))
}

/// A folder that outlives `cargo clean`, and that the unprivileged user who runs Postgres can read.
pub(crate) fn cache() -> Result<PathBuf> {
    let user = Uid::effective();
    let folder = PathBuf::from(format!("/var/tmp/postrider-servers-{user}"));
    std::fs::create_dir_all(&folder)?;
    ensure!(
        folder.symlink_metadata()?.uid() == user.as_raw(),
        "{} belongs to another user",
        folder.display()
    );
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    Ok(folder)
}
