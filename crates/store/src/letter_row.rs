//! Reads the columns of `postrider.dead_letters` that both the leader and operators need.

use std::sync::Arc;

use bytes::Bytes;
use postrider_event::{DAMAGED, Lsn, Position, Record, Relation, RouteId, Tuple};
use tokio_postgres::{Row, types::PgLsn};

/// The columns that [`RecordReader`] reads, with the operator's edit in place of the original.
pub const RECORD_COLUMNS: &str = "relation, coalesce(edited_tuple, tuple) AS tuple, lsn, ordinal,
    CASE WHEN isfinite(committed_at) THEN (extract(epoch FROM committed_at) * 1000000)::bigint
    END AS committed_micros,
    coalesce(route_id, route) AS route_id, other_routes";

/// Reads records from rows, sharing a relation between neighbours.
#[derive(Default)]
pub struct RecordReader {
    last: Option<(String, Arc<Relation>)>,
}

impl RecordReader {
    /// A row that someone has damaged gives a record of the table [`DAMAGED`], so that it fails alone.
    pub fn read(&mut self, row: &Row) -> Record {
        let tuple = Tuple::take(&mut Bytes::copy_from_slice(row.get("tuple")));
        let relation = self.relation(row.get("relation"));
        let (relation, tuple) = relation.zip(tuple).unwrap_or_else(damaged);
        let committed_at = row
            .get::<_, Option<i64>>("committed_micros")
            .unwrap_or_default();
        Record {
            relation,
            position: position(row),
            committed_at,
            xid: None,
            tuple,
        }
    }

    fn relation(&mut self, json: &str) -> Option<Arc<Relation>> {
        if self.last.as_ref().is_none_or(|(last, _)| last != json) {
            self.last = Some((json.into(), serde_json::from_str(json).ok()?));
        }
        self.last.as_ref().map(|(_, relation)| relation.clone())
    }
}

/// The route that failed.
pub fn route(row: &Row) -> RouteId {
    row.get::<_, &str>("route_id").into()
}

/// The routes that already have the event.
pub fn other_routes(row: &Row) -> Vec<RouteId> {
    let stored: Vec<Option<&str>> = row.try_get("other_routes").unwrap_or_default();
    stored.into_iter().flatten().map(RouteId::from).collect()
}

/// The event's place in commit order.
pub fn position(row: &Row) -> Position {
    Position {
        lsn: Lsn(row.get::<_, PgLsn>("lsn").into()),
        ordinal: row.get::<_, i64>("ordinal") as u64,
    }
}

/// What stands in for a relation and a row that can't be read.
fn damaged() -> (Arc<Relation>, Tuple) {
    let relation = Relation {
        table: DAMAGED.into(),
        source: String::new(),
        columns: Vec::new(),
        backfill: None,
    };
    (Arc::new(relation), Tuple::from_cells(std::iter::empty()))
}

/// A relation or a list of routes, as it is stored.
pub(crate) fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("strings and lists always serialize")
}
