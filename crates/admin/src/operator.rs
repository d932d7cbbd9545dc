//! What an operator reads and asks for.

use std::time::{Duration, Instant};

use postrider_event::{LetterId, Record, Result, RouteId, Tuple};
use postrider_postgres::Connection;
use postrider_store::{
    letter_row::{self, RECORD_COLUMNS, RecordReader},
    sending,
};
use serde::Serialize;
use tokio_postgres::{
    Row,
    types::{ToSql, Type},
};

/// A page of records ends with the one that takes it past this size.
const PAGE_BYTES: i64 = 4 << 20;
/// How long a letter that is being sent is waited for. With a healthy broker it takes milliseconds.
const SENDING_PATIENCE: Duration = Duration::from_secs(2);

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

const MATCHING: &str = "slot = $1 AND ($2 IS NULL OR id = ANY ($2)) AND ($3 IS NULL OR state = $3)
    AND ($4 IS NULL OR reason = $4) AND ($5 IS NULL OR route = $5) AND ($6 IS NULL OR key = $6)
    AND ($7 IS NULL OR created_at >= $7)";

type Parameter<'a> = (&'a (dyn ToSql + Sync), Type);

impl Filter {
    /// Runs `sql`, whose own parameters start at `$8`.
    async fn query(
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

fn timestamp(expression: &str) -> String {
    format!(r#"coalesce(to_char({expression}, 'YYYY-MM-DD"T"HH24:MI:SS"Z"'), {expression}::text)"#)
}

/// The letters that share a state, reason and route.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the names are the table's")]
pub struct Group {
    pub state: String,
    pub reason: String,
    pub route: String,
    pub count: u64,
    /// How many of them have a request that the leader has yet to carry out.
    pub requested: u64,
    pub oldest: String,
    pub oldest_age_seconds: f64,
}

/// Counts letters, the largest group first.
pub async fn summary(connection: &Connection, filter: &Filter) -> Result<Vec<Group>> {
    let sql = format!(
        "SELECT state, reason, route, count(*), count(request), {}, (extract(epoch FROM now()) - extract(epoch FROM min(created_at)))::float8
        FROM postrider.dead_letters WHERE {MATCHING} GROUP BY 1, 2, 3 ORDER BY 4 DESC, 1, 2, 3",
        timestamp("min(created_at)")
    );
    let group = |row: &Row| Group {
        state: row.get(0),
        reason: row.get(1),
        route: row.get(2),
        count: row.get::<_, i64>(3) as u64,
        requested: row.get::<_, i64>(4) as u64,
        oldest: row.get(5),
        oldest_age_seconds: row.get(6),
    };
    Ok(filter
        .query(connection, &sql, &[])
        .await?
        .iter()
        .map(group)
        .collect())
}

/// One letter, without its record.
#[derive(Clone, Debug, Serialize)]
#[allow(missing_docs, reason = "the names are the table's")]
pub struct Entry {
    pub id: LetterId,
    pub event_id: String,
    pub aggregate: Option<String>,
    pub key: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub route: String,
    pub other_routes: Vec<String>,
    pub state: String,
    pub reason: String,
    pub error: String,
    pub attempts: i32,
    pub holds_key: bool,
    pub edited: bool,
    pub request: Option<String>,
    pub due_at: Option<String>,
    pub created_at: String,
    pub position: String,
}

/// Up to `limit` letters with ids above `after`, oldest first.
pub async fn list(
    connection: &Connection,
    filter: &Filter,
    after: LetterId,
    limit: u64,
) -> Result<Vec<Entry>> {
    let sql = format!(
        "SELECT id, event_id, aggregate, key, type, route, other_routes, state, reason, error, attempts, lane IS NOT NULL,
            edited_tuple IS NOT NULL, request, {}, {}, lsn, ordinal
        FROM postrider.dead_letters WHERE {MATCHING} AND id > $8 ORDER BY id LIMIT $9",
        timestamp("due_at"),
        timestamp("created_at")
    );
    let entry = |row: &Row| Entry {
        id: row.get(0),
        event_id: row.get(1),
        aggregate: row.get(2),
        key: row.get(3),
        kind: row.get(4),
        route: row.get(5),
        other_routes: letter_row::other_routes(row)
            .iter()
            .map(|route| route.name().into())
            .collect(),
        state: row.get(7),
        reason: row.get(8),
        error: String::from_utf8_lossy(row.get(9)).into_owned(),
        attempts: row.get(10),
        holds_key: row.get(11),
        edited: row.get(12),
        request: row.get(13),
        due_at: row.get(14),
        created_at: row.get(15),
        position: letter_row::position(row).to_sortable(),
    };
    let page = [
        (&after as _, Type::INT8),
        (&(limit as i64) as _, Type::INT8),
    ];
    Ok(filter
        .query(connection, &sql, &page)
        .await?
        .iter()
        .map(entry)
        .collect())
}

/// A letter's record as it would be replayed, and its original values if it was edited.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The letter.
    pub id: LetterId,
    /// The route that failed.
    pub route: RouteId,
    /// The routes that already have its event.
    pub other_routes: Vec<RouteId>,
    /// With the edit, if any.
    pub record: Record,
    /// The values before any edit.
    pub original: Option<Tuple>,
}

/// The records of up to `limit` letters with ids above `after`, oldest first. Of large ones there are fewer.
pub async fn records(
    connection: &Connection,
    filter: &Filter,
    after: LetterId,
    limit: u64,
) -> Result<Vec<Stored>> {
    let sql = format!(
        "WITH sized AS (SELECT id, sum(octet_length(tuple) + coalesce(octet_length(edited_tuple), 0))
                OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
            FROM postrider.dead_letters WHERE {MATCHING} AND id > $8 ORDER BY id LIMIT $9)
        SELECT id, CASE WHEN edited_tuple IS NOT NULL THEN tuple END AS original, {RECORD_COLUMNS}
        FROM sized JOIN postrider.dead_letters USING (id) WHERE coalesce(bytes_before, 0) < {PAGE_BYTES} ORDER BY id"
    );
    let mut reader = RecordReader::default();
    let stored = |row: &Row| Stored {
        id: row.get("id"),
        route: letter_row::route(row),
        other_routes: letter_row::other_routes(row),
        record: reader.read(row),
        original: row
            .get::<_, Option<Vec<u8>>>("original")
            .and_then(|bytes| Tuple::take(&mut bytes.into())),
    };
    let page = [
        (&after as _, Type::INT8),
        (&(limit as i64) as _, Type::INT8),
    ];
    Ok(filter
        .query(connection, &sql, &page)
        .await?
        .iter()
        .map(stored)
        .collect())
}

/// Runs `change` in a transaction during which the leader loads no letter. It is given the selected
/// letters that the leader is sending, and still is after a short wait.
async fn beside_leader<T>(
    connection: &Connection,
    filter: &Filter,
    change: impl AsyncFn(Vec<LetterId>) -> Result<T>,
) -> Result<T> {
    let started = Instant::now();
    let sql = format!("SELECT id FROM postrider.dead_letters WHERE {MATCHING} AND id = ANY ($8)");
    loop {
        let attempt = async {
            let all = sending::lock_and_list(connection, &filter.slot).await?;
            let selected = filter
                .query(connection, &sql, &[(&all, Type::INT8_ARRAY)])
                .await?;
            if !selected.is_empty() && started.elapsed() < SENDING_PATIENCE {
                return Ok(None);
            }
            change(selected.iter().map(|row| row.get(0)).collect())
                .await
                .map(Some)
        };
        match connection.atomically(attempt).await? {
            Some(done) => return Ok(done),
            None => tokio::time::sleep(SENDING_PATIENCE / 20).await,
        }
    }
}

/// What came of an edit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edited {
    /// The next replay uses the new values.
    Saved,
    /// The leader is sending the letter as it was, so nothing was changed.
    BeingSent,
    /// There is no such letter any more.
    Gone,
}

