//! The backfills that have begun and not finished.
//!
//! Each has a row in `postrider.backfills`, and a copy of its rows in the spool. The copy has an owner that no
//! slot can be named as, so a leader never sees it. The command that sends it holds an advisory lock. That lock
//! ends with its session, which the command may not notice at once, so its saves are fenced too.

use std::{ops::Range, pin::pin};

use futures_util::TryStreamExt;
use postrider_event::{Fault, FaultKind, Lsn, Position, Progress, Record, Result, RouteId};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, schema::has_table};
use serde::{Deserialize, Serialize};
use tokio_postgres::{
    Row,
    types::{Json, PgLsn, Type},
};

use crate::existing::{self, Appender};

const LOCK_NOT_AVAILABLE: &str = "55P03";

/// What tells one backfill of a slot from another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Selection {
    /// The names of its tables.
    pub tables: Vec<String>,
    /// The flags that choose its rows and messages, as a shell takes them.
    pub flags: String,
}

/// A backfill as operators are shown it.
#[derive(Clone, Debug, Serialize)]
pub struct Unfinished {
    /// Its number.
    pub id: i64,
    /// What it sends.
    #[serde(flatten)]
    pub selection: Selection,
    /// When it began.
    pub started_at: String,
    /// None until its rows are copied.
    pub rows_left: Option<u64>,
}

/// The slot's backfills, oldest first.
pub async fn list(connection: &Connection, slot: &str) -> Result<Vec<Unfinished>> {
    if !has_table(connection, "backfills").await? {
        return Ok(Vec::new());
    }
    let sql = "SELECT id, tables, flags, total - sent AS rows_left,
            date_trunc('second', started_at)::text AS started
        FROM postrider.backfills WHERE slot = $1 ORDER BY id";
    let rows = connection.rows(sql, &[(&slot, Type::TEXT)]).await?;
    let describe = |row: &Row| Unfinished {
        id: row.get("id"),
        selection: Selection {
            tables: row.get("tables"),
            flags: row.get("flags"),
        },
        started_at: row.get("started"),
        rows_left: row
            .get::<_, Option<i64>>("rows_left")
            .map(|rows| rows as u64),
    };
    Ok(rows.iter().map(describe).collect())
}

/// Drops a backfill with the rows that it has yet to send. It fails while a command sends them.
pub async fn abandon(connection: &Connection, slot: &str, id: i64) -> Result<()> {
    let all = list(connection, slot).await?;
    let Some(backfill) = all.iter().find(|backfill| backfill.id == id) else {
        let what = format!("slot {slot:?} has no unfinished backfill {id}");
        return Err(Fault::new(FaultKind::Refused, what).with_fix("See `postrider status`."));
    };
    lock(connection, slot, &backfill.selection).await?;
    remove(connection, id).await
}

/// Deletes all that is stored of a backfill.
pub async fn remove(connection: &Connection, id: i64) -> Result<()> {
    let sql = "WITH copy AS (DELETE FROM postrider.spool WHERE slot = $2)
        DELETE FROM postrider.backfills WHERE id = $1";
    let parameters = [(&id as _, Type::INT8), (&owner(id) as _, Type::TEXT)];
    connection.rows(sql, &parameters).await?;
    Ok(())
}

fn owner(id: i64) -> String {
    format!("backfill {id}")
}

/// Keeps other commands from this backfill for as long as the session lasts.
async fn lock(connection: &Connection, slot: &str, selection: &Selection) -> Result<()> {
    let name = serde_json::json!(["postrider backfill", slot, selection]).to_string();
    let take = async {
        // The session of a command that was killed ends a moment after it.
        connection.run("SET LOCAL lock_timeout = '1s'").await?;
        let sql = "SELECT pg_advisory_lock(hashtextextended($1, 0))";
        connection.rows(sql, &[(&name, Type::TEXT)]).await
    };
    match connection.atomically(take).await {
        Ok(_) => Ok(()),
        Err(fault) if fault.sqlstate.as_deref() == Some(LOCK_NOT_AVAILABLE) => {
            let what = "another command is running this backfill";
            Err(Fault::new(FaultKind::Refused, what).with_fix("Let it finish, or stop it first."))
        }
        Err(fault) => Err(fault),
    }
}

/// What is settled after the watermark.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Ahead {
    settled: Vec<Range<Position>>,
    partly_settled: Vec<(Position, Vec<RouteId>)>,
}

/// A backfill whose rows are copied, and that this command may send.
#[derive(Debug)]
pub struct Backfill {
    /// Its number.
    pub id: i64,
    epoch: i64,
    start_lsn: Lsn,
    /// How many rows it has, with those that are sent.
    pub total: u64,
    /// How far it had got when this command took it up.
    pub progress: Progress,
}

