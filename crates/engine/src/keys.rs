//! Every key that has something under way, with indexes by what each waits for.

use std::{collections::BTreeSet, ops::Bound};

use postrider_event::{Hold, LetterId, LineNumber, Scope};
use rustc_hash::FxHashMap;

use crate::{
    flight::LineId,
    key::{Key, KeyState},
    lanes::{Lane, Lanes},
    letter_line::{LetterLine, WaitsFor},
};

#[derive(Default)]
pub(crate) struct Keys {
    all: FxHashMap<LineId, Key>,
    /// Those that may have a letter to load.
    loadable: BTreeSet<Lane>,
    /// Those that have a letter which waits for a release.
    unreleased: BTreeSet<Lane>,
    /// The last of those that [`Self::next_unreleased`] gave.
    last_listed: Option<Lane>,
    letters: usize,
}

impl Keys {
    pub(crate) fn new(holds: &[Hold], lanes: &Lanes) -> Self {
        let mut keys = Self::default();
        for hold in holds {
            let waits_for = if hold.blocked {
                WaitsFor::Release
            } else {
                WaitsFor::ItsTurn
            };
            let lane = lanes.of_stored(hold.id, hold.key, &hold.route);
            keys.change_letters(lane, |letters| letters.push(Some(hold.id), waits_for));
        }
        keys
    }

    pub(crate) fn get(&self, line: LineId) -> Option<&Key> {
        self.all.get(&line)
    }

    /// A key that is not known yet is idle.
    pub(crate) fn get_mut(&mut self, line: LineId) -> &mut Key {
        self.all.entry(line).or_default()
    }

    pub(crate) fn forget_if_unused(&mut self, line: LineId) {
        if self.get(line).is_some_and(Key::is_unused) {
            self.all.remove(&line);
        }
    }

    pub(crate) fn state(&self, lane: Lane) -> KeyState {
        self.get(LineId::Main(lane))
            .map(Key::state)
            .unwrap_or_default()
    }

    pub(crate) fn last_origin(&self, lane: Lane) -> Option<LineNumber> {
        self.get(LineId::Main(lane))?.last_origin
    }

    /// It is not kept for a lane that has nothing under way.
    pub(crate) fn set_last_origin(&mut self, lane: Lane, origin: Option<LineNumber>) {
        if let Some(key) = self.all.get_mut(&LineId::Main(lane)) {
            key.last_origin = origin;
        }
    }

    /// How many messages wait in the lane's own line.
    pub(crate) fn waiting_in(&self, lane: Lane) -> usize {
        self.get(LineId::Main(lane))
            .map_or(0, |key| key.waiting.len())
    }

    /// How many stored letters hold keys.
    pub(crate) fn letter_count(&self) -> usize {
        self.letters
    }

    pub(crate) fn letters(&self, key: Lane) -> Option<&LetterLine> {
        self.get(LineId::Main(key))?.letters()
    }

    /// Whether the lane's events wait for letters from before a change of routes.
    pub(crate) fn is_behind_old_letters(&self, lane: Lane, lanes: &Lanes) -> bool {
        let awaited = lanes.awaited_by(lane);
        awaited.is_some_and(|old| self.letters(old).is_some())
    }

    /// The one way to change a key's stored letters, which keeps the indexes true.
    pub(crate) fn change_letters<T>(
        &mut self,
        id: Lane,
        change: impl FnOnce(&mut LetterLine) -> T,
    ) -> T {
        let key = self.all.entry(LineId::Main(id)).or_default();
        self.letters -= key.letters().map_or(0, LetterLine::len);
        let outcome = key.change_letters(change);
        let letters = key.letters();
        self.letters += letters.map_or(0, LetterLine::len);
        if letters.and_then(LetterLine::first) == Some(WaitsFor::ItsTurn) {
            self.loadable.insert(id);
        }
        if letters.is_some_and(LetterLine::has_unreleased) {
            self.unreleased.insert(id);
        } else {
            self.unreleased.remove(&id);
        }
        self.forget_if_unused(LineId::Main(id));
        outcome
    }

    pub(crate) fn may_have_loadable(&self, scope: &Scope) -> bool {
        // Lanes are sorted by their sinks, so one lane of each sink is enough to look at.
        let mut next = self.loadable.first();
        while let Some(lane) = next {
            if scope.includes(lane.sink) {
                return true;
            }
            let later = (Bound::Excluded(Lane::last_of(lane.sink)), Bound::Unbounded);
            next = self.loadable.range(later).next();
        }
        false
    }

    /// Up to `limit` letters whose turn has come, and at most `per_key` of one key.
    pub(crate) fn next_loadable(
        &mut self,
        scope: &Scope,
        limit: usize,
        per_key: usize,
        is_busy: impl Fn(LetterId) -> bool,
    ) -> Vec<(LetterId, Lane)> {
        let mut found = Vec::new();
        let mut exhausted = Vec::new();
        for &key in self
            .loadable
            .iter()
            .filter(|lane| scope.includes(lane.sink))
        {
            let before = found.len();
            if before >= limit {
                break;
            }
            let ids = self
                .letters(key)
                .into_iter()
                .flat_map(|letters| letters.to_load(per_key));
            let free = ids.take_while(|&id| !is_busy(id)).take(limit - before);
            found.extend(free.map(|id| (id, key)));
            if found.len() == before {
                exhausted.push(key);
            }
        }
        for key in exhausted {
            self.loadable.remove(&key);
        }
        found
    }

    /// For up to `limit` keys, the first letter that waits for a release. Each call goes on from the last.
    pub(crate) fn next_unreleased(&mut self, limit: usize) -> Vec<(LetterId, Lane)> {
        let from = self.last_listed.map_or(Bound::Unbounded, Bound::Excluded);
        let keys: Vec<Lane> = self
            .unreleased
            .range((from, Bound::Unbounded))
            .take(limit)
            .copied()
            .collect();
        self.last_listed = keys.last().copied().filter(|_| keys.len() == limit);
        let with_letter = |key| Some((self.letters(key)?.first_unreleased()?, key));
        keys.into_iter().filter_map(with_letter).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_held_key_is_listed_in_turn() {
        let hold = |id| Hold {
            id,
            key: postrider_event::KeyId(id as u64),
            route: "a".into(),
            is_for_one_route: true,
            blocked: true,
            rerouted_past: None,
        };
        let lanes = Lanes::new(crate::samples::routes(&["a"], |_, _| true), &[]);
        let mut keys = Keys::new(&[hold(1), hold(2), hold(3)], &lanes);
        let mut next = || {
            keys.next_unreleased(2)
                .into_iter()
                .map(|(id, _)| id)
                .collect::<Vec<_>>()
        };
        assert_eq!([next(), next(), next()], [vec![1, 2], vec![3], vec![1, 2]]);
    }
}
