//! What an operator reads and asks for.

mod filter;
mod listing;
mod repair;
mod table_rows;

use std::time::{Duration, Instant};

use postrider_engine::{Whereabouts, may_request};
use postrider_event::{LetterId, Request, Result};
use postrider_postgres::Connection;
use postrider_store::sending;
use tokio_postgres::types::Type;

pub use self::{
    filter::Filter,
    listing::{Entry, Group, Stored, count_events, first_holding, list, records, summary},
    repair::{Candidate, Effect, NewRow, Reach, Repair, Rewrite},
    table_rows::{NotRead, TableRows},
};
use self::{filter::MATCHING, repair::SENDING_PATIENCE};

/// Runs `change` in a transaction during which the leader loads no letter. It is given the selected
/// letters that the leader is sending, and still is after a short wait.
async fn beside_leader<T>(
    connection: &Connection,
    filter: &Filter,
    change: impl AsyncFn(Vec<LetterId>) -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    let sql = format!("SELECT id FROM postrider.dead_letters WHERE {MATCHING} AND id = ANY ($10)");
    loop {
        let attempt = async {
            let all = sending::lock_and_list(connection, &filter.slot).await?;
            let selected = filter
                .query(connection, &sql, &[(&all, Type::INT8_ARRAY)])
                .await?;
            if !selected.is_empty() && started.elapsed() < SENDING_PATIENCE {
                return Ok(None);
            }
            change(selected.iter().map(|row| row.get("id")).collect())
                .await
                .map(Some)
        };
        match connection.atomically(attempt).await? {
            Some(done) => return Ok(done),
            None => tokio::time::sleep(SENDING_PATIENCE / 20).await,
        }
    }
}

/// What an operator can ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Send the letters through today's routes, this far apart.
    Replay(Duration),
    /// Drop them.
    Discard,
}

/// The letters that a request applies to.
#[derive(Clone, Debug)]
pub struct Requested {
    /// How many they are.
    pub count: u64,
    /// How many more were selected, and left alone: by a discard because they are being sent, and by a
    /// replay because they are to be discarded.
    pub refused: u64,
    /// What was asked for.
    pub action: Action,
    /// As an `int8multirange`, in which a million neighbours take a few bytes.
    ids: Option<String>,
}

/// Records a request for the leader, on those letters for which [`may_request`] allows it.
pub async fn request(
    connection: &Connection,
    filter: &Filter,
    action: Action,
) -> Result<Requested> {
    if action != Action::Discard {
        // A replay is allowed wherever its letter is, so it need not wait for the leader.
        return record(connection, filter, action, MATCHING, &[]).await;
    }
    let discard = async |being_sent: Vec<LetterId>| {
        let requested = record(connection, filter, action, MATCHING, &being_sent).await?;
        let sql = "UPDATE postrider.checkpoints SET discarded_at = now(),
                discarded = $2::int8multirange
                + CASE WHEN discarded_at > now() - interval '1 day' THEN discarded ELSE '{}' END
            WHERE slot = $1 AND $2 IS NOT NULL";
        connection
            .rows(
                sql,
                &[(&filter.slot, Type::TEXT), (&requested.ids, Type::TEXT)],
            )
            .await?;
        Ok(requested)
    };
    beside_leader(connection, filter, discard).await
}

/// Inside the transaction of a [`Repair`], asks for a replay of the selected letters that it has written.
pub async fn replay_repaired(
    connection: &Connection,
    filter: &Filter,
    spacing: Duration,
) -> Result<Requested> {
    let condition = format!("{MATCHING} AND xmin = (SELECT pg_current_xact_id()::xid)");
    record(connection, filter, Action::Replay(spacing), &condition, &[]).await
}

/// The cases in which a request is accepted, as the columns of a table.
#[derive(Default)]
struct AcceptedCases {
    /// The name of the letter's pending request, or nothing.
    pending: Vec<&'static str>,
    is_being_sent: Vec<bool>,
}

