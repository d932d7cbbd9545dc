//! Decides what the AMQP sink sends on which connection, what it sends again, and which message it
//! blames for a closed channel. Nothing here does I/O or reads a clock.
//!
//! **Blame.** The broker closes a channel without saying over which message, and all that were
//! unconfirmed must then be sent again. So a message that might close the channel is sent as a
//! *probe*: on the first connection, with nothing else in flight there. The probes are the first
//! message to each exchange, a message larger than any before it, and each *suspect*, which is a
//! message that was unconfirmed at a close.
//!
//! **Crashes.** A broker that fails with an internal error may do so on every message. So a message
//! is blamed for that only once the broker has taken another in between: see [`crashes`].
//!
//! **Deleted queues.** If the broker returns a message that a `[[queue]]` should have taken, the
//! queue or its binding was deleted. They are declared again, and the message is sent once more
//! before it counts as unroutable.
//!
//! **Bursts.** The messages of a burst must not pass one that has failed. So from then on they are given
//! back unsent, and the engine puts them behind it.
//!
//! **Connections.** One connection keeps only part of the broker busy, so a backlog calls for a few
//! more. Connections have no order among them, so only a message that has its key to itself may
//! leave the first.

mod crashes;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use postrider_event::{
    BurstNumber, Company, Failure, Message, Outcome, Publish, Reason, Result, Ticket,
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::crashes::{Crashes, Verdict};
use super::{
    encode::exchange,
    faults::{ACCESS_REFUSED, INTERNAL_ERROR, NOT_FOUND, PRECONDITION_FAILED, reply_fault},
    returned::unroutable,
    unconfirmed::Unconfirmed,
};
use crate::settings::Settings;

pub(super) const MAX_CONNECTIONS: usize = 4;
/// The connection that carries probes, and messages that must stay in order.
const FIRST: usize = 0;
/// No broker's `max_message_size` is expected to be lower.
const SAFE_BODY_BYTES: usize = 4096;
/// For this long, messages to a missing exchange fail without being sent.
const MISSING_EXCHANGE_MEMORY: Duration = Duration::from_millis(500);
const MAX_KNOWN_EXCHANGES: usize = 10_000;
/// More connections are wanted once this many messages are answered, and as many are in flight.
const BUSY_MESSAGES: usize = 500;
/// Neighbours take the same connection in runs of this length, so that writes stay large.
const RUN_LENGTH: usize = 64;

/// The decisions of the AMQP sink. Each pushed message gets exactly one outcome.
///
/// A *session* lasts from one connect to the next. It begins with the queues declared and with
/// connection 0 open, and the caller then pushes what has waited and calls [`Self::end_bursts`]. Each connection has one channel, whose delivery tags count from 1.
///
/// The caller passes on what the broker says with the `handle_*` methods. After any input, it
/// 1. declares the queues if [`Self::wants_declare`], and calls [`Self::handle_declared`];
/// 2. writes all that [`Self::poll_send`] yields, in that order;
/// 3. opens connections if [`Self::wants_more_connections`], and calls [`Self::add_connection`];
/// 4. reports [`Self::take_outcomes`].
///
/// When any connection fails, it closes them all and calls [`Self::handle_session_ended`].
/// `now` is the time since any fixed moment.
pub struct Resender {
    settings: Arc<Settings>,
    run_length: usize,
    /// The messages that have yet to be sent, or to be sent again.
    unsent: VecDeque<Publish>,
    /// How many at the front of `unsent` are suspects.
    suspects: usize,
    crashes: Crashes,
    /// This burst and all earlier ones have ended.
    ended_burst: Option<BurstNumber>,
    outcomes: Vec<(Ticket, Outcome)>,
    session: Session,
}

/// What is forgotten when a session ends, since the next may be with another broker.
struct Session {
    connections: Vec<Unconfirmed>,
    /// How many messages the broker has answered.
    answered: usize,
    /// The probe that is in flight. Nothing is sent until it is answered.
    probe: Option<Arc<Message>>,
    /// The exchanges that have accepted a probe.
    known_exchanges: FxHashSet<String>,
    largest_accepted_body: usize,
    missing_exchanges: FxHashMap<String, MissingExchange>,
    /// Returned messages that wait for the queues to be declared again.
    awaiting_declare: Vec<Publish>,
    /// The messages that have had that wait, and are unroutable if they are returned again.
    second_tries: FxHashSet<Ticket>,
}

struct MissingExchange {
    forget_at: Duration,
    failure: Failure,
}

impl Session {
    fn new() -> Self {
        Self {
            connections: vec![Unconfirmed::default()],
            answered: 0,
            probe: None,
            known_exchanges: FxHashSet::default(),
            largest_accepted_body: SAFE_BODY_BYTES,
            missing_exchanges: FxHashMap::default(),
            awaiting_declare: Vec::new(),
            second_tries: FxHashSet::default(),
        }
    }

