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
    pub is_spool_full: bool,
    pub refused_since: Option<Time>,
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

    fn health_of_delivery(&self, now: Time, is_postgres_slow: bool) -> Health {
        let has_lasted = |since: Time| now > since + PATIENCE;
        for state in self.sinks.states() {
            match state {
                None => return Health::Connecting,
                Some(SinkState::Up) => {}
                Some(SinkState::Down(fault)) if !fault.needs_a_person() => {
                    return Health::Reconnecting(fault.clone());
                }
                Some(SinkState::Down(fault) | SinkState::Blocked(fault)) => {
                    return Health::Blocked(fault.clone());
                }
            }
        }
        let blocked =
            |what, fix| Health::Blocked(Fault::new(FaultKind::Pushback, what).with_fix(fix));
        if self.is_at_max_held {
            blocked(
                "`max_held` dead letters are holding keys",
                "Replay or discard some: see `postrider dlq summary`.",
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
