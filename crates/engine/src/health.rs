//! How the leader is getting on, for the status page and the metrics.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, SinkState};

use crate::{database::Pending, limits::Time, sinks::Sinks};

/// How long messages are nacked, or a request to Postgres takes, before that counts as being blocked.
const PATIENCE: Duration = Duration::from_secs(3);

/// Whether events flow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    /// A sink is making its first connection.
    Connecting,
    /// They do.
    Streaming,
    /// Something pushes back.
    Blocked(Fault),
    /// A sink has lost the broker.
    Reconnecting(Fault),
}

/// How full the engine is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Messages that are read or loaded from the spool, and not settled.
    pub messages: usize,
    /// The bytes of rows and messages in memory.
    pub bytes: usize,
    /// Messages that the broker has yet to answer.
    pub unconfirmed: usize,
    /// Messages that wait for an earlier one.
    pub waiting_on_keys: usize,
    /// When the oldest unsettled event committed, in microseconds since 1970.
    pub oldest_committed_at: Option<i64>,
}

/// What can keep events from flowing.
pub(crate) struct Symptoms<'a> {
    pub sinks: &'a Sinks,
    pub request: Option<&'a Pending>,
    pub is_at_max_held: bool,
    pub is_held_up_by_old_letters: bool,
    pub is_spool_full: bool,
    pub refused_since: Option<Time>,
}

/// The kind and the next step are those of the first fault that needs a person, if one does.
fn combine(first: Fault, second: &Fault) -> Fault {
    let what = format!("{}; {}", first.what, second.what);
    if second.needs_a_person() && !first.needs_a_person() {
        Fault {
            what,
            ..second.clone()
        }
    } else {
        Fault { what, ..first }
    }
}

impl Symptoms<'_> {
    pub(crate) fn health(&self, now: Time) -> Health {
        let has_lasted = |since: Time| now > since + PATIENCE;
        let slow_request = self.request.filter(|request| has_lasted(request.since));
        if let Some(fault) = slow_request.and_then(|request| request.last_fault.as_ref()) {
            return Health::Blocked(fault.clone());
        }
        let health = self.health_of_delivery(now, slow_request.is_some());
        if !self.is_spool_full {
            return health;
        }
        let mut what =
            "the spool has reached `max_spool_bytes`, so events wait in the WAL".to_owned();
        if let Health::Blocked(fault) | Health::Reconnecting(fault) = health {
            what = format!("{what}: {}", fault.what);
        }
        let fix = "Clear what the spooled events wait for, which `postrider status` shows, or raise the limit.";
        Health::Blocked(Fault::new(FaultKind::Pushback, what).with_fix(fix))
    }

    /// None if every sink is up. One broker's trouble hides no other's, so the fault tells of them all.
    fn health_of_sinks(&self) -> Option<Health> {
        let mut is_connecting = false;
        let mut is_blocked = false;
        let mut combined: Option<Fault> = None;
        for state in self.sinks.not_up() {
            let Some(SinkState::Down(fault) | SinkState::Blocked(fault)) = state else {
                is_connecting = true;
                continue;
            };
            is_blocked |= fault.needs_a_person() || matches!(state, Some(SinkState::Blocked(_)));
            combined = Some(match combined {
                Some(earlier) => combine(earlier, fault),
                None => fault.clone(),
            });
        }
        match combined {
            Some(fault) if is_blocked => Some(Health::Blocked(fault)),
            Some(fault) => Some(Health::Reconnecting(fault)),
            None => is_connecting.then_some(Health::Connecting),
        }
    }

    fn health_of_delivery(&self, now: Time, is_postgres_slow: bool) -> Health {
        let has_lasted = |since: Time| now > since + PATIENCE;
        if let Some(health) = self.health_of_sinks() {
            return health;
        }
        let blocked =
            |what, fix| Health::Blocked(Fault::new(FaultKind::Pushback, what).with_fix(fix));
        if self.is_at_max_held {
            blocked(
                "`max_held` dead letters are holding keys",
                "Replay or discard some: see `postrider dlq summary`.",
            )
        } else if self.is_held_up_by_old_letters {
            blocked(
                "events wait for dead letters from before a change of routes, and can't be spooled",
                "Replay or discard those letters: see `postrider dlq summary`.",
            )
        } else if self.refused_since.is_some_and(has_lasted) {
            blocked(
                "RabbitMQ keeps refusing messages, as it does when a queue is full or unavailable",
                "Check the queues' lengths, limits and consumers.",
            )
        } else if is_postgres_slow {
            blocked(
                "Postgres is slow to answer",
                "Check the network, any synchronous standby, and locks on the outbox table.",
            )
        } else {
            Health::Streaming
        }
    }
}
