//! Writes a config for the table as it is.

use postrider_admin::{find_table, mapping, recovery};
use postrider_checkpoint::Checkpoint;
use postrider_event::{Relation, Result};
use postrider_routing::{Field, guess::Guess};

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
    let checkpoint = Checkpoint::load(&connection, &source.slot).await?;
    for outbox in &source.outboxes {
        let table = find_table(&connection, &outbox.table, checkpoint.as_ref()).await?;
        let guess = mapping::find(
            &connection,
            &outbox.table,
            &outbox.reading,
            &table,
            checkpoint.as_ref(),
        )
        .await?;
        text += &format!(
            "\n[[outbox]]\ntable = {}\n{}",
            quoted(&table.sql_name),
            columns(&table.relation, &guess)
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

/// Says what each column is taken for, and suggests an answer to each question.
fn columns(relation: &Relation, guess: &Guess) -> String {
    let mut reading = guess.with_suggestions();
    let mut text = String::from("# The event's fields, and their columns:\n");
    for field in Field::ALL {
        let Some(columns) = reading.columns_among(field, &relation.columns) else {
            if field == Field::Key {
                text += "#   key            none, so events have no order. \
                    Name one with columns = { key = \"...\" }\n";
            }
            continue;
        };
        let names = columns.names().join(", ");
        text += &format!("#   {:14} {}\n", field.name(), output::inert(&names));
        // Naming these makes every copy of the database read them alike, whatever rows it has.
        if !field.recognises(&names) {
            reading.config.columns.insert(field, columns);
        }
    }
    for question in &guess.questions {
        text += &format!(
            "# Check this guess: {} = {}. {}\n",
            question.field.name(),
            output::inert(&question.suggestion.to_string()),
            output::inert(&question.text)
        );
    }
    if !reading.config.columns.is_empty() {
        text += &reading.config.line_with([]);
        text += "\n";
    }
    text
}
