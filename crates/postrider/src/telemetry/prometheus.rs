//! Names and describes every metric, and sets those that are read at a scrape.

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use postrider_relay::{LATENCY_BUCKETS, State, Status};

use super::monitor::{Seen, WatchedQueue};
use crate::config::Config;

const COUNTERS: [(&str, &str); 10] = [
    (
        "postrider_deprecated_events_total",
        "Events of a version whose contract is deprecated, by the table that they came from.",
    ),
    (
        "postrider_events_published_total",
        "Messages that the broker confirmed, replays included.",
    ),
    (
        "postrider_published_bytes_total",
        "Body bytes of the messages that the broker confirmed.",
    ),
    (
        "postrider_events_parked_total",
        "Messages that became dead letters.",
    ),
    (
        "postrider_nacks_total",
        "Publishes that the broker refused for now. Each is sent again.",
    ),
    (
        "postrider_returns_total",
        "Messages that the broker returned as unroutable.",
    ),
    (
        "postrider_retries_total",
        "Further attempts scheduled for dead letters.",
    ),
    ("postrider_reconnects_total", "Connections that were lost."),
    (
        "postrider_key_wait_seconds_total",
        "Time that all messages together spent waiting for an earlier one of their key.",
    ),
    ("process_cpu_seconds_total", "User and system CPU time."),
];

const GAUGES: [(&str, &str); 22] = [
    (
        "postrider_build_info",
        "Always 1. The labels give the version, the config's hash, the database and the slot.",
    ),
    (
        "postrider_state",
        "1 for the relay's state, and 0 for the others.",
    ),
    (
        "postrider_oldest_unsettled_seconds",
        "Age of the oldest unsettled event, or at least how long the relay has been stalled.",
    ),
    (
        "postrider_window_messages",
        "Messages that are read and not yet settled.",
    ),
    (
        "postrider_window_limit_messages",
        "The configured window_events.",
    ),
    (
        "postrider_window_bytes",
        "Bytes of rows and messages in memory.",
    ),
    (
        "postrider_window_limit_bytes",
        "The configured window_bytes.",
    ),
    (
        "postrider_unconfirmed_messages",
        "Messages that the broker has yet to answer.",
    ),
    (
        "postrider_key_waiting_messages",
        "Messages that wait for an earlier one of their key.",
    ),
    (
        "postrider_slot_lag_bytes",
        "WAL after the slot's confirmed position. NaN if it can't be measured.",
    ),
    (
        "postrider_retained_wal_bytes",
        "WAL that the slot keeps on the database's disk.",
    ),
    (
        "postrider_wal_headroom_bytes",
        "WAL that can be written before the slot is invalidated. Infinite if there is no limit.",
    ),
    (
        "postrider_last_checkpoint_age_seconds",
        "Time since any relay saved this slot's checkpoint.",
    ),
    (
        "postrider_existing_rows_left",
        "Rows from before the slot's creation that are still to be sent.",
    ),
    ("postrider_dead_letters", "Stored dead letters."),
    (
        "postrider_oldest_dead_letter_seconds",
        "Age of the oldest stored dead letter.",
    ),
    (
        "postrider_queue_messages",
        "Ready messages in a configured queue or its dead-letter queue.",
    ),
    (
        "postrider_queue_consumers",
        "Consumers of a configured queue or its dead-letter queue.",
    ),
    ("process_resident_memory_bytes", "Resident memory."),
    ("process_open_fds", "Open file descriptors."),
    (
        "process_start_time_seconds",
        "When the process started, in seconds since 1970.",
    ),
    ("process_threads", "Threads."),
];

/// The `metrics` crate's counters are whole numbers, so these two are set as gauges and typed here.
const FRACTIONAL_COUNTERS: [&str; 2] = [
    "postrider_key_wait_seconds_total",
    "process_cpu_seconds_total",
];

