//! Keeps rows out of logs.

use postrider_event::{Fault, FaultKind};

/// Replaces Postgres' own words in the error of a statement that touches users' rows. A trigger can raise
/// any code with any text, so no code is trusted to come without a row.
pub fn redact(fault: Fault, doing: &str) -> Fault {
    let Some(code) = &fault.sqlstate else {
        return fault;
    };
    let meaning = match fault.kind {
        FaultKind::DiskFull => "its disk is full",
        FaultKind::Privilege => "the relay's role lacks a privilege",
        FaultKind::Locked => "another transaction holds locks that it needs",
        FaultKind::Constraint => "a constraint is in the way",
        _ => "the statement failed, as when a trigger raises an error",
    };
    Fault {
        kind: fault.kind,
        what: format!("Postgres refuses to {doing}: {meaning} (SQLSTATE {code})"),
        fix: fault.fix.or(Some("Postgres' log says why.".into())),
        sqlstate: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::server_fault;

    #[test]
    fn only_the_code_is_kept_and_a_second_redaction_changes_nothing() {
        let once = redact(
            server_fault("53100", "append-only: (1,secret)"),
            "delete rows",
        );
        assert_eq!(
            once.what,
            "Postgres refuses to delete rows: its disk is full (SQLSTATE 53100)"
        );
        assert_eq!(redact(once.clone(), "save"), once);
    }
}
