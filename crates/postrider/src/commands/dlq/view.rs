//! `summary`, `list` and `show`. Letters are read a page at a time, so memory does not grow with them.

use postrider_admin::operator::{self, Entry, Filter};
use postrider_event::Result;
use serde::Serialize;

use super::Session;
use crate::{
    output::{self, JsonArray},
    rows::{self, JsonRow},
};

const LIST_PAGE: u64 = 5000;
const SHOW_PAGE: u64 = 20;
/// A longer value is cut short, except in JSON.
const SHOWN_BYTES: usize = 4096;

pub(super) async fn summary(session: &Session, filter: &Filter) -> Result<()> {
    let groups = operator::summary(&session.connection, filter).await?;
    if session.json {
        output::json(&groups);
    } else if let Some(largest) = groups
        .iter()
        .find(|group| group.state != "held")
        .or(groups.first())
    {
        let heading =
            ["COUNT", "STATE", "REASON", "ROUTE", "REQUESTED", "OLDEST"].map(String::from);
        let rows = groups.iter().cloned().map(|g| {
            [
                g.count.to_string(),
                g.state,
                g.reason,
                g.route,
                g.requested.to_string(),
                g.oldest,
            ]
        });
        output::table([heading].into_iter().chain(rows));
        output::line("");
        let total: u64 = groups.iter().map(|group| group.count).sum();
        output::line(format!(
            "{total} in all. Next: postrider dlq list --reason {}",
            largest.reason
        ));
    } else {
        output::line("No dead letters.");
    }
    Ok(())
}

pub(super) async fn list(session: &Session, filter: &Filter, limit: Option<u64>) -> Result<()> {
    let (mut array, mut after, mut left) = (JsonArray::default(), 0, limit.unwrap_or(u64::MAX));
    while left > 0 {
        let page = operator::list(&session.connection, filter, after, left.min(LIST_PAGE)).await?;
        let Some(last) = page.last() else { break };
        let heading = (after == 0).then(|| {
            [
                "ID", "STATE", "REASON", "TRIES", "ROUTE", "KEY", "TYPE", "EVENT", "PARKED",
            ]
            .map(String::from)
        });
        (after, left) = (last.id, left - page.len() as u64);
        if session.json {
            array.extend(page);
            continue;
        }
        let row = |e: Entry| {
            let (key, kind) = (e.key.unwrap_or_default(), e.kind.unwrap_or_default());
            [
                e.id.to_string(),
                e.state,
                e.reason,
                e.attempts.to_string(),
                e.route,
                key,
                kind,
                e.event_id,
                e.created_at,
            ]
        };
        output::table(heading.into_iter().chain(page.into_iter().map(row)));
    }
    if session.json {
        array.finish();
    } else if after == 0 {
        output::line("No dead letters match.");
    } else if left == 0
        && !operator::list(&session.connection, filter, after, 1)
            .await?
            .is_empty()
    {
        output::line("There are more. Pass --all or --limit, or see `postrider dlq summary`.");
    }
    Ok(())
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    entry: Entry,
    table: String,
    row: JsonRow,
    original_row: Option<JsonRow>,
}

/// With `single`, JSON output is one object and not a list.
pub(super) async fn show(session: &Session, filter: &Filter, single: bool) -> Result<()> {
    let (mut array, mut after) = (JsonArray::default(), 0);
    loop {
        let records = operator::records(&session.connection, filter, after, SHOW_PAGE).await?;
        let entries = operator::list(&session.connection, filter, after, SHOW_PAGE).await?;
        let Some(last) = records.last() else { break };
        after = last.id;
        for entry in entries {
            let Some(stored) = records.iter().find(|stored| stored.id == entry.id) else {
                continue;
            };
            let relation = &stored.record.relation;
            let original_row = stored
                .original
                .as_ref()
                .map(|tuple| rows::to_json(relation, tuple));
            let shown = Shown {
                entry,
                table: relation.table.clone(),
                row: rows::to_json(relation, &stored.record.tuple),
                original_row,
            };
            match (session.json, single) {
                (true, true) => output::json(&shown),
                (true, false) => array.extend([shown]),
                (false, _) => print(shown),
            }
        }
    }
    if session.json && !single {
        array.finish();
    }
    Ok(())
}

fn abridged(value: &str) -> String {
    if value.len() <= SHOWN_BYTES {
        return value.into();
    }
    let start = &value[..value.floor_char_boundary(SHOWN_BYTES)];
    format!(
        "{start}… ({} bytes in all, which --json prints)",
        value.len()
    )
}

fn print(
    Shown {
        entry,
        table,
        row,
        original_row,
    }: Shown,
) {
    let id = entry.id;
    let next = match &*entry.state {
        "held" => format!(
            "postrider dlq list --key {:?} shows what it waits for",
            entry.key.as_deref().unwrap_or_default()
        ),
        _ => format!(
            "postrider dlq edit {id}, postrider dlq replay {id} or postrider dlq discard {id}"
        ),
    };
    let fields = [
        ("Dead letter", Some(id.to_string())),
        (
            "State",
            Some(format!(
                "{}{}",
                entry.state,
                if entry.holds_key {
                    ", and later events of its key wait"
                } else {
                    ""
                }
            )),
        ),
        (
            "Reason",
            Some(format!("{}: {}", entry.reason, abridged(&entry.error))),
        ),
        ("Attempts", Some(entry.attempts.to_string())),
        ("Route", Some(entry.route).filter(|route| !route.is_empty())),
        ("Event", Some(entry.event_id)),
        ("Key", entry.key),
        ("Parked", Some(entry.created_at)),
        (
            "Due",
            entry
                .due_at
                .map(|at| format!("{} at {at}", entry.request.as_deref().unwrap_or("retry"))),
        ),
        ("Table", Some(table)),
        ("Next", Some(next)),
    ];
    output::table(
        fields
            .into_iter()
            .filter_map(|(label, value)| Some([label.into(), value?])),
    );
    for (title, row) in [("Row", Some(row)), ("Original row", original_row)] {
        if let Some(row) = row {
            output::line(title);
            output::table(
                row.iter()
                    .map(|(name, value)| [format!("  {name}"), abridged(value.get())]),
            );
        }
    }
    output::line("");
}
