//! An AMQP connection for everything but the relay's publishing.

use std::{net::Shutdown, sync::Mutex, time::Duration};

use async_compat::Compat;
use lapin::{
    Channel, Connection, ConnectionProperties, ErrorKind,
    protocol::{AMQPError, constants::REPLY_SUCCESS},
    tcp::AsyncTcpStream,
};
use postrider_event::{Fault, Result};

use crate::{
    Node,
    node::{connect_any, io_fault},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) const ACCESS_REFUSED: u16 = 403;
pub(crate) const NOT_FOUND: u16 = 404;
pub(crate) const PRECONDITION_FAILED: u16 = 406;
const NOT_ALLOWED: u16 = 530;
pub(crate) const INTERNAL_ERROR: u16 = 541;

/// A connection to one node. Dropping it closes the socket, which lapin would not do while the
/// broker blocks it.
pub struct Broker {
    connection: Connection,
    _socket: SocketGuard,
}

struct SocketGuard(socket2::Socket);

impl Drop for SocketGuard {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Broker {
    /// Connects to the first node that answers.
    pub async fn connect(nodes: &[Node]) -> Result<Self> {
        Self::connect_from(nodes, 0).await
    }

    pub(crate) async fn connect_from(nodes: &[Node], first: usize) -> Result<Self> {
        connect_any(nodes, first, Self::connect_to).await
    }

    async fn connect_to(node: &Node) -> Result<Self> {
        let socket = node.open_socket().await?;
        let guard = SocketGuard(
            socket2::SockRef::from(&socket)
                .try_clone()
                .map_err(|error| io_fault(&error))?,
        );
        let mut stream = AsyncTcpStream::Plain(Compat::new(socket));
        if let Some(tls) = &node.tls {
            let connector = tls.client_config()?.into();
            stream = stream
                .into_rustls(&connector, node.server_name())
                .await
                .map_err(|error| io_fault(&error))?;
        }
        let stream = Mutex::new(Some(stream));
        let hand_over = async move |_, _| {
            let stream = stream.lock().ok().and_then(|mut stream| stream.take());
            stream.ok_or_else(|| std::io::Error::from(std::io::ErrorKind::ConnectionAborted).into())
        };
        let properties = ConnectionProperties::default().with_connection_name("postrider".into());
        let runtime = async_rs::Runtime::tokio_current();
        match Connection::connector(node.uri.clone(), runtime, hand_over, properties).await {
            Ok(connection) => Ok(Self {
                connection,
                _socket: guard,
            }),
            Err(error) => Err(reply(&error).map_or_else(
                || fault(&error),
                |reply| login_fault(reply.get_id(), reply.get_message().as_str()),
            )),
        }
    }

    /// Opens a channel.
    pub async fn channel(&self) -> Result<Channel> {
        call(self.connection.create_channel())
            .await?
            .map_err(|error| fault(&error))
    }

    /// Says goodbye, so that the broker logs no warning.
    pub async fn close(&self) {
        let goodbye = self.connection.close(REPLY_SUCCESS, "done".into());
        let _ = tokio::time::timeout(Duration::from_millis(200), goodbye).await;
    }
}

/// Gives a request a deadline.
pub(crate) async fn call<T>(request: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(CALL_TIMEOUT, request)
        .await
        .map_err(|_| Fault::transient("RabbitMQ did not answer a request"))
}

/// What the broker said when it closed a channel or connection.
pub(crate) fn reply(error: &lapin::Error) -> Option<&AMQPError> {
    match error.kind() {
        ErrorKind::ProtocolError(reply) => Some(reply),
        _ => None,
    }
}

/// For a broker that closes the connection during the login.
pub(crate) fn login_fault(code: u16, text: &str) -> Fault {
    match code {
        ACCESS_REFUSED => Fault::setup(
            "it refused the login",
            "Correct the user or password in the RabbitMQ URL.",
        ),
        // The same code also says that a limit on connections is reached.
        NOT_ALLOWED if !text.contains("limit") => Fault::setup(
            text,
            "Correct the virtual host in the RabbitMQ URL, or give the user permissions on it.",
        ),
        _ => reply_fault(code, text),
    }
}

/// For a broker that closes a channel or connection later.
pub(crate) fn reply_fault(code: u16, text: &str) -> Fault {
    let what = format!("RabbitMQ says: {text}");
    match code {
        ACCESS_REFUSED => Fault::setup(
            what,
            "Grant the user that permission with `rabbitmqctl set_permissions`.",
        ),
        PRECONDITION_FAILED => Fault::setup(
            what,
            "Correct the [[queue]] or [[route]] in the config file.",
        ),
        _ => Fault::transient(what),
    }
}

pub(crate) fn fault(error: &lapin::Error) -> Fault {
    match error.kind() {
        ErrorKind::IOError(error) => io_fault(error).context("the RabbitMQ connection failed"),
        ErrorKind::ProtocolError(reply) => {
            reply_fault(reply.get_id(), reply.get_message().as_str())
        }
        _ => Fault::transient(format!("the RabbitMQ connection failed: {error}")),
    }
}
