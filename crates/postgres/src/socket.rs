//! The socket under either kind of connection.

use std::time::Duration;

use pgwire_replication::protocol::framing::write_ssl_request;
use postrider_event::Result;
use postrider_tls::Socket;
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::AsyncReadExt,
    net::{TcpStream, UnixStream},
};

use crate::{
    error::{OrFault, no_tls},
    session::Purpose,
    target::Endpoint,
};

/// The receive buffer of a replication connection on loopback.
///
/// There, each of a walsender's small writes runs both ends of TCP in the walsender's own process,
/// which doubles its cost. Once this buffer is full, the writes are only queued. Across a network so
/// small a buffer would limit the rate.
const LOOPBACK_RECEIVE_BYTES: usize = 64 << 10;

/// Finds a dead server during a statement that has no deadline, such as a backfill's.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(10))
    .with_interval(Duration::from_secs(2));

pub(crate) async fn open(endpoint: &Endpoint, purpose: Purpose) -> std::io::Result<Socket> {
    if endpoint.is_unix() {
        let path = format!("{}/.s.PGSQL.{}", endpoint.host, endpoint.port);
        return Ok(Box::new(UnixStream::connect(path).await?));
    }
    let host = endpoint.address.as_deref().unwrap_or(&endpoint.host);
    let stream = TcpStream::connect((host, endpoint.port)).await?;
    stream.set_nodelay(true)?;
    let options = SockRef::from(&stream);
    if purpose == Purpose::Replication && stream.peer_addr()?.ip().is_loopback() {
        options.set_recv_buffer_size(LOOPBACK_RECEIVE_BYTES)?;
    }
    options.set_tcp_keepalive(&KEEPALIVE)?;
    Ok(Box::new(stream))
}

/// Asks the server for TLS, and fails if it offers none.
pub(crate) async fn request_tls(socket: &mut Socket) -> Result<()> {
    const WILLING: u8 = b'S';
    write_ssl_request(socket).await.or_fault()?;
    match socket.read_u8().await.or_fault()? {
        WILLING => Ok(()),
        _ => Err(no_tls()),
    }
}