impl AcceptedCases {
    fn of(request: Request) -> Self {
        let mut cases = Self::default();
        for pending in Request::ALL.map(Some).into_iter().chain([None]) {
            for whereabouts in Whereabouts::ALL {
                if may_request(request, pending, whereabouts) {
                    cases.pending.push(pending.map_or("", Request::name));
                    cases
                        .is_being_sent
                        .push(whereabouts == Whereabouts::BeingSent);
                }
            }
        }
        cases
    }
}

async fn record(
    connection: &Connection,
    filter: &Filter,
    action: Action,
    condition: &str,
    being_sent: &[LetterId],
) -> Result<Requested> {
    let (request, spacing) = match action {
        Action::Replay(spacing) => (Request::Replay, spacing.as_secs_f64()),
        Action::Discard => (Request::Discard, 0.0),
    };
    let sql = format!(
        "WITH chosen AS (SELECT id, row_number() OVER (ORDER BY id) AS n FROM postrider.dead_letters WHERE {condition}),
        asked AS (UPDATE postrider.dead_letters d SET request = $10, revision = revision + 1, updated_at = now(),
                due_at = now() + (n - 1) * $11 * interval '1 second'
            FROM chosen WHERE d.id = chosen.id
                AND (coalesce(request, ''), d.id IN (SELECT unnest($12))) IN (SELECT * FROM unnest($13, $14))
            RETURNING d.id)
        SELECT count(*) AS count, (SELECT count(*) FROM chosen) - count(*) AS refused,
            range_agg(int8range(id, id + 1))::text AS ids FROM asked"
    );
    let accepted = AcceptedCases::of(request);
    let more = [
        (&request.name() as _, Type::TEXT),
        (&spacing as _, Type::FLOAT8),
        (&being_sent as _, Type::INT8_ARRAY),
        (&accepted.pending as _, Type::TEXT_ARRAY),
        (&accepted.is_being_sent as _, Type::BOOL_ARRAY),
    ];
    let row = &filter.query(connection, &sql, &more).await?[0];
    let count = |column| row.get::<_, i64>(column) as u64;
    Ok(Requested {
        count: count("count"),
        refused: count("refused"),
        action,
        ids: row.get("ids"),
    })
}

/// How far the leader has got with a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// Letters that it has yet to get to.
    pub pending: u64,
    /// Letters that failed again.
    pub failed: u64,
    /// Letters that wait for an earlier one of their key, which itself waits.
    pub held: u64,
    /// Letters of a replay that someone has discarded since.
    pub discarded: u64,
}

/// What has become of these letters. Those that are not counted are gone.
pub async fn outcome(
    connection: &Connection,
    slot: &str,
    requested: &Requested,
) -> Result<Outcome> {
    let sql = "WITH stuck AS (SELECT lane, min(id) AS id FROM postrider.dead_letters
            WHERE slot = $1 AND lane IS NOT NULL AND state <> 'held' AND request IS NULL
            GROUP BY lane),
        withdrawn AS (SELECT coalesce((SELECT discarded * $2::int8multirange
            FROM postrider.checkpoints WHERE slot = $1 AND $3), '{}') AS ids)
        SELECT count(*) AS remaining,
            count(*) FILTER (WHERE request IS NULL AND state <> 'held') AS failed,
            count(*) FILTER (WHERE request IS NULL AND state = 'held' AND stuck.id < d.id) AS held,
            (SELECT coalesce(sum(upper(run) - lower(run)), 0)::bigint FROM withdrawn, unnest(ids) run)
                AS discarded
        FROM postrider.dead_letters d LEFT JOIN stuck USING (lane)
        WHERE d.id <@ (SELECT $2::int8multirange - ids FROM withdrawn)";
    let is_replay = requested.action != Action::Discard;
    let parameters = [
        (&slot as _, Type::TEXT),
        (&requested.ids as _, Type::TEXT),
        (&is_replay as _, Type::BOOL),
    ];
    let row = connection.row(sql, &parameters).await?;
    let count = |column| row.get::<_, i64>(column) as u64;
    Ok(Outcome {
        pending: count("remaining") - count("failed") - count("held"),
        failed: count("failed"),
        held: count("held"),
        discarded: count("discarded"),
    })
}
