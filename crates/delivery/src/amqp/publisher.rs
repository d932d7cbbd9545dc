//! Pipelines publishes, and finds the message that closes a channel.
//!
//! The broker closes a channel without saying over which message, and all that were unconfirmed must
//! then be sent again. So a message that might close it goes alone: the first to each exchange, one
//! larger than any before it, and each of those that were unconfirmed at a close.
//!
//! A returned message that a `[[queue]]` should have taken shows that the queue or its binding was deleted.
//! They are then declared again, and the message is sent once more before it counts as unroutable.
//!
//! One connection keeps only part of the broker busy, so a backlog opens a few more. Connections have
//! no order among them. Only a message that has its key to itself may leave the first.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use amq_protocol::frame::AMQPFrame;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all, select_all},
    stream::FuturesUnordered,
};
use postrider_event::{Failure, Message, Outcome, Publish, Reason, Result, SinkState, Ticket};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::time::Instant;

use super::{
    broker::{ACCESS_REFUSED, INTERNAL_ERROR, NOT_FOUND, PRECONDITION_FAILED, call, reply_fault},
    encode,
    line::{Closed, Line, unroutable},
};
use crate::{Node, Port, Settings};

/// No broker's `max_message_size` is expected to be lower.
const SAFE_BODY_BYTES: usize = 4096;
const REFUSAL_MEMORY: Duration = Duration::from_millis(500);
const REMEMBERED_EXCHANGES: usize = 10_000;
const EXTRA_LINES: usize = 3;
/// More lines are opened once the broker has answered this many messages, and as many are waiting.
const BUSY: usize = 500;
/// Neighbours take the same line in runs of this length, so that writes stay large.
const RUN: usize = 64;
/// A message is to blame once the broker has crashed this often with nothing else in flight.
const CRASHES_TO_BLAME: u32 = 3;

/// The messages that have yet to be sent. It outlives connections.
#[derive(Default)]
pub(super) struct Backlog {
    queue: VecDeque<Publish>,
    /// How many at the front were unconfirmed when a channel was closed.
    suspects: usize,
    /// How often the broker has failed on one message, since it last answered any.
    crashes: u32,
}

impl Backlog {
    fn put_back(&mut self, messages: Vec<Publish>) {
        messages
            .into_iter()
            .rev()
            .for_each(|publish| self.queue.push_front(publish));
    }
}

pub(super) struct Publisher<'a> {
    lines: Vec<Line>,
    /// The node that the extra lines go to, until they have been asked for.
    spare_node: Option<&'a Node>,
    opening: FuturesUnordered<BoxFuture<'a, Result<Result<Line>>>>,
    answered: usize,
    settings: &'a Settings,
    port: &'a mut Port,
    backlog: &'a mut Backlog,
    outcomes: Vec<(Ticket, Outcome)>,
    /// The one message on the first line, if it must be answered before another is sent.
    alone: Option<Arc<Message>>,
    /// What this session has shown the broker to accept and refuse.
    exchanges: FxHashSet<String>,
    largest_body: usize,
    missing_exchanges: FxHashMap<String, (Instant, Failure)>,
    /// Returned messages that wait for the queues to be declared again.
    awaiting_queues: Vec<Publish>,
    /// Those that have been sent again since.
    second_tries: FxHashSet<Ticket>,
}

