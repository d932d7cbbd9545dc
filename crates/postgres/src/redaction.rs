//! Keeps rows out of logs.

use postrider_event::Fault;

/// Replaces Postgres' own words in the error of a statement that touches users' rows. A trigger can raise
/// any code with any text, so no code is trusted to come without a row.
pub fn redact(fault: Fault, doing: &str) -> Fault {
    let Some(code) = &fault.sqlstate else { return fault };
    let (meaning, fix) = explain(code);
    Fault {
        what: format!("Postgres refuses to {doing}: {meaning} (SQLSTATE {code})"),
        fix: Some(fix.into()),
        sqlstate: None,
        ..fault
    }
}

fn explain(code: &str) -> (&'static str, &'static str) {
    match code {
        "53100" => ("its disk is full", "Free some space there."),
        "42501" => (
            "the relay's role lacks a privilege",
            "Have an administrator run the SQL that `postrider setup --print-sql --role <role>` prints.",
        ),
        "55P03" | "40P01" => (
            "another transaction holds locks that it needs",
            "Let that transaction end. `pg_locks` shows which it is.",
        ),
        _ if code.starts_with("23") => {
            ("a constraint is in the way", "Postgres' log names it. Remove it, or change `after_publish`.")
        }
        _ => ("the statement failed, as when a trigger raises an error", "Postgres' log says why."),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server_fault;

    #[test]
    fn only_the_code_is_kept_and_a_second_redaction_changes_nothing() {
        let once = redact(server_fault("53100", "append-only: (1,secret)"), "delete rows");
        assert_eq!(once.what, "Postgres refuses to delete rows: its disk is full (SQLSTATE 53100)");
        assert_eq!(redact(once.clone(), "save"), once);
    }
}
