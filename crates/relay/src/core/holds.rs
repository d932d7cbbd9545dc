//! For each held key, the chain of dead letters that it waits for. Only ids are kept in memory.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Bound,
};

use postrider_event::{Hold, KeyId, LetterId, LetterState, Verdict};
use rustc_hash::FxHashMap;

use super::Limits;

/// Stands in for a letter's id until its save returns one. It sorts last, as the letter does.
const UNSAVED: LetterId = LetterId::MAX;

struct Link {
    id: LetterId,
    /// Whether it waits for an operator or a retry, and not only for the links before it.
    blocked: bool,
}

#[derive(Default)]
struct Chain {
    links: VecDeque<Link>,
    /// How many links at the front are being replayed.
    taken: usize,
    blocked: usize,
    /// Until these are saved, a crash would bring the chain back as it was.
    unsaved_changes: usize,
}

/// What a key's new events may do.
pub(super) enum Gate {
    /// Go on.
    Open,
    /// Wait: its last few letters are on their way. Parking more would keep the chain alive for ever.
    Draining,
    /// Join the chain.
    Closed,
}

pub(super) struct Holds {
    chains: FxHashMap<KeyId, Chain>,
    /// Lanes that may have a letter whose turn has come.
    released: BTreeSet<KeyId>,
    /// Lanes that may wait for an operator or a retry.
    blocked: BTreeSet<KeyId>,
    /// The last of those that [`Self::next_blocked`] gave.
    last_listed: Bound<KeyId>,
    letters: usize,
    max_held: usize,
    /// How many letters of one lane are loaded at a time, and may be waited for.
    stride: usize,
}

impl Holds {
    pub(super) fn new(limits: &Limits, stored: &[Hold]) -> Self {
        let (max_held, stride) = (limits.max_held, (limits.window_events / 16).max(2));
        let mut holds = Self {
            chains: FxHashMap::default(),
            released: BTreeSet::new(),
            blocked: BTreeSet::new(),
            last_listed: Bound::Unbounded,
            letters: 0,
            max_held,
            stride,
        };
        for hold in stored {
            holds.append(
                hold.lane,
                Link {
                    id: hold.id,
                    blocked: hold.blocked,
                },
            );
            holds.released.insert(hold.lane);
        }
        holds
    }

    fn append(&mut self, lane: KeyId, link: Link) {
        let chain = self.chains.entry(lane).or_default();
        chain.blocked += usize::from(link.blocked);
        if link.blocked {
            self.blocked.insert(lane);
        }
        chain.links.push_back(link);
        self.letters += 1;
    }

    fn chain(&mut self, lane: KeyId) -> &mut Chain {
        self.chains
            .get_mut(&lane)
            .expect("a chain lasts until its last change is saved")
    }

