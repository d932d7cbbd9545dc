//! Records and dispatches for unit tests.

use std::sync::Arc;

use postrider_event::{
    BrokerId, BrokerName, Destination, Dispatch, KeyId, Message, Position, Record, Relation,
    RouteId, RoutePolicy, RouteTraits, Sink, Tuple,
};

use crate::routes::Routes;

pub(crate) fn record(position: Position) -> Arc<Record> {
    let relation = Relation {
        table: String::new(),
        source: String::new(),
        columns: Vec::new(),
        backfill: None,
    };
    let tuple = Tuple::from_values(&[Some("payload")]);
    Arc::new(Record {
        relation: Arc::new(relation),
        position,
        committed_at: 0,
        xid: None,
        tuple,
    })
}

pub(crate) fn broker(name: &str) -> BrokerId {
    name.parse::<BrokerName>().unwrap().id()
}

/// Routes that differ in nothing but their brokers.
pub(crate) fn twins_on(brokers: &[&str]) -> Routes {
    let twin = |(index, name): (usize, &&str)| {
        let sink = Sink::amqp(broker(name));
        let traits = RouteTraits {
            sink,
            messages: sink.broker.salt(),
            destination: Some(1),
        };
        Arc::new(RoutePolicy {
            name: (*name).into(),
            id: RouteId::new(name, traits),
            index,
            sink,
            ..RoutePolicy::default()
        })
    };
    let configured = brokers.iter().enumerate().map(twin).collect();
    Routes::new(configured, route(""), |_, _| true)
}

pub(crate) fn route(name: &str) -> Arc<RoutePolicy> {
    Arc::new(RoutePolicy {
        name: name.into(),
        id: name.into(),
        ..RoutePolicy::default()
    })
}

pub(crate) fn routes(names: &[&str], may_share: impl Fn(&str, &str) -> bool) -> Routes {
    let numbered = |(index, name): (usize, &&str)| {
        Arc::new(RoutePolicy {
            index,
            ..RoutePolicy::clone(&route(name))
        })
    };
    let configured = names.iter().enumerate().map(numbered).collect();
    Routes::new(configured, route(""), |a, b| may_share(&a.name, &b.name))
}

pub(crate) fn dispatch(route_name: &str, key: Option<KeyId>) -> Dispatch {
    let message = Message {
        destination: Destination::Exchange(route_name.into()),
        routing_key: Default::default(),
        properties: Default::default(),
        headers: Vec::new(),
        body: Default::default(),
    };
    Dispatch {
        route: route(route_name),
        key,
        message: Ok(Arc::new(message)),
    }
}
