//! The latest measurements. What can't be measured now is absent, never stale or zero.

use postrider_admin::Measurements;
use postrider_delivery::Settings;
use postrider_event::{BrokerId, Fault};
use postrider_routing::Router;

use super::queues::{self, WatchedQueue};

#[derive(Clone, Default)]
pub(super) struct Seen {
    pub server: Option<Measurements>,
    /// Why the database can't be measured.
    pub server_fault: Option<Fault>,
    /// Those that are in use.
    pub brokers: Vec<SeenBroker>,
}

impl Seen {
    pub(super) fn queues(&self) -> impl Iterator<Item = &WatchedQueue> {
        self.brokers.iter().flat_map(|broker| &broker.queues)
    }
}

#[derive(Clone, Default)]
pub(super) struct SeenBroker {
    pub id: BrokerId,
    /// Its name, if the config has several.
    pub label: Option<String>,
    pub queues: Vec<WatchedQueue>,
    pub management: ApiState,
}

impl SeenBroker {
    /// Before anything is measured.
    pub(super) fn as_configured(settings: &Settings, router: &Router) -> Self {
        Self {
            id: settings.name.id(),
            label: settings.label().map(str::to_owned),
            queues: queues::watched(settings, router, None),
            management: ApiState::NotConfigured,
        }
    }
}

/// How the management API answers.
#[derive(Clone, Default, PartialEq, Eq)]
pub(super) enum ApiState {
    #[default]
    NotConfigured,
    NotReadYet,
    Up,
    Failing(Fault),
}

impl ApiState {
    /// From the worst to the best.
    const NAMES: [&str; 4] = ["failing", "starting", "not_configured", "up"];

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::NotConfigured => "not_configured",
            Self::NotReadYet => "starting",
            Self::Up => "up",
            Self::Failing(_) => "failing",
        }
    }

    /// The name of the worst state among these brokers.
    pub(super) fn worst(brokers: &[SeenBroker]) -> Option<&'static str> {
        let is_there = |name: &&str| {
            brokers
                .iter()
                .any(|broker| broker.management.name() == *name)
        };
        Self::NAMES.into_iter().find(is_there)
    }
}
