//! What the relay learns from the broker's management API: which routes are apart, and what can't refuse.

use std::{cell::RefCell, sync::Arc, time::Duration};

use futures_util::future::{FutureExt, LocalBoxFuture};
use postrider_engine::{BrokerReading, Routes};
use postrider_event::{Message, Result, RoutePolicy, Sink};
use postrider_management::{Address, Management, Topology};
use postrider_routing::{Router, Target};
use tokio::time::Instant;

use crate::{
    config::RelayConfig,
    status::{State, StatusBoard},
};

/// How long a new leader waits for its first reading. It regroups later if that comes too late.
const FIRST_READING_LIMIT: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_secs(2);
/// Routes count as apart for this long after the last reading that showed it.
const READING_LASTS: Duration = Duration::from_secs(10);

struct Reading(Arc<Topology>);

impl BrokerReading for Reading {
    fn cannot_refuse(&self, message: &Message) -> bool {
        self.0.cannot_refuse(message)
    }
}

pub(crate) struct BrokerView<'a> {
    config: &'a RelayConfig,
    management: Option<Management>,
    /// The routes as the last reading grouped them, and when it was made.
    last: RefCell<Option<(Routes, Instant)>>,
}

impl<'a> BrokerView<'a> {
    pub(crate) fn new(config: &'a RelayConfig) -> Result<Self> {
        Ok(Self {
            config,
            management: Management::of(&config.delivery)?,
            last: RefCell::default(),
        })
    }

    pub(crate) fn is_possible(&self) -> bool {
        self.management.is_some()
    }

    /// Makes a reading for a burst.
    pub(crate) fn read(&self) -> LocalBoxFuture<'static, Option<Arc<dyn BrokerReading>>> {
        let management = self.management.clone();
        let read = async move {
            match management?.read().await {
                Ok(topology) => Some(Arc::new(Reading(topology)) as _),
                Err(fault) => {
                    tracing::debug!("a busy key waits for each confirm: {fault}");
                    None
                }
            }
        };
        read.boxed_local()
    }

    /// For when the publishing connection is lost, since the next may lead to another broker.
    pub(crate) fn distrust(&self) {
        if let Some(management) = self.management.clone() {
            tokio::spawn(async move { management.disconnect().await });
        }
    }

    /// The API, if its bindings could set any routes apart.
    fn useful_management(&self) -> Option<&Management> {
        let is_undecided =
            |route: &&Arc<RoutePolicy>| route.sink == Sink::Amqp && !route.is_independent;
        let undecided = self
            .config
            .source
            .router
            .policies()
            .filter(is_undecided)
            .count();
        self.management.as_ref().filter(|_| undecided > 1)
    }

    async fn regroup(&self, management: &Management) -> Result<()> {
        let topology = management.read().await?;
        let routes = group(&self.config.source.router, &topology);
        self.last.replace(Some((routes, Instant::now())));
        Ok(())
    }

    fn current(&self) -> Option<Routes> {
        let last = self.last.borrow();
        let (routes, read_at) = last.as_ref()?;
        (read_at.elapsed() < READING_LASTS).then(|| routes.clone())
    }

    /// The routes for a new term.
    pub(crate) async fn routes(&self) -> Routes {
        if let Some(management) = self.useful_management()
            && self.current().is_none()
        {
            let _ = tokio::time::timeout(FIRST_READING_LIMIT, self.regroup(management)).await;
        }
        self.current().unwrap_or_else(|| self.config.routes())
    }

    /// Resolves once the routes should be grouped otherwise than they are `in_use`.
    pub(crate) async fn regrouping(&self, in_use: &Routes, board: &StatusBoard) {
        let Some(management) = self.useful_management() else {
            return std::future::pending().await;
        };
        loop {
            tokio::time::sleep(INTERVAL).await;
            let failure = self.regroup(management).await.err();
            let wanted = self.current().unwrap_or_else(|| self.config.routes());
            // While the broker is down nothing is sent, and it will most likely return as it was.
            if wanted == *in_use || board.read().state == State::Reconnecting {
                continue;
            }
            match failure {
                Some(fault) => tracing::warn!("routes wait for each other again: {fault}"),
                None => {
                    tracing::info!(groups = ?wanted.group_names(), "the bindings put routes in other groups")
                }
            }
            return;
        }
    }
}

fn group(router: &Router, topology: &Topology) -> Routes {
    let targets: Vec<&Target> = router.routes().map(|(_, target)| target).collect();
    let address = |route: &RoutePolicy| Address {
        exchange: match targets[route.index] {
            Target::Exchange(name, _) => Some(name),
            Target::Templated(_) | Target::Stream { .. } => None,
        },
        routing_key: router.fixed_routing_key(route),
    };
    let may_share = |a: &RoutePolicy, b: &RoutePolicy| {
        a.sink != Sink::Amqp || topology.may_share_queue(address(a), address(b))
    };
    let configured = router.policies().cloned().collect();
    Routes::new(configured, router.unmatched().clone(), may_share)
}
