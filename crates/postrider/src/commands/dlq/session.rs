//! What every `dlq` command works with.

use postrider_admin::operator::{self, Filter};
use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, LetterId, Result};
use postrider_postgres::Connection;
use postrider_relay::{Dispatcher, RelayConfig};

use crate::{cli::Selection, config::Config, output::Format};

/// What to do about a letter that can't be called back.
pub(super) const WHILE_BEING_SENT: &str =
    "Try again once the broker has answered, or stop the relay first.";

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
            ..filter
        })
    }

    pub(super) fn dispatcher(&self) -> Dispatcher<'_> {
        Dispatcher::new(&self.relay, &self.checkpoint)
    }
}

pub(super) fn no_such_letter(id: LetterId) -> Fault {
    Fault::new(FaultKind::Refused, format!("there is no dead letter {id}"))
        .with_fix("It may have been replayed or discarded. See `postrider dlq list`.")
}
