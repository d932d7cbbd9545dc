//! Going on after a hole.

use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Fault, Lsn, Result};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, schema};
use postrider_replication::{
    publication::{self, Fingerprint},
    slot::{self, Slot},
    storage::Sighting,
};
use tokio_postgres::types::{Json, PgLsn, Type};

use crate::setup;

/// What [`reset`] did.
#[derive(Clone, Copy, Debug)]
pub struct Reset {
    /// Whether the slot and its backlog were kept.
    pub kept_slot: bool,
    /// Where the relay goes on from.
    pub resumes_at: Lsn,
    /// Events that committed before this may be missing.
    pub gap_until: Lsn,
}

/// Accepts that events may be missing, and makes the checkpoint agree with the slot and the
/// publication as they are now. Dead letters and unsent existing rows stay.
pub async fn reset(connection: &Connection, plan: &Plan) -> Result<Reset> {
    let work = async {
        let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
        schema::migrate(connection).await?;
        let found = Slot::find(connection, &plan.slot).await?;
        if let Some(pid) = found.as_ref().and_then(|slot| slot.active_pid) {
            let what = format!(
                "slot {:?} is being read (by server process {pid}), so its relay is not halted",
                plan.slot
            );
            return Err(Fault::setup(
                what,
                "See `postrider status`. To reset all the same, stop the relay first.",
            ));
        }
        let owns_publication = repair_publication(connection, plan, &checkpoint).await?;
        let fingerprint = Fingerprint::take(connection, plan).await?;
        fingerprint.require_coverage(&plan.publication, plan.tables())?;
        let (kept_slot, confirmed) = match found {
            Some(slot) if !slot.is_usable => {
                let what = format!(
                    "slot {:?} now belongs to another database or program",
                    plan.slot
                );
                return Err(Fault::setup(
                    what,
                    "Drop that slot if nothing needs it, and reset again.",
                ));
            }
            Some(slot) if !slot.is_lost => (true, slot.confirmed),
            lost => {
                if lost.is_some() {
                    slot::remove(connection, &plan.slot).await?;
                }
                (false, setup::create_slot(connection, &plan.slot).await?.0)
            }
        };
        let moved = !checkpoint.is_of_this_wal || confirmed > checkpoint.acknowledgeable();
        let sighting = Sighting::take(connection, plan).await?;
        let storage = Json(&sighting.storage);
        let gap_until = connection.end_of_wal().await?;
        let sql = "UPDATE postrider.checkpoints SET epoch = epoch + 1, incarnation = DEFAULT, cluster = DEFAULT,
                server_started = DEFAULT, clock_ids_until = DEFAULT, hole = NULL, storage = $8, storage_snapshot = $9,
                publication = $2, fingerprint = $3, owns_slot = $4, owns_publication = $5, gap_until = $6, saved_at = now(),
                start_lsn = coalesce($7, start_lsn), lsn = coalesce($7 - (phase = 'backfilling')::int, lsn),
                ordinal = CASE WHEN $7 IS NULL OR phase = 'backfilling' THEN ordinal ELSE 0 END,
                settled = CASE WHEN $7 IS NULL THEN settled ELSE '{}' END,
                partly_settled = CASE WHEN $7 IS NULL THEN partly_settled ELSE '[]' END
            WHERE slot = $1";
        let (marks, owns_slot) = (Json(&fingerprint), checkpoint.owns_slot || !kept_slot);
        let (gap, restart) = (
            PgLsn::from(gap_until.0),
            moved.then_some(PgLsn::from(confirmed.0)),
        );
        let parameters = [
            (&plan.slot as _, Type::TEXT),
            (&plan.publication as _, Type::TEXT),
            (&marks as _, Type::JSONB),
            (&owns_slot as _, Type::BOOL),
            (&owns_publication as _, Type::BOOL),
            (&gap as _, Type::PG_LSN),
            (&restart as _, Type::PG_LSN),
            (&storage as _, Type::JSONB),
            (&sighting.snapshot as _, Type::TEXT),
        ];
        connection.run(&setup::emit_key_sql(&plan.slot)).await?;
        connection.rows(sql, &parameters).await?;
        let resumes_at = if moved || checkpoint.phase == Phase::Backfilling {
            confirmed
        } else {
            checkpoint.acknowledgeable()
        };
        Ok(Reset {
            kept_slot,
            resumes_at,
            gap_until,
        })
    };
    setup::exclusively(connection, work).await
}

/// Mends a publication that is Postrider's own. Returns whether it is.
async fn repair_publication(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
) -> Result<bool> {
    if !publication::exists(connection, &plan.publication).await? {
        let tables: Vec<&str> = plan.tables().map(|table| &*table.sql_name).collect();
        connection
            .run(&publication::create_sql(&plan.publication, &tables))
            .await?;
        return Ok(true);
    }
    let owned = checkpoint.owns_publication && checkpoint.publication == plan.publication;
    if owned {
        if Fingerprint::take(connection, plan)
            .await?
            .publication
            .is_none()
        {
            connection
                .run(&publication::publish_inserts_sql(&plan.publication))
                .await?;
        }
        let fingerprint = Fingerprint::take(connection, plan).await?;
        for table in plan.tables().filter(|table| !fingerprint.covers(table)) {
            connection
                .run(&publication::add_table_sql(&plan.publication, table))
                .await?;
        }
    }
    Ok(owned)
}
