//! Turns what the routes make of a row into what a backfill sends.

use std::sync::Arc;

use postrider_delivery::ROUTING_KEY_HEADER;
use postrider_engine::Routes;
use postrider_event::{
    Audience, Destination, Dispatch, Extent, HeaderValue, RoutePolicy, Sink, Text,
};

const BACKFILL_HEADER: &str = "event-backfill";

/// Keeps the dispatches that are for the audience.
pub(crate) fn select(audience: &Audience, routes: &Routes, dispatches: &mut Vec<Dispatch>) {
    if audience.queue.is_some() {
        dispatches.retain(|dispatch| {
            dispatch.route.sink == Sink::amqp(audience.broker.id())
                && dispatch.route != routes.unmatched
        });
    }
    if audience.routes.is_empty() {
        return;
    }
    for dispatch in std::mem::take(dispatches) {
        let wanted = audience.routes.iter().filter_map(|id| routes.successor(id));
        for route in wanted.filter(|route| stands_for(&dispatch, route)) {
            let mut own = dispatch.clone();
            own.route = route.clone();
            if let Err(failure) = &mut own.message {
                failure.extent = Extent::OneRoute;
            }
            dispatches.push(own);
        }
    }
}

fn stands_for(dispatch: &Dispatch, route: &RoutePolicy) -> bool {
    let own = &dispatch.route;
    let is_later = route.sink == own.sink && route.index > own.index;
    route.id == own.id || dispatch.is_unrouted() && is_later
}

/// Marks the messages as a backfill's, and sends them to the audience's queue if it has one.
pub(crate) fn address(audience: &Audience, dispatches: &mut [Dispatch]) {
    for dispatch in dispatches {
        let Ok(message) = &mut dispatch.message else {
            continue;
        };
        let message = Arc::make_mut(message);
        message.set_header(
            Text::from_static(BACKFILL_HEADER),
            HeaderValue::Boolean(true),
        );
        if let Some(queue) = &audience.queue {
            // The default exchange routes to the queue that the routing key names, and to no other.
            message.destination = Destination::Exchange(Text::default());
            let routing_key = std::mem::replace(&mut message.routing_key, queue.as_str().into());
            message.set_header(
                Text::from_static(ROUTING_KEY_HEADER),
                HeaderValue::Text(routing_key),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use postrider_event::{Failure, Reason};

    use super::*;

    /// The routes that are left for the audience `b`, when the route at `place` fails to this extent.
    fn selected(place: usize, extent: Extent) -> Vec<String> {
        let route = |(index, name): (usize, &str)| {
            Arc::new(RoutePolicy {
                name: name.into(),
                id: name.into(),
                index,
                ..RoutePolicy::default()
            })
        };
        let configured = ["a", "b", "c"].into_iter().enumerate().map(route);
        let routes = Routes::new(configured.collect(), route((3, "")), |_, _| true);
        let audience = Audience {
            routes: vec!["b".into()],
            ..Audience::default()
        };
        let mut dispatches = vec![Dispatch {
            route: routes.configured[place].clone(),
            key: None,
            message: Err(Failure {
                extent,
                ..Failure::new(Reason::Template, "")
            }),
        }];
        select(&audience, &routes, &mut dispatches);
        assert!(!dispatches.iter().any(Dispatch::is_unrouted));
        let names = dispatches.iter().map(|left| left.route.name.clone());
        names.collect()
    }

    #[test]
    fn a_failure_counts_for_the_wanted_route_only_if_it_may_concern_it() {
        assert_eq!(selected(0, Extent::LaterRoutes), ["b"]);
        assert_eq!(selected(1, Extent::LaterRoutes), ["b"]);
        assert!(selected(0, Extent::OneRoute).is_empty());
        assert!(selected(2, Extent::LaterRoutes).is_empty());
    }
}
