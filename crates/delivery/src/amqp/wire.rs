//! The publishing connection: a socket, and lapin's codec.
//!
//! lapin's own client serves everything else. For publishing it costs three times the CPU of the rest
//! of the relay, and it hands a returned message to whichever confirm resolves next.

use std::time::Duration;

use amq_protocol::{
    auth::Credentials,
    frame::{AMQPFrame, ProtocolVersion, gen_frame, parse_frame},
    protocol::{AMQPClass, channel, confirm, connection},
    types::{AMQPValue, FieldTable},
};
use bytes::{Buf, BytesMut};
use postrider_event::{Fault, Result};
use postrider_tls::Socket;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf},
    time::Instant,
};

use super::broker::{call, login_fault, reply_fault};
use crate::{
    Node,
    node::{HEARTBEAT_SECONDS, io_fault},
};

/// The one channel that is used, and opened again whenever the broker closes it.
pub(super) const CHANNEL: u16 = 1;
const FRAME_MAX: u32 = 128 << 10;
const SMALLEST_FRAME_MAX: u32 = 4096;
/// A buffer that one huge message has grown past this is let go.
const KEPT_BUFFER: usize = 4 << 20;

pub(super) struct Wire {
    reader: ReadHalf<Socket>,
    writer: WriteHalf<Socket>,
    input: BytesMut,
    /// Frames to be written, which happens while [`Self::next_frame`] is awaited.
    pub output: BytesMut,
    is_flushed: bool,
    pub frame_max: usize,
    heartbeat: Duration,
    last_read: Instant,
    last_write: Instant,
}

fn lost(error: std::io::Error) -> Fault {
    io_fault(&error).context("the RabbitMQ connection failed")
}

pub(super) fn out_of_turn() -> Fault {
    Fault::transient("RabbitMQ sent a frame that does not fit what was asked")
}

impl Wire {
    pub(super) async fn connect(node: &Node) -> Result<Self> {
        let ((reader, writer), now, query) = (
            tokio::io::split(node.open().await?),
            Instant::now(),
            &node.uri.query,
        );
        let heartbeat = query.heartbeat.unwrap_or(HEARTBEAT_SECONDS);
        let mut wire = Self {
            reader,
            writer,
            input: BytesMut::new(),
            output: BytesMut::new(),
            is_flushed: true,
            frame_max: FRAME_MAX as usize,
            heartbeat: Duration::from_secs(heartbeat.into()),
            last_read: now,
            last_write: now,
        };
        wire.push(&AMQPFrame::ProtocolHeader(ProtocolVersion::amqp_0_9_1()));
        wire.login_answer().await?;
        let (mechanism, (user, password)) =
            (query.auth_mechanism.unwrap_or_default(), node.credentials());
        let response = Credentials::new(user.into(), password.into()).sasl_auth_string(mechanism);
        let start = connection::StartOk {
            client_properties: client_properties(),
            mechanism: mechanism.name().into(),
            response,
            locale: "en_US".into(),
        };
        wire.push_connection(connection::AMQPMethod::StartOk(start));
        let connection::AMQPMethod::Tune(offer) = wire.login_answer().await? else {
            return Err(out_of_turn());
        };
        let limits = [Some(offer.frame_max), query.frame_max]
            .into_iter()
            .flatten()
            .filter(|&limit| limit > 0);
        let frame_max = limits.min().unwrap_or(FRAME_MAX).max(SMALLEST_FRAME_MAX);
        wire.frame_max = frame_max as usize;
        wire.push_connection(connection::AMQPMethod::TuneOk(connection::TuneOk {
            channel_max: CHANNEL,
            frame_max,
            heartbeat,
        }));
        wire.push_connection(connection::AMQPMethod::Open(connection::Open {
            virtual_host: node.vhost().into(),
        }));
        wire.login_answer().await.map(|_| wire)
    }

    async fn login_answer(&mut self) -> Result<connection::AMQPMethod> {
        match self.next_frame().await? {
            AMQPFrame::Method(_, AMQPClass::Connection(connection::AMQPMethod::Close(close))) => {
                Err(login_fault(close.reply_code, close.reply_text.as_str()))
            }
            AMQPFrame::Method(_, AMQPClass::Connection(method)) => Ok(method),
            _ => Err(out_of_turn()),
        }
    }

    /// Opens the channel, with confirms.
    pub(super) async fn open_channel(&mut self) -> Result<()> {
        self.push_channel(channel::AMQPMethod::Open(channel::Open {}));
        self.push(&AMQPFrame::Method(
            CHANNEL,
            AMQPClass::Confirm(confirm::AMQPMethod::Select(confirm::Select {
                nowait: false,
            })),
        ));
        loop {
            match call(self.next_frame()).await?? {
                AMQPFrame::Method(_, AMQPClass::Confirm(_)) => return Ok(()),
                AMQPFrame::Method(
                    _,
                    AMQPClass::Connection(connection::AMQPMethod::Close(close)),
                ) => {
                    return Err(reply_fault(close.reply_code, close.reply_text.as_str()));
                }
                AMQPFrame::Method(_, AMQPClass::Channel(channel::AMQPMethod::OpenOk(_))) => {}
                _ => return Err(out_of_turn()),
            }
        }
    }

