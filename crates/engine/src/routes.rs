//! Finds today's route for one that a checkpoint or a dead letter remembers.
//!
//! Taking a route for another would lose events, while failing to recognise it only repeats some. So
//! every doubt is settled by sending.

use std::sync::Arc;

use postrider_event::{
    Dispatch, Failure, Progress, Reason, RouteId, RoutePolicy, RouteTraits, Sink,
};

/// The routes of today's config.
#[derive(Clone, Debug)]
pub struct Routes {
    /// In the config's order.
    pub configured: Vec<Arc<RoutePolicy>>,
    /// Stands for the route of an event that has none.
    pub unmatched: Arc<RoutePolicy>,
}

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

    /// The route that the stored one has become, if it was at most edited.
    fn successor(&self, stored: &RouteId) -> Option<&Arc<RoutePolicy>> {
        self.unchanged(stored).or_else(|| {
            let then = stored.traits()?.destination?;
            self.with_traits(|now| now.destination == Some(then))
        })
    }

    fn sink(&self, stored: &RouteId) -> Option<Sink> {
        match stored.traits() {
            Some(traits) => Some(traits.sink),
            None => self.unchanged(stored).map(|route| route.sink),
        }
    }

    /// Puts today's ids into saved progress. A route that has changed no longer counts as settled.
    pub(crate) fn translate(&self, progress: &mut Progress) {
        for (_, settled) in &mut progress.partly_settled {
            let unchanged = settled.iter().filter_map(|stored| self.unchanged(stored));
            *settled = unchanged.map(|route| route.id.clone()).collect();
        }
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
        let certainly_own = self.unchanged(own).filter(|_| own.traits().is_some());
        let serving = |other: &RouteId| match self.unchanged(other) {
            Some(route) if other.traits().is_some() => Some(route),
            // A match by name or by destination is a guess, which must not cost the letter its own route.
            _ => self
                .successor(other)
                .filter(|&route| Some(route) != certainly_own),
        };
        let served: Vec<_> = others.iter().filter_map(serving).collect();
        // An event that could not be routed has one letter in each sink, which stands for all its routes.
        let mut other_sinks = others.iter().filter_map(|other| self.sink(other));
        let only_sink = self
            .sink(own)
            .filter(|&sink| other_sinks.any(|other| other != sink));

        let is_owed = |Dispatch { route, .. }: &Dispatch| {
            let is_in_sink =
                *route == self.unmatched || only_sink.is_none_or(|sink| route.sink == sink);
            is_in_sink && !served.contains(&route)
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
        let sink = Sink::Amqp;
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
        let routes = Routes {
            configured: today.to_vec(),
            unmatched: route("", 0, None),
        };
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
