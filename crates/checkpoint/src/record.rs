//! The record of holes, and of what was done about each.

use postrider_event::Result;
use postrider_outbox::{Span, Xid};
use postrider_postgres::Connection;
use serde::Serialize;
use tokio_postgres::{Row, types::Type};

use crate::Checkpoint;

/// How many holes that are closed [`list`] gives.
const CLOSED_LISTED: i64 = 20;

/// What was done about a hole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HoleState {
    /// The relay has gone on, and events may still be missing. Such a hole is a gap.
    Accepted,
    /// The rows that it may have missed were stored, to be sent.
    Recovered,
    /// An operator has said that nothing more is to be done.
    Dismissed,
}

/// A hole that is on record.
#[derive(Clone, Debug, Serialize)]
pub struct HoleRecord {
    /// What made it.
    pub cause: String,
    /// From when events may have been missing.
    pub since: String,
    /// When the relay could go on.
    pub until: String,
    /// What was done about it.
    pub state: HoleState,
    /// How many rows its recovery stored.
    pub rows_sent: Option<i64>,
    /// The kinds of event that no recovery can bring back.
    pub beyond_recovery: Vec<String>,
    /// The transactions whose rows a gap may have missed.
    #[serde(skip)]
    pub span: Span,
}

impl HoleRecord {
    fn from_row(row: &Row) -> Self {
        let xid = |column| row.get::<_, Option<i64>>(column).map(Xid::from);
        Self {
            cause: row.get("cause"),
            since: row.get("since"),
            until: row.get("until_text"),
            state: match row.get("state") {
                "accepted" => HoleState::Accepted,
                "recovered" => HoleState::Recovered,
                _ => HoleState::Dismissed,
            },
            rows_sent: row.get("rows_sent"),
            beyond_recovery: row.get("beyond_recovery"),
            span: Span {
                from: xid("from_xid"),
                until: xid("until_xid"),
            },
        }
    }

    /// Whether events may still be missing because of it.
    pub fn is_gap(&self) -> bool {
        self.state == HoleState::Accepted
    }
}

/// Every gap, and the latest holes that are closed. The oldest is first.
pub async fn list(connection: &Connection, checkpoint: &Checkpoint) -> Result<Vec<HoleRecord>> {
    if !checkpoint.has_recovery_tables {
        return Ok(Vec::new());
    }
    let sql = "SELECT *, date_trunc('second', until)::text AS until_text FROM postrider.holes
        WHERE slot = $1 AND (state = 'accepted' OR id IN (
            SELECT id FROM postrider.holes WHERE slot = $1 ORDER BY id DESC LIMIT $2))
        ORDER BY id";
    let parameters = [
        (&checkpoint.slot as _, Type::TEXT),
        (&CLOSED_LISTED as _, Type::INT8),
    ];
    let rows = connection.rows(sql, &parameters).await?;
    Ok(rows.iter().map(HoleRecord::from_row).collect())
}

/// What is done about a hole that has halted the relay.
#[derive(Clone, Copy, Debug)]
pub enum Treatment {
    /// The rows of these transactions may stay missing.
    Accept(Span),
    /// This many rows were stored.
    Recover(u64),
}

/// Records the hole that follows this checkpoint.
pub async fn add(
    connection: &Connection,
    checkpoint: &Checkpoint,
    cause: &str,
    beyond_recovery: &[String],
    treatment: Treatment,
) -> Result<()> {
    let (state, span, rows) = match treatment {
        Treatment::Accept(span) => ("accepted", span, None),
        Treatment::Recover(rows) => ("recovered", Span::default(), Some(rows as i64)),
    };
    let from = span.from.map(Xid::stored);
    let until = span.until.map(Xid::stored);
    let sql = "INSERT INTO postrider.holes
            (slot, cause, since, state, from_xid, until_xid, rows_sent, beyond_recovery, closed_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, CASE WHEN $4 = 'recovered' THEN now() END)";
    let parameters = [
        (&checkpoint.slot as _, Type::TEXT),
        (&cause as _, Type::TEXT),
        (&checkpoint.complete_until as _, Type::TEXT),
        (&state as _, Type::TEXT),
        (&from as _, Type::INT8),
        (&until as _, Type::INT8),
        (&rows as _, Type::INT8),
        (&beyond_recovery as _, Type::TEXT_ARRAY),
    ];
    connection.rows(sql, &parameters).await?;
    Ok(())
}

/// Closes the slot's gaps, for which a recovery has stored this many rows.
pub async fn recover_gaps(connection: &Connection, slot: &str, rows: u64) -> Result<()> {
    let sql = "UPDATE postrider.holes SET state = 'recovered', closed_at = now(), rows_sent = $2
        WHERE slot = $1 AND state = 'accepted'";
    let rows = rows as i64;
    connection
        .rows(sql, &[(&slot, Type::TEXT), (&rows, Type::INT8)])
        .await?;
    Ok(())
}

/// Closes the slot's gaps with nothing sent, and returns how many there were.
pub async fn dismiss_gaps(connection: &Connection, slot: &str) -> Result<usize> {
    let sql = "UPDATE postrider.holes SET state = 'dismissed', closed_at = now()
        WHERE slot = $1 AND state = 'accepted' RETURNING id";
    Ok(connection.rows(sql, &[(&slot, Type::TEXT)]).await?.len())
}

/// After a restore, a gap's rows may be any of those before `until`.
pub(crate) async fn widen_gaps(connection: &Connection, slot: &str, until: Xid) -> Result<()> {
    let sql = "UPDATE postrider.holes SET from_xid = NULL, until_xid = $2
        WHERE slot = $1 AND state = 'accepted'";
    connection
        .rows(sql, &[(&slot, Type::TEXT), (&until.stored(), Type::INT8)])
        .await?;
    Ok(())
}
