//! The messages in memory, from when they are read or fetched until they are settled and saved.
//!
//! ```text
//!  source ─▶ ledger ──▶ keys ──▶ outgoing ─▶ sinks
//!              ▲       ▲   │        ▲          │
//!  store ─▶ replays ───┘   │ letter └── nack ──┤
//!              │           ▼                   │
//!              └──────▶ unsaved ◀── confirm ───┘
//! ```

mod letters;
mod lines;
mod outcomes;

use std::{collections::VecDeque, sync::Arc};

use postrider_event::{Delivered, Dispatch, KeyId, LetterId, Record, Save, Ticket};
use rustc_hash::FxHashSet;
use slab::Slab;

use crate::{
    flight::{Flight, LineId, Origin},
    keys::Keys,
    ledger::Ledger,
    letter_line::LetterLine,
    limits::{Limits, Time},
    notes::{Happening, Note, Notes},
    outgoing::Outgoing,
    replays::Replays,
    routes::Routes,
    start::{Source, Start},
    unsaved::Unsaved,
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
            outgoing: Outgoing::new(start.limits.first_of_burst()),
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
                let event = Delivered {
                    record: record.clone(),
                    has_other_routes: true,
                };
                self.unsaved.add_delivered(event, self.now);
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
