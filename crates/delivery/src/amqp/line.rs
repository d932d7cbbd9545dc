//! One publishing connection, and the messages in flight on it.

use std::time::Duration;

use amq_protocol::{
    frame::AMQPFrame,
    protocol::{AMQPClass, basic, channel, connection},
};
use postrider_event::{Failure, Fault, Outcome, Publish, Reason, Result, SinkState, Ticket};
use tokio::time::Instant;

use super::{
    encode,
    unconfirmed::Unconfirmed,
    wire::{Wire, out_of_turn},
};
use crate::Node;

const SLOW_CONFIRM: Duration = Duration::from_secs(5);
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(20);
/// The deadline allows for a link as slow as this, in bytes per second.
const SLOWEST_LINK: usize = 1 << 20;

/// What the broker closed, with its code and its words.
pub(super) enum Closed {
    Channel(u16, String),
    Connection(u16, String),
}

pub(super) struct Line {
    pub wire: Wire,
    unconfirmed: Unconfirmed,
    /// A return whose header frame is still to come.
    returning: Option<basic::Return>,
    /// Messages that no queue took, in the order of their answers.
    pub returned: Vec<Publish>,
    /// The reason of the alarm that blocks it.
    alarm: Option<String>,
    /// The first nack on this channel.
    first_nack: Option<Instant>,
    /// Since when the oldest unconfirmed message has been that.
    waiting_since: Instant,
}

impl Line {
    pub(super) async fn connect(node: &Node) -> Result<Self> {
        let mut wire = Wire::connect(node).await?;
        wire.open_channel().await?;
        Ok(Self {
            wire,
            unconfirmed: Unconfirmed::default(),
            returning: None,
            returned: Vec::new(),
            alarm: None,
            first_nack: None,
            waiting_since: Instant::now(),
        })
    }

    /// How far the newest message is ahead of the oldest unconfirmed one.
    pub(super) fn depth(&self) -> usize {
        self.unconfirmed.span()
    }

    /// Queues a message to be written. Gives it back if this connection can't carry it.
    pub(super) fn send(&mut self, publish: Publish) -> Result<(), (Ticket, Failure)> {
        encode::publish(&mut self.wire.output, &publish.message, self.wire.frame_max)
            .map_err(|failure| (publish.ticket, failure))?;
        if self.depth() == 0 {
            self.waiting_since = Instant::now();
        }
        self.unconfirmed.push(publish);
        Ok(())
    }

    /// Gives up on the unconfirmed messages, and returns them in order.
    pub(super) fn take_back(&mut self) -> Vec<Publish> {
        let mut unanswered = Vec::new();
        std::mem::take(&mut self.unconfirmed)
            .answer(0, true, |publish, _| unanswered.push(publish));
        unanswered
    }

    /// A channel of RabbitMQ 3.10 can go on asking a quorum queue's dead leader, and nack for ever.
    pub(super) async fn renew_if_refusing(&mut self) -> Result<()> {
        if self.depth() == 0
            && self.alarm.is_none()
            && self
                .first_nack
                .take_if(|at| at.elapsed() > SLOW_CONFIRM)
                .is_some()
        {
            self.unconfirmed = Unconfirmed::default();
            self.wire.renew_channel().await?;
        }
        Ok(())
    }

    /// Fails if the connection must be replaced.
    pub(super) fn link(&self) -> Result<SinkState> {
        // Reconnecting during an alarm would only pile up blocked connections.
        if let Some(reason) = &self.alarm {
            let what = format!("RabbitMQ has raised an alarm and blocks publishers: {reason}");
            return Ok(SinkState::Blocked(
                Fault::transient(what).with_fix("Free memory or disk space on the broker."),
            ));
        }
        let Some(oldest) = self.unconfirmed.oldest() else {
            return Ok(SinkState::Up);
        };
        let transfer = Duration::from_secs((oldest.message.body.len() / SLOWEST_LINK) as u64);
        let fault = || {
            Fault::transient("RabbitMQ is not confirming messages").with_fix(
                "Check the network, and that each quorum queue has a majority of its members up.",
            )
        };
        match self.waiting_since.elapsed().saturating_sub(transfer) {
            waited if waited > CONFIRM_TIMEOUT => Err(fault()),
            waited if waited > SLOW_CONFIRM => Ok(SinkState::Blocked(fault())),
            _ => Ok(SinkState::Up),
        }
    }

    /// Takes one frame, and adds the outcomes that it gives, other than those of [`Self::returned`] messages.
    pub(super) fn receive(
        &mut self,
        frame: AMQPFrame,
        outcomes: &mut Vec<(Ticket, Outcome)>,
    ) -> Result<Option<Closed>> {
        let method = match frame {
            AMQPFrame::Method(_, method) => method,
            AMQPFrame::Header(_, header) => {
                let returned = self.returning.take();
                let matched =
                    returned.is_some_and(|method| self.unconfirmed.mark_returned(&method, &header));
                return if matched {
                    Ok(None)
                } else {
                    Err(out_of_turn())
                };
            }
            _ => return Ok(None),
        };
        match method {
            AMQPClass::Basic(basic::AMQPMethod::Ack(ack)) => self.answered(
                ack.delivery_tag,
                ack.multiple,
                &Outcome::Confirmed,
                outcomes,
            ),
            AMQPClass::Basic(basic::AMQPMethod::Nack(nack)) => {
                self.first_nack.get_or_insert_with(Instant::now);
                self.answered(nack.delivery_tag, nack.multiple, &Outcome::Nacked, outcomes)
            }
            AMQPClass::Basic(basic::AMQPMethod::Return(returned)) => {
                self.returning = Some(returned)
            }
            AMQPClass::Channel(channel::AMQPMethod::Close(close)) => {
                return Ok(Some(Closed::Channel(
                    close.reply_code,
                    close.reply_text.to_string(),
                )));
            }
            AMQPClass::Connection(connection::AMQPMethod::Close(close)) => {
                return Ok(Some(Closed::Connection(
                    close.reply_code,
                    close.reply_text.to_string(),
                )));
            }
            AMQPClass::Connection(connection::AMQPMethod::Blocked(blocked)) => {
                self.alarm = Some(blocked.reason.to_string())
            }
            AMQPClass::Connection(connection::AMQPMethod::Unblocked(_)) => {
                (self.alarm, self.waiting_since) = (None, Instant::now())
            }
            _ => {}
        }
        Ok(None)
    }

    fn answered(
        &mut self,
        tag: u64,
        multiple: bool,
        outcome: &Outcome,
        outcomes: &mut Vec<(Ticket, Outcome)>,
    ) {
        let depth = self.depth();
        self.unconfirmed.answer(tag, multiple, |publish, returned| {
            if returned {
                self.returned.push(publish);
            } else {
                outcomes.push((publish.ticket, outcome.clone()));
            }
        });
        // Confirms from other queues must not hide one that never confirms.
        if self.depth() < depth {
            self.waiting_since = Instant::now();
        }
    }
}

pub(super) fn unroutable(publish: &Publish) -> Outcome {
    let (exchange, key) = (
        encode::exchange(&publish.message),
        &*publish.message.routing_key,
    );
    let detail = format!("no queue is bound to exchange {exchange:?} for the routing key {key:?}");
    Outcome::Failed(Failure::new(Reason::Unroutable, detail))
}
