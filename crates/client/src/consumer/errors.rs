//! Turns the errors of handlers and servers into text and faults.

use std::{any::Any, error::Error};

use postrider_event::{Fault, FaultKind};
use tokio_postgres::error::SqlState;

const UNUSABLE_SETTINGS: [&str; 2] = ["invalid configuration", "invalid connection string"];

/// Why a handler failed.
pub type HandlerError = Box<dyn Error + Send + Sync>;

pub(super) fn connection_lost(error: lapin::Error) -> Fault {
    Fault::new(
        FaultKind::ConnectionLost,
        format!("the RabbitMQ connection failed: {error}"),
    )
}

/// The fault for a broker's refusal to let us consume.
pub(super) fn consuming_refused(error: lapin::Error, queue: &str) -> Fault {
    const ACCESS_REFUSED: u16 = 403;
    let lapin::ErrorKind::ProtocolError(reply) = error.kind() else {
        return connection_lost(error);
    };
    let text = reply.get_message().as_str();
    // Another consumer's exclusive use has the same code, and passes.
    if reply.get_id() != ACCESS_REFUSED || text.contains("exclusive use") {
        return connection_lost(error);
    }
    Fault::new(
        FaultKind::BrokerPermission,
        format!("RabbitMQ says: {text}"),
    )
    .with_fix(format!(
        "Give the user the `read` permission on queue {queue:?}."
    ))
}

pub(super) fn no_such_queue(queue: &str) -> Fault {
    Fault::setup(
        format!("there is no queue {queue:?}"),
        "Correct its name or the virtual host, or create it first, as a [[queue]] in the relay's config does.",
    )
}

/// Fails if the error shows that the login is refused, or that the inbox is missing or forbidden. Any
/// other error may pass.
pub(super) fn ensure_database_is_set_up(error: &tokio_postgres::Error) -> Result<(), Fault> {
    let kind = match error.code() {
        Some(&SqlState::INVALID_PASSWORD) => FaultKind::PostgresLogin,
        Some(&SqlState::INVALID_AUTHORIZATION_SPECIFICATION) => FaultKind::PostgresAccess,
        Some(&SqlState::INVALID_CATALOG_NAME) => FaultKind::NoDatabase,
        // tokio-postgres finds such mistakes as a missing password itself, and gives them no code.
        None if UNUSABLE_SETTINGS
            .iter()
            .any(|text| error.to_string().starts_with(text)) =>
        {
            FaultKind::Config
        }
        _ => return ensure_inbox_is_set_up(error),
    };
    Err(Fault::new(
        kind,
        format!("can't connect to the database: {}", describe(error)),
    ))
}

fn ensure_inbox_is_set_up(error: &tokio_postgres::Error) -> Result<(), Fault> {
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
