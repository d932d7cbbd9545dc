//! The checkpoint's row.

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{SystemTime, UNIX_EPOCH},
};

use postrider_event::{BrokerId, Fault, Lsn, Position, Progress, Result, StreamMarks};
use postrider_outbox::Xid;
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
    /// Rows that a set-up or a recovery has copied are being sent.
    Backfilling,
    /// The WAL is being read.
    Streaming,
}

impl Phase {
    /// The name that is stored.
    pub fn name(self) -> &'static str {
        match self {
            Self::Creating => "creating",
            Self::Backfilling => "backfilling",
            Self::Streaming => "streaming",
        }
    }
}

/// A slot's row in `postrider.checkpoints`.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The slot.
    pub slot: String,
    /// How far its set-up has got.
    pub phase: Phase,
    /// Each new leader raises it.
    pub(crate) epoch: i64,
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
    /// The events of every transaction before this are settled, stored, or in a hole that is on record.
    pub horizon: Option<Xid>,
    /// By table, the first transaction whose rows are marked or deleted once they are delivered.
    pub cleaned_since: BTreeMap<String, Xid>,
    /// The number after that of the last row that was copied to go ahead of `start_lsn`.
    pub existing_rows_end: u64,
    /// Whether `run --once` may have moved the slot past the watermark.
    pub(crate) may_rest: bool,
    /// Seconds since the last save.
    pub age_seconds: f64,
    /// The WAL after the watermark.
    pub bytes_behind: u64,
    /// The cause of a hole that a leader has found.
    pub(crate) hole: Option<String>,
    /// What the set-up was told to do with existing rows.
    pub existing_rows: ExistingRows,
    /// Whether its positions are places in this server's WAL.
    pub is_of_this_wal: bool,
    /// The system identifier of the cluster that it was written in.
    pub cluster: i64,
    /// Whether that is this cluster.
    pub is_of_this_cluster: bool,
    /// False while the schema awaits the migration that adds them.
    pub has_recovery_tables: bool,
    /// Since when events may be missing if there is a hole, in words.
    pub complete_until: String,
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

/// The default broker's have columns of their own.
fn stream_marks(row: &Row) -> BTreeMap<BrokerId, StreamMarks> {
    let further = added_later(row, "broker_sequences").map(|Json(by_broker)| by_broker);
    let mut streams: BTreeMap<_, _> = further.unwrap_or_default();
    let of_default = StreamMarks {
        confirmed: added_later::<i64>(row, "confirmed_sequence").unwrap_or(0) as u64,
        spooled: added_later::<i64>(row, "spooled_sequence").unwrap_or(0) as u64,
    };
    streams.insert(BrokerId::DEFAULT, of_default);
    streams
}

/// None if the row's JSON is damaged.
fn progress(row: &Row) -> Option<Progress> {
    let complete_until: Option<SystemTime> = added_later(row, "complete_until");
    let since_1970 = complete_until.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let Json(partly_settled) = row.try_get("partly_settled").ok()?;
    Some(Progress {
        watermark: Position {
            lsn: lsn(row.get("lsn")),
            ordinal: row.get::<_, i64>("ordinal") as u64,
        },
        sequence: row.get::<_, i64>("sequence") as u64,
        streams: stream_marks(row),
        clock_ids_until: added_later(row, "clock_ids_until").map_or(Lsn(u64::MAX), lsn),
        complete_until: since_1970.map(|elapsed| elapsed.as_micros() as i64),
        settled: decode_ranges(&row.get::<_, Vec<i64>>("settled")),
        partly_settled,
    })
}

/// The column `settled` has four numbers for each range: the LSN and ordinal of each of its ends.
pub(crate) fn encode_ranges(ranges: &[Range<Position>]) -> Vec<i64> {
    let ends = ranges.iter().flat_map(|range| [range.start, range.end]);
    ends.flat_map(|end| [end.lsn.0 as i64, end.ordinal as i64])
        .collect()
}

fn decode_ranges(numbers: &[i64]) -> Vec<Range<Position>> {
    let position = |lsn: i64, ordinal: i64| Position {
        lsn: Lsn(lsn as u64),
        ordinal: ordinal as u64,
    };
    numbers
        .chunks_exact(4)
        .map(|range| position(range[0], range[1])..position(range[2], range[3]))
        .collect()
}

impl Checkpoint {
    /// The slot's checkpoint, if it has one.
    pub async fn load(connection: &Connection, slot: &str) -> Result<Option<Self>> {
        if schema::version(connection).await? == 0 {
            return Ok(None);
        }
        let sql = "SELECT *, incarnation::text AS incarnation_text,
                extract(epoch FROM now() - saved_at)::float8 AS age,
                greatest(pg_current_wal_lsn() - lsn, 0)::bigint AS bytes_behind,
                cluster = (pg_control_system()).system_identifier
                    AND lsn <= pg_current_wal_insert_lsn() AS is_of_this_wal,
                cluster = (pg_control_system()).system_identifier AS is_of_this_cluster,
                server_started <> pg_postmaster_start_time() AS was_restarted,
                least(saved_at, now()) AS latest_possible
            FROM postrider.checkpoints WHERE slot = $1";
        let Some(row) = connection.rows(sql, &[(&slot, Type::TEXT)]).await?.pop() else {
            return Ok(None);
        };
        let checkpoint = Self::from_row(&row).ok_or_else(|| {
            let what = format!("the checkpoint of slot {slot:?} is damaged");
            Fault::setup(what, "Restore its row from a backup.")
        })?;
        Ok(Some(checkpoint))
    }

