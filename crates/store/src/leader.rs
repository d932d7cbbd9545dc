//! What the leader reads and writes.

mod changes;
mod insertion;
mod verdicts;

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use postrider_event::{
    Delivered, Due, Fetch, Fetched, Hold, KeyId, Letter, LetterId, LetterState, Position, Request,
    Result, Revision, RouteId, Scope, Sink,
};
use postrider_postgres::Connection;
use tokio_postgres::{
    Row,
    types::{PgLsn, Type},
};

pub use self::{changes::apply, insertion::insert};
use crate::{
    letter_row::{self, RECORD_COLUMNS, RecordReader},
    sending,
};

/// How long the leader waits when an operator is changing letters.
const OPERATOR_PAUSE: Duration = Duration::from_millis(20);

/// Gives today's ids to some of the letters that know their routes only by name, as the first release
/// stored them. Returns how many it changed, which is 0 once none is left.
pub async fn replace_bare_names(
    connection: &Connection,
    slot: &str,
    routes: &[RouteId],
) -> Result<usize> {
    let sql = "UPDATE postrider.dead_letters
        SET route_id = coalesce($3[array_position($2, route)], route),
            other_routes = ARRAY(SELECT coalesce($3[array_position($2, other)], other)
                FROM unnest(other_routes) other)
        WHERE id = ANY (ARRAY(SELECT id FROM postrider.dead_letters
            WHERE slot = $1 AND route_id IS NULL AND other_routes <> '{}' LIMIT 5000))
        RETURNING id";
    let names: Vec<&str> = routes.iter().map(RouteId::name).collect();
    let ids: Vec<&str> = routes.iter().map(RouteId::as_str).collect();
    let parameters = [
        (&slot as _, Type::TEXT),
        (&names as _, Type::TEXT_ARRAY),
        (&ids as _, Type::TEXT_ARRAY),
    ];
    Ok(connection.rows(sql, &parameters).await?.len())
}

/// The letters that keys are waiting for, oldest first.
pub async fn holds(connection: &Connection, slot: &str) -> Result<Vec<Hold>> {
    let sql = "SELECT id, lane, state <> $2 AS blocked,
            coalesce(route_id, route) AS route_id, is_for_one_route,
            id <= rerouted_until AS is_rerouted, CASE WHEN id <= rerouted_until THEN other_routes END AS other_routes
        FROM postrider.dead_letters,
            (SELECT rerouted_until FROM postrider.checkpoints WHERE slot = $1) checkpoint
        WHERE slot = $1 AND lane IS NOT NULL ORDER BY id";
    let rows = connection
        .rows(
            sql,
            &[(&slot, Type::TEXT), (&LetterState::Held.name(), Type::TEXT)],
        )
        .await?;
    Ok(rows
        .iter()
        .map(|row| Hold {
            id: row.get("id"),
            key: key_id(row.get("lane")),
            route: letter_row::route(row),
            is_for_one_route: row.get("is_for_one_route"),
            blocked: row.get("blocked"),
            rerouted_past: row
                .get::<_, bool>("is_rerouted")
                .then(|| letter_row::other_routes(row)),
        })
        .collect())
}

/// A key that letters hold.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names are the columns'")]
pub struct HeldKey {
    pub aggregate: Option<String>,
    pub key: Option<String>,
    pub letters: u64,
}

/// The keys that the most letters hold.
pub async fn most_held_keys(
    connection: &Connection,
    slot: &str,
    limit: i64,
) -> Result<Vec<HeldKey>> {
    let sql = "SELECT aggregate, key, count(*) AS letters FROM postrider.dead_letters
        WHERE slot = $1 AND lane IS NOT NULL GROUP BY aggregate, key ORDER BY letters DESC, min(id) LIMIT $2";
    let parameters = [(&slot as _, Type::TEXT), (&limit as _, Type::INT8)];
    let rows = connection.rows(sql, &parameters).await?;
    let held = |row: &Row| HeldKey {
        aggregate: row.get("aggregate"),
        key: row.get("key"),
        letters: row.get::<_, i64>("letters") as u64,
    };
    Ok(rows.iter().map(held).collect())
}

