//! What the leader reads and writes.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use postrider_event::{
    Change, Due, EventLabels, Fetch, Fetched, Hold, KeyId, Letter, LetterId, LetterState,
    NewLetter, Position, Record, Relation, Request, Result, Revision, RouteId, Verdict,
};
use postrider_postgres::Connection;
use tokio_postgres::types::{PgLsn, Type};

use crate::{
    large,
    letter_row::{self, RECORD_COLUMNS, RecordReader},
    sending,
};

/// How long the leader waits when an operator is changing letters.
const OPERATOR_PAUSE: Duration = Duration::from_millis(20);

/// A set of verdicts as one array per column.
#[derive(Default)]
struct VerdictColumns<'a> {
    states: Vec<&'static str>,
    reasons: Vec<&'static str>,
    errors: Vec<&'a [u8]>,
    attempts: Vec<i32>,
    retry_seconds: Vec<Option<f64>>,
    lanes: Vec<Option<i64>>,
}

impl<'a> FromIterator<&'a Verdict> for VerdictColumns<'a> {
    fn from_iter<I: IntoIterator<Item = &'a Verdict>>(verdicts: I) -> Self {
        let mut columns = Self::default();
        for verdict in verdicts {
            columns.states.push(verdict.state.name());
            columns.reasons.push(verdict.failure.reason.name());
            columns.errors.push(verdict.failure.detail.as_bytes());
            columns.attempts.push(verdict.attempts as i32);
            columns
                .retry_seconds
                .push(verdict.retry_in.map(|wait| wait.as_secs_f64()));
            columns.lanes.push(verdict.holds.map(|lane| lane.0 as i64));
        }
        columns
    }
}

impl VerdictColumns<'_> {
    const NAMES: &'static str = "state, reason, error, attempts, retry_seconds, lane";

    fn parameters(&self) -> Vec<(&(dyn tokio_postgres::types::ToSql + Sync), Type)> {
        vec![
            (&self.states, Type::TEXT_ARRAY),
            (&self.reasons, Type::TEXT_ARRAY),
            (&self.errors, Type::BYTEA_ARRAY),
            (&self.attempts, Type::INT4_ARRAY),
            (&self.retry_seconds, Type::FLOAT8_ARRAY),
            (&self.lanes, Type::INT8_ARRAY),
        ]
    }
}

fn json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("strings and lists always serialize")
}

