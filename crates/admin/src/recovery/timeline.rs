//! Keeps ids that a failover or a point-in-time restore has freed from being taken for repeats.

use postrider_checkpoint::Checkpoint;
use postrider_event::Result;
use postrider_outbox::{Plan, succession};
use postrider_postgres::Connection;
use postrider_replication::slot::Slot;
use tokio_postgres::types::{Json, Type};

/// Gives the tables' new rows another source if the slot was lost with a change of timeline. A slot that is kept
/// may hold rows that were sent, and gives all its rows the newest source, so nothing changes then.
///
/// The identities are stored before a slot is made, since a second try would keep that slot.
pub(crate) async fn follow_timeline(
    connection: &Connection,
    plan: &mut Plan,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let slot = Slot::find(connection, &plan.slot).await?;
    if !checkpoint.is_of_this_cluster || slot.is_some_and(|slot| !slot.is_lost) {
        return Ok(());
    }
    for outbox in &mut plan.outboxes {
        let table = &mut outbox.table;
        let mut marks = checkpoint.fingerprint.tables.iter();
        let Some((name, mark)) = marks.find(|(_, mark)| mark.oid == table.oid) else {
            continue;
        };
        let stored = mark
            .identity
            .as_ref()
            .and_then(|then| then.timeline.as_ref());
        if stored.is_none() || stored == table.identity.timeline.as_ref() {
            continue;
        }
        let id_column = outbox.id_column.as_deref();
        let identity = succession::identity_on_new_timeline(connection, table, id_column).await?;
        let sql = "UPDATE postrider.checkpoints
            SET fingerprint = jsonb_set(fingerprint, ARRAY['tables', $2, 'identity'], $3) WHERE slot = $1";
        let parameters = [
            (&plan.slot as _, Type::TEXT),
            (name as _, Type::TEXT),
            (&Json(&identity) as _, Type::JSONB),
        ];
        connection.rows(sql, &parameters).await?;
        table.set_identity(identity);
    }
    Ok(())
}
