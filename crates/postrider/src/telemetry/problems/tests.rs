use postrider_relay::State;
use postrider_store::spool;

use super::*;
use crate::telemetry::seen::SeenBroker;

fn server() -> Measurements {
    Measurements {
        holes: Vec::new(),
        slot: "postrider".into(),
        active: true,
        checkpoint_lsn: Default::default(),
        checkpoint_age_seconds: 0.0,
        slot_lag_bytes: 0,
        retained_wal_bytes: 100,
        wal_headroom_bytes: None,
        existing_rows_left: 0,
        spool: Default::default(),
        scheduled: Default::default(),
        dead_letters: Default::default(),
        dead_letter_groups: Vec::new(),
    }
}

fn spooled(bytes: u64, oldest_age_seconds: f64) -> Seen {
    let cause = Cause::Refused(None);
    let group = spool::Group {
        route: "orders".into(),
        cause: cause.name(),
        why: cause.explanation(),
        events: 1200,
        oldest_age_seconds,
    };
    let spool = spool::Summary {
        bytes,
        groups: vec![group],
    };
    Seen {
        server: Some(Measurements { spool, ..server() }),
        ..Seen::default()
    }
}

fn queue(name: &str, messages: u64, consumers: u64) -> WatchedQueue {
    WatchedQueue {
        name: name.into(),
        routes: vec!["orders".into()],
        messages: Some(messages),
        consumers: Some(consumers),
        max_length: Some(100),
        ..WatchedQueue::default()
    }
}

fn broker_with(queues: Vec<WatchedQueue>) -> Vec<SeenBroker> {
    vec![SeenBroker {
        queues,
        ..SeenBroker::default()
    }]
}

fn problems(status: &Status, seen: &Seen) -> Vec<String> {
    let diagnosis = Diagnosis {
        status,
        seen,
        max_spool_bytes: 1000,
        commands: &Commands::default(),
    };
    let describe = |problem: Problem| format!("{:?}: {}", problem.level, problem.what);
    diagnosis.problems().into_iter().map(describe).collect()
}

#[test]
fn a_queue_that_hovers_under_its_limit_is_blamed_ahead_of_a_harmless_one() {
    let seen = Seen {
        brokers: broker_with(vec![queue("audit", 1, 0), queue("billing", 97, 1)]),
        ..spooled(10, 1.0)
    };
    let blocked = Status {
        state: State::Blocked,
        reason: Some(Fault::new(
            FaultKind::Pushback,
            "it keeps refusing messages",
        )),
        ..Status::default()
    };
    let expected = [
        "Error: Queue \"billing\" is full: 97 of 100 messages. \
        Route \"orders\" waits for it, with 1,200 events spooled.",
        "Error: it keeps refusing messages",
        "Warning: Queue \"audit\" has 1 message and no consumer.",
    ];
    assert_eq!(problems(&blocked, &seen), expected);
    assert!(
        problems(&Status::default(), &seen)[1].starts_with("Warning: Queue \"billing\" is nearly")
    );
}

#[test]
fn a_young_spool_a_stream_and_an_idle_queue_are_no_problem() {
    let stream = WatchedQueue {
        role: Role::Stream,
        ..queue("history", 50, 0)
    };
    let seen = Seen {
        brokers: broker_with(vec![stream, queue("idle", 0, 0)]),
        ..spooled(799, 59.0)
    };
    assert_eq!(problems(&Status::default(), &seen), [""; 0]);
}

#[test]
fn a_full_or_old_spool_and_a_slot_near_its_limit_are_named() {
    let mut seen = spooled(800, 61.0);
    seen.server.as_mut().unwrap().wal_headroom_bytes = Some(30);
    let found = problems(&Status::default(), &seen);
    assert!(
        found[0].starts_with("Error: The slot keeps over"),
        "{found:?}"
    );
    assert!(
        found[1].starts_with("Error: The spool is 80% full"),
        "{found:?}"
    );
    assert!(
        found[2].starts_with("Warning: Route \"orders\" has 1,200 events"),
        "{found:?}"
    );
}

#[test]
fn a_streaming_relay_that_cannot_measure_does_not_look_well() {
    let seen = Seen {
        server_fault: Some(Fault::new(FaultKind::TooManyConnections, "no room")),
        ..Seen::default()
    };
    let streaming = Status {
        state: State::Streaming,
        since: Some(std::time::UNIX_EPOCH),
        ..Status::default()
    };
    let found = problems(&streaming, &seen);
    assert!(
        found[0].ends_with("can't be measured: no room"),
        "{found:?}"
    );
}

#[test]
fn scheduled_events_are_a_problem_only_once_they_are_long_overdue() {
    let count = |first_due_in_seconds| {
        let mut seen = spooled(0, 0.0);
        let server = seen.server.as_mut().unwrap();
        server.scheduled.first_due_in_seconds = first_due_in_seconds;
        problems(&Status::default(), &seen).len()
    };
    assert_eq!(
        [None, Some(900.0), Some(-5.0), Some(-90.0)].map(count),
        [0, 0, 0, 1]
    );
}
