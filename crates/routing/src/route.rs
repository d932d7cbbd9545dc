//! One compiled route, and the message that it makes of an event.

#[cfg(test)]
pub(crate) mod tests;

use std::{cell::OnceCell, sync::Arc};

use minijinja::{Environment, Value};
use postrider_event::{
    Destination, Event, Failure, HeaderValue, Message, Properties, Reason, Record, RoutePolicy,
    SHORT_TEXT_MAX, Sink, Text,
};

use crate::{
    Format, HeaderConfig, RouteConfig, Target, cloudevents,
    context::Context,
    headers,
    template::{Compiled, Compiler, Template},
};

const DEFAULT_EXCHANGE: &str = "outbox";
const DEFAULT_PARTITIONS: u16 = 3;
/// RabbitMQ closes the channel over a longer one: ten years, in milliseconds.
const LONGEST_EXPIRATION: u64 = 315_360_000_000;

type SetProperty = fn(&mut Properties, Text) -> Result<(), &'static str>;

enum Header {
    Fixed(HeaderValue),
    Text(Template),
}

enum Body {
    Payload,
    CloudEvents,
    Template(Template),
}

enum Address {
    Exchange(Template),
    Stream(usize),
}

pub(crate) struct Route {
    pub policy: Arc<RoutePolicy>,
    pub target: Target,
    pub continues: bool,
    /// The columns that its templates read through `row`.
    pub columns: Vec<String>,
    when: Option<Compiled>,
    address: Address,
    routing_key: Option<Template>,
    properties: Vec<(Template, SetProperty)>,
    headers: Vec<(Text, Header)>,
    body: Body,
}

/// One event on its way through the routes.
pub(crate) struct Subject<'a> {
    pub event: &'a Event,
    pub record: &'a Arc<Record>,
    pub source: &'a Text,
    pub position: &'a Text,
    pub context: OnceCell<Value>,
}

impl Subject<'_> {
    /// A CloudEvent must have a source, so one that is configured as empty gives way to the table's own.
    fn cloudevents_source(&self) -> &str {
        if self.source.is_empty() {
            &self.record.relation.source
        } else {
            self.source
        }
    }

    fn context(&self) -> &Value {
        self.context
            .get_or_init(|| Context::value(self.event, self.record, self.source))
    }
}

/// An integer where it is one, so that consumers can compare it.
pub(crate) fn version(event: &Event) -> HeaderValue {
    event
        .version
        .as_ref()
        .map_or(HeaderValue::Integer(1), |text| {
            text.parse()
                .map_or_else(|_| HeaderValue::Text(text.clone()), HeaderValue::Integer)
        })
}

impl Route {
    /// `streams` is how many stream routes come before this one.
    pub(crate) fn compile(
        config: &RouteConfig,
        name: &str,
        index: usize,
        streams: usize,
        environment: &mut Environment<'static>,
    ) -> Result<Self, String> {
        let mut compiler = Compiler {
            environment,
            route: name,
            columns: Vec::new(),
        };
        let (address, target) = address(config, streams, &mut compiler)?;
        let mut headers = Vec::new();
        for (header, value) in &config.headers {
            if headers::adds_routes(header)
                || header == headers::POSITION
                || header.len() > SHORT_TEXT_MAX
            {
                return Err(format!("the header {header:?} is reserved or too long"));
            }
            let value = match value {
                HeaderConfig::Text(source) => {
                    Header::Text(compiler.template(&format!("headers.{header}"), source)?)
                }
                HeaderConfig::Integer(integer) => Header::Fixed(HeaderValue::Integer(*integer)),
                HeaderConfig::Boolean(boolean) => Header::Fixed(HeaderValue::Boolean(*boolean)),
            };
            headers.push((header.as_str().into(), value));
        }
        let body = match (&config.body, config.format) {
            (Some(_), Some(_)) => return Err("it has both `body` and `format`".into()),
            (Some(source), None) => Body::Template(compiler.template("body", source)?),
            (None, Some(Format::CloudEvents)) => Body::CloudEvents,
            (None, None | Some(Format::Payload)) => Body::Payload,
        };
        let policy = RoutePolicy {
            name: name.into(),
            id: name.into(),
            index,
            sink: if matches!(address, Address::Stream(_)) {
                Sink::Stream
            } else {
                Sink::Amqp
            },
            ordering: config.ordering.unwrap_or_default(),
            unroutable: config.unroutable.unwrap_or_default(),
        };
        Ok(Self {
            policy: Arc::new(policy),
            target,
            continues: config.continues,
            when: config
                .when
                .as_deref()
                .map(|source| compiler.condition(source))
                .transpose()?,
            address,
            routing_key: config
                .routing_key
                .as_deref()
                .map(|source| compiler.template("routing_key", source))
                .transpose()?,
            properties: properties(config, &mut compiler)?,
            headers,
            body,
            columns: compiler.columns,
        })
    }

