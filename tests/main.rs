//! End-to-end tests: the real binary, against real servers on loopback.

mod application;
mod clients;
mod connections;
mod dead_letters;
mod decoding;
mod delivery;
mod emit;
mod holes;
mod key_order;
mod large_rows;
mod maintenance;
mod manual;
mod observability;
mod outages;
mod partitions;
mod payloads;
mod recipes;
mod requests;
mod restarts;
mod route_changes;
mod routing;
mod saves;
mod setup;
mod streams;
mod tables;
mod upgrade;

use postrider_testkit::{Audit, RabbitMq, Result, Stack};

const BINARY: &str = env!("CARGO_BIN_EXE_postrider");

/// Nothing lost, repeated, out of order or made up.
const CLEAN: Audit = Audit {
    lost: 0,
    repeated: 0,
    out_of_order: 0,
    unexpected: 0,
};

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
