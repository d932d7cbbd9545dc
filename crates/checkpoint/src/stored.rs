//! The checkpoint's row.

use std::time::{SystemTime, UNIX_EPOCH};

use postrider_event::{Fault, Lsn, Position, Progress, Result};
use postrider_postgres::{Connection, schema};
use postrider_replication::{
    emitted::EmitKey, publication::Fingerprint, slot::lsn, storage::Sighting,
};
use postrider_store::existing::ExistingRows;
use tokio_postgres::{
    Row,
    types::{FromSql, Json, Type},
};

/// How far a slot's set-up has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The slot may not exist yet.
    Creating,
    /// Existing rows are being sent.
    Backfilling,
    /// The WAL is being read.
    Streaming,
}

/// A slot's row in `postrider.checkpoints`.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The slot.
    pub slot: String,
    /// How far its set-up has got.
    pub phase: Phase,
    /// Changes whenever the slot's history is cut.
    pub incarnation: String,
    /// Whether Postgres has been started since then.
    pub was_restarted: bool,
    /// The columns that have stood for each field. Only the relay knows its layout.
    pub column_history: serde_json::Value,
    /// The publication that the fingerprint is of.
    pub publication: String,
    /// The publication as it was while `progress` was made.
    pub fingerprint: Fingerprint,
    /// Whether Postrider created the slot.
    pub owns_slot: bool,
    /// Whether Postrider created the publication.
    pub owns_publication: bool,
    /// Where the slot stood when it was created or adopted.
    pub start_lsn: Lsn,
    /// An operator has accepted that events before this may be missing.
    pub gap_until: Lsn,
    /// Which events are settled.
    pub progress: Progress,
    /// Seconds since the last save.
    pub age_seconds: f64,
    /// The WAL after the watermark.
    pub bytes_behind: u64,
    pub(crate) hole: Option<String>,
    /// What the set-up was told to do with existing rows.
    pub existing_rows: ExistingRows,
    /// Whether its positions are places in this server's WAL.
    pub is_of_this_wal: bool,
    /// Since when events may be missing if there is a hole, in words.
    pub(crate) complete_until: String,
    /// The tables' storage as the last save saw it.
    pub(crate) storage: Option<Sighting>,
}

/// A column that a migration added. Commands that change nothing also read a schema that awaits it.
fn added_later<'a, T: FromSql<'a>>(row: &'a Row, column: &str) -> Option<T> {
    row.try_get(column).ok()
}

/// An event can't have committed after the save that covers it. If it seems so, the clock was set back, and
/// events that are missing may have earlier times than it has.
fn in_words(complete_until: Option<SystemTime>, latest_possible: SystemTime) -> String {
    match complete_until {
        None => "the relay was set up".into(),
        Some(time) if time > latest_possible => {
            "the database's clock was set back, or earlier,".into()
        }
        Some(time) => {
            let time = jiff::Timestamp::try_from(time).unwrap_or_default();
            time.strftime("%F %T+00").to_string()
        }
    }
}

