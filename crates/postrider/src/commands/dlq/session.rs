//! What every `dlq` command works with.

use postrider_admin::{
    find_table,
    operator::{self, Filter},
};
use postrider_checkpoint::Checkpoint;
use postrider_event::{Column, Fault, FaultKind, LetterId, Result};
use postrider_postgres::Connection;
use postrider_relay::{Dispatcher, RelayConfig};

use crate::{cli::Selection, config::Config, output::Format};

pub(super) struct Session {
    pub relay: RelayConfig,
    pub connection: Connection,
    checkpoint: Checkpoint,
    format: Format,
}

impl Session {
    pub(super) async fn open(config: &Config, format: Format) -> Result<Self> {
        let relay = config.relay()?;
        let connection = relay.source.postgres.connect().await?;
        let checkpoint = Checkpoint::require(&connection, &relay.source.slot).await?;
        Ok(Self {
            relay,
            connection,
            checkpoint,
            format,
        })
    }

    pub(super) fn slot(&self) -> &str {
        &self.relay.source.slot
    }

    pub(super) fn wants_json(&self) -> bool {
        self.format == Format::Json
    }

    /// Fails on an id that names no letter, before anything is done to the others.
    pub(super) async fn filter(&self, selection: &Selection) -> Result<Filter> {
        let mut filter = Filter::all(self.slot());
        let ids = &selection.ids;
        if !ids.is_empty() {
            filter.ids = Some(ids.clone());
            let found = operator::list(&self.connection, &filter, 0, ids.len() as u64).await?;
            for id in ids {
                if found.binary_search_by_key(id, |entry| entry.id).is_err() {
                    return Err(no_such_letter(*id));
                }
            }
        }
        Ok(Filter {
            state: selection.state.as_deref().map(str::to_lowercase),
            reason: selection.reason.as_deref().map(str::to_lowercase),
            route: selection.route.clone(),
            key: selection.key.clone(),
            since: selection.since,
            kind: selection.kind.clone(),
            event_id: selection.event_id.clone(),
            ..filter
        })
    }

    /// The columns of all outbox tables today. Letters may outlive their table, which then gives none.
    pub(super) async fn outbox_columns(&self) -> Result<Vec<Column>> {
        let mut columns = Vec::new();
        for outbox in &self.relay.source.outboxes {
            match find_table(&self.connection, &outbox.table, Some(&self.checkpoint)).await {
                Ok(table) => columns.extend_from_slice(&table.relation.columns),
                Err(fault) if fault.needs_a_person() => {}
                Err(fault) => return Err(fault),
            }
        }
        Ok(columns)
    }

    pub(super) fn dispatcher(&self) -> Dispatcher<'_> {
        Dispatcher::new(&self.relay, &self.checkpoint)
    }
}

fn no_such_letter(id: LetterId) -> Fault {
    Fault::new(FaultKind::Refused, format!("there is no dead letter {id}"))
        .with_fix("It may have been replayed or discarded. See `postrider dlq list`.")
}
