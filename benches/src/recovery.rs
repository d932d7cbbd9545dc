//! A recovery in a table that keeps ten million delivered rows.

use std::time::{Duration, Instant};

use anyhow::ensure;
use postrider_testkit::{Audit, QUEUE, Result, Signal, Writers};

use crate::{options::Options, report, run::Run, servers::Servers};

const ROWS_PER_TRANSACTION: usize = 10_000;
const WRITERS: u64 = 4;
const WRITER_PAUSE: Duration = Duration::from_millis(10);
/// How long the writers run before the relay is killed, and again before the recovery.
const STRETCH: Duration = Duration::from_secs(10);

/// What one loss of the slot cost.
struct Round {
    written_per_second: f64,
    missed: f64,
    repeated: f64,
    seconds: f64,
}

pub(crate) async fn measure(servers: &mut Servers, options: &Options) -> Result<()> {
    let rows = options.scaled(10_000_000);
    // Nothing is bound to take them, which spares the broker. The relay settles each like any other.
    let run = Run {
        config: "[[route]]\nexchange = 'outbox'\nunroutable = 'drop'".into(),
        ..Run::named("Recovery")
    };
    servers.prepare(&run).await?;
    let stack = &servers.stack;
    for first in (0..rows).step_by(ROWS_PER_TRANSACTION) {
        let last = rows.min(first + ROWS_PER_TRANSACTION) - 1;
        let old_rows = format!(
            "INSERT INTO outbox (aggregate_type, aggregate_id, payload)
            SELECT 'old', n % 10000, json_build_object('filler', repeat('x', 230))
            FROM generate_series({first}, {last}) n"
        );
        stack.sql.run(&old_rows).await?;
    }
    let relay = stack.relay().await?;
    let end = stack.sql.text("SELECT pg_current_wal_lsn()").await?;
    let is_delivered = format!("SELECT lsn >= '{end}' FROM postrider.checkpoints");
    while stack.sql.text(&is_delivered).await? != "t" {
        ensure!(!relay.is("halted")?, "{}", relay.log());
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    relay.terminate().await?;

    let mut rounds = Vec::new();
    for _ in 0..options.rounds {
        rounds.push(lose_slot_and_recover(servers).await?);
    }
    let cell =
        |figure: fn(&Round) -> f64, decimals| report::spread(rounds.iter().map(figure), decimals);
    report::print_heading(&[
        "Delivered rows",
        "Written a second",
        "Missed",
        "Repeated",
        "`recover`, s",
    ]);
    report::print_cells(&[
        &rows.to_string(),
        &cell(|round| round.written_per_second, 0),
        &cell(|round| round.missed, 0),
        &cell(|round| round.repeated, 0),
        &cell(|round| round.seconds, 2),
    ]);
    Ok(())
}

async fn lose_slot_and_recover(servers: &Servers) -> Result<Round> {
    let stack = &servers.stack;
    let last_old_id = stack.sql.number("SELECT max(id) FROM outbox").await?;
    let mut relay = stack.relay().await?;
    let began = Instant::now();
    let writers = Writers::start(&stack.postgres.url(), WRITERS, WRITER_PAUSE);
    tokio::time::sleep(STRETCH).await;
    relay.signal(Signal::SIGKILL)?;
    relay.wait(10).await?;
    let no_reader = "SELECT count(*) = 0 FROM pg_replication_slots WHERE active";
    stack.sql.until(no_reader).await?;
    stack
        .sql
        .run("SELECT pg_drop_replication_slot('postrider')")
        .await?;
    tokio::time::sleep(STRETCH).await;

    let recovery_began = Instant::now();
    let report = stack.cli(&["recover", "--json"]).await?.json()?;
    let seconds = recovery_began.elapsed().as_secs_f64();
    writers.stop().await?;
    let writing_seconds = began.elapsed().as_secs_f64();
    stack.once().await?;

    let mut expected = stack.expected(&format!("id > {last_old_id}")).await?;
    let audit = expected.audit(&stack.amqp.drain(QUEUE).await?);
    ensure!(audit.but_for_repeats() == Audit::default(), "{audit:?}");
    // The old rows reach no queue, so only the report could show that they were sent again.
    let recovered = report["rows"].as_u64().unwrap_or_default() as usize;
    ensure!(
        recovered <= expected.count(),
        "old rows were sent again: {report}"
    );
    Ok(Round {
        written_per_second: expected.count() as f64 / writing_seconds,
        missed: recovered.saturating_sub(audit.repeated) as f64,
        repeated: audit.repeated as f64,
        seconds,
    })
}
