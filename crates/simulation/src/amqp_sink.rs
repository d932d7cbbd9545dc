//! The real resender, on model connections.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{Arc, LazyLock},
};

use postrider_delivery::{Binding, QueueConfig, Resender, Settings};
use postrider_event::{Company, Outcome, Publish, Ticket};

use crate::{audit::Queues, broker::Reaction, label::Label, routes::Target, world::World};

const MOST_CONNECTIONS: usize = 3;
const INTERNAL_ERROR: u16 = 541;

/// One exchange has a `[[queue]]`, so that its returned messages get a second try.
static SETTINGS: LazyLock<Arc<Settings>> = LazyLock::new(|| {
    let binding = Binding {
        exchange: Target::Ledger.name().into(),
        routing_key: "#".into(),
        arguments: Default::default(),
    };
    Arc::new(Settings {
        queues: vec![QueueConfig {
            name: "queue".into(),
            broker: Default::default(),
            kind: Default::default(),
            arguments: Default::default(),
            bindings: vec![binding],
            declare: None,
        }],
        ..Settings::default()
    })
});

/// The broker's reaction to a message, on its way back.
struct Reply {
    tag: u64,
    label: Label,
    reaction: Reaction,
}

#[derive(Default)]
struct Connection {
    to_broker: VecDeque<Label>,
    last_tag: u64,
    replies: Vec<Reply>,
    /// It follows the replies. Until it is heard, the broker ignores the channel.
    close: Option<Reaction>,
}

/// What a step of a sink has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    None,
    Some,
    Arrival(Label),
    ConnectionLost,
}

pub(crate) struct AmqpSink {
    epoch: u32,
    resender: Resender,
    connections: Vec<Connection>,
    /// The messages that it was last given in a burst.
    pub in_bursts: BTreeSet<Label>,
}

impl AmqpSink {
    pub(crate) fn new(epoch: u32) -> Self {
        Self {
            epoch,
            resender: Resender::new(SETTINGS.clone()).with_run_length(1),
            connections: vec![Connection::default()],
            in_bursts: BTreeSet::new(),
        }
    }

    pub(crate) fn push(&mut self, publish: Publish) {
        let label = Label::of(&publish.message);
        self.in_bursts.remove(&label);
        if let Company::Burst(_) = publish.company {
            self.in_bursts.insert(label);
        }
        self.resender.push(publish);
    }

    pub(crate) fn connect(&mut self) {
        self.resender.end_bursts();
    }

    pub(crate) fn take_outcomes(&mut self) -> Vec<(Ticket, Outcome)> {
        self.resender.take_outcomes()
    }

    /// Writes all that the resender has.
    pub(crate) fn send(&mut self, world: &mut World) -> Activity {
        if self.resender.wants_declare() {
            self.resender.handle_declared();
        }
        // A real backlog that calls for more connections would be too long for a schedule.
        if self.connections.len() < MOST_CONNECTIONS && world.one_in(10) {
            self.resender.add_connection();
            self.connections.push(Connection::default());
        }
        let mut activity = Activity::None;
        while let Some((connection, publish)) = self.resender.poll_send(world.now) {
            let label = Label::of(&publish.message);
            self.connections[connection].to_broker.push_back(label);
            activity = Activity::Some;
        }
        activity
    }

    fn any_connection(
        &self,
        world: &mut World,
        has_work: fn(&Connection) -> bool,
    ) -> Option<usize> {
        let count = self.connections.len();
        let first = world.random.usize(..count);
        (first..first + count)
            .map(|number| number % count)
            .find(|&number| has_work(&self.connections[number]))
    }

