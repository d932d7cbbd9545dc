//! Turns AMQP's reply codes and lapin's errors into faults.

use std::time::Duration;

use lapin::{ErrorKind, protocol::AMQPError};
use postrider_event::{Fault, FaultKind, Result};

use crate::{connect::io_fault, permissions::permission_fault};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

const CONNECTION_FORCED: u16 = 320;
pub(super) const ACCESS_REFUSED: u16 = 403;
pub(super) const NOT_FOUND: u16 = 404;
const RESOURCE_LOCKED: u16 = 405;
pub(super) const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;
pub(super) const INTERNAL_ERROR: u16 = 541;

/// Fails if the broker takes too long to answer a request.
pub(super) async fn with_deadline<T>(request: impl Future<Output = T>) -> Result<T> {
    let what = "RabbitMQ did not answer a request";
    tokio::time::timeout(REQUEST_TIMEOUT, request)
        .await
        .map_err(|_| Fault::new(FaultKind::ConnectionLost, what))
}

/// Awaits one of lapin's requests, and turns any error or delay into a fault.
pub(super) async fn call<T>(request: impl Future<Output = lapin::Result<T>>) -> Result<T> {
    let answer = with_deadline(request).await?;
    answer.map_err(|error| lapin_fault(&error))
}

/// What the broker said when it closed a channel or connection.
pub(super) fn reply(error: &lapin::Error) -> Option<&AMQPError> {
    match error.kind() {
        ErrorKind::ProtocolError(reply) => Some(reply),
        _ => None,
    }
}

/// For a broker that closes the connection during the login.
pub(super) fn login_fault(code: u16, text: &str) -> Fault {
    match code {
        ACCESS_REFUSED => Fault::new(FaultKind::BrokerLogin, "it refused the login"),
        // A limit on connections gives the same code, and only the text tells it apart.
        NOT_ALLOWED if text.contains("limit") => {
            Fault::new(FaultKind::Pushback, format!("RabbitMQ says: {text}"))
        }
        NOT_ALLOWED => Fault::new(FaultKind::BrokerLogin, text).with_fix(
            "Correct the virtual host in the RabbitMQ URL, or give the user permissions on it.",
        ),
        _ => reply_fault(code, text),
    }
}

/// For a broker that closes a channel or connection after the login.
pub(super) fn reply_fault(code: u16, text: &str) -> Fault {
    let what = format!("RabbitMQ says: {text}");
    match code {
        ACCESS_REFUSED => permission_fault(what),
        PRECONDITION_FAILED => Fault::new(FaultKind::Config, what)
            .with_fix("Correct the [[queue]] or [[route]] in the config file."),
        CONNECTION_FORCED | INTERNAL_ERROR => Fault::new(FaultKind::ConnectionLost, what),
        // A queue's node is down, or something was deleted that the next session declares again.
        NOT_FOUND | RESOURCE_LOCKED => Fault::new(FaultKind::Pushback, what),
        _ => Fault::new(FaultKind::Unknown, what),
    }
}

pub(super) fn alarm_fault(reason: &str) -> Fault {
    let what = format!("RabbitMQ has raised an alarm and blocks publishers: {reason}");
    Fault::new(FaultKind::Pushback, what).with_fix("Free memory or disk space on the broker.")
}

pub(super) fn socket_fault(error: &std::io::Error) -> Fault {
    io_fault(error).context("the RabbitMQ connection failed")
}

pub(super) fn lapin_fault(error: &lapin::Error) -> Fault {
    match error.kind() {
        ErrorKind::IOError(error) => socket_fault(error),
        ErrorKind::ProtocolError(reply) => {
            reply_fault(reply.get_id(), reply.get_message().as_str())
        }
        _ => Fault::new(
            FaultKind::ConnectionLost,
            format!("the RabbitMQ connection failed: {error}"),
        ),
    }
}

pub(super) fn unexpected_frame() -> Fault {
    let what = "RabbitMQ sent a frame that does not fit what was asked";
    Fault::new(FaultKind::Unknown, what)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_on_connections_passes_but_a_wrong_virtual_host_needs_a_person() {
        let limit = login_fault(NOT_ALLOWED, "connection limit (1) is reached");
        let wrong_host = login_fault(NOT_ALLOWED, "vhost shop not found");
        assert!(!limit.needs_a_person());
        assert!(wrong_host.needs_a_person());
    }
}
