//! Turns the errors of Postgres and of its client libraries into faults.

use postrider_event::{Fault, FaultKind, Result};

/// The fault for an error that Postgres reported.
pub fn server_fault(sqlstate: &str, message: &str) -> Fault {
    // This is how PgBouncer refuses `options` and `replication`. Its code, 08P01, stands for any
    // violation of the protocol, so only the text tells this case apart.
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
            other => Fault::new(
                FaultKind::Unknown,
                format!("the replication connection failed: {other}"),
            ),
        })
    }
}

pub(crate) fn client_fault(error: &tokio_postgres::Error) -> Fault {
    // An error's DETAIL can quote a row, so only its message is kept.
    if let Some(error) = error.as_db_error() {
        let fault = server_fault(error.code().code(), error.message());
        // Row security shares its code with every missing privilege, and the text may be translated.
        if error.routine() == Some("check_enable_rls") {
            return fault.with_fix(
                "The relay's role needs BYPASSRLS. Have an administrator run the SQL that \
                 `postrider setup --print-sql --role <role>` prints now.",
            );
        }
        return fault;
    }
    let cause = std::error::Error::source(error);
    if let Some(io) = cause.and_then(|cause| cause.downcast_ref()) {
        return io_fault(io);
    }
    let text = match cause {
        Some(cause) => format!("{error}: {cause}"),
        None => error.to_string(),
    };
    // tokio-postgres finds these two problems itself, and gives them neither a code nor a public type.
    if text.contains("password missing") {
        return Fault::new(FaultKind::PostgresLogin, "the server asks for a password").with_fix(
            "Put it in the Postgres URL, in `password` under [postgres], or in PGPASSWORD.",
        );
    }
    if text.contains("does not support TLS") {
        return no_tls();
    }
    let kind = if error.is_closed() {
        FaultKind::ConnectionLost
    } else {
        FaultKind::Unknown
    };
    Fault::new(kind, format!("the Postgres connection failed: {text}"))
}

pub(crate) fn pooler_in_the_way(evidence: &str) -> Fault {
    Fault::new(
        FaultKind::Pooler,
        format!("a pooler such as PgBouncer is in the way: {evidence}"),
    )
}

pub(crate) fn no_tls() -> Fault {
    Fault::new(FaultKind::Tls, "the server does not offer TLS")
        .with_fix("Set `ssl = on` there, or lower `sslmode` in the Postgres URL.")
}

fn io_fault(error: &std::io::Error) -> Fault {
    if let Some(own) = error
        .get_ref()
        .and_then(|cause| cause.downcast_ref::<Fault>())
    {
        return own.clone();
    }
    if !postrider_tls::is_refusal(error) {
        let what = format!("the Postgres connection failed: {error}");
        return Fault::new(FaultKind::ConnectionLost, what);
    }
    let fix = if postrider_tls::may_be_our_limit(error) {
        format!(
            "{} Check the server's TLS settings, and `sslrootcert`, `sslcrl` and `sslcert` in the Postgres URL. \
             To do without TLS, set sslmode=disable.",
            postrider_tls::SUPPORTED
        )
    } else {
        "Check `sslmode`, `sslrootcert`, `sslcrl`, `sslcert` and the host name in the Postgres URL."
            .into()
    };
    Fault::new(FaultKind::Tls, format!("TLS failed: {error}")).with_fix(fix)
}

#[cfg(test)]
mod tests {
    use std::io;

    use postrider_event::Retry;
    use tokio_postgres::error::SqlState;
    use tokio_rustls::rustls::{self, CertificateError};

    use super::*;

    #[test]
    fn each_code_in_the_table_has_its_kind() {
        let cases = [
            (SqlState::ADMIN_SHUTDOWN, FaultKind::ConnectionLost),
            (SqlState::CRASH_SHUTDOWN, FaultKind::ConnectionLost),
            (SqlState::CANNOT_CONNECT_NOW, FaultKind::ConnectionLost),
            (
                SqlState::READ_ONLY_SQL_TRANSACTION,
                FaultKind::ConnectionLost,
            ),
            (
                SqlState::IDLE_IN_TRANSACTION_SESSION_TIMEOUT,
                FaultKind::ConnectionLost,
            ),
            (SqlState::CONNECTION_FAILURE, FaultKind::ConnectionLost),
            (
                SqlState::TOO_MANY_CONNECTIONS,
                FaultKind::TooManyConnections,
            ),
            (SqlState::LOCK_NOT_AVAILABLE, FaultKind::Locked),
            (SqlState::T_R_DEADLOCK_DETECTED, FaultKind::Locked),
            (SqlState::OBJECT_IN_USE, FaultKind::SlotInUse),
            (SqlState::DISK_FULL, FaultKind::DiskFull),
            (SqlState::INVALID_PASSWORD, FaultKind::PostgresLogin),
            (
                SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
                FaultKind::PostgresAccess,
            ),
            (SqlState::INVALID_CATALOG_NAME, FaultKind::NoDatabase),
            (SqlState::INSUFFICIENT_PRIVILEGE, FaultKind::Privilege),
            (
                SqlState::CONFIGURATION_LIMIT_EXCEEDED,
                FaultKind::NoFreeSlot,
            ),
            (SqlState::FOREIGN_KEY_VIOLATION, FaultKind::Constraint),
        ];
        for (state, expected) in cases {
            let fault = server_fault(state.code(), "text in any language");
            assert_eq!(fault.kind, expected, "{}", state.code());
            assert!(fault.is(state.code()));
        }
    }

    #[test]
    fn any_other_code_is_unknown_and_is_retried_slowly() {
        for code in ["P0001", "XX000", "53200", ""] {
            let fault = server_fault(code, "password authentication failed");
            assert_eq!(fault.kind, FaultKind::Unknown);
            assert_eq!(fault.retry(), Retry::Slowly);
        }
    }

    #[test]
    fn pgbouncers_refusal_is_told_apart_from_other_protocol_violations() {
        let refusal = server_fault("08P01", "unsupported startup parameter: options");
        assert_eq!(refusal.kind, FaultKind::Pooler);
        assert_eq!(
            server_fault("08P01", "invalid message").kind,
            FaultKind::ConnectionLost
        );
    }

    #[test]
    fn a_network_error_passes_and_a_tls_error_needs_a_person() {
        let reset = io_fault(&io::ErrorKind::ConnectionReset.into());
        assert_eq!(reset.kind, FaultKind::ConnectionLost);

        let expired = io_fault(&io::Error::other(rustls::Error::from(
            CertificateError::Expired,
        )));
        assert_eq!(expired.kind, FaultKind::Tls);
        assert!(!expired.to_string().contains(postrider_tls::SUPPORTED));

        let unexplained = io_fault(&io::Error::other(rustls::Error::DecryptError));
        assert_eq!(unexplained.kind, FaultKind::Tls);
        assert!(unexplained.to_string().contains(postrider_tls::SUPPORTED));
    }
}
