//! The most that either server allows, with none of Postrider's code.

use std::{collections::VecDeque, time::Duration};

use anyhow::ensure;
use futures_util::future::try_join_all;
use lapin::{
    BasicProperties,
    options::BasicPublishOptions,
    types::{AMQPValue, FieldTable},
};
use pgwire_replication::{ReplicationClient, ReplicationConfig, ReplicationEvent};
use postrider_testkit::{Amqp, Postgres, QUEUE, Result};

use crate::arena::{Arena, Run, Sample};

const BATCH: usize = 250;
const UNCONFIRMED: usize = 4000;

/// What the relay's messages carry besides their body.
fn with_relays_properties(bare: BasicProperties) -> BasicProperties {
    let mut headers = FieldTable::default();
    headers.insert("event-key".into(), AMQPValue::LongString("1234".into()));
    headers.insert(
        "event-position".into(),
        AMQPValue::LongString("0".repeat(29).into()),
    );
    headers.insert("event-version".into(), AMQPValue::LongLongInt(1));
    let named = bare
        .with_message_id("123456".into())
        .with_type("Placed".into())
        .with_app_id("postgres/public.outbox@01234567".into());
    named
        .with_content_type("application/json".into())
        .with_timestamp(1)
        .with_headers(headers)
}

/// Persistent, mandatory and confirmed messages, pipelined.
pub(crate) async fn publish(
    arena: &Arena,
    run: &Run,
    connections: usize,
    bodies_only: bool,
) -> Result<Sample> {
    let bare = BasicProperties::default().with_delivery_mode(2);
    let (properties, body) = (
        if bodies_only {
            bare
        } else {
            with_relays_properties(bare)
        },
        vec![b'x'; run.payload_bytes],
    );
    let open = try_join_all((0..connections).map(|_| Amqp::connect(&arena.stack.amqp_url))).await?;
    let (meter, each) = (arena.meter(0), run.events / connections / BATCH * BATCH);
    try_join_all(
        open.iter()
            .map(|amqp| feed(amqp, &properties, &body, each, UNCONFIRMED / connections)),
    )
    .await?;
    let sample = meter.read(each * connections);
    ensure!(
        arena.stack.amqp.depth(QUEUE).await? == sample.events,
        "messages are missing"
    );
    Ok(sample)
}

async fn feed(
    amqp: &Amqp,
    properties: &BasicProperties,
    body: &[u8],
    events: usize,
    window: usize,
) -> Result<()> {
    let channel = amqp.channel().await?;
    channel.confirm_select(Default::default()).await?;
    let (options, mut unconfirmed) = (
        BasicPublishOptions {
            mandatory: true,
            immediate: false,
        },
        VecDeque::new(),
    );
    for sent in (BATCH..=events).step_by(BATCH) {
        let batch = (0..BATCH).map(|_| {
            channel.basic_publish(
                "outbox".into(),
                "order.Placed".into(),
                options,
                body,
                properties.clone(),
            )
        });
        unconfirmed.extend(try_join_all(batch).await?);
        let allowed = if sent == events { 0 } else { window - BATCH };
        for confirm in unconfirmed.drain(..unconfirmed.len().saturating_sub(allowed)) {
            ensure!(confirm.await?.is_ack(), "the broker refused a message");
        }
    }
    Ok(())
}

/// Counts pgoutput's inserts, pausing between reads.
pub(crate) async fn read(arena: &Arena, run: &Run) -> Result<Sample> {
    let config = ReplicationConfig::new(
        "127.0.0.1",
        "postgres",
        Postgres::PASSWORD,
        "postgres",
        "postrider",
        "postrider",
    );
    let (config, meter, events) = (
        config.with_port(arena.stack.postgres.port),
        arena.meter(0),
        run.events,
    );
    let count = async move {
        let (mut client, mut seen) = (ReplicationClient::connect(config).await?, 0);
        while seen < events {
            let mut next = Some(client.recv().await?);
            while let Some(event) = next {
                seen += usize::from(
                    matches!(event, Some(ReplicationEvent::XLogData { data, .. }) if data.first() == Some(&b'I')),
                );
                next = futures_util::FutureExt::now_or_never(tokio::task::unconstrained(
                    client.recv(),
                ))
                .transpose()?;
            }
            std::thread::sleep(Duration::from_micros(500));
        }
        Result::<()>::Ok(())
    };
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    tokio::task::spawn_blocking(move || runtime.block_on(count)).await??;
    Ok(meter.read(events))
}
