//! A model Postgres: the checkpoint, the slot and the dead letters, as the real SQL treats them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use postrider_engine::{Probe, Probed, Standbys, Time, Whereabouts, highest_known_id};
use postrider_event::{
    BrokerId, Change, Due, Fault, FaultKind, Fetch, Hold, Letter, LetterId, LetterState, Lsn,
    NewLetter, Progress, Request, Revision, Save, Verdict,
};

use crate::{
    audit::Audit,
    label::{EventNumber, Replayed},
    routes::{Config, Target},
    scheduled::ScheduledEvents,
    spool::Spool,
    wal::Wal,
};

/// A row of `postrider.dead_letters`.
pub(crate) struct Row {
    pub letter: Letter,
    pub state: LetterState,
    pub due_at: Option<Time>,
    pub edits: u16,
    pub event: EventNumber,
    is_for_one_route: bool,
    /// The targets that would lose the event if this row were lost.
    pub stands_for: Vec<Target>,
}

/// What a fetch has found.
#[derive(Default)]
pub(crate) struct Found {
    pub letters: Vec<(Letter, EventNumber, Replayed)>,
    pub missing: Vec<LetterId>,
    pub next_due: Option<Duration>,
}

/// A standby that synchronises the slot.
#[derive(Default)]
pub(crate) struct Standby {
    /// How many of the saves it has.
    pub saves: usize,
}

#[derive(Default)]
pub(crate) struct Postgres {
    pub epoch: u32,
    pub incarnation: u32,
    pub progress: Progress,
    pub has_hole: bool,
    pub gap_until: Lsn,
    /// The slot gives nothing that commits before this.
    pub acknowledged: Lsn,
    pub is_slot_active: bool,
    pub rows: BTreeMap<LetterId, Row>,
    pub spool: Spool,
    pub scheduled: ScheduledEvents,
    pub has_spooled: bool,
    /// The events whose outbox rows `after_publish` has marked.
    pub marked: BTreeSet<EventNumber>,
    pub standby: Option<Standby>,
    /// What probes are told. The model slot is never lost.
    pub wal_headroom: Option<u64>,
    /// The watermark of each save so far.
    pub watermarks: Vec<Lsn>,
    sending: BTreeSet<LetterId>,
    last_id: LetterId,
    /// The config of the last leader, and the last letter from before it.
    routing: Option<usize>,
    rerouted_until: LetterId,
}

impl Postgres {
    /// Raises the epoch, and returns the letters that hold keys.
    pub(crate) fn take_over(&mut self, config: &Config) -> Vec<Hold> {
        if self.routing.replace(config.number) != Some(config.number) {
            self.rerouted_until = self.last_id;
        }
        self.epoch += 1;
        self.is_slot_active = true;
        self.sending.clear();
        self.holds().collect()
    }

    pub(crate) fn holds(&self) -> impl Iterator<Item = Hold> {
        self.rows.iter().filter_map(|(&id, row)| {
            Some(Hold {
                id,
                key: row.letter.holds?,
                route: row.letter.route.clone(),
                is_for_one_route: row.is_for_one_route,
                blocked: row.state != LetterState::Held,
                rerouted_past: self
                    .is_rerouted(id)
                    .then(|| row.letter.other_routes.clone()),
            })
        })
    }

    /// Whether the routes have changed since this letter was stored.
    pub(crate) fn is_rerouted(&self, id: LetterId) -> bool {
        id <= self.rerouted_until
    }

    /// The highest publishing id of this broker that needs no explanation.
    pub(crate) fn highest_known_id(&self, broker: BrokerId) -> u64 {
        highest_known_id(&self.progress, broker, self.spool.first_sequence(broker))
    }

    pub(crate) fn whereabouts(&self, id: LetterId) -> Whereabouts {
        if self.is_slot_active && self.sending.contains(&id) {
            Whereabouts::BeingSent
        } else {
            Whereabouts::Stored
        }
    }

