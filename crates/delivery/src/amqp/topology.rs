//! Exchanges and queues. What exists is never declared again, so its settings stay its owner's.

use std::collections::BTreeMap;

use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use postrider_event::{Fault, Result};
use serde_json::{Value, json};

use super::{
    broker::Broker,
    faults::{ACCESS_REFUSED, NOT_FOUND, lapin_fault, reply, with_deadline},
};
use crate::settings::{QueueConfig, QueueType, Settings};

/// How far behind a queue's consumers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueDepth {
    /// Messages that are ready, and not yet with a consumer.
    pub messages: u32,
    /// Its consumers.
    pub consumers: u32,
}

fn name(text: &str) -> Result<ShortString> {
    ShortString::try_new(text).map_err(|_| {
        Fault::setup(
            format!("the name {text:?} is longer than 255 bytes"),
            "Shorten it.",
        )
    })
}

fn table(arguments: &BTreeMap<String, Value>) -> Result<FieldTable> {
    let mut table = FieldTable::default();
    for (key, value) in arguments {
        let value = match value {
            Value::String(text) => AMQPValue::LongString(text.as_str().into()),
            Value::Bool(boolean) => AMQPValue::Boolean(*boolean),
            number if let Some(integer) = number.as_i64() => AMQPValue::LongLongInt(integer),
            _ => {
                return Err(Fault::setup(
                    format!("the argument {key:?} is not text, an integer or a boolean"),
                    "Correct the [[queue]].",
                ));
            }
        };
        table.insert(name(key)?, value);
    }
    Ok(table)
}

impl Broker {
    /// Runs one request on a channel of its own, since a refusal closes the channel.
    async fn request<T>(
        &self,
        request: impl AsyncFnOnce(&Channel) -> lapin::Result<T>,
    ) -> Result<lapin::Result<T>> {
        let channel = self.channel().await?;
        with_deadline(request(&channel)).await
    }

    /// Whether an exchange exists. One that this user may not look at counts as existing.
    pub async fn has_exchange(&self, exchange: &str) -> Result<bool> {
        if exchange.is_empty() {
            return Ok(true);
        }
        let (exchange, passive) = (
            name(exchange)?,
            ExchangeDeclareOptions {
                passive: true,
                ..Default::default()
            },
        );
        let look = async move |channel: &Channel| {
            channel
                .exchange_declare(
                    exchange,
                    ExchangeKind::Topic,
                    passive,
                    FieldTable::default(),
                )
                .await
        };
        match self.request(look).await? {
            Ok(()) => Ok(true),
            Err(error) => match reply(&error).map(|reply| reply.get_id()) {
                Some(NOT_FOUND) => Ok(false),
                Some(ACCESS_REFUSED) => Ok(true),
                _ => Err(lapin_fault(&error)),
            },
        }
    }

    /// A queue's depth, if it exists.
    pub async fn queue_depth(&self, queue: &str) -> Result<Option<QueueDepth>> {
        let (queue, passive) = (
            name(queue)?,
            QueueDeclareOptions {
                passive: true,
                ..Default::default()
            },
        );
        let look = async move |channel: &Channel| {
            channel
                .queue_declare(queue, passive, FieldTable::default())
                .await
        };
        match self.request(look).await? {
            Ok(queue) => Ok(Some(QueueDepth {
                messages: queue.message_count(),
                consumers: queue.consumer_count(),
            })),
            // A queue whose node is down gives the same code, with other words.
            Err(error)
                if reply(&error).is_some_and(|reply| {
                    reply.get_id() == NOT_FOUND && reply.get_message().as_str().contains("no queue")
                }) =>
            {
                Ok(None)
            }
            Err(error) => Err(lapin_fault(&error)),
        }
    }

    /// Declares the configured exchanges and queues that are absent, and binds the queues.
    pub async fn declare(&self, settings: &Settings) -> Result<()> {
        let bound = settings
            .queues
            .iter()
            .flat_map(|queue| &queue.bindings)
            .map(|binding| (&binding.exchange, &Some("topic")));
        let exchanges: BTreeMap<_, _> = bound.chain(&settings.exchanges).collect();
        for (exchange, kind) in exchanges {
            if self.has_exchange(exchange).await? {
                continue;
            }
            let Some(kind) = kind else {
                return Err(Fault::setup(
                    format!("exchange {exchange:?} does not exist"),
                    "Create it, or remove `declare = false` from its route.",
                ));
            };
            let (exchange, kind) = (name(exchange)?, ExchangeKind::Custom(kind.to_string()));
            let durable = ExchangeDeclareOptions {
                durable: true,
                ..Default::default()
            };
            let declare = async move |channel: &Channel| {
                channel
                    .exchange_declare(exchange, kind, durable, FieldTable::default())
                    .await
            };
            self.request(declare)
                .await?
                .map_err(|error| lapin_fault(&error))?;
        }
        for queue in &settings.queues {
            if self.queue_depth(&queue.name).await?.is_none() {
                self.declare_with_dead_letters(queue).await?;
            }
            for binding in &queue.bindings {
                let (queue, exchange, key) = (
                    name(&queue.name)?,
                    name(&binding.exchange)?,
                    name(&binding.routing_key)?,
                );
                let arguments = table(&binding.arguments)?;
                let bind = async move |channel: &Channel| {
                    channel
                        .queue_bind(queue, exchange, key, QueueBindOptions::default(), arguments)
                        .await
                };
                self.request(bind)
                    .await?
                    .map_err(|error| lapin_fault(&error))?;
            }
        }
        Ok(())
    }

    async fn declare_with_dead_letters(&self, queue: &QueueConfig) -> Result<()> {
        let is_quorum = queue.kind == QueueType::Quorum;
        let typed = BTreeMap::from([("x-queue-type".to_owned(), json!(queue.kind))]);
        let mut arguments = typed.clone();
        if queue.kind != QueueType::Stream {
            // A full queue pushes back on the relay, instead of dropping its oldest message.
            arguments.insert("x-overflow".into(), json!("reject-publish"));
        }
        if let Some(dead_letters) = queue.dead_letter_queue() {
            if self.queue_depth(&dead_letters).await?.is_none() {
                // By default a quorum queue drops a message that is looked at twenty times.
                let unlimited = is_quorum.then(|| ("x-delivery-limit".to_owned(), json!(i32::MAX)));
                self.declare_queue(&dead_letters, &typed.into_iter().chain(unlimited).collect())
                    .await?;
            }
            arguments.insert("x-dead-letter-exchange".into(), json!(""));
            arguments.insert("x-dead-letter-routing-key".into(), json!(dead_letters));
            if is_quorum {
                arguments.insert("x-dead-letter-strategy".into(), json!("at-least-once"));
            }
        }
        arguments.extend(queue.arguments.clone());
        self.declare_queue(&queue.name, &arguments).await
    }

    async fn declare_queue(&self, queue: &str, arguments: &BTreeMap<String, Value>) -> Result<()> {
        let (queue, arguments) = (name(queue)?, table(arguments)?);
        let declare = async move |channel: &Channel| {
            channel
                .queue_declare(queue, QueueDeclareOptions::durable(), arguments)
                .await
        };
        self.request(declare)
            .await?
            .map(drop)
            .map_err(|error| lapin_fault(&error))
    }
}
