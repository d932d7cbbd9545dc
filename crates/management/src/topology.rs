//! Where messages go, worked out from one reading. Doubt always counts as "may".

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use postrider_event::{Destination, Message};

use crate::{
    answers::{Answers, Binding, DestinationType},
    binding::{Certainty, ExchangeKind, Known},
    policies::Policies,
    queue::Queue,
};

/// The exchanges that the routes lead to, with their bindings and queues, at one moment.
#[derive(Default)]
pub struct Topology {
    exchanges: BTreeMap<String, Exchange>,
    queues: BTreeMap<String, Queue>,
}

struct Exchange {
    kind: ExchangeKind,
    /// Where a message goes that no binding matches.
    alternate: Option<String>,
    bindings: Vec<Binding>,
}

/// What the config alone says of where a route publishes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Address<'a> {
    /// The exchange, unless a template makes it from each event.
    pub exchange: Option<&'a str>,
    /// The routing key, if it is the same for every event.
    pub routing_key: Option<&'a str>,
}

/// A queue that a message gets to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TakingQueue<'a> {
    /// Its name.
    pub name: &'a str,
    /// How sure that is.
    pub certainty: Certainty,
}

/// A queue that is full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RefusingQueue<'a> {
    /// Its name.
    pub name: &'a str,
    /// The number of messages at which it refuses more.
    pub limit: u64,
    /// The messages that wait in it.
    pub depth: u64,
}

/// The queues that a message gets to.
#[derive(Default)]
struct Reach<'a> {
    queues: BTreeMap<&'a str, Certainty>,
    /// Whether it may also get to queues that the reading does not show.
    is_open: bool,
}

impl<'a> Reach<'a> {
    fn add(&mut self, queue: &'a str, certainty: Certainty) {
        let known = self.queues.entry(queue).or_insert(certainty);
        *known = certainty.max(*known);
    }
}

impl Topology {
    /// The answers must have every binding of their exchanges, and with the default exchange every
    /// queue.
    pub(crate) fn new(answers: Answers) -> Self {
        let policies = Policies::new(&answers.policies, &answers.operator_policies);
        let mut topology = Self::default();
        for answer in answers.exchanges {
            let policy = policies.named(&answer.policy);
            let kind = match policy {
                Ok(_) => ExchangeKind::named(&answer.kind),
                Err(_) => ExchangeKind::Unknown,
            };
            let of_policy = policy.ok().flatten();
            let of_policy = of_policy.and_then(|rules| rules.alternate_exchange.clone());
            let exchange = Exchange {
                kind,
                alternate: answer.arguments.alternate_exchange.or(of_policy),
                bindings: Vec::new(),
            };
            topology.exchanges.insert(answer.name, exchange);
        }
        for binding in answers.bindings {
            if let Some(source) = topology.exchanges.get_mut(&binding.source) {
                source.bindings.push(binding);
            }
        }
        for answer in answers.queues {
            let queue = Queue::new(&answer, &policies);
            topology.queues.insert(answer.name, queue);
        }
        topology
    }

    /// A queue that the routes may lead to.
    pub fn queue(&self, name: &str) -> Option<&Queue> {
        self.queues.get(name)
    }

    /// The names of the exchanges that the routes publish or lead to.
    pub fn exchanges(&self) -> impl Iterator<Item = &str> {
        self.exchanges.keys().map(String::as_str)
    }

    /// Whether an exchange is of the type `x-delayed-message`.
    pub fn delays_messages(&self, exchange: &str) -> bool {
        let exchange = self.exchanges.get(exchange);
        exchange.is_some_and(|exchange| exchange.kind == ExchangeKind::Delaying)
    }

