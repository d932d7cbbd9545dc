//! What one event costs in each stage that has no I/O. Rows have 250-byte payloads and 10,000 keys.

use std::{hint::black_box, sync::Arc, time::Duration};

use bytes::Bytes;
use criterion::{BatchSize, Criterion, Throughput};
use postrider_engine::{Command, Engine, Goal, Limits, Routes, Source, Start};
use postrider_event::{
    Column, ColumnKind, Dispatch, Lsn, Outcome, Position, Progress, Record, Relation, Sink, Tuple,
};
use postrider_replication::pgoutput;
use postrider_routing::{Binding, RouteConfig, Router, TableConfig};

const EVENTS: u64 = 10_000;

fn records(keys: u64) -> Vec<Arc<Record>> {
    let column = |name: &str| Column {
        name: name.into(),
        kind: if name == "payload" {
            ColumnKind::Json
        } else {
            ColumnKind::Text
        },
    };
    let columns = ["id", "aggregate_type", "aggregate_id", "type", "payload"]
        .map(column)
        .into();
    let relation = Arc::new(Relation {
        table: "public.outbox".into(),
        source: "shop".into(),
        columns,
        backfill: None,
    });
    let record = |n: u64| {
        let payload = format!(r#"{{"total":{:2},"note":"{n:0227}"}}"#, n % 100);
        let values = [
            n.to_string(),
            "order".into(),
            (n * 7919 % keys).to_string(),
            "Placed".into(),
            payload,
        ];
        Arc::new(Record {
            relation: relation.clone(),
            position: Position::at(Lsn(n * 8)),
            committed_at: 0,
            xid: None,
            tuple: Tuple::from_values(&values.map(Some)),
        })
    };
    (1..=EVENTS).map(record).collect()
}

fn router(routes: &[String]) -> impl Fn(&Arc<Record>) -> Vec<Dispatch> + use<> {
    let configs: Vec<RouteConfig> = routes
        .iter()
        .map(|route| toml::from_str(route).expect("a route"))
        .collect();
    let router = Router::new(&configs).expect("valid routes");
    let binding =
        Binding::new(records(1)[0].relation.clone(), &TableConfig::default()).expect("an outbox");
    move |record| {
        let mut dispatches = Vec::new();
        router.route(&binding, record, &mut dispatches);
        assert!(dispatches[0].message.is_ok());
        dispatches
    }
}

/// Fills the window, confirms all that is sent, and saves, until every event is settled.
fn settle(events: Vec<(Arc<Record>, Vec<Dispatch>)>) {
    let router = Router::new(&[]).expect("the default route");
    let mut engine = Engine::new(Start {
        limits: Limits::default(),
        source: Source::Scan,
        goal: Goal::Forever,
        routes: Routes::new(
            router.policies().cloned().collect(),
            router.unmatched().clone(),
            |_, _| true,
        ),
        routing: 0,
        readable_brokers: Vec::new(),
        sinks: vec![Sink::AMQP],
        progress: Progress::default(),
        holds: Vec::new(),
        lists_delivered: false,
        keeps_notes: false,
    });
    let mut events = events.into_iter();
    let mut confirmed = 0;
    while confirmed < EVENTS {
        while engine.wants_events()
            && let Some((record, mut dispatches)) = events.next()
        {
            engine.handle_event(&record, &mut dispatches);
        }
        let sent: Vec<_> = std::iter::from_fn(|| engine.poll_publish()).collect();
        for publish in sent {
            engine.handle_outcome(publish.ticket, Outcome::Confirmed);
            confirmed += 1;
        }
        if let Some(Command::Database(save)) = engine.poll_command() {
            black_box(save);
            engine.handle_saved(&[]);
        }
    }
}

fn main() {
    let mut criterion = Criterion::default()
        .measurement_time(Duration::from_secs(3))
        .sample_size(20)
        .configure_from_args();
    let mut group = criterion.benchmark_group("event");
    let rows = records(EVENTS);
    group.throughput(Throughput::Elements(EVENTS));

    let inserts: Vec<Bytes> = rows
        .iter()
        .map(|row| [b"I\0\0\0\x07N", &row.tuple.bytes()[..]].concat().into())
        .collect();
    group.bench_function("decode", |bencher| {
        bencher.iter(|| {
            for insert in &inserts {
                black_box(pgoutput::decode(insert.clone()).expect("an insert"));
            }
        })
    });

    let filtered = |n| {
        format!(
            "when = 'payload.total < {}'\nrouting_key = '{{{{ aggregate }}}}.{{{{ type }}}}'",
            n * 5
        )
    };
    for (name, routes) in [
        ("route/default", vec![]),
        ("route/cloudevents", vec!["format = 'cloudevents'".into()]),
        ("route/20 filters", (1..=20).map(filtered).collect()),
    ] {
        let route = router(&routes);
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                for row in &rows {
                    black_box(route(row));
                }
            })
        });
    }

    for (name, keys) in [("engine/10,000 keys", EVENTS), ("engine/one key", 1)] {
        let route = router(&[]);
        let events: Vec<_> = records(keys)
            .into_iter()
            .map(|row| (row.clone(), route(&row)))
            .collect();
        group.bench_function(name, |bencher| {
            bencher.iter_batched(|| events.clone(), settle, BatchSize::LargeInput)
        });
    }
    group.finish();
    criterion.final_summary();
}
