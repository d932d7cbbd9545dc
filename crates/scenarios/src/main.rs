//! The demo and the soak test. xtask builds this program beside `postrider`, and then runs it.

mod demo;
mod soak;

use std::time::Duration;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
enum Scenario {
    Demo {
        seconds: Option<u64>,
    },
    Soak {
        #[arg(value_parser = humantime::parse_duration)]
        duration: Duration,
        seed: u64,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let binary = std::env::current_exe()?.with_file_name("postrider");
    match Scenario::parse() {
        Scenario::Demo { seconds } => demo::run(&binary, seconds).await,
        Scenario::Soak { duration, seed } => soak::run(&binary, duration, seed).await,
    }
}
