use postrider_event::{Fault, FaultKind, Result};

/// The fault for an error that Postgres reported.
pub fn server_fault(sqlstate: &str, message: &str) -> Fault {
    // This is how PgBouncer refuses `options` and `replication`. Postgres has no such message.
    if message.starts_with("unsupported startup parameter") {
        return pooler_in_the_way(&format!("the server says \"{message}\""));
    }
    let fault = Fault::new(kind(sqlstate), format!("Postgres says: {message}"));
    Fault {
        sqlstate: Some(sqlstate.into()),
        ..fault
    }
}

/// The codes are those of "PostgreSQL Error Codes" in the manual.
fn kind(sqlstate: &str) -> FaultKind {
    match sqlstate {
        // The server is shutting down, has crashed, is starting, or has become a standby.
        "57P01" | "57P02" | "57P03" | "25006" => FaultKind::ConnectionLost,
        // The session idled inside a transaction, as a frozen leader's does.
        "25P03" => FaultKind::ConnectionLost,
        "53300" => FaultKind::TooManyConnections,
        "55P03" | "40P01" => FaultKind::Locked,
        "55006" => FaultKind::SlotInUse,
        "53100" => FaultKind::DiskFull,
        "28P01" => FaultKind::PostgresLogin,
        "28000" => FaultKind::PostgresAccess,
        "3D000" => FaultKind::NoDatabase,
        "42501" => FaultKind::Privilege,
        "53400" => FaultKind::NoFreeSlot,
        _ if sqlstate.starts_with("08") => FaultKind::ConnectionLost,
        _ if sqlstate.starts_with("23") => FaultKind::Constraint,
        _ => FaultKind::Unknown,
    }
}

/// Turns a client library's error into a [`Fault`].
pub trait OrFault<T> {
    /// The value, or the fault.
    fn or_fault(self) -> Result<T>;
}

impl<T> OrFault<T> for Result<T, tokio_postgres::Error> {
    fn or_fault(self) -> Result<T> {
        self.map_err(|error| client_fault(&error))
    }
}

impl<T> OrFault<T> for std::io::Result<T> {
    fn or_fault(self) -> Result<T> {
        self.map_err(|error| io_fault(&error))
    }
}

impl<T> OrFault<T> for pgwire_replication::Result<T> {
    fn or_fault(self) -> Result<T> {
        self.map_err(|error| match error {
            pgwire_replication::PgWireError::Io(error) => io_fault(&error),
            other => Fault::transient(format!("the replication connection failed: {other}")),
        })
    }
}

pub(crate) fn client_fault(error: &tokio_postgres::Error) -> Fault {
    // An error's DETAIL can quote a row, so only its message is kept.
    if let Some(error) = error.as_db_error() {
        return server_fault(error.code().code(), error.message());
    }
    let cause = std::error::Error::source(error);
    if let Some(io) = cause.and_then(|cause| cause.downcast_ref()) {
        return io_fault(io);
    }
    let what = cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
    if what.contains("password missing") {
        Fault::setup(
            "the server asks for a password",
            "Put it in the Postgres URL or in PGPASSWORD.",
        )
    } else if what.contains("does not support TLS") {
        no_tls()
    } else {
        Fault::transient(format!("the Postgres connection failed: {what}"))
    }
}

pub(crate) fn pooler_in_the_way(evidence: &str) -> Fault {
    Fault::setup(
        format!("a pooler such as PgBouncer is in the way: {evidence}"),
        "Point the Postgres URL at the database's own host and port. Only the relay needs to bypass the pooler.",
    )
}

pub(crate) fn no_tls() -> Fault {
    Fault::setup(
        "the server does not offer TLS",
        "Set `ssl = on` there, or lower `sslmode` in the Postgres URL.",
    )
}

fn io_fault(error: &std::io::Error) -> Fault {
    if postrider_tls::may_be_our_limit(error) {
        let fix = format!(
            "{} Check the server's TLS settings, and `sslrootcert` and `sslcert` in the Postgres URL. \
             To do without TLS, set sslmode=disable.",
            postrider_tls::SUPPORTED
        );
        Fault::setup(format!("TLS failed: {error}"), fix)
    } else if postrider_tls::is_refusal(error) {
        let fix =
            "Check `sslmode`, `sslrootcert`, `sslcert` and the host name in the Postgres URL.";
        Fault::setup(format!("TLS failed: {error}"), fix)
    } else {
        Fault::transient(format!("the Postgres connection failed: {error}"))
    }
}