    /// The failure of an earlier message, if that showed just now that the exchange is missing.
    fn known_failure(&self, publish: &Publish, now: Duration) -> Option<Failure> {
        let missing = self.missing_exchanges.get(exchange(&publish.message))?;
        // A replay always asks the broker, because an operator may just have created the exchange.
        (!publish.is_replay && now < missing.forget_at).then(|| missing.failure.clone())
    }

    fn may_close_channel(&self, message: &Message) -> bool {
        message.body.len() > self.largest_accepted_body
            || !self.known_exchanges.contains(exchange(message))
    }

    fn least_busy_connection(&self, run_length: usize) -> usize {
        (0..self.connections.len())
            .min_by_key(|&connection| self.connections[connection].span() / run_length)
            .unwrap_or(FIRST)
    }

    fn note_accepted(&mut self, probe: &Message) {
        if self.known_exchanges.len() >= MAX_KNOWN_EXCHANGES {
            self.known_exchanges.clear();
        }
        self.known_exchanges.insert(exchange(probe).into());
        self.largest_accepted_body = self.largest_accepted_body.max(probe.body.len());
    }

    fn note_missing(&mut self, exchange: &str, failure: Failure, now: Duration) {
        self.known_exchanges.remove(exchange);
        self.missing_exchanges
            .retain(|_, missing| now < missing.forget_at);
        let forget_at = now + MISSING_EXCHANGE_MEMORY;
        self.missing_exchanges
            .insert(exchange.into(), MissingExchange { forget_at, failure });
    }
}

impl Resender {
    /// Begins the first session.
    pub fn new(settings: Arc<Settings>) -> Self {
        Self {
            settings,
            run_length: RUN_LENGTH,
            unsent: VecDeque::new(),
            suspects: 0,
            crashes: Crashes::default(),
            ended_burst: None,
            outcomes: Vec::new(),
            session: Session::new(),
        }
    }

    /// Lets neighbours share a connection in runs of another length, so that few messages use several.
    pub fn with_run_length(self, run_length: usize) -> Self {
        Self { run_length, ..self }
    }

    /// Queues a message for an exchange behind all others.
    pub fn push(&mut self, publish: Publish) {
        self.unsent.push_back(publish);
    }

    /// Whether the backlog is worth another connection.
    pub fn wants_more_connections(&self) -> bool {
        self.session.connections.len() < MAX_CONNECTIONS
            && self.session.answered >= BUSY_MESSAGES
            && self.span(FIRST) >= BUSY_MESSAGES
    }

    /// Takes a newly opened connection into use, and returns its number.
    pub fn add_connection(&mut self) -> usize {
        self.session.connections.push(Unconfirmed::default());
        self.session.connections.len() - 1
    }

    /// Gives back the bursts that have waited for this session, since their reading of the broker is old by now.
    pub fn end_bursts(&mut self) {
        for publish in &self.unsent {
            if let Company::Burst(burst) = publish.company {
                self.ended_burst = self.ended_burst.max(Some(burst));
            }
        }
    }

    /// The next message to write, with its connection. It takes that connection's next tag.
    pub fn poll_send(&mut self, now: Duration) -> Option<(usize, Publish)> {
        if self.session.probe.is_some() || !self.session.awaiting_declare.is_empty() {
            return None;
        }
        while let Some(outcome) = self.outcome_unsent(self.unsent.front()?, now) {
            let publish = self.pop_unsent()?;
            self.finish(&publish, outcome);
        }
        let next = self.unsent.front()?;
        let is_probe = self.suspects > 0 || self.session.may_close_channel(&next.message);
        if is_probe && self.span(FIRST) > 0 {
            return None;
        }
        let publish = self.pop_unsent()?;
        if is_probe {
            self.session.probe = Some(publish.message.clone());
        }
        let connection = if publish.company == Company::None && !is_probe {
            self.session.least_busy_connection(self.run_length)
        } else {
            FIRST
        };
        self.session.connections[connection].push(publish.clone());
        Some((connection, publish))
    }

    /// The outcome of a message that need not go to the broker.
    fn outcome_unsent(&self, publish: &Publish, now: Duration) -> Option<Outcome> {
        if matches!(publish.company, Company::Burst(burst) if Some(burst) <= self.ended_burst) {
            return Some(Outcome::GivenBack);
        }
        self.session
            .known_failure(publish, now)
            .map(Outcome::Failed)
    }

