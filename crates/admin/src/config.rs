//! What a relay is told to read, and what that comes to in one database.

use std::{sync::Arc, time::Duration};

use postrider_checkpoint::Checkpoint;
use postrider_event::{Column, ColumnKind, EMITTED, Fault, FaultKind, Lsn, Relation, Result};
use postrider_outbox::{AfterPublish, Outbox, Plan, Seed, Table, cleanup};
use postrider_postgres::{Connection, Target};
use postrider_replication::publication;
use postrider_routing::{Binding, Field, Reading, Router, TableConfig};
use serde::Deserialize;

use crate::{
    column_history::{ColumnHistory, ESSENTIAL},
    mapping,
    tables::{find_table, settle_identity},
};

/// One `[[outbox]]`.
#[derive(Clone, Debug, Default)]
pub struct OutboxConfig {
    /// The table's name, as the user wrote it.
    pub table: String,
    /// How to read its rows.
    pub reading: TableConfig,
    /// What happens to a delivered row.
    pub after_publish: AfterPublish,
    /// How long a marked row is kept.
    pub retention: Option<Duration>,
}

/// What a relay does when it finds a hole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnHole {
    /// It waits for a person.
    #[default]
    Halt,
    /// It does what `postrider recover` does.
    Recover,
}

/// Where a relay's events come from, and the routes that their columns must fit.
#[derive(Clone)]
pub struct SourceConfig {
    /// The database.
    pub postgres: Target,
    /// The slot's name.
    pub slot: String,
    /// The publication's name.
    pub publication: String,
    /// What a relay does when it finds a hole.
    pub on_hole: OnHole,
    /// The tables. There may be none.
    pub outboxes: Vec<OutboxConfig>,
    /// The routes.
    pub router: Arc<Router>,
}

impl SourceConfig {
    /// Finds the tables, and checks the config against them.
    pub async fn plan(&self, connection: &Connection) -> Result<Plan> {
        self.plan_for(connection, &self.outboxes).await
    }

    /// As [`Self::plan`], for only some of the tables.
    pub(crate) async fn plan_for(
        &self,
        connection: &Connection,
        configs: &[OutboxConfig],
    ) -> Result<Plan> {
        let checkpoint = Checkpoint::load(connection, &self.slot).await?;
        let mut outboxes: Vec<Outbox> = Vec::new();
        for config in configs {
            let table = find_table(connection, &config.table, checkpoint.as_ref()).await?;
            if outboxes.iter().any(|other| other.table.oid == table.oid) {
                let what = format!("table {} is configured twice", table.name());
                return Err(Fault::new(FaultKind::Config, what).with_fix("Remove one [[outbox]]."));
            }
            outboxes.push(
                self.outbox(connection, config, table, checkpoint.as_ref())
                    .await?,
            );
        }
        // A route may name a column that only one of the tables has.
        if configs.len() == self.outboxes.len() {
            let emitted = Relation::emitted(String::new());
            let mut relations: Vec<&Relation> = outboxes
                .iter()
                .map(|outbox| &*outbox.table.relation)
                .collect();
            if relations.is_empty() {
                relations.push(&emitted);
            }
            self.router.check_columns(&relations)?;
        }
        Ok(Plan {
            slot: self.slot.clone(),
            publication: self.publication.clone(),
            outboxes,
            emitted_source: emitted_source(connection, checkpoint.as_ref()).await?,
        })
    }

