//! End-to-end tests: the real binary, against real servers on loopback.

mod answers;
mod application;
mod backfill;
mod brokers;
mod bursts;
mod clients;
mod connections;
mod consumer;
mod dead_letters;
mod decoding;
mod delivery;
mod deployment;
mod diagnosis;
mod emit;
mod examples;
mod explain;
mod fixes;
mod holes;
mod identity;
mod imports;
mod key_order;
mod large_rows;
mod maintenance;
mod management;
mod mistakes;
mod observability;
mod outages;
mod page;
mod partitions;
mod payloads;
mod permissions;
mod queue_lag;
mod queues;
mod recipes;
mod recovery;
mod recovery_record;
mod recovery_spool;
mod reloads;
mod repairs;
mod replays;
mod requests;
mod restarts;
mod rotation;
mod route_changes;
mod routes_apart;
mod routing;
mod saves;
mod scheduling;
mod scripts;
mod server_moves;
mod setup;
mod slot_holes;
mod spool;
mod stream_history;
mod streams;
mod tables;
mod tail;
mod tls;
mod tutorial;
mod upgrade;

use postrider_testkit::{Audit, RabbitMq, Result, Stack, inbox};

const BINARY: &str = env!("CARGO_BIN_EXE_postrider");

/// A config with a second queue, which gets a dead-letter queue of its own.
const BILLING: &str =
    "[[queue]]\nname = 'billing'\nbindings = [{ exchange = 'outbox', routing_key = 'order.*' }]";

/// The arguments of a queue that refuses every message.
const ALWAYS_FULL: [(&str, &str); 2] = [("x-max-length", "0"), ("x-overflow", "reject-publish")];

/// Nothing lost, repeated, out of order or made up.
const CLEAN: Audit = Audit {
    lost: 0,
    repeated: 0,
    out_of_order: 0,
    unexpected: 0,
};

/// Whether a relay runs while a test changes the database.
#[derive(Clone, Copy)]
enum When {
    Running,
    Stopped,
}

async fn stack() -> Result<Stack> {
    stack_with("").await
}

async fn stack_with(postgres_settings: &str) -> Result<Stack> {
    Stack::start(BINARY, RabbitMq::shared().await?, postgres_settings, &[]).await
}

/// The ids of the messages that the main queue holds now, in order.
async fn drained_ids(stack: &Stack) -> Result<Vec<String>> {
    Ok(stack
        .amqp
        .drain(postrider_testkit::QUEUE)
        .await?
        .iter()
        .map(|message| message.id().to_owned())
        .collect())
}
