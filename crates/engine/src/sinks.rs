//! The state of each sink, and how many answers it owes.

use std::time::Duration;

use postrider_event::{BrokerId, Scope, Sink, SinkState};

use crate::limits::Time;

/// A sink that owes answers and gives none for this long is taken to be stuck, whatever it says.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);
/// The first connection may take this long, since it also declares queues.
const FIRST_CONNECTION_LIMIT: Duration = Duration::from_secs(3);

struct Entry {
    sink: Sink,
    /// None while it is making its first connection.
    state: Option<SinkState>,
    unanswered: usize,
    /// When it last answered or came up, or began to owe an answer.
    last_heard: Time,
}

impl Entry {
    fn is_silent(&self, now: Time) -> bool {
        self.unanswered > 0 && now >= self.last_heard + SILENCE_LIMIT
    }

    fn is_in_trouble(&self, now: Time) -> bool {
        match self.state {
            None => now >= FIRST_CONNECTION_LIMIT,
            Some(SinkState::Up) => self.is_silent(now),
            Some(SinkState::Blocked(_) | SinkState::Down(_)) => true,
        }
    }
}

/// Those of one broker are neighbours.
pub(crate) struct Sinks(Vec<Entry>);

impl Sinks {
    pub(crate) fn new(sinks: &[Sink]) -> Self {
        let connecting = |&sink| Entry {
            sink,
            state: None,
            unanswered: 0,
            last_heard: Time::ZERO,
        };
        Self(sinks.iter().map(connecting).collect())
    }

    fn entry(&mut self, sink: Sink) -> Option<&mut Entry> {
        self.0.iter_mut().find(|entry| entry.sink == sink)
    }

    pub(crate) fn set_state(&mut self, sink: Sink, state: SinkState, now: Time) {
        if let Some(entry) = self.entry(sink) {
            if state == SinkState::Up {
                entry.last_heard = now;
            }
            entry.state = Some(state);
        }
    }

    /// For a sink that has stopped, and answers nothing more.
    pub(crate) fn remove(&mut self, sink: Sink) {
        self.0.retain(|entry| entry.sink != sink);
    }

    pub(crate) fn sent(&mut self, sink: Sink, now: Time) {
        if let Some(entry) = self.entry(sink) {
            if entry.unanswered == 0 {
                entry.last_heard = now;
            }
            entry.unanswered += 1;
        }
    }

    pub(crate) fn answered(&mut self, sink: Sink, now: Time) {
        if let Some(entry) = self.entry(sink) {
            entry.unanswered -= 1;
            entry.last_heard = now;
        }
    }

    pub(crate) fn unanswered(&self) -> usize {
        self.0.iter().map(|entry| entry.unanswered).sum()
    }

    /// Whether no sink that works owes more answers than this one.
    pub(crate) fn is_slowest(&self, sink: Sink, now: Time) -> bool {
        let own = self.0.iter().find(|entry| entry.sink == sink);
        let owed = own.map_or(0, |entry| entry.unanswered);
        let mut working = self.0.iter().filter(|entry| !entry.is_in_trouble(now));
        working.all(|entry| entry.unanswered <= owed)
    }

    pub(crate) fn all(&self) -> Vec<Sink> {
        self.0.iter().map(|entry| entry.sink).collect()
    }

    pub(crate) fn has_broker_other_than(&self, broker: BrokerId) -> bool {
        self.0.iter().any(|entry| entry.sink.broker != broker)
    }

    /// For each broker that is not up, the state of its first sink that is not. None stands for a first connection.
    pub(crate) fn not_up(&self) -> impl Iterator<Item = Option<&SinkState>> {
        let brokers = self.0.chunk_by(|a, b| a.sink.broker == b.sink.broker);
        brokers.filter_map(|entries| {
            let mut states = entries.iter().map(|entry| entry.state.as_ref());
            states.find(|&state| state != Some(&SinkState::Up))
        })
    }

    /// The sinks that are up.
    pub(crate) fn scope(&self) -> Scope {
        let is_not_up = |entry: &&Entry| entry.state != Some(SinkState::Up);
        let not_up = self.0.iter().filter(is_not_up).map(|entry| entry.sink);
        match not_up.clone().count() {
            0 => Scope::All,
            count if count == self.0.len() => Scope::OnlyDiscards,
            _ => Scope::Except(not_up.collect()),
        }
    }

    /// Whether it is worth giving the sink more. One that is blocked or silent may still serve some of its queues.
    pub(crate) fn is_connected(&self, sink: Sink) -> bool {
        let is_down = |entry: &Entry| matches!(entry.state, None | Some(SinkState::Down(_)));
        !self
            .0
            .iter()
            .any(|entry| entry.sink == sink && is_down(entry))
    }

    /// Whether a message that the sink has may never be answered.
    pub(crate) fn is_in_trouble(&self, sink: Sink, now: Time) -> bool {
        let mut entries = self.0.iter();
        entries.any(|entry| entry.sink == sink && entry.is_in_trouble(now))
    }

    pub(crate) fn is_any_in_trouble(&self, now: Time) -> bool {
        self.0.iter().any(|entry| entry.is_in_trouble(now))
    }

    /// Whether a sink that is not known to be in trouble still owes an answer.
    pub(crate) fn may_still_answer(&self) -> bool {
        let is_working = |entry: &&Entry| matches!(entry.state, None | Some(SinkState::Up));
        self.0
            .iter()
            .filter(is_working)
            .any(|entry| entry.unanswered > 0)
    }
}
