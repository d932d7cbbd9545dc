//! Whom a backfill's flags name, and what they get of each row.

use std::sync::Arc;

use postrider_delivery::{Broker, QueueConfig, Settings};
use postrider_engine::Routes;
use postrider_event::{
    Audience, BrokerId, BrokerName, Dispatch, Fault, FaultKind, Message, Record, Relation, Result,
    RoutePolicy, Sink,
};
use postrider_management::{Management, Topology};
use postrider_routing::Binding;

use crate::{
    audience,
    config::RelayConfig,
    dispatcher::{Age, Dispatcher},
};

/// Where the bindings of the audience's queue are known from.
enum Bindings<'a> {
    Broker(Arc<Topology>),
    Config(&'a Settings, &'a QueueConfig),
}

/// A relation of the copied rows, and what follows from it.
struct Shape {
    copied: Arc<Relation>,
    with_audience: Arc<Relation>,
    binding: Arc<Binding>,
}

pub(crate) struct Recipients<'a> {
    config: &'a RelayConfig,
    routes: Routes,
    pub audience: Audience,
    bindings: Option<Bindings<'a>>,
    last_shape: Option<Shape>,
}

impl<'a> Recipients<'a> {
    /// It fails if a route or the queue does not exist.
    pub(super) async fn find(
        config: &'a RelayConfig,
        route_names: &[String],
        queue: Option<&str>,
        chosen_broker: Option<&BrokerName>,
    ) -> Result<Self> {
        let routes = config.routes();
        let mut named = Vec::new();
        for name in route_names {
            named.push(route_named(&routes, name)?.clone());
        }
        let mut bindings = None;
        let mut broker = BrokerName::default();
        if let Some(queue) = queue {
            let settings = config.delivery.of_queue(queue, chosen_broker)?;
            broker = settings.name.clone();
            let is_amqp = |route: &Arc<RoutePolicy>| route.sink == Sink::amqp(broker.id());
            if !routes.configured.iter().any(is_amqp) || !named.iter().all(is_amqp) {
                let what =
                    "--queue takes only the messages of routes to an exchange of its own broker";
                let fix = "To fill a stream, name its route with --route alone.";
                return Err(settings.blame(Fault::new(FaultKind::Refused, what).with_fix(fix)));
            }
            bindings = bindings_of(settings, queue)
                .await
                .map_err(|fault| settings.blame(fault))?;
        }
        Ok(Self {
            config,
            routes,
            audience: Audience {
                routes: named.iter().map(|route| route.id.clone()).collect(),
                queue: queue.map(str::to_owned),
                broker,
            },
            bindings,
            last_shape: None,
        })
    }

    /// Whether any of them is on this broker.
    pub(super) fn are_on(&self, broker: BrokerId) -> bool {
        let Audience { routes, queue, .. } = &self.audience;
        match queue {
            Some(_) => broker == self.audience.broker.id(),
            None => routes.is_empty() || routes.iter().any(|route| route.sink().broker == broker),
        }
    }

    /// Fills the empty `dispatches` with what they get of a row, which may be nothing. Returns the row as its
    /// dead letters must remember it.
    pub(crate) fn dispatch(
        &mut self,
        dispatcher: &mut Dispatcher<'_>,
        mut record: Record,
        dispatches: &mut Vec<Dispatch>,
    ) -> Result<Arc<Record>> {
        let shape = match self.last_shape.take() {
            Some(last) if Arc::ptr_eq(&last.copied, &record.relation) => last,
            // The table's columns may have changed since the copy was made.
            _ => Shape {
                binding: dispatcher.bind(&record.relation, record.position.lsn, Age::Backlog)?,
                with_audience: with_audience(&record.relation, self.audience.clone()),
                copied: record.relation.clone(),
            },
        };
        record.relation = shape.with_audience.clone();
        let mut record = Arc::new(record);
        dispatcher.dispatch(&shape.binding, &record, dispatches);
        self.last_shape = Some(shape);

        audience::select(&self.audience, &self.routes, dispatches);
        let selected = dispatches.len();
        dispatches.retain(|dispatch| match &dispatch.message {
            Ok(message) => self.is_bound(message),
            Err(_) => true,
        });
        // A replay does not look at bindings, so it is told which routes they have left.
        if (1..selected).contains(&dispatches.len()) {
            let routes = dispatches.iter().map(|dispatch| dispatch.route.id.clone());
            let audience = Audience {
                routes: routes.collect(),
                ..self.audience.clone()
            };
            Arc::make_mut(&mut record).relation = with_audience(&record.relation, audience);
        }
        audience::address(&self.audience, dispatches);
        self.config.delivery.judge(dispatches);
        Ok(record)
    }

    /// For the row that was last dispatched.
    pub(crate) fn deliver_at(&self, record: &Record) -> Option<i64> {
        self.last_shape.as_ref()?.binding.deliver_at(record)
    }

    fn is_bound(&self, message: &Message) -> bool {
        match &self.bindings {
            None => true,
            Some(Bindings::Config(settings, queue)) => settings.binds(queue, message),
            Some(Bindings::Broker(topology)) => {
                let mut taking = topology.queues_taking(message).into_iter();
                taking.any(|queue| Some(queue.name) == self.audience.queue.as_deref())
            }
        }
    }
}

fn with_audience(relation: &Relation, audience: Audience) -> Arc<Relation> {
    Arc::new(Relation {
        backfill: Some(audience),
        ..relation.clone()
    })
}

fn route_named<'r>(routes: &'r Routes, name: &str) -> Result<&'r Arc<RoutePolicy>> {
    let all = &routes.configured;
    all.iter().find(|route| route.name == name).ok_or_else(|| {
        let names: Vec<&str> = all.iter().map(|route| &*route.name).collect();
        Fault::new(FaultKind::Refused, format!("there is no route {name:?}"))
            .with_fix(format!("The routes are: {}.", names.join(", ")))
    })
}

/// None if the queue has no binding that can be seen. It fails unless the queue exists or will be declared.
async fn bindings_of<'a>(settings: &'a Settings, name: &str) -> Result<Option<Bindings<'a>>> {
    let configured = settings.queues.iter().find(|queue| queue.name == name);
    if !configured.is_some_and(QueueConfig::is_declared) {
        let broker = Broker::connect(&settings.nodes).await?;
        let exists = broker.has_queue(name).await;
        broker.close().await;
        if !exists? {
            let what = format!("queue {name:?} does not exist");
            let fix = "Create it, or list it as a [[queue]].";
            return Err(Fault::new(FaultKind::Refused, what).with_fix(fix));
        }
    }
    if let Some(management) = Management::of(settings)? {
        let topology = management.read().await;
        management.disconnect().await;
        let topology = topology?;
        let leads_there = |exchange| topology.bound_queues(exchange).contains(&name);
        if topology.exchanges().any(leads_there) {
            return Ok(Some(Bindings::Broker(topology)));
        }
    }
    let bound = configured.filter(|queue| !queue.bindings.is_empty());
    if bound.is_none() {
        tracing::warn!(
            queue = name,
            "neither a [[queue]] nor `management_url` shows bindings of the queue, so it gets every selected message"
        );
    }
    Ok(bound.map(|queue| Bindings::Config(settings, queue)))
}
