//! A first run: schema, publication, slot, in that order.
//!
//! The `creating` row is committed before the slot exists. So after a crash at any point it is clear
//! whether a slot is ours, and a slot that is missing later is a hole and not a first run.

pub(crate) mod first_run;
pub(crate) mod lock;
mod missing_tables;
pub(crate) mod objects;
mod script;

use postrider_checkpoint::{
    Checkpoint, Phase, origin,
    table_spans::{self, Earlier},
};
use postrider_event::{FaultKind, Lsn, Position, Result};
use postrider_outbox::{Moment, Plan, Xid};
use postrider_postgres::{Connection, schema};
use postrider_replication::{
    publication::{self, Fingerprint},
    slot::{self, Slot},
    storage::Sighting,
};
use postrider_store::existing::{self, ExistingRows};
use tokio_postgres::types::{Json, PgLsn, Type};

use self::{first_run::FirstRun, lock::exclusively};
pub use self::{missing_tables::TableCensus, script::administrator_sql};
use crate::{Purpose, SourceConfig, can_run, mapping};

/// Creates a missing outbox table, unless the server could not relay it anyway.
pub async fn create_table(connection: &Connection, sql_name: &str) -> Result<()> {
    slot::require_logical_wal(connection).await?;
    connection.run(&objects::create_table_sql(sql_name)).await
}

/// Sets up a relay whose tables exist, and makes sure that it can run. Returns how many existing
/// rows it will send first.
pub async fn make_ready(
    connection: &Connection,
    config: &SourceConfig,
    choice: Option<ExistingRows>,
) -> Result<u64> {
    slot::require_logical_wal(connection).await?;
    loop {
        let plan = config.plan(connection).await?;
        match ensure(connection, &plan, choice).await {
            Err(fault) if fault.kind == FaultKind::TableChanged => tracing::warn!("{fault}"),
            Err(fault) => return Err(fault),
            Ok(()) => {
                can_run(connection, &plan, Purpose::Act).await?;
                mapping::log(&plan);
                return existing::total(connection, &plan.slot).await;
            }
        }
    }
}

/// Installs or migrates the schema alone, as a consumer's database needs it.
pub async fn schema_only(connection: &Connection) -> Result<()> {
    exclusively(connection, schema::migrate(connection)).await
}

/// Migrates the schema if an older version made it.
pub async fn bring_up_to_date(connection: &Connection) -> Result<()> {
    match schema::require(connection).await {
        Ok(()) => Ok(()),
        Err(_) => schema_only(connection).await,
    }
}

/// Whether there is nothing left for [`ensure`] to do.
pub async fn is_complete(connection: &Connection, slot: &str) -> Result<bool> {
    let checkpoint = Checkpoint::load(connection, slot).await?;
    Ok(
        checkpoint.is_some_and(|found| found.phase != Phase::Creating)
            && schema::require(connection).await.is_ok(),
    )
}

/// Creates or adopts whatever is missing.
pub async fn ensure(
    connection: &Connection,
    plan: &Plan,
    choice: Option<ExistingRows>,
) -> Result<()> {
    slot::require_logical_wal(connection).await?;
    // Fail before anything is created if this role can't replicate.
    objects::require_replication(connection).await?;
    let work = async {
        if Checkpoint::load(connection, &plan.slot).await?.is_none() {
            let first = FirstRun::decide(connection, plan, choice).await?;
            let declare = async {
                schema::migrate(connection).await?;
                connection.run(&first.sql(plan)).await?;
                Fingerprint::take(connection, plan)
                    .await?
                    .require_coverage(&plan.publication, plan.tables())
            };
            connection.atomically(declare).await?;
        }
        schema::migrate(connection).await?;
        match Checkpoint::load(connection, &plan.slot).await? {
            Some(checkpoint) if checkpoint.phase == Phase::Creating => {
                complete(connection, plan, &checkpoint, choice).await
            }
            _ => Ok(()),
        }
    };
    exclusively(connection, Box::pin(work)).await
}

/// A slot that was made earlier may stand before the time at which a table joined the publication.
/// This returns the cause of the hole if so.
async fn find_late_table(connection: &Connection, plan: &Plan) -> Result<Option<String>> {
    let sql = "SELECT (CASE WHEN owns_slot THEN c.xmin ELSE catalog_xmin END)::text::oid AS since
        FROM postrider.checkpoints c JOIN pg_replication_slots ON slot_name = slot WHERE slot = $1";
    let rows = connection.rows(sql, &[(&plan.slot, Type::TEXT)]).await?;
    let Some(since) = rows.first().and_then(|row| row.get("since")) else {
        return Ok(None);
    };
    let Plan {
        slot, publication, ..
    } = plan;
    for table in plan.tables() {
        if publication::has_rows_from_before_joining(connection, publication, table, since).await? {
            return Ok(Some(format!(
                "slot {slot:?} is older than the place of table {} in publication {publication:?}",
                table.name()
            )));
        }
    }
    Ok(None)
}

