//! How checkpoints and dead letters remember a route.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::Sink;

/// Says which route is meant, also after routes were added, removed, renamed or reordered.
///
/// A name alone can't: an unnamed route is called after its place in the config. The stored form is the
/// name and then the [`RouteTraits`], as in `route-2 [amqp 5f0c… 91ab…]`. The first release stored bare names.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RouteId(Arc<str>);

/// What a route is recognised by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteTraits {
    /// Its broker and protocol.
    pub sink: Sink,
    /// A hash of all that shapes its messages.
    pub messages: u64,
    /// A hash of what stays the same when it is edited or moved to another broker: its exchange or stream,
    /// and any name that it was given. None if another route of its broker has the same.
    pub destination: Option<u64>,
}

impl RouteId {
    /// The id of the route with this name and these traits.
    pub fn new(name: &str, traits: RouteTraits) -> Self {
        let sink = traits.sink;
        let destination = traits
            .destination
            .map_or("-".into(), |hash| format!("{hash:016x}"));
        Self(format!("{name} [{sink} {:016x} {destination}]", traits.messages).into())
    }

    /// The stored form.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name that the route had when this was stored.
    pub fn name(&self) -> &str {
        self.parts().map_or(&self.0, |(name, _)| name)
    }

    /// The sink that the route had. A bare name is taken for one to the default broker's exchanges.
    pub fn sink(&self) -> Sink {
        self.traits().map_or(Sink::AMQP, |traits| traits.sink)
    }

    /// None for a bare name.
    pub fn traits(&self) -> Option<RouteTraits> {
        self.parts().map(|(_, traits)| traits)
    }

    fn parts(&self) -> Option<(&str, RouteTraits)> {
        let (name, traits) = self.0.strip_suffix(']')?.rsplit_once(" [")?;
        let mut words = traits.split(' ');
        let sink = Sink::named(words.next()?)?;
        let messages = u64::from_str_radix(words.next()?, 16).ok()?;
        let destination = u64::from_str_radix(words.next()?, 16).ok();
        Some((
            name,
            RouteTraits {
                sink,
                messages,
                destination,
            },
        ))
    }
}

impl From<&str> for RouteId {
    fn from(stored: &str) -> Self {
        Self(stored.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_gives_back_its_name_and_traits() {
        for destination in [None, Some(0), Some(u64::MAX)] {
            let traits = RouteTraits {
                sink: Sink::STREAM,
                messages: 7,
                destination,
            };
            let id = RouteId::from(RouteId::new("odd [name]", traits).as_str());
            assert_eq!((id.name(), id.traits()), ("odd [name]", Some(traits)));
        }
    }

    #[test]
    fn a_bare_name_has_no_traits() {
        let id = RouteId::from("odd [name]");
        assert_eq!((id.name(), id.traits()), ("odd [name]", None));
    }
}
