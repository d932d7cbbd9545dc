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

use crate::setup::{lock::exclusively, objects};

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
    exclusively(connection, reset_locked(connection, plan)).await
}

async fn reset_locked(connection: &Connection, plan: &Plan) -> Result<Reset> {
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    schema::migrate(connection).await?;
    let found = Slot::find(connection, &plan.slot).await?;
    if let Some(pid) = found.as_ref().and_then(|slot| slot.active_pid) {
        let what = format!(
            "slot {:?} is being read (by server process {pid}), so its relay is not halted",
            plan.slot
        );
        let fix = "See `postrider status`. To reset all the same, stop the relay first.";
        return Err(Fault::setup(what, fix));
    }

    let mut owns_publication =
        checkpoint.owns_publication && checkpoint.publication == plan.publication;
    if !publication::exists(connection, &plan.publication).await? {
        connection
            .run(&objects::create_publication_sql(plan))
            .await?;
        owns_publication = true;
    } else if owns_publication {
        repair_publication(connection, plan).await?;
    }
    let fingerprint = Fingerprint::take(connection, plan).await?;
    fingerprint.require_coverage(&plan.publication, plan.tables())?;

    let kept_slot = found.as_ref().is_some_and(|slot| !slot.is_lost);
    let confirmed = repair_slot(connection, &plan.slot, found).await?;
    // The progress stays unless it no longer describes the slot.
    let has_moved = !checkpoint.is_of_this_wal || confirmed > checkpoint.acknowledgeable();
    let sighting = Sighting::take(connection, plan).await?;
    let gap_until = connection.end_of_wal().await?;

    let sql = "UPDATE postrider.checkpoints SET epoch = epoch + 1, incarnation = DEFAULT,
            cluster = DEFAULT, server_started = DEFAULT, clock_ids_until = DEFAULT, hole = NULL,
            publication = $2, fingerprint = $3, owns_slot = $4, owns_publication = $5,
            gap_until = $6, storage = $8, storage_snapshot = $9, saved_at = now(),
            start_lsn = coalesce($7, start_lsn),
            lsn = coalesce($7 - (phase = 'backfilling')::int, lsn),
            ordinal = CASE WHEN $7 IS NULL OR phase = 'backfilling' THEN ordinal ELSE 0 END,
            settled = CASE WHEN $7 IS NULL THEN settled ELSE '{}' END,
            partly_settled = CASE WHEN $7 IS NULL THEN partly_settled ELSE '[]' END
        WHERE slot = $1";
    let owns_slot = checkpoint.owns_slot || !kept_slot;
    let new_start = has_moved.then_some(PgLsn::from(confirmed.0));
    let parameters = [
        (&plan.slot as _, Type::TEXT),
        (&plan.publication as _, Type::TEXT),
        (&Json(&fingerprint) as _, Type::JSONB),
        (&owns_slot as _, Type::BOOL),
        (&owns_publication as _, Type::BOOL),
        (&PgLsn::from(gap_until.0) as _, Type::PG_LSN),
        (&new_start as _, Type::PG_LSN),
        (&Json(&sighting.storage) as _, Type::JSONB),
        (&sighting.snapshot as _, Type::TEXT),
    ];
    connection
        .run(&objects::create_emit_key_sql(&plan.slot))
        .await?;
    connection.rows(sql, &parameters).await?;
    let resumes_at = if has_moved || checkpoint.phase == Phase::Backfilling {
        confirmed
    } else {
        checkpoint.acknowledgeable()
    };
    Ok(Reset {
        kept_slot,
        resumes_at,
        gap_until,
    })
}

/// Makes Postrider's own publication carry the inserts of every table again.
async fn repair_publication(connection: &Connection, plan: &Plan) -> Result<()> {
    let name = &plan.publication;
    let mut fingerprint = Fingerprint::take(connection, plan).await?;
    if fingerprint.publication.is_none() {
        connection
            .run(&publication::publish_inserts_sql(name))
            .await?;
        fingerprint = Fingerprint::take(connection, plan).await?;
    }
    for table in plan.tables().filter(|table| !fingerprint.covers(table)) {
        connection
            .run(&publication::add_table_sql(name, table))
            .await?;
    }
    Ok(())
}

/// Creates the slot anew if it is gone or invalid, and returns where it stands.
async fn repair_slot(connection: &Connection, name: &str, found: Option<Slot>) -> Result<Lsn> {
    match found {
        Some(slot) if !slot.is_usable => {
            let what = format!("slot {name:?} now belongs to another database or program");
            let fix = "Drop that slot if nothing needs it, and reset again.";
            return Err(Fault::setup(what, fix));
        }
        Some(slot) if !slot.is_lost => return Ok(slot.confirmed),
        Some(_) => slot::remove(connection, name).await?,
        None => {}
    }
    Ok(objects::create_slot(connection, name).await?.start)
}
