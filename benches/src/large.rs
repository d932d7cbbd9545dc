//! A million events in one transaction and as dead letters, and ten million in a backfill.

use postrider_testkit::{QUEUE, Result};

use crate::{
    measure,
    options::Options,
    report::{self, Row},
    run::{Program, Run, STREAM},
    servers::Servers,
};

/// The first command turns every event into a dead letter, and the last delivers them all.
const DEAD_LETTER_COMMANDS: [(&str, &[&str]); 7] = [
    ("Parking", &["run", "--once"]),
    ("dlq summary", &["dlq", "summary"]),
    ("dlq list --key", &["dlq", "list", "--key", "17"]),
    ("dlq list --json", &["dlq", "list", "--json"]),
    (
        "dlq replay --dry-run",
        &["dlq", "replay", "--all", "--dry-run"],
    ),
    (
        "dlq replay, the request",
        &["dlq", "replay", "--all", "--no-wait"],
    ),
    ("Replaying", &["run", "--once"]),
];

pub(crate) async fn compare(servers: &mut Servers, options: &Options) -> Result<()> {
    let runs = vec![
        Run {
            payload_bytes: 1024,
            events: 1_000_000,
            per_transaction: 1_000_000,
            ..Run::named("One transaction of 1 KB events")
        },
        Run {
            program: Program::Command(&["backfill"]),
            queue_type: "stream",
            config: STREAM.into(),
            events: 10_000_000,
            per_transaction: 100_000,
            ..Run::named("Backfill into a stream")
        },
    ];
    measure::compare(servers, options, runs).await?;
    dead_letters(servers, options).await
}

async fn dead_letters(servers: &mut Servers, options: &Options) -> Result<()> {
    let run = Run {
        routable: false,
        events: options.scaled(1_000_000),
        per_transaction: 100,
        ..Run::named("Parking")
    };
    if !run.name.contains(&options.only) {
        return Ok(());
    }
    servers.prepare(&run).await?;
    let expected = servers.load(&run).await?;
    let mut rows = Vec::new();
    for (name, arguments) in DEAD_LETTER_COMMANDS {
        let mut row = Row::new(name);
        row.add(servers.time(&run, arguments).await?);
        rows.push(row);
        servers.stack.amqp.bind(QUEUE, "outbox", "order.*").await?;
    }
    servers.audit(&Run::named("Replaying"), expected).await?;
    report::print(&rows);
    Ok(())
}
