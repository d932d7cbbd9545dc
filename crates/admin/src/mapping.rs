//! Settles which column of a table gives which field: once at its set-up, and from the checkpoint after that.

use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::{Outbox, Plan, Table, sample};
use postrider_postgres::{Connection, quote_identifier};
use postrider_replication::publication::TableMark;
use postrider_routing::{
    Field, Reading, TableConfig,
    guess::{ColumnFacts, Guess, ValueType},
};
use tokio_postgres::types::Type;

use crate::tables::mark_of;

/// What is said of a table without a key.
pub(crate) const NO_ORDER: &str = "has no key, so its events have no order";

/// How the table is read. Only one that is not set up yet can raise questions.
pub async fn find(
    connection: &Connection,
    configured: &str,
    config: &TableConfig,
    table: &Table,
    checkpoint: Option<&Checkpoint>,
) -> Result<Guess> {
    if let Some(mark) = mark_of(checkpoint, configured, Some(table.oid)) {
        return Ok(Guess {
            reading: Reading::resume(config, mark.mapping.as_ref(), &mark.columns),
            questions: Vec::new(),
        });
    }
    let columns = sample::columns(connection, table).await?;
    let guess = Guess::new(config, &columns);
    let payload = guess
        .reading
        .columns_among(Field::Payload, &table.relation.columns);
    let payload = payload.unwrap_or_default();
    for column in &columns {
        if payload.names().contains(&column.name) {
            reject_large_objects(connection, table, column).await?;
        }
    }
    Ok(guess)
}

/// Logs how each table is read.
pub fn log(plan: &Plan) {
    for outbox in &plan.outboxes {
        let table = outbox.table.name();
        let columns = format!("{{ {} }}", outbox.binding.summary());
        tracing::info!(table, %columns, "reading the table");
        if outbox.reading.config.turns_off(Field::Key) {
            tracing::info!(table, "the table {NO_ORDER}");
        } else if !outbox.binding.has(Field::Key) {
            tracing::warn!(table, "the table {NO_ORDER}");
        }
    }
}

/// Fails if the table can't be read as the outbox's reading says.
pub(crate) async fn require_usable(
    connection: &Connection,
    outbox: &Outbox,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    require_time_to_deliver_at(outbox)?;
    let mark = mark_of(checkpoint, &outbox.configured, Some(outbox.table.oid));
    match checkpoint.zip(mark) {
        Some((checkpoint, mark)) => require_holds_kept(connection, outbox, checkpoint, mark).await,
        None => Ok(()),
    }
}

fn require_time_to_deliver_at(outbox: &Outbox) -> Result<()> {
    let Some(column) = outbox.binding.column_name(Field::DeliverAt) else {
        return Ok(());
    };
    if outbox.table.value_type(column) == Some(ValueType::Time) {
        return Ok(());
    }
    let what = format!(
        "column {column:?} of table {} can't be deliver_at, since it is neither timestamptz nor timestamp",
        outbox.table.name()
    );
    let fix = "Name a column of one of those types in `columns`, or change this one's type. \
        A timestamp is read as UTC.";
    Err(Fault::new(FaultKind::Config, what).with_fix(fix))
}

/// A dead letter holds the key that it was parked with. Under other columns, the same thing's later events
/// would have another key, and would pass it.
async fn require_holds_kept(
    connection: &Connection,
    outbox: &Outbox,
    checkpoint: &Checkpoint,
    mark: &TableMark,
) -> Result<()> {
    let before = mark
        .mapping
        .as_ref()
        .map_or(&[][..], |then| &then.ordered_by);
    let now = &outbox.reading.mapping.ordered_by;
    let table = &outbox.table;
    let is_same_or_renamed = |(before, now): (&String, &String)| {
        before == now || table.relation.column(before).is_none()
    };
    let is_kept = before.len() == now.len() && before.iter().zip(now).all(is_same_or_renamed);
    if is_kept || before.is_empty() || now.is_empty() {
        return Ok(());
    }
    // A damaged letter's relation may not be JSON, so it is searched as text.
    let sql = "SELECT count(*) FROM postrider.dead_letters
        WHERE slot = $1 AND lane IS NOT NULL AND strpos(relation, to_json($2)::text) > 0";
    let parameters = [
        (&checkpoint.slot as _, Type::TEXT),
        (&table.relation.table as _, Type::TEXT),
    ];
    let letters: i64 = connection.row(sql, &parameters).await?.get("count");
    if letters == 0 {
        return Ok(());
    }
    let what = format!(
        "the events of table {} were ordered by {before:?}, and under {now:?} \
        they would pass {letters} dead letters that hold their keys",
        table.name()
    );
    let fix = "Go back to the earlier `columns`, replay or discard those letters, \
        and then change the key.";
    Err(Fault::new(FaultKind::Config, what).with_fix(fix))
}

/// Replication sends only a large object's number, and the object may be gone before the relay could read it.
async fn reject_large_objects(
    connection: &Connection,
    table: &Table,
    payload: &ColumnFacts,
) -> Result<()> {
    if payload.value_type == ValueType::LargeObject
        || sample::refers_to_large_objects(connection, payload).await?
    {
        return Err(large_objects(table, &payload.name));
    }
    Ok(())
}

/// The fault of a payload column that holds the numbers of large objects.
pub(crate) fn large_objects(table: &Table, column: &str) -> Fault {
    let what = format!(
        "payload column {column:?} of table {} holds the numbers of large objects, \
        whose contents replication does not send",
        table.name()
    );
    let name = quote_identifier(column);
    let fix = format!(
        "Store the payload itself, in Hibernate by removing @Lob. For text, run: \
        ALTER TABLE {} ALTER {name} TYPE text USING convert_from(lo_get({name}::oid), 'UTF8');",
        table.sql_name
    );
    Fault::setup(what, fix)
}
