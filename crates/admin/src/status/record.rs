//! What relays say of themselves in the database.
//!
//! Each relay has a row of its own, so none can overwrite another's. It writes only when its answer
//! changes. That the answer is current is shown by an advisory lock, which costs no WAL and needs no
//! clock: Postgres ends the session, and so frees the lock, once the relay stops speaking on it.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::{Connection, schema::has_table};
use tokio_postgres::{Row, types::Type};

use super::state::State;

/// The first key of the advisory locks: "prst" in ASCII. The second is the session's process id.
const LOCK_CLASS: i32 = 0x7072_7374;

/// Whether the session that wrote the row `r` still holds its lock.
const IS_CURRENT: &str = "EXISTS (SELECT FROM pg_locks l WHERE locktype = 'advisory'
    AND classid = $2::oid AND objid = r.pid::oid AND objsubid = 2 AND l.pid = r.pid)";

/// What a relay says of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// Its state.
    pub state: State,
    /// Why, unless all is well. Of the fault's kind, only what readers act on is stored.
    pub reason: Option<Fault>,
    /// The server process through which it last held the slot.
    pub reader_pid: Option<i32>,
}

/// An [`Answer`] as it was read back.
#[derive(Clone, Debug, PartialEq)]
pub struct Recorded {
    /// What the relay said.
    pub answer: Answer,
    /// How long ago it began to say so.
    pub age_seconds: f64,
    /// Whether it still does.
    pub is_current: bool,
}

/// The session on which a relay keeps its answer. The answer is stale once this is dropped.
pub struct AnswerSession {
    connection: Connection,
}

impl AnswerSession {
    /// Postgres ends a session that is silent for this long.
    pub const SILENCE_LIMIT: Duration = Duration::from_secs(10);

    /// None while the schema has no table for answers.
    pub async fn open(connection: Connection) -> Result<Option<Self>> {
        if !has_table(&connection, "relay_states").await? {
            return Ok(None);
        }
        let sql = format!(
            "SET synchronous_commit = off; SET idle_session_timeout = {}",
            Self::SILENCE_LIMIT.as_millis()
        );
        connection.run(&sql).await?;
        let sql = "SELECT pg_advisory_lock($1, pg_backend_pid())";
        connection.rows(sql, &[(&LOCK_CLASS, Type::INT4)]).await?;
        Ok(Some(Self { connection }))
    }

    /// Replaces this relay's answer, and removes the slot's stale ones.
    pub async fn record(&self, slot: &str, answer: &Answer) -> Result<()> {
        let sql = format!(
            "WITH stale AS (DELETE FROM postrider.relay_states r WHERE slot = $1 AND NOT {IS_CURRENT})
            INSERT INTO postrider.relay_states (pid, slot, reader_pid, state, fault_class, reason, fix)
            VALUES (pg_backend_pid(), $1, $3, $4, $5, $6, $7)
            ON CONFLICT (pid) DO UPDATE SET slot = $1, reader_pid = $3, state = $4,
                fault_class = $5, reason = $6, fix = $7, recorded_at = now()"
        );
        let fault = answer.reason.as_ref();
        let class = fault.map(class_of);
        let reason = fault.map(|fault| fault.what.as_bytes());
        let fix = fault.and_then(|fault| fault.fix.as_deref().map(str::as_bytes));
        let parameters = [
            (&slot as _, Type::TEXT),
            (&LOCK_CLASS as _, Type::INT4),
            (&answer.reader_pid as _, Type::INT4),
            (&answer.state.name() as _, Type::TEXT),
            (&class as _, Type::TEXT),
            (&reason as _, Type::BYTEA),
            (&fix as _, Type::BYTEA),
        ];
        self.connection.rows(&sql, &parameters).await?;
        Ok(())
    }

    /// Keeps the answer current for another [`Self::SILENCE_LIMIT`]. It writes nothing.
    pub async fn confirm(&self) -> Result<()> {
        self.connection.run("SELECT").await
    }

    /// Removes this relay's answer.
    pub async fn withdraw(&self) -> Result<()> {
        let sql = "DELETE FROM postrider.relay_states WHERE pid = pg_backend_pid()";
        self.connection.run(sql).await
    }
}

/// The answers of a slot's relays, the newest first.
pub(super) async fn read(connection: &Connection, slot: &str) -> Result<Vec<Recorded>> {
    if !has_table(connection, "relay_states").await? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "SELECT *, {IS_CURRENT} AS is_current,
            greatest(extract(epoch FROM now() - recorded_at), 0)::float8 AS age
        FROM postrider.relay_states r WHERE slot = $1 ORDER BY recorded_at DESC"
    );
    let parameters = [(&slot as _, Type::TEXT), (&LOCK_CLASS as _, Type::INT4)];
    let rows = connection.rows(&sql, &parameters).await?;
    Ok(rows.iter().filter_map(from_row).collect())
}

/// None for a state that this version does not know.
fn from_row(row: &Row) -> Option<Recorded> {
    let text = |column: &str| {
        let bytes: Option<&[u8]> = row.get(column);
        bytes.map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    };
    let name: &str = row.get("state");
    let reason = text("reason").map(|what| Fault {
        fix: text("fix"),
        ..Fault::new(kind_of(row.get("fault_class")), what)
    });
    Some(Recorded {
        answer: Answer {
            state: State::ALL.into_iter().find(|state| state.name() == name)?,
            reason,
            reader_pid: row.get("reader_pid"),
        },
        age_seconds: row.get("age"),
        is_current: row.get("is_current"),
    })
}

fn class_of(fault: &Fault) -> &'static str {
    match fault.kind {
        FaultKind::Pushback => "pushback",
        FaultKind::Hole => "hole",
        _ if fault.needs_a_person() => "needs_a_person",
        _ => "other",
    }
}

fn kind_of(class: Option<&str>) -> FaultKind {
    match class {
        Some("pushback") => FaultKind::Pushback,
        Some("hole") => FaultKind::Hole,
        Some("needs_a_person") => FaultKind::Setup,
        _ => FaultKind::Unknown,
    }
}
