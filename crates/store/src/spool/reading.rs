//! What the leader reads of the spool.

use std::{collections::HashSet, time::Duration};

use postrider_event::{
    Cause, Chunk, ChunkOutline, Delivered, Mask, Position, Record, Result, Sink, SpooledMessage,
    WantedChunks, places,
};
use postrider_postgres::{Connection, within};
use tokio_postgres::{Row, types::Type};

use super::format::{self, ChunkReader, EVENT_COLUMNS, OUTLINE_COLUMNS, span_number};

/// Only each page has a deadline, or a large spool could never be read.
const PAGE_DEADLINE: Duration = Duration::from_secs(30);

/// Shows `visit` these columns of each chunk, by line and number, with a page of `page_rows` in memory.
async fn for_each_row(
    connection: &Connection,
    slot: &str,
    columns: &str,
    page_rows: i64,
    mut visit: impl FnMut(&Row) -> Result<()>,
) -> Result<()> {
    let sql = format!(
        "SELECT {columns} FROM postrider.spool WHERE slot = $1 AND (line, number) > ($2, $3)
        ORDER BY line, number LIMIT $4"
    );
    let mut line = 0_i64;
    let mut number = i64::MAX;
    loop {
        let parameters = [
            (&slot as _, Type::TEXT),
            (&line as _, Type::INT8),
            (&number as _, Type::INT8),
            (&page_rows as _, Type::INT8),
        ];
        let page = connection.prepared_rows(&sql, &parameters);
        let page = within(PAGE_DEADLINE, "reading the spool", page).await?;
        let Some(last) = page.last() else {
            return Ok(());
        };
        line = last.get("line");
        number = last.get("number");
        page.iter().try_for_each(&mut visit)?;
    }
}

/// Shows `visit` the outline of each chunk, by line and number.
pub async fn for_each_outline(
    connection: &Connection,
    slot: &str,
    mut visit: impl FnMut(ChunkOutline),
) -> Result<()> {
    let visit = |row: &Row| format::outline(row).map(&mut visit);
    for_each_row(connection, slot, OUTLINE_COLUMNS, 500, visit).await
}

/// Shows `visit` the event of each message that is still to be sent.
pub async fn for_each_waiting_record(
    connection: &Connection,
    slot: &str,
    mut visit: impl FnMut(&Record),
) -> Result<()> {
    for_each_waiting_message(connection, slot, |message, _| visit(&message.record)).await
}

/// Shows `visit` each message that is still to be sent, with what it waits for.
pub async fn for_each_waiting_message(
    connection: &Connection,
    slot: &str,
    mut visit: impl FnMut(&SpooledMessage, Cause),
) -> Result<()> {
    let mut reader = ChunkReader::default();
    let visit = |row: &Row| {
        let chunk = reader.read(row)?;
        for place in places(chunk.pending) {
            visit(&chunk.messages[place], chunk.cause);
        }
        Ok(())
    };
    let columns = format!("{OUTLINE_COLUMNS}, {EVENT_COLUMNS}");
    for_each_row(connection, slot, &columns, 8, visit).await
}

/// The chunks that are wanted, in the order of `wanted` and then of their numbers.
pub async fn fetch(
    connection: &Connection,
    slot: &str,
    wanted: &[WantedChunks],
    reader: &mut ChunkReader,
) -> Result<Vec<Chunk>> {
    let sql = format!(
        "SELECT {OUTLINE_COLUMNS}, {EVENT_COLUMNS}
        FROM unnest($2, $3, $4, $5, $6) WITH ORDINALITY
                AS wanted(wanted_line, first, most_chunks, most_messages, most_bytes, n),
            LATERAL (SELECT *, sum(count) OVER earlier AS messages_before, sum(bytes) OVER earlier AS bytes_before
                FROM postrider.spool WHERE slot = $1 AND line = wanted_line AND number >= first
                WINDOW earlier AS (ORDER BY number ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)
                ORDER BY number LIMIT most_chunks) chunk
        WHERE messages_before IS NULL OR messages_before < most_messages AND bytes_before < most_bytes
        ORDER BY n, number"
    );
    let column = |value: fn(&WantedChunks) -> u64| -> Vec<i64> {
        wanted.iter().map(|line| value(line) as i64).collect()
    };
    let columns = [
        column(|line| line.from.line),
        column(|line| line.from.number),
        column(|line| line.chunks as u64),
        column(|line| line.messages as u64),
        column(|line| line.bytes as u64),
    ];
    let mut parameters = vec![(&slot as _, Type::TEXT)];
    parameters.extend(columns.iter().map(|values| (values as _, Type::INT8_ARRAY)));
    let rows = connection.prepared_rows(&sql, &parameters).await?;
    rows.into_iter().map(|row| reader.read(&row)).collect()
}

/// The positions, among those of `events` and perhaps others, that still have a spooled message.
pub(crate) async fn undelivered(
    connection: &Connection,
    slot: &str,
    events: &[Delivered],
) -> Result<HashSet<Position>> {
    let shared = events.iter().filter(|event| event.has_other_routes);
    let numbers: Vec<i64> = shared
        .map(|event| span_number(event.record.position))
        .collect();
    let mut positions = HashSet::new();
    if numbers.is_empty() {
        return Ok(positions);
    }
    // OFFSET keeps the planner on the index of spans, where the slot's name would lead it to the primary key.
    let sql = "SELECT line, number, pending, details FROM postrider.spool
        WHERE ctid = ANY (ARRAY(SELECT DISTINCT place FROM unnest($2) wanted,
            LATERAL (SELECT ctid AS place FROM postrider.spool WHERE shared_span @> wanted OFFSET 0) found))
            AND slot || '' = $1";
    let parameters = [(&slot as _, Type::TEXT), (&numbers as _, Type::INT8_ARRAY)];
    for row in connection.rows(sql, &parameters).await? {
        let details = format::details(row.get("details")).ok_or_else(|| format::damaged(&row))?;
        let pending = places(row.get::<_, i64>("pending") as Mask);
        positions.extend(pending.filter_map(|place| Some(details.get(place)?.position)));
    }
    Ok(positions)
}

/// The lowest publishing id that is spooled for a sink's streams.
pub async fn first_sequence(
    connection: &Connection,
    slot: &str,
    sink: Sink,
) -> Result<Option<u64>> {
    let sql = "SELECT min((array_remove(sequences, NULL))[1]) AS first
        FROM postrider.spool WHERE slot = $1 AND sink = $2 AND sequences IS NOT NULL";
    let parameters = [
        (&slot as _, Type::TEXT),
        (&sink.to_string() as _, Type::TEXT),
    ];
    let row = connection.row(sql, &parameters).await?;
    Ok(row.get::<_, Option<i64>>("first").map(|id| id as u64))
}

/// Whether a spooled message has this publishing id.
pub async fn has_sequence(connection: &Connection, slot: &str, id: u64) -> Result<bool> {
    let sql = "SELECT FROM postrider.spool WHERE slot = $1 AND $2 = ANY (sequences) LIMIT 1";
    let parameters = [(&slot as _, Type::TEXT), (&(id as i64) as _, Type::INT8)];
    Ok(!connection.rows(sql, &parameters).await?.is_empty())
}
