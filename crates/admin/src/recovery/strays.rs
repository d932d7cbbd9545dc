//! Rows that are neither marked, deleted nor stored, although the relay has gone past their transactions.
//!
//! They show a hole whatever its cause, even one that the relay has no other way to see.

use postrider_checkpoint::Checkpoint;
use postrider_event::Result;
use postrider_outbox::{AfterPublish, Chronology, Plan, Span};
use postrider_postgres::Connection;
use serde::Serialize;

use super::view::{Suspect, View};

/// A number of one table's rows.
#[derive(Clone, Debug, Serialize)]
pub struct TableRows {
    /// The table.
    pub table: String,
    /// How many.
    pub rows: u64,
}

/// The tables that have such rows. It is safe beside a leader, which saves marks and horizon together.
pub(crate) async fn count_strays(connection: &Connection, plan: &Plan) -> Result<Vec<TableRows>> {
    let mut cleaned = Vec::from_iter(&plan.outboxes);
    cleaned.retain(|outbox| outbox.after_publish != AfterPublish::Keep);
    if cleaned.is_empty() {
        return Ok(Vec::new());
    }
    let view = View::open(connection, None).await?;
    let checkpoint = Checkpoint::require(&view.reader, &plan.slot).await?;
    let mut suspects = Vec::new();
    let mut counts = Vec::new();
    for outbox in cleaned {
        let table = outbox.table.name();
        let passed = Span {
            from: checkpoint.cleaned_since.get(table).copied(),
            until: checkpoint.horizon,
        };
        if passed.from.is_some() && passed.from < passed.until {
            suspects.push(Suspect {
                outbox,
                spans: vec![passed],
                original: None,
            });
            counts.push(TableRows {
                table: table.into(),
                rows: 0,
            });
        }
    }
    let candidates = view.candidates(connection, plan, &checkpoint, &suspects);
    let candidates = candidates.await?;
    // With more stored rows than can be remembered, the rest would pass for strays.
    if !candidates.stored.is_full() {
        let count = candidates.for_each(Chronology::Columns, async |row| {
            counts[row.suspect].rows += 1;
            Ok(())
        });
        count.await?;
    }
    counts.retain(|count| count.rows > 0);
    Ok(counts)
}
