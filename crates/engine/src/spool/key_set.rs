//! Remembers which lanes a line has, in bounded memory.
//!
//! The first few thousand are remembered exactly. The rest go into a Bloom filter, which never misses a lane,
//! and with two million of them takes about four in a million others for members too.

use postrider_event::LineNumber;
use rustc_hash::FxHashMap;

use crate::lanes::Lane;

/// With the default window, that makes a filter 8 MiB.
const FILTER_WORDS_PER_EXACT_KEY: usize = 64;
const BITS_PER_LANE: u64 = 8;

#[derive(Default)]
struct Filter {
    /// Empty while no line uses it.
    words: Vec<u64>,
    users: usize,
}

impl Filter {
    /// The line's number salts the hash, so that a lane which one line mistakes gets past the next.
    fn bits(words: usize, line: LineNumber, lane: Lane) -> impl Iterator<Item = (usize, u64)> {
        let hash = lane.salted_hash(line);
        let step = (hash >> 64) as u64 | 1;
        (0..BITS_PER_LANE).map(move |round| {
            let bit = (hash as u64).wrapping_add(step.wrapping_mul(round));
            ((bit >> 6) as usize % words, 1 << (bit & 63))
        })
    }
}

/// The filters that all lines share. They are two, so that a line that is sorted anew gets a clean one.
pub(crate) struct Filters {
    exact_keys: usize,
    filters: [Filter; 2],
}

impl Filters {
    pub(super) fn new(exact_keys: usize) -> Self {
        Self {
            exact_keys,
            filters: Default::default(),
        }
    }

    fn join(&mut self) -> usize {
        let index = usize::from(self.filters[1].users < self.filters[0].users);
        let filter = &mut self.filters[index];
        if filter.users == 0 {
            filter.words = vec![0; self.exact_keys * FILTER_WORDS_PER_EXACT_KEY];
        }
        filter.users += 1;
        index
    }

    fn leave(&mut self, index: usize) {
        let filter = &mut self.filters[index];
        filter.users -= 1;
        if filter.users == 0 {
            filter.words = Vec::new();
        }
    }
}

/// The lanes that there was no room to remember exactly.
struct Overflow {
    filter: usize,
    last_chunk: u64,
}

#[derive(Default)]
pub(crate) struct KeySet {
    /// The last chunk that has each lane.
    exact: FxHashMap<Lane, u64>,
    /// The first chunk that was not loaded when `exact` was last cleared of older ones.
    pruned_at: u64,
    overflow: Option<Overflow>,
}

impl KeySet {
    pub(super) fn insert(
        &mut self,
        line: LineNumber,
        lane: Lane,
        chunk: u64,
        filters: &mut Filters,
    ) {
        if self.exact.len() < filters.exact_keys || self.exact.contains_key(&lane) {
            self.exact.insert(lane, chunk);
            return;
        }
        let overflow = self.overflow.get_or_insert_with(|| Overflow {
            filter: filters.join(),
            last_chunk: chunk,
        });
        overflow.last_chunk = chunk;
        let words = &mut filters.filters[overflow.filter].words;
        for (word, bit) in Filter::bits(words.len(), line, lane) {
            words[word] |= bit;
        }
    }

    /// Whether a chunk from `next_chunk` on may have the lane.
    pub(super) fn may_contain(
        &self,
        line: LineNumber,
        lane: Lane,
        next_chunk: u64,
        filters: &Filters,
    ) -> bool {
        let is_in_filter = |overflow: &Overflow| {
            let words = &filters.filters[overflow.filter].words;
            Filter::bits(words.len(), line, lane).all(|(word, bit)| words[word] & bit != 0)
        };
        self.exact
            .get(&lane)
            .is_some_and(|&last| last >= next_chunk)
            || self.overflow.as_ref().is_some_and(is_in_filter)
    }

    pub(super) fn is_exact(&self) -> bool {
        self.overflow.is_none()
    }

    /// Makes room, now that the chunks before `next_chunk` are loaded.
    pub(super) fn forget_before(&mut self, next_chunk: u64, filters: &mut Filters) {
        if let Some(overflow) = self.overflow.take_if(|rest| rest.last_chunk < next_chunk) {
            filters.leave(overflow.filter);
        }
        // Going through all lanes pays only once a good many chunks are gone.
        if (next_chunk - self.pruned_at) as usize * 256 >= self.exact.len() {
            self.exact.retain(|_, last| *last >= next_chunk);
            self.pruned_at = next_chunk;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::Limits;

    #[test]
    fn of_a_million_lanes_none_is_missed_and_few_others_are_mistaken() {
        let mut filters = Filters::new(Limits::default().exact_keys());
        let mut set = KeySet::default();
        for key in 0..1_000_000 {
            set.insert(1, Lane::numbered(key), key / 64, &mut filters);
        }
        let members = |keys: std::ops::Range<u64>| {
            keys.filter(|&key| set.may_contain(1, Lane::numbered(key), 0, &filters))
                .count()
        };
        assert_eq!(members(0..1_000_000), 1_000_000);
        assert!(members(1_000_000..2_000_000) < 3);
    }

    #[test]
    fn a_lane_is_forgotten_with_its_last_chunk_and_a_filter_with_its_last_line() {
        let mut filters = Filters::new(1);
        let mut set = KeySet::default();
        for (key, chunk) in [(1, 0), (2, 1), (1, 2)] {
            set.insert(1, Lane::numbered(key), chunk, &mut filters);
        }
        let mut members_from = |chunk| {
            set.forget_before(chunk, &mut filters);
            [1, 2].map(|key| set.may_contain(1, Lane::numbered(key), chunk, &filters))
        };
        assert_eq!(
            [1, 2, 3].map(&mut members_from),
            [[true, true], [true, false], [false, false]]
        );
        assert!(filters.filters.iter().all(|filter| filter.words.is_empty()));
    }
}
