//! One schedule: random steps and faults, then calm, with the promises checked all along.

use std::{sync::Arc, time::Duration};

use fastrand::Rng;
use postrider_event::{LetterState, Lsn, Position, Reason, Record, Relation, Request, Tuple};

use super::{
    broker::{Broker, Mood},
    database::{Database, Event},
    leader::Leader,
};
use crate::core::{Limits, Time};

const EVENTS: usize = 60;
const LARGEST_ROW: usize = 200;
const ROUTES: usize = 3;

pub(super) struct World {
    random: Rng,
    now: Time,
    limits: Limits,
    /// Without these, nothing may be repeated at all.
    has_crashes: bool,
    /// One in this many messages is nacked or refused.
    trouble: u32,
    keys: u8,
    relation: Arc<Relation>,
    database: Database,
    broker: Broker,
    /// The last is the newest. Any other has lost the slot without knowing.
    leaders: Vec<Leader>,
    repeats_allowed: usize,
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let limits = Limits {
            window_events: random.usize(1..24),
            window_bytes: random.usize(100..8000),
            max_attempts: random.u32(1..4),
            max_held: random.usize(1..40),
            retry_delay: Duration::from_millis(50),
        };
        Self {
            now: Time::ZERO,
            limits,
            has_crashes: random.u8(..4) > 0,
            trouble: random.u32(3..30),
            keys: random.u8(1..6),
            relation: Arc::new(Relation {
                table: String::new(),
                source: String::new(),
                columns: Vec::new(),
            }),
            database: Database::default(),
            broker: Broker::default(),
            leaders: Vec::new(),
            repeats_allowed: 0,
            random,
        }
    }

    pub(super) fn run(mut self) {
        for _ in 0..self.random.usize(200..2500) {
            match self.random.u32(..300) {
                0..8 => self.commit(),
                8..14 => self.operate(),
                14..30 => self.now += Duration::from_millis(self.random.u64(..120)),
                30..36 => self.inject_fault(),
                _ => self.step_a_leader(),
            }
        }
        self.drain();
    }

    fn commit(&mut self) {
        // A commit record can start exactly where the last one ended.
        let lsn = Lsn(self.database.end_of_wal.0 + 8 * self.random.u64(..2));
        let rows = self.random.usize(..8).min(EVENTS - self.database.wal.len());
        let committed_at = self.random.i64(0..3) + self.now.as_millis() as i64 / 200;
        for ordinal in 0..rows as u64 {
            let tuple = Tuple::from_values(&[Some(vec![0; self.random.usize(..LARGEST_ROW - 7)])]);
            let record = Record {
                relation: self.relation.clone(),
                position: Position { lsn, ordinal },
                committed_at,
                xid: None,
                tuple,
            };
            self.database.wal.push(Event {
                record: Arc::new(record),
                key: (self.random.u8(..8) > 0).then(|| self.random.u8(..self.keys)),
                routes: (0..ROUTES).filter(|_| self.random.bool()).collect(),
                broken_for: (self.random.u32(..self.trouble) == 0)
                    .then(|| self.random.usize(..ROUTES)),
                skipped: self.database.hole.is_some(),
                marked: false,
            });
        }
        self.database.end_of_wal = Lsn(lsn.0 + 8);
    }

    fn operate(&mut self) {
        let (request, everything, mends) = (
            self.random
                .choice([Request::Send, Request::Send, Request::Discard]),
            self.random.bool(),
            self.random.bool(),
        );
        let (spacing, mut due_at) = (Duration::from_millis(self.random.u64(..2) * 30), self.now);
        for id in self.database.letters.keys().copied().collect::<Vec<_>>() {
            if everything && request == Some(Request::Send) || self.random.u8(..5) == 0 {
                let message = self.database.message(&self.database.letters[&id].letter);
                let row = self.database.letters.get_mut(&id).expect("just listed");
                if row.request == Some(Request::Discard) {
                    continue;
                } else if request == Some(Request::Discard) {
                    self.broker.excused.insert(message);
                    row.due_at = Some(self.now);
                } else {
                    due_at += spacing;
                    row.due_at = Some(due_at);
                }
                (row.request, row.letter.revision.number) =
                    (request, row.letter.revision.number + 1);
                self.database.wal[message.0].broken_for.take_if(|_| mends);
            }
        }
    }

    fn inject_fault(&mut self) {
        let (database, limits) = (&mut self.database, self.limits);
        let Some(leader) = self.leaders.last_mut() else {
            return;
        };
        match self.random.u8(..if self.has_crashes { 8 } else { 1 }) {
            0 => {
                leader.stopping = true;
                leader.core.stop();
            }
            1 | 2 => self.end_leader(self.leaders.len() - 1),
            3 | 4 => {
                leader.lose_confirms(self.random.usize(..2));
                self.repeats_allowed += limits.window_events * 3 / 2 + 1;
            }
            5 if database.hole.is_none() => {
                self.leaders.push(Leader::take_over(database, limits));
                // Two leaders can both send everything.
                self.repeats_allowed += EVENTS * ROUTES * 10;
            }
            // A restart can bring a config that mends what was broken.
            6 => database.wal.iter_mut().for_each(|event| {
                event.broken_for = event.broken_for.filter(|_| self.random.bool())
            }),
            _ if self.random.u8(..4) == 0 => {
                database.hole = database.hole.or(Some(database.end_of_wal))
            }
            _ => {}
        }
    }

    fn end_leader(&mut self, which: usize) {
        self.leaders.remove(which);
        // Streams add only their replays, and after a reset all that was unsaved.
        self.repeats_allowed += self.limits.window_events * 3 / 2 + 1 + self.database.letters.len();
    }

    fn accept_gap(&mut self) {
        if let Some(hole) = self.database.hole.take() {
            assert!(
                self.database.progress.watermark <= Position::at(hole),
                "P4: the checkpoint moved past a hole"
            );
            self.database.incarnation += 1;
            self.repeats_allowed += EVENTS;
        }
    }

    fn step_a_leader(&mut self) {
        if self.leaders.is_empty() {
            self.accept_gap();
            return self
                .leaders
                .push(Leader::take_over(&mut self.database, self.limits));
        }
        let (which, step) = (self.random.usize(..self.leaders.len()), self.random.u8(..8));
        let moods = [
            Mood::Nack,
            Mood::Nack,
            Mood::Refuse(Reason::Unroutable),
            Mood::Refuse(Reason::ExchangeMissing),
            Mood::Refuse(Reason::TooLarge),
        ];
        let mood = self
            .random
            .choice(moods)
            .filter(|_| self.random.u32(..self.trouble) == 0)
            .unwrap_or(Mood::Accept);
        self.step(which, step, mood);
    }

    /// Returns whether anything happened.
    fn step(&mut self, which: usize, step: u8, mood: Mood) -> bool {
        let (leader, database, now) = (&mut self.leaders[which], &mut self.database, self.now);
        let moved = match step {
            0 => leader.read(database),
            1 => leader.publish(database, now),
            2 | 3 => leader.reach_broker(usize::from(step - 2), &mut self.broker, mood, database),
            4 | 5 => leader.hear(usize::from(step - 4), &mut self.random, now),
            6 => {
                let saves = database.saves;
                let Some(moved) = leader.use_database(database, now) else {
                    self.end_leader(which);
                    return true;
                };
                if database.saves > saves {
                    self.check_checkpoint();
                }
                moved
            }
            _ => {
                database.next_due().inspect(|&at| {
                    leader
                        .core
                        .handle_due(at.max(now + Duration::from_millis(5)))
                });
                false
            }
        };
        let (leader, limits) = (&self.leaders[which], &self.limits);
        let load = leader.core.load();
        assert!(
            load.messages < limits.window_events + ROUTES,
            "P6: {} messages are in memory",
            load.messages
        );
        // A row counts again for each letter and cleanup that is still to be saved.
        let per_row = (LARGEST_ROW + 200) * (ROUTES + 1);
        assert!(
            load.bytes <= limits.window_bytes * 2 + per_row * (limits.window_events + 2),
            "P6: {} bytes are in memory",
            load.bytes
        );
        assert!(
            self.broker.repeats <= self.repeats_allowed,
            "P3: {} repeats",
            self.broker.repeats
        );
        if leader.stopping && leader.is_quiet() && leader.core.is_saved() {
            self.leaders.remove(which);
        }
        moved
    }

    fn check_checkpoint(&self) {
        let Self {
            database, broker, ..
        } = self;
        assert!(
            database.holds().len() <= self.limits.max_held,
            "more letters hold keys than max_held"
        );
        let parked: Vec<_> = database
            .letters
            .values()
            .map(|row| database.message(&row.letter))
            .collect();
        for (index, event) in database
            .wal
            .iter()
            .enumerate()
            .filter(|(_, event)| !event.skipped)
        {
            let position = event.record.position;
            let partly = database
                .progress
                .partly_settled
                .iter()
                .find(|(known, _)| *known == position);
            for message in event.routes.iter().map(|&route| (index, route)) {
                let is_done =
                    || broker.arrived.contains(&message) || database.discarded.contains(&message);
                let is_settled = database.progress.is_settled(position)
                    || partly.is_some_and(|(_, routes)| {
                        routes.contains(&message.1.to_string().as_str().into())
                    });
                assert!(
                    !is_settled || parked.contains(&message) || is_done(),
                    "P1: {message:?} is checkpointed, and was lost"
                );
                assert!(
                    !event.marked || is_done(),
                    "the row of {message:?} was marked before it was delivered"
                );
            }
        }
    }

    /// Faults stop, and an operator mends and replays whatever is dead. Time moves only to the
    /// deadlines that the core asks for, or by the driver's one-second probe.
    fn drain(&mut self) {
        while !self.leaders.is_empty()
            && (self.leaders.len() > 1
                || self.database.hole.is_some()
                || self.leaders[0].is_fenced(&self.database))
        {
            self.end_leader(0);
        }
        self.database
            .wal
            .iter_mut()
            .for_each(|event| event.broken_for = None);
        for _ in 0..5000 {
            if self.leaders.is_empty() {
                self.step_a_leader();
            }
            if (0..8)
                .filter(|&step| !self.leaders.is_empty() && self.step(0, step, Mood::Accept))
                .count()
                > 0
                || self.leaders.is_empty()
            {
                continue;
            } else if self.database.letters.is_empty()
                && self.database.progress.watermark == Position::at(self.database.end_of_wal)
            {
                return self.check_end();
            }
            for row in self
                .database
                .letters
                .values_mut()
                .filter(|row| row.state == LetterState::Dead && row.request.is_none())
            {
                (row.request, row.due_at, row.letter.revision.number) = (
                    Some(Request::Send),
                    Some(self.now),
                    row.letter.revision.number + 1,
                );
            }
            let leader = &mut self.leaders[0];
            let deadline = leader
                .core
                .next_deadline(self.now, leader.is_database_free());
            self.now = deadline
                .unwrap_or(Time::MAX)
                .clamp(self.now, self.now + Duration::from_secs(1));
        }
        panic!(
            "P7: it did not drain, with {} letters left and {:?}",
            self.database.letters.len(),
            self.leaders[0].core.load()
        );
    }

    fn check_end(&self) {
        self.check_checkpoint();
        for (index, event) in self
            .database
            .wal
            .iter()
            .enumerate()
            .filter(|(_, event)| !event.skipped && !event.routes.is_empty())
        {
            let given_up = self
                .database
                .discarded
                .iter()
                .any(|(discarded, _)| *discarded == index);
            assert!(
                event.marked || given_up,
                "the row of event {index} was delivered and never marked"
            );
        }
    }
}
