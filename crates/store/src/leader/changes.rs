//! Records what the leader did with stored letters.

use postrider_event::{Change, LetterId, Result, Revision};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use super::verdicts::VerdictColumns;
use crate::letter_row::to_json;

/// A set of revisions as one array per column.
#[derive(Default)]
struct Revisions {
    ids: Vec<LetterId>,
    numbers: Vec<i32>,
}

impl Revisions {
    fn push(&mut self, revision: &Revision) {
        self.ids.push(revision.id);
        self.numbers.push(revision.number);
    }
}

/// Records what was done with stored letters. A request made in the meantime stays.
pub async fn apply(connection: &Connection, changes: &[(Revision, Change)]) -> Result<()> {
    let mut removed = Vec::new();
    let mut queued = Revisions::default();
    let mut failed = Revisions::default();
    let mut verdicts = VerdictColumns::default();
    let mut partly_delivered = Vec::new();
    let mut taken_by = Vec::new();
    for (revision, change) in changes {
        match change {
            Change::Remove => removed.push(revision.id),
            Change::Queue => queued.push(revision),
            Change::ReachRoutes(routes) => {
                partly_delivered.push(revision.id);
                taken_by.push(to_json(routes));
            }
            Change::Fail(verdict) => {
                failed.push(revision);
                verdicts.push(verdict);
            }
        }
    }
    if !removed.is_empty() {
        let sql = "DELETE FROM postrider.dead_letters WHERE id = ANY ($1)";
        connection
            .rows(sql, &[(&removed, Type::INT8_ARRAY)])
            .await?;
    }
    if !queued.ids.is_empty() {
        let sql = "UPDATE postrider.dead_letters d SET state = 'held', updated_at = now(),
                request = CASE WHEN d.revision <> seen THEN request END,
                due_at = CASE WHEN d.revision <> seen THEN due_at END
            FROM unnest($1, $2) AS change(id, seen) WHERE d.id = change.id";
        let parameters = [
            (&queued.ids as _, Type::INT8_ARRAY),
            (&queued.numbers as _, Type::INT4_ARRAY),
        ];
        connection.rows(sql, &parameters).await?;
    }
    if !partly_delivered.is_empty() {
        let sql = "UPDATE postrider.dead_letters d
            SET other_routes = other_routes || ARRAY(SELECT json_array_elements_text(taken_by::json))
            FROM unnest($1, $2) AS change(id, taken_by) WHERE d.id = change.id";
        let parameters = [
            (&partly_delivered as _, Type::INT8_ARRAY),
            (&taken_by as _, Type::TEXT_ARRAY),
        ];
        connection.rows(sql, &parameters).await?;
    }
    if !failed.ids.is_empty() {
        let sql = format!(
            "UPDATE postrider.dead_letters d SET state = c.state, reason = c.reason,
                error = c.error, attempts = c.attempts, lane = c.lane, updated_at = now(),
                request = CASE WHEN d.revision <> seen THEN request END,
                due_at = CASE WHEN d.revision <> seen THEN due_at
                    ELSE now() + retry_seconds * interval '1 second' END
            FROM unnest($1, $2, $3, $4, $5, $6, $7, $8) AS c({}, id, seen)
            WHERE d.id = c.id",
            VerdictColumns::NAMES
        );
        let mut parameters = verdicts.parameters();
        parameters.extend([
            (&failed.ids as _, Type::INT8_ARRAY),
            (&failed.numbers as _, Type::INT4_ARRAY),
        ]);
        connection.rows(&sql, &parameters).await?;
    }
    Ok(())
}
