//! Lag and dead letters as the database sees them, for `status` and for metrics.

use std::collections::BTreeMap;

use postrider_admin::operator::{self, Filter, Group};
use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{LetterState, Lsn, Result};
use postrider_postgres::Connection;
use postrider_replication::slot::Slot;
use postrider_store::existing;
use serde::Serialize;

/// What the server says of one relay.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Measurements {
    pub slot: String,
    /// Whether anything is reading the slot.
    pub active: bool,
    pub checkpoint_lsn: Lsn,
    pub checkpoint_age_seconds: f64,
    pub slot_lag_bytes: u64,
    pub retained_wal_bytes: u64,
    /// None where the server keeps WAL without limit.
    pub wal_headroom_bytes: Option<i64>,
    pub existing_rows_left: u64,
    pub dead_letters: BTreeMap<&'static str, u64>,
    pub dead_letter_groups: Vec<Group>,
}

impl Measurements {
    pub(crate) async fn take(connection: &Connection, name: &str) -> Result<Self> {
        let (slot, checkpoint) = (
            Slot::find(connection, name).await?,
            Checkpoint::require(connection, name).await?,
        );
        let groups = operator::summary(
            connection,
            &Filter {
                slot: name.into(),
                ..Filter::default()
            },
        )
        .await?;
        let count = |state: LetterState| {
            groups
                .iter()
                .filter(|group| group.state == state.name())
                .map(|group| group.count)
                .sum()
        };
        let rows = if checkpoint.phase == Phase::Backfilling {
            existing::total(connection, name).await?
        } else {
            0
        };
        // Without its slot, a relay is as far behind as its checkpoint is.
        let lag = slot
            .as_ref()
            .filter(|slot| !slot.is_lost)
            .map_or(checkpoint.bytes_behind, |slot| {
                slot.lag_bytes.max(checkpoint.bytes_behind)
            });
        Ok(Self {
            slot: name.into(),
            active: slot.as_ref().is_some_and(|slot| slot.active_pid.is_some()),
            checkpoint_lsn: checkpoint.acknowledgeable(),
            checkpoint_age_seconds: checkpoint.age_seconds,
            slot_lag_bytes: lag,
            retained_wal_bytes: slot.as_ref().map_or(0, |slot| slot.retained_bytes),
            wal_headroom_bytes: slot
                .filter(|slot| !slot.is_lost)
                .map_or(Some(0), |slot| slot.headroom_bytes),
            existing_rows_left: rows.saturating_sub(checkpoint.progress.watermark.ordinal),
            dead_letters: LetterState::ALL
                .into_iter()
                .map(|state| (state.name(), count(state)))
                .collect(),
            dead_letter_groups: groups,
        })
    }
}
