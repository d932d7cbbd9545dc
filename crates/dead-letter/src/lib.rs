//! The `postrider.dead_letters` table.
//!
//! Operators only record requests ([`operator`]). The leader carries them out, and every change it
//! makes is part of its fenced save ([`leader`]).

mod large;
pub mod leader;
pub mod operator;
mod sending;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use postrider_event::{DAMAGED, Failure, Lane, Lsn, Position, Record, Relation, RouteId, Tuple};
use tokio_postgres::{Row, types::PgLsn};

/// A dead letter's id. Among the letters of one key, it rises in commit order.
pub type LetterId = i64;

/// What a dead letter is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// An operator.
    Dead,
    /// Its next attempt.
    Retrying,
    /// An earlier event of its key.
    Held,
}

impl State {
    /// Every state.
    pub const ALL: [Self; 3] = [Self::Dead, Self::Retrying, Self::Held];

    /// The name that is stored and shown.
    pub fn name(self) -> &'static str {
        match self {
            Self::Dead => "dead",
            Self::Retrying => "retrying",
            Self::Held => "held",
        }
    }
}

/// Where a message stands after a failure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    /// What it now waits for.
    pub state: State,
    /// What went wrong.
    pub failure: Failure,
    /// How often it has been tried.
    pub attempts: u32,
    /// How long until the next attempt.
    pub retry_in: Option<Duration>,
    /// The lane that must wait for it.
    pub holds: Option<Lane>,
}

/// A message that becomes a dead letter.
#[derive(Clone, Debug)]
pub struct NewLetter {
    /// The original record.
    pub record: Arc<Record>,
    /// The route that failed. Empty if none matched.
    pub route: RouteId,
    /// The other routes that took the same record.
    pub other_routes: Vec<RouteId>,
    /// Where it stands.
    pub verdict: Verdict,
}

/// What the leader did with a stored letter.
#[derive(Clone, Debug)]
pub enum Change {
    /// It was delivered or discarded.
    Remove,
    /// It is to be sent as soon as the letters before it are out of the way.
    Queue,
    /// It failed again, though these routes took it.
    Fail(Verdict, Vec<RouteId>),
}

/// Which version of which letter the leader acted on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    /// The letter.
    pub id: LetterId,
    /// How many requests it had had.
    pub number: i32,
}

/// What is asked of a stored letter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Nothing.
    None,
    /// A replay or a retry, but not yet.
    Later,
    /// A replay or a retry.
    Send,
    /// To be dropped.
    Discard,
}

/// A stored letter, as the leader needs it.
#[derive(Clone, Debug)]
pub struct Letter {
    /// Its id and version.
    pub revision: Revision,
    /// The lane that waits for it.
    pub holds: Option<Lane>,
    /// What is asked of it.
    pub request: Request,
    /// How often it has been tried.
    pub attempts: u32,
    /// The route that failed.
    pub route: RouteId,
    /// The routes that already have its event.
    pub other_routes: Vec<RouteId>,
    /// Its record, as edited.
    pub record: Arc<Record>,
}

/// A stored letter that a key waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    /// The letter.
    pub id: LetterId,
    /// Its key's lane.
    pub lane: Lane,
    /// Whether it waits for more than the letters before it.
    pub blocked: bool,
}

/// The columns that [`RecordReader`] reads, with the operator's edit in place of the original.
const RECORD_COLUMNS: &str = "relation, coalesce(edited_tuple, tuple) AS tuple, lsn, ordinal,
    CASE WHEN isfinite(committed_at) THEN (extract(epoch FROM committed_at) * 1000000)::bigint END AS committed_micros,
    coalesce(route_id, route) AS route_id, other_routes";

/// Reads records from rows, sharing a relation between neighbours.
#[derive(Default)]
struct RecordReader {
    last: Option<(String, Arc<Relation>)>,
}

impl RecordReader {
    /// A row that someone has damaged gives a record of the table [`DAMAGED`], so that it fails alone.
    fn read(&mut self, row: &Row) -> Record {
        let tuple = Tuple::take(&mut Bytes::copy_from_slice(row.get("tuple")));
        let (relation, tuple) = self.relation(row.get("relation")).zip(tuple).unwrap_or_else(|| {
            let relation = Relation { table: DAMAGED.into(), source: String::new(), columns: Vec::new() };
            (Arc::new(relation), Tuple::from_cells(std::iter::empty()))
        });
        let committed_at = row.get::<_, Option<i64>>("committed_micros").unwrap_or_default();
        Record { relation, position: position(row), committed_at, xid: None, tuple }
    }

    fn relation(&mut self, json: &str) -> Option<Arc<Relation>> {
        if self.last.as_ref().is_none_or(|(last, _)| last != json) {
            self.last = Some((json.into(), serde_json::from_str(json).ok()?));
        }
        self.last.as_ref().map(|(_, relation)| relation.clone())
    }
}

fn route(row: &Row) -> RouteId {
    row.get::<_, &str>("route_id").into()
}

fn other_routes(row: &Row) -> Vec<RouteId> {
    let stored: Vec<Option<&str>> = row.try_get("other_routes").unwrap_or_default();
    stored.into_iter().flatten().map(RouteId::from).collect()
}

fn position(row: &Row) -> Position {
    Position { lsn: Lsn(row.get::<_, PgLsn>("lsn").into()), ordinal: row.get::<_, i64>("ordinal") as u64 }
}