    /// The queues that take a message, by name.
    pub fn queues_taking(&self, message: &Message) -> Vec<TakingQueue<'_>> {
        let Destination::Exchange(exchange) = &message.destination else {
            return Vec::new();
        };
        let known = Known {
            routing_key: Some(&message.routing_key),
            headers: Some(&message.headers),
        };
        let queues = self.reach(exchange, known).queues.into_iter();
        queues
            .map(|(name, certainty)| TakingQueue { name, certainty })
            .collect()
    }

    /// The names of the queues that some message to this exchange can get to, in order.
    pub fn bound_queues(&self, exchange: &str) -> Vec<&str> {
        let reach = self.reach(exchange, Known::default());
        reach.queues.into_keys().collect()
    }

    /// The names of the queues that some message of a route can get to, in order. There are none
    /// for a route whose exchange is templated.
    pub fn queues_of(&self, address: Address) -> Vec<&str> {
        self.reach_of(address).queues.into_keys().collect()
    }

    /// Whether a queue certainly takes the message, and none that may take it could refuse it.
    ///
    /// The answer holds for every message with the same exchange and routing key. It does not
    /// cover the nacks of a queue that fails later, or of a quorum queue that is changing leaders.
    pub fn cannot_refuse(&self, message: &Message) -> bool {
        let Destination::Exchange(exchange) = &message.destination else {
            return false;
        };
        let reach = self.reach_of(Address {
            exchange: Some(exchange),
            routing_key: Some(&message.routing_key),
        });
        let mut certainties = reach.queues.values();
        let is_taken = certainties.any(|certainty| *certainty == Certainty::Certain);
        let may_refuse = |name: &&str| self.queue(name).is_none_or(Queue::may_refuse);
        is_taken && !reach.is_open && !reach.queues.keys().any(may_refuse)
    }

    /// The queues that have reached a limit on their length, by name. A reading has no sizes, so a
    /// queue that has reached [`Queue::max_bytes`] is not among them.
    pub fn refusing_queues(&self) -> Vec<RefusingQueue<'_>> {
        let mut refusing = Vec::new();
        for (name, queue) in &self.queues {
            if let Some(limit) = queue.max_length
                && let Some(depth) = queue.depth
                && depth >= limit
            {
                refusing.push(RefusingQueue { name, limit, depth });
            }
        }
        refusing
    }

    /// Whether messages of two routes may get to the same queue. A route that leads to no queue
    /// yet may share any, since its events will go to whichever is bound later.
    pub fn may_share_queue(&self, first: Address, second: Address) -> bool {
        let first = self.reach_of(first);
        let second = self.reach_of(second);
        let is_in_doubt = |reach: &Reach| reach.is_open || reach.queues.is_empty();
        let is_shared = |name: &&str| second.queues.contains_key(name);
        is_in_doubt(&first) || is_in_doubt(&second) || first.queues.keys().any(is_shared)
    }

    fn reach_of(&self, address: Address) -> Reach<'_> {
        let known = Known {
            routing_key: address.routing_key,
            headers: None,
        };
        match address.exchange {
            Some(exchange) => self.reach(exchange, known),
            None => Reach {
                queues: BTreeMap::new(),
                is_open: true,
            },
        }
    }

    fn reach(&self, start: &str, message: Known) -> Reach<'_> {
        let mut reach = Reach::default();
        let mut visited = BTreeMap::new();
        let mut pending = vec![(start, Certainty::Certain)];
        while let Some((name, arrival)) = pending.pop() {
            // Bindings can form cycles. Only a surer way to an exchange is worth following again.
            if visited.get(name).is_some_and(|known| *known >= arrival) {
                continue;
            }
            visited.insert(name, arrival);
            let Some(exchange) = self.exchanges.get(name) else {
                reach.is_open = true;
                continue;
            };
            if name.is_empty() {
                self.follow_default_exchange(message, arrival, &mut reach);
                continue;
            }
            reach.is_open |= matches!(
                exchange.kind,
                ExchangeKind::Delaying | ExchangeKind::Unknown
            );
            let mut surest_match = None;
            for binding in &exchange.bindings {
                let Some(passing) = exchange.kind.passes(binding, message) else {
                    continue;
                };
                surest_match = surest_match.max(Some(passing));
                let certainty = arrival.min(passing);
                match binding.destination_type {
                    DestinationType::Queue => reach.add(&binding.destination, certainty),
                    DestinationType::Exchange => pending.push((&binding.destination, certainty)),
                }
            }
            if let Some(alternate) = &exchange.alternate {
                match surest_match {
                    None => pending.push((alternate, arrival)),
                    Some(Certainty::Possible) => pending.push((alternate, Certainty::Possible)),
                    Some(Certainty::Certain) => {}
                }
            }
        }
        reach
    }

    /// It routes to the queue that the routing key names.
    fn follow_default_exchange<'a>(
        &'a self,
        message: Known,
        arrival: Certainty,
        reach: &mut Reach<'a>,
    ) {
        let Some(routing_key) = message.routing_key else {
            reach.is_open = true;
            return;
        };
        if let Some((name, _)) = self.queues.get_key_value(routing_key) {
            reach.add(name, arrival);
        }
    }
}