/// The column that stores it is named `lane`.
fn key_id(stored: i64) -> KeyId {
    KeyId(stored as u64)
}

/// A place in the order of requests and retries. Going on from one skips the index entries that finished
/// letters leave behind until a vacuum, and also any letter that has since been put before it.
#[derive(Clone, Copy, Debug)]
pub struct Bookmark(SystemTime, LetterId);

impl Bookmark {
    /// Before every letter.
    pub const START: Self = Self(UNIX_EPOCH, 0);
}

/// Loads letters for the leader of this epoch to act on, and lists them as being sent.
pub async fn fetch(
    connection: &Connection,
    slot: &str,
    epoch: i64,
    wanted: &Fetch,
    from: Bookmark,
) -> Result<Fetched> {
    let work = async {
        if !sending::try_lock(connection, slot).await? {
            // The leader asks again at once, and its saves go on in between.
            tokio::time::sleep(OPERATOR_PAUSE).await;
            return Ok(Fetched::default());
        }
        let fetched = load(connection, slot, wanted, from).await?;
        let letters = fetched.letters.iter();
        let ids: Vec<_> = letters.map(|letter| letter.revision.id).collect();
        if !ids.is_empty() {
            sending::claim(connection, slot, epoch, &ids).await?;
        }
        Ok(fetched)
    };
    connection.atomically(work).await
}

/// Those of these letters that are no longer in the table.
pub async fn missing(connection: &Connection, ids: &[LetterId]) -> Result<Vec<LetterId>> {
    if ids.is_empty() {
        return Ok(Vec::new());
    }
    let sql = "SELECT wanted FROM unnest($1) wanted
        WHERE NOT EXISTS (SELECT FROM postrider.dead_letters WHERE id = wanted)";
    Ok(connection
        .rows(sql, &[(&ids, Type::INT8_ARRAY)])
        .await?
        .iter()
        .map(|row| row.get("wanted"))
        .collect())
}

async fn load(
    connection: &Connection,
    slot: &str,
    wanted: &Fetch,
    from: Bookmark,
) -> Result<Fetched> {
    let kind = match wanted.scope {
        Scope::All => "",
        // This reads the sink and the destination out of a route's id, as `RouteId` lays it out.
        Scope::Except(_) => {
            "AND (request = 'discard' OR NOT CASE WHEN route_id LIKE '% [% % %]'
                THEN coalesce($10[array_position($9, rtrim(split_part(route_id, ' ', -1), ']'))],
                    ltrim(split_part(route_id, ' ', -3), '['))
                ELSE 'amqp' END = ANY ($8))"
        }
        Scope::OnlyDiscards => "AND request = 'discard'",
    };
    let left_out: Vec<String> = match &wanted.scope {
        Scope::Except(sinks) => sinks.iter().map(Sink::to_string).collect(),
        Scope::All | Scope::OnlyDiscards => Vec::new(),
    };
    let homes = wanted.homes.iter();
    let destinations: Vec<_> = homes
        .clone()
        .map(|home| format!("{:016x}", home.destination))
        .collect();
    let sinks_today: Vec<_> = homes.map(|home| home.sink.to_string()).collect();
    let sql = format!(
        "WITH chosen AS (SELECT unnest($2) AS id UNION (
            SELECT id FROM postrider.dead_letters WHERE slot = $1 AND due_at <= now() AND (due_at, id) >= ($6, $7)
            {kind} AND id NOT IN (SELECT unnest($3)) ORDER BY due_at, id LIMIT $4)),
        sized AS (SELECT id, d.id IS NULL AS missing, sum(octet_length(coalesce(edited_tuple, tuple)))
                OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
            FROM chosen LEFT JOIN postrider.dead_letters d USING (id))
        SELECT id, missing, revision, lane, request, due_at <= now() AS due, attempts,
            {RECORD_COLUMNS}
        FROM sized LEFT JOIN postrider.dead_letters USING (id) WHERE coalesce(bytes_before, 0) < $5 ORDER BY id"
    );
    let parameters = [
        (&slot as _, Type::TEXT),
        (&wanted.released as _, Type::INT8_ARRAY),
        (&wanted.busy as _, Type::INT8_ARRAY),
        (&(wanted.due as i64) as _, Type::INT8),
        (&(wanted.bytes as i64) as _, Type::INT8),
        (&from.0 as _, Type::TIMESTAMPTZ),
        (&from.1 as _, Type::INT8),
        (&left_out as _, Type::TEXT_ARRAY),
        (&destinations as _, Type::TEXT_ARRAY),
        (&sinks_today as _, Type::TEXT_ARRAY),
    ];
    let mut fetched = Fetched::default();
    let mut records = RecordReader::default();
    for row in connection.rows(&sql, &parameters).await? {
        if row.get("missing") {
            fetched.missing.push(row.get("id"));
            continue;
        }
        fetched.letters.push(Letter {
            revision: Revision {
                id: row.get("id"),
                number: row.get("revision"),
            },
            holds: row.get::<_, Option<i64>>("lane").map(key_id),
            request: Request::ALL
                .into_iter()
                .find(|request| row.get::<_, Option<&str>>("request") == Some(request.name())),
            due: match row.get("due") {
                Some(true) => Due::Now,
                Some(false) => Due::Later,
                None => Due::Never,
            },
            attempts: row.get::<_, i32>("attempts").max(0) as u32,
            route: letter_row::route(&row),
            other_routes: letter_row::other_routes(&row),
            record: Arc::new(records.read(&row)),
        });
    }
    Ok(fetched)
}

