//! The socket of a publishing connection: its login, its one channel, heartbeats and framing.
//!
//! It uses lapin's codec, and lapin's own client serves everything but publishing. That client can
//! hand a returned message to the wrong confirm, and it costs more CPU.
//! `cargo xtask bench libraries` measures both.

use std::time::Duration;

use amq_protocol::{
    auth::Credentials,
    frame::{AMQPFrame, ProtocolVersion, gen_frame, parse_frame},
    protocol::{AMQPClass, channel, confirm, connection, constants::REPLY_SUCCESS, tx},
    types::{AMQPValue, FieldTable},
};
use bytes::{Buf, BytesMut};
use postrider_event::{Failure, Fault, FaultKind, Message, Result};
use postrider_tls::Socket;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf},
    time::Instant,
};

use super::{
    encode::{self, CHANNEL, FRAME_OVERHEAD},
    faults::{login_fault, reply_fault, socket_fault, unexpected_frame, with_deadline},
};
use crate::{
    connect::open_socket,
    node::{HEARTBEAT_SECONDS, Node},
};

const DEFAULT_FRAME_MAX: u32 = 128 << 10;
const SMALLEST_FRAME_MAX: u32 = 4096;
const READ_BYTES: usize = 16 << 10;
/// The output buffer is freed if one huge message has grown it to this size.
const OVERSIZED_BUFFER_BYTES: usize = 4 << 20;
const CLOSE_TIMEOUT: Duration = Duration::from_millis(200);

pub(super) struct FrameSocket {
    reader: ReadHalf<Socket>,
    writer: WriteHalf<Socket>,
    input: BytesMut,
    /// Frames to be written, which happens while [`Self::next_frame`] is awaited.
    output: BytesMut,
    is_flushed: bool,
    frame_max: usize,
    heartbeat: Duration,
    last_read: Instant,
    last_write: Instant,
}

impl FrameSocket {
    /// Connects, logs in, and opens the channel.
    pub(super) async fn connect(node: &Node) -> Result<Self> {
        let (reader, writer) = tokio::io::split(open_socket(node).await?);
        let heartbeat_seconds = node.uri.query.heartbeat.unwrap_or(HEARTBEAT_SECONDS);
        let mut socket = Self {
            reader,
            writer,
            input: BytesMut::new(),
            output: BytesMut::new(),
            is_flushed: true,
            frame_max: DEFAULT_FRAME_MAX as usize,
            heartbeat: Duration::from_secs(heartbeat_seconds.into()),
            last_read: Instant::now(),
            last_write: Instant::now(),
        };
        socket.log_in(node, heartbeat_seconds).await?;
        socket.open_channel().await?;
        Ok(socket)
    }

    async fn log_in(&mut self, node: &Node, heartbeat_seconds: u16) -> Result<()> {
        self.queue(&AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1()));
        self.login_answer().await?;

        let mechanism = node.uri.query.auth_mechanism.unwrap_or_default();
        let login = node.credentials()?;
        let credentials = Credentials::new(login.user.into(), login.password.into());
        self.queue_connection(connection::AMQPMethod::StartOk(connection::StartOk {
            client_properties: client_properties(),
            mechanism: mechanism.name().into(),
            response: credentials.sasl_auth_string(mechanism),
            locale: "en_US".into(),
        }));
        let connection::AMQPMethod::Tune(offer) = self.login_answer().await? else {
            return Err(unexpected_frame());
        };

