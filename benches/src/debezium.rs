//! Debezium's embedded engine, reading the same slot and publication.

use std::{process::Command, time::Duration};

use anyhow::ensure;
use postrider_testkit::{Daemon, Postgres, Result, Signal, install};

use crate::arena::{Arena, Run, Sample};

pub(crate) fn start(arena: &Arena, publishes: bool) -> Result<Daemon> {
    let (sources, folder) = (
        install::repository().join("benches/debezium"),
        install::repository().join("target/debezium"),
    );
    if !folder.join("Driver.class").exists() {
        let installed = Command::new("bash")
            .arg(sources.join("install.sh"))
            .arg(&folder)
            .status()?;
        ensure!(
            installed.success(),
            "can't install Debezium; pass --no-debezium to go without it"
        );
    }
    let (stack, tuned) = (
        &arena.stack,
        std::fs::read_to_string(sources.join("engine.properties"))?,
    );
    let login = format!(
        "database.port={}\ndatabase.password={}\ndatabase.sslmode=disable\n",
        stack.postgres.port,
        Postgres::PASSWORD
    );
    let mut java = Command::new("java");
    java.current_dir(folder).args([
        "-XX:+UseParallelGC",
        "-Xmx512m",
        "-cp",
        ".:jars/*",
        "Driver",
    ]);
    java.arg(stack.files.write("engine.properties", tuned + &login)?)
        .args(publishes.then_some(&stack.amqp_url));
    Daemon::start(
        &mut java,
        stack.files.write("debezium.log", "")?,
        Signal::SIGKILL,
    )
}

/// Debezium encodes the payload as a JSON string.
pub(crate) fn payload(body: &[u8]) -> String {
    serde_json::from_slice(body).unwrap_or_default()
}

/// Only the second half of the drain is timed, so that the JVM is warm.
pub(crate) async fn drain(arena: &Arena, run: &Run, publishes: bool) -> Result<Sample> {
    let mut engine = start(arena, publishes)?;
    let pid = engine.pid().as_raw();
    let mut reaches = async |wanted: usize| loop {
        let log = engine.log();
        match log
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix("count ")?.parse().ok())
        {
            Some(count) if count >= wanted => return Ok::<usize, anyhow::Error>(count),
            _ => ensure!(engine.ended()?.is_none(), "Debezium ended: {log}"),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    };
    let warm = reaches(run.events / 2).await?;
    let meter = arena.meter(pid);
    let events = reaches(run.events).await? - warm;
    Ok(meter.read(events))
}
