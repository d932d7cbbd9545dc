//! What to do about dead letters, and commands that are ready to paste.

use std::collections::BTreeMap;

use postrider_admin::operator::Group;
use postrider_event::BrokerId;
use serde::Serialize;

use crate::{config::Config, shell};

/// The name of the slot and of the publication unless a flag or the config gives another.
const DEFAULT_NAME: &str = "postrider";

/// Writes commands so that they apply to this relay.
#[derive(Default)]
pub(super) struct Commands {
    /// Each with a space before it.
    flags: String,
    vhosts: BTreeMap<BrokerId, String>,
}

/// What a group of dead letters needs.
#[derive(Serialize)]
pub(super) struct Advice {
    pub cause: &'static str,
    pub fix: &'static str,
    pub commands: Vec<String>,
}

impl Commands {
    pub(super) fn of(config: &Config) -> Self {
        let mut flags = String::new();
        for (flag, name) in [("slot", &config.slot), ("publication", &config.publication)] {
            if name != DEFAULT_NAME {
                flags += &format!(" {}", shell::flag(flag, name));
            }
        }
        let mut vhosts = BTreeMap::new();
        for settings in config.delivery.in_use() {
            let vhost = settings.nodes.first().map_or("/", |node| node.vhost());
            vhosts.insert(settings.name.id(), shell::word(vhost));
        }
        Self { flags, vhosts }
    }

    pub(super) fn postrider(&self, arguments: &str) -> String {
        format!("postrider {arguments}{}", self.flags)
    }

    pub(super) fn list_queues(&self, broker: BrokerId) -> String {
        let columns = "name state messages_ready consumers policy";
        let vhost = self.vhosts.get(&broker).map_or("/", String::as_str);
        format!("rabbitmqctl list_queues -p {vhost} {columns}")
    }

    /// Completes the commands that a fault's fix has between backticks.
    pub(super) fn complete(&self, fix: &str) -> String {
        let complete = |(place, part): (usize, &str)| match part.strip_prefix("postrider ") {
            Some(arguments) if place % 2 == 1 && !arguments.contains("--slot") => {
                let words: Vec<_> = arguments.split(' ').map(without_brackets).collect();
                self.postrider(&words.join(" "))
            }
            _ => part.to_owned(),
        };
        let parts: Vec<_> = fix.split('`').enumerate().map(complete).collect();
        parts.join("`")
    }

    pub(super) fn advise(&self, group: &Group) -> Advice {
        let mut selector = shell::flag("state", &group.state);
        if group.state != "held" {
            selector += &format!(" {}", shell::flag("reason", &group.reason));
        }
        if !group.route.is_empty() {
            selector += &format!(" {}", shell::flag("route", &group.route));
        }
        let mut advice = Advice::for_reason(&group.reason);
        advice
            .commands
            .push(self.postrider(&format!("dlq list {selector}")));
        match &*group.state {
            "dead" => advice
                .commands
                .push(self.postrider(&format!("dlq replay {selector}"))),
            "held" => advice.fix = "Deal with that letter, and these follow in order.",
            _ => advice.fix = "Remove the cause. The relay is still trying them.",
        }
        advice
    }
}

/// A shell takes a placeholder such as `<role>` for a redirection, so it becomes `ROLE`.
fn without_brackets(word: &str) -> String {
    let placeholder = word
        .strip_prefix('<')
        .and_then(|rest| rest.strip_suffix('>'));
    placeholder.map_or(word.to_owned(), str::to_uppercase)
}

impl Advice {
    fn for_reason(reason: &str) -> Self {
        let new = |cause, fix| Self {
            cause,
            fix,
            commands: Vec::new(),
        };
        match reason {
            "unroutable" => new(
                "no queue is bound for their routing key",
                "Bind a queue and replay them. If nobody needs them, set `unroutable = \"drop\"`.",
            ),
            "no_route" => new(
                "no route's `when` matches them",
                "Add a route and replay them.",
            ),
            "exchange_missing" => new(
                "their exchange does not exist",
                "Create it and replay them.",
            ),
            "forbidden" => new(
                "the RabbitMQ user may not publish them",
                "Grant the permission and replay them.",
            ),
            "too_large" => new(
                "they are over a limit of the broker",
                "Edit them or raise the limit, and replay them.",
            ),
            "template" => new(
                "a template fails on them",
                "Correct the route or edit them, and replay them.",
            ),
            "invalid" => new("a column can't be read", "Edit them and replay them."),
            "contract" => new(
                "their payload breaks its contract",
                "Edit them or correct the schema, and replay them.",
            ),
            "rejected" => new(
                "the broker or a consumer rejected them",
                "Remove the cause that their errors name, and replay them.",
            ),
            "held" => new(
                "an earlier event of their key is a dead letter",
                "Replay them.",
            ),
            _ => new(
                "they could not be published",
                "Remove the cause that their errors name, and replay them.",
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fixs_commands_get_the_slot_and_lose_their_brackets() {
        let commands = Commands {
            flags: " --slot shop".into(),
            ..Commands::default()
        };
        assert_eq!(
            commands.complete(
                "postrider says: run `postrider backfill --where <condition>`, see `<a>`."
            ),
            "postrider says: run `postrider backfill --where CONDITION --slot shop`, see `<a>`."
        );
    }
}
