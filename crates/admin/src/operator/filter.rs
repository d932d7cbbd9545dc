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
}

/// The condition for a statement that [`Filter::query`] runs.
pub(super) const MATCHING: &str = "slot = $1 AND ($2 IS NULL OR id = ANY ($2))
    AND ($3 IS NULL OR state = $3)
    AND ($4 IS NULL OR reason = $4) AND ($5 IS NULL OR route = $5) AND ($6 IS NULL OR key = $6)
    AND ($7 IS NULL OR created_at >= $7)";

type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

impl Filter {
    /// Every letter of a relay.
    pub fn all(slot: &str) -> Self {
        Self {
            slot: slot.into(),
            ..Self::default()
        }
    }

    /// One letter of a relay.
    pub fn one(slot: &str, id: LetterId) -> Self {
        Self {
            ids: Some(vec![id]),
            ..Self::all(slot)
        }
    }

    /// Runs `sql`, whose own parameters start at `$8`.
    pub(super) async fn query(
        &self,
        connection: &Connection,
        sql: &str,
        more: &[Parameter<'_>],
    ) -> Result<Vec<Row>> {
        let own: [Parameter<'_>; 7] = [
            (&self.slot, Type::TEXT),
            (&self.ids, Type::INT8_ARRAY),
            (&self.state, Type::TEXT),
            (&self.reason, Type::TEXT),
            (&self.route, Type::TEXT),
            (&self.key, Type::TEXT),
            (&self.since, Type::TIMESTAMPTZ),
        ];
        connection.rows(sql, &[&own, more].concat()).await
    }
}
