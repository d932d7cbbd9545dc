//! A relay process: the real core, with models of its driver and its sinks.

use std::{collections::VecDeque, sync::Arc};

use fastrand::Rng;
use postrider_event::{
    Destination, Dispatch, Failure, Fetch, Fetched, KeyId, LetterId, Message, Outcome, Position,
    Progress, Publish, Reason, RouteId, RoutePolicy, Save, Sink, Text, Unroutable,
};

use super::{
    broker::{Broker, Mood, STREAM_ROUTE, identify},
    database::Database,
};
use crate::core::{Core, Limits, Time};

/// A job's request and its answer are separate steps, so a crash can come between them.
enum Job {
    Save(Save),
    Saved(Save, Vec<LetterId>),
    Fetch(Fetch),
    Fetched(Fetched),
}

pub(super) struct Leader {
    pub core: Core,
    epoch: u64,
    producer: u64,
    next_event: usize,
    inherited: Progress,
    job: Option<Job>,
    /// For AMQP and for streams, in the order sent: each message, and the answer that is on its way.
    sinks: [VecDeque<(Publish, Option<Outcome>)>; 2],
    pub stopping: bool,
}

fn dispatches(database: &Database, index: usize, other_routes: &[RouteId]) -> Vec<Dispatch> {
    let event = &database.wal[index];
    let dispatch = |&route: &usize| {
        let sink = if route == STREAM_ROUTE {
            Sink::Stream
        } else {
            Sink::Amqp
        };
        let unroutable = if route == 0 {
            Unroutable::Park
        } else {
            Unroutable::Hold
        };
        let message = Message {
            destination: if route == STREAM_ROUTE {
                Destination::Stream(0)
            } else {
                Destination::Exchange(Text::new())
            },
            routing_key: Text::new(),
            properties: Default::default(),
            headers: Vec::new(),
            body: vec![index as u8, route as u8].into(),
        };
        Dispatch {
            route: Arc::new(RoutePolicy {
                name: route.to_string(),
                id: route.to_string().as_str().into(),
                index: route,
                sink,
                ordering: Default::default(),
                unroutable,
            }),
            lane: event.key.map(|key| KeyId::of(sink, b"", &[key])),
            message: if event.broken_for == Some(route) {
                Err(Failure::new(Reason::Template, ""))
            } else {
                Ok(Arc::new(message))
            },
        }
    };
    event
        .routes
        .iter()
        .map(dispatch)
        .filter(|dispatch| !other_routes.contains(&dispatch.route.id))
        .collect()
}

impl Leader {
    pub(super) fn take_over(database: &mut Database, limits: Limits) -> Self {
        assert!(
            database.slot <= database.progress.watermark.lsn,
            "P4: the slot is ahead of the checkpoint"
        );
        database.epoch += 1;
        Self {
            core: Core::new(limits, true, database.progress.clone(), &database.holds()),
            epoch: database.epoch,
            producer: database.incarnation,
            next_event: database
                .wal
                .partition_point(|event| event.record.position.lsn < database.slot),
            inherited: database.progress.clone(),
            job: None,
            sinks: Default::default(),
            stopping: false,
        }
    }

    /// Each step returns whether it did anything.
    pub(super) fn read(&mut self, database: &Database) -> bool {
        if !self.core.has_room() {
            return false;
        }
        let Some(event) = database.wal.get(self.next_event) else {
            let is_news = self.core.frontier() < Position::at(database.end_of_wal);
            self.core.handle_boundary(database.end_of_wal);
            return is_news;
        };
        let record = &event.record;
        self.core.handle_boundary(record.position.lsn);
        if event.skipped {
            // The slot never shows it.
        } else if event.routes.is_empty() || self.core.was_settled(record.position) {
            self.core
                .handle_skipped(record.position, record.committed_at);
        } else {
            self.core.handle_event(
                record.clone(),
                &mut dispatches(database, self.next_event, &[]),
                true,
            );
        }
        self.next_event += 1;
        true
    }

    pub(super) fn publish(&mut self, database: &Database, now: Time) -> bool {
        let Some(publish) = self.core.poll_publish(now) else {
            return false;
        };
        let (event, route) = identify(&publish);
        let is_replay = publish.sequence.is_none();
        assert!(
            is_replay
                || !self
                    .inherited
                    .is_settled(database.wal[event].record.position),
            "P3: a checkpointed event was sent again"
        );
        self.sinks[usize::from(route == STREAM_ROUTE)].push_back((publish, None));
        true
    }

    pub(super) fn reach_broker(
        &mut self,
        sink: usize,
        broker: &mut Broker,
        mood: Mood,
        database: &Database,
    ) -> bool {
        let Some((publish, answer)) = self.sinks[sink]
            .iter_mut()
            .find(|(_, answer)| answer.is_none())
        else {
            return false;
        };
        *answer = Some(broker.receive(publish, self.producer, mood, database));
        true
    }

    /// Answers come late, and in any order.
    pub(super) fn hear(&mut self, sink: usize, random: &mut Rng, now: Time) -> bool {
        let answered = self.sinks[sink]
            .iter()
            .take_while(|(_, answer)| answer.is_some())
            .count();
        let Some((publish, Some(outcome))) = (answered > 0)
            .then(|| self.sinks[sink].remove(random.usize(..answered)))
            .flatten()
        else {
            return false;
        };
        self.core.handle_outcome(publish.ticket, outcome, now);
        true
    }

    /// The sink reconnects, and sends again all that it has no answer for.
    pub(super) fn lose_confirms(&mut self, sink: usize) {
        self.sinks[sink]
            .iter_mut()
            .for_each(|(_, answer)| *answer = None);
    }

    pub(super) fn is_fenced(&self, database: &Database) -> bool {
        self.epoch != database.epoch
    }
    pub(super) fn is_quiet(&self) -> bool {
        self.sinks.iter().all(VecDeque::is_empty) && self.job.is_none()
    }

    pub(super) fn is_database_free(&self) -> bool {
        self.job.is_none()
    }

    /// None if the save was refused, which ends this leader.
    pub(super) fn use_database(&mut self, database: &mut Database, now: Time) -> Option<bool> {
        self.job = match self.job.take() {
            None => match self
                .core
                .poll_save(now)
                .map(Job::Save)
                .or_else(|| self.core.poll_fetch(now).map(Job::Fetch))
            {
                None => return Some(false),
                job => job,
            },
            Some(Job::Save(save)) => Some(
                database
                    .save(self.epoch, &save, now)
                    .map(|ids| Job::Saved(save, ids))?,
            ),
            Some(Job::Fetch(wanted)) => Some(Job::Fetched(database.fetch(&wanted, now))),
            Some(Job::Saved(save, ids)) => {
                self.core.handle_saved(&ids);
                if self.epoch == database.epoch {
                    database.slot = save.progress.watermark.lsn;
                }
                None
            }
            Some(Job::Fetched(Fetched { letters, missing })) => {
                let routed = letters.into_iter().map(|letter| {
                    let dispatches = dispatches(
                        database,
                        database.index(letter.record.position),
                        &letter.other_routes,
                    );
                    (letter, dispatches)
                });
                self.core.handle_fetched(routed.collect(), &missing, now);
                None
            }
        };
        Some(true)
    }
}
