//! The queues that are shown: each `[[queue]]`, and each one that the routes lead to.

use std::collections::BTreeMap;

use postrider_delivery::{Names, QueueConfig, QueueDepth, QueueType, Settings};
use postrider_management::{Address, Queue, QueueKind, Topology};
use postrider_routing::{Router, Target};
use serde::Serialize;

/// Each queue adds series to the metrics, so their number on one broker is limited.
const MAX_QUEUES: usize = 1000;

/// What a queue's depth means.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Role {
    /// Its messages wait for a consumer.
    #[default]
    Main,
    /// It holds what the consumers of a `[[queue]]` rejected.
    DeadLetter,
    /// It keeps messages after they are read, so its depth is no backlog.
    Stream,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Main => "main",
            Self::DeadLetter => "dead_letter",
            Self::Stream => "stream",
        }
    }
}

/// What can't be measured now is absent, never stale or zero.
#[derive(Clone, Debug, Default, Serialize)]
pub(super) struct WatchedQueue {
    pub name: String,
    /// The name of its broker, if the config has several.
    pub broker: Option<String>,
    pub role: Role,
    /// Whether the config names it.
    pub listed: bool,
    /// The routes that may lead to it.
    pub routes: Vec<String>,
    /// Whether the broker says that it is down.
    pub down: bool,
    pub messages: Option<u64>,
    pub bytes: Option<u64>,
    pub consumers: Option<u64>,
    /// The limits at which it refuses messages.
    pub max_length: Option<u64>,
    pub max_bytes: Option<u64>,
    /// Whether AMQP can add to what the management API says.
    #[serde(skip)]
    pub wants_amqp: bool,
}

impl WatchedQueue {
    /// How much of its nearer limit it has used. It is NaN if it has a limit and is not measured.
    pub(super) fn fill(&self) -> Option<f64> {
        let share = |used: Option<u64>, limit: Option<u64>| match (used, limit?) {
            (None, _) => Some(f64::NAN),
            (Some(_), 0) => Some(1.0),
            (Some(used), limit) => Some(used as f64 / limit as f64),
        };
        let shares = [
            share(self.messages, self.max_length),
            share(self.bytes, self.max_bytes),
        ];
        shares.into_iter().flatten().reduce(f64::max)
    }

    /// Takes the answer to a passive declare, which is newer than the API's statistics.
    pub(super) fn add_amqp_depth(&mut self, depth: QueueDepth) {
        // AMQP answers with zeros for a quorum queue that is down.
        if self.down {
            return;
        }
        self.messages = Some(depth.messages.into());
        // And it counts no consumers of a stream.
        if self.role != Role::Stream {
            self.consumers = Some(depth.consumers.into());
        }
    }

    /// For when the API fails. The queue stays, so that its series show NaN and do not vanish.
    pub(super) fn forget_api_figures(&mut self) {
        self.down = false;
        self.messages = None;
        self.bytes = None;
        self.consumers = None;
        self.wants_amqp = self.listed;
    }

    fn listed(name: String, role: Role) -> Self {
        Self {
            name,
            role,
            listed: true,
            wants_amqp: true,
            ..Self::default()
        }
    }

    /// An existing queue keeps its own settings, so the API's word replaces this.
    fn as_configured(queue: &QueueConfig) -> Self {
        if queue.kind == QueueType::Stream {
            return Self::listed(queue.name.clone(), Role::Stream);
        }
        let arguments = queue.declared_arguments();
        let refuses = queue.is_declared() && arguments["x-overflow"] != "drop-head";
        let max_length = arguments
            .get("x-max-length")
            .and_then(|limit| limit.as_u64());
        Self {
            max_length: max_length.filter(|_| refuses),
            ..Self::listed(queue.name.clone(), Role::Main)
        }
    }

    fn add_api_figures(&mut self, queue: &Queue) {
        if queue.kind == QueueKind::Stream {
            self.role = Role::Stream;
        } else if self.role == Role::Stream {
            self.role = Role::Main;
        }
        self.max_length = queue.max_length;
        self.max_bytes = queue.max_bytes;
        self.down = !queue.is_running;
        if queue.is_running {
            self.messages = queue.depth;
            self.bytes = queue.bytes;
            self.consumers = queue.consumers;
        }
        // The API lacks consumers where the broker collects no statistics.
        let is_incomplete = queue.consumers.is_none() && !queue.is_exclusive;
        self.wants_amqp = queue.is_running && (self.listed || is_incomplete);
    }
}

