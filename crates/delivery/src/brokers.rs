//! All the brokers of a config.

use std::sync::Arc;

use futures_util::future::try_join_all;
use postrider_event::{
    BrokerId, BrokerName, Dispatch, Failure, Fault, FaultKind, Reason, Result, RoutePolicy,
};

use crate::settings::{QueueConfig, Settings};

/// The default broker first, and the others by name, so that nothing depends on their order in the file.
#[derive(Clone)]
pub struct Brokers(Vec<Arc<Settings>>);

impl Brokers {
    /// Their ids must differ.
    pub fn new(all: impl IntoIterator<Item = Settings>) -> Self {
        let mut all: Vec<_> = all.into_iter().map(Arc::new).collect();
        all.sort_by_key(|settings| (!settings.name.is_default(), settings.name.clone()));
        Self(all)
    }

    /// The same, without the brokers that are not wanted.
    pub fn only(&self, is_wanted: impl Fn(BrokerId) -> bool) -> Self {
        let wanted = self
            .0
            .iter()
            .filter(|settings| is_wanted(settings.name.id()));
        Self(wanted.cloned().collect())
    }

    /// Those that a route or a queue needs. The relay connects to no other.
    pub fn in_use(&self) -> impl Iterator<Item = &Arc<Settings>> + Clone {
        self.0
            .iter()
            .filter(|settings| settings.sinks().next().is_some())
    }

    /// The `[[broker]]` sections that nothing needs.
    pub fn unused(&self) -> impl Iterator<Item = &Arc<Settings>> {
        let further = self.0.iter().filter(|settings| !settings.name.is_default());
        further.filter(|settings| settings.sinks().next().is_none())
    }

    /// None for a broker that has left the config.
    pub fn get(&self, broker: BrokerId) -> Option<&Arc<Settings>> {
        self.0.iter().find(|settings| settings.name.id() == broker)
    }

    /// The name of a route's broker, if there are others to tell it from.
    pub fn label_of(&self, route: &RoutePolicy) -> Option<&str> {
        let settings = self.get(route.sink.broker);
        settings.filter(|_| !route.name.is_empty())?.label()
    }

    /// The name of the stream or super stream that a message for this broker numbers so.
    pub fn stream_name(&self, broker: BrokerId, number: usize) -> &str {
        let settings = self
            .get(broker)
            .expect("a stream route's broker is in the config");
        &settings.streams[number].name
    }

    /// The broker of a queue that a command names: the `chosen` one, or else the only one that can be meant.
    pub fn of_queue(&self, queue: &str, chosen: Option<&BrokerName>) -> Result<&Arc<Settings>> {
        let with_amqp = self.0.iter().filter(|settings| settings.uses_amqp);
        let is_it = |listed: &QueueConfig| {
            listed.name == queue || listed.dead_letter_queue().as_deref() == Some(queue)
        };
        let listing = with_amqp
            .clone()
            .filter(|settings| settings.queues.iter().any(is_it));
        let candidates: Vec<_> = match chosen {
            Some(name) => self
                .0
                .iter()
                .filter(|settings| settings.name == *name)
                .collect(),
            None if listing.clone().next().is_some() => listing.collect(),
            None if with_amqp.clone().next().is_some() => with_amqp.collect(),
            None => self.in_use().collect(),
        };
        let (what, choices) = match (&candidates[..], chosen) {
            ([only], _) => return Ok(only),
            (_, Some(name)) => (
                format!("there is no broker {:?}", name.as_str()),
                self.0.iter().collect(),
            ),
            (_, None) => (
                format!("queue {queue:?} may be on more than one broker"),
                candidates,
            ),
        };
        let names: Vec<_> = choices
            .iter()
            .map(|settings| settings.name.as_str())
            .collect();
        let fix = format!("Pass --broker with one of: {}.", names.join(", "));
        Err(Fault::new(FaultKind::Refused, what).with_fix(fix))
    }

    /// Turns each message that can never be sent as it is into a failure.
    pub fn judge(&self, dispatches: &mut [Dispatch]) {
        for dispatch in dispatches {
            let Ok(message) = &dispatch.message else {
                continue;
            };
            let verdict = match self.get(dispatch.route.sink.broker) {
                Some(settings) => settings.check(message),
                None => Err(Failure::new(
                    Reason::Invalid,
                    "its broker is not in the config: add that [[broker]], \
                    or change the column `broker` with `postrider dlq edit`",
                )),
            };
            if let Err(failure) = verdict {
                dispatch.message = Err(failure);
            }
        }
    }

    /// Logs in to all that are in use, at the same time.
    pub async fn try_logins(&self) -> Result<()> {
        let logins = self.in_use().map(|settings| settings.try_login());
        try_join_all(logins).await.map(|_| ())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn broker(name: &str, queues: &[&str]) -> Settings {
        let queue = |name| serde_json::from_value(json!({ "name": name })).unwrap();
        Settings {
            name: name.parse().unwrap(),
            uses_amqp: true,
            queues: queues.iter().map(queue).collect(),
            ..Settings::default()
        }
    }

    #[test]
    fn a_queue_is_looked_for_on_a_broker_only_if_no_other_can_be_meant() {
        let brokers = Brokers::new([
            broker("us", &["both"]),
            broker("eu", &["both", "own"]),
            broker("default", &[]),
        ]);
        let find = |queue, chosen: Option<&str>| {
            let chosen = chosen.map(|name| name.parse().unwrap());
            match brokers.of_queue(queue, chosen.as_ref()) {
                Ok(settings) => settings.name.to_string(),
                Err(fault) => fault.fix.unwrap(),
            }
        };
        assert_eq!(find("own.dlq", None), "eu");
        assert_eq!(find("both", Some("us")), "us");
        assert_eq!(find("both", None), "Pass --broker with one of: eu, us.");
        let all = "Pass --broker with one of: default, eu, us.";
        assert_eq!(find("unlisted", None), all);
        assert_eq!(find("own", Some("asia")), all);
    }
}
