//! Fetches what the routes' exchanges lead to, and as little else as the API allows.

use std::collections::{BTreeMap, BTreeSet};

use postrider_delivery::{Names, Settings};
use postrider_event::Result;

use crate::{
    answers::{Answers, Binding, DestinationType, Exchange},
    api::{Batch, MAX_SINGLE_REQUESTS, encoded},
    policies::Policies,
    queue_list::{self, Wanted},
    topology::Topology,
};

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
    let mut names: BTreeSet<&str> = bound.map(|binding| &*binding.destination).collect();
    if purpose == Purpose::Monitoring {
        names.extend(scope.queues.iter().map(String::as_str));
    }
    // The default exchange leads to every queue.
    let uses_default_exchange = answers.exchanges.iter().any(|own| own.name.is_empty());
    let wanted = if uses_default_exchange {
        Wanted::All
    } else {
        Wanted::Named(names)
    };
    let mut queues = queue_list::current(batch, &wanted)?;
    if purpose == Purpose::Monitoring {
        queue_list::add_statistics(batch, &mut queues)?;
    }
    answers.queues = queues;
    Ok(Topology::new(answers))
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
