//! All that is outside the relay.

use std::{fmt, time::Duration};

use fastrand::Rng;
use postrider_engine::Time;
use postrider_event::{FaultKind, Request};

use crate::{
    audit::{Audit, Queues},
    broker::Broker,
    label::Label,
    postgres::Postgres,
    wal::Wal,
};

/// Whether a schedule tells what happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tracing {
    /// It is silent.
    Off,
    /// It prints each step that changes something.
    Print,
}

pub(crate) struct World {
    pub random: Rng,
    pub now: Time,
    pub tracing: Tracing,
    pub wal: Wal,
    pub postgres: Postgres,
    pub broker: Broker,
    pub audit: Audit,
    /// While it is set, every save fails with it.
    pub save_fault: Option<FaultKind>,
    /// Whether anyone has deleted a letter by SQL, which a leader notices only later.
    pub has_deleted_letters: bool,
    /// How long a save takes that marks rows. It stays so in the calm.
    pub cleanup_takes: Duration,
}

impl World {
    pub(crate) fn new(seed: u64, tracing: Tracing) -> Self {
        let mut random = Rng::with_seed(seed);
        Self {
            now: Time::ZERO,
            tracing,
            wal: Wal::new(&mut random),
            postgres: Postgres::default(),
            broker: Broker::default(),
            audit: Audit::default(),
            save_fault: None,
            has_deleted_letters: false,
            cleanup_takes: Duration::ZERO,
            random,
        }
    }

    pub(crate) fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    pub(crate) fn trace(&self, what: fmt::Arguments<'_>) {
        if self.tracing == Tracing::Print {
            println!("{:>8.3} {what}", self.now.as_secs_f64());
        }
    }

    /// Queues take a message from the leader of this epoch.
    pub(crate) fn arrive(&mut self, label: Label, queues: Queues, epoch: u32) {
        self.trace(format_args!("broker: {label} reaches {queues:?}"));
        assert!(
            self.wal.events[label.event].deliver_at <= Some(self.now),
            "schedule: {label} arrives before its time"
        );
        if epoch != self.postgres.epoch {
            // A frozen leader that wakes may repeat what it had read, and the new one sends it too.
            self.audit.allow_repeat(label.event, label.target);
        } else if let Some(replayed) = label.replayed
            && let Some(row) = self.postgres.rows.get(&replayed.letter)
        {
            assert!(
                row.letter.request != Some(Request::Discard),
                "requests: {label} is published after its discard was accepted"
            );
            assert!(
                row.edits == replayed.edits,
                "requests: {label} is published without an edit that was accepted"
            );
        }
        self.audit.arrived(label, queues, &self.wal);
    }
}
