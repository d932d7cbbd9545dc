//! The messages in memory, from when they are read or fetched until they are settled and saved.
//!
//! ```text
//!  source ─▶ ledger ──▶ keys ──▶ outgoing ─▶ sinks
//!              ▲       ▲   │        ▲          │
//!  store ─▶ replays ───┘   │ letter └── nack ──┤
//!              │           ▼                   │
//!              └──────▶ unsaved ◀── confirm ───┘
//! ```

use std::{collections::VecDeque, sync::Arc};

use postrider_event::{
    Change, Discipline, Dispatch, Failure, Fetch, KeyId, Letter, LetterId, LetterState, NewLetter,
    Outcome, Publish, Reason, Record, Revision, Save, Sink, Ticket, Unroutable, Verdict,
};
use rustc_hash::FxHashSet;
use slab::Slab;

use crate::{
    Happening, Limits, Note, Routes, Source, Start, Time,
    flight::{Flight, LineId, Origin},
    key::{Candidate, Key, Step},
    keys::Keys,
    ledger::{self, Ledger},
    letter_line::{LetterLine, WaitsFor},
    notes::Notes,
    outgoing::Outgoing,
    replays::{Replay, Replays, Scope},
    requests::{self, Intent},
    unsaved::Unsaved,
    verdict,
};

/// A message that the broker has confirmed.
#[derive(Clone, Copy, Debug)]
pub struct Confirmed {
    /// Its route's place in the config.
    pub route: usize,
    /// The size of its body.
    pub bytes: usize,
    /// When its event committed, unless it is a replay.
    pub committed_at: Option<i64>,
}

pub(crate) struct Window {
    pub now: Time,
    limits: Limits,
    source: Source,
    routes: Routes,
    lists_delivered: bool,
    flights: Slab<Flight>,
    pub ledger: Ledger,
    pub keys: Keys,
    /// Live [`Discipline::Fifo`] messages wait here, and not with their keys.
    fifo_line: VecDeque<Ticket>,
    /// Keys whose next message waits for letters to leave: their own, or any at `max_held`.
    awaiting_letters: FxHashSet<KeyId>,
    waiting: usize,
    pub replays: Replays,
    pub outgoing: Outgoing,
    pub unsaved: Unsaved,
    pub notes: Notes,
}

/// Taking messages in, and what there is to know of them.
impl Window {
    pub(crate) fn new(mut start: Start) -> Self {
        start.routes.translate(&mut start.progress);
        if start.source == Source::Scan {
            start.limits.max_held = 0;
        }
        Self {
            now: Time::ZERO,
            limits: start.limits,
            source: start.source,
            routes: start.routes,
            lists_delivered: start.lists_delivered,
            flights: Slab::new(),
            ledger: Ledger::new(start.progress),
            keys: Keys::new(&start.holds),
            fifo_line: VecDeque::new(),
            awaiting_letters: FxHashSet::default(),
            waiting: 0,
            replays: Replays::default(),
            outgoing: Outgoing::default(),
            unsaved: Unsaved::default(),
            notes: Notes::new(start.keeps_notes),
        }
    }

    pub(crate) fn has_room(&self) -> bool {
        self.ledger.messages() + self.unsaved.letters() < self.limits.window_events
            && self.ledger.bytes() + self.unsaved.bytes() < self.limits.window_bytes
    }

    pub(crate) fn bytes(&self) -> usize {
        self.ledger.bytes() + self.unsaved.bytes() + self.replays.bytes()
    }

    /// How many messages wait for an earlier one.
    pub(crate) fn waiting(&self) -> usize {
        self.waiting
    }

    /// Whether every event that was read is settled, and no letter is ready to be sent.
    pub(crate) fn is_idle(&self) -> bool {
        self.flights.is_empty() && self.replays.is_idle(self.now) && !self.keys.may_have_loadable()
    }

    pub(crate) fn is_all_saved(&self) -> bool {
        self.unsaved.is_all_saved(self.ledger.version())
    }

    fn can_hold_more(&self) -> bool {
        self.keys.letter_count() < self.limits.max_held
    }

