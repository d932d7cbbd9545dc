//! What applications have committed, and what the routes make of it.

use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use postrider_engine::Time;
use postrider_event::{
    Destination, Dispatch, Extent, Failure, KeyId, Lsn, Message, Position, Properties, Protocol,
    Reason, Record, Relation, RouteId, RoutePolicy, Text, Tuple,
};

use crate::{
    label::{EventNumber, Label, Replayed},
    routes::{Config, Target},
};

const MOST_EVENTS: usize = 60;
pub(crate) const LARGEST_ROW: usize = 200;
/// It is past what the resender takes to be safe, and what the model broker takes at all.
pub(crate) static LARGE_BODY: [u8; 4100] = [0; 4100];
/// Commit records are this far apart.
const COMMIT_BYTES: u64 = 8;

/// What is wrong with an event until an operator edits its letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// No route can be tried on it.
    Unreadable,
    /// This route's template fails on it.
    Template(Target),
    /// The broker closes the channel over this route's message.
    TooLarge(Target),
    /// The broker closes the connection over this route's message.
    CrashesBroker(Target),
}

#[derive(Debug)]
pub(crate) struct Event {
    pub record: Arc<Record>,
    pub key: Option<u8>,
    /// Those whose `when` it meets.
    pub targets: Vec<Target>,
    pub flaw: Option<Flaw>,
    /// None unless it is scheduled.
    pub deliver_at: Option<Time>,
}

impl Event {
    /// Whether this event, which committed first, must also arrive first.
    pub(crate) fn goes_before(&self, later: &Self) -> bool {
        let is_of_same_key = self.key.is_some() && self.key == later.key;
        is_of_same_key && self.deliver_at <= later.deliver_at
    }

    /// The targets that would lose it if its stored message for the route `own` were lost.
    pub(crate) fn stands_for(
        &self,
        config: &Config,
        own: &RouteId,
        others: &[RouteId],
    ) -> Vec<Target> {
        let Some(own) = config.target_of(own) else {
            return Vec::new();
        };
        let is_served = |target| {
            config
                .route_of(target)
                .is_some_and(|route| others.contains(&route.id))
        };
        let mut targets = self.targets.clone();
        targets.retain(|&target| match self.flaw {
            Some(Flaw::Unreadable) => {
                config.sink_of(target) == config.sink_of(own) && !is_served(target)
            }
            _ => target == own,
        });
        targets
    }
}

/// What a slot gives.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Item {
    Event(EventNumber),
    Foreign(Position),
    Boundary(Lsn),
    Undecodable,
}

pub(crate) struct Wal {
    pub events: Vec<Event>,
    /// Each with the commit of its transaction.
    pub items: Vec<(Lsn, Item)>,
    pub end: Lsn,
    /// Further rows are another table's.
    pub most_events: usize,
    keys: u8,
    /// One event in this many has a flaw.
    flaw_rarity: u32,
    /// How many events in eight are scheduled.
    scheduled_share: u8,
    relation: Arc<Relation>,
}

impl Wal {
    pub(crate) fn new(random: &mut Rng) -> Self {
        Self {
            events: Vec::new(),
            items: Vec::new(),
            end: Lsn(COMMIT_BYTES),
            most_events: MOST_EVENTS,
            keys: random.u8(1..8),
            flaw_rarity: random.u32(3..40),
            scheduled_share: [0, 0, 0, 2, 7][random.usize(..5)],
            relation: Arc::new(Relation {
                table: String::new(),
                source: String::new(),
                columns: Vec::new(),
                backfill: None,
            }),
        }
    }

    /// Commits a transaction of a few rows, or of none.
    pub(crate) fn commit(&mut self, random: &mut Rng) {
        // A commit record can start exactly where the last one ended.
        let lsn = Lsn(self.end.0 + COMMIT_BYTES * random.u64(..2));
        for ordinal in 0..random.u64(..10) {
            let position = Position { lsn, ordinal };
            if self.events.len() == self.most_events || random.u8(..8) == 0 {
                self.items.push((lsn, Item::Foreign(position)));
            } else {
                self.items.push((lsn, Item::Event(self.events.len())));
                self.events.push(self.new_event(position, random));
            }
        }
        self.end_transaction(lsn);
    }

    /// Commits a transaction that Postgres can't decode.
    pub(crate) fn commit_undecodable(&mut self) {
        self.items.push((self.end, Item::Undecodable));
        self.end_transaction(self.end);
    }

    fn end_transaction(&mut self, commit: Lsn) {
        self.end = Lsn(commit.0 + COMMIT_BYTES);
        self.items.push((commit, Item::Boundary(self.end)));
    }

