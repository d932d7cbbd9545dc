//! One publishing connection: passes the broker's frames to the [`Resender`], and notices stalls.

use std::time::Duration;

use amq_protocol::{
    frame::{AMQPContentHeader, AMQPFrame},
    protocol::{AMQPClass, basic, channel, connection},
};
use postrider_event::{Fault, FaultKind, Message, Result, SinkState};
use tokio::time::Instant;

use super::{
    faults::{alarm_fault, reply_fault, unexpected_frame},
    resender::Resender,
    returned::is_return_of,
    socket::FrameSocket,
};

/// After this long without a confirm, the sink reports that it is blocked.
const SLOW_CONFIRM: Duration = Duration::from_secs(5);
/// After this long without a confirm, the session ends.
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);
/// Both deadlines allow for a network as slow as this.
const SLOWEST_BYTES_PER_SECOND: usize = 1 << 20;
/// A channel is replaced this long after its first nack.
const NACKING_CHANNEL_LIFETIME: Duration = Duration::from_secs(5);

pub(super) struct Connection {
    /// Its number in the [`Resender`].
    number: usize,
    pub socket: FrameSocket,
    /// A return whose header frame is still to come.
    pending_return: Option<basic::Return>,
    /// The reason of the alarm that blocks it.
    alarm: Option<String>,
    first_nack: Option<Instant>,
    /// Since when the oldest message in flight has been the oldest.
    waiting_since: Instant,
}

impl Connection {
    pub(super) fn new(number: usize, socket: FrameSocket) -> Self {
        Self {
            number,
            socket,
            pending_return: None,
            alarm: None,
            first_nack: None,
            waiting_since: Instant::now(),
        }
    }

    /// Queues the message that the resender has just yielded for this connection.
    pub(super) fn send(&mut self, message: &Message, resender: &mut Resender) {
        if let Err(failure) = self.socket.queue_publish(message) {
            resender.handle_unsendable(self.number, failure);
        } else if resender.span(self.number) == 1 {
            self.waiting_since = Instant::now();
        }
    }

    /// A channel of RabbitMQ 3.10 can go on asking a quorum queue's dead leader, and nack for ever.
    pub(super) async fn replace_channel_if_due(&mut self, resender: &mut Resender) -> Result<()> {
        let is_due = self
            .first_nack
            .is_some_and(|at| at.elapsed() > NACKING_CHANNEL_LIFETIME);
        if is_due && self.alarm.is_none() && resender.span(self.number) == 0 {
            self.first_nack = None;
            resender.handle_channel_replaced(self.number);
            self.socket.replace_channel().await?;
        }
        Ok(())
    }

    /// Fails if the connection must be replaced.
    pub(super) fn state(&self, resender: &Resender) -> Result<SinkState> {
        // Reconnecting during an alarm would only pile up blocked connections.
        if let Some(reason) = &self.alarm {
            return Ok(SinkState::Blocked(alarm_fault(reason)));
        }
        let Some(oldest) = resender.oldest_in_flight(self.number) else {
            return Ok(SinkState::Up);
        };
        let transfer_seconds = oldest.message.body.len() / SLOWEST_BYTES_PER_SECOND;
        let transfer = Duration::from_secs(transfer_seconds as u64);
        let waited = self.waiting_since.elapsed().saturating_sub(transfer);
        if waited <= SLOW_CONFIRM {
            return Ok(SinkState::Up);
        }
        let fault = Fault::new(FaultKind::Pushback, "RabbitMQ is not confirming messages")
            .with_fix(
                "Check the network, and that each quorum queue has a majority of its members up.",
            );
        if waited > CONFIRM_TIMEOUT {
            return Err(fault);
        }
        Ok(SinkState::Blocked(fault))
    }

    /// Handles a frame, and those that have arrived behind it. `epoch` is the resender's time zero.
    pub(super) async fn receive(
        &mut self,
        first: AMQPFrame,
        resender: &mut Resender,
        epoch: Instant,
    ) -> Result<()> {
        let span_before = resender.span(self.number);
        let mut next = Some(first);
        while let Some(frame) = next {
            match frame {
                AMQPFrame::Method(_, AMQPClass::Basic(method)) => self.on_basic(method, resender),
                AMQPFrame::Header(_, header) => self.on_returned_header(&header, resender)?,
                AMQPFrame::Method(_, AMQPClass::Channel(channel::AMQPMethod::Close(close))) => {
                    let code = close.reply_code;
                    let text = close.reply_text.as_str();
                    resender.handle_channel_closed(self.number, code, text, epoch.elapsed())?;
                    self.socket.reopen_channel().await?;
                }
                AMQPFrame::Method(_, AMQPClass::Connection(method)) => {
                    self.on_connection(method, resender)?;
                }
                _ => {}
            }
            next = self.socket.buffered_frame()?;
        }
        // Only an answer to the oldest message counts, or confirms from other queues would hide
        // a queue that never confirms.
        if resender.span(self.number) < span_before {
            self.waiting_since = Instant::now();
        }
        Ok(())
    }

    fn on_basic(&mut self, method: basic::AMQPMethod, resender: &mut Resender) {
        match method {
            basic::AMQPMethod::Ack(ack) => {
                resender.handle_ack(self.number, ack.delivery_tag, ack.multiple);
            }
            basic::AMQPMethod::Nack(nack) => {
                self.first_nack.get_or_insert_with(Instant::now);
                resender.handle_nack(self.number, nack.delivery_tag, nack.multiple);
            }
            basic::AMQPMethod::Return(method) => self.pending_return = Some(method),
            _ => {}
        }
    }

    fn on_returned_header(
        &mut self,
        header: &AMQPContentHeader,
        resender: &mut Resender,
    ) -> Result<()> {
        let method = self.pending_return.take().ok_or_else(unexpected_frame)?;
        let is_this = |message: &Message| is_return_of(&method, header, message);
        if !resender.handle_return(self.number, is_this) {
            return Err(unexpected_frame());
        }
        Ok(())
    }

    fn on_connection(
        &mut self,
        method: connection::AMQPMethod,
        resender: &mut Resender,
    ) -> Result<()> {
        match method {
            connection::AMQPMethod::Close(close) => {
                resender.handle_connection_closed(self.number, close.reply_code);
                return Err(reply_fault(close.reply_code, close.reply_text.as_str()));
            }
            connection::AMQPMethod::Blocked(blocked) => {
                self.alarm = Some(blocked.reason.to_string());
            }
            connection::AMQPMethod::Unblocked(_) => {
                self.alarm = None;
                self.waiting_since = Instant::now();
            }
            _ => {}
        }
        Ok(())
    }
}
