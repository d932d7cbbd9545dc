//! An SQL session, and the ways to run statements on it.

use std::{collections::HashMap, ops::Deref};

use postrider_event::{Fault, FaultKind, Lsn, Result};
use postrider_tls::Socket;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::{Mutex, watch},
    task::JoinHandle,
};
use tokio_postgres::{
    Client, Row, SimpleQueryMessage, Statement,
    types::{PgLsn, ToSql, Type},
};

use crate::{
    error::OrFault,
    session::{self, Purpose},
    target::{Endpoint, Target},
    tls_rules::Encryption,
};

/// An SQL session on the primary. Dropping it closes the socket, whatever is under way.
pub struct Connection {
    client: Client,
    /// The task that reads and writes the socket.
    driver: JoinHandle<()>,
    /// The error that ended the driver, once there is one.
    ended: watch::Receiver<Option<Fault>>,
    origin: Origin,
    version: u32,
    encoding: String,
    /// The prepared statements, by their SQL.
    statements: Mutex<HashMap<String, Statement>>,
}

/// Where and how a session was opened, so that other connections can reach the same server.
#[derive(Clone)]
pub(crate) struct Origin {
    pub target: Target,
    pub endpoint: Endpoint,
    pub encryption: Encryption,
}

fn no_row() -> Fault {
    Fault::new(
        FaultKind::Unknown,
        "Postgres returned no row where one was expected",
    )
}

impl Connection {
    /// Takes over a client that has just logged in. It fails unless the server is a supported primary.
    pub(crate) async fn start<S>(
        client: Client,
        driver: tokio_postgres::Connection<Socket, S>,
        origin: Origin,
    ) -> Result<Self>
    where
        S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let version = session::supported_version(driver.parameter("server_version"))?;
        let (report_end, ended) = watch::channel(None);
        let driver = tokio::spawn(async move {
            let outcome = driver.await.or_fault();
            report_end.send_replace(outcome.err());
        });
        let mut connection = Self {
            client,
            driver,
            ended,
            origin,
            version,
            encoding: String::new(),
            statements: Mutex::default(),
        };
        connection.prepare_session().await?;
        Ok(connection)
    }

    async fn prepare_session(&mut self) -> Result<()> {
        // A checkpoint must be as durable as the server can make it, whatever the role's defaults.
        let sql = format!(
            "{} SELECT {} AS is_direct, pg_is_in_recovery() AS is_standby,
                current_setting('server_encoding') AS encoding,
                set_config('synchronous_commit', CASE current_setting('synchronous_commit')
                    WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false)",
            session::set_statements(Purpose::Sql, self.version),
            session::IS_DIRECT,
        );
        // This ends a long statement, and frees its locks, once we are gone. A server whose operating
        // system can't watch a socket refuses the setting, so its outcome is ignored.
        let watch_client = self
            .client
            .batch_execute("SET client_connection_check_interval = '1s'");
        let (answers, _) = tokio::join!(biased; self.client.simple_query(&sql), watch_client);
        let row = answers
            .or_fault()?
            .into_iter()
            .find_map(|answer| match answer {
                SimpleQueryMessage::Row(row) => Some(row),
                _ => None,
            });
        let row = row.ok_or_else(no_row)?;
        if row.get("is_standby") == Some("t") {
            return Err(Fault::new(FaultKind::ConnectionLost, "it is a standby"));
        }
        session::require_direct(row.get("is_direct"))?;
        self.encoding = row.get("encoding").unwrap_or_default().to_owned();
        Ok(())
    }

    /// The server's major version.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The name of the database's encoding.
    pub(crate) fn encoding(&self) -> &str {
        &self.encoding
    }

    /// What this is connected to.
    pub fn target(&self) -> &Target {
        &self.origin.target
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Resolves when the session ends, also while nothing is being asked of it.
    pub fn ended(&self) -> impl Future<Output = Fault> + use<> {
        let mut ended = self.ended.clone();
        async move {
            if let Ok(reported) = ended.wait_for(Option::is_some).await
                && let Some(fault) = &*reported
            {
                return fault.clone();
            }
            Fault::new(FaultKind::ConnectionLost, "Postgres closed the connection")
        }
    }

    /// Runs a statement in one round trip and returns its rows.
    pub async fn rows(
        &self,
        sql: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>> {
        self.client.query_typed(sql, parameters).await.or_fault()
    }

    /// As [`Self::rows`], for a statement that runs so often that planning it each time would show.
    pub async fn prepared_rows(
        &self,
        sql: &str,
        parameters: &[(&(dyn ToSql + Sync), Type)],
    ) -> Result<Vec<Row>> {
        let (values, types): (Vec<_>, Vec<_>) = parameters.iter().cloned().unzip();
        let statement = self.prepared(sql, &types).await?;
        self.client.query(&statement, &values).await.or_fault()
    }

    /// The statement with this SQL, which is prepared only once in a session.
    pub async fn prepared(&self, sql: &str, types: &[Type]) -> Result<Statement> {
        let mut statements = self.statements.lock().await;
        if !statements.contains_key(sql) {
            let statement = self.client.prepare_typed(sql, types).await.or_fault()?;
            statements.insert(sql.into(), statement);
        }
        Ok(statements[sql].clone())
    }

    /// Runs a prepared statement that returns no rows.
    pub async fn execute_prepared(
        &self,
        statement: &Statement,
        values: &[&(dyn ToSql + Sync)],
    ) -> Result<()> {
        self.client.execute(statement, values).await.or_fault()?;
        Ok(())
    }

    /// Runs a statement that always returns a row.
    pub async fn row(&self, sql: &str, parameters: &[(&(dyn ToSql + Sync), Type)]) -> Result<Row> {
        let row = self.rows(sql, parameters).await?.pop();
        row.ok_or_else(no_row)
    }

    /// Runs statements that take no parameters.
    pub async fn run(&self, sql: &str) -> Result<()> {
        self.client.batch_execute(sql).await.or_fault()
    }

    /// Keeps this session's queries on indexes. A table that has just grown by a million rows has no
    /// statistics yet, and the planner would read all of it for each batch.
    pub async fn prefer_indexes(&self) -> Result<()> {
        let sql = "SET enable_seqscan = off; SET enable_bitmapscan = off;
            SET enable_hashjoin = off; SET enable_mergejoin = off";
        self.run(sql).await
    }

    /// Runs `work` in a transaction, and commits if it succeeds.
    pub async fn atomically<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run("BEGIN").await?;
        match work.await {
            Ok(value) => {
                self.run("COMMIT").await?;
                Ok(value)
            }
            Err(fault) => {
                // If the rollback fails too, the first fault is still the one that explains it.
                let _ = self.run("ROLLBACK").await;
                Err(fault)
            }
        }
    }

    /// A WAL location past every transaction committed so far, and one that a reader will reach.
    pub async fn end_of_wal(&self) -> Result<Lsn> {
        // Commits with `synchronous_commit = off` may not be flushed yet, and only flushed WAL is
        // decoded. A durable commit of our own flushes them.
        self.run("SELECT pg_logical_emit_message(true, 'postrider', '')")
            .await?;
        self.flushed_wal().await
    }

    /// The end of the WAL that is on disk.
    pub async fn flushed_wal(&self) -> Result<Lsn> {
        let row = self
            .row("SELECT pg_current_wal_flush_lsn() AS flushed", &[])
            .await?;
        let flushed: PgLsn = row.get("flushed");
        Ok(Lsn(flushed.into()))
    }
}

impl Deref for Connection {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver.abort();
    }
}