        let frame_max = agree_frame_max(offer.frame_max, node.uri.query.frame_max);
        self.frame_max = frame_max as usize;
        self.queue_connection(connection::AMQPMethod::TuneOk(connection::TuneOk {
            channel_max: CHANNEL,
            frame_max,
            heartbeat: heartbeat_seconds,
        }));
        self.queue_connection(connection::AMQPMethod::Open(connection::Open {
            virtual_host: node.vhost().into(),
        }));
        self.login_answer().await?;
        Ok(())
    }

    async fn login_answer(&mut self) -> Result<connection::AMQPMethod> {
        match self.next_method().await? {
            AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                Err(login_fault(close.reply_code, close.reply_text.as_str()))
            }
            AMQPClass::Connection(method) => Ok(method),
            _ => Err(unexpected_frame()),
        }
    }

    /// Opens the channel, with confirms.
    async fn open_channel(&mut self) -> Result<()> {
        self.queue_channel(channel::AMQPMethod::Open(channel::Open {}));
        let select = confirm::AMQPMethod::Select(confirm::Select { nowait: false });
        self.queue(&AMQPFrame::Method(CHANNEL, AMQPClass::Confirm(select)));
        loop {
            match with_deadline(self.next_method()).await?? {
                AMQPClass::Channel(channel::AMQPMethod::OpenOk(_)) => {}
                AMQPClass::Confirm(_) => return Ok(()),
                AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                    return Err(reply_fault(close.reply_code, close.reply_text.as_str()));
                }
                _ => return Err(unexpected_frame()),
            }
        }
    }

    /// Opens the channel again after the broker has closed it.
    pub(super) async fn reopen_channel(&mut self) -> Result<()> {
        self.queue_channel(channel::AMQPMethod::CloseOk(channel::CloseOk {}));
        self.open_channel().await
    }

    /// Closes the channel, which must have nothing unconfirmed, and opens it again.
    pub(super) async fn replace_channel(&mut self) -> Result<()> {
        self.close_channel().await?;
        self.open_channel().await
    }

    pub(super) async fn close_channel(&mut self) -> Result<()> {
        self.queue_channel(channel::AMQPMethod::Close(channel::Close {
            reply_code: REPLY_SUCCESS,
            reply_text: "renewing".into(),
            class_id: 0,
            method_id: 0,
        }));
        match with_deadline(self.next_method()).await?? {
            AMQPClass::Channel(channel::AMQPMethod::CloseOk(_)) => Ok(()),
            _ => Err(unexpected_frame()),
        }
    }

    /// Queues a message's frames, unless this connection can't carry it.
    pub(super) fn queue_publish(&mut self, message: &Message) -> Result<(), Failure> {
        encode::publish(&mut self.output, message, self.frame_max)
    }

    fn queue(&mut self, frame: &AMQPFrame) {
        let encoded =
            gen_frame(frame)(Vec::new().into()).expect("the relay's own frames are valid");
        self.output.extend_from_slice(&encoded.write);
    }

    pub(super) fn queue_transaction(&mut self, method: tx::AMQPMethod) {
        self.queue(&AMQPFrame::Method(CHANNEL, AMQPClass::Tx(method)));
    }

    pub(super) fn queue_channel(&mut self, method: channel::AMQPMethod) {
        self.queue(&AMQPFrame::Method(CHANNEL, AMQPClass::Channel(method)));
    }

    fn queue_connection(&mut self, method: connection::AMQPMethod) {
        self.queue(&AMQPFrame::Method(0, AMQPClass::Connection(method)));
    }

    /// The next frame that has already been read, other than a heartbeat.
    pub(super) fn buffered_frame(&mut self) -> Result<Option<AMQPFrame>> {
        // A frame begins with one byte of type, two of channel and four of size.
        while let Some(&[_, _, _, payload_size @ ..]) = self.input.first_chunk::<7>() {
            let size = FRAME_OVERHEAD + u32::from_be_bytes(payload_size) as usize;
            // A returned message's headers can have grown past the frame size.
            if size > 2 * self.frame_max.max(DEFAULT_FRAME_MAX as usize) {
                let what = "it does not speak AMQP 0-9-1";
                return Err(Fault::new(FaultKind::Unknown, what));
            }
            let Some(bytes) = self.input.get(..size) else {
                break;
            };
            let (_, frame) = parse_frame(bytes).map_err(|_| unexpected_frame())?;
            self.input.advance(size);
            if !matches!(frame, AMQPFrame::Heartbeat) {
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    /// Writes what is queued until a frame arrives. It is safe to cancel.
    pub(super) async fn next_frame(&mut self) -> Result<AMQPFrame> {
        loop {
            if let Some(frame) = self.buffered_frame()? {
                return Ok(frame);
            }
            let moved = self.read_or_write().await;
            moved.map_err(|error| socket_fault(&error))?;
        }
    }

    pub(super) async fn next_method(&mut self) -> Result<AMQPClass> {
        match self.next_frame().await? {
            AMQPFrame::Method(_, method) => Ok(method),
            _ => Err(unexpected_frame()),
        }
    }

    async fn read_or_write(&mut self) -> std::io::Result<()> {
        self.input.reserve(READ_BYTES);
        let has_output = !self.output.is_empty();
        let write = async {
            if has_output {
                self.writer.write_buf(&mut self.output).await?;
            } else {
                self.writer.flush().await?;
            }
            std::io::Result::Ok(())
        };
        tokio::select! {
            biased;
            read = self.reader.read_buf(&mut self.input) => {
                if read? == 0 {
                    return Err(std::io::ErrorKind::UnexpectedEof.into());
                }
                self.last_read = Instant::now();
            }
            written = write, if has_output || !self.is_flushed => {
                written?;
                self.is_flushed = !has_output;
                self.last_write = Instant::now();
                if self.output.is_empty() && self.output.try_reclaim(OVERSIZED_BUFFER_BYTES) {
                    self.output = BytesMut::new();
                }
            }
        }
        Ok(())
    }

    /// Sends a heartbeat if one is due, and fails if the broker's are overdue.
    pub(super) fn keep_alive(&mut self) -> Result<()> {
        if self.last_read.elapsed() > self.heartbeat * 2 {
            let what = "the RabbitMQ connection went silent";
            return Err(Fault::new(FaultKind::ConnectionLost, what));
        }
        if self.output.is_empty() && self.last_write.elapsed() > self.heartbeat / 3 {
            self.queue(&AMQPFrame::Heartbeat);
        }
        Ok(())
    }

    /// Closes in order, so that the broker logs no warning, unless that would first send messages.
    pub(super) async fn close(mut self) {
        if !self.output.is_empty() {
            return;
        }
        self.queue_connection(connection::AMQPMethod::Close(connection::Close {
            reply_code: REPLY_SUCCESS,
            reply_text: "done".into(),
            class_id: 0,
            method_id: 0,
        }));
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.next_frame()).await;
    }
}

/// The lower of the broker's and the URL's limit. In both, 0 stands for no limit.
fn agree_frame_max(offered: u32, from_url: Option<u32>) -> u32 {
    let limits = [offered, from_url.unwrap_or(0)];
    let lowest = limits.into_iter().filter(|&limit| limit > 0).min();
    lowest.unwrap_or(DEFAULT_FRAME_MAX).max(SMALLEST_FRAME_MAX)
}

fn client_properties() -> FieldTable {
    let mut capabilities = FieldTable::default();
    for capability in [
        "connection.blocked",
        "authentication_failure_close",
        "publisher_confirms",
        "basic.nack",
    ] {
        capabilities.insert(capability.into(), AMQPValue::Boolean(true));
    }
    let mut properties = FieldTable::default();
    properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    properties.insert(
        "connection_name".into(),
        AMQPValue::LongString("postrider publisher".into()),
    );
    properties
}
