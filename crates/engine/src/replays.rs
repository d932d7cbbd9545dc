//! The stored letters that are in memory, and when to fetch more.

use std::time::Duration;

use postrider_event::{Fetch, Letter, LetterId, Revision, RouteId, Scope, Sink, Verdict};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    keys::Keys,
    lanes::Lane,
    limits::{Limits, Time},
    usage::Usage,
};

/// How long to wait for the budget to be half free, before fetching for what room there is.
const FETCH_PATIENCE: Duration = Duration::from_millis(100);

/// A letter that is being sent.
pub(crate) struct Replay {
    pub letter: Letter,
    /// The lane that waits for it.
    pub lane: Option<Lane>,
    /// The sinks of its messages.
    pub sinks: Vec<Sink>,
    pub bytes: usize,
    /// How many of its messages have yet to be confirmed or to fail.
    pub unfinished: usize,
    pub delivered_to: Vec<RouteId>,
    /// What becomes of it, if a message has failed.
    pub verdict: Option<Verdict>,
}

#[derive(Default)]
pub(crate) struct Replays {
    loaded: FxHashMap<LetterId, Replay>,
    /// Letters whose stored row is out of date until the next save.
    changed: FxHashSet<LetterId>,
    bytes: usize,
    /// When the table's next request or retry is due.
    due_at: Option<Time>,
    /// Whether a fetch of less than [`Scope::All`] may have passed over letters that were due.
    has_passed_over: bool,
    last_fetch: Time,
    /// The letters that the fetch under way asks for by id.
    asked_for: Vec<(LetterId, Lane)>,
}

impl Replays {
    pub(crate) fn insert(&mut self, replay: Replay) {
        self.bytes += replay.bytes;
        self.loaded.insert(replay.letter.revision.id, replay);
    }

    pub(crate) fn get(&self, id: LetterId) -> &Replay {
        &self.loaded[&id]
    }

    pub(crate) fn get_mut(&mut self, id: LetterId) -> &mut Replay {
        self.loaded
            .get_mut(&id)
            .expect("a letter stays loaded until its last message is finished")
    }

    pub(crate) fn remove(&mut self, id: LetterId) -> Option<Replay> {
        let replay = self.loaded.remove(&id)?;
        self.bytes -= replay.bytes;
        Some(replay)
    }

    pub(crate) fn loaded_ids(&self) -> Vec<LetterId> {
        self.loaded.keys().copied().collect()
    }

    /// For each loaded letter, the routes that have taken it so far.
    pub(crate) fn take_reached_routes(&mut self) -> Vec<(Revision, Vec<RouteId>)> {
        let take = |replay: &mut Replay| {
            (
                replay.letter.revision,
                std::mem::take(&mut replay.delivered_to),
            )
        };
        self.loaded.values_mut().map(take).collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn change_made(&mut self, id: LetterId) {
        self.changed.insert(id);
    }

    pub(crate) fn change_saved(&mut self, id: LetterId) {
        self.changed.remove(&id);
    }

    /// Whether the engine knows more of this letter than its stored row does.
    pub(crate) fn is_busy(&self, id: LetterId) -> bool {
        self.loaded.contains_key(&id) || self.changed.contains(&id)
    }

    /// Whether no letter is in hand, and none is known to be due.
    pub(crate) fn is_idle(&self, now: Time) -> bool {
        let has_due = self.has_passed_over || self.due_at.is_some_and(|at| at <= now);
        self.loaded.is_empty() && self.changed.is_empty() && !has_due
    }

    pub(crate) fn expect_due(&mut self, at: Time) {
        self.due_at = Some(self.due_at.map_or(at, |known| known.min(at)));
    }

    /// What counts against the budget for letters. Each sink that is down may keep one budget of its own, since
    /// nothing can call its letters back, and they must not stop those of other sinks.
    fn usage(&self, scope: &Scope, limits: &Limits) -> Usage {
        let mut usage = Usage {
            messages: self.loaded.len(),
            bytes: self.bytes,
        };
        if let Scope::Except(down) = scope {
            let mut stranded = Usage::default();
            for replay in self.loaded.values() {
                if replay.sinks.iter().any(|sink| down.contains(sink)) {
                    stranded += Usage::one(replay.bytes);
                }
            }
            if stranded.messages <= limits.loaded_letters() * down.len() {
                usage -= stranded;
            }
        }
        usage
    }

    /// When the next fetch is due, if there is room for one.
    pub(crate) fn fetch_due(&self, scope: &Scope, keys: &Keys, limits: &Limits) -> Option<Time> {
        let used = self.usage(scope, limits);
        let is_full = used.messages >= limits.loaded_letters()
            || used.bytes >= limits.loaded_bytes()
            || self.changed.len() > 2 * limits.loaded_letters();
        if is_full {
            return None;
        }
        let has_work =
            (*scope == Scope::All && self.has_passed_over) || keys.may_have_loadable(scope);
        let wanted = if has_work { Time::ZERO } else { self.due_at? };
        let is_crowded =
            used.messages * 2 > limits.loaded_letters() || used.bytes * 2 > limits.loaded_bytes();
        Some(if is_crowded {
            wanted.max(self.last_fetch + FETCH_PATIENCE)
        } else {
            wanted
        })
    }

    /// The letters to load, if a fetch is due and there may be any.
    pub(crate) fn poll_fetch(
        &mut self,
        scope: Scope,
        keys: &mut Keys,
        limits: &Limits,
        now: Time,
    ) -> Option<Fetch> {
        if self.fetch_due(&scope, keys, limits)? > now {
            return None;
        }
        let used = self.usage(&scope, limits);
        let room = limits.loaded_letters() - used.messages;
        let is_catching_up = scope == Scope::All && self.has_passed_over;
        let is_due = self.due_at.take_if(|at| *at <= now).is_some() || is_catching_up;
        self.has_passed_over = scope != Scope::All && (is_due || self.has_passed_over);
        let for_keys = if is_due { room / 2 } else { room };
        self.asked_for = keys.next_loadable(&scope, for_keys, limits.loaded_per_key(), |id| {
            self.is_busy(id)
        });
        if self.asked_for.is_empty() && !is_due {
            return None;
        }
        self.last_fetch = now;
        Some(Fetch {
            released: self.asked_for.iter().map(|(id, _)| *id).collect(),
            due: if is_due {
                room - self.asked_for.len()
            } else {
                0
            },
            busy: self.loaded.keys().chain(&self.changed).copied().collect(),
            bytes: limits.loaded_bytes() - used.bytes,
            scope,
            homes: Vec::new(),
        })
    }

    /// Ends the fetch under way. Returns the keys of the letters that it found missing.
    pub(crate) fn finish_fetch(&mut self, missing: &[LetterId]) -> Vec<(LetterId, Lane)> {
        let mut asked_for = std::mem::take(&mut self.asked_for);
        asked_for.retain(|(id, _)| missing.contains(id));
        asked_for
    }
}