    /// The message that [`Self::poll_send`] has just yielded can't be written, and takes no tag.
    pub fn handle_unsendable(&mut self, connection: usize, failure: Failure) {
        self.session.probe = None;
        if let Some(publish) = self.session.connections[connection].pop_newest() {
            self.finish(&publish, Outcome::Failed(failure));
        }
    }

    /// A `basic.return`, which has no tag, so `is_this` must tell the message by its content.
    ///
    /// Returns whether any message in flight fits. If none does, the session must end.
    pub fn handle_return(&mut self, connection: usize, is_this: impl Fn(&Message) -> bool) -> bool {
        self.session.connections[connection].mark_returned(is_this)
    }

    /// A `basic.ack`.
    pub fn handle_ack(&mut self, connection: usize, tag: u64, multiple: bool) {
        self.answer(connection, tag, multiple, &Outcome::Confirmed);
    }

    /// A `basic.nack`.
    pub fn handle_nack(&mut self, connection: usize, tag: u64, multiple: bool) {
        self.answer(connection, tag, multiple, &Outcome::Nacked);
    }

    /// A `channel.close` from the broker.
    ///
    /// After `Ok`, the caller opens the channel again, and its tags restart. After an error, the
    /// session must end.
    pub fn handle_channel_closed(
        &mut self,
        connection: usize,
        code: u16,
        text: &str,
        now: Duration,
    ) -> Result<()> {
        let Some(reason) = refusal_reason(code, text) else {
            return Err(reply_fault(code, text));
        };
        if self.suspect_all(connection) != 1 {
            // Any of the exchanges may have been deleted.
            self.session.known_exchanges.clear();
            return Ok(());
        }
        let exchange = exchange(&self.unsent[0].message);
        // An exchange that the config names is part of the set-up, and a new session declares it.
        if is_about_exchange(code, text) && self.settings.exchanges.contains_key(exchange) {
            return Err(reply_fault(code, text));
        }
        let failure = Failure::new(reason, text);
        if reason == Reason::ExchangeMissing {
            self.session.note_missing(exchange, failure.clone(), now);
        }
        self.fail_first_unsent(failure);
        Ok(())
    }

    /// The caller has replaced a channel that had nothing in flight, so its tags restart.
    pub fn handle_channel_replaced(&mut self, connection: usize) {
        let unanswered = self.session.connections[connection].take_all();
        assert!(unanswered.is_empty(), "only an idle channel is replaced");
    }

    /// A `connection.close` from the broker, after which the session must end.
    pub fn handle_connection_closed(&mut self, connection: usize, code: u16) {
        // Some headers crash the broker's channel, as a number in `x-stream-filter-value` does.
        if code != INTERNAL_ERROR {
            return;
        }
        if self.suspect_all(connection) != 1 {
            return self.crashes.interrupt();
        }
        match self.crashes.judge(&self.unsent[0]) {
            Verdict::TryAgain => {}
            Verdict::CallWitness => self.call_witness(),
            Verdict::Blame => {
                let detail = "RabbitMQ fails on it each time, and its log says why";
                self.fail_first_unsent(Failure::new(Reason::Rejected, detail));
            }
        }
    }

    /// Lets another message for the first one's exchange go ahead of it, if its key allows that.
    /// It takes the last, so that each gets its turn.
    fn call_witness(&mut self) {
        let accused = exchange(&self.unsent[0].message);
        let may_go_first =
            |other: &Publish| other.company == Company::None && exchange(&other.message) == accused;
        if let Some(place) = self.unsent.iter().rposition(may_go_first)
            && let Some(witness) = self.unsent.remove(place)
        {
            self.unsent.push_front(witness);
            if place >= self.suspects {
                self.suspects += 1;
            }
        }
    }

    /// Puts all unanswered messages back at the front, and begins the next session.
    pub fn handle_session_ended(&mut self) {
        let ended = std::mem::replace(&mut self.session, Session::new());
        for mut connection in ended.connections {
            let unanswered = connection.take_all();
            // Suspects are counted from the front, so what goes ahead of one must be counted too.
            if self.suspects > 0 {
                self.suspects += unanswered.len();
            }
            self.put_back(unanswered);
        }
        self.put_back(ended.awaiting_declare);
    }

    /// Whether the queues must be declared now.
    ///
    /// That waits until nothing is in flight, so that no later message gets into a new queue first.
    pub fn wants_declare(&self) -> bool {
        let mut connections = self.session.connections.iter();
        !self.session.awaiting_declare.is_empty()
            && connections.all(|connection| connection.span() == 0)
    }