    pub(crate) fn check_for_hole(&self) -> Result<(), Fault> {
        if self.has_hole {
            return Err(Fault::new(FaultKind::Hole, "a hole"));
        }
        Ok(())
    }

    pub(crate) fn check_epoch(&self, epoch: u32) -> Result<(), Fault> {
        if epoch != self.epoch {
            return Err(Fault::superseded());
        }
        Ok(())
    }

    /// Moves the slot, which must never pass what a failover would keep of the checkpoint.
    pub(crate) fn acknowledge(&mut self, lsn: Lsn) {
        let durable_saves = match &self.standby {
            Some(standby) => standby.saves,
            None => self.watermarks.len(),
        };
        let durable = self.watermarks[..durable_saves].last().copied();
        assert!(
            lsn <= durable.unwrap_or_default(),
            "P1: the slot is acknowledged to {lsn}, and only {durable:?} is durable"
        );
        self.acknowledged = self.acknowledged.max(lsn);
    }

    fn next_due(&self, now: Time) -> Option<Duration> {
        let earliest = self.rows.values().filter_map(|row| row.due_at).min()?;
        Some(earliest.saturating_sub(now))
    }

    pub(crate) fn probe(&self, epoch: u32, probe: &Probe, wal: &Wal, now: Time) -> Probed {
        let mut deleted = probe.awaited.clone();
        deleted.retain(|(id, _)| !self.rows.contains_key(id));
        Probed {
            holds_slot: epoch == self.epoch,
            next_due: self.next_due(now),
            end_of_wal: wal.end,
            wal_headroom: self.wal_headroom,
            // The number of saves stands for a place in the WAL.
            standbys: self.standby.as_ref().map(|standby| Standbys {
                end_of_wal: Lsn(self.watermarks.len() as u64),
                replicated: Lsn(standby.saves as u64),
            }),
            deleted,
        }
    }

    /// What a fetch gets while an operator has the lock.
    pub(crate) fn fetch_nothing(&self, now: Time) -> Found {
        Found {
            next_due: self.next_due(now),
            ..Found::default()
        }
    }

    pub(crate) fn fetch(&mut self, epoch: u32, fetch: &Fetch, now: Time) -> Result<Found, Fault> {
        let mut found = self.fetch_nothing(now);
        let mut bytes = 0;
        for id in self.choose(fetch, now) {
            if bytes >= fetch.bytes {
                break;
            }
            let Some(row) = self.rows.get(&id) else {
                found.missing.push(id);
                continue;
            };
            self.check_epoch(epoch)?;
            self.sending.insert(id);
            bytes += row.letter.record.tuple.bytes().len();
            let letter = Letter {
                due: match row.due_at {
                    None => Due::Never,
                    Some(at) if at <= now => Due::Now,
                    Some(_) => Due::Later,
                },
                ..row.letter.clone()
            };
            let replayed = Replayed {
                letter: id,
                edits: row.edits,
            };
            found.letters.push((letter, row.event, replayed));
        }
        Ok(found)
    }

    fn choose(&self, fetch: &Fetch, now: Time) -> BTreeSet<LetterId> {
        let mut due = BTreeSet::new();
        for (&id, row) in &self.rows {
            let route = &row.letter.route;
            let destination = route.traits().and_then(|traits| traits.destination);
            let home = fetch
                .homes
                .iter()
                .find(|home| Some(home.destination) == destination);
            let is_wanted = fetch
                .scope
                .includes(home.map_or(route.sink(), |home| home.sink))
                || row.letter.request == Some(Request::Discard);
            if let Some(at) = row.due_at.filter(|&at| at <= now)
                && is_wanted
                && !fetch.busy.contains(&id)
            {
                due.insert((at, id));
            }
        }
        let due = due.into_iter().take(fetch.due).map(|(_, id)| id);
        due.chain(fetch.released.iter().copied()).collect()
    }

