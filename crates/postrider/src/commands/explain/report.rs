//! Joins what was found of an event with what today's routes and bindings make of it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use postrider_admin::operator;
use postrider_event::{
    BrokerId, Destination, Dispatch, KeyId, LetterId, Message, Position, Result, RouteId,
};
use postrider_management::{Certainty, Topology};
use postrider_postgres::Connection;
use postrider_relay::{Dispatcher, RelayConfig};
use serde::Serialize;

use super::{
    cases::{Case, Trace},
    search::Found,
    verdict::{Absence, Basis, State, Verdict},
};
use crate::output::{self, Fields};

#[derive(Serialize)]
pub(super) struct EventReport {
    table: String,
    id: String,
    aggregate: Option<String>,
    key: Option<String>,
    #[serde(rename = "type")]
    kind: Option<String>,
    position: Option<String>,
    messages: Vec<MessageReport>,
}

#[derive(Serialize)]
struct MessageReport {
    route: String,
    /// None if the config has only one.
    #[serde(skip_serializing_if = "Option::is_none")]
    broker: Option<String>,
    #[serde(flatten)]
    verdict: Verdict,
    /// None if today's config can't make the message.
    #[serde(flatten)]
    address: Option<Address>,
}

#[derive(Serialize)]
struct Address {
    #[serde(flatten)]
    target: Target,
    routing_key: String,
    /// None if the broker's bindings can't be seen.
    #[serde(flatten)]
    queues: Option<Queues>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Target {
    Exchange(String),
    Stream(String),
}

#[derive(Default, Serialize)]
struct Queues {
    queues: Vec<String>,
    /// They are behind an exchange whose choice can't be foreseen.
    possible_queues: Vec<String>,
    /// They are bound to the exchange, and don't take this message.
    other_queues: Vec<String>,
}

pub(super) struct Reporter<'a> {
    connection: &'a Connection,
    relay: &'a RelayConfig,
    topologies: &'a BTreeMap<BrokerId, Arc<Topology>>,
    slot_was_searched: bool,
    dispatcher: Dispatcher<'a>,
    /// The oldest letter of each key that has been asked about.
    holders: HashMap<KeyId, Option<LetterId>>,
}

/// The state of a route's message, if the trace shows that the relay has yet to make it.
fn before_routing(trace: &Trace, route: &RouteId) -> Option<Verdict> {
    match trace {
        Trace::Unread { settled_routes } if !settled_routes.contains(route) => {
            Some(Verdict::unread())
        }
        Trace::Scheduled {
            due_at,
            settled_routes,
        } if !settled_routes.contains(route) => Some(Verdict::scheduled(*due_at)),
        _ => None,
    }
}

impl<'a> Reporter<'a> {
    pub(super) fn new(
        connection: &'a Connection,
        relay: &'a RelayConfig,
        found: &Found,
        topologies: &'a BTreeMap<BrokerId, Arc<Topology>>,
    ) -> Self {
        Self {
            connection,
            relay,
            topologies,
            slot_was_searched: found.doubt.is_none(),
            dispatcher: Dispatcher::new(relay, &found.checkpoint),
            holders: HashMap::new(),
        }
    }

    pub(super) async fn describe(&mut self, case: &Case) -> Result<EventReport> {
        let mut messages = Vec::new();
        for trace in &case.traces {
            messages.extend(self.stored_messages(trace).await?);
        }
        let binding = self.dispatcher.binding(&case.record)?;
        let mut dispatches = Vec::new();
        self.dispatcher
            .dispatch(&binding, &case.record, &mut dispatches);
        let is_only_message = dispatches.len() == 1;
        dispatches.retain(|dispatch| {
            messages
                .iter()
                .all(|stored| stored.route != dispatch.route.name)
        });
        for dispatch in dispatches {
            let mut traces = case.traces.iter();
            let awaited = traces.find_map(|trace| before_routing(trace, &dispatch.route.id));
            let verdict = awaited.unwrap_or_else(|| {
                Verdict::absent(Absence {
                    row: case.row.as_ref(),
                    event_was_read: !case.traces.is_empty(),
                    slot_was_searched: self.slot_was_searched,
                    can_be_made: dispatch.message.is_ok(),
                    is_only_message,
                })
            });
            messages.push(self.message(&dispatch, None, verdict));
        }
        let labels = case.labels.clone();
        Ok(EventReport {
            table: case.record.relation.table.clone(),
            id: labels.id,
            aggregate: labels.aggregate,
            key: labels.key,
            kind: labels.kind,
            position: case.position.map(Position::to_sortable),
            messages,
        })
    }