impl Backfill {
    /// Takes up the unfinished backfill with this selection, or else copies the rows that meet `condition`.
    /// No other command gets it while `connection` lasts.
    pub async fn take(
        connection: &Connection,
        plan: &Plan,
        selection: &Selection,
        condition: Option<&str>,
    ) -> Result<Self> {
        lock(connection, &plan.slot, selection).await?;
        let parameters = [
            (&plan.slot as _, Type::TEXT),
            (&selection.tables as _, Type::TEXT_ARRAY),
            (&selection.flags as _, Type::TEXT),
        ];
        let sql = "UPDATE postrider.backfills SET epoch = epoch + 1
            WHERE slot = $1 AND tables = $2 AND flags = $3 RETURNING *";
        match connection.rows(sql, &parameters).await?.pop() {
            Some(row) if row.get::<_, Option<i64>>("total").is_some() => {
                return Ok(Self::from_row(&row));
            }
            // Its copy was cut short, and none of it was sent.
            Some(row) => remove(connection, row.get("id")).await?,
            None => {}
        }

        let sql = "INSERT INTO postrider.backfills (slot, tables, flags) VALUES ($1, $2, $3) RETURNING id";
        let id = connection.row(sql, &parameters).await?.get("id");
        let total = match copy(connection, plan, condition, id).await {
            Ok(total) => total as i64,
            Err(fault) => {
                // If this fails too, `status` shows what is left.
                let _ = remove(connection, id).await;
                return Err(fault);
            }
        };
        let start_lsn = PgLsn::from(connection.end_of_wal().await?.0);
        let sql =
            "UPDATE postrider.backfills SET total = $2, start_lsn = $3 WHERE id = $1 RETURNING *";
        let parameters = [
            (&id as _, Type::INT8),
            (&total as _, Type::INT8),
            (&start_lsn as _, Type::PG_LSN),
        ];
        let row = connection.rows(sql, &parameters).await?.pop();
        Ok(Self::from_row(&row.ok_or_else(taken_away)?))
    }

    fn from_row(row: &Row) -> Self {
        let start_lsn = Lsn(row.get::<_, PgLsn>("start_lsn").into());
        // If this is damaged, some rows are sent again.
        let Json(ahead) = row.try_get("ahead").unwrap_or(Json(Ahead::default()));
        Self {
            id: row.get("id"),
            epoch: row.get("epoch"),
            start_lsn,
            total: row.get::<_, i64>("total") as u64,
            progress: Progress {
                watermark: Position {
                    ordinal: row.get::<_, i64>("sent") as u64,
                    ..Position::before(start_lsn)
                },
                settled: ahead.settled,
                partly_settled: ahead.partly_settled,
                ..Progress::default()
            },
        }
    }

    /// Whether an earlier command began it.
    pub fn is_resumed(&self) -> bool {
        self.epoch > 0
    }

    /// The next few rows, starting with the one numbered `from`. Empty only at the end.
    pub async fn read(&self, connection: &Connection, from: u64) -> Result<Vec<Record>> {
        match existing::read(connection, &owner(self.id), self.start_lsn, from).await {
            Ok(rows) if !rows.is_empty() || from >= self.total => Ok(rows),
            Err(fault) if fault.kind != FaultKind::Setup || fault.sqlstate.is_some() => Err(fault),
            _ => {
                let id = self.id;
                Err(Fault::setup(
                    format!("the rows of backfill {id} in postrider.spool are damaged or gone"),
                    format!("Run `postrider backfill --abandon {id}`, and begin again."),
                ))
            }
        }
    }

    /// Stores its progress and deletes the rows that are sent, inside the caller's transaction.
    pub async fn save(&self, connection: &Connection, progress: &Progress) -> Result<()> {
        let sql = "UPDATE postrider.backfills SET sent = $3, ahead = $4
            WHERE id = $1 AND epoch = $2 RETURNING id";
        let sent = progress.watermark.ordinal as i64;
        let ahead = Json(Ahead {
            settled: progress.settled.clone(),
            partly_settled: progress.partly_settled.clone(),
        });
        let parameters = [
            (&self.id as _, Type::INT8),
            (&self.epoch as _, Type::INT8),
            (&sent as _, Type::INT8),
            (&ahead as _, Type::JSONB),
        ];
        if connection.prepared_rows(sql, &parameters).await?.is_empty() {
            return Err(taken_away());
        }
        existing::forget_sent(
            connection,
            &owner(self.id),
            self.start_lsn,
            progress.watermark,
        )
        .await
    }
}

fn taken_away() -> Fault {
    let what = "another command has taken up or removed this backfill";
    Fault::new(FaultKind::Refused, what).with_fix("See `postrider status`.")
}

/// Each chunk commits by itself, since a leader would have to decode one large transaction before any later event.
async fn copy(
    connection: &Connection,
    plan: &Plan,
    condition: Option<&str>,
    id: i64,
) -> Result<u64> {
    let owner = owner(id);
    let mut appender = Appender::new(connection, &owner, 0);
    for outbox in &plan.outboxes {
        let reader = connection.sibling().await?;
        let scan = outbox.scan(condition.map(str::to_owned));
        let mut rows = pin!(scan.rows_from_copy(&reader).await?);
        let relations = outbox.relations();
        while let Some(tuple) = rows.try_next().await? {
            appender.push(relations.of(&tuple), &tuple).await?;
        }
    }
    appender.finish().await
}
