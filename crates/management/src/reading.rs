//! Fetches what the routes' exchanges lead to, and as little else as the API allows.
//!
//! Limits are asked for with `disable_stats=true`. Without it the API answers from its statistics,
//! in which a new limit can stay unseen for seconds.

use std::collections::{BTreeMap, BTreeSet};

use postrider_delivery::{Names, Settings};
use postrider_event::Result;

use crate::{
    answers::{Answers, Binding, DestinationType, Exchange, Queue},
    api::{Batch, encoded},
    policies::Policies,
    topology::Topology,
};

/// Up to this many exchanges or queues are asked for one by one. For more, one list is cheaper.
const MAX_SINGLE_REQUESTS: usize = 24;
const QUEUE_QUERY: &str = "disable_stats=true&enable_queue_totals=true\
    &columns=name,type,state,exclusive,arguments,policy,members,online,messages_ready";
const STATISTICS_QUERY: &str = "columns=name,state,messages_ready,message_bytes_ready,consumers";

/// What the config names.
#[derive(Clone)]
pub(crate) struct Scope {
    /// The exchanges that the relay may publish to.
    exchanges: Vec<Names>,
    /// Each `[[queue]]` and its dead-letter queue.
    queues: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Routing,
    Monitoring,
}

impl Scope {
    pub(crate) fn of(settings: &Settings) -> Self {
        let fixed = settings.exchanges.keys().cloned().map(Names::Exactly);
        let mut queues = Vec::new();
        for queue in &settings.queues {
            queues.push(queue.name.clone());
            queues.extend(queue.dead_letter_queue());
        }
        Self {
            exchanges: fixed.chain(settings.templated_exchanges.clone()).collect(),
            queues,
        }
    }

    fn has_exchange(&self, name: &str) -> bool {
        self.exchanges.iter().any(|names| names.contains(name))
    }
}

pub(crate) fn read(batch: &Batch, scope: &Scope, purpose: Purpose) -> Result<Topology> {
    let vhost = encoded(batch.vhost());
    let mut answers = Answers {
        policies: batch.get(&format!("policies/{vhost}"))?,
        operator_policies: batch.get(&format!("operator-policies/{vhost}"))?,
        ..Answers::default()
    };
    let exchanges: Vec<Exchange> = batch.get(&format!(
        "exchanges/{vhost}?disable_stats=true&columns=name,type,arguments,policy"
    ))?;
    let names = exchanges.iter().map(|exchange| exchange.name.clone());
    let starts = names.filter(|name| scope.has_exchange(name)).collect();
    follow_bindings(batch, exchanges, starts, &mut answers)?;

    let bound = answers.bindings.iter();
    let bound = bound.filter(|binding| binding.destination_type == DestinationType::Queue);
    let mut wanted: BTreeSet<&str> = bound.map(|binding| &*binding.destination).collect();
    if purpose == Purpose::Monitoring {
        wanted.extend(scope.queues.iter().map(String::as_str));
    }
    let uses_default_exchange = answers.exchanges.iter().any(|own| own.name.is_empty());
    let mut found = if uses_default_exchange {
        all_queues(batch, QUEUE_QUERY)?
    } else {
        queues(batch, &wanted, QUEUE_QUERY)?
    };
    if purpose == Purpose::Monitoring {
        add_statistics(batch, &mut found)?;
    }
    answers.queues = found;
    Ok(Topology::new(answers))
}

fn add_statistics(batch: &Batch, found: &mut [Queue]) -> Result<()> {
    let names = found.iter().map(|queue| &*queue.name).collect();
    let statistics = queues(batch, &names, STATISTICS_QUERY)?;
    let by_name: BTreeMap<_, _> = statistics.iter().map(|own| (&own.name, own)).collect();
    for queue in found {
        if let Some(own) = by_name.get(&queue.name) {
            // Only the statistics have a stream's depth.
            queue.messages_ready = queue.messages_ready.or(own.messages_ready);
            queue.message_bytes_ready = own.message_bytes_ready;
            queue.consumers = own.consumers;
        }
    }
    Ok(())
}

/// Adds the exchanges that `pending` leads to, and their bindings.
fn follow_bindings(
    batch: &Batch,
    exchanges: Vec<Exchange>,
    mut pending: Vec<String>,
    answers: &mut Answers,
) -> Result<()> {
    let policies = Policies::new(&answers.policies, &[]);
    let named = |exchange: Exchange| (exchange.name.clone(), exchange);
    let mut unvisited: BTreeMap<_, _> = exchanges.into_iter().map(named).collect();
    let mut listed = None;
    while let Some(name) = pending.pop() {
        let Some(exchange) = unvisited.remove(&name) else {
            continue;
        };
        if listed.is_none() && answers.exchanges.len() + pending.len() >= MAX_SINGLE_REQUESTS {
            listed = Some(all_bindings(batch)?);
        }
        let bindings = match &mut listed {
            _ if name.is_empty() => Vec::new(),
            Some(listed) => listed.remove(&name).unwrap_or_default(),
            None => bindings_of(batch, &name)?,
        };
        for binding in bindings {
            if binding.destination_type == DestinationType::Exchange {
                pending.push(binding.destination.clone());
            }
            answers.bindings.push(binding);
        }
        pending.extend(exchange.arguments.alternate_exchange.clone());
        if let Ok(Some(rules)) = policies.named(&exchange.policy) {
            pending.extend(rules.alternate_exchange.clone());
        }
        answers.exchanges.push(exchange);
    }
    Ok(())
}

fn bindings_of(batch: &Batch, exchange: &str) -> Result<Vec<Binding>> {
    let vhost = encoded(batch.vhost());
    let exchange = encoded(exchange);
    batch.get(&format!("exchanges/{vhost}/{exchange}/bindings/source"))
}

/// The virtual host's bindings, by their source.
fn all_bindings(batch: &Batch) -> Result<BTreeMap<String, Vec<Binding>>> {
    let bindings: Vec<Binding> = batch.get(&format!("bindings/{}", encoded(batch.vhost())))?;
    let mut by_source: BTreeMap<String, Vec<Binding>> = BTreeMap::new();
    for binding in bindings {
        let source = binding.source.clone();
        by_source.entry(source).or_default().push(binding);
    }
    Ok(by_source)
}

fn queues(batch: &Batch, names: &BTreeSet<&str>, query: &str) -> Result<Vec<Queue>> {
    if names.len() <= MAX_SINGLE_REQUESTS
        && let Some(queues) = queues_one_by_one(batch, names, query)
    {
        return Ok(queues);
    }
    let mut queues = all_queues(batch, query)?;
    queues.retain(|queue| names.contains(&*queue.name));
    Ok(queues)
}

/// Gives up at the first queue that the API does not describe in full.
fn queues_one_by_one(batch: &Batch, names: &BTreeSet<&str>, query: &str) -> Option<Vec<Queue>> {
    let vhost = encoded(batch.vhost());
    let one = |name: &&str| {
        let path = format!("queues/{vhost}/{}?{query}", encoded(name));
        let queue: Queue = batch.get(&path).ok()?;
        // RabbitMQ 3.10 gives this state when it has not asked the queue, and omits the policy.
        (queue.name == *name && queue.state != "live").then_some(queue)
    };
    names.iter().map(one).collect()
}

fn all_queues(batch: &Batch, query: &str) -> Result<Vec<Queue>> {
    batch.get(&format!("queues/{}?{query}", encoded(batch.vhost())))
}
