//! Reads dead letters, a page at a time.

use postrider_event::{Column, KeyId, LetterId, Record, Result, RouteId, Tuple};
use postrider_postgres::Connection;
use postrider_store::letter_row::{self, RECORD_COLUMNS, RecordReader};
use serde::Serialize;
use tokio_postgres::{Row, types::Type};

use super::filter::{EVENT, Filter, MATCHING};

/// A page of records ends with the one that takes it past this size.
pub(super) const PAGE_BYTES: i64 = 4 << 20;

/// SQL for a time in ISO 8601. An infinite time has no such form, and is given by its name.
fn timestamp_sql(expression: &str) -> String {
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
        "SELECT state, reason, route, count(*), count(request) AS requested, {} AS oldest,
            (extract(epoch FROM now()) - extract(epoch FROM min(created_at)))::float8
                AS oldest_age_seconds
        FROM postrider.dead_letters WHERE {MATCHING}
        GROUP BY state, reason, route ORDER BY count(*) DESC, state, reason, route",
        timestamp_sql("min(created_at)")
    );
    let group = |row: &Row| Group {
        state: row.get("state"),
        reason: row.get("reason"),
        route: row.get("route"),
        count: row.get::<_, i64>("count") as u64,
        requested: row.get::<_, i64>("requested") as u64,
        oldest: row.get("oldest"),
        oldest_age_seconds: row.get("oldest_age_seconds"),
    };
    Ok(filter
        .query(connection, &sql, &[])
        .await?
        .iter()
        .map(group)
        .collect())
}

/// How many events these letters are of. An event has a letter for each route that failed.
pub async fn count_events(connection: &Connection, filter: &Filter) -> Result<u64> {
    let sql = format!(
        "SELECT count(*) FROM (SELECT DISTINCT {EVENT} FROM postrider.dead_letters WHERE {MATCHING}) events"
    );
    let rows = filter.query(connection, &sql, &[]).await?;
    Ok(rows[0].get::<_, i64>("count") as u64)
}

/// The oldest letter that holds this key, which is the one that the others wait for.
pub async fn first_holding(
    connection: &Connection,
    slot: &str,
    key: KeyId,
) -> Result<Option<LetterId>> {
    let sql = "SELECT min(id) AS id FROM postrider.dead_letters WHERE slot = $1 AND lane = $2";
    let parameters = [(&slot as _, Type::TEXT), (&(key.0 as i64) as _, Type::INT8)];
    Ok(connection.row(sql, &parameters).await?.get("id"))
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
        "SELECT id, event_id, aggregate, key, type, route, other_routes, state, reason, error,
            attempts, lane IS NOT NULL AS holds_key, edited_tuple IS NOT NULL AS edited, request,
            {} AS due_at, {} AS created_at, lsn, ordinal
        FROM postrider.dead_letters WHERE {MATCHING} AND id > $10 ORDER BY id LIMIT $11",
        timestamp_sql("due_at"),
        timestamp_sql("created_at")
    );
    let entry = |row: &Row| Entry {
        id: row.get("id"),
        event_id: row.get("event_id"),
        aggregate: row.get("aggregate"),
        key: row.get("key"),
        kind: row.get("type"),
        route: row.get("route"),
        other_routes: letter_row::other_routes(row)
            .iter()
            .map(|route| route.name().into())
            .collect(),
        state: row.get("state"),
        reason: row.get("reason"),
        error: String::from_utf8_lossy(row.get("error")).into_owned(),
        attempts: row.get("attempts"),
        holds_key: row.get("holds_key"),
        edited: row.get("edited"),
        request: row.get("request"),
        due_at: row.get("due_at"),
        created_at: row.get("created_at"),
        position: letter_row::position(row).to_sortable(),
    };
    let rows = page(connection, filter, &sql, after, limit).await?;
    Ok(rows.iter().map(entry).collect())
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

impl Stored {
    /// The columns that [`Self::read`] needs.
    pub(super) fn columns_sql() -> String {
        format!(
            "id, CASE WHEN edited_tuple IS NOT NULL THEN tuple END AS original, {RECORD_COLUMNS}"
        )
    }

    pub(super) fn read(row: &Row, reader: &mut RecordReader) -> Self {
        let original: Option<Vec<u8>> = row.get("original");
        Self {
            id: row.get("id"),
            route: letter_row::route(row),
            other_routes: letter_row::other_routes(row),
            record: reader.read(row),
            original: original.and_then(|bytes| Tuple::take(&mut bytes.into())),
        }
    }

    /// The values as the letter was first stored with them.
    pub fn first_tuple(&self) -> &Tuple {
        self.original.as_ref().unwrap_or(&self.record.tuple)
    }

    /// The columns of [`Self::first_tuple`]. Those that an edit has added come after them.
    pub fn first_columns(&self) -> &[Column] {
        let columns = &self.record.relation.columns;
        &columns[..columns.len().min(self.first_tuple().cells().count())]
    }
}

/// The records of up to `limit` letters with ids above `after`, oldest first. Of large ones there are fewer.
pub async fn records(
    connection: &Connection,
    filter: &Filter,
    after: LetterId,
    limit: u64,
) -> Result<Vec<Stored>> {
    let sql = format!(
        "WITH sized AS (SELECT id,
                sum(octet_length(tuple) + coalesce(octet_length(edited_tuple), 0))
                OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS bytes_before
            FROM postrider.dead_letters WHERE {MATCHING} AND id > $10 ORDER BY id LIMIT $11)
        SELECT {} FROM sized JOIN postrider.dead_letters USING (id)
        WHERE coalesce(bytes_before, 0) < {PAGE_BYTES} ORDER BY id",
        Stored::columns_sql()
    );
    let mut reader = RecordReader::default();
    let stored = |row: &Row| Stored::read(row, &mut reader);
    let rows = page(connection, filter, &sql, after, limit).await?;
    Ok(rows.iter().map(stored).collect())
}

/// Runs `sql` with `after` as `$10` and `limit` as `$11`.
async fn page(
    connection: &Connection,
    filter: &Filter,
    sql: &str,
    after: LetterId,
    limit: u64,
) -> Result<Vec<Row>> {
    let bounds = [
        (&after as _, Type::INT8),
        (&(limit as i64) as _, Type::INT8),
    ];
    filter.query(connection, sql, &bounds).await
}