    pub(crate) fn is_conditional(&self) -> bool {
        self.when.is_some()
    }

    pub(crate) fn matches(&self, subject: &Subject<'_>) -> Result<bool, Failure> {
        self.when
            .as_ref()
            .map_or(Ok(true), |when| when.holds(subject.context()))
    }

    pub(crate) fn message(
        &self,
        subject: &Subject<'_>,
        environment: &Environment<'_>,
    ) -> Result<Message, Failure> {
        let render = |template: &Template| template.render(environment, || subject.context());
        let event = subject.event;
        let (body, content_type) = match &self.body {
            Body::Payload => (event.payload.clone(), event.content_type),
            Body::CloudEvents => (
                cloudevents::body(event, subject.cloudevents_source(), subject.position)?.into(),
                cloudevents::CONTENT_TYPE,
            ),
            Body::Template(template) => {
                let body = render(template)?.into_bytes();
                let content_type = crate::binding::media_type(&body);
                (body, content_type)
            }
        };
        let mut message = Message {
            destination: match &self.address {
                Address::Exchange(template) => Destination::Exchange(render(template)?),
                Address::Stream(number) => Destination::Stream(*number),
            },
            routing_key: self
                .routing_key
                .as_ref()
                .map_or_else(|| Ok(default_routing_key(event)), render)?,
            properties: Properties {
                message_id: event.id.clone(),
                app_id: subject.source.clone(),
                content_type: Text::from_static(content_type),
                kind: event.kind.clone(),
                correlation_id: event.correlation_id.clone(),
                timestamp: (event.created_at / 1_000_000).max(0) as u64,
                ..Properties::default()
            },
            headers: Vec::with_capacity(event.headers.len() + self.headers.len() + 3),
            body,
        };
        // The default exchange delivers to any queue by name, which a row must not get to choose.
        if matches!((&self.target, &message.destination), (Target::Templated(_), Destination::Exchange(name)) if name.is_empty())
        {
            return Err(Failure::new(Reason::Template, "`exchange` came out empty"));
        }
        message.headers.extend(
            event
                .headers
                .iter()
                .filter(|(name, _)| !headers::is_note(name))
                .cloned(),
        );
        let texts = [
            (postrider_event::KEY_HEADER, event.key.as_ref()),
            (headers::POSITION, Some(subject.position)),
            (headers::CAUSATION, event.causation_id.as_ref()),
            (headers::TRACEPARENT, event.traceparent.as_ref()),
            (headers::TRACESTATE, event.tracestate.as_ref()),
        ];
        for (name, text) in texts {
            if let Some(text) = text {
                message.set_header(Text::from_static(name), HeaderValue::Text(text.clone()));
            }
        }
        message.set_header(Text::from_static(headers::VERSION), version(event));
        for (name, header) in &self.headers {
            let value = match header {
                Header::Fixed(value) => value.clone(),
                Header::Text(template) => HeaderValue::Text(render(template)?),
            };
            message.set_header(name.clone(), value);
        }
        for (template, set) in &self.properties {
            let text = render(template)?;
            if !text.is_empty() {
                set(&mut message.properties, text)
                    .map_err(|problem| Failure::new(Reason::Template, problem))?;
            }
        }
        Ok(message)
    }
}

fn default_routing_key(event: &Event) -> Text {
    match (&event.aggregate, &event.kind) {
        (Some(aggregate), Some(kind)) => [&**aggregate, ".", kind].concat().into(),
        (Some(only), None) | (None, Some(only)) => only.clone(),
        (None, None) => Text::new(),
    }
}

