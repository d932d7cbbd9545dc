//! What consumers have seen, judged against the promises. It knows nothing of how the engine works.

use std::collections::BTreeMap;

use crate::{
    label::{EventNumber, Label},
    routes::Target,
    wal::Wal,
};

/// Each exchange has two queues, of which only the first ever refuses a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queues {
    All,
    OnlySibling,
}

/// What has become of one event at one target.
#[derive(Clone, Copy, Default)]
struct Fate {
    has_arrived: bool,
    has_reached_sibling: bool,
    /// Each fault that may cause a repeat of this very message allows one.
    repeats_allowed: u32,
    may_be_overtaken: bool,
    is_given_up: bool,
}

#[derive(Default)]
pub(crate) struct Audit {
    fates: BTreeMap<(EventNumber, Target), Fate>,
    /// Whether the routes have been changed.
    pub has_new_routes: bool,
    /// Whether bindings have put routes in other groups.
    pub has_new_groups: bool,
}

impl Audit {
    fn fate(&self, event: EventNumber, target: Target) -> Fate {
        let known = self.fates.get(&(event, target));
        known.copied().unwrap_or_default()
    }

    fn fate_mut(&mut self, event: EventNumber, target: Target) -> &mut Fate {
        self.fates.entry((event, target)).or_default()
    }

    pub(crate) fn allow_repeat(&mut self, event: EventNumber, target: Target) {
        self.fate_mut(event, target).repeats_allowed += 1;
    }

    /// For the exceptions that the promise of order names.
    pub(crate) fn allow_overtaking(&mut self, label: Label) {
        self.fate_mut(label.event, label.target).may_be_overtaken = true;
    }

    /// An operator has discarded or deleted its letter.
    pub(crate) fn give_up(&mut self, event: EventNumber, target: Target) {
        self.fate_mut(event, target).is_given_up = true;
    }

    pub(crate) fn is_given_up(&self, event: EventNumber, target: Target) -> bool {
        self.fate(event, target).is_given_up
    }

    /// Whether nothing more is promised for this event and target.
    pub(crate) fn is_done(&self, event: EventNumber, target: Target) -> bool {
        let fate = self.fate(event, target);
        fate.has_arrived || fate.is_given_up || target == Target::Optional
    }

    pub(crate) fn arrived(&mut self, label: Label, queues: Queues, wal: &Wal) {
        if label.target == Target::Optional {
            return;
        }
        let before = self.fate(label.event, label.target);
        if !before.has_reached_sibling {
            self.check_order(label, wal);
        }
        let fate = self.fate_mut(label.event, label.target);
        fate.has_reached_sibling = true;
        if queues == Queues::OnlySibling {
            return;
        }
        if fate.has_arrived {
            assert!(
                fate.repeats_allowed > 0,
                "P3: {label} is repeated, and no fault explains that"
            );
            fate.repeats_allowed -= 1;
        }
        fate.has_arrived = true;
    }

    /// When a message first reaches any queue, all queues must have the earlier ones of its key.
    fn check_order(&self, label: Label, wal: &Wal) {
        let event = &wal.events[label.event];
        for (number, earlier) in wal.events[..label.event].iter().enumerate() {
            if earlier.goes_before(event) && earlier.targets.contains(&label.target) {
                let may_be_overtaken = self.fate(number, label.target).may_be_overtaken;
                assert!(
                    may_be_overtaken || self.is_done(number, label.target),
                    "P2: {label} has overtaken event {number}"
                );
            }
        }
    }
}