    /// Writes a save of a leader with this config, and returns the ids of its new letters.
    pub(crate) fn save(
        &mut self,
        save: &Save,
        config: &Config,
        wal: &Wal,
        now: Time,
    ) -> Vec<LetterId> {
        assert!(
            save.progress.watermark >= self.progress.watermark,
            "the watermark has gone back"
        );
        self.progress = save.progress.clone();
        self.watermarks.push(save.progress.watermark.lsn);
        self.sending = save.sending.iter().copied().collect();
        self.has_spooled |= !save.spooled.is_empty();
        self.spool.save(save, config, wal);
        self.scheduled.save(&save.schedule, wal);
        for (revision, change) in &save.changes {
            self.apply(*revision, change, now);
        }
        let ids = save
            .letters
            .iter()
            .map(|letter| self.insert(letter, config, wal, now))
            .collect();
        for finished in &save.finished {
            let event = wal.event_at(finished.record.position);
            let is_spooled =
                finished.has_other_routes && self.spool.events().any(|other| other == event);
            let is_scheduled = self.scheduled.is_partly_settled(event);
            if !is_spooled && !is_scheduled && self.rows.values().all(|row| row.event != event) {
                self.marked.insert(event);
            }
        }
        ids
    }

    fn apply(&mut self, revision: Revision, change: &Change, now: Time) {
        let Some(row) = self.rows.get_mut(&revision.id) else {
            return;
        };
        // A request that was made in the meantime stays.
        let is_unchanged = row.letter.revision == revision;
        match change {
            Change::Remove => {
                self.rows.remove(&revision.id);
            }
            Change::Queue => {
                row.state = LetterState::Held;
                if is_unchanged {
                    row.letter.request = None;
                    row.due_at = None;
                }
            }
            Change::ReachRoutes(routes) => row.letter.other_routes.extend_from_slice(routes),
            Change::Fail(verdict) => {
                row.state = verdict.state;
                row.letter.attempts = verdict.attempts;
                row.letter.holds = verdict.holds;
                if is_unchanged {
                    row.letter.request = None;
                    row.due_at = retry_at(verdict, now);
                }
            }
        }
    }

    fn insert(&mut self, new: &NewLetter, config: &Config, wal: &Wal, now: Time) -> LetterId {
        self.last_id += 1;
        let number = wal.event_at(new.record.position);
        let event = &wal.events[number];
        let stands_for = event.stands_for(config, &new.route, &new.other_routes);
        let letter = Letter {
            revision: Revision {
                id: self.last_id,
                number: 0,
            },
            holds: new.verdict.holds,
            request: None,
            due: Due::Never,
            attempts: new.verdict.attempts,
            route: new.route.clone(),
            other_routes: new.other_routes.clone(),
            record: new.record.clone(),
        };
        let row = Row {
            letter,
            state: new.verdict.state,
            due_at: retry_at(&new.verdict, now),
            edits: 0,
            event: number,
            is_for_one_route: new.is_for_one_route,
            stands_for,
        };
        self.rows.insert(self.last_id, row);
        self.last_id
    }

    /// Fails if the database would let an event be forgotten that has not arrived.
    pub(crate) fn check_nothing_is_lost(&self, wal: &Wal, audit: &Audit) {
        for (number, event) in wal.events.iter().enumerate() {
            let is_marked = self.marked.contains(&number);
            if !is_marked && !self.progress.is_settled(event.record.position) {
                continue;
            }
            for &target in &event.targets {
                if audit.is_done(number, target) {
                    continue;
                }
                let keeps_it = |row: &Row| row.event == number && row.stands_for.contains(&target);
                assert!(
                    self.rows.values().any(keeps_it)
                        || self.spool.keeps(number, target)
                        || self.scheduled.has(number),
                    "P1: event {number} counts as settled, and {target:?} will never get it"
                );
                assert!(
                    !is_marked,
                    "P1: the row of event {number} is marked before {target:?} has it"
                );
            }
        }
    }
}

fn retry_at(verdict: &Verdict, now: Time) -> Option<Time> {
    verdict.retry_in.map(|pause| now + pause)
}
