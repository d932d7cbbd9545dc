//! Writes a config for the table as it is.

use postrider_admin::{find_table, recovery};
use postrider_event::{Column, ColumnKind, Relation, Result};
use postrider_routing::{Field, TableConfig};

use crate::{config::Config, output};

fn quoted(text: &str) -> String {
    toml::Value::from(text.replace("${", "$${")).to_string()
}

pub(super) async fn init(config: &Config) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let mut text =
        String::from("# Try it with `postrider check` and `postrider route --sample 3`.\n\n");
    if source.outboxes.is_empty() {
        text += "outbox = []                  # no table: only postrider.emit events\n\n";
    }
    let on_hole = if recovery::would_be_whole(&connection, &source).await? {
        "on_hole = \"recover\"          # after a lost slot, send the missed rows and go on. \
        Use \"halt\" with postrider.emit"
    } else {
        "# on_hole = \"recover\"        # not set, since a hole could miss events that no table keeps by id"
    };
    text += &format!(
        "# The URLs hold secrets, so they are not written here. Pass --postgres and --amqp, set
# POSTRIDER_POSTGRES and POSTRIDER_AMQP, or use the two `url` lines.
[postgres]
# url = \"${{DATABASE_URL}}\"
slot = {}
publication = {}
{on_hole}

[rabbitmq]
# url = \"${{file:/run/secrets/amqp-url}}\"

[http]
listen = \"{}\"
",
        quoted(&source.slot),
        quoted(&source.publication),
        config.listen
    );
    for outbox in &source.outboxes {
        let table = find_table(&connection, &outbox.table, None).await?;
        text += &format!(
            "\n[[outbox]]\ntable = {}\n{}",
            quoted(&table.sql_name),
            columns(&table.relation, &outbox.reading)
        );
        text += "# after_publish = \"mark\"     \
            # sets published_at; or \"delete\"; the default is \"keep\"\n";
        text += "# retention = \"7d\"           \
            # with \"mark\": delete rows that were published this long ago\n";
    }
    text += "
# The first route that matches takes the event. Without a routing_key it is <aggregate>.<type>.
[[route]]
name = \"default\"
exchange = \"outbox\"
# when = \"aggregate == 'order'\"
# routing_key = \"{{ aggregate }}.{{ type }}\"

# An event that no queue is bound to receive becomes a dead letter. A queue that is listed here is
# declared if it is absent, and its depth is exported.
# [[queue]]
# name = \"billing\"
# bindings = [{ exchange = \"outbox\", routing_key = \"#\" }]
";
    output::raw(&text);
    Ok(())
}

/// The column that a field is read from.
struct Choice<'a> {
    column: &'a str,
    /// Why it is that one, if its name alone does not settle it. The config must then name it.
    reason: Option<&'static str>,
}

fn choose<'a>(
    field: Field,
    relation: &'a Relation,
    configured: &'a TableConfig,
) -> Option<Choice<'a>> {
    if let Some(column) = configured.columns.get(&field) {
        return Some(Choice {
            column,
            reason: Some("as configured"),
        });
    }
    let is_recognised = |column: &&Column| field.recognises(&column.name);
    let candidates: Vec<&Column> = relation.columns.iter().filter(is_recognised).collect();
    match candidates[..] {
        [only] => Some(Choice {
            column: &only.name,
            reason: None,
        }),
        [.., last] => Some(Choice {
            column: &last.name,
            reason: Some("a guess: several columns could be"),
        }),
        [] if field == Field::Payload => Some(Choice {
            column: &likely_payload(relation)?.name,
            reason: Some("a guess: no column is called payload"),
        }),
        [] => None,
    }
}

fn likely_payload(relation: &Relation) -> Option<&Column> {
    let is_free = |column: &&Column| {
        !Field::ALL
            .iter()
            .any(|field| field.recognises(&column.name))
    };
    let first_of = |kind| {
        relation
            .columns
            .iter()
            .filter(is_free)
            .find(|column| column.kind == kind)
    };
    [ColumnKind::Json, ColumnKind::Bytea, ColumnKind::Text]
        .into_iter()
        .find_map(first_of)
}

/// Says what each column was taken for, and chooses where names alone can't.
fn columns(relation: &Relation, configured: &TableConfig) -> String {
    let mut text = String::from("# The event's fields, and their columns:\n");
    let mut mapping = Vec::new();
    for field in Field::ALL {
        let Some(Choice { column, reason }) = choose(field, relation, configured) else {
            if field == Field::Key {
                text += "#   key            none, so events have no order. \
                    Name one with columns = { key = \"...\" }\n";
            }
            continue;
        };
        text += &format!("#   {:14} {}", field.name(), output::inert(column));
        if let Some(reason) = reason {
            text += &format!(" ({reason})");
            mapping.push(format!("{} = {}", field.name(), quoted(column)));
        }
        text += "\n";
    }
    if !mapping.is_empty() {
        text += &format!("columns = {{ {} }}\n", mapping.join(", "));
    }
    text
}