    /// The broker reads one message from one connection.
    pub(crate) fn reach_broker(&mut self, world: &mut World) -> Activity {
        let has_message = |connection: &Connection| {
            connection.close.is_none() && !connection.to_broker.is_empty()
        };
        let Some(number) = self.any_connection(world, has_message) else {
            return Activity::None;
        };
        let connection = &mut self.connections[number];
        let label = connection.to_broker.pop_front().expect("it has one");
        let reaction = world.broker.react(label, &world.wal, &mut world.random);
        connection.last_tag += 1;
        if reaction != Reaction::Ack {
            world.trace(format_args!(
                "broker: {reaction:?} for {label} on connection {number}"
            ));
            let is_set_aside = reaction == Reaction::Return && label.target != Target::Ledger;
            let surprises_burst = matches!(reaction, Reaction::Nack | Reaction::Return)
                && self.in_bursts.contains(&label)
                && world.broker.has_changed_since(label);
            if is_set_aside || surprises_burst || label.target == Target::Clicks {
                world.audit.allow_overtaking(label);
            }
        }
        if let Reaction::CloseChannel(..) | Reaction::CloseConnection = reaction {
            connection.close = Some(reaction);
            // A channel that closes may take confirms with it that were still to come.
            let kept = world.random.usize(..=connection.replies.len());
            lose(connection.replies.drain(kept..), world);
            return Activity::Some;
        }
        connection.replies.push(Reply {
            tag: connection.last_tag,
            label,
            reaction,
        });
        match reaction {
            Reaction::Ack => {
                world.arrive(label, Queues::All, self.epoch);
                return Activity::Arrival(label);
            }
            Reaction::Nack => world.arrive(label, Queues::OnlySibling, self.epoch),
            _ => {}
        }
        Activity::Some
    }

    /// The sink reads one frame from one connection. Returns come in order, and confirms in any.
    pub(crate) fn hear(&mut self, world: &mut World) -> Activity {
        let has_frame =
            |connection: &Connection| connection.close.is_some() || !connection.replies.is_empty();
        let Some(number) = self.any_connection(world, has_frame) else {
            return Activity::None;
        };
        let replies = &mut self.connections[number].replies;
        if replies.is_empty() {
            return self.hear_close(number, world);
        }
        let mut place = world.random.usize(..replies.len());
        let is_return = |reply: &Reply| reply.reaction == Reaction::Return;
        if is_return(&replies[place]) {
            place = replies.iter().position(is_return).unwrap_or(place);
        }
        let reply = replies.remove(place);
        if reply.reaction == Reaction::Return {
            let is_this = |message: &_| Label::of(message) == reply.label;
            let is_known = self.resender.handle_return(number, is_this);
            assert!(is_known, "{} is returned, and not in flight", reply.label);
        }
        if reply.reaction == Reaction::Nack {
            self.resender.handle_nack(number, reply.tag, false);
        } else {
            self.resender.handle_ack(number, reply.tag, false);
        }
        Activity::Some
    }

    fn hear_close(&mut self, number: usize, world: &mut World) -> Activity {
        let closed = std::mem::take(&mut self.connections[number]);
        let Some(Reaction::CloseChannel(code, text)) = closed.close else {
            self.resender
                .handle_connection_closed(number, INTERNAL_ERROR);
            return Activity::ConnectionLost;
        };
        match self
            .resender
            .handle_channel_closed(number, code, text, world.now)
        {
            Ok(()) => Activity::Some,
            Err(_) => Activity::ConnectionLost,
        }
    }

    /// Loses all that is on its way, in either direction.
    pub(crate) fn disconnect(&mut self, world: &mut World) {
        let lost = std::mem::replace(&mut self.connections, vec![Connection::default()]);
        for connection in lost {
            lose(connection.replies.into_iter(), world);
        }
        self.resender.handle_session_ended();
    }
}

/// The relay can't tell that these messages have arrived, so it may send each once more.
fn lose(replies: impl Iterator<Item = Reply>, world: &mut World) {
    for reply in replies.filter(|reply| reply.reaction == Reaction::Ack) {
        world
            .audit
            .allow_repeat(reply.label.event, reply.label.target);
    }
}
