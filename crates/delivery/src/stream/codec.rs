//! Reads and writes single frames of the stream protocol.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Result};
use rabbitmq_stream_protocol::{
    Request, RequestKind, Response, ResponseKind,
    codec::{Decoder, Encoder},
    commands::Command,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{connect::io_fault, node::HEARTBEAT_SECONDS};

const SILENCE_LIMIT: Duration = Duration::from_secs(2 * HEARTBEAT_SECONDS as u64 + 5);
/// A frame has at least a key and a version.
const SMALLEST_RESPONSE: usize = 4;
/// Far more than any answer needs. It keeps a listener of another protocol from costing memory.
const LARGEST_RESPONSE: usize = 16 << 20;
const CLOSE_KEY: [u8; 2] = [0, 22];

pub(super) fn encode(command: impl Into<RequestKind> + Command) -> Vec<u8> {
    let mut bytes = Vec::new();
    Request::from(command)
        .encode(&mut bytes)
        .expect("writing to memory does not fail");
    bytes
}

pub(super) async fn write(socket: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    let written = async {
        socket.write_all(bytes).await?;
        socket.flush().await
    };
    written.await.map_err(|error| io_fault(&error))
}

/// Reads the next frame, unless the broker is silent for too long.
pub(super) async fn read(socket: &mut (impl AsyncRead + Unpin)) -> Result<ResponseKind> {
    let response = match tokio::time::timeout(SILENCE_LIMIT, read_frame(socket)).await {
        Ok(response) => response,
        Err(_) => Err(Fault::new(FaultKind::ConnectionLost, "it went silent")),
    };
    response.map_err(|fault| fault.context("the stream connection failed"))
}

async fn read_frame(socket: &mut (impl AsyncRead + Unpin)) -> Result<ResponseKind> {
    let size = socket.read_u32().await.map_err(|error| io_fault(&error))?;
    if !(SMALLEST_RESPONSE..=LARGEST_RESPONSE).contains(&(size as usize)) {
        let fault = Fault::new(FaultKind::Config, "it does not speak the stream protocol");
        return Err(fault.with_fix("Correct the port of `stream_url`."));
    }
    // The decoder wants the size too.
    let mut frame = size.to_be_bytes().to_vec();
    frame.resize(size_of::<u32>() + size as usize, 0);
    let content = &mut frame[size_of::<u32>()..];
    let read = socket.read_exact(content).await;
    read.map_err(|error| io_fault(&error))?;
    if content.starts_with(&CLOSE_KEY) {
        return Err(Fault::new(FaultKind::ConnectionLost, "RabbitMQ closed it"));
    }
    let (_, response) = Response::decode(&frame)
        .map_err(|_| Fault::new(FaultKind::Unknown, "RabbitMQ sent an unknown frame"))?;
    Ok(response.kind())
}

pub(super) fn unexpected_answer() -> Fault {
    let what = "RabbitMQ gave an answer that does not fit the stream request";
    Fault::new(FaultKind::Unknown, what)
}
