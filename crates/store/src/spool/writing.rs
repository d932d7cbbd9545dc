//! What a save does to the spool. Both steps can be repeated, so a save whose commit is in doubt can be too.

use futures_util::future::try_join_all;
use postrider_event::{Cause, Chunk, ChunkId, Mask, Result};
use postrider_postgres::Connection;
use tokio_postgres::{Statement, types::Type};

use super::format::{Encoded, span_number};
use crate::{large, letter_row::to_json};

/// Stores chunks inside the caller's transaction.
pub(crate) async fn insert(connection: &Connection, slot: &str, chunks: &[Chunk]) -> Result<()> {
    if chunks.is_empty() {
        return Ok(());
    }
    let sql = format!(
        "INSERT INTO postrider.spool (slot, line, number, sink, cause, destination, routing, pending,
            unrouted, bytes, keys, routes, route_masks, sequences, relations, details, count,
            shared_span, committed_at, tuples)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, cardinality($11),
            CASE WHEN $17 IS NOT NULL THEN int8range($17, $18, '[]') END,
            timestamptz 'epoch' + $19 * interval '1 microsecond', coalesce($20, {}))
        ON CONFLICT DO NOTHING",
        large::joined_sql("0")
    );
    let statement = connection.prepared(&sql, &PARAMETER_TYPES).await?;
    let is_large = |chunk: &&Chunk| chunk.bytes > large::PART_BYTES as u64;
    for chunk in chunks.iter().filter(is_large) {
        let encoded = Encoded::new(chunk);
        large::send(connection, 0, &encoded.tuples).await?;
        insert_one(connection, &statement, slot, chunk, encoded, None).await?;
        large::clear(connection).await?;
    }
    // These are sent without waiting for each other's answers.
    let small = chunks.iter().filter(|chunk| !is_large(chunk)).map(|chunk| {
        let encoded = Encoded::new(chunk);
        let tuples = encoded.tuples.concat();
        insert_one(connection, &statement, slot, chunk, encoded, Some(tuples))
    });
    try_join_all(small).await?;
    Ok(())
}

const PARAMETER_TYPES: [Type; 20] = [
    Type::TEXT,
    Type::INT8,
    Type::INT8,
    Type::TEXT,
    Type::TEXT,
    Type::INT8,
    Type::INT8,
    Type::INT8,
    Type::INT8,
    Type::INT8,
    Type::INT8_ARRAY,
    Type::TEXT_ARRAY,
    Type::INT8_ARRAY,
    Type::INT8_ARRAY,
    Type::TEXT,
    Type::BYTEA,
    Type::INT8,
    Type::INT8,
    Type::INT8,
    Type::BYTEA,
];

/// With no `tuples`, it takes those that were sent in parts.
async fn insert_one(
    connection: &Connection,
    statement: &Statement,
    slot: &str,
    chunk: &Chunk,
    encoded: Encoded<'_>,
    tuples: Option<Vec<u8>>,
) -> Result<()> {
    let outline = chunk.outline();
    let destination = match chunk.cause {
        Cause::Refused(Some(destination)) => Some(destination.0 as i64),
        _ => None,
    };
    let keys = outline.keys.iter().map(|key| key.map(|key| key.0 as i64));
    let masks = outline.routes.iter().map(|(_, mask)| *mask as i64);
    let messages = chunk.messages.iter();
    let sequences: Vec<_> = messages
        .clone()
        .map(|message| message.sequence.map(|id| id as i64))
        .collect();
    let shared = messages
        .clone()
        .filter(|message| !message.other_routes.is_empty())
        .map(|message| span_number(message.record.position));
    let commit_times = messages.map(|message| message.record.committed_at);
    connection
        .execute_prepared(
            statement,
            &[
                &slot,
                &(chunk.id.line as i64),
                &(chunk.id.number as i64),
                &chunk.sink.to_string(),
                &chunk.cause.name(),
                &destination,
                &(chunk.routing as i64),
                &(chunk.pending as i64),
                &(outline.unrouted as i64),
                &(chunk.bytes as i64),
                &keys.collect::<Vec<_>>(),
                &encoded.routes,
                &masks.collect::<Vec<_>>(),
                &sequences.iter().any(Option::is_some).then_some(&sequences),
                &to_json(&encoded.relations),
                &encoded.details,
                &shared.clone().min(),
                &shared.max(),
                &commit_times.min(),
                &tuples,
            ],
        )
        .await
}

/// Takes messages out of their chunks, and deletes the chunks that have none left.
pub(crate) async fn remove(
    connection: &Connection,
    slot: &str,
    messages: &[(ChunkId, Mask)],
) -> Result<()> {
    if messages.is_empty() {
        return Ok(());
    }
    let sql = "WITH gone AS (SELECT * FROM unnest($2, $3, $4) AS gone(line, number, mask)),
        emptied AS (DELETE FROM postrider.spool s USING gone
            WHERE slot = $1 AND s.line = gone.line AND s.number = gone.number AND pending & ~mask = 0)
        UPDATE postrider.spool s SET pending = pending & ~mask FROM gone
        WHERE slot = $1 AND s.line = gone.line AND s.number = gone.number AND pending & ~mask <> 0";
    let column = |value: fn(&(ChunkId, Mask)) -> u64| -> Vec<i64> {
        messages.iter().map(|gone| value(gone) as i64).collect()
    };
    let lines = column(|(chunk, _)| chunk.line);
    let numbers = column(|(chunk, _)| chunk.number);
    let masks = column(|(_, mask)| *mask);
    let parameters = [
        (&slot as _, Type::TEXT),
        (&lines as _, Type::INT8_ARRAY),
        (&numbers as _, Type::INT8_ARRAY),
        (&masks as _, Type::INT8_ARRAY),
    ];
    connection.rows(sql, &parameters).await?;
    Ok(())
}