    pub(crate) fn is_at_max_held(&self) -> bool {
        !self.can_hold_more() && !self.awaiting_letters.is_empty()
    }

    /// Takes an event that was not settled before, and empties `dispatches`.
    pub(crate) fn add_event(&mut self, record: &Arc<Record>, dispatches: &mut Vec<Dispatch>) {
        let opened = self.ledger.open(record, dispatches);
        let happening = if opened.is_some() {
            Happening::Read
        } else {
            Happening::AlreadySettled
        };
        self.note_event(happening, record, None);
        let Some(opened) = opened else {
            // The routes that it was still waiting for have left the config.
            if self.lists_delivered {
                self.unsaved.add_delivered(record.clone(), self.now);
            }
            return;
        };
        let sequence = (self.source != Source::Scan).then_some(opened.sequence);
        // Failures go last, so that they don't hold the same event's other messages.
        dispatches.sort_by_key(|dispatch| dispatch.message.is_err());
        for dispatch in dispatches.drain(..) {
            let origin = Origin::Live {
                entry: opened.entry,
                sequence,
            };
            let flight = Flight {
                origin,
                line: dispatch.key.map(LineId::Main),
                dispatch,
                nacks: 0,
            };
            let ticket = Ticket(self.flights.insert(flight));
            self.line_up(ticket);
        }
    }

    pub(crate) fn note_event(
        &mut self,
        happening: Happening,
        record: &Arc<Record>,
        letter: Option<LetterId>,
    ) {
        self.notes.add(|| Note {
            happening,
            record: record.clone(),
            route: None,
            letter,
        });
    }

    fn note(&mut self, happening: Happening, ticket: Ticket) {
        self.notes.add(|| {
            let flight = &self.flights[ticket.0];
            let (record, letter) = match flight.origin {
                Origin::Live { entry, .. } => (self.ledger.record(entry), None),
                Origin::Replay(id) => (&self.replays.get(id).letter.record, Some(id)),
            };
            Note {
                happening,
                record: record.clone(),
                route: Some(flight.dispatch.route.clone()),
                letter,
            }
        });
    }
}

/// Moving messages through their keys' lines.
impl Window {
    /// Puts a message at the back of its line, unless it can leave at once.
    fn line_up(&mut self, ticket: Ticket) {
        let flight = &self.flights[ticket.0];
        let line = flight.line;
        let is_fifo = flight.discipline() == Discipline::Fifo;
        let is_first = match line {
            _ if is_fifo => self.fifo_line.is_empty(),
            Some(line) => self.keys.get(line).is_none_or(|key| key.waiting.is_empty()),
            None => true,
        };
        if is_first && self.try_to_leave(ticket) {
            return;
        }
        self.waiting += 1;
        match line {
            Some(line) if !is_fifo => self.keys.get_mut(line).waiting.push_back(ticket),
            _ => self.fifo_line.push_back(ticket),
        }
        let state = line.and_then(|line| self.keys.get(line)).map(Key::state);
        self.note(Happening::Waits(state.unwrap_or_default()), ticket);
    }

    fn step(&self, ticket: Ticket) -> Step {
        let flight = &self.flights[ticket.0];
        let candidate = Candidate {
            is_awaited_letter: matches!(
                (flight.origin, flight.line),
                (Origin::Replay(_), Some(LineId::Main(_)))
            ),
            discipline: flight.discipline(),
            has_failed: flight.dispatch.message.is_err(),
        };
        match flight.line.and_then(|line| self.keys.get(line)) {
            Some(key) => key.step(candidate, self.limits.loaded_per_key()),
            None => candidate.unhindered(),
        }
    }

