//! The most that either server allows, with none of Postrider's protocol code.

use std::time::Duration;

use anyhow::ensure;
use futures_util::FutureExt;
use pgwire_replication::{ReplicationClient, ReplicationConfig, ReplicationEvent};
use postrider_testkit::{Postgres, QUEUE, Result};

use crate::{
    lapin_publisher::{connect_many, publish_all, relays_message},
    run::{Content, Run},
    servers::Servers,
    usage::{Measured, Sample},
};

/// Waking an eager reader is most of the walsender's cost, so reads are paced.
const READ_PAUSE: Duration = Duration::from_micros(500);

/// Pipelines persistent, mandatory and confirmed messages.
pub(crate) async fn publish(
    servers: &Servers,
    run: &Run,
    connections: usize,
    content: Content,
) -> Result<Sample> {
    let messages: Vec<_> = (0..run.events)
        .map(|number| relays_message(number, run.payload_bytes))
        .collect();
    let publishers = connect_many(&servers.stack.amqp_url, connections).await?;
    let meter = servers.meter(Measured::Nothing);
    publish_all(&publishers, &messages, content).await?;
    let sample = meter.read(run.events);
    let depth = servers.stack.amqp.depth(QUEUE).await?;
    ensure!(depth == run.events, "messages are missing");
    Ok(sample)
}

/// Reads the backlog from the slot.
pub(crate) async fn read(servers: &Servers, run: &Run) -> Result<Sample> {
    let config = ReplicationConfig::new(
        "127.0.0.1",
        "postgres",
        Postgres::PASSWORD,
        "postgres",
        "postrider",
        "postrider",
    );
    let reading = read_inserts(config.with_port(servers.stack.postgres.port), run.events);
    // The pauses must stop the client's own task too, so it gets a thread to itself.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let meter = servers.meter(Measured::Nothing);
    tokio::task::spawn_blocking(move || runtime.block_on(reading)).await??;
    Ok(meter.read(run.events))
}

async fn read_inserts(config: ReplicationConfig, wanted: usize) -> Result<()> {
    let mut client = ReplicationClient::connect(config).await?;
    let mut inserts = 0;
    while inserts < wanted {
        let mut next = Some(client.recv().await);
        while let Some(event) = next {
            if let Some(ReplicationEvent::XLogData { data, .. }) = event?
                && data.starts_with(b"I")
            {
                inserts += 1;
            }
            next = tokio::task::unconstrained(client.recv()).now_or_never();
        }
        std::thread::sleep(READ_PAUSE);
    }
    Ok(())
}
