//! Judges P8: while some destinations stay stuck, all that need not wait for them gets through.

use postrider_engine::Routes;

use crate::{
    broker::Condition,
    label::EventNumber,
    routes::{Config, Target},
    wal::Flaw,
    world::World,
};

struct Judge<'a> {
    world: &'a World,
    config: &'a Config,
    groups: Vec<Vec<&'a str>>,
}

/// The first message that has neither arrived nor a reason to wait.
pub(crate) fn first_starved(
    world: &World,
    config: &Config,
    routes: &Routes,
) -> Option<(EventNumber, Target)> {
    let judge = Judge {
        world,
        config,
        groups: routes.group_names(),
    };
    let events = world.wal.events.iter().zip(0..);
    let mut messages = events
        .flat_map(|(event, number)| event.targets.iter().map(move |&target| (number, target)));
    messages.find(|&(event, target)| {
        !world.audit.is_done(event, target)
            && !judge.is_behind_stuck(event, target)
            && !judge.is_held(event, target)
    })
}

impl Judge<'_> {
    fn group(&self, target: Target) -> Option<usize> {
        let name = &*self.config.route_of(target)?.name;
        self.groups.iter().position(|names| names.contains(&name))
    }

    /// This event, and all others of its key.
    fn of_same_key(&self, event: EventNumber) -> impl Iterator<Item = EventNumber> {
        let events = &self.world.wal.events;
        let key = events[event].key;
        (0..events.len())
            .filter(move |&other| other == event || key.is_some() && events[other].key == key)
    }

    fn is_behind_stuck(&self, event: EventNumber, target: Target) -> bool {
        // Routes that come together, from two groups or two brokers, have had no order between them.
        let audit = &self.world.audit;
        let may_have_merged = audit.has_new_routes || audit.has_new_groups;
        let ahead: Vec<_> = self.world.wal.may_be_ahead_of(event).collect();
        let may_be_ahead = |other: &EventNumber| ahead.contains(other) || may_have_merged;
        let mut earlier = self.of_same_key(event).filter(may_be_ahead);
        earlier.any(|earlier| {
            let mut targets = self.world.wal.events[earlier].targets.iter();
            targets.any(|&other| {
                self.may_wait_for(event, target, other) && self.is_stuck(earlier, other)
            })
        })
    }

    /// Whether a dead letter of its key may hold the message, or is that message.
    fn is_held(&self, event: EventNumber, target: Target) -> bool {
        let keys: Vec<_> = self.of_same_key(event).collect();
        let mut letters = self.world.postgres.rows.values();
        letters.any(|row| {
            let own = self.config.target_of(&row.letter.route);
            let may_hold = if self.world.postgres.is_rerouted(row.letter.revision.id) {
                // Today's routes may send a letter from before they changed to any broker.
                row.letter.route.sink().protocol == target.protocol()
            } else {
                own.is_none_or(|own| self.may_wait_for(event, target, own))
            };
            keys.contains(&row.event) && may_hold
        })
    }

    /// A key waits on all routes of a sink once it has had a letter that may stand for any of them.
    fn may_wait_for(&self, event: EventNumber, target: Target, other: Target) -> bool {
        let is_unreadable =
            |number: EventNumber| self.world.wal.events[number].flaw == Some(Flaw::Unreadable);
        let is_undivided =
            || self.world.audit.has_new_routes || self.of_same_key(event).any(is_unreadable);
        self.group(target) == self.group(other)
            || self.config.sink_of(target) == self.config.sink_of(other) && is_undivided()
    }

    /// Whether this message is still to be sent, and can't get through.
    fn is_stuck(&self, event: EventNumber, target: Target) -> bool {
        let world = self.world;
        let condition = world.broker.conditions.get(&target).copied();
        let is_refused = !matches!(
            condition,
            None | Some(Condition::Healthy | Condition::NearlyFull)
        );
        let is_down = self
            .config
            .sink_of(target)
            .is_some_and(|sink| world.broker.down.contains(&sink));
        // One that has arrived may still be owed, if a crash has hidden that.
        let is_owed = !world.audit.is_done(event, target)
            || world.postgres.spool.keeps(event, target)
            || world.postgres.scheduled.has(event);
        is_owed && (is_refused || is_down || world.wal.events[event].flaw.is_some())
    }
}
