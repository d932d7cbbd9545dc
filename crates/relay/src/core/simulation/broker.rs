//! RabbitMQ: one queue behind two routes, one stream behind a third, and the checks on what arrives.

use std::collections::{HashMap, HashSet};

use postrider_event::{Failure, Outcome, Publish, Reason};

use super::database::{Database, MessageId};

pub(super) const STREAM_ROUTE: usize = 2;

#[derive(Default)]
pub(super) struct Broker {
    pub arrived: HashSet<MessageId>,
    pub repeats: usize,
    /// Messages that may arrive late, because they were unroutable or an operator gave up on them.
    pub excused: HashSet<MessageId>,
    latest: HashMap<(bool, u8), usize>,
    last_publishing_id: HashMap<u64, u64>,
    stored_by_name: HashSet<(u64, MessageId)>,
}

/// What the broker does with an AMQP message.
#[derive(Clone, Copy)]
pub(super) enum Mood {
    Accept,
    Nack,
    Refuse(Reason),
}

pub(super) fn identify(publish: &Publish) -> MessageId {
    (
        usize::from(publish.message.body[0]),
        usize::from(publish.message.body[1]),
    )
}

impl Broker {
    pub(super) fn receive(
        &mut self,
        publish: &Publish,
        producer: u64,
        mood: Mood,
        database: &Database,
    ) -> Outcome {
        let id @ (event, route) = identify(publish);
        match (route, publish.sequence, mood) {
            (STREAM_ROUTE, Some(publishing_id), _) => {
                let last = self.last_publishing_id.entry(producer).or_default();
                if publishing_id <= *last {
                    return Outcome::Confirmed;
                }
                *last = publishing_id;
                assert!(
                    self.stored_by_name.insert((producer, id)),
                    "P3: the stream stored {id:?} twice"
                );
            }
            (STREAM_ROUTE, None, _) | (_, _, Mood::Accept) => {}
            (_, _, Mood::Nack) => return Outcome::Nacked,
            (_, _, Mood::Refuse(reason)) => {
                self.excused
                    .extend((reason == Reason::Unroutable && route == 0).then_some(id));
                return Outcome::Failed(Failure::new(reason, ""));
            }
        }
        if !self.arrived.insert(id) {
            self.repeats += 1;
        } else if let Some(key) = database.wal[event].key {
            let latest = self.latest.entry((route == STREAM_ROUTE, key)).or_default();
            assert!(
                event >= *latest || self.excused.contains(&id),
                "P2: {id:?} arrived after event {latest} of its key"
            );
            *latest = event.max(*latest);
        }
        Outcome::Confirmed
    }
}
