//! Which messages wait for each other.
//!
//! Routes that may reach the same queue form a group. A *lane* is one key within one group.
//!
//! A lane never spans brokers. After a change of routes, though, a key's letters may be owed to another broker
//! than the one on which they hold it. Those *old letters* get a lane to themselves, and the key's later
//! events wait for that lane on each broker that the letters may go to.

use postrider_event::{Hold, KeyId, LetterId, RouteId, RoutePolicy, Sink};
use rustc_hash::{FxHashMap, FxHashSet};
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

/// The group of a lane of old letters, which no route has.
const OLD_LETTERS: Group = Group(u32::MAX);

impl Lane {
    /// No lane of the sink sorts after this one.
    pub(crate) fn last_of(sink: Sink) -> Self {
        Self {
            sink,
            key: KeyId(u64::MAX),
            group: Some(OLD_LETTERS),
        }
    }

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
    /// The lane of each old letter.
    old_letters: FxHashMap<LetterId, Lane>,
    /// For a key on one broker, the lane of old letters that it waits for.
    awaited: FxHashMap<KeyId, Lane>,
}

impl Lanes {
    pub(crate) fn new(routes: Routes, holds: &[Hold]) -> Self {
        let mut lanes = Self {
            routes,
            undivided: FxHashSet::default(),
            old_letters: FxHashMap::default(),
            awaited: FxHashMap::default(),
        };
        lanes.set_old_letters_apart(holds);
        for hold in holds {
            let today = lanes.routes.successor(&hold.route);
            let stored_in = lanes.stored_sink(&hold.route);
            let is_clear =
                hold.is_for_one_route && today.is_some_and(|route| route.sink == stored_in);
            if !is_clear && !lanes.old_letters.contains_key(&hold.id) {
                lanes.undivided.insert(hold.key);
            }
        }
        lanes
    }

    /// The sink in which a letter of this route holds its key, and which the key's hash is that of.
    fn stored_sink(&self, route: &RouteId) -> Sink {
        let unmatched = &self.routes.unmatched;
        let of_unmatched = (*route == unmatched.id).then_some(unmatched.sink);
        self.routes.sink(route).or(of_unmatched).unwrap_or_default()
    }

    /// The sinks to which today's routes might send a letter from before they changed.
    fn reach(&self, route: &RouteId, others: &[RouteId]) -> Vec<Sink> {
        let protocol = self.stored_sink(route).protocol;
        let served = self.routes.served(route, others);
        let routes = self.routes.configured.iter();
        let open =
            routes.filter(|route| route.sink.protocol == protocol && !served.contains(route));
        open.map(|route| route.sink).collect()
    }

    fn set_old_letters_apart(&mut self, holds: &[Hold]) {
        // Many letters have the same routes.
        let mut reaches = FxHashMap::default();
        let mut by_key: FxHashMap<KeyId, Vec<&Hold>> = FxHashMap::default();
        for hold in holds {
            let Some(others) = &hold.rerouted_past else {
                continue;
            };
            let reach = reaches.entry((&hold.route, &hold.rerouted_past));
            reach.or_insert_with(|| self.reach(&hold.route, others));
            by_key
                .entry(self.key_in(Sink::AMQP, hold))
                .or_default()
                .push(hold);
        }
        let reach_of = |hold: &Hold| reaches[&(&hold.route, &hold.rerouted_past)].clone();
        for holds in by_key.into_values() {
            let may_stray = |hold: &&Hold| {
                let own = self.stored_sink(&hold.route);
                reach_of(hold).iter().any(|&sink| sink != own)
            };
            if !holds.iter().any(may_stray) {
                continue;
            }
            let first = holds[0];
            let today = self.routes.successor(&first.route);
            let sink = today.map_or_else(|| self.stored_sink(&first.route), |route| route.sink);
            let lane = Lane {
                sink,
                key: self.key_in(sink, first),
                group: Some(OLD_LETTERS),
            };
            for hold in holds {
                self.old_letters.insert(hold.id, lane);
                for sink in reach_of(hold) {
                    self.awaited.insert(self.key_in(sink, hold), lane);
                }
            }
        }
    }