    pub(super) fn gate(&self, lane: KeyId) -> Gate {
        match self.chains.get(&lane) {
            None => Gate::Open,
            Some(chain) if chain.blocked == 0 && chain.links.len() <= self.stride => Gate::Draining,
            Some(_) => Gate::Closed,
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.letters >= self.max_held
    }

    pub(super) fn has_released(&self) -> bool {
        !self.released.is_empty()
    }

    pub(super) fn park(&mut self, verdict: &Verdict) {
        if let Some(lane) = verdict.holds {
            self.append(
                lane,
                Link {
                    id: UNSAVED,
                    blocked: verdict.state != LetterState::Held,
                },
            );
        }
    }

    pub(super) fn parked_saved(&mut self, lane: KeyId, id: LetterId) {
        let chain = self.chain(lane);
        let place = chain.links.partition_point(|link| link.id != UNSAVED);
        chain.links[place].id = id;
        if !chain.links[0].blocked {
            self.released.insert(lane);
        }
    }

    fn place(&self, lane: KeyId, id: LetterId) -> Option<usize> {
        self.chains
            .get(&lane)?
            .links
            .binary_search_by_key(&id, |link| link.id)
            .ok()
    }

    pub(super) fn contains(&self, lane: KeyId, id: LetterId) -> bool {
        self.place(lane, id).is_some()
    }

    pub(super) fn set_blocked(&mut self, lane: KeyId, id: LetterId, blocked: bool) {
        let Some(place) = self.place(lane, id) else {
            return;
        };
        let chain = self.chain(lane);
        chain.blocked += usize::from(blocked);
        chain.blocked -= usize::from(std::mem::replace(&mut chain.links[place].blocked, blocked));
        if blocked {
            chain.taken = chain.taken.min(place);
            self.blocked.insert(lane);
        }
        self.released.insert(lane);
    }

    /// Takes a letter to be replayed, if it is the next in its chain.
    pub(super) fn take(&mut self, lane: KeyId, id: LetterId) -> bool {
        let chain = self.chain(lane);
        let is_next = chain
            .links
            .get(chain.taken)
            .is_some_and(|link| link.id == id && !link.blocked);
        chain.taken += usize::from(is_next);
        is_next
    }

    pub(super) fn remove(&mut self, lane: KeyId, id: LetterId) {
        let Some(place) = self.place(lane, id) else {
            return;
        };
        let chain = self.chain(lane);
        chain.blocked -= usize::from(chain.links.remove(place).is_some_and(|link| link.blocked));
        chain.taken -= usize::from(place < chain.taken);
        self.letters -= 1;
        self.released.insert(lane);
    }

    pub(super) fn change_made(&mut self, lane: KeyId) {
        self.chain(lane).unsaved_changes += 1;
    }

    pub(super) fn change_saved(&mut self, lane: KeyId) {
        let chain = self.chain(lane);
        chain.unsaved_changes -= 1;
        if chain.unsaved_changes == 0 && chain.links.is_empty() {
            self.chains.remove(&lane);
            self.blocked.remove(&lane);
        } else {
            self.released.insert(lane);
        }
    }

    /// For up to `limit` lanes, the first stored letter that the lane waits for. Each call goes on from the last.
    pub(super) fn next_blocked(&mut self, limit: usize) -> Vec<(LetterId, KeyId)> {
        let lanes: Vec<KeyId> = self
            .blocked
            .range((self.last_listed, Bound::Unbounded))
            .take(limit)
            .copied()
            .collect();
        self.last_listed = match lanes.last() {
            Some(&last) if lanes.len() == limit => Bound::Excluded(last),
            _ => Bound::Unbounded,
        };
        let first_blocked = |lane: KeyId| {
            let link = self
                .chains
                .get(&lane)?
                .links
                .iter()
                .find(|link| link.blocked)?;
            (link.id != UNSAVED).then_some((link.id, lane))
        };
        lanes.into_iter().filter_map(first_blocked).collect()
    }

    /// Up to `limit` letters whose turn has come, each with its lane.
    pub(super) fn next_released(
        &mut self,
        limit: usize,
        is_busy: impl Fn(LetterId) -> bool,
    ) -> Vec<(LetterId, KeyId)> {
        let (mut letters, mut exhausted) = (Vec::new(), Vec::new());
        for &lane in &self.released {
            let before = letters.len();
            if before >= limit {
                break;
            }
            if let Some(chain) = self
                .chains
                .get(&lane)
                .filter(|chain| chain.taken <= self.stride / 2)
            {
                let ready = chain
                    .links
                    .range(chain.taken..)
                    .take_while(|link| !link.blocked && link.id != UNSAVED && !is_busy(link.id));
                letters.extend(
                    ready
                        .take((self.stride - chain.taken).min(limit - before))
                        .map(|link| (link.id, lane)),
                );
            }
            if letters.len() == before {
                exhausted.push(lane);
            }
        }
        for lane in exhausted {
            self.released.remove(&lane);
        }
        letters
    }
}
