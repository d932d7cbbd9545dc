//! Says what is wrong, which queue or route is at fault, and what to run.

#[cfg(test)]
mod tests;

use std::time::Duration;

use postrider_admin::Measurements;
use postrider_checkpoint::record::{HoleRecord, HoleState};
use postrider_event::{BrokerId, Cause, Fault, FaultKind};
use postrider_relay::Status;
use serde::Serialize;

use super::{
    advice::Commands,
    queues::{Role, WatchedQueue},
    seen::{ApiState, Seen},
};

/// A queue with a slow consumer hovers just under its limit, and refuses messages all the same.
const NEARLY_FULL_QUEUE: f64 = 0.9;
/// After a first set-up or an outage, the measuring connection needs a moment too.
const TIME_TO_MEASURE: Duration = Duration::from_secs(5);
const NEARLY_FULL_SPOOL: f64 = 0.8;
/// Spooled events that are younger than this are the spool at work, and no problem.
const LONG_WAIT_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Level {
    /// Events are not getting through.
    Error,
    Warning,
}

#[derive(Debug, Serialize)]
pub(crate) struct Problem {
    pub level: Level,
    pub what: String,
    pub fix: String,
    pub commands: Vec<String>,
    /// The queue at fault.
    pub queue: Option<String>,
    /// The broker of that queue, if the config has several.
    pub broker: Option<String>,
}

impl Problem {
    fn new(level: Level, what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            level,
            what: what.into(),
            fix: fix.into(),
            commands: Vec::new(),
            queue: None,
            broker: None,
        }
    }

    fn with_command(mut self, command: String) -> Self {
        self.commands.push(command);
        self
    }
}

/// All that is known of one relay at one moment.
pub(super) struct Diagnosis<'a> {
    pub status: &'a Status,
    pub seen: &'a Seen,
    pub max_spool_bytes: u64,
    pub commands: &'a Commands,
}

