//! What a row, the record of discards and the record of holes say of an event's delivery.

use std::{collections::HashMap, pin::pin};

use futures_util::TryStreamExt;
use postrider_checkpoint::{
    Checkpoint,
    record::{self, HoleState},
};
use postrider_event::{Record, Result};
use postrider_outbox::{AfterPublish, Moment, Outbox, Scan};
use postrider_postgres::Connection;
use postrider_store::discarded::is_discarded_sql;

use super::cases::RowMark;

/// The mark of each of `rows`, which were found by `condition` in the connection's snapshot.
pub(super) async fn marks_of(
    connection: &Connection,
    checkpoint: &Checkpoint,
    outbox: &Outbox,
    condition: &str,
    rows: &[Record],
) -> Result<Vec<RowMark>> {
    let mut marks: Vec<RowMark> = rows.iter().map(|row| own_mark(outbox, row)).collect();
    let places: HashMap<&[u8], usize> = rows
        .iter()
        .map(|row| &row.tuple.bytes()[..])
        .zip(0..)
        .collect();
    let signs = [
        (RowMark::InGap, is_in_gap_sql(connection, checkpoint).await?),
        (
            RowMark::Discarded,
            is_discarded_sql(&checkpoint.slot, outbox),
        ),
    ];
    for (mark, sql) in signs {
        let Some(sql) = sql else { continue };
        let scan = Scan {
            order: None,
            ..outbox.scan(Some(format!("{condition} AND ({sql})")))
        };
        let mut found = pin!(scan.rows(connection).await?);
        while let Some(tuple) = found.try_next().await? {
            if let Some(&place) = places.get(&tuple.bytes()[..])
                && !matches!(marks[place], RowMark::Published(_))
            {
                marks[place] = mark.clone();
            }
        }
    }
    Ok(marks)
}

/// None if every hole on record was recovered.
async fn is_in_gap_sql(connection: &Connection, checkpoint: &Checkpoint) -> Result<Option<String>> {
    let now = Moment::now(connection).await?;
    let mut holes = record::list(connection, checkpoint).await?;
    holes.retain(|hole| hole.state != HoleState::Recovered);
    let spans: Vec<String> = holes.iter().map(|hole| hole.span.sql(&now)).collect();
    Ok((!spans.is_empty()).then(|| spans.join(" OR ")))
}

fn own_mark(outbox: &Outbox, row: &Record) -> RowMark {
    let column = outbox
        .published_at
        .as_ref()
        .and_then(|name| row.relation.column(name));
    let published_at = column.and_then(|column| row.tuple.value(column));
    match (outbox.after_publish, published_at) {
        (AfterPublish::Keep, _) => RowMark::SaysNothing,
        (AfterPublish::Mark, Some(time)) => {
            RowMark::Published(String::from_utf8_lossy(time).into())
        }
        (AfterPublish::Mark, None) | (AfterPublish::Delete, _) => RowMark::NotCleanedUp,
    }
}
