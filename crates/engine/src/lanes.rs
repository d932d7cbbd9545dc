//! Which messages wait for each other.
//!
//! Routes that may reach the same queue form a group. A *lane* is one key within one group.

use postrider_event::{Hold, KeyId, RouteId, RoutePolicy, Sink};
use rustc_hash::FxHashSet;
use xxhash_rust::xxh3::xxh3_128;

use crate::routes::{Group, Routes};

/// The messages that keep their order among each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane {
    pub(crate) sink: Sink,
    pub(crate) key: KeyId,
    /// None where the key has one lane for all the routes of its sink.
    group: Option<Group>,
}

impl Lane {
    pub(crate) fn salted_hash(self, salt: u64) -> u128 {
        let group = self.group.map_or(u64::MAX, |group| group.0.into());
        xxh3_128(
            [self.key.0, group, salt]
                .map(u64::to_le_bytes)
                .as_flattened(),
        )
    }
}

/// The lanes of one term.
pub(crate) struct Lanes {
    pub routes: Routes,
    /// Keys with a letter from an earlier term that may stand for routes of several groups. Each has
    /// one lane for all of them, or the other groups would not wait for the letter.
    undivided: FxHashSet<KeyId>,
}

impl Lanes {
    pub(crate) fn new(routes: Routes, holds: &[Hold]) -> Self {
        let is_unclear =
            |hold: &&Hold| !hold.is_for_one_route || routes.successor(&hold.route).is_none();
        let undivided = holds.iter().filter(is_unclear).map(|hold| hold.key);
        Self {
            undivided: undivided.collect(),
            routes,
        }
    }

    pub(crate) fn of(&self, key: KeyId, route: &RoutePolicy) -> Lane {
        let is_undivided = !self.undivided.is_empty() && self.undivided.contains(&key);
        Lane {
            sink: route.sink,
            key,
            group: (!is_undivided).then(|| self.routes.group_of(route)),
        }
    }

    /// The lane of a message that was stored for this route.
    pub(crate) fn of_stored(&self, key: KeyId, route: &RouteId) -> Lane {
        let today = self.routes.successor(route);
        let lane = self.of(key, today.unwrap_or(&self.routes.unmatched));
        Lane {
            // The key's hash is that of the sink in which it was stored.
            sink: self.routes.sink(route).unwrap_or_default(),
            ..lane
        }
    }
}

#[cfg(test)]
impl Lane {
    pub(crate) fn numbered(key: u64) -> Self {
        Self {
            sink: Sink::Amqp,
            key: KeyId(key),
            group: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::samples;

    #[test]
    fn routes_that_are_apart_share_a_lane_only_for_a_key_whose_letter_may_stand_for_both() {
        let routes = samples::routes(&["a", "b"], |_, _| false);
        let [a, b] = [0, 1].map(|index| routes.configured[index].clone());
        let hold = |key, route: Option<&str>| Hold {
            id: 1,
            key: KeyId(key),
            route: route.unwrap_or("a").into(),
            is_for_one_route: route.is_some(),
            blocked: true,
        };
        let holds = [hold(1, Some("a")), hold(2, None), hold(3, Some("gone"))];
        let lanes = Lanes::new(routes, &holds);
        let is_shared = |key| lanes.of(KeyId(key), &a) == lanes.of(KeyId(key), &b);
        assert_eq!([0, 1, 2, 3].map(is_shared), [false, false, true, true]);
    }
}
