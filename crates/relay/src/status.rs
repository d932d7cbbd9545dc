//! What the relay is doing, for whoever asks.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub use postrider_admin::State;
use postrider_event::{BrokerId, Fault, Sink, SinkState};
use tokio::sync::Notify;

/// How far a drain has got: in rows while existing rows are sent, and then in bytes of WAL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drain {
    /// So far.
    pub done: u64,
    /// In all.
    pub total: u64,
}

/// A moment in the relay's life.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// Its state.
    pub state: State,
    /// Why, unless all is well.
    pub reason: Option<Fault>,
    /// The server process through which it last held the slot.
    pub reader_pid: Option<i32>,
    /// When it entered that state.
    pub since: Option<SystemTime>,
    /// Since when it has been neither streaming nor a standby.
    pub stalled_since: Option<SystemTime>,
    /// What each sink of the term under way has last reported.
    pub sinks: BTreeMap<Sink, SinkState>,
    /// Messages that are read and not settled.
    pub window_messages: usize,
    /// The bytes of rows and messages in memory.
    pub window_bytes: usize,
    /// Messages that the broker has yet to answer.
    pub unconfirmed: usize,
    /// Messages that wait for an earlier one of their key.
    pub waiting_on_keys: usize,
    /// The time that all messages together have spent so.
    pub key_wait_seconds: f64,
    /// When the oldest event known to be unsettled committed, in microseconds since 1970.
    pub oldest_committed_at: Option<i64>,
    /// Messages confirmed since the start.
    pub published: u64,
    /// Dead letters made since the start.
    pub parked: u64,
    /// The progress of `--once`, a backfill or existing rows.
    pub drain: Option<Drain>,
}

impl Status {
    /// How long the oldest unsettled event has waited. A stalled relay may not have read it yet, so
    /// for one of those it is at least as long as the stall.
    pub fn oldest_unsettled_seconds(&self) -> f64 {
        let committed = self
            .oldest_committed_at
            .map(|micros| UNIX_EPOCH + Duration::from_micros(micros.max(0) as u64));
        let earliest = committed.into_iter().chain(self.stalled_since).min();
        earliest
            .and_then(|since| since.elapsed().ok())
            .unwrap_or_default()
            .as_secs_f64()
    }

    /// Whether the broker takes messages. None unless this relay leads and has tried it.
    pub fn is_up(&self, broker: BrokerId) -> Option<bool> {
        let own = self.sinks.iter().filter(|(sink, _)| sink.broker == broker);
        own.map(|(_, state)| *state == SinkState::Up)
            .reduce(|a, b| a && b)
    }

    fn is(&self, state: State, reason: Option<&Fault>) -> bool {
        self.state == state && self.reason.as_ref() == reason
    }

    /// For when another relay has taken over what this one had read.
    pub(crate) fn forget_window(&mut self) {
        self.window_messages = 0;
        self.window_bytes = 0;
        self.unconfirmed = 0;
        self.waiting_on_keys = 0;
        self.oldest_committed_at = None;
        self.drain = None;
    }
}

/// The current [`Status`], shared.
#[derive(Clone, Debug, Default)]
pub struct StatusBoard {
    status: Arc<Mutex<Status>>,
    changes: Arc<Notify>,
}

impl StatusBoard {
    /// A copy of the current status.
    pub fn read(&self) -> Status {
        self.write().clone()
    }

    pub(crate) fn write(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Resolves once the state, its reason or the reader has changed. It serves one waiter.
    pub(crate) async fn changed(&self) {
        self.changes.notified().await;
    }

    /// Takes note that the slot is now held through this server process.
    pub(crate) fn set_reader(&self, pid: i32) {
        self.write().reader_pid = Some(pid);
        self.changes.notify_one();
    }

    /// As [`Self::enter`], for a reason that is logged elsewhere.
    pub(crate) fn show(&self, state: State, reason: Option<&Fault>) {
        let mut status = self.write();
        if status.is(state, reason) {
            return;
        }
        if status.state != state {
            status.since = Some(SystemTime::now());
        }
        if reason.is_some() {
            status.stalled_since.get_or_insert_with(SystemTime::now);
        } else {
            status.stalled_since = None;
        }
        status.state = state;
        status.reason = reason.cloned();
        self.changes.notify_one();
    }

    /// Logs a change once, however often it is repeated.
    pub(crate) fn enter(&self, state: State, reason: Option<&Fault>) {
        if self.write().is(state, reason) {
            return;
        }
        self.show(state, reason);
        match (state, reason) {
            (State::Halted, Some(reason)) => tracing::error!(state = state.name(), "{reason}"),
            (_, Some(reason)) => tracing::warn!(state = state.name(), "{reason}"),
            (State::Standby, None) => {
                tracing::info!(state = state.name(), "another relay holds the slot")
            }
            (_, None) => tracing::info!(state = state.name(), "relaying"),
        }
    }
}