/// One broker's queues, with what the config and a reading of the API say of them.
pub(super) fn watched(
    settings: &Settings,
    router: &Router,
    topology: Option<&Topology>,
) -> Vec<WatchedQueue> {
    let mut queues = BTreeMap::new();
    for queue in &settings.queues {
        queues.insert(queue.name.clone(), WatchedQueue::as_configured(queue));
        if let Some(name) = queue.dead_letter_queue() {
            queues.insert(name.clone(), WatchedQueue::listed(name, Role::DeadLetter));
        }
    }
    for (route, target) in router
        .routes()
        .filter(|(route, _)| route.sink.broker == settings.name.id())
    {
        let exchanges = match target {
            Target::Exchange(name, _) => Names::Exactly(name.clone()),
            Target::Templated(template) => Names::of_template(template),
            Target::Stream { .. } => continue,
        };
        let routing_key = router.fixed_routing_key(route);
        let reached = match topology {
            Some(topology) => reached_on_broker(topology, &exchanges, routing_key),
            None => reached_in_config(settings, &exchanges),
        };
        for Reached {
            queue: name,
            is_by_route,
        } in reached
        {
            let queue = queues
                .entry(name.to_owned())
                .or_insert_with(|| WatchedQueue {
                    name: name.to_owned(),
                    ..WatchedQueue::default()
                });
            if is_by_route && queue.routes.last() != Some(&route.name) {
                queue.routes.push(route.name.clone());
            }
        }
    }
    let mut queues: Vec<_> = queues.into_values().collect();
    for queue in &mut queues {
        queue.broker = settings.label().map(str::to_owned);
        if let Some(figures) = topology.and_then(|topology| topology.queue(&queue.name)) {
            queue.add_api_figures(figures);
        }
    }
    keep_most_telling(&mut queues);
    queues
}

/// A queue that is bound to a route's exchange.
struct Reached<'a> {
    queue: &'a str,
    /// Whether the route's own routing key can match.
    is_by_route: bool,
}

fn reached_on_broker<'a>(
    topology: &'a Topology,
    exchanges: &Names,
    routing_key: Option<&str>,
) -> Vec<Reached<'a>> {
    let mut reached = Vec::new();
    for exchange in topology.exchanges().filter(|name| exchanges.contains(name)) {
        let address = Address {
            exchange: Some(exchange),
            routing_key,
        };
        let reach = |is_by_route| move |queue| Reached { queue, is_by_route };
        reached.extend(
            topology
                .bound_queues(exchange)
                .into_iter()
                .map(reach(false)),
        );
        reached.extend(topology.queues_of(address).into_iter().map(reach(true)));
    }
    reached
}

fn reached_in_config<'a>(settings: &'a Settings, exchanges: &Names) -> Vec<Reached<'a>> {
    let mut reached = Vec::new();
    for queue in &settings.queues {
        let mut bindings = queue.bindings.iter();
        if bindings.any(|binding| exchanges.contains(&binding.exchange)) {
            reached.push(Reached {
                queue: &queue.name,
                is_by_route: true,
            });
        }
    }
    reached
}

fn keep_most_telling(queues: &mut Vec<WatchedQueue>) {
    if queues.len() <= MAX_QUEUES {
        return;
    }
    queues.sort_by_cached_key(|queue| {
        let percent_full = (queue.fill().unwrap_or_default() * 100.0) as u64;
        std::cmp::Reverse((queue.listed, queue.down, percent_full, queue.messages))
    });
    queues.truncate(MAX_QUEUES);
    queues.sort_by(|first, second| first.name.cmp(&second.name));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_too_many_queues_the_listed_the_full_and_the_deep_ones_stay() {
        let queue = |number: u64| WatchedQueue {
            name: format!("{number:04}"),
            messages: Some(number),
            listed: number == 0,
            max_length: (number == 1).then_some(1),
            ..WatchedQueue::default()
        };
        let mut queues = (0..MAX_QUEUES as u64 + 2).map(queue).collect();
        keep_most_telling(&mut queues);
        let first: Vec<_> = queues[..3].iter().map(|queue| &queue.name).collect();
        assert_eq!(first, ["0000", "0001", "0004"]);
        assert_eq!(queues.len(), MAX_QUEUES);
    }
}
