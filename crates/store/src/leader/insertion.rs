//! Stores new dead letters, many with one statement.

use std::sync::Arc;

use postrider_event::{EventLabels, LetterId, NewLetter, Relation, Result};
use postrider_postgres::Connection;
use tokio_postgres::types::{PgLsn, Type};

use super::verdicts::VerdictColumns;
use crate::{large, letter_row::to_json};

/// A set of letters as one array per column.
#[derive(Default)]
struct LetterColumns<'a> {
    verdicts: VerdictColumns<'a>,
    route_names: Vec<&'a str>,
    route_ids: Vec<&'a str>,
    other_routes: Vec<String>,
    are_for_one_route: Vec<bool>,
    lsns: Vec<PgLsn>,
    ordinals: Vec<i64>,
    commit_times: Vec<i64>,
    /// Each letter's place in `relations`, counted from 1 as in SQL.
    relation_numbers: Vec<i32>,
    /// Each relation once.
    relations: Vec<&'a Arc<Relation>>,
    /// None for a row that is sent in parts.
    tuples: Vec<Option<&'a [u8]>>,
}

impl<'a> LetterColumns<'a> {
    fn push(&mut self, letter: &'a NewLetter) {
        let record = &letter.record;
        self.verdicts.push(&letter.verdict);
        self.route_names.push(letter.route.name());
        self.route_ids.push(letter.route.as_str());
        self.other_routes.push(to_json(&letter.other_routes));
        self.are_for_one_route.push(letter.is_for_one_route);
        self.lsns.push(record.position.lsn.0.into());
        self.ordinals.push(record.position.ordinal as i64);
        self.commit_times.push(record.committed_at);
        let relation_number = self.relation_number(&record.relation);
        self.relation_numbers.push(relation_number);
        self.tuples.push(Some(record.tuple.bytes()));
    }

    fn relation_number(&mut self, relation: &'a Arc<Relation>) -> i32 {
        let is_same = |known: &&Arc<Relation>| Arc::ptr_eq(known, relation);
        if let Some(place) = self.relations.iter().position(is_same) {
            return place as i32 + 1;
        }
        self.relations.push(relation);
        self.relations.len() as i32
    }
}

/// A set of labels as one array per column.
#[derive(Default)]
struct LabelColumns {
    ids: Vec<String>,
    aggregates: Vec<Option<String>>,
    keys: Vec<Option<String>>,
    kinds: Vec<Option<String>>,
}

impl LabelColumns {
    fn new(connection: &Connection, labels: &[EventLabels]) -> Self {
        // Text can't hold a zero, or a character that the database's encoding lacks.
        let is_unstorable = |letter| letter == '\0' || connection.lacks_character(letter);
        let storable = |text: &str| text.replace(is_unstorable, "?");
        let mut columns = Self::default();
        for event in labels {
            columns.ids.push(storable(&event.id));
            columns
                .aggregates
                .push(event.aggregate.as_deref().map(storable));
            columns.keys.push(event.key.as_deref().map(storable));
            columns.kinds.push(event.kind.as_deref().map(storable));
        }
        columns
    }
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
    let mut columns = LetterColumns::default();
    for letter in letters {
        columns.push(letter);
    }
    for (tuple, number) in columns.tuples.iter_mut().zip(1..) {
        if let Some(bytes) = tuple.take_if(|bytes| bytes.len() > large::PART_BYTES) {
            large::send(connection, number, &[bytes]).await?;
        }
    }
    let relations: Vec<String> = columns.relations.iter().map(to_json).collect();
    let labels = LabelColumns::new(connection, labels);

    let sql = format!(
        "INSERT INTO postrider.dead_letters (slot, state, reason, error, attempts, due_at, lane,
            route, route_id, other_routes, event_id, aggregate, key, type, lsn, ordinal,
            committed_at, relation, tuple, is_for_one_route)
        SELECT $20, state, reason, error, attempts, now() + retry_seconds * interval '1 second',
            lane, route, route_id, ARRAY(SELECT json_array_elements_text(others::json)),
            event_id, aggregate, key, type, lsn, ordinal,
            timestamptz 'epoch' + micros * interval '1 microsecond', $19[relation],
            coalesce(tuple, {}), $21[n]
        FROM unnest($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18)
            WITH ORDINALITY AS new({}, route, route_id, others, event_id, aggregate, key, type,
                lsn, ordinal, micros, relation, tuple, n)
        ORDER BY n RETURNING id",
        large::joined_sql("n"),
        VerdictColumns::NAMES
    );
    let mut parameters = columns.verdicts.parameters();
    parameters.extend([
        (&columns.route_names as _, Type::TEXT_ARRAY),
        (&columns.route_ids as _, Type::TEXT_ARRAY),
        (&columns.other_routes as _, Type::TEXT_ARRAY),
        (&labels.ids as _, Type::TEXT_ARRAY),
        (&labels.aggregates as _, Type::TEXT_ARRAY),
        (&labels.keys as _, Type::TEXT_ARRAY),
        (&labels.kinds as _, Type::TEXT_ARRAY),
        (&columns.lsns as _, Type::PG_LSN_ARRAY),
        (&columns.ordinals as _, Type::INT8_ARRAY),
        (&columns.commit_times as _, Type::INT8_ARRAY),
        (&columns.relation_numbers as _, Type::INT4_ARRAY),
        (&columns.tuples as _, Type::BYTEA_ARRAY),
        (&relations as _, Type::TEXT_ARRAY),
        (&slot as _, Type::TEXT),
        (&columns.are_for_one_route as _, Type::BOOL_ARRAY),
    ]);
    let inserted = connection.rows(&sql, &parameters).await?;
    if columns.tuples.contains(&None) {
        large::clear(connection).await?;
    }
    Ok(inserted.iter().map(|row| row.get("id")).collect())
}