    /// Sends, fails or stores the message at the front of a line. Returns false if it must wait.
    fn try_to_leave(&mut self, ticket: Ticket) -> bool {
        let flight = &self.flights[ticket.0];
        let key = flight.dispatch.key;
        let verdict = match (self.step(ticket), &flight.dispatch.message, key) {
            (Step::Send, ..) => {
                if let Some(line) = flight.line {
                    self.keys.get_mut(line).sent(flight.discipline());
                }
                self.outgoing
                    .push(ticket, flight.dispatch.route.discipline());
                return true;
            }
            (Step::AwaitAnswer, ..) => return false,
            (Step::AwaitLetters, _, Some(key)) => {
                self.awaiting_letters.insert(key);
                return false;
            }
            (Step::Store, _, Some(key)) => verdict::behind_letters(key),
            (Step::Fail, Err(failure), _) => self.verdict(flight, failure.clone()),
            (step, ..) => unreachable!("{step:?} does not fit this message"),
        };
        if let (Origin::Live { .. }, Some(key)) = (flight.origin, verdict.holds)
            && !self.can_hold_more()
        {
            self.awaiting_letters.insert(key);
            return false;
        }
        self.finish(ticket, Some(verdict));
        true
    }

    fn verdict(&self, flight: &Flight, failure: Failure) -> Verdict {
        let (earlier_attempts, key) = match flight.origin {
            Origin::Live { .. } => (0, flight.dispatch.key.filter(|_| self.limits.max_held > 0)),
            Origin::Replay(id) => {
                let letter = &self.replays.get(id).letter;
                (letter.attempts, letter.holds)
            }
        };
        verdict::after_failure(
            failure,
            &flight.dispatch.route,
            earlier_attempts,
            key,
            &self.limits,
        )
    }

    /// Lets messages leave a line until one must wait: first its letters' messages, and then its own.
    fn advance(&mut self, line: LineId) {
        if let LineId::Main(key) = line {
            while let Some(ticket) = self.next_replay_message(key) {
                self.try_to_leave(ticket);
            }
        }
        while let Some(&ticket) = self.keys.get(line).and_then(|key| key.waiting.front())
            && self.try_to_leave(ticket)
        {
            self.keys.get_mut(line).waiting.pop_front();
            self.waiting -= 1;
        }
        self.keys.forget_if_unused(line);
    }

    /// Takes the next message of the key's loaded letters, unless it must wait.
    fn next_replay_message(&mut self, key: KeyId) -> Option<Ticket> {
        let &ticket = self.keys.letters(key)?.messages.front()?;
        if self.step(ticket) == Step::AwaitAnswer {
            return None;
        }
        self.keys
            .change_letters(key, |letters| letters.messages.pop_front())
    }

    fn advance_fifo_line(&mut self) {
        while let Some(&ticket) = self.fifo_line.front()
            && self.try_to_leave(ticket)
        {
            self.fifo_line.pop_front();
            self.waiting -= 1;
        }
    }

    /// Looks again at the messages that waited for letters to leave.
    fn advance_after_letters(&mut self) {
        for key in std::mem::take(&mut self.awaiting_letters) {
            self.advance(LineId::Main(key));
        }
        self.advance_fifo_line();
    }
}

/// Sending messages, and taking their outcomes.
impl Window {
    /// The next message to publish, and its sink.
    pub(crate) fn poll_publish(&mut self) -> Option<(Sink, Publish)> {
        let room = self
            .limits
            .repeatable()
            .saturating_sub(self.unsaved.repeatable());
        let ticket = self
            .outgoing
            .pop(self.now, room, self.unsaved.last_durable())?;
        self.note(Happening::Sent, ticket);
        let Flight {
            origin, dispatch, ..
        } = &self.flights[ticket.0];
        let publish = Publish {
            ticket,
            message: dispatch.message.clone().expect("a failure is never sent"),
            sequence: match origin {
                Origin::Live { sequence, .. } => *sequence,
                Origin::Replay(_) => None,
            },
            has_key_to_itself: dispatch.key.is_some()
                && dispatch.route.discipline() == Discipline::OneAtATime,
        };
        Some((dispatch.route.sink, publish))
    }

    pub(crate) fn sink_of(&self, ticket: Ticket) -> Sink {
        self.flights[ticket.0].dispatch.route.sink
    }

