//! A span for each message, from its publish until the broker's answer.

use std::sync::Arc;

use opentelemetry::{
    Context, KeyValue,
    propagation::{Extractor, TextMapPropagator},
    trace::{Span as _, SpanKind, Status, Tracer as _},
};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{SdkTracer, Span},
};
use postrider_delivery::Brokers;
use postrider_event::{
    Destination, HeaderValue, Message, Outcome, Publish, TRACEPARENT_HEADER, Text, Ticket,
};
use rustc_hash::FxHashMap;

pub(crate) struct Spans {
    tracer: SdkTracer,
    delivery: Arc<Brokers>,
    open: FxHashMap<Ticket, Span>,
}

struct Headers<'a>(&'a Message);

impl Extractor for Headers<'_> {
    fn get(&self, name: &str) -> Option<&str> {
        self.0.header(name)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.headers.iter().map(|(name, _)| &**name).collect()
    }
}

impl Spans {
    pub(crate) fn new(tracer: SdkTracer, delivery: Arc<Brokers>) -> Self {
        Self {
            tracer,
            delivery,
            open: FxHashMap::default(),
        }
    }

    /// Starts the message's span, and hands it on if it is sampled. A context that is not sampled
    /// stays as it is, and so does a message without one.
    pub(crate) fn start(&mut self, mut publish: Publish) -> Publish {
        let message = &*publish.message;
        let parent =
            TraceContextPropagator::new().extract_with_context(&Context::new(), &Headers(message));
        let mut span = self
            .tracer
            .span_builder("send")
            .with_kind(SpanKind::Producer)
            .start_with_context(&self.tracer, &parent);
        if !span.span_context().is_sampled() {
            return publish;
        }
        let destination = match &message.destination {
            Destination::Exchange(name) if name.is_empty() => "amq.default",
            Destination::Exchange(name) => name,
            Destination::Stream(number) => self.delivery.stream_name(publish.broker, *number),
        };
        span.update_name(format!("send {destination}"));
        let texts = [
            ("messaging.system", Some("rabbitmq")),
            ("messaging.operation.name", Some("send")),
            ("messaging.operation.type", Some("send")),
            ("messaging.destination.name", Some(destination)),
            (
                "messaging.rabbitmq.destination.routing_key",
                Some(&message.routing_key),
            ),
            ("messaging.message.id", Some(&message.properties.message_id)),
            (
                "messaging.message.conversation_id",
                message.properties.correlation_id.as_deref(),
            ),
        ];
        span.set_attributes(
            texts
                .into_iter()
                .filter_map(|(name, text)| Some(KeyValue::new(name, text?.to_owned()))),
        );
        span.set_attribute(KeyValue::new(
            "messaging.message.body.size",
            message.body.len() as i64,
        ));
        let context = span.span_context();
        let traceparent = format!(
            "00-{}-{}-{:02x}",
            context.trace_id(),
            context.span_id(),
            context.trace_flags()
        );
        Arc::make_mut(&mut publish.message).set_header(
            Text::from_static(TRACEPARENT_HEADER),
            HeaderValue::Text(traceparent.into()),
        );
        self.open.insert(publish.ticket, span);
        publish
    }

    pub(crate) fn end(&mut self, ticket: Ticket, outcome: &Outcome) {
        let Some(mut span) = self.open.remove(&ticket) else {
            return;
        };
        let error = match outcome {
            Outcome::Confirmed => return,
            Outcome::Nacked => "nack",
            Outcome::GivenBack => "not_sent",
            Outcome::Failed(failure) => failure.reason.name(),
        };
        span.set_attribute(KeyValue::new("error.type", error));
        span.set_status(Status::error(error));
    }

    /// Ends the spans of messages whose answers will never be heard.
    pub(crate) fn abandon(&mut self) {
        self.open
            .drain()
            .for_each(|(_, mut span)| span.set_status(Status::error("the relay stopped leading")));
    }
}