    fn new_event(&self, position: Position, random: &mut Rng) -> Event {
        let mut targets = Target::ALL.to_vec();
        let certain = Target::ALL[random.usize(..5)];
        targets.retain(|&target| target == certain || random.u8(..3) == 0);
        let flaws = match certain.protocol() {
            Protocol::Amqp => [Flaw::TooLarge(certain), Flaw::CrashesBroker(certain)],
            Protocol::Stream => [Flaw::Template(certain); 2],
        };
        let flaws = [flaws, [Flaw::Unreadable, Flaw::Template(certain)]].concat();
        let has_flaw = random.u32(..self.flaw_rarity) == 0;
        let is_scheduled = random.u8(..8) < self.scheduled_share;
        let value = vec![0; random.usize(..LARGEST_ROW - 7)];
        Event {
            record: Arc::new(Record {
                relation: self.relation.clone(),
                position,
                committed_at: 0,
                xid: None,
                tuple: Tuple::from_values(&[Some(value)]),
            }),
            key: (random.u8(..8) > 0).then(|| random.u8(..self.keys)),
            targets,
            flaw: random.choice(flaws).filter(|_| has_flaw),
            // Few times are chosen, so that many events share one.
            deliver_at: is_scheduled.then(|| Time::from_millis(random.u64(1..8) * 900)),
        }
    }

    /// The place of the first item that a slot gives which was acknowledged this far.
    pub(crate) fn resume_at(&self, acknowledged: Lsn) -> usize {
        self.items
            .partition_point(|(commit, _)| *commit < acknowledged)
    }

    pub(crate) fn event_at(&self, position: Position) -> EventNumber {
        self.events
            .binary_search_by_key(&position, |event| event.record.position)
            .expect("every record comes from the WAL")
    }

    /// This event, and all that may have been taken in before it. A scheduled event comes at any point.
    pub(crate) fn may_be_ahead_of(&self, event: EventNumber) -> impl Iterator<Item = EventNumber> {
        let is_scheduled = |number: EventNumber| self.events[number].deliver_at.is_some();
        (0..self.events.len())
            .filter(move |&other| other <= event || is_scheduled(other) || is_scheduled(event))
    }

    /// Whether a scheduled event that fails may come to hold this event's key after it was sent. If a crash has
    /// hidden that it was, it then becomes a letter, whose replay has no publishing id.
    pub(crate) fn may_be_held_later(&self, event: EventNumber) -> bool {
        let key = self.events[event].key;
        let may_hold = |other: &Event| other.deliver_at.is_some() && other.flaw.is_some();
        key.is_some()
            && self
                .events
                .iter()
                .any(|other| other.key == key && may_hold(other))
    }

    pub(crate) fn flaw(&self, event: EventNumber, replayed: Option<Replayed>) -> Option<Flaw> {
        let is_mended = replayed.is_some_and(|replayed| replayed.edits > 0);
        self.events[event].flaw.filter(|_| !is_mended)
    }

    /// What the router would make of an event, or of its letter.
    pub(crate) fn route(
        &self,
        number: EventNumber,
        replayed: Option<Replayed>,
        config: &Config,
    ) -> Vec<Dispatch> {
        let event = &self.events[number];
        let flaw = self.flaw(number, replayed);
        let dispatch = |route: &Arc<RoutePolicy>, message| Dispatch {
            route: route.clone(),
            key: event.key.map(|key| KeyId::of(route.sink, b"", &[key])),
            message,
        };
        if flaw == Some(Flaw::Unreadable) {
            // The first route of each sink stands for all of that sink's.
            let first_of = |sink| config.routes.iter().find(|route| route.sink == sink);
            let firsts = config.sinks.iter().copied().filter_map(first_of);
            let failure = || {
                Err(Failure {
                    extent: Extent::LaterRoutes,
                    ..Failure::new(Reason::Invalid, "")
                })
            };
            return firsts.map(|route| dispatch(route, failure())).collect();
        }
        let message = |target| {
            if flaw == Some(Flaw::Template(target)) {
                return Err(Failure::new(Reason::Template, ""));
            }
            let label = Label {
                event: number,
                target,
                replayed,
            };
            Ok(Arc::new(message(label, flaw)))
        };
        config
            .each_route()
            .filter(|(target, _)| event.targets.contains(target))
            .map(|(target, route)| dispatch(route, message(target)))
            .collect()
    }
}

fn message(label: Label, flaw: Option<Flaw>) -> Message {
    Message {
        destination: match label.target.protocol() {
            Protocol::Amqp => Destination::Exchange(Text::from_static(label.target.name())),
            Protocol::Stream => Destination::Stream(0),
        },
        routing_key: Text::from_static(""),
        properties: Properties {
            timestamp: label.to_timestamp(),
            ..Properties::default()
        },
        headers: Vec::new(),
        body: if flaw == Some(Flaw::TooLarge(label.target)) {
            Bytes::from_static(&LARGE_BODY)
        } else {
            Bytes::new()
        },
    }
}