/// Replaces the values that a replay will use. `None` goes back to the original.
pub async fn edit(
    connection: &Connection,
    slot: &str,
    id: LetterId,
    tuple: Option<&Tuple>,
) -> Result<Edited> {
    let sql = "UPDATE postrider.dead_letters SET edited_tuple = nullif($2, tuple), updated_at = now() WHERE id = $1 RETURNING id";
    let bytes = tuple.map(|tuple| &tuple.bytes()[..]);
    let filter = Filter {
        slot: slot.into(),
        ids: Some(vec![id]),
        ..Filter::default()
    };
    let change = async |being_sent: Vec<LetterId>| {
        if !being_sent.is_empty() {
            return Ok(Edited::BeingSent);
        }
        let updated = connection
            .rows(sql, &[(&id, Type::INT8), (&bytes, Type::BYTEA)])
            .await?;
        Ok(if updated.is_empty() {
            Edited::Gone
        } else {
            Edited::Saved
        })
    };
    beside_leader(connection, &filter, change).await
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
    action: Action,
    /// As an `int8multirange`, in which a million neighbours take a few bytes.
    ids: Option<String>,
}

/// Records a request for the leader. A discard is final, so no later replay replaces it.
pub async fn request(
    connection: &Connection,
    filter: &Filter,
    action: Action,
) -> Result<Requested> {
    if action != Action::Discard {
        return record(connection, filter, action, &[]).await;
    }
    let discard = async |being_sent: Vec<LetterId>| {
        let requested = record(connection, filter, action, &being_sent).await?;
        let sql =
            "UPDATE postrider.checkpoints SET discarded_at = now(), discarded = $2::int8multirange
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

async fn record(
    connection: &Connection,
    filter: &Filter,
    action: Action,
    left_alone: &[LetterId],
) -> Result<Requested> {
    let (name, spacing) = match action {
        Action::Replay(spacing) => ("replay", spacing.as_secs_f64()),
        Action::Discard => ("discard", 0.0),
    };
    let sql = format!(
        "WITH chosen AS (SELECT id, row_number() OVER (ORDER BY id) AS n FROM postrider.dead_letters WHERE {MATCHING}),
        asked AS (UPDATE postrider.dead_letters d SET request = $8, revision = revision + 1, updated_at = now(),
                due_at = now() + (n - 1) * $9 * interval '1 second'
            FROM chosen WHERE d.id = chosen.id AND d.id NOT IN (SELECT unnest($10))
                AND ($8 = 'discard' OR request IS DISTINCT FROM 'discard') RETURNING d.id)
        SELECT count(*) AS count, (SELECT count(*) FROM chosen) - count(*) AS refused,
            range_agg(int8range(id, id + 1))::text AS ids FROM asked"
    );
    let more = [
        (&name as _, Type::TEXT),
        (&spacing as _, Type::FLOAT8),
        (&left_alone as _, Type::INT8_ARRAY),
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
            WHERE slot = $1 AND lane IS NOT NULL AND state <> 'held' AND request IS NULL GROUP BY lane),
        withdrawn AS (SELECT coalesce((SELECT discarded * $2::int8multirange FROM postrider.checkpoints
            WHERE slot = $1 AND $3), '{}') AS ids)
        SELECT count(*) AS remaining, count(*) FILTER (WHERE request IS NULL AND state <> 'held') AS failed,
            count(*) FILTER (WHERE request IS NULL AND state = 'held' AND stuck.id < d.id) AS held,
            (SELECT coalesce(sum(upper(run) - lower(run)), 0)::bigint FROM withdrawn, unnest(ids) run) AS discarded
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
