//! An AMQP connection for everything but the relay's publishing.

use std::{net::Shutdown, sync::Mutex, time::Duration};

use async_compat::Compat;
use lapin::{
    Channel, Connection, ConnectionProperties, protocol::constants::REPLY_SUCCESS,
    tcp::AsyncTcpStream,
};
use postrider_event::Result;

use super::faults::{call, lapin_fault, login_fault, reply};
use crate::{
    connect::{connect_any, io_fault, open_tcp},
    node::Node,
};

const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

/// A connection to one node. Dropping it closes the socket, which lapin would not do while the
/// broker blocks it.
pub struct Broker {
    connection: Connection,
    socket: SocketGuard,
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
        let connected =
            connect_any(nodes, first, |node| Self::connect_to(node, "postrider")).await?;
        Ok(connected.connection)
    }

    /// Connects under a name that the management API shows.
    pub async fn connect_as(nodes: &[Node], name: &str) -> Result<Self> {
        let connected = connect_any(nodes, 0, |node| Self::connect_to(node, name)).await?;
        Ok(connected.connection)
    }

    async fn connect_to(node: &Node, name: &str) -> Result<Self> {
        let login = node.credentials()?;
        let mut uri = node.uri.clone();
        uri.authority.userinfo.username = login.user;
        uri.authority.userinfo.password = login.password;
        let socket = open_tcp(node).await?;
        let handle = socket2::SockRef::from(&socket).try_clone();
        let guard = SocketGuard(handle.map_err(|error| io_fault(&error))?);
        let mut stream = AsyncTcpStream::Plain(Compat::new(socket));
        if let Some(tls) = &node.tls {
            let connector = tls.client_config()?.into();
            stream = stream
                .into_rustls(&connector, node.server_name())
                .await
                .map_err(|error| io_fault(&error))?;
        }
        // lapin may call its connector more than once, and only the first call gets the socket.
        let stream = Mutex::new(Some(stream));
        let hand_over = async move |_, _| {
            let stream = stream.lock().ok().and_then(|mut stream| stream.take());
            stream.ok_or_else(|| std::io::Error::from(std::io::ErrorKind::ConnectionAborted).into())
        };
        let properties = ConnectionProperties::default().with_connection_name(name.into());
        let runtime = async_rs::Runtime::tokio_current();
        match Connection::connector(uri, runtime, hand_over, properties).await {
            Ok(connection) => Ok(Self {
                connection,
                socket: guard,
            }),
            Err(error) => Err(match reply(&error) {
                Some(reply) => login_fault(reply.get_id(), reply.get_message().as_str()),
                None => lapin_fault(&error),
            }),
        }
    }

    /// Whether the connection has not been seen to end.
    pub fn is_connected(&self) -> bool {
        self.connection.status().connected()
    }

    /// Its two addresses, written as RabbitMQ names a connection.
    pub fn addresses(&self) -> Option<String> {
        let local = self.socket.0.local_addr().ok()?.as_socket()?;
        let peer = self.socket.0.peer_addr().ok()?.as_socket()?;
        Some(format!("{local} -> {peer}"))
    }

    /// Opens a channel.
    pub async fn channel(&self) -> Result<Channel> {
        call(self.connection.create_channel()).await
    }

    /// Closes in order, so that the broker logs no warning.
    pub async fn close(&self) {
        let closing = self.connection.close(REPLY_SUCCESS, "done".into());
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, closing).await;
    }
}
