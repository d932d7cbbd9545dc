//! The least permissions that a config needs on the broker.

use std::collections::BTreeSet;

use postrider_event::{Fault, FaultKind};
use serde::Serialize;

use crate::{names::Names, settings::Settings};

/// A user's permissions on a virtual host, as RabbitMQ's regular expressions.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[allow(missing_docs, reason = "the names are RabbitMQ's")]
pub struct Permissions {
    pub configure: String,
    pub write: String,
    pub read: String,
}

#[derive(Default)]
struct Needs {
    configure: BTreeSet<Names>,
    write: BTreeSet<Names>,
    read: BTreeSet<Names>,
}

/// For a request that the broker refuses to this user.
pub(crate) fn permission_fault(what: String) -> Fault {
    Fault::new(FaultKind::BrokerPermission, what).with_fix(
        "Grant it with `rabbitmqctl set_permissions`. \
        `postrider setup --print-permissions` prints all that the relay needs.",
    )
}

impl Settings {
    /// What the relay and its commands need, on a broker where nothing exists yet.
    pub fn permissions(&self) -> Permissions {
        let mut needs = Needs::default();
        needs.add_exchanges(self);
        needs.add_queues(self);
        needs.add_streams(self);
        Permissions {
            configure: expression(&needs.configure),
            write: expression(&needs.write),
            read: expression(&needs.read),
        }
    }
}

impl Needs {
    fn add_exchanges(&mut self, settings: &Settings) {
        for (name, kind) in settings.required_exchanges() {
            let is_built_in = name.is_empty() || name.starts_with("amq.");
            if kind.is_some() && !is_built_in {
                self.configure.insert(exchange(&name));
            }
        }
        let fixed = settings.exchanges.keys().map(|name| exchange(name));
        self.write.extend(fixed);
        self.write.extend(settings.templated_exchanges.clone());
    }

    fn add_queues(&mut self, settings: &Settings) {
        for queue in &settings.queues {
            let own = Names::Exactly(queue.name.clone());
            for binding in &queue.bindings {
                self.write.insert(own.clone());
                self.read.insert(exchange(&binding.exchange));
            }
            if queue.is_declared() {
                self.configure.insert(own.clone());
                if let Some(target) = queue.dead_letter_exchange() {
                    self.read.insert(own.clone());
                    self.write.insert(exchange(target));
                }
            } else if queue.bindings.is_empty() {
                // From RabbitMQ 4.2.6, even a look at its depth takes some permission.
                self.write.insert(own);
            }
            if let Some(name) = queue.dead_letter_queue() {
                self.configure.insert(Names::Exactly(name.clone()));
                // `dlq import` consumes it.
                self.read.insert(Names::Exactly(name));
            }
        }
    }

    fn add_streams(&mut self, settings: &Settings) {
        for route in &settings.streams {
            let named = Names::Exactly(route.name.clone());
            let streams = match route.partitions {
                Some(_) => Names::PartitionsOf(route.name.clone()),
                None => named.clone(),
            };
            self.write.insert(streams.clone());
            self.read.insert(streams.clone());
            if route.declare {
                // A super stream is an exchange that its partitions are bound to.
                self.read.insert(named.clone());
                self.configure.extend([named, streams]);
            }
        }
    }
}

/// Permissions know the default exchange under a name.
fn exchange(name: &str) -> Names {
    Names::Exactly(if name.is_empty() { "amq.default" } else { name }.into())
}

fn expression(names: &BTreeSet<Names>) -> String {
    if names.is_empty() {
        return "^$".into();
    }
    let alternatives: Vec<_> = names.iter().map(Names::expression).collect();
    format!("^({})$", alternatives.join("|"))
}