    pub(crate) fn take_outcome(&mut self, ticket: Ticket, outcome: Outcome) -> Option<Confirmed> {
        let flight = &mut self.flights[ticket.0];
        let route = &flight.dispatch.route;
        let message = flight
            .dispatch
            .message
            .as_ref()
            .expect("a failure is never sent");
        self.outgoing.answered(route.discipline());
        if outcome == Outcome::Nacked {
            self.outgoing
                .refused
                .push(ticket, message, flight.nacks, self.now);
            flight.nacks += 1;
            self.note(Happening::Nacked, ticket);
            return None;
        }
        if flight.nacks > 0 {
            self.outgoing.refused.resolved(self.now);
        }
        let line = flight.line;
        let discipline = flight.discipline();
        if let Some(line) = line {
            self.keys.get_mut(line).answered();
        }
        let mut confirmed = None;
        match outcome {
            Outcome::Failed(failure)
                if failure.reason == Reason::Unroutable && route.unroutable == Unroutable::Drop =>
            {
                self.succeed(ticket, Happening::Dropped);
            }
            Outcome::Failed(failure) => self.take_failure(ticket, failure),
            Outcome::Confirmed | Outcome::Nacked => {
                let committed_at = match flight.origin {
                    Origin::Live { entry, .. } => Some(self.ledger.record(entry).committed_at),
                    Origin::Replay(_) => None,
                };
                confirmed = Some(Confirmed {
                    route: route.index,
                    bytes: message.body.len(),
                    committed_at,
                });
                self.succeed(ticket, Happening::Confirmed);
            }
        }
        if let Some(line) = line {
            self.advance(line);
        }
        if discipline == Discipline::Fifo {
            self.advance_fifo_line();
        }
        confirmed
    }

    fn succeed(&mut self, ticket: Ticket, happening: Happening) {
        self.note(happening, ticket);
        let discipline = self.flights[ticket.0].dispatch.route.discipline();
        self.unsaved.add_confirmed(discipline, self.now);
        self.finish(ticket, None);
    }

    /// A live message that has failed goes back to its place in line, and is stored from there like any other.
    fn take_failure(&mut self, ticket: Ticket, failure: Failure) {
        let flight = &self.flights[ticket.0];
        let Origin::Live { entry, .. } = flight.origin else {
            let verdict = self.verdict(flight, failure);
            return self.finish(ticket, Some(verdict));
        };
        let own_line = flight
            .line
            .filter(|_| flight.discipline() != Discipline::Fifo);
        self.flights[ticket.0].dispatch.message = Err(failure);
        let Some(line) = own_line else {
            return self.line_up(ticket);
        };
        // It goes behind its own event's other messages, which it must not hold.
        let comes_first = |other: &Ticket| match self.flights[other.0].origin {
            Origin::Live { entry: other, .. } => other <= entry,
            Origin::Replay(_) => true,
        };
        let waiting = &mut self.keys.get_mut(line).waiting;
        waiting.insert(waiting.partition_point(comes_first), ticket);
        self.waiting += 1;
    }

    /// Ends a message's flight. It has a verdict unless it was delivered.
    fn finish(&mut self, ticket: Ticket, verdict: Option<Verdict>) {
        if let Some(verdict) = &verdict {
            self.note(
                Happening::Stored(verdict.state, verdict.failure.reason),
                ticket,
            );
        }
        let Flight {
            origin, dispatch, ..
        } = self.flights.remove(ticket.0);
        match origin {
            Origin::Live { entry, .. } => self.settle(entry, &dispatch, verdict),
            Origin::Replay(id) => self.finish_replay_message(id, &dispatch, verdict),
        }
    }

    fn settle(&mut self, entry: ledger::EntryId, dispatch: &Dispatch, verdict: Option<Verdict>) {
        let route = &dispatch.route;
        if let Some(verdict) = verdict {
            if route.discipline() == Discipline::Fifo {
                // If a crash undid this letter, the message might be sent after all, behind a higher number.
                self.outgoing.hold_fifo_until(self.unsaved.next_number());
            }
            if let Some(key) = verdict.holds {
                let waits_for = if verdict.state == LetterState::Held {
                    WaitsFor::ItsTurn
                } else {
                    WaitsFor::Release
                };
                self.keys
                    .change_letters(key, |letters| letters.push(None, waits_for));
            }
            let letter = NewLetter {
                record: self.ledger.record(entry).clone(),
                route: route.id.clone(),
                other_routes: self.ledger.other_routes(entry, &route.id),
                verdict,
            };
            self.unsaved.add_letter(letter, self.now);
        }
        if let Some(record) = self.ledger.settle(entry, &route.id)
            && self.lists_delivered
        {
            self.unsaved.add_delivered(record, self.now);
        }
    }
}

