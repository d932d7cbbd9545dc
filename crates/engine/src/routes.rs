//! Today's routes: which of them wait for each other, and which one a stored route has become.
//!
//! Taking a route for another would lose events, while failing to recognise it only repeats some. So
//! every doubt is settled by sending.

use std::sync::Arc;

use postrider_event::{
    Dispatch, Failure, Progress, Protocol, Reason, RouteHome, RouteId, RoutePolicy, RouteTraits,
    Sink, SpooledMessage,
};

/// Routes that wait for each other on a key. It is named after the place of the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Group(pub u32);

/// The routes of today's config.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routes {
    /// In the config's order.
    pub configured: Vec<Arc<RoutePolicy>>,
    /// Stands for the route of an event that has none.
    pub unmatched: Arc<RoutePolicy>,
    /// Each configured route's group.
    groups: Vec<Group>,
}

/// Grouping.
impl Routes {
    /// Two routes of one sink wait for each other if they `may_share` a queue, or if each may share one with
    /// a third. An independent route waits for no other.
    pub fn new(
        configured: Vec<Arc<RoutePolicy>>,
        unmatched: Arc<RoutePolicy>,
        may_share: impl Fn(&RoutePolicy, &RoutePolicy) -> bool,
    ) -> Self {
        let mut groups: Vec<Group> = (0..configured.len() as u32).map(Group).collect();
        for (place, route) in configured.iter().enumerate() {
            for (earlier_place, earlier) in configured[..place].iter().enumerate() {
                let is_apart =
                    route.sink != earlier.sink || route.is_independent || earlier.is_independent;
                let pair = [groups[earlier_place], groups[place]];
                if is_apart || pair[0] == pair[1] || !may_share(earlier, route) {
                    continue;
                }
                for group in groups.iter_mut().filter(|group| pair.contains(group)) {
                    *group = pair[0].min(pair[1]);
                }
            }
        }
        Self {
            configured,
            unmatched,
            groups,
        }
    }

    /// The names of the routes in each group.
    pub fn group_names(&self) -> Vec<Vec<&str>> {
        let mut names = vec![Vec::new(); self.configured.len()];
        for (route, group) in self.configured.iter().zip(&self.groups) {
            names[group.0 as usize].push(&*route.name);
        }
        names.retain(|group| !group.is_empty());
        names
    }

    /// Whether these two wait for each other on a key.
    pub fn are_grouped(&self, a: &RoutePolicy, b: &RoutePolicy) -> bool {
        self.group_of(a) == self.group_of(b)
    }

    /// An event without a route goes with the first one.
    pub(crate) fn group_of(&self, route: &RoutePolicy) -> Group {
        self.groups.get(route.index).copied().unwrap_or(Group(0))
    }

    /// Gives each route its own copy of a failure that concerns it too.
    pub(crate) fn spread_failures(&self, dispatches: &mut Vec<Dispatch>) {
        for place in 0..dispatches.len() {
            if !dispatches[place].is_unrouted() {
                continue;
            }
            let failed = dispatches[place].clone();
            let later = self.configured.iter().skip(failed.route.index + 1);
            for route in later.filter(|route| route.sink == failed.route.sink) {
                dispatches.push(Dispatch {
                    route: route.clone(),
                    ..failed.clone()
                });
            }
        }
    }

    /// Whether one message or one letter can stand for all of these.
    pub(crate) fn are_one(&self, dispatches: &[Dispatch]) -> bool {
        let mut pairs = dispatches.windows(2);
        pairs.all(|pair| self.are_copies(&pair[0], &pair[1]))
    }

    fn are_copies(&self, a: &Dispatch, b: &Dispatch) -> bool {
        a.is_unrouted() && b.is_unrouted() && self.are_grouped(&a.route, &b.route)
    }

    /// Takes out the other copies of this dispatch's failure in its group, since one letter can stand for
    /// them all. Returns their routes.
    pub(crate) fn gather_failures(
        &self,
        first: &Dispatch,
        rest: &mut Vec<Dispatch>,
    ) -> Vec<RouteId> {
        if !first.is_unrouted() {
            return Vec::new();
        }
        let copies = rest.extract_if(.., |other| self.are_copies(first, other));
        copies.map(|copy| copy.route.id.clone()).collect()
    }
}

/// Recognising.
impl Routes {
    fn with_traits(&self, is_wanted: impl Fn(RouteTraits) -> bool) -> Option<&Arc<RoutePolicy>> {
        self.configured
            .iter()
            .find(|route| route.id.traits().is_some_and(&is_wanted))
    }

    /// The route that still makes the very messages that the stored one made.
    fn unchanged(&self, stored: &RouteId) -> Option<&Arc<RoutePolicy>> {
        match stored.traits() {
            Some(then) => self.with_traits(|now| now.messages == then.messages),
            None => self
                .configured
                .iter()
                .find(|route| route.name == stored.name()),
        }
    }

