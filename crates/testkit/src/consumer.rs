//! The broker as a consumer sees it.

use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::StreamExt;
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, ExchangeKind,
    message::Delivery,
    options::{
        BasicAckOptions, BasicConsumeOptions, BasicQosOptions, ExchangeDeclareOptions,
        QueueDeclareOptions,
    },
    types::{AMQPValue, FieldTable},
};

/// A message as it arrived.
#[derive(Clone, Debug)]
pub struct Received {
    /// The exchange that it was published to.
    pub exchange: String,
    /// Its routing key.
    pub routing_key: String,
    /// Its properties and headers.
    pub properties: BasicProperties,
    /// Its body.
    pub body: Vec<u8>,
}

impl From<Delivery> for Received {
    fn from(delivery: Delivery) -> Self {
        let exchange = delivery.exchange.to_string();
        let routing_key = delivery.routing_key.to_string();
        Self {
            exchange,
            routing_key,
            properties: delivery.properties,
            body: delivery.data,
        }
    }
}

impl Received {
    /// Its message id.
    pub fn id(&self) -> &str {
        self.properties
            .message_id()
            .as_ref()
            .map_or("", |id| id.as_str())
    }

    /// Its body as text.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap_or("<not UTF-8>")
    }

    /// A header as text, whatever its type.
    pub fn header(&self, name: &str) -> Option<String> {
        Some(
            match self.properties.headers().as_ref()?.inner().get(name)? {
                AMQPValue::LongString(text) => text.to_string(),
                AMQPValue::LongLongInt(integer) => integer.to_string(),
                AMQPValue::Boolean(boolean) => boolean.to_string(),
                other => format!("{other:?}"),
            },
        )
    }
}

/// A connection to one virtual host.
pub struct Amqp(Connection);

impl Amqp {
    /// Connects.
    pub async fn connect(url: &str) -> Result<Self> {
        Ok(Self(
            Connection::connect(url, ConnectionProperties::default()).await?,
        ))
    }

    /// A new channel.
    pub async fn channel(&self) -> Result<Channel> {
        Ok(self.0.create_channel().await?)
    }

    /// Declares a durable queue. An argument that is a number is sent as one.
    pub async fn declare_queue(&self, queue: &str, arguments: &[(&str, &str)]) -> Result<()> {
        let mut table = FieldTable::default();
        for &(name, value) in arguments {
            table.insert(
                name.into(),
                value.parse().map_or_else(
                    |_| AMQPValue::LongString(value.into()),
                    AMQPValue::LongLongInt,
                ),
            );
        }
        let channel = self.channel().await?;
        channel
            .queue_declare(queue.into(), QueueDeclareOptions::durable(), table)
            .await?;
        Ok(())
    }

    /// Declares a topic exchange, and binds a queue to it.
    pub async fn bind(&self, queue: &str, exchange: &str, key: &str) -> Result<()> {
        let channel = self.channel().await?;
        let durable = ExchangeDeclareOptions {
            durable: true,
            ..Default::default()
        };
        channel
            .exchange_declare(
                exchange.into(),
                ExchangeKind::Topic,
                durable,
                FieldTable::default(),
            )
            .await?;
        Ok(channel
            .queue_bind(
                queue.into(),
                exchange.into(),
                key.into(),
                Default::default(),
                FieldTable::default(),
            )
            .await?)
    }

    /// How many messages a queue holds.
    pub async fn depth(&self, queue: &str) -> Result<usize> {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        Ok(self
            .channel()
            .await?
            .queue_declare(queue.into(), passive, FieldTable::default())
            .await?
            .message_count() as usize)
    }

    /// Starts to consume. A stream is read from its first message.
    pub async fn subscribe(
        &self,
        queue: &str,
        prefetch: u16,
        is_stream: bool,
    ) -> Result<lapin::Consumer> {
        let channel = self.channel().await?;
        let mut arguments = FieldTable::default();
        if is_stream {
            arguments.insert(
                "x-stream-offset".into(),
                AMQPValue::LongString("first".into()),
            );
        }
        channel
            .basic_qos(prefetch, BasicQosOptions::default())
            .await?;
        Ok(channel
            .basic_consume(
                queue.into(),
                "".into(),
                BasicConsumeOptions::default(),
                arguments,
            )
            .await?)
    }

    /// Takes the messages that a queue holds now, and shows each to `take`.
    pub async fn drain_into(&self, queue: &str, mut take: impl FnMut(Received)) -> Result<()> {
        let count = self.depth(queue).await?;
        let channel = self.channel().await?;
        let consume = BasicConsumeOptions::default();
        channel.basic_qos(2000, BasicQosOptions::default()).await?;
        let mut consumer = channel
            .basic_consume(queue.into(), "".into(), consume, FieldTable::default())
            .await?;
        for left in (0..count).rev() {
            let delivery = tokio::time::timeout(Duration::from_secs(60), consumer.next())
                .await?
                .context("the consumer was cancelled")??;
            if left % 500 == 0 {
                delivery.ack(BasicAckOptions { multiple: true }).await?;
            }
            take(delivery.into());
        }
        Ok(channel.close(200, "done".into()).await?)
    }

    /// Takes the messages that a queue holds now.
    pub async fn drain(&self, queue: &str) -> Result<Vec<Received>> {
        let mut all = Vec::new();
        self.drain_into(queue, |message| all.push(message)).await?;
        Ok(all)
    }

    /// Shows `take` all that a stream holds. It appends an end mark, which it leaves out.
    pub async fn read_stream_into(
        &self,
        stream: &str,
        mut take: impl FnMut(Received),
    ) -> Result<()> {
        let mark = format!("end of stream {}", fastrand::u64(..));
        let mut consumer = self.subscribe(stream, 2000, true).await?;
        let channel = self.channel().await?;
        channel
            .basic_publish(
                "".into(),
                stream.into(),
                Default::default(),
                mark.as_bytes(),
                Default::default(),
            )
            .await?;
        for n in 1_u64.. {
            let delivery = tokio::time::timeout(Duration::from_secs(60), consumer.next())
                .await?
                .context("the consumer was cancelled")??;
            if delivery.data == mark.as_bytes() {
                break;
            } else if n % 500 == 0 {
                delivery.ack(BasicAckOptions { multiple: true }).await?;
            }
            if !delivery.data.starts_with(b"end of stream") {
                take(delivery.into());
            }
        }
        Ok(())
    }

    /// All that a stream holds.
    pub async fn read_stream(&self, stream: &str) -> Result<Vec<Received>> {
        let mut all = Vec::new();
        self.read_stream_into(stream, |message| all.push(message))
            .await?;
        Ok(all)
    }
}
