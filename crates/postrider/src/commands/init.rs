//! Writes a config for the table as it is.

use postrider_admin::find_table;
use postrider_event::{ColumnKind, Relation, Result};
use postrider_routing::{Field, TableConfig};

use crate::{config::Config, output};

fn quoted(text: &str) -> String {
    toml::Value::from(text.replace("${", "$${")).to_string()
}

pub(super) async fn init(config: &Config) -> Result<()> {
    let relay = config.source()?;
    let connection = relay.postgres.connect().await?;
    let mut text =
        String::from("# Try it with `postrider check` and `postrider route --sample 3`.\n\n");
    if relay.outboxes.is_empty() {
        text += "outbox = []                  # no table: only postrider.emit events\n\n";
    }
    text += &format!(
        "# The URLs hold secrets, so they are not written here. Pass --postgres and --amqp, set
# POSTRIDER_POSTGRES and POSTRIDER_AMQP, or use the two `url` lines.
[postgres]
# url = \"${{DATABASE_URL}}\"
slot = {}
publication = {}

[rabbitmq]
# url = \"${{file:/run/secrets/amqp-url}}\"

[http]
listen = \"{}\"
",
        quoted(&relay.slot),
        quoted(&relay.publication),
        config.listen
    );
    for outbox in &relay.outboxes {
        let table = find_table(&connection, &outbox.table, None).await?;
        text += &format!(
            "\n[[outbox]]\ntable = {}\n{}",
            quoted(&table.sql_name),
            columns(&table.relation, &outbox.reading)
        );
        text += "# after_publish = \"mark\"     # sets published_at; or \"delete\"; the default is \"keep\"\n";
        text += "# retention = \"7d\"           # with \"mark\": delete rows that were published this long ago\n";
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

/// Says what each column was taken for, and chooses where names alone can't.
fn columns(relation: &Relation, configured: &TableConfig) -> String {
    let (mut text, mut chosen) = (String::new(), Vec::new());
    for field in Field::ALL {
        let candidates: Vec<_> = relation
            .columns
            .iter()
            .filter(|column| field.recognises(&column.name))
            .collect();
        let likely_payload = |kind| {
            relation.columns.iter().find(|column| {
                column.kind == kind
                    && !Field::ALL
                        .iter()
                        .any(|field| field.recognises(&column.name))
            })
        };
        let (column, note) = match (configured.columns.get(&field), &candidates[..]) {
            (Some(name), _) => (name, Some("as configured")),
            (None, [only]) => (&only.name, None),
            (None, [.., last]) => (&last.name, Some("a guess: several columns could be")),
            (None, []) if field == Field::Payload => {
                match [ColumnKind::Json, ColumnKind::Bytea, ColumnKind::Text]
                    .into_iter()
                    .find_map(likely_payload)
                {
                    Some(column) => (&column.name, Some("a guess: no column is called payload")),
                    None => continue,
                }
            }
            (None, []) if field == Field::Key => {
                text += "#   key            none, so events have no order. Name one with columns = { key = \"...\" }\n";
                continue;
            }
            (None, []) => continue,
        };
        let remark = note.map(|note| format!(" ({note})")).unwrap_or_default();
        text += &format!(
            "#   {:14} {}{remark}\n",
            field.name(),
            output::inert(column)
        );
        chosen.extend(note.map(|_| format!("{} = {}", field.name(), quoted(column))));
    }
    let mapping = if chosen.is_empty() {
        String::new()
    } else {
        format!("columns = {{ {} }}\n", chosen.join(", "))
    };
    format!("# The event's fields, and their columns:\n{text}{mapping}")
}