    /// None if the row's JSON is damaged.
    fn from_row(row: &Row) -> Option<Self> {
        let phase = match row.get("phase") {
            "creating" => Phase::Creating,
            "backfilling" => Phase::Backfilling,
            _ => Phase::Streaming,
        };
        let fingerprint: Option<Json<Fingerprint>> = row.try_get("fingerprint").ok()?;
        let existing_rows = ExistingRows::named(row.get("existing_rows"));
        let storage = added_later(row, "storage").zip(added_later(row, "storage_snapshot"));
        let cleaned_since = added_later(row, "cleaned_since").map(|Json(by_table)| by_table);
        let may_rest = added_later(row, "may_rest");
        Some(Self {
            slot: row.get("slot"),
            phase,
            epoch: row.get("epoch"),
            incarnation: row.get("incarnation_text"),
            was_restarted: row.get("was_restarted"),
            column_history: added_later(row, "column_history").unwrap_or_default(),
            publication: row.get("publication"),
            fingerprint: fingerprint.map(|json| json.0).unwrap_or_default(),
            owns_slot: row.get("owns_slot"),
            owns_publication: row.get("owns_publication"),
            start_lsn: lsn(row.get("start_lsn")),
            gap_until: lsn(row.get("gap_until")),
            progress: progress(row)?,
            horizon: added_later::<i64>(row, "horizon").map(Xid::from),
            cleaned_since: cleaned_since.unwrap_or_default(),
            existing_rows_end: added_later::<i64>(row, "existing_rows_end").unwrap_or(0) as u64,
            may_rest: may_rest.unwrap_or(false),
            age_seconds: row.get("age"),
            hole: row.get("hole"),
            bytes_behind: row.get::<_, i64>("bytes_behind") as u64,
            existing_rows: existing_rows.unwrap_or(ExistingRows::Publish),
            is_of_this_wal: row.get("is_of_this_wal"),
            cluster: row.get("cluster"),
            is_of_this_cluster: row.get("is_of_this_cluster"),
            has_recovery_tables: may_rest.is_some(),
            complete_until: in_words(
                added_later(row, "complete_until"),
                row.get("latest_possible"),
            ),
            storage: storage.map(|(Json(storage), snapshot)| Sighting { storage, snapshot }),
        })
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

    /// Whether its progress no longer describes a slot that stands here.
    pub fn is_left_behind_by(&self, confirmed: Lsn) -> bool {
        !self.is_of_this_wal || confirmed > self.acknowledgeable()
    }

    /// Whether `run --once` has moved the slot here, past no event. WAL records end at multiples of eight.
    pub fn rests_at(&self, confirmed: Lsn) -> bool {
        self.may_rest && self.is_of_this_wal && confirmed.0 % 8 == 7
    }

    /// Keeps every relay halted with this cause, and fences off the leader.
    pub async fn halt_relays(connection: &Connection, slot: &str, cause: &str) -> Result<()> {
        let sql = "UPDATE postrider.checkpoints SET epoch = epoch + 1, hole = $2 WHERE slot = $1";
        connection
            .rows(sql, &[(&slot, Type::TEXT), (&cause, Type::TEXT)])
            .await?;
        Ok(())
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
    let secret = rows.first().map(|row| row.get("secret")).ok_or_else(|| {
        Fault::halt(
            format!(
                "the row of slot {slot:?} in postrider.emit_keys is gone, \
                so emitted events can't be recognised"
            ),
            "Restore it from a backup, \
            or run `postrider reset --accept-gap` to go on without those events.",
        )
    })?;
    Ok(EmitKey::new(slot, secret))
}

#[cfg(test)]
impl Checkpoint {
    /// That of a relay that has just been set up at `start_lsn`.
    pub(crate) fn example(start_lsn: Lsn) -> Self {
        Self {
            slot: "orders".into(),
            phase: Phase::Streaming,
            epoch: 0,
            incarnation: String::new(),
            was_restarted: false,
            column_history: serde_json::Value::Null,
            publication: "orders".into(),
            fingerprint: Fingerprint::default(),
            owns_slot: true,
            owns_publication: true,
            start_lsn,
            gap_until: Lsn(0),
            progress: Progress::default(),
            horizon: None,
            cleaned_since: BTreeMap::new(),
            existing_rows_end: 0,
            may_rest: false,
            age_seconds: 0.0,
            bytes_behind: 0,
            hole: None,
            existing_rows: ExistingRows::Skip,
            is_of_this_wal: true,
            cluster: 0,
            is_of_this_cluster: true,
            has_recovery_tables: true,
            complete_until: in_words(None, UNIX_EPOCH),
            storage: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_time_is_given_in_utc_unless_it_is_later_than_its_save() {
        let noon = UNIX_EPOCH + Duration::from_secs(12 * 3600);
        assert_eq!(in_words(Some(noon), noon), "1970-01-01 12:00:00+00");
        assert!(in_words(Some(noon), UNIX_EPOCH).contains("clock was set back"));
    }

    #[test]
    fn settled_ranges_keep_their_stored_layout() {
        let at = |lsn, ordinal| Position {
            lsn: Lsn(lsn),
            ordinal,
        };
        let ranges = [at(1, 2)..at(3, 4), at(5, 0)..at(u64::MAX, 6)];
        let stored = [1, 2, 3, 4, 5, 0, -1, 6];
        assert_eq!(encode_ranges(&ranges), stored);
        assert_eq!(decode_ranges(&stored), ranges);
    }
}
