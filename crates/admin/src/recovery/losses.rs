//! What a recovery can't bring back, and when there is nothing of the kind.

use postrider_checkpoint::Checkpoint;
use postrider_event::{Result, UNDECODABLE};
use postrider_outbox::AfterPublish;
use postrider_postgres::Connection;
use postrider_replication::{slot::Slot, storage::DETACHED};
use postrider_routing::Field;
use tokio_postgres::types::Type;

use crate::{SourceConfig, find_table, mapping};

pub(super) const EMITTED_EVENTS: &str = "events from postrider.emit";
const DELETED_ROWS: &str = "rows that were deleted before the relay read them";
const DETACHED_ROWS: &str = "rows in a partition that is still detached";

/// The kinds of event that a hole may have missed, and that no table holds.
pub(crate) fn beyond_recovery(
    cause: &str,
    slot: Option<&Slot>,
    checkpoint: &Checkpoint,
) -> Vec<String> {
    let has_whole_backlog = slot.is_some_and(|slot| {
        let has_skipped = checkpoint.is_left_behind_by(slot.confirmed);
        !slot.is_lost && (!has_skipped || checkpoint.rests_at(slot.confirmed))
    });
    let mut kinds = vec![DELETED_ROWS.to_owned()];
    // Emitted events don't depend on the publication.
    if !has_whole_backlog || cause.starts_with(UNDECODABLE) {
        kinds.push(EMITTED_EVENTS.into());
    }
    if cause.ends_with(DETACHED) {
        kinds.push(DETACHED_ROWS.into());
    }
    kinds
}

/// Whether a person could save events that a recovery from this hole would give up.
pub(super) fn needs_preparation(cause: &str) -> bool {
    cause.ends_with(DETACHED) || cause.starts_with(UNDECODABLE)
}

/// Whether, by all signs, a recovery would bring back every event under its own id.
pub async fn would_be_whole(connection: &Connection, config: &SourceConfig) -> Result<bool> {
    let sql = "SELECT FROM pg_proc, aclexplode(proacl)
        WHERE pronamespace = to_regnamespace('postrider') AND proname = 'emit' AND grantee <> proowner";
    let is_emit_granted = !connection.rows(sql, &[]).await?.is_empty();
    if is_emit_granted || config.outboxes.is_empty() {
        return Ok(false);
    }
    let checkpoint = Checkpoint::load(connection, &config.slot).await?;
    for outbox in &config.outboxes {
        let table = find_table(connection, &outbox.table, checkpoint.as_ref()).await?;
        let guess = mapping::find(
            connection,
            &outbox.table,
            &outbox.reading,
            &table,
            checkpoint.as_ref(),
        )
        .await?;
        let id = guess
            .with_suggestions()
            .columns_among(Field::Id, &table.relation.columns);
        let sql = "SELECT FROM pg_stat_all_tables t WHERE n_tup_del > 0
            AND (relid = $1 OR $1 IN (SELECT a.relid::oid FROM pg_partition_ancestors(t.relid) a))";
        let deletes = connection.rows(sql, &[(&table.oid, Type::OID)]).await?;
        // Where the relay keeps rows, whoever deletes them can't know whether they were delivered.
        let loses_rows = outbox.after_publish == AfterPublish::Keep && !deletes.is_empty();
        if id.is_none() || loses_rows {
            return Ok(false);
        }
    }
    Ok(true)
}
