//! The destinations of events, and the configs that a restart chooses among.

use std::sync::{Arc, LazyLock};

use fastrand::Rng;
use postrider_engine::Routes;
use postrider_event::{BrokerName, Ordering, Protocol, RouteId, RoutePolicy, Sink, Unroutable};
use postrider_routing::{PropertiesConfig, RouteConfig, Router};

/// The first half of the configs have only the default broker.
const CONFIG_COUNT: usize = 64;

static SECOND_BROKER: LazyLock<BrokerName> =
    LazyLock::new(|| "second".parse().expect("the name is valid"));

/// The sinks of both brokers.
pub(crate) fn all_sinks() -> [Sink; 4] {
    let second = SECOND_BROKER.id();
    [
        Sink::AMQP,
        Sink::STREAM,
        Sink::amqp(second),
        Sink::stream(second),
    ]
}

/// How many brokers a schedule's configs may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Brokers {
    One,
    /// A change of routes may move any of them to the other broker.
    UpToTwo,
}

/// Where a route sends events. It stays the same however the config changes, also on another broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Target {
    /// An exchange with the default settings.
    Orders,
    /// An exchange whose route has `unroutable = "hold"`.
    Ledger,
    /// An exchange whose route is pipelined.
    Clicks,
    /// A stream.
    Log,
    /// Another stream.
    Archive,
    /// An exchange that only some configs have, so that nothing is promised to it.
    Optional,
}

impl Target {
    pub(crate) const ALL: [Self; 6] = [
        Self::Orders,
        Self::Ledger,
        Self::Clicks,
        Self::Log,
        Self::Archive,
        Self::Optional,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Orders => "orders",
            Self::Ledger => "ledger",
            Self::Clicks => "clicks",
            Self::Log => "log",
            Self::Archive => "archive",
            Self::Optional => "optional",
        }
    }

    pub(crate) fn protocol(self) -> Protocol {
        match self {
            Self::Log | Self::Archive => Protocol::Stream,
            _ => Protocol::Amqp,
        }
    }

    pub(crate) fn is_stream(self) -> bool {
        self.protocol() == Protocol::Stream
    }

    /// The route has no name, which is the hardest case for recognising it later.
    fn route(self, is_edited: bool) -> RouteConfig {
        let name = Some(self.name().to_owned());
        RouteConfig {
            continues: true,
            exchange: name.clone().filter(|_| !self.is_stream()),
            stream: name.filter(|_| self.is_stream()),
            unroutable: (self == Self::Ledger).then_some(Unroutable::Hold),
            ordering: (self == Self::Clicks).then_some(Ordering::Pipelined),
            properties: PropertiesConfig {
                app_id: is_edited.then(|| "edited".into()),
                ..PropertiesConfig::default()
            },
            ..RouteConfig::default()
        }
    }
}

/// Routes with the ids that the real router gives them.
pub(crate) struct Config {
    /// Stands for the hash that is part of a stream producer's name.
    pub number: usize,
    pub routes: Vec<Arc<RoutePolicy>>,
    unmatched: Arc<RoutePolicy>,
    /// In the order of the routes.
    pub targets: Vec<Target>,
    /// Those that its routes use.
    pub sinks: Vec<Sink>,
}

static CONFIGS: LazyLock<Vec<Config>> =
    LazyLock::new(|| (0..CONFIG_COUNT).map(Config::new).collect());

impl Config {
    /// The routes come in any order, and some are edited.
    fn new(number: usize) -> Self {
        let mut random = Rng::with_seed(number as u64);
        let mut targets = Target::ALL.to_vec();
        targets.retain(|&target| target != Target::Optional || random.bool());
        random.shuffle(&mut targets);
        let mut written = Vec::new();
        for target in &targets {
            let mut route = target.route(random.u8(..4) == 0);
            if number >= CONFIG_COUNT / 2 && random.bool() {
                route.broker = SECOND_BROKER.clone();
            }
            written.push(route);
        }
        let router = Router::new(&written).expect("the routes are valid");
        let is_used = |sink: &Sink| router.policies().any(|route| route.sink == *sink);
        Self {
            sinks: all_sinks().into_iter().filter(is_used).collect(),
            number,
            routes: router.policies().cloned().collect(),
            unmatched: router.unmatched().clone(),
            targets,
        }
    }

    pub(crate) fn any(brokers: Brokers, random: &mut Rng) -> &'static Self {
        match brokers {
            Brokers::One => &CONFIGS[random.usize(..CONFIG_COUNT / 2)],
            Brokers::UpToTwo => &CONFIGS[random.usize(CONFIG_COUNT * 3 / 8..CONFIG_COUNT)],
        }
    }

    pub(crate) fn sink_of(&self, target: Target) -> Option<Sink> {
        Some(self.route_of(target)?.sink)
    }

    pub(crate) fn each_route(&self) -> impl Iterator<Item = (Target, &Arc<RoutePolicy>)> {
        self.targets.iter().copied().zip(&self.routes)
    }

    pub(crate) fn target_of(&self, id: &RouteId) -> Option<Target> {
        let (target, _) = self.each_route().find(|(_, route)| route.id == *id)?;
        Some(target)
    }

    /// Its routes, of which those may share a queue that the bindings of this number put together. As in
    /// the relay, bindings don't set a broker's streams apart.
    pub(crate) fn grouped(&self, bindings: u64) -> Routes {
        let side = |route: &RoutePolicy| {
            let target = self.targets[route.index] as u64;
            Rng::with_seed(bindings ^ target << 32).u64(..=bindings % 4)
        };
        Routes::new(self.routes.clone(), self.unmatched.clone(), |a, b| {
            a.sink.protocol == Protocol::Stream || side(a) == side(b)
        })
    }

    pub(crate) fn route_of(&self, wanted: Target) -> Option<&Arc<RoutePolicy>> {
        let (_, route) = self.each_route().find(|(target, _)| *target == wanted)?;
        Some(route)
    }

    pub(crate) fn id_of(&self, wanted: Target) -> &RouteId {
        let route = self.route_of(wanted);
        &route
            .expect("only a route of this config has sent anything")
            .id
    }
}