pub(super) fn install(config: &Config, database: &str) -> PrometheusHandle {
    let builder = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS);
    let handle = builder
        .and_then(PrometheusBuilder::install_recorder)
        .expect("the recorder is installed once");
    COUNTERS
        .into_iter()
        .for_each(|(name, help)| describe_counter!(name, help));
    GAUGES
        .into_iter()
        .for_each(|(name, help)| describe_gauge!(name, help));
    describe_histogram!(
        "postrider_commit_to_confirm_seconds",
        "From an event's commit to the broker's confirm."
    );
    let identity = [
        ("version", env!("CARGO_PKG_VERSION")),
        ("config_hash", &config.hash),
        ("database", database),
        ("slot", &config.slot),
    ];
    gauge!(
        "postrider_build_info",
        &identity.map(|(label, value)| (label, value.to_owned()))
    )
    .set(1);
    gauge!("postrider_window_limit_messages").set(config.limits.window_events as f64);
    gauge!("postrider_window_limit_bytes").set(config.limits.window_bytes as f64);
    handle
}

pub(super) fn render(handle: &PrometheusHandle, status: &Status, seen: &Seen) -> String {
    for state in State::ALL {
        gauge!("postrider_state", "state" => state.name()).set(u8::from(state == status.state));
    }
    let (server, process) = (seen.server.as_ref(), metrics_process::collector::collect());
    let oldest_letter = |groups: &[postrider_admin::operator::Group]| {
        groups
            .iter()
            .map(|group| group.oldest_age_seconds)
            .fold(0.0, f64::max)
    };
    let values = [
        (
            "postrider_oldest_unsettled_seconds",
            Some(status.oldest_unsettled_seconds()),
        ),
        (
            "postrider_window_messages",
            Some(status.window_messages as f64),
        ),
        ("postrider_window_bytes", Some(status.window_bytes as f64)),
        (
            "postrider_unconfirmed_messages",
            Some(status.unconfirmed as f64),
        ),
        (
            "postrider_key_waiting_messages",
            Some(status.waiting_on_keys as f64),
        ),
        (
            "postrider_key_wait_seconds_total",
            Some(status.key_wait_seconds),
        ),
        (
            "postrider_slot_lag_bytes",
            server.map(|server| server.slot_lag_bytes as f64),
        ),
        (
            "postrider_retained_wal_bytes",
            server.map(|server| server.retained_wal_bytes as f64),
        ),
        (
            "postrider_wal_headroom_bytes",
            server.map(|server| {
                server
                    .wal_headroom_bytes
                    .map_or(f64::INFINITY, |bytes| bytes as f64)
            }),
        ),
        (
            "postrider_last_checkpoint_age_seconds",
            server.map(|server| server.checkpoint_age_seconds),
        ),
        (
            "postrider_existing_rows_left",
            server.map(|server| server.existing_rows_left as f64),
        ),
        (
            "postrider_oldest_dead_letter_seconds",
            server.map(|server| oldest_letter(&server.dead_letter_groups)),
        ),
        ("process_cpu_seconds_total", process.cpu_seconds_total),
        (
            "process_resident_memory_bytes",
            process.resident_memory_bytes.map(|bytes| bytes as f64),
        ),
        (
            "process_open_fds",
            process.open_fds.map(|count| count as f64),
        ),
        (
            "process_start_time_seconds",
            process.start_time_seconds.map(|seconds| seconds as f64),
        ),
        ("process_threads", process.threads.map(|count| count as f64)),
    ];
    for (name, value) in values {
        gauge!(name).set(value.unwrap_or(f64::NAN));
    }
    for state in postrider_event::LetterState::ALL.map(postrider_event::LetterState::name) {
        gauge!("postrider_dead_letters", "state" => state)
            .set(server.map_or(f64::NAN, |server| server.dead_letters[state] as f64));
    }
    for WatchedQueue {
        name,
        holds_dead_letters,
        depth,
    } in &seen.queues
    {
        let labels = [
            ("queue", name.clone()),
            (
                "role",
                if *holds_dead_letters {
                    "dead_letter"
                } else {
                    "main"
                }
                .into(),
            ),
        ];
        gauge!("postrider_queue_messages", &labels)
            .set(depth.map_or(f64::NAN, |depth| depth.messages.into()));
        gauge!("postrider_queue_consumers", &labels)
            .set(depth.map_or(f64::NAN, |depth| depth.consumers.into()));
    }
    let retype = |text: String, name: &str| {
        text.replace(
            &format!("# TYPE {name} gauge"),
            &format!("# TYPE {name} counter"),
        )
    };
    FRACTIONAL_COUNTERS
        .into_iter()
        .fold(handle.render(), retype)
}