fn address(
    config: &RouteConfig,
    streams: usize,
    compiler: &mut Compiler<'_>,
) -> Result<(Address, Target), String> {
    let declare = config.declare.unwrap_or(true);
    if config.super_stream.is_none() && config.partitions.is_some() || config.partitions == Some(0)
    {
        return Err("`partitions` needs `super_stream`, and must be at least 1".into());
    }
    let (name, partitions) = match (&config.exchange, &config.stream, &config.super_stream) {
        (exchange, None, None) => {
            let source = exchange.as_deref().unwrap_or(DEFAULT_EXCHANGE);
            let template = compiler.template("exchange", source)?;
            let target = match template {
                Template::Fixed(_) if source.len() > SHORT_TEXT_MAX => return Err("`exchange` is longer than 255 bytes".into()),
                Template::Fixed(_) => Target::Exchange(source.into(), declare.then(|| config.exchange_type.unwrap_or_default())),
                Template::Compiled(_) if config.declare == Some(true) || config.exchange_type.is_some() => {
                    return Err("an exchange whose name is a template is never declared, so it takes no `declare` or `exchange_type`".into());
                }
                Template::Compiled(_) => Target::Templated(source.into()),
            };
            return Ok((Address::Exchange(template), target));
        }
        (None, Some(stream), None) => (stream, None),
        (None, None, Some(stream)) => (stream, config.partitions.or(Some(DEFAULT_PARTITIONS))),
        _ => return Err("it has more than one of `exchange`, `stream` and `super_stream`; use a second route and `continue`".into()),
    };
    if name.is_empty() || name.len() > 200 || name.contains("{{") {
        return Err("a stream's name must be fixed text of 1 to 200 bytes".into());
    }
    if config.exchange_type.is_some() || config.unroutable.is_some() || config.ordering.is_some() {
        return Err("`exchange_type`, `unroutable` and `ordering` do not apply to streams".into());
    }
    Ok((
        Address::Stream(streams),
        Target::Stream {
            name: name.clone(),
            partitions,
            declare,
        },
    ))
}

fn properties(
    config: &RouteConfig,
    compiler: &mut Compiler<'_>,
) -> Result<Vec<(Template, SetProperty)>, String> {
    fn put<T>(property: &mut T, value: T) -> Result<(), &'static str> {
        *property = value;
        Ok(())
    }
    let given = &config.properties;
    let text = |value: &Option<HeaderConfig>| {
        value.as_ref().map(|value| match value {
            HeaderConfig::Text(source) => source.clone(),
            HeaderConfig::Integer(integer) => integer.to_string(),
            HeaderConfig::Boolean(boolean) => boolean.to_string(),
        })
    };
    let all: [(&str, Option<String>, SetProperty); 9] = [
        ("message_id", given.message_id.clone(), |p, text| {
            put(&mut p.message_id, text)
        }),
        ("app_id", given.app_id.clone(), |p, text| {
            put(&mut p.app_id, text)
        }),
        ("content_type", given.content_type.clone(), |p, text| {
            put(&mut p.content_type, text)
        }),
        (
            "content_encoding",
            given.content_encoding.clone(),
            |p, text| put(&mut p.content_encoding, Some(text)),
        ),
        ("type", given.kind.clone(), |p, text| {
            put(&mut p.kind, Some(text))
        }),
        ("correlation_id", given.correlation_id.clone(), |p, text| {
            put(&mut p.correlation_id, Some(text))
        }),
        ("reply_to", given.reply_to.clone(), |p, text| match &*text {
            "amq.rabbitmq.reply-to" => {
                Err("`reply_to` can't be amq.rabbitmq.reply-to, since the relay takes no replies")
            }
            _ => put(&mut p.reply_to, Some(text)),
        }),
        ("expiration", text(&given.expiration), |p, text| {
            let valid = text
                .parse()
                .ok()
                .filter(|&milliseconds| milliseconds <= LONGEST_EXPIRATION);
            put(
                &mut p.expiration,
                Some(valid.ok_or("`expiration` is not a number of milliseconds up to ten years")?),
            )
        }),
        ("priority", text(&given.priority), |p, text| {
            put(
                &mut p.priority,
                Some(
                    text.parse()
                        .map_err(|_| "`priority` is not a number from 0 to 255")?,
                ),
            )
        }),
    ];
    let mut compiled = Vec::new();
    for (name, source, set) in all {
        let Some(source) = source else { continue };
        let template = compiler.template(&format!("properties.{name}"), &source)?;
        if let Template::Fixed(text) = &template {
            set(&mut Properties::default(), text.clone())?;
        }
        compiled.push((template, set));
    }
    Ok(compiled)
}
