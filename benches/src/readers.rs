//! Postrider's reader beside pgwire-replication's own client, on a Postgres server of their own.
//!
//! Every client reads the same slot from its start, because none of them acknowledges anything. Each
//! decodes the rows on a thread of its own and hands them to this thread in batches. The library's
//! client runs with several pauses between its reads, since the best one depends on the machine.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use futures_util::FutureExt;
use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use pgwire_replication::{Lsn, ReplicationClient, ReplicationConfig, ReplicationEvent};
use postrider_postgres::Target;
use postrider_replication::{Item, Reader, emitted::EmitKey, pgoutput};
use postrider_testkit::{OUTBOX, Postgres, Result, Sql};
use tokio::{sync::mpsc, task::unconstrained};

const EVENTS: usize = 200_000;
const ROWS_PER_TRANSACTION: [usize; 2] = [1, 100];
const SLOT: &str = "readers";
const PUBLICATION: &str = "readers";
const SERVER_SETTINGS: &str =
    "shared_buffers = 512MB\nmax_wal_size = 16GB\ncheckpoint_timeout = 1h\nautovacuum = off";

const CLIENTS: [Client; 6] = [
    Client::Postrider,
    Client::Library { pause_micros: 0 },
    Client::Library { pause_micros: 200 },
    Client::Library {
        pause_micros: 1_000,
    },
    Client::Library {
        pause_micros: 5_000,
    },
    Client::Library {
        pause_micros: 20_000,
    },
];

#[derive(Clone, Copy)]
enum Client {
    Postrider,
    Library { pause_micros: u64 },
}

impl Client {
    fn name(self) -> String {
        match self {
            Self::Postrider => "Postrider".into(),
            Self::Library { pause_micros: 0 } => "pgwire-replication, no pause".into(),
            Self::Library { pause_micros } => {
                format!("pgwire-replication, pausing {pause_micros} µs")
            }
        }
    }
}

/// What one client measured in one round.
struct Sample {
    events_per_second: f64,
    own_micros_per_event: f64,
    walsender_micros_per_event: f64,
}

/// Prints a Markdown table of medians over `rounds`, in each of which every client reads once.
pub(crate) async fn compare(rounds: usize, scale: f64) -> Result<()> {
    let events = (EVENTS as f64 * scale) as usize;
    let postgres = Postgres::start(SERVER_SETTINGS).await?;
    let sql = postgres.connect().await?;
    sql.run(OUTBOX).await?;
    sql.run(&format!(
        "CREATE PUBLICATION {PUBLICATION} FOR TABLE outbox"
    ))
    .await?;

    println!("\n| Reader | Rows per transaction | Events/s | Own CPU, µs | Walsender, µs |");
    println!("|---|---|---|---|---|");
    for per_transaction in ROWS_PER_TRANSACTION {
        sql.run(&format!(
            "SELECT pg_create_logical_replication_slot('{SLOT}', 'pgoutput')"
        ))
        .await?;
        commit_backlog(&sql, events, per_transaction).await?;
        let mut samples = CLIENTS.map(|_| Vec::new());
        for _ in 0..rounds {
            for (client, samples) in CLIENTS.into_iter().zip(&mut samples) {
                samples.push(measure(client, &postgres, &sql, events).await?);
                sql.until("SELECT count(*) = 0 FROM pg_replication_slots WHERE active")
                    .await?;
            }
        }
        for (client, samples) in CLIENTS.into_iter().zip(&samples) {
            let name = client.name();
            let rate = spread(samples, 0, |sample| sample.events_per_second);
            let own = spread(samples, 2, |sample| sample.own_micros_per_event);
            let walsender = spread(samples, 1, |sample| sample.walsender_micros_per_event);
            println!("| {name} | {per_transaction} | {rate} | {own} | {walsender} |");
        }
        sql.run(&format!("SELECT pg_drop_replication_slot('{SLOT}')"))
            .await?;
    }
    Ok(())
}

/// Commits rows with payloads of 250 bytes.
async fn commit_backlog(sql: &Sql, events: usize, per_transaction: usize) -> Result<()> {
    let insert = format!(
        "DO $$ BEGIN
            FOR head IN 1..{events} BY {per_transaction} LOOP
                INSERT INTO outbox (aggregate_id, payload)
                SELECT n % 10000, left(repeat(md5(n::text), 8), 250)
                FROM generate_series(head, least(head + {per_transaction} - 1, {events})) n;
                COMMIT;
            END LOOP;
        END $$"
    );
    sql.run(&insert).await?;
    sql.run("CHECKPOINT").await
}

async fn measure(client: Client, postgres: &Postgres, sql: &Sql, events: usize) -> Result<Sample> {
    match client {
        Client::Postrider => measure_postrider(postgres, sql, events).await,
        Client::Library { pause_micros } => {
            measure_library(postgres, sql, events, Duration::from_micros(pause_micros)).await
        }
    }
}