/// Stored letters on their way out.
impl Window {
    pub(crate) fn fetch_due(&self, scope: Scope) -> Option<Time> {
        self.replays.fetch_due(scope, &self.keys, &self.limits)
    }

    pub(crate) fn poll_fetch(&mut self, scope: Scope) -> Option<Fetch> {
        self.replays
            .poll_fetch(scope, &mut self.keys, &self.limits, self.now)
    }

    /// Takes fetched letters, oldest first, each with all that today's routes make of its event.
    pub(crate) fn add_letters(
        &mut self,
        letters: Vec<(Letter, Vec<Dispatch>)>,
        missing: &[LetterId],
    ) {
        let deleted = self.replays.finish_fetch(missing);
        self.forget_deleted(deleted);
        let mut keys_with_messages = Vec::new();
        for (mut letter, dispatches) in letters {
            // The fetch has listed the letter as being sent. If it is not, the next save corrects that.
            self.unsaved.touch(self.now);
            let intent = requests::intent(&letter);
            if matches!(intent, Intent::Release | Intent::Discard) {
                // The fetch may have had no room for more that are due.
                self.replays.expect_due(self.now);
            }
            let id = letter.revision.id;
            if self.replays.is_busy(id) {
                continue;
            }
            letter.holds = letter.holds.filter(|&key| self.is_awaited(id, key));
            if self.should_send(&letter, intent) {
                keys_with_messages.extend(letter.holds);
                self.load(letter, dispatches);
            }
        }
        for key in keys_with_messages {
            self.advance(LineId::Main(key));
        }
        self.advance_after_letters();
    }

    fn is_awaited(&self, id: LetterId, key: KeyId) -> bool {
        self.keys
            .letters(key)
            .is_some_and(|letters| letters.contains(id))
    }

    /// Does all with a fetched letter but send it.
    fn should_send(&mut self, letter: &Letter, intent: Intent) -> bool {
        let id = letter.revision.id;
        match (intent, letter.holds) {
            (Intent::Discard, key) => {
                self.note_event(Happening::Discarded, &letter.record, Some(id));
                self.record_change(letter.revision, key, Change::Remove);
                false
            }
            (Intent::Release, None) => true,
            (Intent::Postpone | Intent::FollowOn, None) => false,
            (Intent::Postpone, Some(key)) => {
                self.keys
                    .change_letters(key, |letters| letters.set_waits_for(id, WaitsFor::Release));
                false
            }
            (Intent::FollowOn, Some(key)) => self
                .keys
                .change_letters(key, |letters| letters.try_load(id)),
            (Intent::Release, Some(key)) => {
                let is_next = self.keys.change_letters(key, |letters| {
                    letters.set_waits_for(id, WaitsFor::ItsTurn);
                    letters.try_load(id)
                });
                if !is_next {
                    self.note_event(Happening::Queued, &letter.record, Some(id));
                    self.record_change(letter.revision, Some(key), Change::Queue);
                }
                is_next
            }
        }
    }

    fn load(&mut self, letter: Letter, dispatches: Vec<Dispatch>) {
        let id = letter.revision.id;
        let holds = letter.holds;
        let dispatches = self
            .routes
            .still_owed(&letter.route, &letter.other_routes, dispatches);
        self.note_event(Happening::Loaded, &letter.record, Some(id));
        self.replays.insert(Replay {
            bytes: ledger::size(&letter.record, &dispatches),
            unfinished: dispatches.len(),
            letter,
            delivered_to: Vec::new(),
            verdict: None,
        });
        for dispatch in dispatches {
            let line = holds.map(LineId::Main).or(dispatch.key.map(LineId::Late));
            let ticket = Ticket(self.flights.insert(Flight {
                origin: Origin::Replay(id),
                line,
                dispatch,
                nacks: 0,
            }));
            match holds {
                Some(key) => self
                    .keys
                    .change_letters(key, |letters| letters.messages.push_back(ticket)),
                None => self.line_up(ticket),
            }
        }
    }

