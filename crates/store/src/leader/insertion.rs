//! Stores new dead letters, many with one statement.

use postrider_event::{EventLabels, LetterId, NewLetter, Result};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use super::verdicts::VerdictColumns;
use crate::{
    letter_row::to_json,
    record_columns::{FurtherColumns, RecordColumns},
};

/// What a set of letters has beside their records, as one array per column.
#[derive(Default)]
struct LetterColumns<'a> {
    verdicts: VerdictColumns<'a>,
    route_names: Vec<&'a str>,
    route_ids: Vec<&'a str>,
    other_routes: Vec<String>,
    are_for_one_route: Vec<bool>,
}

impl<'a> LetterColumns<'a> {
    fn push(&mut self, letter: &'a NewLetter) {
        self.verdicts.push(&letter.verdict);
        self.route_names.push(letter.route.name());
        self.route_ids.push(letter.route.as_str());
        self.other_routes.push(to_json(&letter.other_routes));
        self.are_for_one_route.push(letter.is_for_one_route);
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
    let sql = "INSERT INTO postrider.dead_letters (slot, state, reason, error, attempts, due_at, lane,
            route, route_id, other_routes, is_for_one_route,
            event_id, aggregate, key, type, lsn, ordinal, committed_at, relation, tuple)
        SELECT slot, state, reason, error, attempts, now() + retry_seconds * interval '1 second', lane,
            route, route_id, ARRAY(SELECT json_array_elements_text(others::json)), is_for_one_route,
            event_id, aggregate, key, type, lsn, ordinal, committed_at, relation, tuple
        FROM records ORDER BY n RETURNING id";
    let mut parameters = columns.verdicts.parameters();
    parameters.extend([
        (&columns.route_names as _, Type::TEXT_ARRAY),
        (&columns.route_ids as _, Type::TEXT_ARRAY),
        (&columns.other_routes as _, Type::TEXT_ARRAY),
        (&columns.are_for_one_route as _, Type::BOOL_ARRAY),
    ]);
    let further = FurtherColumns {
        names: &format!(
            "{}, route, route_id, others, is_for_one_route",
            VerdictColumns::NAMES
        ),
        arrays: &parameters,
    };
    let records = letters.iter().map(|letter| &*letter.record);
    let records = RecordColumns::new(connection, records, labels);
    let inserted = records.insert(connection, slot, further, sql).await?;
    Ok(inserted.iter().map(|row| row.get("id")).collect())
}
