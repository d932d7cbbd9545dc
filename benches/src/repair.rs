//! 100,000 events that break their contract, repaired and replayed in both ways.

use std::time::Instant;

use postrider_testkit::Result;

use crate::{options::Options, report, run::Run, servers::Servers};

const CONFIG: &str = "[[contract]]\ntype = 'Placed'\nschema = 'placed.json'";
const SCHEMA: &str = r#"{"required": ["total"]}"#;

/// The events name their total `amount`. Each repair gives back the payloads that the audit expects.
const SPOIL: &str = r#"CREATE OR REPLACE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN NEW.payload := replace(NEW.payload::text, '"total"', '"amount"'); RETURN NEW; END $$;
    CREATE TRIGGER spoil BEFORE INSERT ON outbox FOR EACH ROW EXECUTE FUNCTION spoil()"#;
const TEMPLATE: &str = r#"{{ payload_text | replace('"amount"', '"total"') }}"#;
const UPDATE: &str =
    r#"UPDATE outbox SET payload = replace(payload::text, '"amount"', '"total"')::json"#;

/// One way from dead letters to requests for their replay.
struct Way {
    name: &'static str,
    sql: &'static str,
    commands: &'static [&'static [&'static str]],
}

const WAYS: [Way; 2] = [
    Way {
        name: "UPDATE, then dlq replay --from-table",
        sql: UPDATE,
        commands: &[&["dlq", "replay", "--all", "--from-table", "--no-wait"]],
    },
    Way {
        name: "dlq edit --payload-template, then dlq replay",
        sql: "",
        commands: &[
            &["dlq", "edit", "--all", "--payload-template", TEMPLATE],
            &["dlq", "replay", "--all", "--no-wait"],
        ],
    },
];

struct Round {
    repair_seconds: f64,
    replay_seconds: f64,
    /// Of the commands that repair.
    peak_mebibytes: f64,
}

pub(crate) async fn compare(servers: &mut Servers, options: &Options) -> Result<()> {
    servers.stack.files.write("placed.json", SCHEMA)?;
    let events = options.scaled(100_000);
    report::print_heading(&[
        "Run",
        "Events",
        "Repair, s",
        "Replay, s",
        "In all, s",
        "Repair's peak MiB",
    ]);
    for way in WAYS.iter().filter(|way| way.name.contains(&options.only)) {
        let mut rounds = Vec::new();
        for _ in 0..options.rounds {
            rounds.push(round(servers, way, events).await?);
        }
        let spread = |figure: fn(&Round) -> f64| report::spread(rounds.iter().map(figure), 1);
        report::print_cells(&[
            way.name,
            &events.to_string(),
            &spread(|round| round.repair_seconds),
            &spread(|round| round.replay_seconds),
            &spread(|round| round.repair_seconds + round.replay_seconds),
            &spread(|round| round.peak_mebibytes),
        ]);
    }
    Ok(())
}

async fn round(servers: &mut Servers, way: &Way, events: usize) -> Result<Round> {
    let run = Run {
        events,
        per_transaction: 100,
        config: CONFIG.into(),
        ..Run::named(way.name)
    };
    servers.prepare(&run).await?;
    servers.stack.sql.run(SPOIL).await?;
    let expected = servers.load(&run).await?;
    servers.stack.once().await?;
    let parked = "SELECT count(*) FROM postrider.dead_letters";
    let letters = servers.stack.sql.number(parked).await?;
    anyhow::ensure!(
        letters == events as i64,
        "only {letters} events were parked"
    );

    let started = Instant::now();
    servers.stack.sql.run(way.sql).await?;
    let mut peak_mebibytes: f64 = 0.0;
    for arguments in way.commands {
        let sample = servers.time(&run, arguments).await?;
        peak_mebibytes = peak_mebibytes.max(sample.peak_mebibytes.unwrap_or_default());
    }
    let repair_seconds = started.elapsed().as_secs_f64();
    let replay = servers.time(&run, &["run", "--once"]).await?;
    servers.audit(&run, expected).await?;
    Ok(Round {
        repair_seconds,
        replay_seconds: replay.seconds,
        peak_mebibytes,
    })
}
