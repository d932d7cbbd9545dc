//! Stored letters on their way out: releases, retries, and operators' requests.
//!
//! They have a budget of their own, so a window full of events that wait for them can't stop them.

use std::{collections::VecDeque, time::Duration};

use postrider_event::{
    Change, Dispatch, Failure, Fetch, KeyId, Letter, LetterId, Request, Revision, RouteId, Ticket,
    Verdict,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Core, Flight, Owner, Time, ledger::message_bytes, verdict};

/// How long to wait for the budget to be half free, before fetching for what room there is.
const FETCH_PATIENCE: Duration = Duration::from_millis(100);

/// How many held keys have their letter looked for at a time.
const LOOKED_FOR: usize = 1000;

/// The letters of one key go one at a time. Those that hold it are a queue apart from those that don't.
type QueueKey = (KeyId, bool);

struct Replay {
    letter: Letter,
    queue: Option<QueueKey>,
    bytes: usize,
    unsent: VecDeque<Dispatch>,
    delivered_to: Vec<RouteId>,
    failed: Option<Verdict>,
}

#[derive(Default)]
pub(super) struct Replays {
    open: FxHashMap<LetterId, Replay>,
    queues: FxHashMap<QueueKey, VecDeque<LetterId>>,
    /// Letters whose stored row is out of date until the next save.
    changed: FxHashSet<LetterId>,
    bytes: usize,
    /// When the next request or retry is due.
    due_at: Option<Time>,
    last_fetch: Time,
    /// The released letters of the fetch that is under way.
    asked_for: Vec<(LetterId, KeyId)>,
    /// While a sink takes nothing, no letter is loaded to be sent, so that operators can still change it.
    is_paused: bool,
    /// Whether letters that were due have been passed over since.
    has_postponed: bool,
}

impl Replays {
    pub(super) fn is_idle(&self) -> bool {
        self.open.is_empty() && self.changed.is_empty()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn change_saved(&mut self, id: LetterId) {
        self.changed.remove(&id);
    }

    pub(super) fn sending(&self) -> Vec<LetterId> {
        self.open.keys().copied().collect()
    }

    fn is_busy(&self, id: LetterId) -> bool {
        self.open.contains_key(&id) || self.changed.contains(&id)
    }
}

impl Core {
    fn replay_budget(&self) -> (usize, usize) {
        (
            (self.limits.window_events / 4).max(1),
            (self.limits.window_bytes / 2).max(1),
        )
    }

    fn replay_room(&self) -> (usize, usize) {
        let (letters, bytes) = self.replay_budget();
        (
            letters.saturating_sub(self.replays.open.len()),
            bytes.saturating_sub(self.replays.bytes),
        )
    }

    /// Takes note of when the table's next request or retry is due.
    pub(crate) fn handle_due(&mut self, at: Time) {
        self.replays.due_at = Some(self.replays.due_at.map_or(at, |known| known.min(at)));
    }

    /// Takes note of whether every sink takes messages.
    pub(crate) fn handle_sinks(&mut self, all_up: bool) {
        self.replays.is_paused = !all_up;
        if all_up && std::mem::take(&mut self.replays.has_postponed) {
            self.handle_due(Time::ZERO);
        }
    }

    /// Some of the letters that keys wait for. Nothing else would show that someone has deleted one by SQL.
    pub(crate) fn poll_awaited(&mut self) -> Vec<(LetterId, KeyId)> {
        self.holds.next_blocked(LOOKED_FOR)
    }

    /// Lets keys go on whose letters someone has deleted from the table.
    pub(crate) fn handle_deleted(&mut self, letters: impl Iterator<Item = (LetterId, KeyId)>) {
        for (id, lane) in letters {
            if !self.replays.is_busy(id) && self.holds.contains(lane, id) {
                self.holds.remove(lane, id);
                self.record_change(Revision { id, number: 0 }, Some(lane), Change::Remove);
            }
        }
    }

