//! Spooling and draining, and how long other keys wait beside a full queue or a hot key.

use std::time::{Duration, Instant};

use anyhow::ensure;
use postrider_testkit::{QUEUE, RabbitMq, Result, Stack, free_port};

use crate::{
    options::Options,
    report::{self, Row, spread},
    run::{Run, STREAM},
    servers::Servers,
    usage::{self, Measured, Sample},
};

const POLL: Duration = Duration::from_millis(10);
const ONCE: [&str; 2] = ["run", "--once"];
const MILLION_KEYS: &str = "n % 1000000";

/// Why the backlog can't be delivered at first.
#[derive(Clone, Copy)]
enum Obstacle {
    BrokerDown,
    FullQueue,
}

/// Names the rows of one workload.
struct Names {
    live: &'static str,
    spooling: &'static str,
    draining: &'static str,
}

pub(crate) async fn compare(servers: &mut Servers, options: &Options) -> Result<()> {
    let backlog = |name, events| Run {
        events: options.scaled(events),
        per_transaction: 100,
        key: MILLION_KEYS,
        ..Run::named(name)
    };
    let is_chosen = |run: &Run| run.name.contains(&options.only);
    let queue = backlog("Queue", 400_000);
    if is_chosen(&queue) {
        let names = Names {
            live: "Queue, live",
            spooling: "Spooling while the queue is full",
            draining: "Queue, from the spool",
        };
        beside_live(servers, options, &queue, Obstacle::FullQueue, names).await?;
    }
    let stream = Run {
        queue_type: "stream",
        config: STREAM.into(),
        ..backlog("Stream", 600_000)
    };
    if is_chosen(&stream) {
        let names = Names {
            live: "Stream, live",
            spooling: "Spooling while the broker is down",
            draining: "Stream, from the spool",
        };
        beside_live(servers, options, &stream, Obstacle::BrokerDown, names).await?;
    }
    if is_chosen(&Run::named("Waits")) {
        waits(servers, options).await?;
    }
    for size in [
        backlog("Size: one million", 1_000_000),
        backlog("Size: ten million", 10_000_000),
    ] {
        if is_chosen(&size) {
            at_size(servers, &size).await?;
        }
    }
    Ok(())
}

/// Delivers the same backlog straight from the slot, and by way of the spool.
async fn beside_live(
    servers: &mut Servers,
    options: &Options,
    run: &Run,
    obstacle: Obstacle,
    names: Names,
) -> Result<()> {
    let mut rows = [names.live, names.spooling, names.draining].map(Row::new);
    for _ in 0..options.rounds {
        servers.prepare(run).await?;
        let expected = servers.load(run).await?;
        rows[0].add(servers.time(run, &ONCE).await?);
        ensure!(
            spool_size(&servers.stack).await? == 0,
            "a healthy backlog was spooled"
        );
        servers.audit(run, expected).await?;

        servers.prepare(run).await?;
        let expected = servers.load(run).await?;
        rows[1].add(spool(servers, run, obstacle).await?);
        rows[2].add(servers.time(run, &ONCE).await?);
        servers.audit(run, expected).await?;
    }
    report::print(&rows);
    Ok(())
}

/// The drain goes to an exchange without a queue, since the disk has no room for one. So it is not audited.
async fn at_size(servers: &mut Servers, run: &Run) -> Result<()> {
    let run = Run {
        queue_type: "classic",
        config: "[[route]]\nunroutable = 'drop'".into(),
        ..run.clone()
    };
    servers.prepare(&run).await?;
    servers.commit(&run).await?;
    let mut rows = ["Spooling", "Draining"].map(Row::new);
    rows[0].add(spool(servers, &run, Obstacle::FullQueue).await?);
    let stack = &servers.stack;
    let full = spool_size(stack).await?;
    let channel = stack.amqp.channel().await?;
    channel
        .queue_delete(QUEUE.into(), Default::default())
        .await?;
    rows[1].add(servers.time(&run, &ONCE).await?);
    stack.sql.run("VACUUM postrider.spool").await?;
    let left = spool_size(stack).await?;
    let everything = "SELECT pg_total_relation_size('postrider.spool')";
    let with_indexes = stack.sql.number(everything).await?;
    println!(
        "\n{}: the table took {} MiB, and after a vacuum {left} bytes, or {} MiB with its indexes",
        run.name,
        full >> 20,
        with_indexes >> 20
    );
    report::print(&rows);
    Ok(())
}

