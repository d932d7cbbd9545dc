//! What the relay learns from each broker's management API: which routes are apart, and what can't refuse.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::Duration,
};

use futures_util::future::{FutureExt, LocalBoxFuture, join_all, select_all};
use postrider_delivery::Settings;
use postrider_engine::{BrokerReading, Routes};
use postrider_event::{BrokerId, Message, Protocol, Result, RoutePolicy, Sink, SinkState};
use postrider_management::{Address, Management, Topology};
use postrider_routing::{Router, Target};
use tokio::time::Instant;

use crate::config::RelayConfig;

/// How long a new leader waits for its first reading. It regroups later if that comes too late.
const FIRST_READING_LIMIT: Duration = Duration::from_secs(2);
/// The same with several brokers, where a silent one would keep the others waiting.
const SHARED_FIRST_READING_LIMIT: Duration = Duration::from_millis(500);
const INTERVAL: Duration = Duration::from_secs(2);
/// Routes count as apart for this long after the last reading that showed it.
const READING_LASTS: Duration = Duration::from_secs(10);

struct Reading(Arc<Topology>);

impl BrokerReading for Reading {
    fn cannot_refuse(&self, message: &Message) -> bool {
        self.0.cannot_refuse(message)
    }
}

/// What came of a reading for a burst.
pub(crate) struct Answer {
    pub broker: BrokerId,
    /// None if the broker could not be read.
    pub reading: Option<Arc<dyn BrokerReading>>,
}

/// A broker that has a management API.
struct Readable<'a> {
    settings: &'a Settings,
    management: Management,
    is_down: Cell<bool>,
    /// Its routes as the last reading grouped them, and when it was made.
    last: RefCell<Option<(Routes, Instant)>>,
}

impl Readable<'_> {
    async fn regroup(&self, router: &Router) -> Result<()> {
        let topology = self.management.read().await?;
        self.last
            .replace(Some((group(router, &topology), Instant::now())));
        Ok(())
    }

    fn has_current_reading(&self) -> bool {
        let last = self.last.borrow();
        last.as_ref()
            .is_some_and(|(_, read_at)| read_at.elapsed() < READING_LASTS)
    }

    /// For two of its own routes.
    fn may_share(&self, a: &RoutePolicy, b: &RoutePolicy) -> bool {
        let last = self.last.borrow();
        let current = last.as_ref().filter(|_| self.has_current_reading());
        current.is_none_or(|(routes, _)| routes.are_grouped(a, b))
    }
}

pub(crate) struct BrokerView<'a> {
    config: &'a RelayConfig,
    brokers: BTreeMap<BrokerId, Readable<'a>>,
}

impl<'a> BrokerView<'a> {
    pub(crate) fn new(config: &'a RelayConfig) -> Result<Self> {
        let mut brokers = BTreeMap::new();
        for settings in config.delivery.in_use() {
            if let Some(management) = Management::of(settings)? {
                let readable = Readable {
                    settings,
                    management,
                    is_down: Cell::new(false),
                    last: RefCell::default(),
                };
                brokers.insert(settings.name.id(), readable);
            }
        }
        Ok(Self { config, brokers })
    }

    pub(crate) fn readable(&self) -> Vec<BrokerId> {
        self.brokers.keys().copied().collect()
    }

    /// Makes a reading for a burst, of a broker that is readable.
    pub(crate) fn read(&self, broker: BrokerId) -> LocalBoxFuture<'static, Answer> {
        let management = self.brokers[&broker].management.clone();
        let read = async move {
            let reading = match management.read().await {
                Ok(topology) => Some(Arc::new(Reading(topology)) as _),
                Err(fault) => {
                    tracing::debug!("a busy key waits for each confirm: {fault}");
                    None
                }
            };
            Answer { broker, reading }
        };
        read.boxed_local()
    }

    /// An API must prove itself anew once the publishing connection is lost, since the next may lead to
    /// another broker.
    pub(crate) fn handle_sink_state(&self, sink: Sink, state: &SinkState) {
        let broker = self.brokers.get(&sink.broker);
        let Some(broker) = broker.filter(|_| sink.protocol == Protocol::Amqp) else {
            return;
        };
        broker.is_down.set(matches!(state, SinkState::Down(_)));
        if broker.is_down.get() {
            let management = broker.management.clone();
            tokio::spawn(async move { management.disconnect().await });
        }
    }

    /// The brokers whose bindings could set any routes apart.
    fn useful(&self) -> impl Iterator<Item = &Readable<'a>> {
        self.brokers.values().filter(|broker| {
            let sink = Sink::amqp(broker.settings.name.id());
            let routes = self.config.source.router.policies();
            let undecided = routes.filter(|route| route.sink == sink && !route.is_independent);
            undecided.count() > 1
        })
    }

    /// The routes for a new term.
    pub(crate) async fn routes(&self) -> Routes {
        let router = &self.config.source.router;
        let limit = match self.config.delivery.in_use().count() {
            1 => FIRST_READING_LIMIT,
            _ => SHARED_FIRST_READING_LIMIT,
        };
        let unread = self.useful().filter(|broker| !broker.has_current_reading());
        let readings = join_all(unread.map(|broker| broker.regroup(router)));
        let _ = tokio::time::timeout(limit, readings).await;
        grouped(router, |a, b| {
            let broker = self.brokers.get(&a.sink.broker);
            broker.is_none_or(|broker| broker.may_share(a, b))
        })
    }

    /// Resolves once the routes should be grouped otherwise than they are `in_use`.
    pub(crate) async fn regrouping(&self, in_use: &Routes) {
        let watches = self
            .useful()
            .map(|broker| self.regrouping_of(broker, in_use).boxed_local());
        select_all(watches.chain([std::future::pending().boxed_local()])).await;
    }

    async fn regrouping_of(&self, broker: &Readable<'_>, in_use: &Routes) {
        let router = &self.config.source.router;
        let settings = broker.settings;
        loop {
            tokio::time::sleep(INTERVAL).await;
            let failure = broker.regroup(router).await.err();
            let wanted = grouped(router, |a, b| {
                if a.sink.broker == settings.name.id() {
                    broker.may_share(a, b)
                } else {
                    in_use.are_grouped(a, b)
                }
            });
            // While the broker is down nothing is sent to it, and it will most likely return as it was.
            if wanted == *in_use || broker.is_down.get() {
                continue;
            }
            match failure {
                Some(fault) => tracing::warn!(
                    "routes wait for each other again: {}",
                    settings.blame(fault)
                ),
                None => {
                    tracing::info!(groups = ?wanted.group_names(), "the bindings put routes in other groups")
                }
            }
            return;
        }
    }
}

fn grouped(router: &Router, may_share: impl Fn(&RoutePolicy, &RoutePolicy) -> bool) -> Routes {
    let configured = router.policies().cloned().collect();
    Routes::new(configured, router.unmatched().clone(), may_share)
}

/// Only the groups of the routes to the topology's own broker mean anything.
fn group(router: &Router, topology: &Topology) -> Routes {
    let targets: Vec<&Target> = router.routes().map(|(_, target)| target).collect();
    let address = |route: &RoutePolicy| Address {
        exchange: match targets[route.index] {
            Target::Exchange(name, _) => Some(name),
            Target::Templated(_) | Target::Stream { .. } => None,
        },
        routing_key: router.fixed_routing_key(route),
    };
    grouped(router, |a, b| {
        a.sink.protocol != Protocol::Amqp || topology.may_share_queue(address(a), address(b))
    })
}