    /// The route with this destination, if no other broker has one too.
    fn only_one_with(&self, destination: u64) -> Option<&Arc<RoutePolicy>> {
        let has_it = |route: &&Arc<RoutePolicy>| {
            route.id.traits().and_then(|traits| traits.destination) == Some(destination)
        };
        let mut routes = self.configured.iter().filter(has_it);
        routes.next().filter(|_| routes.next().is_none())
    }

    /// The route that the stored one has become, if it was at most edited or moved to another broker.
    pub fn successor(&self, stored: &RouteId) -> Option<&Arc<RoutePolicy>> {
        self.unchanged(stored).or_else(|| {
            let then = stored.traits()?;
            let destination = then.destination?;
            self.with_traits(|now| now.sink == then.sink && now.destination == Some(destination))
                .or_else(|| self.only_one_with(destination))
        })
    }

    /// Where stored routes lead that may have moved to another broker.
    pub(crate) fn homes(&self) -> Vec<RouteHome> {
        let home = |route: &Arc<RoutePolicy>| {
            let destination = route.id.traits()?.destination?;
            let sink = self.only_one_with(destination)?.sink;
            Some(RouteHome { destination, sink })
        };
        self.configured.iter().filter_map(home).collect()
    }

    /// The sink that the route had when it was stored.
    pub(crate) fn sink(&self, stored: &RouteId) -> Option<Sink> {
        match stored.traits() {
            Some(traits) => Some(traits.sink),
            None => self.unchanged(stored).map(|route| route.sink),
        }
    }

    /// Today's routes for the `others`, which have the event of a stored message for the route `own`.
    pub(crate) fn served(&self, own: &RouteId, others: &[RouteId]) -> Vec<&Arc<RoutePolicy>> {
        let certainly_own = self.unchanged(own).filter(|_| own.traits().is_some());
        let serving = |other: &RouteId| match self.unchanged(other) {
            Some(route) if other.traits().is_some() => Some(route),
            // A match by name or by destination is a guess, which must not cost the letter its own route.
            _ => self.successor(other).filter(|&route| {
                let has_moved = route.sink.broker != other.sink().broker;
                Some(route) != certainly_own && !(has_moved && Some(route) == self.successor(own))
            }),
        };
        others.iter().filter_map(serving).collect()
    }

    /// Puts today's ids into saved progress. A route that has changed no longer counts as settled.
    pub(crate) fn translate(&self, progress: &mut Progress) {
        for (_, settled) in &mut progress.partly_settled {
            *settled = self.still_settled(settled);
        }
    }

    /// Today's ids of those of these settled routes that have not changed.
    pub(crate) fn still_settled(&self, stored: &[RouteId]) -> Vec<RouteId> {
        let unchanged = stored.iter().filter_map(|stored| self.unchanged(stored));
        unchanged.map(|route| route.id.clone()).collect()
    }

    /// Picks a spooled message's share of `dispatches`. It keeps to its own route as long as that wants the
    /// event, since a route that was added later has had newer events already.
    pub(crate) fn owed_for_spooled(
        &self,
        message: &SpooledMessage,
        dispatches: &[Dispatch],
    ) -> Vec<Dispatch> {
        let of_route = |id: &RouteId| dispatches.iter().find(|dispatch| dispatch.route.id == *id);
        // A route that has left the config must not pass for its twin on another broker, which has the event.
        let is_served = |route: &Arc<RoutePolicy>| {
            route.sink != message.route.sink()
                && self
                    .served(&message.route, &message.other_routes)
                    .contains(&route)
        };
        let own = of_route(&message.route).or_else(|| {
            let successor = self.successor(&message.route)?;
            of_route(&successor.id).filter(|_| !is_served(successor))
        });
        if let Some(own) = own.filter(|_| !message.is_unrouted) {
            return vec![own.clone()];
        }
        let mut owed = self.still_owed(&message.route, &message.other_routes, dispatches.to_vec());
        // A row that can't be read at all has no route and no key, and must still hold those that it had.
        if let [only] = &mut owed[..]
            && only.route == self.unmatched
            && matches!(&only.message, Err(failure) if failure.reason != Reason::NoRoute)
            && let Some(own) = self.successor(&message.route)
        {
            only.route = own.clone();
            let stored_on = message.route.sink().broker;
            only.key = message.key.map(|key| key.moved(stored_on, own.sink.broker));
        }
        owed
    }

