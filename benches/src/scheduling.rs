//! A million scheduled events: storing them, keeping them, and sending them when all are due.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use postrider_testkit::{QUEUE, Stack};

use crate::{
    options::Options,
    report::{self, Row},
    run::Run,
    servers::Servers,
    usage,
};

const ONCE: [&str; 2] = ["run", "--once"];
const CONFIG: &str = "[[outbox]]\ncolumns = { deliver_at = 'deliver_at' }";
const REMINDERS: usize = 200;

pub(crate) async fn measure(servers: &mut Servers, options: &Options) -> Result<()> {
    let run = Run {
        events: options.scaled(1_000_000),
        per_transaction: 100,
        ..Run::named("Scheduled")
    };
    servers.prepare(&run).await?;
    let stack = &servers.stack;
    let column = "ALTER TABLE outbox ADD deliver_at timestamptz DEFAULT '2100-01-01'";
    stack.sql.run(column).await?;
    stack.configure(CONFIG)?;
    let expected = servers.load(&run).await?;

    let mut rows = ["Scheduling", "Sending, all due at once"].map(Row::new);
    rows[0].add(servers.time(&run, &ONCE).await?);

    let relay = stack.relay().await?;
    let late = milliseconds_late(stack).await?;
    let peak = usage::peak_mebibytes(relay.pid().as_raw()).unwrap_or_default();
    relay.terminate().await?;

    let all_due = "UPDATE postrider.scheduled SET due_at = now()";
    stack.sql.run(all_due).await?;
    stack.sql.run("VACUUM postrider.scheduled").await?;
    stack.sql.run("CHECKPOINT").await?;
    rows[1].add(servers.time(&run, &ONCE).await?);
    servers.audit(&run, expected).await?;
    report::print(&rows);
    println!(
        "\nWhile they waited, the relay took {peak:.1} MiB, and {REMINDERS} others arrived {} ms after their times.",
        report::spread(late, 0)
    );
    Ok(())
}

/// Emits events that are due over the next four seconds, each with its time as its payload.
async fn milliseconds_late(stack: &Stack) -> Result<Vec<f64>> {
    let mut consumer = stack.amqp.subscribe(QUEUE, 100, false).await?;
    // After a start, Postgres first reads again some of the WAL that the backlog has written.
    let first = "SELECT postrider.emit('order', 'first', 'Due')";
    stack.sql.run(first).await?;
    let message = consumer.next().await.context("the consumer has ended")??;
    message.ack(Default::default()).await?;

    let emit = format!(
        "SELECT postrider.emit('order', n::text, 'Due', extract(epoch FROM due)::text, deliver_at => due)
        FROM generate_series(1, {REMINDERS}) n, LATERAL (SELECT now() + n * interval '20 ms' AS due) times"
    );
    stack.sql.run(&emit).await?;
    let mut late = Vec::new();
    while late.len() < REMINDERS {
        let message = consumer.next().await.context("the consumer has ended")??;
        let due = UNIX_EPOCH + Duration::from_secs_f64(str::from_utf8(&message.data)?.parse()?);
        let delay = SystemTime::now().duration_since(due);
        message.ack(Default::default()).await?;
        late.push(delay.context("an event was early")?.as_secs_f64() * 1000.0);
    }
    Ok(late)
}
