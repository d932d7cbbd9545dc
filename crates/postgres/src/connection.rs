pub(crate) mod session;

use std::{collections::HashMap, ops::Deref, time::Duration};

use postrider_event::{Fault, Lsn, Result};
use tokio::{
    net::{TcpStream, UnixStream},
    sync::{Mutex, watch},
    task::JoinHandle,
};
use tokio_postgres::{
    Client, NoTls, Row, SimpleQueryMessage, Statement,
    config::SslMode,
    tls::{MakeTlsConnect, TlsConnect},
    types::{ToSql, Type},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use self::session::Purpose;
use crate::{
    OrFault, Socket, Target,
    error::{client_fault, no_tls},
    handshake,
    target::Endpoint,
    within,
};

/// On loopback, each of a walsender's small writes runs both ends of TCP in its own process, which doubles
/// its cost. Once this buffer is full they only queue. Across a network it would limit the rate.
const LOOPBACK_RECEIVE_BYTES: usize = 64 << 10;

/// An SQL session on the primary. Dropping it closes the socket, whatever is under way.
pub struct Connection {
    client: Client,
    task: JoinHandle<()>,
    ended: watch::Receiver<Option<Fault>>,
    target: Target,
    endpoint: Endpoint,
    encrypted: bool,
    version: u32,
    encoding: String,
    statements: Mutex<HashMap<String, Statement>>,
}

pub(crate) async fn open_socket(endpoint: &Endpoint, purpose: Purpose) -> std::io::Result<Socket> {
    if endpoint.is_unix() {
        let path = format!("{}/.s.PGSQL.{}", endpoint.host, endpoint.port);
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let host = endpoint.address.as_deref().unwrap_or(&endpoint.host);
    let stream = TcpStream::connect((host, endpoint.port)).await?;
    stream.set_nodelay(true)?;
    if purpose == Purpose::Replication && stream.peer_addr()?.ip().is_loopback() {
        socket2::SockRef::from(&stream).set_recv_buffer_size(LOOPBACK_RECEIVE_BYTES)?;
    }
    // For statements without a deadline, such as a backfill's.
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(10));
    socket2::SockRef::from(&stream)
        .set_tcp_keepalive(&keepalive.with_interval(Duration::from_secs(2)))?;
    Ok(Box::new(stream))
}

/// How one attempt to connect, with or without TLS, failed.
enum Failure {
    /// libpq would fail too, and then make the other attempt if `sslmode` allows one.
    Refused(Fault),
    /// No other attempt follows. Above all, we must not go without TLS where libpq would have used it.
    Final(Fault),
}

impl Failure {
    fn of_tls_login(error: tokio_postgres::Error) -> Self {
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
        if cause.is_some_and(postrider_tls::may_be_our_limit) {
            Self::Final(client_fault(&error))
        } else {
            client_fault(&error).into()
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        if !fault.needs_a_person() {
            Self::Final(fault)
        } else {
            Self::Refused(fault)
        }
    }
}

/// What to report when the attempts with and without TLS have both failed.
fn both_attempts(first: Fault, second: Fault) -> Fault {
    if first.is("28P01") {
        // A wrong password says more than the other attempt's refusal by pg_hba.conf.
        first
    } else if first == second || first == no_tls() {
        second
    } else {
        Fault {
            what: format!("{}; on a second attempt, {}", first.what, second.what),
            ..second
        }
    }
}

impl Target {
    /// Connects to whichever of the hosts is the primary.
    pub async fn connect(&self) -> Result<Connection> {
        let mut faults = Vec::new();
        for endpoint in &self.endpoints {
            match self.connect_to(endpoint).await {
                Ok(connection) => return Ok(connection),
                Err(fault) => {
                    faults.push(fault.context(format_args!("can't use Postgres at {endpoint}")))
                }
            }
        }
        if let Some(definite) = faults.iter().position(|fault| fault.needs_a_person()) {
            return Err(faults.swap_remove(definite));
        }
        let what = faults
            .into_iter()
            .map(|fault| fault.what)
            .collect::<Vec<_>>()
            .join("; ");
        Err(Fault::transient(what)
            .with_fix("Check that the primary is up at the URL's host and port."))
    }

    async fn connect_to(&self, endpoint: &Endpoint) -> Result<Connection> {
        let attempts = if endpoint.is_unix() {
            &[false]
        } else {
            self.encryption
        };
        let attempt = async |encrypted| {
            let attempt = async { Ok(self.attempt(endpoint, encrypted).await) };
            within(self.connect_timeout, "connecting", attempt).await?
        };
        let first = match attempt(attempts[0]).await {
            Ok(connection) => return Ok(connection),
            Err(Failure::Final(fault)) => return Err(fault),
            Err(Failure::Refused(fault)) => fault,
        };
        let Some(&encrypted) = attempts.get(1) else {
            return Err(first);
        };
        attempt(encrypted)
            .await
            .map_err(|(Failure::Final(second) | Failure::Refused(second))| {
                both_attempts(first, second)
            })
    }

    fn tls_connector(
        &self,
        endpoint: &Endpoint,
    ) -> Result<
        impl TlsConnect<Socket, Stream: Send + 'static, Error = std::io::Error, Future: Send> + use<>,
    > {
        let mut maker = MakeRustlsConnect::new(self.tls.client_config()?);
        MakeTlsConnect::<Socket>::make_tls_connect(&mut maker, &endpoint.host).map_err(|error| {
            Fault::setup(
                error.to_string(),
                "Correct the host name in the Postgres URL.",
            )
        })
    }

    async fn attempt(&self, endpoint: &Endpoint, encrypted: bool) -> Result<Connection, Failure> {
        let mut config = tokio_postgres::Config::new();
        config
            .user(&self.user)
            .dbname(&self.database)
            .options(&self.options)
            .application_name(&self.application_name)
            .channel_binding(self.channel_binding)
            .ssl_mode(if encrypted {
                SslMode::Require
            } else {
                SslMode::Disable
            });
        if let Some(password) = self.password(endpoint) {
            config.password(password);
        }
        let mut socket = open_socket(endpoint, Purpose::Sql).await.or_fault()?;
        let (report_end, ended) = watch::channel(None);
        let (client, version, task) = if encrypted {
            let connector = match self.tls_connector(endpoint) {
                Ok(connector) => connector,
                Err(unusable_file) => {
                    // A server without TLS needs none of our files.
                    handshake::request_tls(&mut socket).await?;
                    return Err(Failure::Final(unusable_file));
                }
            };
            let (client, driver) = config
                .connect_raw(socket, connector)
                .await
                .map_err(Failure::of_tls_login)?;
            let version = session::supported_version(driver.parameter("server_version"))?;
            (client, version, tokio::spawn(drive(driver, report_end)))
        } else {
            let (client, driver) = config.connect_raw(socket, NoTls).await.or_fault()?;
            let version = session::supported_version(driver.parameter("server_version"))?;
            (client, version, tokio::spawn(drive(driver, report_end)))
        };
        let (target, endpoint) = (self.clone(), endpoint.clone());
        let mut connection = Connection {
            client,
            task,
            ended,
            target,
            endpoint,
            encrypted,
            version,
            encoding: String::new(),
            statements: Mutex::default(),
        };
        connection.prepare_session().await?;
        Ok(connection)
    }
}

async fn drive(
    driver: impl Future<Output = Result<(), tokio_postgres::Error>>,
    report_end: watch::Sender<Option<Fault>>,
) {
    report_end.send_replace(driver.await.or_fault().err());
}

fn no_row() -> Fault {
    Fault::transient("Postgres returned no row where one was expected")
}

impl Connection {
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
            return Err(Fault::transient("it is a standby"));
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
        &self.target
    }

    /// Resolves when the session ends, also while nothing is being asked of it.
    pub fn ended(&self) -> impl Future<Output = Fault> + use<> {
        let mut ended = self.ended.clone();
        async move {
            let reported = ended
                .wait_for(Option::is_some)
                .await
                .ok()
                .and_then(|fault| fault.clone());
            reported.unwrap_or_else(|| Fault::transient("Postgres closed the connection"))
        }
    }

    /// Opens another SQL session on the same server.
    pub async fn sibling(&self) -> Result<Self> {
        self.target.connect_to(&self.endpoint).await
    }

    /// Logs in to the same server for replication. The socket belongs to the runtime that awaits this.
    pub fn replication_socket(&self) -> impl Future<Output = Result<Socket>> + Send + use<> {
        let (target, endpoint, encrypted) =
            (self.target.clone(), self.endpoint.clone(), self.encrypted);
        let encoding = self.transfer_encoding();
        let version = self.version;
        async move {
            let open = async {
                let mut socket = handshake::log_in(&target, &endpoint, encrypted, encoding).await?;
                handshake::prepare_session(&mut socket, version).await?;
                Ok(socket)
            };
            within(
                target.connect_timeout,
                "opening the replication connection",
                open,
            )
            .await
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
        let mut statements = self.statements.lock().await;
        if !statements.contains_key(sql) {
            statements.insert(
                sql.into(),
                self.client.prepare_typed(sql, &types).await.or_fault()?,
            );
        }
        self.client
            .query(&statements[sql], &values)
            .await
            .or_fault()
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
        self.run("SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off").await
    }

    /// Runs `work` in a transaction, and commits if it succeeds.
    pub async fn atomically<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.run("BEGIN").await?;
        let outcome = work.await;
        let ended = self
            .run(if outcome.is_ok() {
                "COMMIT"
            } else {
                "ROLLBACK"
            })
            .await;
        outcome.and_then(|value| ended.map(|()| value))
    }

    /// A WAL location past every transaction committed so far, and one that a reader will reach.
    pub async fn end_of_wal(&self) -> Result<Lsn> {
        // Commits with `synchronous_commit = off` may not be flushed yet, and only flushed WAL is
        // decoded. A durable commit of our own flushes them.
        self.run("SELECT pg_logical_emit_message(true, 'postrider', '')")
            .await?;
        let row = self.row("SELECT pg_current_wal_flush_lsn()", &[]).await?;
        Ok(Lsn(row.get::<_, tokio_postgres::types::PgLsn>(0).into()))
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
        self.task.abort();
    }
}
