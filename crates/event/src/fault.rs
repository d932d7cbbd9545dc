//! Problems with a server or the set-up, and the one table of what to do about each kind.

use std::fmt;

/// The result of anything that involves a server or the config.
pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// A connection broke or went silent, or its server is shutting down.
    ConnectionLost,
    /// No primary answers.
    PostgresUnreachable,
    /// No broker answers.
    BrokerUnreachable,
    /// Postgres has no connection to spare.
    TooManyConnections,
    /// Every WAL sender is taken.
    NoFreeWalSender,
    /// Another transaction holds a lock.
    Locked,
    /// Another process is reading the slot.
    SlotInUse,
    /// A newer leader has taken over.
    Superseded,
    /// The connection was lost while a save that stores dead letters was committing.
    SaveInDoubt,
    /// A table was altered during its set-up.
    TableChanged,
    /// A server is alive, and takes nothing for now.
    Pushback,

    /// Postgres' disk is full.
    DiskFull,
    /// A constraint refuses a change.
    Constraint,
    /// An error that no other kind describes.
    Unknown,

    /// The config is not valid.
    Config,
    /// A server is not set up as the config needs.
    Setup,
    /// Postgres refuses the password.
    PostgresLogin,
    /// Postgres' rules admit no such connection.
    PostgresAccess,
    /// The database does not exist.
    NoDatabase,
    /// The Postgres role lacks a privilege.
    Privilege,
    /// Every replication slot is taken.
    NoFreeSlot,
    /// A connection pooler answers in place of Postgres.
    Pooler,
    /// RabbitMQ refuses the login.
    BrokerLogin,
    /// The RabbitMQ user lacks a permission.
    BrokerPermission,
    /// A certificate, a key or the TLS handshake is at fault.
    Tls,

    /// The slot may have skipped events.
    Hole,
    /// Going on would skip events or send them wrongly.
    Unsafe,

    /// A command can't do what it was asked to.
    Refused,
}

/// When it is worth trying again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// At once. Such faults pass by themselves.
    Soon,
    /// After a pause that grows. The relay is blocked meanwhile.
    Slowly,
    /// Once a person has changed the config or a server's set-up.
    AfterChange,
    /// Once a person has decided what becomes of the events that are at stake.
    AfterDecision,
    /// Never: the same request would be refused again.
    Never,
}

impl FaultKind {
    /// Each kind's retry class, and the operator's next step unless the fault names a better one.
    fn policy(self) -> (Retry, Option<&'static str>) {
        use Retry::{AfterChange, AfterDecision, Never, Slowly, Soon};
        match self {
            Self::ConnectionLost | Self::SlotInUse | Self::Superseded | Self::SaveInDoubt => {
                (Soon, None)
            }
            Self::TableChanged | Self::Pushback => (Soon, None),
            Self::PostgresUnreachable => (
                Soon,
                Some("Check that the primary is up at the URL's host and port."),
            ),
            Self::BrokerUnreachable => (
                Soon,
                Some("Check that the broker is up and listens at the URL's host and port."),
            ),
            Self::TooManyConnections => (
                Soon,
                Some("Close some connections, or raise max_connections."),
            ),
            Self::NoFreeWalSender => (Soon, Some("Raise max_wal_senders and restart Postgres.")),
            Self::Locked => (
                Soon,
                Some("Let the transaction that holds the lock end. `pg_locks` shows which it is."),
            ),

            Self::DiskFull => (Slowly, Some("Free some space on the database's disk.")),
            Self::Constraint => (
                Slowly,
                Some("Postgres' log names the constraint. Remove it, or change `after_publish`."),
            ),
            Self::Unknown => (Slowly, None),

            Self::Config => (AfterChange, Some("Correct the config.")),
            Self::Setup => (AfterChange, None),
            Self::PostgresLogin => (
                AfterChange,
                Some("Correct the user or password in the Postgres URL."),
            ),
            Self::PostgresAccess => (
                AfterChange,
                Some(
                    "Correct the user or `sslmode` in the Postgres URL, or admit the user in pg_hba.conf.",
                ),
            ),
            Self::NoDatabase => (
                AfterChange,
                Some("Correct the database name in the Postgres URL."),
            ),
            Self::Privilege => (
                AfterChange,
                Some(
                    "Have an administrator run the SQL that `postrider setup --print-sql --role <role>` prints.",
                ),
            ),
            Self::NoFreeSlot => (
                AfterChange,
                Some(
                    "Raise max_replication_slots and restart Postgres, or drop a slot that nothing uses.",
                ),
            ),
            Self::Pooler => (
                AfterChange,
                Some(
                    "Point the Postgres URL at the database's own host and port. Only the relay needs to bypass the pooler.",
                ),
            ),
            Self::BrokerLogin => (
                AfterChange,
                Some("Correct the user or password in the RabbitMQ URL."),
            ),
            Self::BrokerPermission => (
                AfterChange,
                Some("Grant the user that permission with `rabbitmqctl set_permissions`."),
            ),
            Self::Tls => (
                AfterChange,
                Some("Check the TLS parameters and the host name in the URL."),
            ),

            Self::Hole => (
                AfterDecision,
                Some(
                    "Run `postrider recover` to send the rows that are still in the table and go on, or `postrider reset --accept-gap` to go on without them.",
                ),
            ),
            Self::Unsafe => (AfterDecision, None),

            Self::Refused => (Never, None),
        }
    }
}

/// A problem with a server or the set-up, as opposed to one with a single event.
///
/// Its text is logged and served, so it never holds a payload or a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What kind of thing went wrong.
    pub kind: FaultKind,
    /// What went wrong.
    pub what: String,
    /// The next step.
    pub fix: Option<String>,
    /// Postgres' error code, if Postgres reported it.
    pub sqlstate: Option<String>,
}

impl Fault {
    /// A fault with its kind's next step.
    pub fn new(kind: FaultKind, what: impl Into<String>) -> Self {
        let (_, fix) = kind.policy();
        Self {
            kind,
            what: what.into(),
            fix: fix.map(Into::into),
            sqlstate: None,
        }
    }

    /// A fault in a server's set-up, which has a next step of its own.
    pub fn setup(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(FaultKind::Setup, what).with_fix(fix)
    }

    /// A fault on which the relay halts, which has a next step of its own.
    pub fn halt(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(FaultKind::Unsafe, what).with_fix(fix)
    }

    /// A newer leader has raised the checkpoint's epoch.
    pub fn superseded() -> Self {
        Self::new(
            FaultKind::Superseded,
            "another relay has taken over, so this one saved nothing",
        )
    }

    /// Names a more exact next step than its kind has.
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    /// Says what was being done.
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self {
            what: format!("{doing}: {}", self.what),
            ..self
        }
    }

    /// When it is worth trying again.
    pub fn retry(&self) -> Retry {
        let (retry, _) = self.kind.policy();
        retry
    }

    /// Whether trying again is useless until a person has acted.
    pub fn needs_a_person(&self) -> bool {
        matches!(self.retry(), Retry::AfterChange | Retry::AfterDecision)
    }

    /// Whether Postgres reported it with this code.
    pub fn is(&self, sqlstate: &str) -> bool {
        self.sqlstate.as_deref() == Some(sqlstate)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fix {
            Some(fix) => write!(f, "{}. {fix}", self.what.trim_end_matches('.')),
            None => f.write_str(&self.what),
        }
    }
}

impl std::error::Error for Fault {}
