//! What operators are shown of the spool.

use postrider_event::{Cause, KeyId, Record, Result, RouteId, places};
use postrider_postgres::{Connection, schema::has_table};
use serde::Serialize;
use tokio_postgres::types::Type;

use super::format::{self, ChunkReader, EVENT_COLUMNS, OUTLINE_COLUMNS};

/// Keys are counted in this many of the oldest chunks, which is about a million messages.
const COUNTED_CHUNKS: i64 = 16_000;

/// All that waits in a relay's spool.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Summary {
    /// What it counts for against `max_spool_bytes`.
    pub bytes: u64,
    /// The largest first.
    pub groups: Vec<Group>,
}

/// The messages of one route that wait for the same kind of thing.
#[derive(Clone, Debug, Serialize)]
pub struct Group {
    /// The route's name when they were spooled. Empty if no route matched.
    pub route: String,
    /// The name of their [`Cause`].
    pub cause: &'static str,
    /// That cause in words.
    pub why: &'static str,
    /// How many they are.
    pub events: u64,
    /// How long ago the oldest of them committed.
    pub oldest_age_seconds: f64,
}

impl Summary {
    /// How many messages wait.
    pub fn messages(&self) -> u64 {
        self.groups.iter().map(|group| group.events).sum()
    }

    /// How long ago the oldest event committed, or 0 if there is none.
    pub fn oldest_age_seconds(&self) -> f64 {
        let ages = self.groups.iter().map(|group| group.oldest_age_seconds);
        ages.fold(0.0, f64::max)
    }
}

/// Counts what waits.
pub async fn summary(connection: &Connection, slot: &str) -> Result<Summary> {
    let mut summary = Summary::default();
    if !has_table(connection, "spool").await? {
        return Ok(summary);
    }
    let sql = "SELECT route, cause, sum(bit_count((mask & pending)::bit(64)))::bigint AS events,
            coalesce(sum(bytes) FILTER (WHERE n = 1), 0)::bigint AS bytes,
            greatest(extract(epoch FROM now() - min(committed_at) FILTER (WHERE mask & pending <> 0)), 0)::float8
                AS age
        FROM postrider.spool, unnest(routes, route_masks) WITH ORDINALITY AS share(route, mask, n)
        WHERE slot = $1 AND line > 0 AND mask IS NOT NULL GROUP BY route, cause ORDER BY events DESC";
    for row in connection.rows(sql, &[(&slot, Type::TEXT)]).await? {
        summary.bytes += row.get::<_, i64>("bytes") as u64;
        let events = row.get::<_, i64>("events") as u64;
        let name: &str = row.get("cause");
        let cause = Cause::ALL.into_iter().find(|cause| cause.name() == name);
        if let Some(cause) = cause.filter(|_| events > 0) {
            summary.groups.push(Group {
                route: RouteId::from(row.get::<_, &str>("route")).name().into(),
                cause: cause.name(),
                why: cause.explanation(),
                events,
                oldest_age_seconds: row.get("age"),
            });
        }
    }
    Ok(summary)
}

/// A key that has spooled messages.
#[derive(Clone, Debug)]
pub struct WaitingKey {
    /// One of its events, since only hashes of keys are stored beside them.
    pub example: Record,
    /// How many messages it has among those that were counted.
    pub messages: u64,
}

/// The keys with the most messages among the oldest million or so, the busiest first.
pub async fn busiest_keys(
    connection: &Connection,
    slot: &str,
    limit: i64,
) -> Result<Vec<WaitingKey>> {
    if !has_table(connection, "spool").await? {
        return Ok(Vec::new());
    }
    let sql = format!(
        "WITH oldest AS (SELECT line, number, keys, pending FROM postrider.spool
            WHERE slot = $1 AND line > 0 ORDER BY committed_at LIMIT {COUNTED_CHUNKS}),
        busiest AS (SELECT key, count(*) AS messages, min(ARRAY[line, number]) AS example
            FROM oldest, unnest(keys) WITH ORDINALITY AS message(key, n)
            WHERE key IS NOT NULL AND pending >> (n - 1)::int & 1 = 1
            GROUP BY key ORDER BY messages DESC, example LIMIT $2)
        SELECT key, messages, {OUTLINE_COLUMNS}, {EVENT_COLUMNS}
        FROM busiest JOIN postrider.spool ON slot = $1 AND line = example[1] AND number = example[2]
        ORDER BY messages DESC, example"
    );
    let parameters = [(&slot as _, Type::TEXT), (&limit as _, Type::INT8)];
    let mut reader = ChunkReader::default();
    let mut keys = Vec::new();
    for row in connection.rows(&sql, &parameters).await? {
        let chunk = reader.read(&row)?;
        let key = Some(KeyId(row.get::<_, i64>("key") as u64));
        let mut waiting = places(chunk.pending).map(|place| &chunk.messages[place]);
        let example = waiting.find(|message| message.key == key);
        keys.push(WaitingKey {
            example: Record::clone(&example.ok_or_else(|| format::damaged(&row))?.record),
            messages: row.get::<_, i64>("messages") as u64,
        });
    }
    Ok(keys)
}
