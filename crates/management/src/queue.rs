//! A queue, with its arguments and policies taken together.

use crate::{answers, policies::Policies};

/// A queue's type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are RabbitMQ's")]
pub enum QueueKind {
    Classic,
    Quorum,
    Stream,
    /// One that a plugin or a later version adds.
    Unknown,
}

/// What a reading says of a queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    /// Its type.
    pub kind: QueueKind,
    /// Whether it is up, with a majority of its members if it has any.
    pub is_running: bool,
    /// Whether it belongs to one connection, so that no other may look at it.
    pub is_exclusive: bool,
    /// The messages that wait for a consumer. A quorum queue's figure is a few seconds old.
    pub depth: Option<u64>,
    /// The bytes of their bodies. Only [`crate::Management::measure`] has them.
    pub bytes: Option<u64>,
    /// Its consumers. Only [`crate::Management::measure`] has them.
    pub consumers: Option<u64>,
    /// The number of messages at which it refuses more.
    pub max_length: Option<u64>,
    /// The bytes of bodies at which it refuses more.
    pub max_bytes: Option<u64>,
    /// Whether its policy changed during the reading, so that its limits are not known.
    is_in_doubt: bool,
}

impl Queue {
    pub(crate) fn new(answer: &answers::Queue, policies: &Policies) -> Self {
        let kind = match answer.kind.as_str() {
            "classic" => QueueKind::Classic,
            "quorum" => QueueKind::Quorum,
            "stream" => QueueKind::Stream,
            _ => QueueKind::Unknown,
        };
        let has_majority =
            answer.members.is_empty() || answer.online.len() * 2 > answer.members.len();
        let is_up = ["running", "idle", "flow"].contains(&answer.state.as_str());
        let policy = policies.named(&answer.policy);
        let mut queue = Self {
            kind,
            is_running: is_up && has_majority,
            is_exclusive: answer.exclusive,
            depth: answer.messages_ready,
            bytes: answer.message_bytes_ready,
            consumers: answer.consumers,
            max_length: None,
            max_bytes: None,
            is_in_doubt: policy.is_err(),
        };

        let arguments = &answer.arguments;
        let mut rules = policies.of_operators(&answer.name, &answer.kind);
        rules.extend(policy.ok().flatten());
        // Whether the argument or the policy wins depends on the type and the version.
        let overflows = rules.iter().map(|rules| &rules.overflow);
        let mut overflows = overflows.chain([&arguments.x_overflow]).flatten();
        // A stream's limit is its retention, which drops the oldest messages.
        if kind != QueueKind::Stream && overflows.any(|overflow| overflow != "drop-head") {
            let lengths = rules.iter().filter_map(|rules| rules.max_length);
            let sizes = rules.iter().filter_map(|rules| rules.max_length_bytes);
            queue.max_length = lengths.chain(arguments.x_max_length).min();
            queue.max_bytes = sizes.chain(arguments.x_max_length_bytes).min();
        }
        queue
    }

    /// Whether it could answer a message with a nack, now or once it has filled up.
    pub fn may_refuse(&self) -> bool {
        let has_limit = self.max_length.is_some() || self.max_bytes.is_some();
        has_limit || !self.is_running || self.is_in_doubt || self.kind == QueueKind::Unknown
    }
}
