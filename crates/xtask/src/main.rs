//! The project's own commands. Each installs the servers that it needs and runs private copies.

mod demo;
mod dist;
mod soak;

use std::{path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use postrider_testkit::{FirstRelease, install};

#[derive(Parser)]
#[command(name = "cargo xtask")]
enum Task {
    /// Run Postgres, RabbitMQ, the relay, a sample shop and a consumer, all on loopback
    Demo {
        /// Stop after this long, instead of on Ctrl-C
        #[arg(long)]
        seconds: Option<u64>,
    },
    /// Run every test
    Test {
        /// Which versions of Postgres and RabbitMQ to test against
        #[arg(long, default_value = "installed", value_parser = ["installed", "oldest", "newest"])]
        servers: String,
        /// How many schedules the simulation tries
        #[arg(long, default_value_t = 10_000)]
        schedules: u64,
        /// Only tests whose names contain this
        filter: Option<String>,
    },
    /// Inject random real faults under steady load, and audit what arrives
    Soak {
        #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
        duration: Duration,
        #[arg(long, default_value_t = 1)]
        seed: u64,
    },
    /// Build the release archive for this machine, under target/dist
    Dist,
    /// Measure the release build. `cargo xtask bench -- --help` lists the options
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn cargo(arguments: &[&str]) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    // Build scripts watch these, which `cargo run` set for this program. Passing them on rebuilds everything.
    let inherited = std::env::vars()
        .map(|(name, _)| name)
        .filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"));
    inherited.for_each(|name| _ = command.env_remove(name));
    command.current_dir(install::repository()).args(arguments);
    command
}

fn run(command: &mut Command) -> Result<()> {
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}

fn target_folder() -> Result<PathBuf> {
    Ok(std::env::current_exe()?
        .ancestors()
        .nth(2)
        .context("xtask is not in a target folder")?
        .into())
}

/// Builds the workspace, and returns the folder with its programs.
fn build(release: bool) -> Result<PathBuf> {
    run(
        cargo(&["build", "--locked", "--workspace", "--exclude", "xtask"])
            .args(release.then_some("--release")),
    )?;
    Ok(target_folder()?.join(if release { "release" } else { "debug" }))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { seconds } => demo::run(&build(false)?.join("postrider"), seconds).await,
        Task::Soak { duration, seed } => {
            soak::run(&build(true)?.join("postrider"), duration, seed).await
        }
        Task::Dist => {
            run(&mut cargo(&[
                "build",
                "--locked",
                "--release",
                "--package",
                "postrider",
            ]))?;
            dist::pack(&target_folder()?).map(|archive| println!("{}", archive.display()))
        }
        Task::Bench { arguments } => {
            run(Command::new(build(true)?.join("postrider-benches")).args(arguments))
        }
        Task::Test {
            servers,
            schedules,
            filter,
        } => {
            // A test would build it too, but would take the CPU from others that have deadlines.
            if filter.is_none() {
                FirstRelease::build()?;
            }
            let mut test = cargo(&["test", "--locked", "--workspace", "--no-fail-fast"]);
            test.args(filter)
                .env(install::SERVERS_VARIABLE, servers)
                .env("POSTRIDER_SCHEDULES", schedules.to_string());
            // Most tests spend their time waiting for servers.
            let threads = std::thread::available_parallelism()?.get().clamp(3, 8);
            run(test.args(["--", &format!("--test-threads={threads}")]))
        }
    }
}