/// Stores letters inside the caller's transaction, and returns their ids in the same order.
pub async fn insert(
    connection: &Connection,
    slot: &str,
    letters: &[NewLetter],
    labels: &[EventLabels],
) -> Result<Vec<LetterId>> {
    if letters.is_empty() {
        return Ok(Vec::new());
    }
    let mut relations: Vec<&Arc<Relation>> = Vec::new();
    let relation_numbers: Vec<i32> = (letters.iter().map(|letter| &letter.record.relation))
        .map(|relation| {
            let known = relations
                .iter()
                .position(|known| Arc::ptr_eq(known, relation));
            1 + known.unwrap_or_else(|| (relations.len(), relations.push(relation)).0) as i32
        })
        .collect();
    let relations: Vec<String> = relations.iter().map(json).collect();
    let records = || letters.iter().map(|letter| &letter.record);
    let lsns: Vec<PgLsn> = records()
        .map(|record| record.position.lsn.0.into())
        .collect();
    let ordinals: Vec<i64> = records()
        .map(|record| record.position.ordinal as i64)
        .collect();
    let times: Vec<i64> = records().map(|record| record.committed_at).collect();
    let mut tuples: Vec<Option<&[u8]>> = records()
        .map(|record| Some(&record.tuple.bytes()[..]))
        .collect();
    for (tuple, number) in tuples.iter_mut().zip(1..) {
        if let Some(bytes) = tuple.take_if(|bytes| bytes.len() > large::PART_BYTES) {
            large::send(connection, number, bytes).await?;
        }
    }
    let routes: Vec<&str> = letters.iter().map(|letter| letter.route.name()).collect();
    let route_ids: Vec<&str> = letters.iter().map(|letter| letter.route.as_str()).collect();
    let others: Vec<String> = letters
        .iter()
        .map(|letter| json(&letter.other_routes))
        .collect();
    // Bytes that the database's encoding has no character for can't be converted back to it.
    let storable = |text: &str| {
        text.replace(
            |letter| letter == '\0' || connection.lacks_character(letter),
            "?",
        )
    };
    let label = |field: fn(&EventLabels) -> Option<&str>| {
        labels
            .iter()
            .map(|event| field(event).map(storable))
            .collect::<Vec<_>>()
    };
    let (ids, aggregates) = (
        label(|event| Some(&event.id)),
        label(|event| event.aggregate.as_deref()),
    );
    let (keys, kinds) = (
        label(|event| event.key.as_deref()),
        label(|event| event.kind.as_deref()),
    );

    let verdicts: VerdictColumns<'_> = letters.iter().map(|letter| &letter.verdict).collect();
    let mut parameters = verdicts.parameters();
    parameters.extend([
        (&routes as _, Type::TEXT_ARRAY),
        (&others as _, Type::TEXT_ARRAY),
        (&ids as _, Type::TEXT_ARRAY),
        (&aggregates as _, Type::TEXT_ARRAY),
        (&keys as _, Type::TEXT_ARRAY),
        (&kinds as _, Type::TEXT_ARRAY),
        (&lsns as _, Type::PG_LSN_ARRAY),
        (&ordinals as _, Type::INT8_ARRAY),
        (&times as _, Type::INT8_ARRAY),
        (&relation_numbers as _, Type::INT4_ARRAY),
        (&tuples as _, Type::BYTEA_ARRAY),
        (&relations as _, Type::TEXT_ARRAY),
        (&slot as _, Type::TEXT),
        (&route_ids as _, Type::TEXT_ARRAY),
    ]);
    let sql = format!(
        "INSERT INTO postrider.dead_letters (slot, state, reason, error, attempts, due_at, lane, route, other_routes,
            event_id, aggregate, key, type, lsn, ordinal, committed_at, relation, tuple, route_id)
        SELECT $19, state, reason, error, attempts, now() + retry_seconds * interval '1 second', lane, route,
            ARRAY(SELECT json_array_elements_text(others::json)), event_id, aggregate, key, type, lsn, ordinal,
            timestamptz 'epoch' + micros * interval '1 microsecond', $18[relation], coalesce(tuple, {}), route_id
        FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $20) WITH ORDINALITY
            AS new({}, route, others, event_id, aggregate, key, type, lsn, ordinal, micros, relation, tuple, route_id, n)
        ORDER BY n RETURNING id",
        large::joined_sql("n"),
        VerdictColumns::NAMES
    );
    let inserted = connection.rows(&sql, &parameters).await?;
    if tuples.contains(&None) {
        large::clear(connection).await?;
    }
    Ok(inserted.iter().map(|row| row.get(0)).collect())
}

/// Gives today's ids to some of the letters that know their routes only by name, as the first release
/// stored them. Returns how many it changed, which is 0 once none is left.
pub async fn replace_bare_names(
    connection: &Connection,
    slot: &str,
    routes: &[RouteId],
) -> Result<usize> {
    let sql = "UPDATE postrider.dead_letters SET route_id = coalesce($3[array_position($2, route)], route),
            other_routes = ARRAY(SELECT coalesce($3[array_position($2, other)], other) FROM unnest(other_routes) other)
        WHERE id = ANY (ARRAY(SELECT id FROM postrider.dead_letters
            WHERE slot = $1 AND route_id IS NULL AND other_routes <> '{}' LIMIT 5000)) RETURNING id";
    let names: Vec<&str> = routes.iter().map(RouteId::name).collect();
    let ids: Vec<&str> = routes.iter().map(RouteId::as_str).collect();
    let parameters = [
        (&slot as _, Type::TEXT),
        (&names as _, Type::TEXT_ARRAY),
        (&ids as _, Type::TEXT_ARRAY),
    ];
    Ok(connection.rows(sql, &parameters).await?.len())
}