    /// Whether a request or retry is due, and may not have been fetched yet.
    pub(crate) fn has_due(&self, now: Time) -> bool {
        self.replays.has_postponed || self.replays.due_at.is_some_and(|at| at <= now)
    }

    pub(super) fn fetch_due(&self) -> Option<Time> {
        let ((letters, bytes), budget) = (self.replay_room(), self.replay_budget());
        if self.stopping || letters == 0 || bytes == 0 || self.replays.changed.len() > 2 * budget.0
        {
            return None;
        }
        let wanted = if self.holds.has_released() && !self.replays.is_paused {
            Time::ZERO
        } else {
            self.replays.due_at?
        };
        let crowded = letters < budget.0 / 2 || bytes < budget.1 / 2;
        Some(if crowded {
            wanted.max(self.replays.last_fetch + FETCH_PATIENCE)
        } else {
            wanted
        })
    }

    /// The letters to load. No save may run between this and [`Self::handle_fetched`].
    pub(crate) fn poll_fetch(&mut self, now: Time) -> Option<Fetch> {
        self.fetch_due().filter(|&due| due <= now)?;
        let (room, bytes) = self.replay_room();
        let replays = &mut self.replays;
        let is_due = replays.due_at.take_if(|at| *at <= now).is_some();
        let for_released = match (replays.is_paused, is_due) {
            (true, _) => 0,
            (false, true) => room / 2,
            (false, false) => room,
        };
        replays.asked_for = self
            .holds
            .next_released(for_released, |id| replays.is_busy(id));
        if replays.asked_for.is_empty() && !is_due {
            return None;
        }
        replays.last_fetch = now;
        replays.has_postponed |= replays.is_paused;
        Some(Fetch {
            released: replays.asked_for.iter().map(|(id, _)| *id).collect(),
            due: if is_due {
                room - replays.asked_for.len()
            } else {
                0
            },
            busy: replays
                .open
                .keys()
                .chain(&replays.changed)
                .copied()
                .collect(),
            bytes,
            only_discards: replays.is_paused,
        })
    }

    /// Takes loaded letters, oldest first, each with what today's routes make of it. `missing` are
    /// those that someone has deleted from the table.
    pub(crate) fn handle_fetched(
        &mut self,
        letters: Vec<(Letter, Vec<Dispatch>)>,
        missing: &[LetterId],
        now: Time,
    ) {
        let asked_for = std::mem::take(&mut self.replays.asked_for);
        self.handle_deleted(asked_for.into_iter().filter(|(id, _)| missing.contains(id)));
        for (mut letter, dispatches) in letters {
            if matches!(letter.request, Request::Send | Request::Discard) {
                // There may be more where this came from.
                self.handle_due(now);
            }
            if !self.replays.is_busy(letter.revision.id) {
                letter.holds = letter
                    .holds
                    .filter(|&lane| self.holds.contains(lane, letter.revision.id));
                self.consider(letter, dispatches);
            }
        }
        self.reopen_lanes();
    }

    fn consider(&mut self, letter: Letter, dispatches: Vec<Dispatch>) {
        let id = letter.revision.id;
        let queue = match (letter.request, letter.holds) {
            (Request::Discard, lane) => {
                lane.inspect(|&lane| self.holds.remove(lane, id));
                return self.record_change(letter.revision, lane, Change::Remove);
            }
            (Request::Later, Some(lane)) => return self.holds.set_blocked(lane, id, true),
            (Request::Later | Request::None, None) => return,
            (Request::Send, None) => dispatches
                .first()
                .and_then(|dispatch| dispatch.lane)
                .map(|lane| (lane, false)),
            (request @ (Request::Send | Request::None), Some(lane)) => {
                if request == Request::Send {
                    self.holds.set_blocked(lane, id, false);
                }
                if !self.holds.take(lane, id) {
                    if request == Request::Send {
                        self.record_change(letter.revision, Some(lane), Change::Queue);
                    }
                    return;
                }
                Some((lane, true))
            }
        };
        let bytes = letter.record.tuple.bytes().len() + message_bytes(&letter.record, &dispatches);
        self.replays.bytes += bytes;
        let replay = Replay {
            letter,
            queue,
            bytes,
            unsent: dispatches.into(),
            delivered_to: Vec::new(),
            failed: None,
        };
        self.replays.open.insert(id, replay);
        let ahead = queue.map_or(0, |key| {
            let queue = self.replays.queues.entry(key).or_default();
            queue.push_back(id);
            queue.len() - 1
        });
        if ahead == 0 {
            self.send_next(id);
        }
    }

