//! Each program, and the packages that have it.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::{
    package::{CondaPackage, Package, SupportedVersions, exact_version},
    system::{installed, on_path},
};

/// The folder with Postgres' programs.
pub fn postgres() -> Result<PathBuf> {
    let package = Package {
        program: "initdb",
        conda: Some(CondaPackage {
            name: "postgresql",
            versions: Some(SupportedVersions {
                oldest: "14",
                newest: "18",
            }),
        }),
        debian: "postgresql",
        fedora: "postgresql-server",
        homebrew: "postgresql",
    };
    let initdb = package.find()?.canonicalize()?;
    Ok(initdb.parent().context("initdb has no folder")?.into())
}

/// The folder with the programs of one major version of Postgres, for tests of upgrades.
pub fn postgres_version(major: u32) -> Result<PathBuf> {
    Ok(exact_version("postgresql", &major.to_string())?.join("bin"))
}

/// Where RabbitMQ's programs are.
pub struct RabbitMqFolders {
    /// The folder with its own scripts.
    pub scripts: PathBuf,
    /// The folder to find Erlang in.
    pub erlang: PathBuf,
}

/// RabbitMQ.
pub fn rabbitmq() -> Result<RabbitMqFolders> {
    let package = Package {
        conda: Some(CondaPackage {
            name: "rabbitmq-server",
            versions: Some(SupportedVersions {
                oldest: "3.10",
                newest: "4.2",
            }),
        }),
        homebrew: "rabbitmq",
        ..Package::named("rabbitmq-server")
    };
    let server = package.find()?;
    let folder = server.parent().context("rabbitmq-server has no folder")?;
    let conda_scripts = folder.join("../lib/rabbitmq/sbin");
    let scripts = if conda_scripts.is_dir() {
        conda_scripts
    } else {
        folder.into()
    };
    Ok(RabbitMqFolders {
        scripts,
        erlang: folder.into(),
    })
}

/// OpenSSL's command.
pub fn openssl() -> Result<PathBuf> {
    let package = Package {
        conda: Some(CondaPackage {
            name: "openssl",
            versions: None,
        }),
        ..Package::named("openssl")
    };
    package.find()
}

/// PgBouncer.
pub fn pgbouncer() -> Result<PathBuf> {
    Package::named("pgbouncer").find()
}

/// Prometheus' server. `promtool` is beside it.
pub fn prometheus() -> Result<PathBuf> {
    // Both come from the system, because conda-forge has the server but not promtool.
    if installed("promtool").is_none() {
        Package::named("prometheus").find()?;
    }
    // Where the server's package did not bring it, promtool has a package of its own.
    let promtool = Package::named("promtool").find()?;
    Ok(promtool.with_file_name("prometheus"))
}

/// libfaketime's command.
pub fn faketime() -> Result<PathBuf> {
    let package = Package {
        fedora: "libfaketime",
        homebrew: "libfaketime",
        ..Package::named("faketime")
    };
    package.find()
}

/// A headless browser.
pub fn chromium() -> Result<PathBuf> {
    // Ubuntu 24.04 lets Chrome use its sandbox, but not a Chromium that came from an archive.
    match on_path("google-chrome").or_else(|| on_path("chromium-browser")) {
        Some(browser) => Ok(browser),
        None => Package::named("chromium").find(),
    }
}