    fn finish_replay_message(
        &mut self,
        id: LetterId,
        dispatch: &Dispatch,
        verdict: Option<Verdict>,
    ) {
        let replay = self.replays.get_mut(id);
        // Of several failures, one that holds the key counts.
        let already_holds = replay
            .verdict
            .as_ref()
            .is_some_and(|known| known.holds.is_some());
        match verdict {
            None => replay.delivered_to.push(dispatch.route.id.clone()),
            Some(_) if already_holds => {}
            Some(verdict) => replay.verdict = Some(verdict),
        }
        replay.unfinished -= 1;
        if replay.unfinished == 0
            && let Some(replay) = self.replays.remove(id)
        {
            self.finish_replay(replay);
        }
    }

    fn finish_replay(
        &mut self,
        Replay {
            letter,
            delivered_to,
            verdict,
            ..
        }: Replay,
    ) {
        let change = match verdict {
            Some(verdict) => Change::Fail(verdict, delivered_to),
            None => {
                if self.lists_delivered && !self.ledger.is_partly_settled(letter.record.position) {
                    self.unsaved.add_delivered(letter.record, self.now);
                }
                Change::Remove
            }
        };
        self.record_change(letter.revision, letter.holds, change);
    }

    /// Changes a stored letter with the next save, and at once in the line of the `key` that it holds.
    fn record_change(&mut self, revision: Revision, key: Option<KeyId>, change: Change) {
        let id = revision.id;
        if let Some(key) = key {
            let unsent = self.keys.change_letters(key, |letters| {
                letters.change_made();
                match &change {
                    Change::Fail(Verdict { holds: Some(_), .. }, _) => {
                        letters.set_waits_for(id, WaitsFor::Release);
                        return std::mem::take(&mut letters.messages);
                    }
                    Change::Fail(..) | Change::Remove => letters.remove(id),
                    Change::Queue => {}
                }
                VecDeque::new()
            });
            // The letters behind one that has failed again stay in the table.
            for ticket in unsent {
                if let Origin::Replay(follower) = self.flights.remove(ticket.0).origin {
                    self.replays.remove(follower);
                }
            }
        }
        self.replays.change_made(id);
        self.unsaved.add_change(revision, key, change, self.now);
    }

    /// Lets keys go on whose letters someone has deleted from the table.
    pub(crate) fn forget_deleted(&mut self, letters: Vec<(LetterId, KeyId)>) {
        for (id, key) in letters {
            if !self.replays.is_busy(id) && self.is_awaited(id, key) {
                self.record_change(Revision { id, number: 0 }, Some(key), Change::Remove);
            }
        }
    }
}

/// Saving.
impl Window {
    pub(crate) fn save_due(&self) -> Option<Time> {
        self.unsaved.due(&self.limits, self.ledger.version())
    }

    pub(crate) fn poll_save(&mut self) -> Option<Save> {
        if self.save_due()? > self.now {
            return None;
        }
        let save = self
            .unsaved
            .start(self.ledger.progress(), self.ledger.version(), self.now);
        Some(Save {
            sending: self.replays.loaded_ids(),
            ..save
        })
    }

    /// Takes note that the save is durable, with the ids of its new letters.
    pub(crate) fn saved(&mut self, ids: &[LetterId]) {
        let summary = self.unsaved.finish();
        assert_eq!(
            ids.len(),
            summary.new_letters.len(),
            "each new letter gets an id"
        );
        for (key, &id) in summary.new_letters.into_iter().zip(ids) {
            if let Some(key) = key {
                self.keys
                    .change_letters(key, |letters| letters.set_saved_id(id));
            }
        }
        for (id, key) in summary.changed {
            self.replays.change_saved(id);
            if let Some(key) = key {
                self.keys.change_letters(key, LetterLine::change_saved);
            }
        }
        self.advance_after_letters();
    }
}
