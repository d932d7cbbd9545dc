//! The errors that end a replication connection, and whether reading again can get past them.

use pgwire_replication::protocol::ErrorFields;
use postrider_event::{Fault, FaultKind, Lsn, ReadFailure};
use postrider_postgres::server_fault;

/// The SQLSTATE classes that concern the connection, the server or the slot. An error of any other
/// class comes from the content of the WAL, so it would come again at the same place.
const CLASSES_UNRELATED_TO_WAL: [&str; 8] = ["08", "25", "28", "40", "53", "55", "57", "58"];

/// Postgres before 18 reports a missing publication with this code.
const UNDEFINED_OBJECT: &str = "42704";

/// The code of Postgres 18's warning that the publication is missing. Older versions fail instead.
const OBJECT_NOT_READY: &str = "55000";

/// Whether the body of a NoticeResponse says that changes were skipped for lack of the publication.
///
/// A walsender that waits for a standby warns with the same code. The source file that a warning
/// names tells the two apart in any language.
pub(crate) fn warns_of_missing_publication(body: &[u8]) -> bool {
    let fields = ErrorFields::parse(body);
    let is_from_pgoutput = fields.file.is_none_or(|file| file == "pgoutput.c");
    fields.code.as_deref() == Some(OBJECT_NOT_READY) && is_from_pgoutput
}

/// The fault that the body of an ErrorResponse describes.
pub(crate) fn from_response(body: &[u8]) -> Fault {
    let fields = ErrorFields::parse(body);
    let code = fields.code.unwrap_or_default();
    let message = fields.message.unwrap_or_default();
    server_fault(&code, &message)
}

pub(crate) fn connection_closed() -> Fault {
    Fault::new(
        FaultKind::ConnectionLost,
        "Postgres closed the replication connection",
    )
}

/// Decides whether reading again can get past an error that Postgres reported inside `transaction`.
pub(crate) fn classify(fault: Fault, transaction: Option<Lsn>) -> ReadFailure {
    let code = fault.sqlstate.as_deref().unwrap_or_default();
    let is_unrelated_to_wal = CLASSES_UNRELATED_TO_WAL
        .iter()
        .any(|class| code.starts_with(class));
    if is_unrelated_to_wal {
        ReadFailure::Lost(fault)
    } else if code == UNDEFINED_OBJECT {
        // No transaction is named, because every one fails until the publication exists.
        ReadFailure::Undecodable {
            cause: "the publication did not exist at that point".into(),
            transaction: None,
        }
    } else {
        // Postgres' own words may quote a value, as when a row filter fails on it.
        let cause = format!("Postgres fails on it with SQLSTATE {code}, and its log says why");
        ReadFailure::Undecodable { cause, transaction }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_for_a_standby_is_no_missing_publication() {
        let warning = |file: &str| format!("SWARNING\0C55000\0Mtext\0F{file}\0L1\0\0").into_bytes();
        assert!(warns_of_missing_publication(&warning("pgoutput.c")));
        assert!(!warns_of_missing_publication(&warning("slot.c")));
    }

    #[test]
    fn a_shutdown_or_a_lack_of_memory_leaves_the_wal_readable() {
        for code in ["57P01", "08006", "53200", "55006"] {
            let fault = server_fault(code, "text");
            assert_eq!(
                classify(fault.clone(), Some(Lsn(7))),
                ReadFailure::Lost(fault)
            );
        }
    }

    #[test]
    fn an_error_in_a_row_names_its_transaction_and_quotes_nothing() {
        let failure = classify(server_fault("22P02", "invalid input: secret"), Some(Lsn(7)));
        let expected = ReadFailure::Undecodable {
            cause: "Postgres fails on it with SQLSTATE 22P02, and its log says why".into(),
            transaction: Some(Lsn(7)),
        };
        assert_eq!(failure, expected);
    }

    #[test]
    fn a_missing_publication_is_blamed_on_no_transaction() {
        let failure = classify(server_fault(UNDEFINED_OBJECT, "text"), Some(Lsn(7)));
        assert!(matches!(
            failure,
            ReadFailure::Undecodable {
                transaction: None,
                ..
            }
        ));
    }
}
