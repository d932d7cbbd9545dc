//! Tells a Postgres connection that is slow from one that is lost.

use std::time::Duration;

use postrider_event::{FaultKind, Result};
use postrider_postgres::{Connection, within};
use tokio_postgres::types::Type;

/// How long a healthy server may take to accept a connection and answer a trivial query.
pub(crate) const ANSWER_DEADLINE: Duration = Duration::from_secs(8);

/// A connection, and the server process behind it.
pub(crate) struct Session {
    pub connection: Connection,
    backend_pid: i32,
}

impl Session {
    pub(crate) async fn new(connection: Connection) -> Result<Self> {
        let row = connection
            .row("SELECT pg_backend_pid() AS pid", &[])
            .await?;
        Ok(Self {
            connection,
            backend_pid: row.get("pid"),
        })
    }

    /// An error's code can't tell, because a trigger may raise any code.
    pub(crate) async fn is_alive(&self) -> bool {
        let query = self.connection.run("SELECT");
        let answer = within(ANSWER_DEADLINE, "answering a query", query).await;
        answer.is_ok()
    }

    /// Resolves once the server has had nothing to do for this session for `limit`, or can't be asked.
    pub(crate) async fn silence(&self, limit: Duration) {
        loop {
            tokio::time::sleep(limit).await;
            let look = self.has_worked_within(limit);
            match within(ANSWER_DEADLINE, "looking at a slow statement", look).await {
                Ok(true) => {}
                // The server is alive, though it has no connection to spare.
                Err(fault) if fault.kind == FaultKind::TooManyConnections => {}
                Ok(false) | Err(_) => return,
            }
        }
    }

    async fn has_worked_within(&self, period: Duration) -> Result<bool> {
        let sql = "SELECT FROM pg_stat_activity WHERE pid = $1
            AND (state_change > now() - $2 * interval '1 second'
                OR state = 'active' AND wait_event_type IS DISTINCT FROM 'Client')";
        let parameters = [
            (&self.backend_pid as _, Type::INT4),
            (&period.as_secs_f64() as _, Type::FLOAT8),
        ];
        let observer = self.connection.sibling().await?;
        Ok(!observer.rows(sql, &parameters).await?.is_empty())
    }
}
