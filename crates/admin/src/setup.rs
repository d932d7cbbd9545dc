//! A first run: schema, publication, slot, in that order.
//!
//! The `creating` row is committed before the slot exists. So after a crash at any point it is clear
//! whether a slot is ours, and a slot that is missing later is a hole and not a first run.

mod script;

use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Fault, Lsn, Position, Result};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, quote_literal, schema};
use postrider_replication::{
    Link,
    publication::{self, Fingerprint},
    slot::{self, Slot},
    storage::Sighting,
};
use postrider_store::existing::{self, ExistingRows};
use tokio_postgres::types::{Json, PgLsn, Type};

pub use self::script::administrator_sql;

/// The outbox table that `postrider setup` creates if there is none.
pub fn create_table_sql(sql_name: &str) -> String {
    format!(
        "CREATE TABLE {sql_name} (
    id             uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregate_type text,
    aggregate_id   text,
    type           text,
    payload        jsonb,
    version        integer NOT NULL DEFAULT 1,
    correlation_id text,
    causation_id   text,
    traceparent    text,
    headers        jsonb,
    created_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    published_at   timestamptz
);"
    )
}

/// Runs `work` while no other session changes the set-up.
pub(crate) async fn exclusively<T>(
    connection: &Connection,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let lock = [(&schema::SETUP_LOCK as _, Type::INT8)];
    // A statement that waited for the lock would hold a snapshot, which slot creation may wait for.
    for tries in 0_u64.. {
        if connection
            .row("SELECT pg_try_advisory_lock($1)", &lock)
            .await?
            .get(0)
        {
            break;
        } else if tries % 300 == 20 {
            tracing::warn!(
                key = schema::SETUP_LOCK,
                "waiting for another session's set-up, which holds an advisory lock"
            );
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    let outcome = work.await;
    let unlocked = connection.row("SELECT pg_advisory_unlock($1)", &lock).await;
    outcome.and_then(|value| unlocked.map(|_| value))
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
    Link::new(connection.replication_socket().await?)
        .identify()
        .await?;
    let work = async {
        if Checkpoint::load(connection, &plan.slot).await?.is_none() {
            let first = first_run(connection, plan, choice).await?;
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
    exclusively(connection, work).await
}

/// Fails where a first run without `--existing-rows` would refuse to start. It changes nothing.
pub async fn rehearse(connection: &Connection, plan: &Plan) -> Result<()> {
    first_run(connection, plan, None).await.map(drop)
}

/// What a first run is going to do.
struct FirstRun {
    owns_slot: bool,
    owns_publication: bool,
    existing_rows: ExistingRows,
}

async fn first_run(
    connection: &Connection,
    plan: &Plan,
    choice: Option<ExistingRows>,
) -> Result<FirstRun> {
    let (name, owns_publication) = (
        &plan.slot,
        !publication::exists(connection, &plan.publication).await?,
    );
    let Some(slot) = Slot::find(connection, name).await? else {
        for outbox in &plan.outboxes {
            if choice == Some(ExistingRows::Unpublished) {
                outbox.published_at_sql()?;
            } else if choice.is_none() && outbox.table.has_rows(connection).await? {
                return Err(Fault::setup(
                    format!(
                        "table {} already has rows, and a new slot sees only later ones",
                        outbox.table.name()
                    ),
                    "Say what to do with them: --existing-rows publish, unpublished (where published_at is NULL) or skip.",
                ));
            }
        }
        // Rows that arrive between this look and the slot's creation must be sent too.
        return Ok(FirstRun {
            owns_slot: true,
            owns_publication,
            existing_rows: choice.unwrap_or(ExistingRows::Publish),
        });
    };
    let (what, fix) = if !slot.is_usable || slot.is_lost {
        (
            "is invalid, or does not decode this database with pgoutput".into(),
            "Choose another name with --slot.",
        )
    } else if let Some(pid) = slot.active_pid {
        (
            format!("is being read by another program (server process {pid})"),
            "Stop that program, or choose another name with --slot.",
        )
    } else if slot.is_two_phase {
        return Err(slot::two_phase_fault(name));
    } else if owns_publication {
        (
            format!(
                "exists, but publication {:?} does not, and one made now would not cover its backlog",
                plan.publication
            ),
            "Name the slot's own publication with --publication.",
        )
    } else if choice.is_some_and(|choice| choice != ExistingRows::Skip) {
        (
            "exists, so it has no snapshot to send existing rows from".into(),
            "Leave out --existing-rows, and use `postrider backfill`.",
        )
    } else {
        return Ok(FirstRun {
            owns_slot: false,
            owns_publication,
            existing_rows: ExistingRows::Skip,
        });
    };
    Err(Fault::setup(format!("slot {name:?} {what}"), fix))
}

impl FirstRun {
    fn sql(&self, plan: &Plan) -> String {
        let tables: Vec<&str> = plan.tables().map(|table| &*table.sql_name).collect();
        let create = if self.owns_publication {
            publication::create_sql(&plan.publication, &tables) + "\n"
        } else {
            String::new()
        };
        format!(
            "{create}INSERT INTO postrider.checkpoints (slot, phase, publication, owns_slot, owns_publication, existing_rows)
    VALUES ({}, 'creating', {}, {}, {}, '{}');\n",
            quote_literal(&plan.slot),
            quote_literal(&plan.publication),
            self.owns_slot,
            self.owns_publication,
            self.existing_rows.name()
        )
    }
}

pub(crate) fn emit_key_sql(slot: &str) -> String {
    format!(
        "INSERT INTO postrider.emit_keys (slot) VALUES ({}) ON CONFLICT DO NOTHING;\n",
        quote_literal(slot)
    )
}

/// Creates a slot, and returns where it starts, its snapshot, and the link that keeps that alive.
pub(crate) async fn create_slot(
    connection: &Connection,
    name: &str,
) -> Result<(Lsn, String, Link)> {
    tracing::info!(
        slot = name,
        "creating the slot, which waits for open transactions to end"
    );
    let mut link = Link::new(connection.replication_socket().await?);
    let (start, snapshot) = link.create_slot(name, connection.version()).await?;
    Ok((start, snapshot, link))
}

/// A slot that was made earlier may stand before the time at which a table joined the publication.
async fn late_table(connection: &Connection, plan: &Plan) -> Result<Option<String>> {
    let sql = "SELECT (CASE WHEN owns_slot THEN c.xmin ELSE catalog_xmin END)::text::oid
        FROM postrider.checkpoints c JOIN pg_replication_slots ON slot_name = slot WHERE slot = $1";
    let found = connection
        .rows(sql, &[(&plan.slot, Type::TEXT)])
        .await?
        .pop();
    let Some(since) = found.and_then(|row| row.get(0)) else {
        return Ok(None);
    };
    for table in plan.tables() {
        if publication::has_rows_from_before_joining(connection, &plan.publication, table, since)
            .await?
        {
            return Ok(Some(format!(
                "slot {:?} is older than the place of table {} in publication {:?}",
                plan.slot,
                table.name(),
                plan.publication
            )));
        }
    }
    Ok(None)
}

async fn complete(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
    choice: Option<ExistingRows>,
) -> Result<()> {
    let fingerprint = Fingerprint::take(connection, plan).await?;
    fingerprint.require_coverage(&plan.publication, plan.tables())?;
    let sighting = Sighting::take(connection, plan).await?;
    let found = Slot::find(connection, &plan.slot).await?;
    let (start, snapshot) = match found {
        // An administrator's script made it. If it is gone or has moved since, that is a hole.
        _ if checkpoint.start_lsn > Lsn(0) => (checkpoint.start_lsn, None),
        Some(slot) if checkpoint.existing_rows == ExistingRows::Skip && slot.confirmed > Lsn(0) => {
            (slot.confirmed, None)
        }
        _ => {
            if found.is_some() {
                // An earlier attempt made it, and its snapshot is gone.
                slot::remove(connection, &plan.slot).await?;
            }
            let (start, snapshot, link) = create_slot(connection, &plan.slot).await?;
            (start, Some((snapshot, link)))
        }
    };
    let hole = if snapshot.is_none() {
        late_table(connection, plan).await?
    } else {
        None
    };
    let finish = async {
        let rows = match &snapshot {
            Some((snapshot, _link)) => {
                existing::copy(
                    connection,
                    plan,
                    choice.unwrap_or(checkpoint.existing_rows),
                    snapshot,
                )
                .await?
            }
            None => 0,
        };
        let (phase, watermark) = if rows > 0 {
            ("backfilling", Position::before(start).lsn)
        } else {
            ("streaming", start)
        };
        let sql = "UPDATE postrider.checkpoints SET phase = $2, fingerprint = $3, start_lsn = $4, lsn = $5, publication = $6,
            storage = $7, storage_snapshot = $8, hole = $9 WHERE slot = $1";
        let storage = Json(&sighting.storage);
        let (marks, start, watermark) = (
            Json(&fingerprint),
            PgLsn::from(start.0),
            PgLsn::from(watermark.0),
        );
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
        ];
        connection.rows(sql, &parameters).await?;
        connection.run(&emit_key_sql(&plan.slot)).await?;
        tracing::info!(slot = plan.slot, existing_rows = rows, "the slot is set up");
        Ok(())
    };
    connection.atomically(finish).await
}
