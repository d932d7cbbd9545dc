//! Which dead letters an operator means.

use postrider_event::{LetterId, Result};
use postrider_postgres::Connection;
use tokio_postgres::{
    Row,
    types::{ToSql, Type},
};

/// Selects letters. All conditions that are set must hold.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The relay that they belong to.
    pub slot: String,
    /// Any of these ids.
    pub ids: Option<Vec<LetterId>>,
    /// This state.
    pub state: Option<String>,
    /// This reason.
    pub reason: Option<String>,
    /// This route.
    pub route: Option<String>,
    /// This key.
    pub key: Option<String>,
    /// Parked at or after this time.
    pub since: Option<std::time::SystemTime>,
    /// This type of event.
    pub kind: Option<String>,
    /// This event id.
    pub event_id: Option<String>,
}

/// The condition for a statement that [`Filter::query`] runs.
pub(super) const MATCHING: &str = "slot = $1 AND ($2 IS NULL OR id = ANY ($2))
    AND ($3 IS NULL OR state = $3)
    AND ($4 IS NULL OR reason = $4) AND ($5 IS NULL OR route = $5) AND ($6 IS NULL OR key = $6)
    AND ($7 IS NULL OR created_at >= $7)
    AND ($8 IS NULL OR type = $8) AND ($9 IS NULL OR event_id = $9)";

/// The columns that an event's letters share. Those of `postrider.store_failed` can share a position.
pub(super) const EVENT: &str = "lsn, ordinal, event_id";

type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

impl Filter {
    /// Every letter of a relay.
    pub fn all(slot: &str) -> Self {
        Self {
            slot: slot.into(),
            ..Self::default()
        }
    }

    /// Runs `sql`, whose own parameters start at `$10`.
    pub(super) async fn query(
        &self,
        connection: &Connection,
        sql: &str,
        more: &[Parameter<'_>],
    ) -> Result<Vec<Row>> {
        let own: [Parameter<'_>; 9] = [
            (&self.slot, Type::TEXT),
            (&self.ids, Type::INT8_ARRAY),
            (&self.state, Type::TEXT),
            (&self.reason, Type::TEXT),
            (&self.route, Type::TEXT),
            (&self.key, Type::TEXT),
            (&self.since, Type::TIMESTAMPTZ),
            (&self.kind, Type::TEXT),
            (&self.event_id, Type::TEXT),
        ];
        connection.rows(sql, &[&own, more].concat()).await
    }
}
