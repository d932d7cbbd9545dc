//! The model brokers: what they do with each message.

use std::collections::BTreeMap;

use fastrand::Rng;
use postrider_engine::BrokerReading;
use postrider_event::{BrokerId, Message, Sink};

use crate::{
    label::Label,
    routes::Target,
    wal::{Flaw, Wal},
};

/// How an exchange treats messages for the time being.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Condition {
    #[default]
    Healthy,
    /// One of its queues is full, and has room for a message now and then.
    NearlyFull,
    Full,
    /// No queue is bound to it.
    Unbound,
    Deleted,
}

/// What becomes of an AMQP message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reaction {
    Ack,
    /// The sibling queue takes it all the same.
    Nack,
    Return,
    CloseChannel(u16, &'static str),
    CloseConnection,
}

/// Stands for a stream producer's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Producer {
    pub broker: BrokerId,
    pub config: usize,
    pub incarnation: u32,
}

#[derive(Default)]
pub(crate) struct Broker {
    pub conditions: BTreeMap<Target, Condition>,
    /// For each exchange, how many events had committed when its condition last changed.
    pub changed_after: BTreeMap<Target, usize>,
    /// The sinks that can't connect.
    pub down: Vec<Sink>,
    last_ids: BTreeMap<(Producer, Target), u64>,
}

/// The exchanges that were not healthy when the broker was read.
pub(crate) struct Reading(Vec<Target>);

impl BrokerReading for Reading {
    fn cannot_refuse(&self, message: &Message) -> bool {
        !self.0.contains(&Label::of(message).target)
    }
}

impl Broker {
    pub(crate) fn read(&self) -> Reading {
        let unhealthy = self
            .conditions
            .iter()
            .filter(|(_, now)| **now != Condition::Healthy);
        Reading(unhealthy.map(|(&target, _)| target).collect())
    }

    /// Whether the event had committed when its exchange last changed, so that a reading could be older.
    pub(crate) fn has_changed_since(&self, label: Label) -> bool {
        let events = self.changed_after.get(&label.target);
        events.is_some_and(|&events| label.event < events)
    }

    pub(crate) fn react(&self, label: Label, wal: &Wal, random: &mut Rng) -> Reaction {
        let flaw = wal.flaw(label.event, label.replayed);
        let condition = self.conditions.get(&label.target);
        match condition.copied().unwrap_or_default() {
            _ if flaw == Some(Flaw::TooLarge(label.target)) => {
                Reaction::CloseChannel(406, "message size is larger than configured max size")
            }
            Condition::Deleted => Reaction::CloseChannel(404, "no exchange"),
            _ if flaw == Some(Flaw::CrashesBroker(label.target)) => Reaction::CloseConnection,
            Condition::Unbound => Reaction::Return,
            Condition::Full => Reaction::Nack,
            Condition::NearlyFull if random.bool() => Reaction::Nack,
            Condition::NearlyFull | Condition::Healthy => Reaction::Ack,
        }
    }

    /// The highest publishing id that any stream has from this producer.
    pub(crate) fn last_id(&self, producer: Producer) -> u64 {
        let own = self
            .last_ids
            .iter()
            .filter(|((known, _), _)| *known == producer);
        own.map(|(_, &id)| id).max().unwrap_or_default()
    }

    /// Whether the stream stores a message with this publishing id. It confirms the others too.
    pub(crate) fn append(&mut self, producer: Producer, stream: Target, id: Option<u64>) -> bool {
        let Some(id) = id else { return true };
        let last = self.last_ids.entry((producer, stream)).or_default();
        let is_new = id > *last;
        *last = id.max(*last);
        is_new
    }
}
