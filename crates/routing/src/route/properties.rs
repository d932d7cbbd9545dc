//! The AMQP properties that a route can set.

use postrider_event::{Properties, Text};

use crate::{
    config::{HeaderConfig, PropertiesConfig},
    template::{Compiler, Template},
};

/// Ten years, in milliseconds. RabbitMQ closes the channel over a longer expiration.
const LONGEST_EXPIRATION: u64 = 315_360_000_000;
/// RabbitMQ takes this `reply_to` only from a channel that consumes replies.
const DIRECT_REPLY_TO: &str = "amq.rabbitmq.reply-to";

#[derive(Clone, Copy)]
pub(super) enum Property {
    MessageId,
    AppId,
    ContentType,
    ContentEncoding,
    Type,
    CorrelationId,
    ReplyTo,
    Expiration,
    Priority,
}

impl Property {
    /// Fails on a value that the broker would refuse.
    pub(super) fn set(self, properties: &mut Properties, text: Text) -> Result<(), &'static str> {
        match self {
            Self::MessageId => properties.message_id = text,
            Self::AppId => properties.app_id = text,
            Self::ContentType => properties.content_type = text,
            Self::ContentEncoding => properties.content_encoding = Some(text),
            Self::Type => properties.kind = Some(text),
            Self::CorrelationId => properties.correlation_id = Some(text),
            Self::ReplyTo if text == DIRECT_REPLY_TO => {
                return Err(
                    "`reply_to` can't be amq.rabbitmq.reply-to, since the relay takes no replies",
                );
            }
            Self::ReplyTo => properties.reply_to = Some(text),
            Self::Expiration => match text.parse() {
                Ok(milliseconds @ ..=LONGEST_EXPIRATION) => {
                    properties.expiration = Some(milliseconds)
                }
                _ => return Err("`expiration` is not a number of milliseconds up to ten years"),
            },
            Self::Priority => match text.parse() {
                Ok(priority) => properties.priority = Some(priority),
                Err(_) => return Err("`priority` is not a number from 0 to 255"),
            },
        }
        Ok(())
    }
}

/// The properties that are configured, each with its template.
pub(super) fn compile(
    config: &PropertiesConfig,
    compiler: &mut Compiler<'_>,
) -> Result<Vec<(Property, Template)>, String> {
    let expiration = config.expiration.as_ref().map(as_template);
    let priority = config.priority.as_ref().map(as_template);
    let all = [
        (Property::MessageId, "message_id", &config.message_id),
        (Property::AppId, "app_id", &config.app_id),
        (Property::ContentType, "content_type", &config.content_type),
        (
            Property::ContentEncoding,
            "content_encoding",
            &config.content_encoding,
        ),
        (Property::Type, "type", &config.kind),
        (
            Property::CorrelationId,
            "correlation_id",
            &config.correlation_id,
        ),
        (Property::ReplyTo, "reply_to", &config.reply_to),
        (Property::Expiration, "expiration", &expiration),
        (Property::Priority, "priority", &priority),
    ];
    let mut compiled = Vec::new();
    for (property, name, source) in all {
        let Some(source) = source else { continue };
        let template = compiler.template(&format!("properties.{name}"), source)?;
        if let Template::Fixed(text) = &template {
            // A fixed value that is wrong would fail every event, so it fails the config instead.
            property.set(&mut Properties::default(), text.clone())?;
        }
        compiled.push((property, template));
    }
    Ok(compiled)
}

fn as_template(value: &HeaderConfig) -> String {
    match value {
        HeaderConfig::Text(source) => source.clone(),
        HeaderConfig::Integer(integer) => integer.to_string(),
        HeaderConfig::Boolean(boolean) => boolean.to_string(),
    }
}