    /// Checks one `[[outbox]]` against its table.
    async fn outbox(
        &self,
        connection: &Connection,
        config: &OutboxConfig,
        mut table: Table,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Outbox> {
        let guess = mapping::find(
            connection,
            &config.table,
            &config.reading,
            &table,
            checkpoint,
        )
        .await?;
        let mut reading = guess.require_answers(table.name())?;
        reject_generated(&table, &reading)?;
        let binding = reading.bind(&table.relation)?;
        reading.settle(&binding);
        if let Some(checkpoint) = checkpoint {
            let mut history = ColumnHistory::of(checkpoint);
            history.begin(checkpoint, &table, &reading);
            history.require_essentials(table.name(), &binding, &reading, Lsn(u64::MAX))?;
        }
        self.reject_unlisted(connection, &table, &binding, config.after_publish)
            .await?;
        let id_column = binding.column_name(Field::Id);
        settle_identity(connection, &mut table, id_column, checkpoint).await?;
        let outbox = Outbox {
            id_column: id_column.map(str::to_owned),
            configured: config.table.clone(),
            order: oldest_first(&table, &binding),
            published_at: binding.column_name(Field::PublishedAt).map(str::to_owned),
            after_publish: config.after_publish,
            retention: config.retention,
            has_reported_unfit_keys: Arc::default(),
            // The table's identity, and so the source of its events, may just have changed.
            binding: Arc::new(reading.bind(&table.relation)?),
            reading,
            table,
        };
        mapping::require_usable(connection, &outbox, checkpoint).await?;
        cleanup::require_possible(connection, &outbox).await?;
        Ok(outbox)
    }

    /// Fails if the publication's column list leaves out a column that the relay can't do without.
    async fn reject_unlisted(
        &self,
        connection: &Connection,
        table: &Table,
        binding: &Binding,
        after_publish: AfterPublish,
    ) -> Result<()> {
        let unlisted = publication::unlisted_columns(connection, &self.publication, table).await?;
        let require_listed = |column: &str, role: &str| {
            if unlisted.iter().all(|other| other != column) {
                return Ok(());
            }
            Err(Fault::setup(
                format!(
                    "publication {:?} leaves out column {column:?} of table {}, which is {role}",
                    self.publication,
                    table.name()
                ),
                "Add it to the publication's column list, \
                or choose another publication with --publication.",
            ))
        };
        for field in ESSENTIAL
            .into_iter()
            .chain([Field::Payload, Field::DeliverAt])
        {
            for column in binding.columns(field).names() {
                require_listed(column, &format!("the event's {}", field.name()))?;
            }
        }
        if after_publish != AfterPublish::Keep {
            for column in &table.row_key {
                require_listed(&column.name, "what `after_publish` finds rows by")?;
            }
        }
        Ok(())
    }
}

async fn emitted_source(
    connection: &Connection,
    checkpoint: Option<&Checkpoint>,
) -> Result<String> {
    if let Some(stored) = checkpoint.and_then(|known| known.fingerprint.emitted_source.clone()) {
        return Ok(stored);
    }
    let seed = Seed {
        cluster: checkpoint.map(|known| known.cluster),
        ..Seed::default()
    };
    seed.source(connection, EMITTED).await
}

/// The columns that put a table's oldest row first.
fn oldest_first(table: &Table, binding: &Binding) -> Vec<String> {
    let relation = &table.relation;
    let is_number = |name: &&str| {
        relation
            .column(name)
            .is_some_and(|place| relation.columns[place].kind == ColumnKind::Number)
    };
    let row_key: Vec<&str> = table.row_key.iter().map(|column| &*column.name).collect();

    // The first part of a composite key is usually a tenant, and a random id says nothing of age.
    let whole_key = row_key.first().copied().filter(|_| row_key.len() == 1);
    let serials = table.serials.iter().map(String::as_str);
    let counter = serials
        .chain(whole_key)
        .chain(binding.column_name(Field::Id))
        .find(is_number);

    // An event store numbers each aggregate's events in the last part of its key.
    let key = binding.columns(Field::Key);
    let number_within_key = match row_key.split_last() {
        Some((last, rest)) if key.names().iter().any(|part| rest.contains(&&**part)) => {
            Some(*last).filter(is_number)
        }
        _ => None,
    };
    let order = [
        counter,
        binding.column_name(Field::CreatedAt),
        number_within_key,
    ];
    order.into_iter().flatten().map(String::from).collect()
}

/// Replication leaves generated columns out, so a key in one would be lost without a word.
fn reject_generated(table: &Table, reading: &Reading) -> Result<()> {
    let mut relation = Relation::clone(&table.relation);
    for name in &table.generated {
        relation.columns.push(Column {
            name: name.clone(),
            kind: ColumnKind::Text,
        });
    }
    let binding = reading.bind(&Arc::new(relation))?;
    for field in Field::ALL {
        let columns = binding.columns(field);
        if columns
            .names()
            .iter()
            .any(|name| table.generated.contains(name))
        {
            let field = field.name();
            return Err(Fault::setup(
                format!(
                    "the {field} of table {} is a generated column, \
                    which replication does not send",
                    table.name()
                ),
                format!(
                    "Make it an ordinary column, or go without it: columns = {{ {field} = \"\" }}"
                ),
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use postrider_outbox::KeyColumn;

    use super::*;

    /// A table with a payload, these columns of numbers and of text, and this key.
    fn table(numbers: &[&str], texts: &[&str], row_key: &[&str]) -> Table {
        let column = |name: &str, kind| Column {
            name: name.into(),
            kind,
        };
        let mut columns = vec![column("payload", ColumnKind::Json)];
        columns.extend(numbers.iter().map(|name| column(name, ColumnKind::Number)));
        columns.extend(texts.iter().map(|name| column(name, ColumnKind::Text)));
        let key_column = |name: &&str| KeyColumn {
            name: (*name).into(),
            sql_type: String::new(),
        };
        Table {
            oid: 1,
            former_oids: Vec::new(),
            sql_name: "public.outbox".into(),
            sought_as: "outbox".into(),
            sql_schema: "public".into(),
            relation: Arc::new(Relation {
                table: "public.outbox".into(),
                source: String::new(),
                columns,
                backfill: None,
            }),
            identity: Default::default(),
            generated: Vec::new(),
            facts: Vec::new(),
            row_key: row_key.iter().map(key_column).collect(),
            serials: Vec::new(),
            is_logged: true,
            is_partitioned: false,
            is_view: false,
            is_partition: false,
            has_child_tables: false,
        }
    }

    fn order(table: &Table) -> Vec<String> {
        let binding = Binding::new(table.relation.clone(), &TableConfig::default()).unwrap();
        oldest_first(table, &binding)
    }

    #[test]
    fn a_serial_orders_existing_rows_before_a_numeric_id_or_a_time() {
        let mut table = table(&["id", "place"], &["created_at"], &["id"]);
        assert_eq!(order(&table), ["id", "created_at"]);
        table.serials.push("place".into());
        assert_eq!(order(&table), ["place", "created_at"]);
    }

    #[test]
    fn neither_a_random_id_nor_a_tenant_orders_existing_rows() {
        let table = table(&["tenant"], &["id", "created_at"], &["tenant", "id"]);
        assert_eq!(order(&table), ["created_at"]);
    }

    #[test]
    fn an_event_store_is_ordered_by_the_number_within_each_key() {
        let table = table(&["number"], &["aggregate_id"], &["aggregate_id", "number"]);
        assert_eq!(order(&table), ["number"]);
    }

    #[test]
    fn a_generated_column_is_refused_only_if_it_is_a_field_of_the_event() {
        let mut table = table(&["id"], &[], &["id"]);
        table.generated.push("search".into());
        assert_eq!(reject_generated(&table, &Reading::default()), Ok(()));
        table.generated.push("aggregate_id".into());
        let fault = reject_generated(&table, &Reading::default()).unwrap_err();
        assert!(fault.what.starts_with("the key of table public.outbox"));
    }
}
