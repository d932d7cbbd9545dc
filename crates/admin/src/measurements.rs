//! Lag and dead letters as the database sees them, for `status` and for metrics.

use std::collections::BTreeMap;

use postrider_checkpoint::{
    Checkpoint, Phase,
    record::{self, HoleRecord},
};
use postrider_event::{LetterState, Lsn, Result};
use postrider_postgres::Connection;
use postrider_replication::slot::Slot;
use postrider_store::{existing, schedule, spool};
use serde::Serialize;

use crate::operator::{self, Filter, Group};

/// What the server says of one relay.
#[derive(Clone, Debug, Serialize)]
pub struct Measurements {
    /// Its slot.
    pub slot: String,
    /// Whether anything is reading the slot.
    pub active: bool,
    /// How far it has saved its progress.
    pub checkpoint_lsn: Lsn,
    /// The time since its last save.
    pub checkpoint_age_seconds: f64,
    /// The WAL that it has yet to get through.
    pub slot_lag_bytes: u64,
    /// The WAL that its slot keeps on the server's disk.
    pub retained_wal_bytes: u64,
    /// How much more WAL can be written before the slot is lost.
    /// None where the server keeps WAL without limit.
    pub wal_headroom_bytes: Option<i64>,
    /// The existing rows that it has yet to send.
    pub existing_rows_left: u64,
    /// What waits in its spool.
    pub spool: spool::Summary,
    /// The events that wait for their time.
    pub scheduled: schedule::Summary,
    /// Its gaps, and the latest holes that are closed.
    pub holes: Vec<HoleRecord>,
    /// How many dead letters are in each state.
    pub dead_letters: BTreeMap<&'static str, u64>,
    /// Its dead letters by state, reason and route.
    pub dead_letter_groups: Vec<Group>,
}

impl Measurements {
    /// Measures the relay with this slot.
    pub async fn take(connection: &Connection, name: &str) -> Result<Self> {
        let slot = Slot::find(connection, name).await?;
        let checkpoint = Checkpoint::require(connection, name).await?;
        let groups = operator::summary(connection, &Filter::all(name)).await?;
        let mut dead_letters = BTreeMap::new();
        for state in LetterState::ALL.map(LetterState::name) {
            let in_state = groups.iter().filter(|group| group.state == state);
            dead_letters.insert(state, in_state.map(|group| group.count).sum());
        }
        let existing_rows = match checkpoint.phase {
            Phase::Backfilling => existing::total(connection, name).await?,
            Phase::Creating | Phase::Streaming => 0,
        };
        let valid_slot = slot.as_ref().filter(|slot| !slot.is_lost);
        // Without its slot, a relay is as far behind as its checkpoint is.
        let slot_lag = valid_slot.map_or(0, |slot| slot.lag_bytes);
        Ok(Self {
            slot: name.into(),
            active: slot.as_ref().is_some_and(|slot| slot.active_pid.is_some()),
            checkpoint_lsn: checkpoint.acknowledgeable(),
            checkpoint_age_seconds: checkpoint.age_seconds,
            slot_lag_bytes: slot_lag.max(checkpoint.bytes_behind),
            retained_wal_bytes: slot.as_ref().map_or(0, |slot| slot.retained_bytes),
            wal_headroom_bytes: valid_slot.map_or(Some(0), |slot| slot.headroom_bytes),
            existing_rows_left: existing_rows.saturating_sub(checkpoint.progress.watermark.ordinal),
            spool: spool::summary(connection, name).await?,
            scheduled: schedule::summary(connection, name).await?,
            holes: record::list(connection, &checkpoint).await?,
            dead_letters,
            dead_letter_groups: groups,
        })
    }

    /// The age of the oldest dead letter, or 0 if there is none.
    pub fn oldest_letter_seconds(&self) -> f64 {
        let ages = self
            .dead_letter_groups
            .iter()
            .map(|group| group.oldest_age_seconds);
        ages.fold(0.0, f64::max)
    }
}
