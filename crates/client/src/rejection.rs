//! Moves a message that its handler keeps failing on to the dead-letter queue.

use std::collections::BTreeMap;

use lapin::{
    BasicProperties, Confirmation,
    options::{BasicPublishOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable, ShortString},
};
use postrider_delivery::{
    Broker, ERROR_HEADER, Node, Pauses, REJECTED_BY_HEADER, ROUTING_KEY_HEADER,
};
use postrider_event::Fault;

use crate::{Incoming, consumer::lost};

const ERROR_CHARACTERS: usize = 2000;
/// An alarm blocks the connection without end, so the wait is logged this often.
const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);

/// Returns once the copy is confirmed. It never fails, because giving the message back would count
/// against the queue's delivery limit, for it and for all that wait behind it.
pub(crate) async fn reject(nodes: &[Node], queue: &str, message: &Incoming, error: &str) {
    let (dead_letters, mut pauses) = (format!("{queue}.dlq"), Pauses::default());
    let warn = |what: &str| {
        tracing::warn!(
            event_id = message.id(),
            correlation_id = message.correlation_id(),
            "{what}"
        )
    };
    loop {
        let mut copying = std::pin::pin!(copy(
            nodes,
            &dead_letters,
            message.body(),
            properties(queue, message, error)
        ));
        let outcome = loop {
            match tokio::time::timeout(PATIENCE, &mut copying).await {
                Ok(outcome) => break outcome,
                Err(_) => warn(&format!(
                    "RabbitMQ has yet to take a message for {dead_letters}, and its key waits"
                )),
            }
        };
        match outcome {
            Ok(()) => {
                return warn(&format!(
                    "gave up on a message, and sent it to {dead_letters}"
                ));
            }
            Err(fault) => warn(&format!(
                "can't send a message to {dead_letters}, and its key waits: {fault}"
            )),
        }
        pauses.wait().await;
    }
}

/// On a connection of its own, since an alarm would block the consumer's acknowledgements with it.
async fn copy(
    nodes: &[Node],
    queue: &str,
    body: &[u8],
    properties: BasicProperties,
) -> Result<(), Fault> {
    let broker = Broker::connect(nodes).await?;
    let (exists, channel) = (
        broker.queue_depth(queue).await?.is_some(),
        broker.channel().await?,
    );
    let publish = async {
        if !exists {
            channel
                .queue_declare(
                    queue.into(),
                    QueueDeclareOptions::durable(),
                    FieldTable::default(),
                )
                .await?;
        }
        channel.confirm_select(Default::default()).await?;
        let mandatory = BasicPublishOptions {
            mandatory: true,
            immediate: false,
        };
        channel
            .basic_publish("".into(), queue.into(), mandatory, body, properties)
            .await?
            .await
    };
    let confirmation = publish.await.map_err(lost)?;
    broker.close().await;
    (confirmation == Confirmation::Ack(None))
        .then_some(())
        .ok_or_else(|| Fault::transient("RabbitMQ refused it"))
}

/// Without `expiration`, by which the copy would vanish, and `user_id`, which only its owner may set.
fn properties(queue: &str, message: &Incoming, error: &str) -> BasicProperties {
    let given = &message.0.properties;
    let mut headers: BTreeMap<_, _> = given
        .headers()
        .iter()
        .flat_map(|headers| headers.inner().clone())
        .collect();
    headers.remove("CC");
    let error: String = error.chars().take(ERROR_CHARACTERS).collect();
    for (name, text) in [
        (REJECTED_BY_HEADER, queue),
        (ERROR_HEADER, &error),
        (ROUTING_KEY_HEADER, message.routing_key()),
    ] {
        headers.insert(name.into(), AMQPValue::LongString(text.into()));
    }
    type Set = fn(BasicProperties, ShortString) -> BasicProperties;
    let texts: [(_, Set); 7] = [
        (given.message_id(), BasicProperties::with_message_id),
        (given.app_id(), BasicProperties::with_app_id),
        (given.kind(), BasicProperties::with_type),
        (given.correlation_id(), BasicProperties::with_correlation_id),
        (given.content_type(), BasicProperties::with_content_type),
        (
            given.content_encoding(),
            BasicProperties::with_content_encoding,
        ),
        (given.reply_to(), BasicProperties::with_reply_to),
    ];
    let mut kept = BasicProperties::default()
        .with_headers(headers.into())
        .with_delivery_mode(2);
    for (text, set) in texts {
        kept = text.iter().cloned().fold(kept, set);
    }
    kept = given
        .priority()
        .iter()
        .copied()
        .fold(kept, BasicProperties::with_priority);
    given
        .timestamp()
        .iter()
        .copied()
        .fold(kept, BasicProperties::with_timestamp)
}