impl Diagnosis<'_> {
    /// The most urgent first.
    pub(super) fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for broker in &self.seen.brokers {
            let queues = broker.queues.iter();
            problems.extend(queues.filter_map(|queue| self.of_queue(broker.id, queue)));
        }
        if let Some(fault) = &self.status.reason {
            // Where the relay only knows that it is refused, the queue says more.
            let place = if self.is_refused() { problems.len() } else { 0 };
            problems.insert(place, self.of_state(fault));
        }
        if let Some(server) = &self.seen.server {
            problems.extend(self.of_wal(server));
            problems.extend(self.of_gaps(server));
            problems.extend(self.of_dead_letters(server));
            problems.extend(self.of_spool_size(server));
            problems.extend(self.of_spool_age(server));
            problems.extend(self.of_schedule(server));
        }
        problems.extend(self.of_measuring());
        for broker in &self.seen.brokers {
            if let ApiState::Failing(fault) = &broker.management {
                problems.push(self.of_fault(Level::Warning, fault));
            }
        }
        problems.sort_by_key(|problem| problem.level);
        problems
    }

    fn of_fault(&self, level: Level, fault: &Fault) -> Problem {
        let fix = self
            .commands
            .complete(fault.fix.as_deref().unwrap_or_default());
        Problem::new(level, fault.what.clone(), fix)
    }

    fn of_state(&self, fault: &Fault) -> Problem {
        let mut problem = self.of_fault(Level::Error, fault);
        let brokers = self.seen.brokers.iter();
        let unseen = brokers.filter(|broker| broker.management == ApiState::NotConfigured);
        let looks: Vec<_> = unseen
            .map(|broker| self.commands.list_queues(broker.id))
            .collect();
        if self.is_refused() && !looks.is_empty() {
            problem.fix += " With `management_url`, Postrider names any full queue.";
            problem.commands.extend(looks);
        } else if !problem.fix.contains('`') && fault.kind != FaultKind::Pushback {
            problem.commands.push(self.commands.postrider("check"));
        }
        problem
    }

    fn of_gaps(&self, server: &Measurements) -> Vec<Problem> {
        let of_gap = |gap: &HoleRecord| {
            let what = format!(
                "Events may be missing since {} and before {}: {}.",
                gap.since, gap.until, gap.cause
            );
            let fix = "Send the rows that the gap may have missed.";
            Problem::new(Level::Warning, what, fix).with_command(self.commands.postrider("recover"))
        };
        let gaps = server
            .holes
            .iter()
            .filter(|hole| hole.state == HoleState::Accepted);
        gaps.map(of_gap).collect()
    }

    /// Without measurements, dead letters and the spool would go unmentioned.
    fn of_measuring(&self) -> Option<Problem> {
        let fault = self.seen.server_fault.clone()?;
        let in_state = self.status.since?.elapsed().ok()?;
        if self.status.reason.is_some() || in_state < TIME_TO_MEASURE {
            return None;
        }
        let fault = fault.context("the slot, the spool and dead letters can't be measured");
        let problem = self.of_fault(Level::Warning, &fault);
        Some(problem.with_command(self.commands.postrider("status")))
    }

    /// Whether the broker keeps nacking messages. Alarms and slow saves are faults of the same kind,
    /// and only the words tell them apart.
    fn is_refused(&self) -> bool {
        let reason = self.status.reason.as_ref();
        reason.is_some_and(|fault| fault.what.contains("refusing messages"))
    }

    fn of_queue(&self, broker: BrokerId, queue: &WatchedQueue) -> Option<Problem> {
        let name = in_words(queue);
        let waiting = queue.messages.unwrap_or_default();
        let fill = queue.fill().unwrap_or_default();
        let look = self.commands.list_queues(broker);
        let problem = if queue.down {
            let what = format!("Queue {name} is down.{}", self.who_waits_for(queue));
            let fix = "Start the broker nodes that it has members on.";
            Problem::new(Level::Error, what, fix).with_command(look)
        } else if queue.role == Role::DeadLetter && waiting > 0 {
            let what = format!(
                "Queue {name} holds {} that consumers rejected.",
                counted(waiting, "message")
            );
            let mut import = format!("dlq import {}", crate::shell::flag("queue", &queue.name));
            if let Some(broker) = &queue.broker {
                import += &format!(" {}", crate::shell::flag("broker", broker));
            }
            Problem::new(
                Level::Warning,
                what,
                "Import them, to see their errors and replay them.",
            )
            .with_command(self.commands.postrider(&import))
        } else if fill >= NEARLY_FULL_QUEUE {
            self.of_full_queue(queue, fill).with_command(look)
        } else if queue.role == Role::Main && waiting > 0 && queue.consumers == Some(0) {
            let what = format!(
                "Queue {name} has {} and no consumer.",
                counted(waiting, "message")
            );
            Problem::new(Level::Warning, what, "Start the service that reads it.")
        } else {
            return None;
        };
        Some(Problem {
            queue: Some(queue.name.clone()),
            broker: queue.broker.clone(),
            ..problem
        })
    }

    fn of_full_queue(&self, queue: &WatchedQueue, fill: f64) -> Problem {
        let usage = |used: Option<u64>, limit: Option<u64>, unit| {
            Some(format!("{} of {}", grouped(used?), counted(limit?, unit)))
        };
        let usages = [
            usage(queue.messages, queue.max_length, "message"),
            usage(queue.bytes, queue.max_bytes, "byte"),
        ];
        let usage = usages.into_iter().flatten().collect::<Vec<_>>().join(", ");
        let fix = match queue.consumers {
            Some(0) => "It has no consumer. Start one, or raise its limit.",
            _ => "Speed up its consumers, or raise its limit.",
        };
        let name = in_words(queue);
        if fill >= 1.0 || self.is_refused() {
            let what = format!(
                "Queue {name} is full: {usage}.{}",
                self.who_waits_for(queue)
            );
            return Problem::new(Level::Error, what, fix);
        }
        Problem::new(
            Level::Warning,
            format!("Queue {name} is nearly full: {usage}."),
            fix,
        )
    }

    /// A sentence about the routes that lead to a queue, with a space before it.
    fn who_waits_for(&self, queue: &WatchedQueue) -> String {
        let names: Vec<_> = queue
            .routes
            .iter()
            .map(|name| format!("{name:?}"))
            .collect();
        let routes = match &names[..] {
            [] => return String::new(),
            [name] => format!("Route {name} waits"),
            _ => format!("Routes {} wait", names.join(", ")),
        };
        let groups = self
            .seen
            .server
            .iter()
            .flat_map(|server| &server.spool.groups);
        let refused = groups.filter(|group| {
            group.cause == Cause::Refused(None).name() && queue.routes.contains(&group.route)
        });
        match refused.map(|group| group.events).sum() {
            0 => format!(" {routes} for it."),
            events => format!(
                " {routes} for it, with {} spooled.",
                counted(events, "event")
            ),
        }
    }

    fn of_wal(&self, server: &Measurements) -> Option<Problem> {
        let headroom = server.wal_headroom_bytes?;
        // A slot with no headroom at all is lost, and the relay's state says so.
        let is_low =
            headroom > 0 && (headroom as u64).saturating_mul(3) < server.retained_wal_bytes;
        let what =
            "The slot keeps over three quarters of the WAL that it may. Past that it is lost.";
        let fix =
            "Raise `max_slot_wal_keep_size` if the disk has room, and get the relay streaming.";
        is_low.then(|| {
            Problem::new(Level::Error, what, fix).with_command(self.commands.postrider("status"))
        })
    }

    /// The largest group that needs a person stands for them all.
    fn of_dead_letters(&self, server: &Measurements) -> Option<Problem> {
        let in_state = |state| {
            let mut groups = server.dead_letter_groups.iter();
            groups.find(|group| group.state == state)
        };
        let (level, group) = match in_state("dead") {
            Some(group) => (Level::Error, group),
            None => (Level::Warning, in_state("retrying")?),
        };
        let advice = self.commands.advise(group);
        let route = match &*group.route {
            "" => String::new(),
            route => format!(" on route {route:?}"),
        };
        let mut what = format!(
            "{}{route}: {}.",
            counted(group.count, "dead letter"),
            advice.cause
        );
        let all: u64 = server.dead_letters.values().sum();
        if all > group.count {
            what += &format!(" There are {} in all.", grouped(all));
        }
        Some(Problem {
            commands: advice.commands,
            ..Problem::new(level, what, advice.fix)
        })
    }

    fn of_spool_size(&self, server: &Measurements) -> Option<Problem> {
        let fill = server.spool.bytes as f64 / self.max_spool_bytes as f64;
        if self.max_spool_bytes == 0 || fill < NEARLY_FULL_SPOOL {
            return None;
        }
        let what = format!(
            "The spool is {:.0}% full. Once it is full, every route waits and the WAL grows.",
            fill * 100.0
        );
        let fix = "Remove what its events wait for, or raise `max_spool_bytes`.";
        Some(Problem::new(Level::Error, what, fix).with_command(self.commands.postrider("status")))
    }

    fn of_schedule(&self, server: &Measurements) -> Option<Problem> {
        let what = "Some scheduled events have been due for over a minute.";
        let fix = "They leave in the order of their times. This shows how many are left:";
        let problem = Problem::new(Level::Warning, what, fix);
        (server.scheduled.overdue_seconds() > LONG_WAIT_SECONDS)
            .then(|| problem.with_command(self.commands.postrider("status")))
    }

    fn of_spool_age(&self, server: &Measurements) -> Option<Problem> {
        let mut groups = server.spool.groups.iter();
        let group = groups.find(|group| group.oldest_age_seconds > LONG_WAIT_SECONDS)?;
        let what = format!(
            "Route {:?} has {} in the spool, some for over a minute: {}.",
            group.route,
            counted(group.events, "event"),
            group.why
        );
        let fix = "They leave in order once that has passed. This names their keys:";
        Some(
            Problem::new(Level::Warning, what, fix).with_command(self.commands.postrider("status")),
        )
    }
}

/// A queue's name in quotes, with its broker if there are several.
fn in_words(queue: &WatchedQueue) -> String {
    match &queue.broker {
        Some(broker) => format!("{:?} on broker {broker:?}", queue.name),
        None => format!("{:?}", queue.name),
    }
}

fn counted(count: u64, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", grouped(count))
}

fn grouped(count: u64) -> String {
    indicatif::HumanCount(count).to_string()
}
