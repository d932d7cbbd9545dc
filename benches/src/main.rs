//! Runs Postrider, Debezium and the servers' own ceilings in turn, against the same private servers.
//! Every run is audited for loss and order.

mod arena;
mod ceilings;
mod chart;
mod debezium;
mod emitting;
mod latency;
mod readers;
mod report;
mod suites;
mod usage;

use clap::{Parser, ValueEnum};
use postrider_testkit::Result;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Suite {
    /// A backlog into a quorum queue: Postrider, Debezium and the broker's ceiling
    Queue,
    /// A backlog into a stream, beside Postgres' ceiling and Debezium publishing nowhere
    Stream,
    /// Insert to consumer at 1,000 and at 10 events a second, and start to first event
    Latency,
    /// What routes, cleanup, backfill, metrics and tracing cost
    Features,
    /// Other sizes, keys and networks
    Wide,
    /// A million events in one transaction and as dead letters, and ten million in a backfill
    Large,
    /// The three ways to emit, and the inbox
    Emitting,
    /// Postrider's reader beside pgwire-replication's client
    Readers,
}

#[derive(Parser)]
struct Options {
    /// The suites to run [default: all]
    suites: Vec<Suite>,
    /// How often to repeat each run
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Multiplies the number of events
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// Leave Debezium out
    #[arg(long)]
    no_debezium: bool,
    /// Only runs whose names contain this
    #[arg(long, default_value = "")]
    only: String,
    /// Draw the figures of the queue, stream and latency suites in this SVG file
    #[arg(long)]
    chart: Option<std::path::PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    let (mut arena, mut panels) = (arena::Arena::start().await?, Vec::new());
    for suite in Suite::value_variants()
        .iter()
        .filter(|suite| options.suites.is_empty() || options.suites.contains(suite))
    {
        match suite {
            Suite::Queue => {
                let rows = report::compare(&mut arena, &options, suites::queue()).await?;
                panels.push(report::rates("Into a quorum queue", &rows));
                panels.extend(report::costs(&rows));
            }
            Suite::Stream => panels.push(report::rates(
                "Into a stream",
                &report::compare(&mut arena, &options, suites::stream()).await?,
            )),
            Suite::Features => {
                drop(report::compare(&mut arena, &options, suites::features()).await?)
            }
            Suite::Wide => drop(report::compare(&mut arena, &options, suites::wide()).await?),
            Suite::Large => suites::large(&mut arena, &options).await?,
            Suite::Latency => panels.extend(latency::compare(&mut arena, &options).await?),
            Suite::Readers => readers::compare(options.rounds, options.scale).await?,
            Suite::Emitting => emitting::compare(&mut arena, &options).await?,
        }
    }
    if let Some(path) = &options.chart {
        std::fs::write(path, chart::draw(&panels)?)?;
    }
    Ok(())
}
