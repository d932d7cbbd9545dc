//! A stream connection that publishes, with one task to read and one to write.

use std::time::Duration;

use postrider_event::Result;
use rabbitmq_stream_protocol::{ResponseKind, commands::heart_beat::HeartBeatCommand};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    task::JoinSet,
};

use super::{
    client::{Client, Version},
    codec,
    encode::Dialect,
};
use crate::node::HEARTBEAT_SECONDS;

const IDLE_BEFORE_HEARTBEAT: Duration = Duration::from_secs(HEARTBEAT_SECONDS as u64 / 2);

/// What one of a session's connections has read.
pub(super) struct Received {
    pub connection: usize,
    pub response: Result<ResponseKind>,
}

/// Dropping it closes the socket.
pub(super) struct Connection {
    output: UnboundedSender<Vec<u8>>,
    pub dialect: Dialect,
    _tasks: JoinSet<()>,
}

impl Connection {
    /// Takes over a client's socket. From here on, its responses go to `received` under `number`.
    pub(super) fn new(client: Client, number: usize, received: UnboundedSender<Received>) -> Self {
        let dialect = if client.version >= Version::V3_13 {
            Dialect::Current
        } else {
            Dialect::Before3_13
        };
        let (reader, writer) = tokio::io::split(client.into_socket());
        let (output, queued) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        tasks.spawn(read_until_failure(reader, number, received));
        tasks.spawn(write_until_failure(writer, queued));
        Self {
            output,
            dialect,
            _tasks: tasks,
        }
    }

    pub(super) fn write(&self, frames: Vec<u8>) {
        if !frames.is_empty() {
            let _ = self.output.send(frames);
        }
    }
}

async fn read_until_failure(
    mut reader: impl AsyncRead + Unpin,
    connection: usize,
    received: UnboundedSender<Received>,
) {
    loop {
        let response = codec::read(&mut reader).await;
        let has_failed = response.is_err();
        let sent = received.send(Received {
            connection,
            response,
        });
        if has_failed || sent.is_err() {
            return;
        }
    }
}

async fn write_until_failure(
    mut writer: impl AsyncWrite + Unpin,
    mut queued: UnboundedReceiver<Vec<u8>>,
) {
    loop {
        let bytes = match tokio::time::timeout(IDLE_BEFORE_HEARTBEAT, queued.recv()).await {
            Ok(Some(frames)) => frames,
            Ok(None) => return,
            Err(_) => codec::encode(HeartBeatCommand::default()),
        };
        // The reader meets the same error, and reports it.
        if codec::write(&mut writer, &bytes).await.is_err() {
            return;
        }
    }
}