    /// The messages that a letter or a spooled message stands for under today's routes.
    async fn stored_messages(&mut self, trace: &Trace) -> Result<Vec<MessageReport>> {
        let (record, route, other_routes) = match trace {
            Trace::Letter { stored, .. } => (
                Arc::new(stored.record.clone()),
                &stored.route,
                &stored.other_routes,
            ),
            Trace::Spooled { message, .. } => (
                message.record.clone(),
                &message.route,
                &message.other_routes,
            ),
            Trace::Scheduled { .. } | Trace::Unread { .. } => return Ok(Vec::new()),
        };
        let mut messages = Vec::new();
        for dispatch in self.dispatcher.replay(&record, route, other_routes) {
            let holder = self.holder(dispatch.key).await?;
            let verdict = match trace {
                Trace::Letter { entry, .. } => Verdict::letter(entry, holder),
                Trace::Spooled { cause, .. } => Verdict::spooled(*cause, holder),
                Trace::Scheduled { .. } | Trace::Unread { .. } => continue,
            };
            messages.push(self.message(&dispatch, Some(route), verdict));
        }
        Ok(messages)
    }

    async fn holder(&mut self, key: Option<KeyId>) -> Result<Option<LetterId>> {
        let Some(key) = key else { return Ok(None) };
        if !self.holders.contains_key(&key) {
            let first =
                operator::first_holding(self.connection, &self.relay.source.slot, key).await?;
            self.holders.insert(key, first);
        }
        Ok(self.holders[&key])
    }

    fn message(
        &self,
        dispatch: &Dispatch,
        stored_route: Option<&RouteId>,
        verdict: Verdict,
    ) -> MessageReport {
        let route = match (&*dispatch.route.name, stored_route) {
            ("", Some(stored)) => stored.name(),
            (name, _) => name,
        };
        MessageReport {
            route: route.into(),
            broker: self
                .relay
                .delivery
                .label_of(&dispatch.route)
                .map(str::to_owned),
            verdict,
            address: dispatch
                .message
                .as_ref()
                .ok()
                .map(|message| self.address(dispatch.route.sink.broker, message)),
        }
    }

    fn address(&self, broker: BrokerId, message: &Message) -> Address {
        let target = match &message.destination {
            Destination::Exchange(name) => Target::Exchange(name.to_string()),
            Destination::Stream(number) => {
                Target::Stream(self.relay.delivery.stream_name(broker, *number).into())
            }
        };
        Address {
            queues: match &target {
                Target::Exchange(name) => self.queues(broker, name, message),
                Target::Stream(_) => None,
            },
            target,
            routing_key: message.routing_key.to_string(),
        }
    }

    fn queues(&self, broker: BrokerId, exchange: &str, message: &Message) -> Option<Queues> {
        let topology = self.topologies.get(&broker)?;
        let bound = topology.bound_queues(exchange);
        // A reading is sure to cover only the exchanges that routes name.
        if bound.is_empty()
            && !self
                .relay
                .delivery
                .get(broker)?
                .exchanges
                .contains_key(exchange)
        {
            return None;
        }
        let taking = topology.queues_taking(message);
        let mut queues = Queues::default();
        for name in bound {
            let taken = taking.iter().find(|queue| queue.name == name);
            let list = match taken.map(|queue| queue.certainty) {
                Some(Certainty::Certain) => &mut queues.queues,
                Some(Certainty::Possible) => &mut queues.possible_queues,
                None => &mut queues.other_queues,
            };
            list.push(name.into());
        }
        Some(queues)
    }
}

pub(super) fn print(events: &[EventReport]) {
    for event in events {
        let mut heading = format!("Event {} of {}", event.id, event.table);
        for (name, value) in [
            ("aggregate", &event.aggregate),
            ("key", &event.key),
            ("type", &event.kind),
        ] {
            if let Some(value) = value {
                heading += &format!(", {name} {value}");
            }
        }
        output::line(heading);
        let mut fields = Fields::default();
        for message in &event.messages {
            add_message(&mut fields, message);
        }
        fields.print();
        output::line("");
    }
    if !events.is_empty() {
        output::line(
            "Routes, addresses and queues are worked out from today's config and bindings.",
        );
    }
}

fn add_message(fields: &mut Fields, message: &MessageReport) {
    let Verdict {
        state, basis, why, ..
    } = &message.verdict;
    let state = match state {
        State::Unread => "still to be read",
        State::Scheduled => "scheduled",
        State::Spooled => "spooled",
        State::DeadLetter => "a dead letter",
        State::Discarded => "discarded",
        State::Delivered => "delivered",
        State::Unknown => "unknown",
    };
    let basis = match basis {
        Basis::Record => "on record",
        Basis::Inferred => "inferred",
    };
    let route = match &*message.route {
        "" => "  No route".into(),
        name => format!("  Route {name}"),
    };
    fields.add(&route, format!("{state} ({basis}): {why}"));
    fields.add_if_any("    Broker", message.broker.clone());
    let Some(address) = &message.address else {
        return;
    };
    let target = match &address.target {
        Target::Exchange(name) => format!("exchange {name:?}"),
        Target::Stream(name) => format!("stream {name:?}"),
    };
    fields.add(
        "    Address",
        format!("{target}, routing key {:?}", address.routing_key),
    );
    let Some(queues) = &address.queues else {
        return;
    };
    let listed = |names: &[String]| (!names.is_empty()).then(|| names.join(", "));
    fields.add(
        "    Taken by",
        listed(&queues.queues).unwrap_or("no queue".into()),
    );
    fields.add_if_any("    Perhaps by", listed(&queues.possible_queues));
    fields.add_if_any("    Not by", listed(&queues.other_queues));
}
