//! Tries the requests that the relay will make, in forms that change nothing.
//!
//! RabbitMQ checks permissions before it checks a request's arguments. So a request with a
//! deliberate mistake is refused either way, and the code says whether the user was allowed.

use amq_protocol::protocol::{AMQPClass, channel, connection, tx};
use lapin::{
    ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};
use postrider_event::{Destination, Fault, FaultKind, Message, Properties, Result};

use super::{
    broker::Broker,
    faults::{
        ACCESS_REFUSED, alarm_fault, lapin_fault, reply, reply_fault, unexpected_frame,
        with_deadline,
    },
    socket::FrameSocket,
    topology::{short_string, table},
};
use crate::{
    connect::connect_any,
    settings::{Binding, QueueConfig, Settings},
};

/// No binding is expected to have this key.
const TRIAL_KEY: &str = "postrider.check.3f9c1e7a";

/// What the broker would refuse, or `None` if it would allow it.
type Refusal = Option<Fault>;

impl Broker {
    /// What the broker would refuse of declaring, binding and publishing to fixed exchanges.
    pub async fn refusals(&self, settings: &Settings) -> Result<Vec<Fault>> {
        let mut refusals = Vec::new();
        for (exchange, kind) in settings.required_exchanges() {
            if kind.is_some() && !self.has_exchange(&exchange).await? {
                refusals.extend(self.try_exchange(&exchange).await?);
            }
        }
        for queue in &settings.queues {
            if queue.is_declared() && !self.has_queue(&queue.name).await? {
                refusals.extend(self.try_queue_with_dead_letter_queue(queue).await?);
            }
            for binding in &queue.bindings {
                refusals.extend(self.try_binding(&queue.name, binding).await?);
            }
        }
        for exchange in settings.exchanges.keys() {
            refusals.extend(try_publish(settings, exchange).await?);
        }
        refusals.dedup();
        Ok(refusals)
    }

    async fn try_exchange(&self, exchange: &str) -> Result<Refusal> {
        let mut mistake = FieldTable::default();
        mistake.insert("alternate-exchange".into(), AMQPValue::LongLongInt(0));
        let name = short_string(exchange)?;
        let channel = self.channel().await?;
        let options = ExchangeDeclareOptions::default();
        refusal_of(channel.exchange_declare(name, ExchangeKind::Topic, options, mistake)).await
    }

    async fn try_queue_with_dead_letter_queue(&self, queue: &QueueConfig) -> Result<Refusal> {
        if let Some(name) = queue.dead_letter_queue()
            && !self.has_queue(&name).await?
            && let Some(refusal) = self.try_queue(&name, FieldTable::default()).await?
        {
            return Ok(Some(refusal));
        }
        let arguments = table(&queue.declared_arguments())?;
        self.try_queue(&queue.name, arguments).await
    }

    async fn try_queue(&self, queue: &str, mut arguments: FieldTable) -> Result<Refusal> {
        arguments.insert("x-message-ttl".into(), AMQPValue::LongLongInt(-1));
        let name = short_string(queue)?;
        let channel = self.channel().await?;
        // Should a broker overlook the mistake, an exclusive queue goes with the connection.
        let options = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        refusal_of(channel.queue_declare(name, options, arguments)).await
    }

    /// Removing a binding that does not exist takes the same permissions as making one.
    async fn try_binding(&self, queue: &str, binding: &Binding) -> Result<Refusal> {
        let queue = short_string(queue)?;
        let exchange = short_string(&binding.exchange)?;
        let channel = self.channel().await?;
        let no_arguments = FieldTable::default();
        refusal_of(channel.queue_unbind(queue, exchange, TRIAL_KEY.into(), no_arguments)).await
    }
}

async fn refusal_of<T>(request: impl Future<Output = lapin::Result<T>>) -> Result<Refusal> {
    let Err(error) = with_deadline(request).await? else {
        return Ok(None);
    };
    let reply = reply(&error).ok_or_else(|| lapin_fault(&error))?;
    Ok(refusal(reply.get_id(), reply.get_message().as_str()))
}

/// A topic permission judges the trial's routing key, which says nothing of the real ones.
fn refusal(code: u16, text: &str) -> Refusal {
    (code == ACCESS_REFUSED && !text.contains("to topic")).then(|| reply_fault(code, text))
}

/// The message has an impossible expiration, and is in a transaction that is rolled back.
async fn try_publish(settings: &Settings, exchange: &str) -> Result<Refusal> {
    let message = Message {
        destination: Destination::Exchange(exchange.into()),
        routing_key: TRIAL_KEY.into(),
        properties: Properties {
            expiration: Some(u64::MAX),
            ..Properties::default()
        },
        headers: Vec::new(),
        body: Default::default(),
    };
    let connected = connect_any(&settings.nodes, 0, FrameSocket::connect).await?;
    let mut socket = connected.connection;
    socket.close_channel().await?;
    socket.queue_channel(channel::AMQPMethod::Open(channel::Open {}));
    socket.queue_transaction(tx::AMQPMethod::Select(tx::Select {}));
    socket
        .queue_publish(&message)
        .map_err(|failure| Fault::new(FaultKind::Config, failure.detail))?;
    socket.queue_transaction(tx::AMQPMethod::Rollback(tx::Rollback {}));
    let refusal = loop {
        match with_deadline(socket.next_method()).await?? {
            AMQPClass::Channel(channel::AMQPMethod::OpenOk(_))
            | AMQPClass::Tx(tx::AMQPMethod::SelectOk(_)) => {}
            AMQPClass::Tx(_) => break None,
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                break refusal(close.reply_code, close.reply_text.as_str());
            }
            AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked)) => {
                return Err(alarm_fault(blocked.reason.as_str()));
            }
            _ => return Err(unexpected_frame()),
        }
    };
    socket.close().await;
    Ok(refusal)
}
