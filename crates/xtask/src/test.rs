//! Runs all the tests, or those that need no server.

use std::process::Command;

use anyhow::Result;
use postrider_install::{FirstRelease, SERVERS_VARIABLE, repository};

use crate::cargo::{cargo, run};

const SCHEDULES: u64 = 10_000;
const QUICK_SCHEDULES: u64 = 1_000;

/// What the command line has chosen.
pub(crate) struct Options {
    /// Only tests whose names contain this.
    pub(crate) filter: Option<String>,
    /// How many schedules the simulation tries.
    pub(crate) schedules: Option<u64>,
}

/// Runs every test, against these versions of the servers.
pub(crate) fn all(options: &Options, servers: &str) -> Result<()> {
    // A test would build it too, but would take the CPU from others that have deadlines.
    if options.filter.is_none() {
        FirstRelease::build()?;
    }
    let mut test = cargo_test(options, SCHEDULES);
    test.env(SERVERS_VARIABLE, servers);
    // Most tests spend their time waiting for servers.
    let threads = std::thread::available_parallelism()?.get().clamp(3, 8);
    run(test.args(["--", &format!("--test-threads={threads}")]))
}

/// Runs every test but the end-to-end tests and the documentation's examples.
pub(crate) fn quick(options: &Options) -> Result<()> {
    let mut test = cargo_test(options, QUICK_SCHEDULES);
    test.env(SERVERS_VARIABLE, "none");
    test.args(["--lib", "--bins", "--test", "offline"]);
    for target in test_targets_of_crates()? {
        test.args(["--test", &target]);
    }
    run(&mut test)
}

fn cargo_test(options: &Options, default_schedules: u64) -> Command {
    let schedules = options.schedules.unwrap_or(default_schedules);
    let mut test = cargo("test");
    test.args(["--workspace", "--no-fail-fast"])
        .env("POSTRIDER_SCHEDULES", schedules.to_string());
    if let Some(filter) = &options.filter {
        test.arg(filter);
    }
    test
}

/// The targets in each crate's own `tests` folder. Cargo has no flag for all targets but one.
fn test_targets_of_crates() -> Result<Vec<String>> {
    let mut targets = Vec::new();
    for package in repository().join("crates").read_dir()? {
        let Ok(entries) = package?.path().join("tests").read_dir() else {
            continue;
        };
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if let Some(stem) = name.strip_suffix(".rs") {
                targets.push(stem.to_owned());
            } else if entry.path().join("main.rs").is_file() {
                targets.push(name);
            }
        }
    }
    Ok(targets)
}
