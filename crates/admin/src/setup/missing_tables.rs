//! The configured tables that `postrider setup` has to create.

use postrider_checkpoint::Checkpoint;
use postrider_event::Result;
use postrider_outbox::Table;
use postrider_postgres::Connection;

use crate::{OutboxConfig, SourceConfig};

/// The configured tables, by whether they exist.
#[derive(Debug, Default)]
pub struct TableCensus {
    pub(super) present: Vec<OutboxConfig>,
    /// The SQL names of those that don't.
    pub missing: Vec<String>,
}

impl TableCensus {
    /// A table that the checkpoint knows is never missing: it was renamed, or its loss is a hole.
    pub async fn take(connection: &Connection, config: &SourceConfig) -> Result<Self> {
        let checkpoint = Checkpoint::load(connection, &config.slot).await?;
        let known = checkpoint
            .map(|found| found.fingerprint.tables)
            .unwrap_or_default();
        let mut census = Self::default();
        for outbox in &config.outboxes {
            let name = &outbox.table;
            if known.contains_key(name) || Table::find(connection, name).await?.oid.is_some() {
                census.present.push(outbox.clone());
            } else {
                census
                    .missing
                    .push(Table::sql_name_for(connection, name).await?);
            }
        }
        Ok(census)
    }
}
