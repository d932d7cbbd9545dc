//! The stored letters that one key waits for. Only their ids are in memory.

use std::collections::VecDeque;

use postrider_event::{LetterId, Ticket};

/// Stands in for a letter's id until its save returns one. It sorts last, as the letter does.
const UNSAVED: LetterId = LetterId::MAX;

/// What a stored letter waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitsFor {
    /// Only the letters before it.
    ItsTurn,
    /// An operator, or the time of its next retry.
    Release,
}

#[derive(Debug)]
struct Entry {
    id: LetterId,
    waits_for: WaitsFor,
}

#[derive(Debug, Default)]
pub(crate) struct LetterLine {
    /// In commit order, which is also the order of their ids.
    entries: VecDeque<Entry>,
    /// How many at the front are loaded.
    loaded: usize,
    /// The messages of the loaded letters that are yet to be sent.
    pub messages: VecDeque<Ticket>,
    /// How many entries wait for a release.
    unreleased: usize,
    /// Until these are saved, a crash would bring the line back as it was.
    unsaved_changes: usize,
}

impl LetterLine {
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether the key has nothing left in the store, also after a crash.
    pub(crate) fn is_finished(&self) -> bool {
        self.entries.is_empty() && self.unsaved_changes == 0
    }

    pub(crate) fn first(&self) -> Option<WaitsFor> {
        self.entries.front().map(|entry| entry.waits_for)
    }

    pub(crate) fn has_unreleased(&self) -> bool {
        self.unreleased > 0
    }

    /// The first saved letter that waits for a release.
    pub(crate) fn first_unreleased(&self) -> Option<LetterId> {
        let entry = self
            .entries
            .iter()
            .find(|entry| entry.waits_for == WaitsFor::Release)?;
        (entry.id != UNSAVED).then_some(entry.id)
    }

    /// Adds a letter at the end. It has no id if the next save is to store it.
    pub(crate) fn push(&mut self, id: Option<LetterId>, waits_for: WaitsFor) {
        if waits_for == WaitsFor::Release {
            self.unreleased += 1;
        }
        self.entries.push_back(Entry {
            id: id.unwrap_or(UNSAVED),
            waits_for,
        });
    }

    /// Gives the first letter without an id the one that its save returned.
    pub(crate) fn set_saved_id(&mut self, id: LetterId) {
        let place = self.entries.partition_point(|entry| entry.id != UNSAVED);
        self.entries[place].id = id;
    }

    fn place(&self, id: LetterId) -> Option<usize> {
        self.entries
            .binary_search_by_key(&id, |entry| entry.id)
            .ok()
    }

    pub(crate) fn contains(&self, id: LetterId) -> bool {
        self.place(id).is_some()
    }

    /// A letter that must be released again is no longer loaded, and nor are those behind it.
    pub(crate) fn set_waits_for(&mut self, id: LetterId, waits_for: WaitsFor) {
        let Some(place) = self.place(id) else { return };
        let before = std::mem::replace(&mut self.entries[place].waits_for, waits_for);
        if before == WaitsFor::Release {
            self.unreleased -= 1;
        }
        if waits_for == WaitsFor::Release {
            self.unreleased += 1;
            self.loaded = self.loaded.min(place);
        }
    }

    /// Counts a letter as loaded, if it is the next one and waits only for its turn.
    pub(crate) fn try_load(&mut self, id: LetterId) -> bool {
        let next = self.entries.get(self.loaded);
        let is_next =
            next.is_some_and(|entry| entry.id == id && entry.waits_for == WaitsFor::ItsTurn);
        if is_next {
            self.loaded += 1;
        }
        is_next
    }

    /// The letters to load next, so that at most `per_key` are in memory. There are none until half of
    /// those are gone, so that each fetch gets a good many.
    pub(crate) fn to_load(&self, per_key: usize) -> impl Iterator<Item = LetterId> {
        let room = if self.loaded <= per_key / 2 {
            per_key - self.loaded
        } else {
            0
        };
        self.entries
            .range(self.loaded..)
            .take(room)
            .take_while(|entry| entry.waits_for == WaitsFor::ItsTurn && entry.id != UNSAVED)
            .map(|entry| entry.id)
    }

    pub(crate) fn remove(&mut self, id: LetterId) {
        let Some(place) = self.place(id) else { return };
        if self.entries[place].waits_for == WaitsFor::Release {
            self.unreleased -= 1;
        }
        if place < self.loaded {
            self.loaded -= 1;
        }
        self.entries.remove(place);
    }

    pub(crate) fn change_made(&mut self) {
        self.unsaved_changes += 1;
    }

    pub(crate) fn change_saved(&mut self) {
        self.unsaved_changes -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn line(letters: &[(LetterId, WaitsFor)]) -> LetterLine {
        let mut line = LetterLine::default();
        for &(id, waits_for) in letters {
            line.push(Some(id), waits_for);
        }
        line
    }

    #[test]
    fn letters_are_loaded_in_order_up_to_one_that_needs_a_release() {
        let mut line = line(&[
            (1, WaitsFor::ItsTurn),
            (2, WaitsFor::ItsTurn),
            (3, WaitsFor::Release),
            (4, WaitsFor::ItsTurn),
        ]);
        assert_eq!(line.to_load(10).collect::<Vec<_>>(), [1, 2]);
        assert_eq!(
            [2, 1, 2, 3, 4].map(|id| line.try_load(id)),
            [false, true, true, false, false]
        );
        line.remove(3);
        assert_eq!(line.to_load(10).collect::<Vec<_>>(), [4]);
    }

    #[test]
    fn a_letter_that_fails_again_unloads_those_behind_it() {
        let mut line = line(&[(1, WaitsFor::ItsTurn), (2, WaitsFor::ItsTurn)]);
        assert!(line.try_load(1) && line.try_load(2));
        line.set_waits_for(1, WaitsFor::Release);
        assert_eq!(line.first_unreleased(), Some(1));
        line.set_waits_for(1, WaitsFor::ItsTurn);
        assert_eq!(line.to_load(10).collect::<Vec<_>>(), [1, 2]);
    }

    #[test]
    fn a_letter_is_not_loaded_before_it_is_saved() {
        let mut line = line(&[]);
        line.push(None, WaitsFor::ItsTurn);
        assert_eq!(line.to_load(10).count(), 0);
        line.set_saved_id(7);
        assert_eq!(line.to_load(10).collect::<Vec<_>>(), [7]);
    }
}
