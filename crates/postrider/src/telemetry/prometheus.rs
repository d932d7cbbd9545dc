//! Describes the metrics whose series last, and sets those that are read at a scrape.

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use postrider_admin::Measurements;
use postrider_event::LetterState;
use postrider_relay::{LATENCY_BUCKETS, State, Status};

use super::seen::Seen;
use crate::config::Config;

const COUNTERS: [(&str, &str); 13] = [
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
    (
        "postrider_config_reloads_total",
        "Reloads of the config, by whether the new one was taken.",
    ),
    (
        "postrider_spool_writes_total",
        "Messages that were written to the spool.",
    ),
    (
        "postrider_burst_messages_total",
        "Messages that were sent without waiting for their key's last confirm, since no queue could refuse them.",
    ),
    ("postrider_reconnects_total", "Connections that were lost."),
    (
        "postrider_key_wait_seconds_total",
        "Time that all messages together spent waiting for an earlier one of their key.",
    ),
    ("process_cpu_seconds_total", "User and system CPU time."),
];

const GAUGES: [(&str, &str); 20] = [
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

pub(super) fn install() -> PrometheusHandle {
    let builder = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS);
    let handle = builder
        .and_then(PrometheusBuilder::install_recorder)
        .expect("the recorder is installed once");
    for (name, help) in COUNTERS {
        describe_counter!(name, help);
    }
    for (name, help) in GAUGES {
        describe_gauge!(name, help);
    }
    describe_histogram!(
        "postrider_commit_to_confirm_seconds",
        "From an event's commit to the broker's confirm."
    );
    handle
}

/// The series that describe the config. They have a recorder of their own, which forgets those of the last.
pub(super) fn render_config(config: &Config, database: &str) -> String {
    let recorder = PrometheusBuilder::new().build_recorder();
    metrics::with_local_recorder(&recorder, || set_config_gauges(config, database));
    recorder.handle().render()
}

fn set_config_gauges(config: &Config, database: &str) {
    for (name, help) in GAUGES {
        describe_gauge!(name, help);
    }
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
}

pub(super) fn render(handle: &PrometheusHandle, status: &Status, seen: &Seen) -> String {
    set_relay_gauges(status);
    set_server_gauges(seen.server.as_ref());
    set_process_gauges();
    let mut text = handle.render();
    for name in FRACTIONAL_COUNTERS {
        text = text.replace(
            &format!("# TYPE {name} gauge"),
            &format!("# TYPE {name} counter"),
        );
    }
    text
}

fn set_relay_gauges(status: &Status) {
    for state in State::ALL {
        gauge!("postrider_state", "state" => state.name()).set(u8::from(state == status.state));
    }
    gauge!("postrider_oldest_unsettled_seconds").set(status.oldest_unsettled_seconds());
    gauge!("postrider_window_messages").set(status.window_messages as f64);
    gauge!("postrider_window_bytes").set(status.window_bytes as f64);
    gauge!("postrider_unconfirmed_messages").set(status.unconfirmed as f64);
    gauge!("postrider_key_waiting_messages").set(status.waiting_on_keys as f64);
    gauge!("postrider_key_wait_seconds_total").set(status.key_wait_seconds);
}

/// Each is NaN while the server can't be measured.
fn set_server_gauges(server: Option<&Measurements>) {
    let set = |name: &'static str, value: fn(&Measurements) -> f64| {
        gauge!(name).set(server.map_or(f64::NAN, value));
    };
    set("postrider_slot_lag_bytes", |server| {
        server.slot_lag_bytes as f64
    });
    set("postrider_retained_wal_bytes", |server| {
        server.retained_wal_bytes as f64
    });
    set("postrider_wal_headroom_bytes", |server| {
        server
            .wal_headroom_bytes
            .map_or(f64::INFINITY, |bytes| bytes as f64)
    });
    set("postrider_last_checkpoint_age_seconds", |server| {
        server.checkpoint_age_seconds
    });
    set("postrider_existing_rows_left", |server| {
        server.existing_rows_left as f64
    });
    set(
        "postrider_oldest_dead_letter_seconds",
        Measurements::oldest_letter_seconds,
    );
    for state in LetterState::ALL.map(LetterState::name) {
        let count = server.map_or(f64::NAN, |server| server.dead_letters[state] as f64);
        gauge!("postrider_dead_letters", "state" => state).set(count);
    }
}

fn set_process_gauges() {
    let process = metrics_process::collector::collect();
    let or_nan = |value: Option<u64>| value.map_or(f64::NAN, |value| value as f64);
    gauge!("process_cpu_seconds_total").set(process.cpu_seconds_total.unwrap_or(f64::NAN));
    gauge!("process_resident_memory_bytes").set(or_nan(process.resident_memory_bytes));
    gauge!("process_open_fds").set(or_nan(process.open_fds));
    gauge!("process_start_time_seconds").set(or_nan(process.start_time_seconds));
    gauge!("process_threads").set(or_nan(process.threads));
}
