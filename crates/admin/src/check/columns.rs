//! Shows how a table is read, and warns of columns that suggest another reading.

use postrider_event::Result;
use postrider_outbox::{
    Outbox,
    sample::{self, FutureTimes},
};
use postrider_postgres::Connection;
use postrider_routing::{
    Columns, Field,
    guess::{ValueType, names_a_due_time, names_a_state, names_a_tenant},
};

use super::findings::Findings;
use crate::mapping::{NO_ORDER, large_objects};

const CHECK: &str = "columns";

pub(super) async fn check(
    connection: &Connection,
    outbox: &Outbox,
    findings: &mut Findings,
) -> Result<()> {
    let table = &outbox.table;
    let summary = outbox.binding.summary();
    findings.ok(CHECK, format!("{} has {summary}", table.name()));
    missing_key(outbox, findings);
    key_without_tenant(outbox, findings);
    unread_columns(outbox, findings);
    lost_columns(outbox, findings);
    // Only a table that was set up with another payload, or by an earlier version, gets this far.
    if let Some(payload) = outbox.binding.column_name(Field::Payload)
        && table.value_type(payload) == Some(ValueType::LargeObject)
    {
        findings.warn_of(CHECK, large_objects(table, payload));
    }
    due_times(connection, outbox, findings).await?;
    moving_rows(connection, outbox, findings).await
}

fn is_configured(outbox: &Outbox, field: Field) -> bool {
    outbox.reading.config.columns.contains_key(&field)
}

fn line_with(outbox: &Outbox, field: Field, columns: impl Into<Columns>) -> String {
    outbox.reading.config.line_with([(field, columns.into())])
}

/// The columns that give no field.
fn free_columns(outbox: &Outbox) -> impl Iterator<Item = &str> {
    let read = Field::ALL.map(|field| outbox.binding.columns(field));
    let names = outbox
        .table
        .relation
        .columns
        .iter()
        .map(|column| &column.name);
    names
        .filter(move |name| read.iter().all(|columns| !columns.names().contains(name)))
        .map(String::as_str)
}

fn missing_key(outbox: &Outbox, findings: &mut Findings) {
    if outbox.binding.has(Field::Key) {
        return;
    }
    let message = format!("{} {NO_ORDER}", outbox.table.name());
    if is_configured(outbox, Field::Key) {
        return findings.ok(CHECK, message);
    }
    let fix = format!(
        "Name the column that says what an event is about, or \"\" if order does not matter: {}",
        line_with(outbox, Field::Key, "...")
    );
    findings.warn(CHECK, message, fix);
}

/// The key is not widened unasked, since that would split a key whose events have several tenants.
fn key_without_tenant(outbox: &Outbox, findings: &mut Findings) {
    let Some(key) = outbox.binding.column_name(Field::Key) else {
        return;
    };
    if is_configured(outbox, Field::Key) || outbox.table.value_type(key) == Some(ValueType::Uuid) {
        return;
    }
    let Some(tenant) = free_columns(outbox).find(|name| names_a_tenant(name)) else {
        return;
    };
    let message = format!(
        "the key of {} leaves out {tenant:?}, so where tenants have the same {key:?}, \
        one's dead letter holds the others' events",
        outbox.table.name()
    );
    let fix = format!(
        "Name {key:?} as the key if no two tenants share a value. Otherwise write: {}",
        line_with(outbox, Field::Key, Columns::from_iter([tenant, key]))
    );
    findings.warn(CHECK, message, fix);
}

fn unread_columns(outbox: &Outbox, findings: &mut Findings) {
    for field in Field::ALL {
        if outbox.binding.has(field) || is_configured(outbox, field) {
            continue;
        }
        let Some(column) = free_columns(outbox).find(|name| field.recognises(name)) else {
            continue;
        };
        let message = format!(
            "column {column:?} of {} is not read as the event's {}, \
            since it was added after the set-up or did not fit then",
            outbox.table.name(),
            field.name()
        );
        let fix = format!(
            "Write \"\" for it if that is right. To read it, write: {}",
            line_with(outbox, field, column)
        );
        findings.warn(CHECK, message, fix);
    }
}

/// The relay goes on without a field that is not essential, so a rename is easily overlooked.
fn lost_columns(outbox: &Outbox, findings: &mut Findings) {
    for (&field, found) in &outbox.reading.mapping.found {
        if found.is_none() || outbox.binding.has(field) || is_configured(outbox, field) {
            continue;
        }
        let message = format!(
            "column {found} of {} gave the event's {}, which events now lack",
            outbox.table.name(),
            field.name()
        );
        let fix = format!(
            "Name the column that has taken its place, or \"\" for none: {}",
            line_with(outbox, field, "...")
        );
        findings.warn(CHECK, message, fix);
    }
}

async fn due_times(
    connection: &Connection,
    outbox: &Outbox,
    findings: &mut Findings,
) -> Result<()> {
    if is_configured(outbox, Field::DeliverAt) {
        return Ok(());
    }
    let table = &outbox.table;
    for column in free_columns(outbox) {
        if !names_a_due_time(column) || table.value_type(column) != Some(ValueType::Time) {
            continue;
        }
        let has = match sample::future_times(connection, table, column).await? {
            FutureTimes::Absent => continue,
            FutureTimes::Found => "has",
            FutureTimes::Unknown => "may have",
        };
        let message = format!(
            "column {column:?} of {} {has} times in the future, but every row is sent at once",
            table.name()
        );
        let fix = format!(
            "To have each event wait until then, write: {}",
            line_with(outbox, Field::DeliverAt, column)
        );
        findings.warn(CHECK, message, fix);
    }
    Ok(())
}

/// Postgres moves a row to another partition by deleting it and inserting it again.
async fn moving_rows(
    connection: &Connection,
    outbox: &Outbox,
    findings: &mut Findings,
) -> Result<()> {
    let table = &outbox.table;
    if !table.is_partitioned {
        return Ok(());
    }
    for column in table.partition_columns(connection).await? {
        let is_updated = names_a_state(&column)
            || names_a_due_time(&column)
            || outbox.published_at.as_ref() == Some(&column)
            || table.value_type(&column) == Some(ValueType::Boolean);
        if !is_updated {
            continue;
        }
        let message = format!(
            "{} is partitioned by {column:?}, and an UPDATE that moves a row \
            to another partition sends its event again",
            table.name()
        );
        let fix = "Stop whatever updates that column, \
            or partition by one that never changes, such as the time of the insert.";
        findings.warn(CHECK, message, fix);
    }
    Ok(())
}
