//! The state of each sink, and how many answers it owes.

use postrider_event::{Sink, SinkState};

struct Entry {
    sink: Sink,
    /// None while it is making its first connection.
    state: Option<SinkState>,
    unanswered: usize,
}

pub(crate) struct Sinks(Vec<Entry>);

impl Sinks {
    pub(crate) fn new(sinks: &[Sink]) -> Self {
        Self(
            sinks
                .iter()
                .map(|&sink| Entry {
                    sink,
                    state: None,
                    unanswered: 0,
                })
                .collect(),
        )
    }

    fn entry(&mut self, sink: Sink) -> Option<&mut Entry> {
        self.0.iter_mut().find(|entry| entry.sink == sink)
    }

    pub(crate) fn set_state(&mut self, sink: Sink, state: SinkState) {
        if let Some(entry) = self.entry(sink) {
            entry.state = Some(state);
        }
    }

    /// For a sink that has stopped, and answers nothing more.
    pub(crate) fn remove(&mut self, sink: Sink) {
        self.0.retain(|entry| entry.sink != sink);
    }

    pub(crate) fn sent(&mut self, sink: Sink) {
        if let Some(entry) = self.entry(sink) {
            entry.unanswered += 1;
        }
    }

    pub(crate) fn answered(&mut self, sink: Sink) {
        if let Some(entry) = self.entry(sink) {
            entry.unanswered -= 1;
        }
    }

    pub(crate) fn unanswered(&self) -> usize {
        self.0.iter().map(|entry| entry.unanswered).sum()
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = Option<&SinkState>> {
        self.0.iter().map(|entry| entry.state.as_ref())
    }

    pub(crate) fn are_all_up(&self) -> bool {
        self.states().all(|state| state == Some(&SinkState::Up))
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