    /// Picks a dead letter's share of the messages that today's routes make of its event. `own` is the
    /// route that it failed on. The `others` have the event already, or have letters of their own for it.
    ///
    /// The result is never empty, because a letter with nothing to send would count as delivered.
    pub fn still_owed(
        &self,
        own: &RouteId,
        others: &[RouteId],
        dispatches: Vec<Dispatch>,
    ) -> Vec<Dispatch> {
        let served = self.served(own, others);
        // An event that could not be routed may have one letter for each protocol, which stands for all its routes.
        let protocol_of =
            |route: &RouteId| -> Option<Protocol> { Some(self.sink(route)?.protocol) };
        let mut other_protocols = others.iter().filter_map(protocol_of);
        let only_protocol =
            protocol_of(own).filter(|&protocol| other_protocols.any(|other| other != protocol));

        let is_owed = |Dispatch { route, .. }: &Dispatch| {
            let has_protocol = *route == self.unmatched
                || only_protocol.is_none_or(|protocol| route.sink.protocol == protocol);
            has_protocol && !served.contains(&route)
        };
        let (owed, rest): (Vec<_>, Vec<_>) = dispatches.into_iter().partition(is_owed);
        if !owed.is_empty() {
            return owed;
        }
        let failure = rest.into_iter().find_map(|dispatch| dispatch.message.err());
        let no_route = || Failure::new(Reason::NoRoute, "only routes that already have it match");
        vec![Dispatch {
            route: self.unmatched.clone(),
            key: None,
            message: Err(failure.unwrap_or_else(no_route)),
        }]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn route(name: &str, messages: u64, destination: Option<u64>) -> Arc<RoutePolicy> {
        let sink = Sink::AMQP;
        Arc::new(RoutePolicy {
            name: name.into(),
            id: RouteId::new(
                name,
                RouteTraits {
                    sink,
                    messages,
                    destination,
                },
            ),
            ..RoutePolicy::default()
        })
    }

    /// The names of today's routes that a letter of `own` goes to, when `other` has its event.
    fn owed(own: &RoutePolicy, other: &RoutePolicy, today: &[Arc<RoutePolicy>]) -> Vec<String> {
        let routes = Routes::new(today.to_vec(), route("", 0, None), |_, _| true);
        let dispatch = |route: &Arc<RoutePolicy>| Dispatch {
            route: route.clone(),
            key: None,
            message: Err(Failure::new(Reason::Template, "")),
        };
        let owed = routes.still_owed(
            &own.id,
            std::slice::from_ref(&other.id),
            today.iter().map(dispatch).collect(),
        );
        owed.iter()
            .map(|dispatch| dispatch.route.name.clone())
            .collect()
    }

    #[test]
    fn routes_that_share_a_queue_with_a_third_are_one_group_unless_they_are_independent() {
        let mut routes = crate::samples::routes(&["a", "b", "c", "d"], |_, later| later == "c");
        assert_eq!(routes.group_names(), [&["a", "b", "c"][..], &["d"]]);

        Arc::make_mut(&mut routes.configured[1]).is_independent = true;
        let routes = Routes::new(routes.configured, routes.unmatched, |_, _| true);
        assert_eq!(routes.group_names(), [&["a", "c", "d"][..], &["b"]]);
    }

    #[test]
    fn a_route_is_followed_to_another_broker_unless_that_is_in_doubt() {
        let stored = crate::samples::twins_on(&["old"]).configured[0].id.clone();
        let follow = |brokers: &[&str]| {
            let today = crate::samples::twins_on(brokers);
            today.successor(&stored).map(|route| route.name.clone())
        };
        assert_eq!(follow(&["new"]).as_deref(), Some("new"));
        assert_eq!(follow(&["new", "old"]).as_deref(), Some("old"));
        assert_eq!(follow(&["new", "other"]), None);
    }

    #[test]
    fn what_was_spooled_for_a_removed_route_is_not_repeated_to_its_twin() {
        let [old, new] = [0, 1].map(|index| {
            crate::samples::twins_on(&["old", "new"]).configured[index]
                .id
                .clone()
        });
        let today = crate::samples::twins_on(&["new"]);
        let message = SpooledMessage {
            record: crate::samples::record(Default::default()),
            route: old,
            other_routes: vec![new],
            key: None,
            sequence: None,
            is_unrouted: false,
        };
        let dispatch = Dispatch {
            route: today.configured[0].clone(),
            ..crate::samples::dispatch("new", None)
        };
        let owed = today.owed_for_spooled(&message, &[dispatch]);
        assert!(matches!(&owed[0].message, Err(failure) if failure.reason == Reason::NoRoute));
    }

    #[test]
    fn routes_that_have_changed_places_are_told_apart() {
        let today = [route("route-1", 2, Some(20)), route("route-2", 1, Some(10))];
        assert_eq!(
            owed(
                &route("route-1", 1, Some(10)),
                &route("route-2", 2, Some(20)),
                &today
            ),
            ["route-2"]
        );
    }

    #[test]
    fn an_edited_route_is_known_only_if_it_had_its_destination_to_itself() {
        let own = route("own", 1, Some(10));
        let today = [own.clone(), route("edited", 3, Some(20))];
        assert_eq!(owed(&own, &route("other", 2, Some(20)), &today), ["own"]);
        assert_eq!(
            owed(&own, &route("other", 2, None), &today),
            ["own", "edited"]
        );
    }

    #[test]
    fn a_letter_whose_route_is_gone_stays_a_letter() {
        let other = route("other", 2, Some(20));
        assert_eq!(
            owed(
                &route("own", 1, Some(10)),
                &other,
                std::slice::from_ref(&other)
            ),
            [""]
        );
    }
}