async fn measure_postrider(postgres: &Postgres, sql: &Sql, events: usize) -> Result<Sample> {
    let target = Target::parse(&format!("{}?sslmode=disable", postgres.url()))?;
    let connection = target.connect().await?;
    let emit_key = EmitKey::new(SLOT, Vec::new());
    let mut reader = Reader::start(&connection, SLOT, PUBLICATION, emit_key, 0).await?;
    let next_batch = async || {
        let batch = reader
            .next()
            .await
            .map_err(|failure| anyhow!("{failure:?}"))?;
        Ok(batch
            .iter()
            .filter(|item| matches!(item, Item::Row(..)))
            .count())
    };
    let sample = drain(sql, events, next_batch).await?;
    reader.close().await;
    Ok(sample)
}

async fn measure_library(
    postgres: &Postgres,
    sql: &Sql,
    events: usize,
    pause: Duration,
) -> Result<Sample> {
    let password = Postgres::PASSWORD;
    let config = ReplicationConfig::new(
        "127.0.0.1",
        "postgres",
        password,
        "postgres",
        SLOT,
        PUBLICATION,
    )
    .with_port(postgres.port)
    .with_ack_lsn(Lsn::ZERO);
    let (send_batches, mut batches) = mpsc::channel(1);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let thread = tokio::task::spawn_blocking(move || {
        runtime.block_on(read_with_library(config, pause, send_batches))
    });
    let next_batch = async || {
        let batch = batches
            .recv()
            .await
            .context("the library's client has stopped")?;
        let is_row =
            |message: &&pgoutput::Message| matches!(message, pgoutput::Message::Insert { .. });
        Ok(batch.iter().filter(is_row).count())
    };
    let sample = drain(sql, events, next_batch).await;
    drop(batches);
    thread.await??;
    sample
}

/// Takes all that the client has queued, and then pauses the thread that the client also runs on.
async fn read_with_library(
    config: ReplicationConfig,
    pause: Duration,
    batches: mpsc::Sender<Vec<pgoutput::Message>>,
) -> Result<()> {
    let queue_capacity = config.buffer_events;
    let mut client = ReplicationClient::connect(config).await?;
    let mut last_length = 0;
    loop {
        let mut next = tokio::select! {
            biased;
            event = client.recv() => Some(event),
            () = batches.closed() => return Ok(()),
        };
        let mut batch = Vec::with_capacity(last_length);
        let mut queued = 0;
        while let Some(event) = next {
            queued += 1;
            match event? {
                Some(ReplicationEvent::XLogData { data, .. }) => {
                    batch.push(pgoutput::decode(data).context("a message is not valid pgoutput")?);
                }
                Some(_) => {}
                None => bail!("the stream has ended"),
            }
            next = unconstrained(client.recv()).now_or_never();
        }
        last_length = batch.len();
        if batches.send(batch).await.is_err() {
            return Ok(());
        }
        // The socket may hold more than a full queue took, and a pause would only delay that.
        if queued < queue_capacity {
            std::thread::sleep(pause);
        }
    }
}

/// Measures until `next_batch`, which gives the number of rows in a batch, has given all `events`.
async fn drain(
    sql: &Sql,
    events: usize,
    mut next_batch: impl AsyncFnMut() -> Result<usize>,
) -> Result<Sample> {
    // The measurement starts after the first batch, so that it leaves the login out.
    let unmeasured = next_batch().await?;
    let walsender = sql
        .number("SELECT active_pid FROM pg_replication_slots")
        .await?;
    let own_before = own_cpu_micros()?;
    let walsender_before = cpu_micros_of(walsender)?;
    let started = Instant::now();

    let mut seen = unmeasured;
    while seen < events {
        seen += next_batch().await?;
    }

    let seconds = started.elapsed().as_secs_f64();
    ensure!(seen == events, "read {seen} of {events} rows");
    ensure!(unmeasured < events, "the backlog is too small to measure");
    let measured = (events - unmeasured) as f64;
    Ok(Sample {
        events_per_second: measured / seconds,
        own_micros_per_event: (own_cpu_micros()? - own_before) / measured,
        walsender_micros_per_event: (cpu_micros_of(walsender)? - walsender_before) / measured,
    })
}

/// The CPU time of all threads of this process.
fn own_cpu_micros() -> Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_SELF)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64)
}

/// The CPU time of another process, from Linux's /proc.
fn cpu_micros_of(pid: i64) -> Result<f64> {
    const MICROS_PER_TICK: f64 = 10_000.0;
    /// The user and the system time follow this many fields after the program's name.
    const FIELDS_BEFORE_TIMES: usize = 11;

    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, after_name) = stat
        .rsplit_once(") ")
        .context("/proc has an unknown format")?;
    let mut ticks = 0.0;
    for time in after_name.split(' ').skip(FIELDS_BEFORE_TIMES).take(2) {
        ticks += time.parse::<f64>()?;
    }
    Ok(ticks * MICROS_PER_TICK)
}

/// The median of a figure, with its least and its greatest value.
fn spread(samples: &[Sample], decimals: usize, figure: fn(&Sample) -> f64) -> String {
    let mut values: Vec<f64> = samples.iter().map(figure).collect();
    values.sort_by(f64::total_cmp);
    let (Some(least), Some(most)) = (values.first(), values.last()) else {
        return "–".into();
    };
    let median = (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0;
    format!("{median:.decimals$} ({least:.decimals$}–{most:.decimals$})")
}