    /// Opens the channel again after the broker has closed it.
    pub(super) async fn reopen_channel(&mut self) -> Result<()> {
        self.push_channel(channel::AMQPMethod::CloseOk(channel::CloseOk {}));
        self.open_channel().await
    }

    /// Closes the channel, which must have nothing unconfirmed, and opens it again.
    pub(super) async fn renew_channel(&mut self) -> Result<()> {
        let close = channel::Close {
            reply_code: 200,
            reply_text: "renewing".into(),
            class_id: 0,
            method_id: 0,
        };
        self.push_channel(channel::AMQPMethod::Close(close));
        match call(self.next_frame()).await?? {
            AMQPFrame::Method(_, AMQPClass::Channel(channel::AMQPMethod::CloseOk(_))) => {
                self.open_channel().await
            }
            _ => Err(out_of_turn()),
        }
    }

    fn push(&mut self, frame: &AMQPFrame) {
        let bytes = gen_frame(frame)(Vec::new().into())
            .expect("the relay's own frames are valid")
            .write;
        self.output.extend_from_slice(&bytes);
    }

    fn push_channel(&mut self, method: channel::AMQPMethod) {
        self.push(&AMQPFrame::Method(CHANNEL, AMQPClass::Channel(method)));
    }

    fn push_connection(&mut self, method: connection::AMQPMethod) {
        self.push(&AMQPFrame::Method(0, AMQPClass::Connection(method)));
    }

    /// The next frame that has already been read, other than a heartbeat.
    pub(super) fn buffered_frame(&mut self) -> Result<Option<AMQPFrame>> {
        while let Some(&[_, _, _, a, b, c, d]) = self.input.first_chunk() {
            let size = 8 + u32::from_be_bytes([a, b, c, d]) as usize;
            // A returned message's headers can have grown past the frame size.
            if size > 2 * self.frame_max.max(FRAME_MAX as usize) {
                return Err(Fault::transient("it does not speak AMQP 0-9-1"));
            }
            let Some(bytes) = self.input.get(..size) else {
                break;
            };
            let (_, frame) = parse_frame(bytes).map_err(|_| out_of_turn())?;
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
            self.input.reserve(16 << 10);
            let has_output = !self.output.is_empty();
            let write = async {
                if has_output {
                    self.writer.write_buf(&mut self.output).await.map(drop)
                } else {
                    self.writer.flush().await
                }
            };
            tokio::select! {
                biased;
                read = self.reader.read_buf(&mut self.input) => match read.map_err(lost)? {
                    0 => return Err(lost(std::io::ErrorKind::UnexpectedEof.into())),
                    _ => self.last_read = Instant::now(),
                },
                written = write, if has_output || !self.is_flushed => {
                    written.map_err(lost)?;
                    (self.is_flushed, self.last_write) = (!has_output, Instant::now());
                    if self.output.is_empty() && self.output.try_reclaim(KEPT_BUFFER) {
                        self.output = BytesMut::new();
                    }
                }
            }
        }
    }

    /// Sends a heartbeat if one is due, and fails if the broker's are overdue.
    pub(super) fn keep_alive(&mut self) -> Result<()> {
        if self.last_read.elapsed() > self.heartbeat * 2 {
            return Err(Fault::transient("the RabbitMQ connection went silent"));
        } else if self.output.is_empty() && self.last_write.elapsed() > self.heartbeat / 3 {
            self.push(&AMQPFrame::Heartbeat);
        }
        Ok(())
    }

    /// Says goodbye, so that the broker logs no warning, unless that would first send more messages.
    pub(super) async fn close(mut self) {
        if self.output.is_empty() {
            self.push_connection(connection::AMQPMethod::Close(connection::Close {
                reply_code: 200,
                reply_text: "done".into(),
                class_id: 0,
                method_id: 0,
            }));
            let _ = tokio::time::timeout(Duration::from_millis(200), self.next_frame()).await;
        }
    }
}

fn client_properties() -> FieldTable {
    let (mut capabilities, mut properties) = (FieldTable::default(), FieldTable::default());
    for capability in [
        "connection.blocked",
        "authentication_failure_close",
        "publisher_confirms",
        "basic.nack",
    ] {
        capabilities.insert(capability.into(), AMQPValue::Boolean(true));
    }
    properties.insert("capabilities".into(), AMQPValue::FieldTable(capabilities));
    properties.insert(
        "connection_name".into(),
        AMQPValue::LongString("postrider publisher".into()),
    );
    properties
}