    /// The id that a letter's key has on this sink's broker.
    fn key_in(&self, sink: Sink, hold: &Hold) -> KeyId {
        let stored_on = self.stored_sink(&hold.route).broker;
        hold.key.moved(stored_on, sink.broker)
    }

    /// The lane of old letters that this lane's events must stay behind, for as long as it has any.
    pub(crate) fn awaited_by(&self, lane: Lane) -> Option<Lane> {
        if self.awaited.is_empty() {
            return None;
        }
        self.awaited.get(&lane.key).copied()
    }

    /// The lanes that may stay behind this one, if it has old letters.
    pub(crate) fn behind(&self, lane: Lane) -> impl Iterator<Item = Lane> {
        let has_old_letters = lane.group == Some(OLD_LETTERS);
        let routes = self
            .routes
            .configured
            .iter()
            .take_while(move |_| has_old_letters);
        routes.map(move |route| self.of(lane.key.moved(lane.sink.broker, route.sink.broker), route))
    }

    pub(crate) fn of(&self, key: KeyId, route: &RoutePolicy) -> Lane {
        let is_undivided = !self.undivided.is_empty() && self.undivided.contains(&key);
        Lane {
            sink: route.sink,
            key,
            group: (!is_undivided).then(|| self.routes.group_of(route)),
        }
    }

    /// The lane of a letter that holds this key, and was stored for this route.
    pub(crate) fn of_stored(&self, id: LetterId, key: KeyId, route: &RouteId) -> Lane {
        if let Some(&lane) = self.old_letters.get(&id) {
            return lane;
        }
        let today = self.routes.successor(route);
        let lane = self.of(key, today.unwrap_or(&self.routes.unmatched));
        Lane {
            sink: self.stored_sink(route),
            ..lane
        }
    }
}

#[cfg(test)]
impl Lane {
    pub(crate) fn numbered(key: u64) -> Self {
        Self {
            sink: Sink::AMQP,
            key: KeyId(key),
            group: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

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
            rerouted_past: None,
        };
        let holds = [hold(1, Some("a")), hold(2, None), hold(3, Some("gone"))];
        let lanes = Lanes::new(routes, &holds);
        let is_shared = |key| lanes.of(KeyId(key), &a) == lanes.of(KeyId(key), &b);
        assert_eq!([0, 1, 2, 3].map(is_shared), [false, false, true, true]);
    }

    /// Which of these brokers wait for a letter that the route to "old" stored, after `others` had its event.
    fn waiting_brokers(others: Option<&[&str]>, brokers: &[&str]) -> Vec<bool> {
        let route_to = |name: &str| samples::twins_on(&[name]).configured[0].clone();
        let key_on = |route: &RoutePolicy| KeyId::of(route.sink, b"order", b"42");
        let ids = |names: &[&str]| names.iter().map(|name| route_to(name).id.clone()).collect();
        let hold = Hold {
            id: 1,
            key: key_on(&route_to("old")),
            route: route_to("old").id.clone(),
            is_for_one_route: true,
            blocked: true,
            rerouted_past: others.map(ids),
        };
        let lanes = Lanes::new(samples::twins_on(brokers), std::slice::from_ref(&hold));
        let held = lanes.of_stored(hold.id, hold.key, &hold.route);
        let waits = |route: &Arc<RoutePolicy>| {
            let lane = lanes.of(key_on(route), route);
            let is_behind = lanes.behind(held).any(|other| other == lane);
            lane == held || lanes.awaited_by(lane) == Some(held) && is_behind
        };
        lanes.routes.configured.iter().map(waits).collect()
    }

    #[test]
    fn a_letter_holds_its_key_on_another_broker_only_if_changed_routes_may_send_it_there() {
        assert_eq!(waiting_brokers(None, &["old", "new"]), [true, false]);
        assert_eq!(waiting_brokers(Some(&[]), &["new"]), [true]);
        assert_eq!(waiting_brokers(Some(&[]), &["old", "new"]), [true, true]);
        assert_eq!(
            waiting_brokers(Some(&["new"]), &["old", "new"]),
            [true, false]
        );
    }
}
