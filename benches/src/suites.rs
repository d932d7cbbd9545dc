//! The workloads. Unless a run says otherwise: one-row transactions, 250 bytes, 10,000 keys, a quorum queue.

use std::time::Duration;

use postrider_testkit::{QUEUE, Result};

use crate::{
    Options,
    arena::{Arena, Mover, Run, STREAM},
    report,
};

fn run(name: &'static str) -> Run {
    Run {
        name,
        ..Run::default()
    }
}

pub(crate) fn queue() -> Vec<Run> {
    let run = |name, mover| Run {
        mover,
        events: 200_000,
        ..run(name)
    };
    let ceiling = |name, connections, bodies_only| {
        run(
            name,
            Mover::BarePublisher {
                connections,
                bodies_only,
            },
        )
    };
    vec![
        run("Postrider", Mover::Postrider),
        Run {
            events: 400_000,
            ..run("Debezium", Mover::Debezium)
        },
        ceiling("Broker's ceiling", 4, false),
        ceiling("Bare bodies, four connections", 4, true),
        ceiling("Bare bodies, one connection", 1, true),
    ]
}

pub(crate) fn stream() -> Vec<Run> {
    let run = |name, mover, per_transaction| Run {
        mover,
        per_transaction,
        events: 300_000,
        queue_type: "stream",
        config: STREAM.into(),
        ..run(name)
    };
    vec![
        run("Postrider", Mover::Postrider, 1),
        run("Postgres' ceiling", Mover::BareReader, 1),
        Run {
            events: 600_000,
            ..run("Debezium, publishing nowhere", Mover::DebeziumToNowhere, 1)
        },
        run("Postrider, 100 rows a commit", Mover::Postrider, 100),
        run(
            "Postgres' ceiling, 100 rows a commit",
            Mover::BareReader,
            100,
        ),
    ]
}

pub(crate) fn features() -> Vec<Run> {
    // Events are spread evenly, so each is tested against ten routes on average.
    let route = |n| {
        format!(
            "[[route]]\nwhen = 'payload.total < {}'\nrouting_key = '{{{{ aggregate }}}}.{{{{ type }}}}'\n",
            n * 5
        )
    };
    let tracing = &[
        ("OTEL_TRACES_EXPORTER", "otlp"),
        ("OTEL_TRACES_SAMPLER", "parentbased_traceidratio"),
        ("OTEL_TRACES_SAMPLER_ARG", "0.01"),
    ];
    vec![
        run("Default route"),
        Run {
            config: (1..=20).map(route).collect(),
            ..run("20 templated routes with a payload filter")
        },
        Run {
            config: "[[outbox]]\nafter_publish = 'mark'".into(),
            ..run("Mark")
        },
        Run {
            config: "[[outbox]]\nafter_publish = 'delete'".into(),
            ..run("Delete")
        },
        Run {
            mover: Mover::Command(&["backfill"]),
            ..run("Backfill")
        },
        Run {
            mover: Mover::Command(&["run", "--once"]),
            ..run("Without metrics")
        },
        Run {
            environment: tracing,
            ..run("Tracing 1%")
        },
    ]
}

pub(crate) fn wide() -> Vec<Run> {
    let run = |name| Run {
        events: 50_000,
        ..run(name)
    };
    vec![
        run("Default"),
        Run {
            per_transaction: 100,
            ..run("100 rows per transaction")
        },
        Run {
            per_transaction: 100_000,
            events: 100_000,
            ..run("100,000 rows per transaction")
        },
        Run {
            payload_bytes: 50,
            ..run("50 B payloads")
        },
        Run {
            payload_bytes: 4096,
            events: 20_000,
            ..run("4 KB payloads")
        },
        Run {
            payload_bytes: 1 << 20,
            events: 200,
            ..run("1 MB payloads")
        },
        Run {
            key: "1",
            events: 3000,
            ..run("One key")
        },
        Run {
            key: "1",
            config: "[[route]]\nordering = 'pipelined'".into(),
            ..run("One key, pipelined")
        },
        Run {
            key: "n % 10",
            events: 20_000,
            ..run("Ten keys")
        },
        Run {
            key: "n / 5",
            ..run("Bursts of five per key")
        },
        Run {
            key: "NULL",
            ..run("No key")
        },
        Run {
            queue_type: "classic",
            ..run("Classic queue")
        },
        Run {
            emitted: true,
            ..run("WAL-only events")
        },
        Run {
            unix_socket: true,
            ..run("Unix socket to Postgres")
        },
        Run {
            tls: true,
            ..run("TLS to both servers")
        },
        Run {
            delay: Duration::from_millis(2),
            ..run("2 ms round trip to each server")
        },
        Run {
            noise: "INSERT INTO noise SELECT repeat('x', 1900) FROM generate_series(1, 25);",
            events: 10_000,
            ..run("Outbox is 1% of the WAL")
        },
        Run {
            routable: false,
            ..run("Every event unroutable")
        },
        Run {
            mover: Mover::Debezium,
            key: "1",
            events: 200_000,
            ..run("Debezium, one key")
        },
    ]
}

pub(crate) async fn large(arena: &mut Arena, options: &Options) -> Result<()> {
    let runs = vec![
        Run {
            payload_bytes: 1024,
            events: 1_000_000,
            per_transaction: 1_000_000,
            ..run("One transaction of 1 KB events")
        },
        Run {
            mover: Mover::Command(&["backfill"]),
            queue_type: "stream",
            config: STREAM.into(),
            events: 10_000_000,
            per_transaction: 100_000,
            ..run("Backfill into a stream")
        },
    ];
    report::compare(arena, options, runs).await?;

    let parked = Run {
        routable: false,
        events: (1e6 * options.scale) as usize,
        per_transaction: 100,
        ..run("Parking")
    };
    if !parked.name.contains(&options.only) {
        return Ok(());
    }
    arena.prepare(&parked).await?;
    let (expected, mut rows) = (arena.load(&parked).await?, Vec::new());
    let commands: [(&str, &[&str]); 7] = [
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
    for (name, arguments) in commands {
        rows.push((name, vec![arena.time(&parked, arguments).await?]));
        arena.stack.amqp.bind(QUEUE, "outbox", "order.*").await?;
    }
    arena.audit(&run("Replaying"), expected).await?;
    report::print(&rows);
    Ok(())
}