impl Checkpoint {
    /// The slot's checkpoint, if it has one.
    pub async fn load(connection: &Connection, slot: &str) -> Result<Option<Self>> {
        if schema::version(connection).await? == 0 {
            return Ok(None);
        }
        let sql = "SELECT *, incarnation::text AS incarnation_text, extract(epoch FROM now() - saved_at)::float8 AS age,
                greatest(pg_current_wal_lsn() - lsn, 0)::bigint AS bytes_behind,
                cluster = (pg_control_system()).system_identifier AND lsn <= pg_current_wal_insert_lsn() AS is_of_this_wal,
                server_started <> pg_postmaster_start_time() AS was_restarted,
                least(saved_at, now()) AS latest_possible
            FROM postrider.checkpoints WHERE slot = $1";
        let Some(row) = connection.rows(sql, &[(&slot, Type::TEXT)]).await?.pop() else {
            return Ok(None);
        };
        let damaged = |_| {
            Fault::setup(
                format!("the checkpoint of slot {slot:?} is damaged"),
                "Restore its row from a backup.",
            )
        };
        let position = |pair: &[i64]| Position {
            lsn: Lsn(pair[0] as u64),
            ordinal: pair[1] as u64,
        };
        let settled: Vec<i64> = row.get("settled");
        let existing_rows = ExistingRows::ALL
            .into_iter()
            .find(|choice| choice.name() == row.get::<_, &str>("existing_rows"));
        let complete_until: Option<SystemTime> = added_later(&row, "complete_until");
        Ok(Some(Self {
            slot: slot.into(),
            phase: match row.get("phase") {
                "creating" => Phase::Creating,
                "backfilling" => Phase::Backfilling,
                _ => Phase::Streaming,
            },
            incarnation: row.get("incarnation_text"),
            was_restarted: row.get("was_restarted"),
            column_history: added_later(&row, "column_history").unwrap_or_default(),
            publication: row.get("publication"),
            fingerprint: row
                .try_get::<_, Option<Json<_>>>("fingerprint")
                .map_err(damaged)?
                .map(|json| json.0)
                .unwrap_or_default(),
            owns_slot: row.get("owns_slot"),
            owns_publication: row.get("owns_publication"),
            start_lsn: lsn(row.get("start_lsn")),
            gap_until: lsn(row.get("gap_until")),
            progress: Progress {
                watermark: Position {
                    lsn: lsn(row.get("lsn")),
                    ordinal: row.get::<_, i64>("ordinal") as u64,
                },
                sequence: row.get::<_, i64>("sequence") as u64,
                clock_ids_until: added_later(&row, "clock_ids_until").map_or(Lsn(u64::MAX), lsn),
                complete_until: complete_until
                    .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
                    .map(|elapsed| elapsed.as_micros() as i64),
                settled: settled
                    .chunks_exact(4)
                    .map(|range| position(range)..position(&range[2..]))
                    .collect(),
                partly_settled: row
                    .try_get::<_, Json<_>>("partly_settled")
                    .map_err(damaged)?
                    .0,
            },
            age_seconds: row.get("age"),
            hole: row.get("hole"),
            bytes_behind: row.get::<_, i64>("bytes_behind") as u64,
            existing_rows: existing_rows.unwrap_or(ExistingRows::Publish),
            is_of_this_wal: row.get("is_of_this_wal"),
            complete_until: in_words(complete_until, row.get("latest_possible")),
            storage: added_later(&row, "storage")
                .zip(added_later(&row, "storage_snapshot"))
                .map(|(Json(storage), snapshot)| Sighting { storage, snapshot }),
        }))
    }

    /// The checkpoint of a slot whose set-up is complete.
    pub async fn require(connection: &Connection, slot: &str) -> Result<Self> {
        let checkpoint = Self::load(connection, slot)
            .await?
            .filter(|found| found.phase != Phase::Creating);
        checkpoint.ok_or_else(|| {
            let what = format!(
                "no relay with slot {slot:?} is set up in database {}",
                connection.target().database()
            );
            Fault::setup(what, "Run `postrider setup`, or name the slot with --slot.")
        })
    }

    /// The furthest that the slot may be acknowledged.
    pub fn acknowledgeable(&self) -> Lsn {
        self.progress.watermark.lsn.max(self.start_lsn)
    }
}

/// The key that `postrider.emit` signs this slot's messages with.
pub async fn emit_key(connection: &Connection, slot: &str) -> Result<EmitKey> {
    let rows = connection
        .rows(
            "SELECT secret FROM postrider.emit_keys WHERE slot = $1",
            &[(&slot, Type::TEXT)],
        )
        .await?;
    let secret = rows.first().map(|row| row.get(0)).ok_or_else(|| {
        Fault::halt(
            format!("the row of slot {slot:?} in postrider.emit_keys is gone, so emitted events can't be recognised"),
            "Restore it from a backup, or run `postrider reset --accept-gap` to go on without those events.",
        )
    })?;
    Ok(EmitKey::new(slot, secret))
}
