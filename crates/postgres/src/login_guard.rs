//! Applies `require_auth` to tokio-postgres, which lacks it.
//!
//! The guard reads along with the server's first message, and fails the read that would complete a
//! request that is ruled out. So the library never answers it, and no password is sent.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::allowed_methods::AllowedMethods;

/// A request for authentication begins with its tag, its length and its code.
const REQUEST_START_BYTES: usize = 9;

/// A stream, or what makes a stream secure, with the methods that its server may ask for.
pub(crate) struct Guarded<T> {
    inner: T,
    allowed: AllowedMethods,
    /// The first bytes from the server.
    start: Vec<u8>,
}

impl<T> Guarded<T> {
    pub(crate) fn new(inner: T, allowed: &AllowedMethods) -> Self {
        Self {
            inner,
            allowed: allowed.clone(),
            start: Vec::new(),
        }
    }

    fn see(&mut self, bytes: &[u8]) -> io::Result<()> {
        let missing = REQUEST_START_BYTES - self.start.len();
        if missing == 0 {
            return Ok(());
        }
        self.start.extend(bytes.iter().take(missing));
        match self.start[..] {
            [b'R', _, _, _, _, a, b, c, d] => {
                let code = i32::from_be_bytes([a, b, c, d]);
                self.allowed.admit(code).map_err(io::Error::other)
            }
            // The library fails on any other first message.
            _ => Ok(()),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Guarded<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.inner).poll_read(context, buffer))?;
        let outcome = self.see(&buffer.filled()[before..]);
        if outcome.is_err() {
            buffer.set_filled(before);
        }
        Poll::Ready(outcome)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Guarded<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}

impl<S: TlsStream + Unpin> TlsStream for Guarded<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.inner.channel_binding()
    }
}

impl<S, C: TlsConnect<S, Future: Send + 'static>> TlsConnect<S> for Guarded<C> {
    type Stream = Guarded<C::Stream>;
    type Error = C::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Stream, C::Error>> + Send>>;

    fn connect(self, stream: S) -> Self::Future {
        let handshake = self.inner.connect(stream);
        let allowed = self.allowed;
        Box::pin(async move { Ok(Guarded::new(handshake.await?, &allowed)) })
    }
}
