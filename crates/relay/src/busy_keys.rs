//! Names the keys that have the most events waiting. Only the config can tell a spooled row's key.

use std::{cmp::Reverse, collections::BTreeMap};

use postrider_checkpoint::Checkpoint;
use postrider_event::Result;
use postrider_postgres::Connection;
use postrider_store::{leader, spool};
use serde::Serialize;

use crate::{config::RelayConfig, dispatcher::Dispatcher};

const MOST_KEYS: usize = 5;

/// A key with events that wait in Postgres.
#[derive(Clone, Debug, Serialize)]
pub struct BusyKey {
    /// Its aggregate.
    pub aggregate: Option<String>,
    /// The key, unless the config finds none in its events.
    pub key: Option<String>,
    /// Its spooled messages, and the dead letters that hold it.
    pub waiting: u64,
}

/// The few keys with the most waiting, the busiest first.
pub async fn busiest_keys(config: &RelayConfig, connection: &Connection) -> Result<Vec<BusyKey>> {
    let slot = &config.source.slot;
    let checkpoint = Checkpoint::require(connection, slot).await?;
    let mut dispatcher = Dispatcher::new(config, &checkpoint);
    // A key has one count for each sink and one for its letters, so more are read than are shown.
    let limit = MOST_KEYS as i64 * 4;
    let mut counts = BTreeMap::new();
    for found in spool::busiest_keys(connection, slot, limit).await? {
        let binding = dispatcher.binding(&found.example).ok();
        let labels = binding.map(|binding| binding.labels(&found.example));
        let labels = labels.unwrap_or_default();
        *counts.entry((labels.aggregate, labels.key)).or_default() += found.messages;
    }
    for held in leader::most_held_keys(connection, slot, limit).await? {
        *counts.entry((held.aggregate, held.key)).or_default() += held.letters;
    }
    let mut keys: Vec<BusyKey> = counts
        .into_iter()
        .map(|((aggregate, key), waiting)| BusyKey {
            aggregate,
            key,
            waiting,
        })
        .collect();
    keys.sort_by_key(|key| Reverse(key.waiting));
    keys.truncate(MOST_KEYS);
    Ok(keys)
}
