//! Publishes through lapin's own client, as fast as it can go.

use std::collections::VecDeque;

use anyhow::ensure;
use futures_util::future::try_join_all;
use lapin::{
    BasicProperties, Channel, PublisherConfirm,
    options::BasicPublishOptions,
    types::{AMQPValue, FieldTable},
};
use postrider_event::{Destination, HeaderValue, Message, Properties};
use postrider_testkit::{Amqp, Result};

use crate::run::Content;

pub(crate) const EXCHANGE: &str = "outbox";
/// The relay's default window.
pub(crate) const MAX_UNCONFIRMED: usize = 4000;
/// Each publish waits for its socket write, so lapin is only fast if many are polled together.
pub(crate) const BATCH: usize = 250;
const PERSISTENT: u8 = 2;

/// A message as the relay's default route makes it.
pub(crate) fn relays_message(number: usize, payload_bytes: usize) -> Message {
    let text = |text: String| HeaderValue::Text(text.into());
    Message {
        destination: Destination::Exchange(EXCHANGE.into()),
        routing_key: "order.Placed".into(),
        properties: Properties {
            message_id: number.to_string().into(),
            app_id: "postgres/public.outbox@01234567".into(),
            content_type: "application/json".into(),
            kind: Some("Placed".into()),
            timestamp: 1,
            ..Properties::default()
        },
        headers: vec![
            ("event-key".into(), text((number % 10_000).to_string())),
            ("event-position".into(), text(format!("{number:029}"))),
            ("event-version".into(), HeaderValue::Integer(1)),
        ],
        body: vec![b'x'; payload_bytes].into(),
    }
}

fn properties(message: &Message, content: Content) -> BasicProperties {
    let persistent = BasicProperties::default().with_delivery_mode(PERSISTENT);
    if content == Content::BodyOnly {
        return persistent;
    }
    let mut headers = FieldTable::default();
    for (name, value) in &message.headers {
        let value = match value {
            HeaderValue::Text(text) => AMQPValue::LongString((**text).into()),
            HeaderValue::Integer(integer) => AMQPValue::LongLongInt(*integer),
            HeaderValue::Boolean(boolean) => AMQPValue::Boolean(*boolean),
        };
        headers.insert((**name).into(), value);
    }
    let given = &message.properties;
    persistent
        .with_message_id((*given.message_id).into())
        .with_app_id((*given.app_id).into())
        .with_content_type((*given.content_type).into())
        .with_type(given.kind.as_deref().unwrap_or_default().into())
        .with_timestamp(given.timestamp)
        .with_headers(headers)
}

/// A connection with one channel in confirm mode.
pub(crate) struct LapinPublisher {
    channel: Channel,
    _connection: Amqp,
}

impl LapinPublisher {
    pub(crate) async fn connect(url: &str) -> Result<Self> {
        let connection = Amqp::connect(url).await?;
        let channel = connection.channel().await?;
        channel.confirm_select(Default::default()).await?;
        Ok(Self {
            channel,
            _connection: connection,
        })
    }

    /// Publishes a persistent and mandatory message.
    pub(crate) async fn publish(
        &self,
        message: &Message,
        content: Content,
    ) -> lapin::Result<PublisherConfirm> {
        let options = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        let key = (*message.routing_key).into();
        let properties = properties(message, content);
        self.channel
            .basic_publish(EXCHANGE.into(), key, options, &message.body, properties)
            .await
    }

    async fn pipeline(&self, messages: &[Message], content: Content, window: usize) -> Result<()> {
        let mut unconfirmed = VecDeque::new();
        for batch in messages.chunks(BATCH) {
            let excess = (unconfirmed.len() + batch.len()).saturating_sub(window);
            await_acks(unconfirmed.drain(..excess)).await?;
            let publishes = batch.iter().map(|message| self.publish(message, content));
            unconfirmed.extend(try_join_all(publishes).await?);
        }
        await_acks(unconfirmed).await
    }
}

async fn await_acks(confirms: impl IntoIterator<Item = PublisherConfirm>) -> Result<()> {
    for confirm in confirms {
        ensure!(confirm.await?.is_ack(), "the broker refused a message");
    }
    Ok(())
}

pub(crate) async fn connect_many(url: &str, count: usize) -> Result<Vec<LapinPublisher>> {
    try_join_all((0..count).map(|_| LapinPublisher::connect(url))).await
}

/// Shares the messages and the window among the publishers, and waits for every confirm.
pub(crate) async fn publish_all(
    publishers: &[LapinPublisher],
    messages: &[Message],
    content: Content,
) -> Result<()> {
    let window = MAX_UNCONFIRMED / publishers.len();
    let shares = messages.chunks(messages.len().div_ceil(publishers.len()));
    let pipelines = publishers
        .iter()
        .zip(shares)
        .map(|(publisher, share)| publisher.pipeline(share, content, window));
    try_join_all(pipelines).await?;
    Ok(())
}
