//! Opens sockets to brokers, for either protocol.

use std::{sync::Arc, time::Duration};

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::Socket;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::node::Node;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// A connection, and the node that it goes to.
pub(crate) struct Connected<'a, T> {
    pub connection: T,
    pub node: &'a Node,
}

/// Connects to the first node that answers, starting at the one numbered `first`.
pub(crate) async fn connect_any<'a, T, F: Future<Output = Result<T>>>(
    nodes: &'a [Node],
    first: usize,
    connect: impl Fn(&'a Node) -> F,
) -> Result<Connected<'a, T>> {
    let mut faults = Vec::new();
    for turn in 0..nodes.len() {
        let node = &nodes[(first + turn) % nodes.len()];
        let limit = node.uri.query.connection_timeout();
        let attempt = tokio::time::timeout(limit.unwrap_or(CONNECT_TIMEOUT), connect(node));
        let fault = match attempt.await {
            Ok(Ok(connection)) => return Ok(Connected { connection, node }),
            Ok(Err(fault)) => fault,
            Err(_) => Fault::new(FaultKind::BrokerUnreachable, "it gave no answer"),
        };
        faults.push(fault.context(format_args!("can't use RabbitMQ at {node}")));
    }
    Err(summarize(faults))
}

/// The first fault that needs a person, or else one that lists them all.
fn summarize(faults: Vec<Fault>) -> Fault {
    let mut problems = Vec::new();
    for fault in faults {
        if fault.needs_a_person() {
            return fault;
        }
        problems.push(fault.what);
    }
    // The text must not depend on which node went first, or each attempt would be logged as news.
    problems.sort();
    Fault::new(FaultKind::BrokerUnreachable, problems.join("; "))
}

/// A socket, with TLS if the URL asks for it.
pub(crate) async fn open_socket(node: &Node) -> Result<Socket> {
    let socket = open_tcp(node).await?;
    let Some(tls) = &node.tls else {
        return Ok(Box::new(socket));
    };
    let connector = TlsConnector::from(Arc::new(tls.client_config()?));
    let name = postrider_tls::server_name(node.server_name())?;
    let secured = connector.connect(name, socket).await;
    Ok(Box::new(secured.map_err(|error| io_fault(&error))?))
}

pub(crate) async fn open_tcp(node: &Node) -> Result<TcpStream> {
    let authority = &node.uri.authority;
    let connected = TcpStream::connect((&*authority.host, authority.port)).await;
    let socket = connected.map_err(|error| io_fault(&error))?;
    socket.set_nodelay(true).map_err(|error| io_fault(&error))?;
    Ok(socket)
}

pub(crate) fn io_fault(error: &std::io::Error) -> Fault {
    let check = "Check `cacertfile`, `certfile`, `keyfile` and the host name in the RabbitMQ URL.";
    let fix = if postrider_tls::may_be_our_limit(error) {
        format!("{check} {}", postrider_tls::SUPPORTED)
    } else if postrider_tls::is_refusal(error) {
        check.to_owned()
    } else {
        return Fault::new(FaultKind::ConnectionLost, error.to_string());
    };
    Fault::new(FaultKind::Tls, format!("TLS failed: {error}")).with_fix(fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lost(what: &str) -> Fault {
        Fault::new(FaultKind::ConnectionLost, what)
    }

    #[test]
    fn a_refused_login_is_reported_ahead_of_nodes_that_are_down() {
        let login = Fault::new(FaultKind::BrokerLogin, "refused");
        assert_eq!(summarize(vec![lost("a"), login.clone()]), login);
    }

    #[test]
    fn nodes_that_are_down_give_the_same_fault_in_any_order() {
        let fault = summarize(vec![lost("b"), lost("a")]);
        assert_eq!(fault, Fault::new(FaultKind::BrokerUnreachable, "a; b"));
    }
}
