//! One event as lines that are safe for a terminal.

use std::sync::Arc;

use postrider_delivery::Brokers;
use postrider_event::{Destination, Dispatch, EventLabels, Record};
use serde_json::json;

use crate::{
    output::{self, Format},
    rows,
};

/// An event, with the messages that the filters allow.
pub(super) struct Sighting {
    pub record: Arc<Record>,
    pub labels: EventLabels,
    /// In microseconds since 1970.
    pub deliver_at: Option<i64>,
    pub dispatches: Vec<Dispatch>,
}

impl Sighting {
    pub(super) fn to_lines(&self, format: Format, delivery: &Brokers) -> String {
        match format {
            Format::Json => output::to_json(&self.to_json(delivery)) + "\n",
            Format::Text => {
                let mut lines = vec![self.heading()];
                lines.extend(
                    self.dispatches
                        .iter()
                        .map(|dispatch| describe(dispatch, delivery)),
                );
                lines
                    .iter()
                    .map(|line| output::inert(line) + "\n")
                    .collect()
            }
        }
    }

    fn to_json(&self, delivery: &Brokers) -> serde_json::Value {
        let message = |dispatch| rows::dispatch_json(dispatch, delivery);
        json!({
            "committed_at": in_words(self.record.committed_at),
            "deliver_at": self.deliver_at.map(in_words),
            "position": self.record.position.to_sortable(),
            "table": self.record.relation.table,
            "id": self.labels.id,
            "aggregate": self.labels.aggregate,
            "key": self.labels.key,
            "type": self.labels.kind,
            "messages": self.dispatches.iter().map(message).collect::<Vec<_>>(),
        })
    }

    fn heading(&self) -> String {
        let labels = &self.labels;
        let table = &self.record.relation.table;
        let mut line = format!(
            "{}  {table}  id={}",
            in_words(self.record.committed_at),
            labels.id
        );
        for (name, value) in [
            ("aggregate", &labels.aggregate),
            ("key", &labels.key),
            ("type", &labels.kind),
            ("deliver_at", &self.deliver_at.map(in_words)),
        ] {
            if let Some(value) = value {
                line += &format!("  {name}={value}");
            }
        }
        line
    }
}

fn in_words(microseconds: i64) -> String {
    let time = jiff::Timestamp::from_microsecond(microseconds).unwrap_or_default();
    format!("{time:.3}")
}

fn describe(dispatch: &Dispatch, delivery: &Brokers) -> String {
    let route = match &*dispatch.route.name {
        "" => "no route".into(),
        name => format!("route {name}"),
    };
    let message = match &dispatch.message {
        Ok(message) => message,
        Err(failure) => {
            let detail = output::abridged(&failure.detail);
            return format!(
                "  {route}: a dead letter ({}): {detail}",
                failure.reason.name()
            );
        }
    };
    let mut destination = match &message.destination {
        Destination::Exchange(name) => format!("exchange {:?}", &**name),
        Destination::Stream(number) => format!(
            "stream {:?}",
            delivery.stream_name(dispatch.route.sink.broker, *number)
        ),
    };
    if let Some(name) = delivery.label_of(&dispatch.route) {
        destination += &format!(" on broker {name:?}");
    }
    let body = match str::from_utf8(&message.body) {
        Ok(text) => output::abridged(text),
        Err(_) => format!("{} bytes, which --json prints", message.body.len()),
    };
    format!(
        "  {route}: {destination}, routing key {:?}: {body}",
        &*message.routing_key
    )
}