    /// The queues have been declared, so the returned messages get their second try.
    pub fn handle_declared(&mut self) {
        let returned = std::mem::take(&mut self.session.awaiting_declare);
        for publish in &returned {
            self.session.second_tries.insert(publish.ticket);
        }
        self.put_back(returned);
    }

    /// The outcomes since the last call.
    pub fn take_outcomes(&mut self) -> Vec<(Ticket, Outcome)> {
        std::mem::take(&mut self.outcomes)
    }

    /// How many tags a connection has used from its oldest unanswered one on.
    pub(super) fn span(&self, connection: usize) -> usize {
        self.session.connections[connection].span()
    }

    pub(super) fn oldest_in_flight(&self, connection: usize) -> Option<&Publish> {
        self.session.connections[connection].oldest()
    }

    pub(super) fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Whether this session has sent a message, and has yet to get its first answer.
    pub(super) fn awaits_first_answer(&self) -> bool {
        self.session.answered == 0 && self.span(FIRST) > 0
    }

    fn answer(&mut self, connection: usize, tag: u64, multiple: bool, outcome: &Outcome) {
        // The channel is moved out for the call, so that the closure can borrow all of `self`.
        let mut channel = std::mem::take(&mut self.session.connections[connection]);
        channel.answer(tag, multiple, |answered| {
            self.session.answered += 1;
            self.crashes.note_answer();
            // LavinMQ both returns and nacks what a full queue refuses.
            if answered.is_returned && !matches!(outcome, Outcome::Nacked) {
                self.retry_or_fail_returned(answered.publish);
            } else {
                self.finish(&answered.publish, outcome.clone());
            }
        });
        self.session.connections[connection] = channel;
        if self.span(FIRST) == 0
            && let Some(probe) = self.session.probe.take()
        {
            self.session.note_accepted(&probe);
        }
    }

    fn retry_or_fail_returned(&mut self, publish: Publish) {
        let is_second_try = self.session.second_tries.contains(&publish.ticket);
        if !is_second_try && self.settings.may_bind(&publish.message) {
            self.session.awaiting_declare.push(publish);
            return;
        }
        let failure = unroutable(&publish.message);
        self.finish(&publish, Outcome::Failed(failure));
    }

    /// Makes suspects of a closed channel's messages, and returns how many they are.
    fn suspect_all(&mut self, connection: usize) -> usize {
        if connection == FIRST {
            self.session.probe = None;
        }
        let unanswered = self.session.connections[connection].take_all();
        let count = unanswered.len();
        self.suspects += count;
        self.put_back(unanswered);
        count
    }

    fn put_back(&mut self, messages: Vec<Publish>) {
        for publish in messages.into_iter().rev() {
            self.unsent.push_front(publish);
        }
    }

    fn pop_unsent(&mut self) -> Option<Publish> {
        self.suspects = self.suspects.saturating_sub(1);
        self.unsent.pop_front()
    }

    fn fail_first_unsent(&mut self, failure: Failure) {
        if let Some(publish) = self.pop_unsent() {
            self.finish(&publish, Outcome::Failed(failure));
        }
    }

    fn finish(&mut self, publish: &Publish, outcome: Outcome) {
        let ticket = publish.ticket;
        self.crashes.forget(ticket);
        if let Company::Burst(burst) = publish.company
            && outcome != Outcome::Confirmed
        {
            self.ended_burst = self.ended_burst.max(Some(burst));
        }
        if !self.session.second_tries.is_empty() {
            self.session.second_tries.remove(&ticket);
        }
        self.outcomes.push((ticket, outcome));
    }
}

/// Why the broker refused a message, if one message can cause a close with this code.
fn refusal_reason(code: u16, text: &str) -> Option<Reason> {
    match code {
        // A body that is too large has no code of its own.
        PRECONDITION_FAILED if text.contains("size") => Some(Reason::TooLarge),
        PRECONDITION_FAILED => Some(Reason::Rejected),
        ACCESS_REFUSED => Some(Reason::Forbidden),
        NOT_FOUND => Some(Reason::ExchangeMissing),
        _ => None,
    }
}

/// Whether a refusal applies to every message for the exchange.
fn is_about_exchange(code: u16, text: &str) -> bool {
    // A topic permission refuses only some routing keys, and has no code of its own.
    code == NOT_FOUND || (code == ACCESS_REFUSED && !text.contains("to topic"))
}

#[cfg(test)]
mod tests;