/// The bytes of the spool's table, without its indexes.
async fn spool_size(stack: &Stack) -> Result<i64> {
    let size = "SELECT pg_relation_size(oid) + pg_relation_size(reltoastrelid)
        FROM pg_class WHERE oid = 'postrider.spool'::regclass";
    stack.sql.number(size).await
}

/// Times a relay from its first save of chunks until the whole backlog is spooled, and then lifts the obstacle.
async fn spool(servers: &mut Servers, run: &Run, obstacle: Obstacle) -> Result<Sample> {
    let stack = &servers.stack;
    let mut command = stack.command(&["run"]);
    match obstacle {
        Obstacle::FullQueue => {
            // A quorum queue takes a few messages beyond its limit, which the audit then finds first.
            servers.broker.limit_queue(&stack.vhost, QUEUE, Some(0))?;
        }
        Obstacle::BrokerDown => {
            let nowhere = RabbitMq::url_at(free_port(), &stack.vhost);
            command.env("STREAM_URL", nowhere.replace("amqp:", "rabbitmq-stream:"));
        }
    }
    let mark = "SELECT pg_logical_emit_message(true, 'end', '')";
    let end = stack.sql.text(mark).await?;
    let relay = postrider_testkit::Relay::spawn(command)?;
    let until = async |condition: &str| -> Result<()> {
        while stack.sql.text(condition).await? != "t" {
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    };
    until("SELECT EXISTS (SELECT FROM postrider.spool)").await?;
    let pid = relay.pid().as_raw();
    let meter = servers.meter(Measured::Process(pid));
    let before = stack.spooled().await? as usize;
    until(&format!("SELECT lsn >= '{end}' FROM postrider.checkpoints")).await?;
    let sample = Sample {
        peak_mebibytes: usage::peak_mebibytes(pid),
        ..meter.read(run.events - before)
    };
    relay.terminate().await?;
    if let Obstacle::FullQueue = obstacle {
        servers.broker.limit_queue(&stack.vhost, QUEUE, None)?;
    }
    Ok(sample)
}

/// How long 1,000 events of other keys take, when they commit just after a transaction that is stuck.
async fn waits(servers: &mut Servers, options: &Options) -> Result<()> {
    let refusing = [("x-max-length", "0"), ("x-overflow", "reject-publish")];
    let cases = [
        ("100,000 events for a full queue", "n", &refusing[..]),
        ("100,000 events of one key", "1", &[]),
    ];
    println!(
        "\n| 1,000 events of other keys, behind | Seconds until all have arrived |\n|---|---|"
    );
    for (name, key, arguments) in cases {
        let mut seconds = Vec::new();
        for _ in 0..options.rounds {
            servers.prepare(&Run::default()).await?;
            let stack = &servers.stack;
            let channel = stack.amqp.channel().await?;
            channel
                .queue_delete("imports".into(), Default::default())
                .await?;
            stack.amqp.declare_queue("imports", arguments).await?;
            stack.amqp.bind("imports", "outbox", "import.*").await?;
            let relay = stack.relay().await?;
            let import = format!(
                "INSERT INTO outbox (aggregate_type, aggregate_id, payload)
                SELECT 'import', {key}, to_json(repeat('x', 248)) FROM generate_series(1, {}) n",
                options.scaled(100_000)
            );
            stack.sql.run(&import).await?;
            let began = Instant::now();
            stack.insert(1000, 1000).await?;
            while stack.amqp.depth(QUEUE).await? < 1000 {
                tokio::time::sleep(POLL).await;
            }
            seconds.push(began.elapsed().as_secs_f64());
            relay.terminate().await?;
        }
        println!("| {name} | {} |", spread(seconds, 2));
    }
    Ok(())
}