/// A transaction that is no later than any that an adopted slot holds, unless that slot is gone.
async fn oldest_in_slot(connection: &Connection, slot: &str, now: &Moment) -> Result<Option<Xid>> {
    let sql = "SELECT catalog_xmin::text::oid AS oldest
        FROM pg_replication_slots JOIN postrider.checkpoints ON slot = slot_name
        WHERE slot = $1 AND (start_lsn = '0/0' OR start_lsn >= confirmed_flush_lsn)";
    let rows = connection.rows(sql, &[(&slot, Type::TEXT)]).await?;
    let oldest: Option<u32> = rows.first().and_then(|row| row.get("oldest"));
    Ok(oldest.map(|low_bits| now.next.nearest(low_bits)))
}

/// The slot that a set-up goes on with.
enum StartingSlot {
    /// It was there already, and stood here.
    Adopted(Lsn),
    Created(objects::NewSlot),
}

async fn starting_slot(connection: &Connection, checkpoint: &Checkpoint) -> Result<StartingSlot> {
    // An administrator's script made it. If it is gone or has moved since, that is a hole.
    if checkpoint.start_lsn > Lsn(0) {
        return Ok(StartingSlot::Adopted(checkpoint.start_lsn));
    }
    if let Some(slot) = Slot::find(connection, &checkpoint.slot).await? {
        if checkpoint.existing_rows == ExistingRows::Skip && slot.confirmed > Lsn(0) {
            return Ok(StartingSlot::Adopted(slot.confirmed));
        }
        // An earlier attempt made it, and its snapshot is gone.
        slot::remove(connection, &checkpoint.slot).await?;
    }
    let created = objects::create_slot(connection, &checkpoint.slot).await?;
    Ok(StartingSlot::Created(created))
}

/// Takes a checkpoint out of the phase `creating`.
async fn complete(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
    choice: Option<ExistingRows>,
) -> Result<()> {
    let fingerprint = Fingerprint::take(connection, plan).await?;
    fingerprint.require_coverage(&plan.publication, plan.tables())?;
    let sighting = Sighting::take(connection, plan).await?;
    let before = Moment::now(connection).await?;
    let slot = starting_slot(connection, checkpoint).await?;
    let finish = async {
        let mut hole = None;
        let mut rows = 0;
        let mut horizon = Some(before.oldest_running);
        let start = match &slot {
            StartingSlot::Adopted(start) => {
                horizon = oldest_in_slot(connection, &plan.slot, &before).await?;
                hole = find_late_table(connection, plan).await?;
                *start
            }
            StartingSlot::Created(slot) => {
                let choice = choice.unwrap_or(checkpoint.existing_rows);
                rows = existing::copy(connection, plan, choice, &slot.snapshot).await?;
                slot.start
            }
        };
        let (phase, watermark) = if rows > 0 {
            ("backfilling", Position::before(start).lsn)
        } else {
            ("streaming", start)
        };
        let sql = "UPDATE postrider.checkpoints SET phase = $2, fingerprint = $3, start_lsn = $4,
                lsn = $5, publication = $6, storage = $7, storage_snapshot = $8, hole = $9,
                horizon = $10, existing_rows_end = $11
            WHERE slot = $1";
        let storage = Json(&sighting.storage);
        let marks = Json(&fingerprint);
        let start = PgLsn::from(start.0);
        let watermark = PgLsn::from(watermark.0);
        let parameters = [
            (&plan.slot as _, Type::TEXT),
            (&phase as _, Type::TEXT),
            (&marks as _, Type::JSONB),
            (&start as _, Type::PG_LSN),
            (&watermark as _, Type::PG_LSN),
            (&plan.publication as _, Type::TEXT),
            (&storage as _, Type::JSONB),
            (&sighting.snapshot as _, Type::TEXT),
            (&hole as _, Type::TEXT),
            (&horizon.map(Xid::stored) as _, Type::INT8),
            (&(rows as i64) as _, Type::INT8),
        ];
        connection.rows(sql, &parameters).await?;
        table_spans::note_cleanup(connection, plan, Earlier::Forgotten).await?;
        origin::stamp(connection, &plan.slot).await?;
        connection
            .run(&objects::create_emit_key_sql(&plan.slot))
            .await?;
        tracing::info!(slot = plan.slot, existing_rows = rows, "the slot is set up");
        Ok(())
    };
    connection.atomically(finish).await
}
