use postrider_event::{Fault, Remedy, Result};

/// The one table from Postgres' error codes to what an operator can do about them.
pub fn server_fault(sqlstate: &str, message: &str) -> Fault {
    // This is how PgBouncer refuses `options` and `replication`. Postgres has no such message.
    if message.starts_with("unsupported startup parameter") {
        return pooler_in_the_way(&format!("the server says \"{message}\""));
    }
    let fix = match sqlstate {
        "28P01" => Some("Correct the user or password in the Postgres URL."),
        "28000" => {
            Some("Correct the user or `sslmode` in the Postgres URL, or admit the user in pg_hba.conf.")
        }
        "3D000" => Some("Correct the database name in the Postgres URL."),
        "42501" => {
            Some("Have an administrator run the SQL that `postrider setup --print-sql --role <role>` prints.")
        }
        "53400" => {
            Some("Raise max_replication_slots and restart Postgres, or drop a slot that nothing uses.")
        }
        _ => None,
    };
    Fault {
        remedy: if fix.is_some() { Remedy::Configure } else { Remedy::Retry },
        what: format!("Postgres says: {message}"),
        fix: fix.map(Into::into),
        sqlstate: Some(sqlstate.into()),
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
        Fault::setup("the server asks for a password", "Put it in the Postgres URL or in PGPASSWORD.")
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
        let fix = "Check `sslmode`, `sslrootcert`, `sslcert` and the host name in the Postgres URL.";
        Fault::setup(format!("TLS failed: {error}"), fix)
    } else {
        Fault::transient(format!("the Postgres connection failed: {error}"))
    }
}
