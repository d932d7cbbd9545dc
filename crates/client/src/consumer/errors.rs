//! Turns the errors of handlers and servers into text and faults.

use std::{any::Any, error::Error};

use postrider_event::{Fault, FaultKind};
use tokio_postgres::error::SqlState;

/// Why a handler failed.
pub type HandlerError = Box<dyn Error + Send + Sync>;

pub(super) fn connection_lost(error: lapin::Error) -> Fault {
    Fault::new(
        FaultKind::ConnectionLost,
        format!("the RabbitMQ connection failed: {error}"),
    )
}

/// Fails if the error shows that the inbox is missing or forbidden. Any other error may pass.
pub(super) fn ensure_inbox_is_set_up(error: &tokio_postgres::Error) -> Result<(), Fault> {
    let kind = match error.code() {
        Some(&SqlState::INVALID_SCHEMA_NAME | &SqlState::UNDEFINED_FUNCTION) => FaultKind::Setup,
        Some(&SqlState::INSUFFICIENT_PRIVILEGE) => FaultKind::Privilege,
        _ => return Ok(()),
    };
    let what = format!("can't use the inbox: {}", describe(error));
    let fix = "Run `postrider setup --inbox` on this database, \
        and grant EXECUTE on postrider.inbox_claim.";
    Err(Fault::new(kind, what).with_fix(fix))
}

/// The error's text, followed by that of each of its causes.
pub(super) fn describe(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    let texts: Vec<String> = causes.map(ToString::to_string).collect();
    texts.join(": ")
}

pub(super) fn describe_panic(panic: &(dyn Any + Send)) -> HandlerError {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let literal = panic.downcast_ref::<&str>().copied();
    let text = formatted.or(literal).unwrap_or("no message");
    format!("the handler panicked: {text}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_described_by_its_text_if_it_has_one() {
        let text = |panic: &(dyn Any + Send)| describe_panic(panic).to_string();
        assert_eq!(text(&"literal"), "the handler panicked: literal");
        assert_eq!(
            text(&"formatted".to_owned()),
            "the handler panicked: formatted"
        );
        assert_eq!(text(&7), "the handler panicked: no message");
    }
}