impl<'a> Publisher<'a> {
    pub(super) fn new(
        (line, node): (Line, &'a Node),
        settings: &'a Settings,
        port: &'a mut Port,
        backlog: &'a mut Backlog,
    ) -> Self {
        Self {
            lines: vec![line],
            spare_node: Some(node),
            opening: FuturesUnordered::new(),
            answered: 0,
            settings,
            port,
            backlog,
            outcomes: Vec::new(),
            alone: None,
            exchanges: FxHashSet::default(),
            largest_body: SAFE_BODY_BYTES,
            missing_exchanges: FxHashMap::default(),
            awaiting_queues: Vec::new(),
            second_tries: FxHashSet::default(),
        }
    }

    /// Publishes until the relay lets go, or the connections must be replaced.
    pub(super) async fn run(mut self) -> Result<()> {
        let ended = self.publish().await;
        for line in &mut self.lines {
            let unanswered = line.take_back();
            self.backlog.suspects += if self.backlog.suspects > 0 {
                unanswered.len()
            } else {
                0
            };
            self.backlog.put_back(unanswered);
        }
        self.backlog.put_back(self.awaiting_queues);
        self.port.report(self.outcomes);
        ended?;
        join_all(self.lines.into_iter().map(|line| line.wire.close())).await;
        Ok(())
    }

    async fn publish(&mut self) -> Result<()> {
        let mut ticks = tokio::time::interval(Duration::from_secs(1));
        if self.backlog.queue.is_empty() {
            self.port.set_link(SinkState::Up);
        }
        loop {
            for line in &mut self.lines {
                line.renew_if_refusing().await?;
            }
            self.declare_again_if_due().await?;
            self.send();
            self.open_more_if_busy();
            self.report_outcomes();
            let frames = self
                .lines
                .iter_mut()
                .map(|line| line.wire.next_frame().boxed());
            tokio::select! {
                biased;
                batch = self.port.inbox.recv() => match batch {
                    Some(batch) => self.backlog.queue.extend(batch),
                    None => return Ok(()),
                },
                _ = ticks.tick() => {
                    self.lines.iter_mut().try_for_each(|line| line.wire.keep_alive())?;
                    self.report_link()?;
                }
                // A broker that allows no more connections is served on those that there are.
                Some(opened) = self.opening.next() => self.lines.extend(opened.into_iter().flatten()),
                (frame, line) = select_all(frames).map(|(frame, line, _)| (frame, line)) => {
                    self.receive(line, frame?).await?;
                    self.report_link()?;
                }
            }
        }
    }

    fn report_outcomes(&mut self) {
        if !self.second_tries.is_empty() {
            for (ticket, _) in &self.outcomes {
                self.second_tries.remove(ticket);
            }
        }
        self.port.report(std::mem::take(&mut self.outcomes));
    }

    /// It waits until nothing is in flight, so that no later message gets into a new queue first.
    async fn declare_again_if_due(&mut self) -> Result<()> {
        if self.awaiting_queues.is_empty() || self.lines.iter().any(|line| line.depth() > 0) {
            return Ok(());
        }
        self.report_outcomes();
        super::declare(self.settings, 0).await?;
        self.second_tries
            .extend(self.awaiting_queues.iter().map(|publish| publish.ticket));
        self.backlog
            .put_back(std::mem::take(&mut self.awaiting_queues));
        Ok(())
    }

    fn report_link(&mut self) -> Result<()> {
        let mut worst = SinkState::Up;
        for line in &self.lines {
            if let blocked @ SinkState::Blocked(_) = line.link()? {
                worst = blocked;
            }
        }
        // A new connection that has yet to confirm anything has not ended an outage.
        if worst != SinkState::Up || self.answered > 0 || self.lines[0].depth() == 0 {
            self.port.set_link(worst);
        }
        Ok(())
    }

    fn open_more_if_busy(&mut self) {
        let is_busy = self.answered >= BUSY && self.lines[0].depth() >= BUSY;
        if let Some(node) = self.spare_node.take_if(|_| is_busy) {
            self.opening
                .extend((0..EXTRA_LINES).map(|_| call(Line::connect(node)).boxed()));
        }
    }

    fn send(&mut self) {
        while self.alone.is_none()
            && self.awaiting_queues.is_empty()
            && let Some(next) = self.backlog.queue.front()
        {
            let (message, exchange) = (&next.message, encode::exchange(&next.message));
            // A replay always asks the broker: an operator may just have created the exchange.
            let is_live = next.sequence.is_some();
            let missing = self
                .missing_exchanges
                .get(exchange)
                .filter(|(when, _)| is_live && when.elapsed() < REFUSAL_MEMORY);
            let risky = self.backlog.suspects > 0
                || message.body.len() > self.largest_body
                || !self.exchanges.contains(exchange);
            if risky && missing.is_none() && self.lines[0].depth() > 0 {
                return;
            }
            let choice = if next.has_key_to_itself && !risky {
                self.lines.len()
            } else {
                1
            };
            let line = self.lines[..choice]
                .iter_mut()
                .min_by_key(|line| line.depth() / RUN);
            let (Some(line), Some(publish)) = (line, self.backlog.queue.pop_front()) else {
                return;
            };
            self.backlog.suspects = self.backlog.suspects.saturating_sub(1);
            let alone = risky.then(|| publish.message.clone());
            let sent = match missing {
                Some((_, failure)) => Err((publish.ticket, failure.clone())),
                None => line.send(publish),
            };
            match sent {
                Ok(()) => self.alone = alone,
                Err((ticket, failure)) => self.outcomes.push((ticket, Outcome::Failed(failure))),
            }
        }
    }

    /// Takes a line's frame, and those that have arrived behind it.
    async fn receive(&mut self, line: usize, first: AMQPFrame) -> Result<()> {
        let mut next = Some(first);
        while let Some(frame) = next {
            let before = self.outcomes.len();
            match self.lines[line].receive(frame, &mut self.outcomes)? {
                Some(Closed::Channel(code, text)) => {
                    self.channel_closed(line, code, &text)?;
                    self.lines[line].wire.reopen_channel().await?;
                }
                Some(Closed::Connection(code, text)) => {
                    if code == INTERNAL_ERROR {
                        self.broker_crashed(line);
                    }
                    return Err(reply_fault(code, &text));
                }
                None => {
                    let answered = self.outcomes.len() - before + self.lines[line].returned.len();
                    self.take_returned(line);
                    if answered > 0 {
                        self.note_answers(answered);
                    }
                }
            }
            next = self.lines[line].wire.buffered_frame()?;
        }
        Ok(())
    }

    fn take_returned(&mut self, line: usize) {
        for publish in self.lines[line].returned.drain(..) {
            if self.settings.may_bind(&publish.message)
                && !self.second_tries.contains(&publish.ticket)
            {
                self.awaiting_queues.push(publish);
            } else {
                self.outcomes.push((publish.ticket, unroutable(&publish)));
            }
        }
    }

    fn note_answers(&mut self, count: usize) {
        (self.answered, self.backlog.crashes) = (self.answered + count, 0);
        if let Some(accepted) = self.alone.take_if(|_| self.lines[0].depth() == 0) {
            if self.exchanges.len() >= REMEMBERED_EXCHANGES {
                self.exchanges.clear();
            }
            self.exchanges.insert(encode::exchange(&accepted).into());
            self.largest_body = self.largest_body.max(accepted.body.len());
        }
    }

    /// Puts a closed line's messages at the front of the backlog as suspects, and returns how many they are.
    fn suspect(&mut self, line: usize) -> usize {
        let unanswered = self.lines[line].take_back();
        let count = unanswered.len();
        self.alone.take_if(|_| line == 0);
        self.backlog.suspects += count;
        self.backlog.put_back(unanswered);
        count
    }

    fn blame_first(&mut self, failure: Failure) {
        self.backlog.suspects -= 1;
        self.outcomes.extend(
            self.backlog
                .queue
                .pop_front()
                .map(|culprit| (culprit.ticket, Outcome::Failed(failure))),
        );
    }

    /// Some headers crash the broker's channel process, as a number in `x-stream-filter-value` does.
    fn broker_crashed(&mut self, line: usize) {
        self.backlog.crashes = if self.suspect(line) == 1 {
            self.backlog.crashes + 1
        } else {
            0
        };
        if self.backlog.crashes == CRASHES_TO_BLAME {
            self.backlog.crashes = 0;
            self.blame_first(Failure::new(
                Reason::Rejected,
                "RabbitMQ fails on it each time, and its log says why",
            ));
        }
    }

    fn channel_closed(&mut self, line: usize, code: u16, text: &str) -> Result<()> {
        if ![ACCESS_REFUSED, NOT_FOUND, PRECONDITION_FAILED].contains(&code) {
            return Err(reply_fault(code, text));
        } else if self.suspect(line) != 1 {
            self.exchanges.clear();
            return Ok(());
        }
        let exchange = encode::exchange(&self.backlog.queue[0].message);
        let reason = match code {
            PRECONDITION_FAILED if text.contains("size") => Reason::TooLarge,
            PRECONDITION_FAILED => Reason::Rejected,
            ACCESS_REFUSED if text.contains("to topic") => Reason::Forbidden,
            // The config names this exchange, so the fault is the set-up's. Reconnecting declares it.
            _ if self.settings.exchanges.contains_key(exchange) => {
                return Err(reply_fault(code, text));
            }
            NOT_FOUND => Reason::ExchangeMissing,
            _ => Reason::Forbidden,
        };
        let failure = Failure::new(reason, text);
        if reason == Reason::ExchangeMissing {
            self.exchanges.remove(exchange);
            self.missing_exchanges
                .retain(|_, (when, _)| when.elapsed() < REFUSAL_MEMORY);
            self.missing_exchanges
                .insert(exchange.into(), (Instant::now(), failure.clone()));
        }
        self.blame_first(failure);
        Ok(())
    }
}
