//! What a relay is told to read, and what that comes to in one database.

use std::{sync::Arc, time::Duration};

use postrider_checkpoint::Checkpoint;
use postrider_event::{ColumnKind, Fault, Lsn, Relation, Result};
use postrider_outbox::{AfterPublish, Outbox, Plan, Table, cleanup};
use postrider_postgres::{Connection, Target};
use postrider_replication::publication;
use postrider_routing::{Binding, Field, Router, TableConfig};

use crate::{
    column_history::{ColumnHistory, ESSENTIAL},
    tables::find_table,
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

/// Where a relay's events come from, and the routes that their columns must fit.
#[derive(Clone)]
pub struct SourceConfig {
    /// The database.
    pub postgres: Target,
    /// The slot's name.
    pub slot: String,
    /// The publication's name.
    pub publication: String,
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
    pub async fn plan_for(
        &self,
        connection: &Connection,
        configs: &[OutboxConfig],
    ) -> Result<Plan> {
        let checkpoint = Checkpoint::load(connection, &self.slot).await?;
        let mut outboxes: Vec<Outbox> = Vec::new();
        for config in configs {
            let table = find_table(connection, &config.table, checkpoint.as_ref()).await?;
            if outboxes.iter().any(|other| other.table.oid == table.oid) {
                return Err(Fault::setup(
                    format!("table {} is configured twice", table.name()),
                    "Remove one [[outbox]].",
                ));
            }
            reject_generated(&table, &config.reading)?;
            let binding = Binding::new(table.relation.clone(), &config.reading)?;
            if let Some(checkpoint) = &checkpoint {
                let mut history = ColumnHistory::of(checkpoint);
                history.begin(checkpoint, &table, &config.reading);
                history.require_essentials(
                    table.name(),
                    &binding,
                    &config.reading,
                    Lsn(u64::MAX),
                )?;
            }
            self.reject_unlisted(connection, &table, &binding, config.after_publish)
                .await?;
            let column = |field| binding.column_name(field).map(str::to_owned);
            let outbox = Outbox {
                configured: config.table.clone(),
                order: oldest_first(&table, &binding),
                published_at: column(Field::PublishedAt),
                after_publish: config.after_publish,
                retention: config.retention,
                has_reported_unfit_keys: Arc::default(),
                table,
            };
            cleanup::require_possible(connection, &outbox).await?;
            outboxes.push(outbox);
        }
        if configs.len() == self.outboxes.len() {
            let emitted = Relation::emitted(String::new());
            let tables: Vec<&Relation> = outboxes
                .iter()
                .map(|outbox| &*outbox.table.relation)
                .collect();
            self.router.check_columns(&if tables.is_empty() {
                vec![&emitted]
            } else {
                tables
            })?;
        }
        Ok(Plan {
            slot: self.slot.clone(),
            publication: self.publication.clone(),
            outboxes,
        })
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
        let fields = ESSENTIAL.into_iter().chain([Field::Payload]);
        let for_events = fields.filter_map(|field| {
            Some((
                binding.column_name(field)?,
                format!("the event's {}", field.name()),
            ))
        });
        let for_cleanup = table
            .row_key
            .iter()
            .filter(|_| after_publish != AfterPublish::Keep);
        let mut needed = for_events.chain(
            for_cleanup.map(|key| (&*key.name, "what `after_publish` finds rows by".into())),
        );
        match needed.find(|(column, _)| unlisted.iter().any(|other| other == column)) {
            None => Ok(()),
            Some((column, role)) => Err(Fault::setup(
                format!(
                    "publication {:?} leaves out column {column:?} of table {}, which is {role}",
                    self.publication,
                    table.name()
                ),
                "Add it to the publication's column list, or choose another publication with --publication.",
            )),
        }
    }
}

/// The columns that put a table's oldest row first.
fn oldest_first(table: &Table, binding: &Binding) -> Vec<String> {
    let is_number = |name: &&str| {
        table
            .relation
            .column(name)
            .is_some_and(|place| table.relation.columns[place].kind == ColumnKind::Number)
    };
    let row_key: Vec<&str> = table.row_key.iter().map(|key| &*key.name).collect();
    // The first part of a composite key is usually a tenant, and a random id says nothing of age.
    let whole_key = row_key.first().copied().filter(|_| row_key.len() == 1);
    let numeric_ids = whole_key
        .into_iter()
        .chain(binding.column_name(Field::Id))
        .filter(is_number);
    let serials = table.serials.iter().map(String::as_str).filter(is_number);
    // An event store numbers each aggregate's events in the last part of its key.
    let per_key = match (row_key.split_last(), binding.column_name(Field::Key)) {
        (Some((last, rest)), Some(key)) if rest.contains(&key) => Some(*last).filter(is_number),
        _ => None,
    };
    let counter = serials.chain(numeric_ids).next();
    counter
        .into_iter()
        .chain(binding.column_name(Field::CreatedAt))
        .chain(per_key)
        .map(String::from)
        .collect()
}

/// Replication leaves generated columns out, so a key in one would be lost without a word.
fn reject_generated(table: &Table, reading: &TableConfig) -> Result<()> {
    let mut relation = Relation::clone(&table.relation);
    let generated = table.generated.iter().map(|name| postrider_event::Column {
        name: name.clone(),
        kind: ColumnKind::Text,
    });
    relation.columns.extend(generated);
    let binding = Binding::new(Arc::new(relation), reading)?;
    match Field::ALL.into_iter().find(|&field| {
        binding
            .column_name(field)
            .is_some_and(|name| table.generated.iter().any(|g| g == name))
    }) {
        None => Ok(()),
        Some(field) => Err(Fault::setup(
            format!(
                "the {} of table {} is a generated column, which replication does not send",
                field.name(),
                table.name()
            ),
            format!(
                "Make it an ordinary column, or go without it: columns = {{ {} = \"\" }}",
                field.name()
            ),
        )),
    }
}