/// The request or retry that is due first.
#[derive(Clone, Copy, Debug)]
pub struct NextDue {
    /// How long until it is due. Zero if it already is.
    pub wait: Duration,
    /// Its place.
    pub place: Bookmark,
}

/// The first request or retry at or after `from`, if there is one.
pub async fn next_due(
    connection: &Connection,
    slot: &str,
    from: Bookmark,
) -> Result<Option<NextDue>> {
    let sql = "SELECT extract(epoch FROM due_at - now())::float8 AS wait, due_at, id
        FROM postrider.dead_letters
        WHERE slot = $1 AND due_at < now() + interval '100 years' AND (due_at, id) >= ($2, $3)
        ORDER BY due_at, id LIMIT 1";
    let parameters = [
        (&slot as _, Type::TEXT),
        (&from.0 as _, Type::TIMESTAMPTZ),
        (&from.1 as _, Type::INT8),
    ];
    let next = connection.rows(sql, &parameters).await?.pop();
    Ok(next.map(|row| NextDue {
        wait: Duration::try_from_secs_f64(row.get("wait")).unwrap_or_default(),
        place: Bookmark(row.get("due_at"), row.get("id")),
    }))
}

/// The positions, among those of `events`, that still have a dead letter or are still scheduled for a route.
pub async fn undelivered(
    connection: &Connection,
    slot: &str,
    events: &[Delivered],
) -> Result<HashSet<Position>> {
    let lsns: Vec<PgLsn> = events
        .iter()
        .map(|event| event.record.position.lsn.0.into())
        .collect();
    let ordinals: Vec<i64> = events
        .iter()
        .map(|event| event.record.position.ordinal as i64)
        .collect();
    let sql = "SELECT lsn, ordinal FROM unnest($2, $3) AS wanted(lsn, ordinal)
        JOIN postrider.dead_letters USING (lsn, ordinal) WHERE slot = $1
        UNION ALL SELECT lsn, ordinal FROM unnest($2, $3) AS wanted(lsn, ordinal)
        JOIN postrider.scheduled USING (lsn, ordinal) WHERE slot = $1 AND settled_routes IS NOT NULL";
    let parameters = [
        (&slot as _, Type::TEXT),
        (&lsns as _, Type::PG_LSN_ARRAY),
        (&ordinals as _, Type::INT8_ARRAY),
    ];
    Ok(connection
        .rows(sql, &parameters)
        .await?
        .iter()
        .map(letter_row::position)
        .collect())
}
