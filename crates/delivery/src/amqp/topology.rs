//! Exchanges and queues. What exists is never declared again, so its settings stay its owner's.

use std::collections::BTreeMap;

use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use postrider_event::{Fault, FaultKind, Result};
use serde_json::{Value, json};

use super::{
    broker::Broker,
    faults::{ACCESS_REFUSED, NOT_FOUND, call, lapin_fault, reply, with_deadline},
};
use crate::settings::{Binding, QueueConfig, QueueType, Settings};

type Arguments = BTreeMap<String, Value>;

/// How far behind a queue's consumers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueDepth {
    /// Messages that are ready, and not yet with a consumer.
    pub messages: u32,
    /// Its consumers.
    pub consumers: u32,
}

pub(super) fn short_string(name: &str) -> Result<ShortString> {
    ShortString::try_new(name).map_err(|_| {
        let what = format!("the name {name:?} is longer than 255 bytes");
        Fault::new(FaultKind::Config, what).with_fix("Shorten it.")
    })
}

pub(super) fn table(arguments: &Arguments) -> Result<FieldTable> {
    let mut table = FieldTable::default();
    for (key, value) in arguments {
        let value = match value {
            Value::String(text) => AMQPValue::LongString(text.as_str().into()),
            Value::Bool(boolean) => AMQPValue::Boolean(*boolean),
            number if let Some(integer) = number.as_i64() => AMQPValue::LongLongInt(integer),
            _ => {
                let what = format!("the argument {key:?} is not text, an integer or a boolean");
                return Err(Fault::new(FaultKind::Config, what).with_fix("Correct the [[queue]]."));
            }
        };
        table.insert(short_string(key)?, value);
    }
    Ok(table)
}

// Each request takes a channel of its own, since a refusal closes the channel.
impl Broker {
    /// Whether an exchange exists. One that this user may not look at counts as existing.
    pub async fn has_exchange(&self, exchange: &str) -> Result<bool> {
        if exchange.is_empty() {
            return Ok(true);
        }
        let name = short_string(exchange)?;
        let passive = ExchangeDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let channel = self.channel().await?;
        let look = channel.exchange_declare(name, ExchangeKind::Topic, passive, Default::default());
        let Err(error) = with_deadline(look).await? else {
            return Ok(true);
        };
        match reply(&error).map(|reply| reply.get_id()) {
            Some(NOT_FOUND) => Ok(false),
            Some(ACCESS_REFUSED) => Ok(true),
            _ => Err(lapin_fault(&error)),
        }
    }

    /// Whether a queue exists. One that this user may not look at counts as existing.
    pub async fn has_queue(&self, queue: &str) -> Result<bool> {
        match self.queue_depth(queue).await {
            Ok(depth) => Ok(depth.is_some()),
            Err(fault) if fault.kind == FaultKind::BrokerPermission => Ok(true),
            Err(fault) => Err(fault),
        }
    }

    /// A queue's depth, if it exists.
    pub async fn queue_depth(&self, queue: &str) -> Result<Option<QueueDepth>> {
        let name = short_string(queue)?;
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let channel = self.channel().await?;
        match with_deadline(channel.queue_declare(name, passive, FieldTable::default())).await? {
            Ok(queue) => Ok(Some(QueueDepth {
                messages: queue.message_count(),
                consumers: queue.consumer_count(),
            })),
            Err(error) if is_no_such_queue(&error) => Ok(None),
            Err(error) => Err(lapin_fault(&error)),
        }
    }

    /// Declares the configured exchanges and queues that are absent, and binds the queues.
    pub async fn declare(&self, settings: &Settings) -> Result<()> {
        for (exchange, kind) in settings.required_exchanges() {
            if !self.has_exchange(&exchange).await? {
                self.declare_exchange(&exchange, kind).await?;
            }
        }
        for queue in &settings.queues {
            if !self.has_queue(&queue.name).await? {
                self.declare_with_dead_letter_queue(queue).await?;
            }
            for binding in &queue.bindings {
                self.bind(&queue.name, binding).await?;
            }
        }
        Ok(())
    }

    async fn declare_exchange(&self, exchange: &str, kind: Option<&str>) -> Result<()> {
        let Some(kind) = kind else {
            return Err(Fault::setup(
                format!("exchange {exchange:?} does not exist"),
                "Create it, or remove `declare = false` from its route.",
            ));
        };
        let name = short_string(exchange)?;
        let kind = ExchangeKind::Custom(kind.into());
        let durable = ExchangeDeclareOptions {
            durable: true,
            ..Default::default()
        };
        let channel = self.channel().await?;
        call(channel.exchange_declare(name, kind, durable, FieldTable::default())).await
    }

    async fn declare_with_dead_letter_queue(&self, queue: &QueueConfig) -> Result<()> {
        if !queue.is_declared() {
            return Err(queue.absence());
        }
        if let Some(name) = queue.dead_letter_queue()
            && !self.has_queue(&name).await?
        {
            let arguments = dead_letter_queue_arguments(queue.kind);
            self.declare_queue(&name, &arguments).await?;
        }
        self.declare_queue(&queue.name, &queue.declared_arguments())
            .await
    }

    async fn declare_queue(&self, queue: &str, arguments: &Arguments) -> Result<()> {
        let name = short_string(queue)?;
        let arguments = table(arguments)?;
        let channel = self.channel().await?;
        call(channel.queue_declare(name, QueueDeclareOptions::durable(), arguments)).await?;
        Ok(())
    }

    async fn bind(&self, queue: &str, binding: &Binding) -> Result<()> {
        let queue = short_string(queue)?;
        let exchange = short_string(&binding.exchange)?;
        let key = short_string(&binding.routing_key)?;
        let arguments = table(&binding.arguments)?;
        let channel = self.channel().await?;
        call(channel.queue_bind(queue, exchange, key, QueueBindOptions::default(), arguments)).await
    }
}

/// A queue whose node is down gives the same code, and only the text tells it apart.
fn is_no_such_queue(error: &lapin::Error) -> bool {
    reply(error).is_some_and(|reply| {
        reply.get_id() == NOT_FOUND && reply.get_message().as_str().contains("no queue")
    })
}

fn dead_letter_queue_arguments(kind: QueueType) -> Arguments {
    let mut arguments = Arguments::from([("x-queue-type".into(), json!(kind))]);
    if kind == QueueType::Quorum {
        // By default a quorum queue drops a message that is looked at twenty times.
        arguments.insert("x-delivery-limit".into(), json!(i32::MAX));
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments_of(config: Value) -> Value {
        let queue: QueueConfig = serde_json::from_value(config).unwrap();
        json!(queue.declared_arguments())
    }

    #[test]
    fn a_default_queue_pushes_back_and_keeps_what_its_consumers_reject() {
        let expected = json!({
            "x-queue-type": "quorum",
            "x-overflow": "reject-publish",
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": "billing.dlq",
            "x-dead-letter-strategy": "at-least-once",
        });
        assert_eq!(arguments_of(json!({"name": "billing"})), expected);
    }

    #[test]
    fn a_queues_own_arguments_replace_the_defaults() {
        let own = json!({"x-overflow": "drop-head", "x-dead-letter-exchange": "lost"});
        let expected = json!({
            "x-queue-type": "quorum",
            "x-overflow": "drop-head",
            "x-dead-letter-exchange": "lost",
        });
        assert_eq!(
            arguments_of(json!({"name": "a", "arguments": own})),
            expected
        );
    }
}
