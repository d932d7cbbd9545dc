//! The state of each sink, and how many answers it owes.

use std::time::Duration;

use postrider_event::{Scope, Sink, SinkState};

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
}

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

    pub(crate) fn unanswered_by(&self, sink: Sink) -> usize {
        let own = self.0.iter().filter(|entry| entry.sink == sink);
        own.map(|entry| entry.unanswered).sum()
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = Option<&SinkState>> {
        self.0.iter().map(|entry| entry.state.as_ref())
    }

    /// The sinks that are up.
    pub(crate) fn scope(&self) -> Scope {
        let is_up = |entry: &&Entry| entry.state == Some(SinkState::Up);
        if self.0.iter().all(|entry| is_up(&entry)) {
            return Scope::All;
        }
        let up = self.0.iter().find(is_up);
        up.map_or(Scope::OnlyDiscards, |entry| Scope::Only(entry.sink))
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
        let is_in_trouble = |entry: &Entry| match entry.state {
            None => now >= FIRST_CONNECTION_LIMIT,
            Some(SinkState::Up) => entry.is_silent(now),
            Some(SinkState::Blocked(_) | SinkState::Down(_)) => true,
        };
        self.0
            .iter()
            .any(|entry| entry.sink == sink && is_in_trouble(entry))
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