    fn record_change(&mut self, revision: Revision, lane: Option<KeyId>, change: Change) {
        lane.inspect(|&lane| self.holds.change_made(lane));
        self.replays.changed.insert(revision.id);
        self.unsaved.add_change(revision, lane, change);
    }

    fn replay(&mut self, id: LetterId) -> &mut Replay {
        self.replays
            .open
            .get_mut(&id)
            .expect("a replay stays open until its last message is answered")
    }

    /// Sends the letter's next message. If it has none, finishes it and goes on with the next letter.
    fn send_next(&mut self, first: LetterId) {
        let mut current = Some(first);
        while let Some(id) = current {
            match self.replay(id).unsent.pop_front() {
                None => current = self.finish(id),
                Some(dispatch) => match &dispatch.message {
                    Err(failure) => self.note_failure(id, failure.clone(), &dispatch),
                    Ok(_) => {
                        let sink = dispatch.route.sink;
                        let ticket = Ticket(self.flights.insert(Flight {
                            owner: Owner::Letter(id),
                            dispatch,
                            refusals: 0,
                        }));
                        return self.outgoing.push(ticket, sink);
                    }
                },
            }
        }
    }

    fn note_failure(&mut self, id: LetterId, failure: Failure, dispatch: &Dispatch) {
        let limits = self.limits;
        let replay = self.replay(id);
        if replay
            .failed
            .as_ref()
            .is_none_or(|known| known.holds.is_none())
        {
            replay.failed = Some(verdict::after_failure(
                failure,
                &dispatch.route,
                replay.letter.attempts,
                replay.letter.holds,
                &limits,
            ));
        }
    }

    pub(super) fn replay_answered(
        &mut self,
        ticket: Ticket,
        id: LetterId,
        failure: Option<Failure>,
    ) {
        let dispatch = self.flights.remove(ticket.0).dispatch;
        match failure {
            None => self.replay(id).delivered_to.push(dispatch.route.id.clone()),
            Some(failure) => self.note_failure(id, failure, &dispatch),
        }
        self.send_next(id);
    }

    fn close(&mut self, id: LetterId) -> Replay {
        let replay = self
            .replays
            .open
            .remove(&id)
            .expect("queued letters are open");
        self.replays.bytes -= replay.bytes;
        replay
    }

    /// Records how a letter's replay ended. Returns the next letter of its key.
    fn finish(&mut self, id: LetterId) -> Option<LetterId> {
        let Replay {
            letter,
            queue,
            delivered_to,
            failed,
            ..
        } = self.close(id);
        let still_holds = failed
            .as_ref()
            .is_some_and(|verdict| verdict.holds.is_some());
        match letter.holds {
            Some(lane) if still_holds => self.holds.set_blocked(lane, id, true),
            Some(lane) => self.holds.remove(lane, id),
            None => {}
        }
        if failed.is_none()
            && self.reports_finished
            && !self.ledger.is_partly_settled(letter.record.position)
        {
            self.unsaved.add_finished(letter.record);
        }
        self.record_change(
            letter.revision,
            letter.holds,
            failed.map_or(Change::Remove, |verdict| {
                Change::Fail(verdict, delivered_to)
            }),
        );

        let key = queue?;
        let mut rest = self.replays.queues.remove(&key)?;
        rest.pop_front();
        if still_holds {
            // They stay held in the table, behind this one.
            rest.into_iter()
                .for_each(|follower| drop(self.close(follower)));
            return None;
        }
        let next = *rest.front()?;
        self.replays.queues.insert(key, rest);
        Some(next)
    }
}
