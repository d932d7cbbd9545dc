//! `summary`, `list` and `show`. Letters are read a page at a time, so memory does not grow with them.

use postrider_admin::operator::{self, Entry, Group};
use postrider_event::Result;
use serde::Serialize;

use super::session::Session;
use crate::{
    cli::Selection,
    output::{self, Fields, JsonArray, abridged},
    rows::{self, JsonRow},
};

const SUMMARY_HEADING: [&str; 6] = ["COUNT", "STATE", "REASON", "ROUTE", "REQUESTED", "OLDEST"];
const LIST_HEADING: [&str; 9] = [
    "ID", "STATE", "REASON", "TRIES", "ROUTE", "KEY", "TYPE", "EVENT", "PARKED",
];
const LIST_PAGE: u64 = 5000;
const SHOW_PAGE: u64 = 20;

#[derive(Serialize)]
struct GroupReport<'a> {
    #[serde(flatten)]
    group: &'a Group,
    /// Of all groups together, since an event can have a letter in several.
    total_events: u64,
}

pub(super) async fn summary(session: &Session, selection: &Selection) -> Result<()> {
    let filter = session.filter(selection).await?;
    let groups = operator::summary(&session.connection, &filter).await?;
    let total_events = operator::count_events(&session.connection, &filter).await?;
    if session.wants_json() {
        let with_total = |group| GroupReport {
            group,
            total_events,
        };
        output::json(&groups.iter().map(with_total).collect::<Vec<_>>());
        return Ok(());
    }
    // Held letters only wait for others, so those others are the place to start.
    let not_held = groups.iter().find(|group| group.state != "held");
    let Some(largest) = not_held.or(groups.first()) else {
        output::line("No dead letters.");
        return Ok(());
    };
    let mut rows = vec![SUMMARY_HEADING.map(String::from)];
    for group in groups.iter().cloned() {
        rows.push([
            group.count.to_string(),
            group.state,
            group.reason,
            group.route,
            group.requested.to_string(),
            group.oldest,
        ]);
    }
    output::table(rows);
    output::line("");
    let total: u64 = groups.iter().map(|group| group.count).sum();
    let reason = &largest.reason;
    output::line(format!(
        "{total} dead letters of {total_events} events in all. Next: postrider dlq list --reason {reason}"
    ));
    Ok(())
}

pub(super) async fn list(
    session: &Session,
    selection: &Selection,
    limit: Option<u64>,
) -> Result<()> {
    let filter = session.filter(selection).await?;
    let page_after = async |id, size| operator::list(&session.connection, &filter, id, size).await;
    let mut array = JsonArray::default();
    let mut after = 0;
    let mut left = limit.unwrap_or(u64::MAX);
    while left > 0 {
        let page = page_after(after, left.min(LIST_PAGE)).await?;
        let Some(last) = page.last() else { break };
        let is_first_page = after == 0;
        after = last.id;
        left -= page.len() as u64;
        if session.wants_json() {
            array.extend(page);
            continue;
        }
        let mut rows: Vec<_> = page.into_iter().map(list_row).collect();
        if is_first_page {
            rows.insert(0, LIST_HEADING.map(String::from));
        }
        output::table(rows);
    }
    if session.wants_json() {
        array.finish();
    } else if after == 0 {
        output::line("No dead letters match.");
    } else if left == 0 && !page_after(after, 1).await?.is_empty() {
        output::line("There are more. Pass --all or --limit, or see `postrider dlq summary`.");
    }
    Ok(())
}

fn list_row(entry: Entry) -> [String; 9] {
    [
        entry.id.to_string(),
        entry.state,
        entry.reason,
        entry.attempts.to_string(),
        entry.route,
        entry.key.unwrap_or_default(),
        entry.kind.unwrap_or_default(),
        entry.event_id,
        entry.created_at,
    ]
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    entry: Entry,
    table: String,
    row: JsonRow,
    original_row: Option<JsonRow>,
}

/// For a single id, JSON output is one object and not a list.
pub(super) async fn show(session: &Session, selection: &Selection) -> Result<()> {
    let filter = &session.filter(selection).await?;
    let is_single = selection.ids.len() == 1;
    let mut array = JsonArray::default();
    let mut after = 0;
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
            if !session.wants_json() {
                print(shown);
            } else if is_single {
                output::json(&shown);
            } else {
                array.extend([shown]);
            }
        }
    }
    if session.wants_json() && !is_single {
        array.finish();
    }
    Ok(())
}

fn print(shown: Shown) {
    let entry = shown.entry;
    let id = entry.id;
    let next = if entry.state == "held" {
        let key = entry.key.as_deref().unwrap_or_default();
        format!("postrider dlq list --key {key:?} shows what it waits for")
    } else {
        format!("postrider dlq edit {id}, postrider dlq replay {id} or postrider dlq discard {id}")
    };
    let mut state = entry.state;
    if entry.holds_key {
        state += ", and later events of its key wait";
    }
    let request = entry.request.as_deref().unwrap_or("retry");

    let mut fields = Fields::default();
    fields.add("Dead letter", id);
    fields.add("State", state);
    fields.add(
        "Reason",
        format!("{}: {}", entry.reason, abridged(&entry.error)),
    );
    fields.add("Attempts", entry.attempts);
    if !entry.route.is_empty() {
        fields.add("Route", entry.route);
    }
    fields.add("Event", entry.event_id);
    fields.add_if_any("Key", entry.key);
    fields.add("Parked", entry.created_at);
    fields.add_if_any("Due", entry.due_at.map(|at| format!("{request} at {at}")));
    fields.add("Table", shown.table);
    fields.add("Next", next);
    fields.print();

    print_row("Row", &shown.row);
    if let Some(original) = &shown.original_row {
        print_row("Original row", original);
    }
    output::line("");
}

fn print_row(title: &str, row: &JsonRow) {
    output::line(title);
    let mut fields = Fields::default();
    for (name, value) in row {
        fields.add(&format!("  {name}"), abridged(value.get()));
    }
    fields.print();
}