/// Records what was done with stored letters. A request made in the meantime stays.
pub async fn apply(connection: &Connection, changes: &[(Revision, Change)]) -> Result<()> {
    let (mut removed, mut queued, mut failed) = (
        Vec::new(),
        (Vec::new(), Vec::new()),
        (Vec::new(), Vec::new()),
    );
    let (mut verdicts, mut taken_by) = (Vec::new(), Vec::new());
    for (revision, change) in changes {
        match change {
            Change::Remove => removed.push(revision.id),
            Change::Queue => queued.extend([(revision.id, revision.number)]),
            Change::Fail(verdict, routes) => {
                failed.extend([(revision.id, revision.number)]);
                verdicts.push(verdict);
                taken_by.push(json(routes));
            }
        }
    }
    if !removed.is_empty() {
        let sql = "DELETE FROM postrider.dead_letters WHERE id = ANY ($1)";
        connection
            .rows(sql, &[(&removed, Type::INT8_ARRAY)])
            .await?;
    }
    if !queued.0.is_empty() {
        let sql = "UPDATE postrider.dead_letters d SET state = 'held', updated_at = now(),
                request = CASE WHEN d.revision <> seen THEN request END, due_at = CASE WHEN d.revision <> seen THEN due_at END
            FROM unnest($1, $2) AS change(id, seen) WHERE d.id = change.id";
        connection
            .rows(
                sql,
                &[(&queued.0, Type::INT8_ARRAY), (&queued.1, Type::INT4_ARRAY)],
            )
            .await?;
    }
    if !verdicts.is_empty() {
        let verdicts: VerdictColumns<'_> = verdicts.into_iter().collect();
        let mut parameters = verdicts.parameters();
        parameters.extend([
            (&failed.0 as _, Type::INT8_ARRAY),
            (&failed.1 as _, Type::INT4_ARRAY),
            (&taken_by as _, Type::TEXT_ARRAY),
        ]);
        let sql = format!(
            "UPDATE postrider.dead_letters d SET state = c.state, reason = c.reason, error = c.error,
                attempts = c.attempts, lane = c.lane, updated_at = now(),
                other_routes = other_routes || ARRAY(SELECT json_array_elements_text(taken_by::json)),
                request = CASE WHEN d.revision <> seen THEN request END,
                due_at = CASE WHEN d.revision <> seen THEN due_at ELSE now() + retry_seconds * interval '1 second' END
            FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9) AS c({}, id, seen, taken_by) WHERE d.id = c.id",
            VerdictColumns::NAMES
        );
        connection.rows(&sql, &parameters).await?;
    }
    Ok(())
}

/// The letters that keys are waiting for, oldest first.
pub async fn holds(connection: &Connection, slot: &str) -> Result<Vec<Hold>> {
    let sql = "SELECT id, lane, state <> $2 FROM postrider.dead_letters WHERE slot = $1 AND lane IS NOT NULL ORDER BY id";
    let rows = connection
        .rows(
            sql,
            &[(&slot, Type::TEXT), (&LetterState::Held.name(), Type::TEXT)],
        )
        .await?;
    Ok(rows
        .iter()
        .map(|row| Hold {
            id: row.get(0),
            key: lane(row.get(1)),
            blocked: row.get(2),
        })
        .collect())
}

fn lane(stored: i64) -> KeyId {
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
    let sql = "SELECT wanted FROM unnest($1) wanted WHERE NOT EXISTS (SELECT FROM postrider.dead_letters WHERE id = wanted)";
    Ok(connection
        .rows(sql, &[(&ids, Type::INT8_ARRAY)])
        .await?
        .iter()
        .map(|row| row.get(0))
        .collect())
}

async fn load(
    connection: &Connection,
    slot: &str,
    wanted: &Fetch,
    from: Bookmark,
) -> Result<Fetched> {
    let kind = if wanted.only_discards {
        "AND request = 'discard'"
    } else {
        ""
    };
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
    ];
    let (mut fetched, mut records) = (Fetched::default(), RecordReader::default());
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
            holds: row.get::<_, Option<i64>>("lane").map(lane),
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
    let sql = "SELECT extract(epoch FROM due_at - now())::float8, due_at, id FROM postrider.dead_letters
        WHERE slot = $1 AND due_at < now() + interval '100 years' AND (due_at, id) >= ($2, $3) ORDER BY due_at, id LIMIT 1";
    let parameters = [
        (&slot as _, Type::TEXT),
        (&from.0 as _, Type::TIMESTAMPTZ),
        (&from.1 as _, Type::INT8),
    ];
    let next = connection.rows(sql, &parameters).await?.pop();
    Ok(next.map(|row| NextDue {
        wait: Duration::try_from_secs_f64(row.get(0)).unwrap_or_default(),
        place: Bookmark(row.get(1), row.get(2)),
    }))
}

/// The positions, among those of `records`, that still have a dead letter.
pub async fn undelivered(
    connection: &Connection,
    slot: &str,
    records: &[Arc<Record>],
) -> Result<HashSet<Position>> {
    let lsns: Vec<PgLsn> = records
        .iter()
        .map(|record| record.position.lsn.0.into())
        .collect();
    let ordinals: Vec<i64> = records
        .iter()
        .map(|record| record.position.ordinal as i64)
        .collect();
    let sql = "SELECT lsn, ordinal FROM unnest($2, $3) AS wanted(lsn, ordinal)
        JOIN postrider.dead_letters USING (lsn, ordinal) WHERE slot = $1";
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
