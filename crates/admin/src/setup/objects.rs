//! The single things that a set-up or a reset creates.

use postrider_event::{Lsn, Result};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, quote_literal};
use postrider_replication::{Walsender, creation::logging_waits, publication};

/// The outbox table that `postrider setup` creates if there is none.
pub(crate) fn create_table_sql(sql_name: &str) -> String {
    format!(
        "CREATE TABLE {sql_name} (
    id             uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    aggregate_type text,
    aggregate_id   text,
    type           text,
    payload        jsonb,
    version        integer NOT NULL DEFAULT 1,
    correlation_id text,
    causation_id   text,
    traceparent    text,
    headers        jsonb,
    created_at     timestamptz NOT NULL DEFAULT clock_timestamp(),
    published_at   timestamptz
);"
    )
}

pub(crate) fn create_publication_sql(plan: &Plan) -> String {
    let tables: Vec<&str> = plan.tables().map(|table| &*table.sql_name).collect();
    publication::create_sql(&plan.publication, &tables)
}

pub(crate) fn create_emit_key_sql(slot: &str) -> String {
    let slot = quote_literal(slot);
    format!("INSERT INTO postrider.emit_keys (slot) VALUES ({slot}) ON CONFLICT DO NOTHING;\n")
}

/// A slot that has just been created.
pub(crate) struct NewSlot {
    pub start: Lsn,
    /// The name of the snapshot that shows all that committed before `start`.
    pub snapshot: String,
    /// The snapshot lasts as long as this connection.
    _exporter: Walsender,
}

pub(crate) async fn create_slot(connection: &Connection, name: &str) -> Result<NewSlot> {
    tracing::info!(
        slot = name,
        "creating the slot, which waits for open transactions to end"
    );
    let mut walsender = Walsender::new(connection.replication_socket().await?);
    let create = walsender.create_slot(name, connection.version());
    let (start, snapshot) = logging_waits(connection, name, create).await?;
    Ok(NewSlot {
        start,
        snapshot,
        _exporter: walsender,
    })
}

/// Fails unless the role may replicate. Some hosts grant that without setting `rolreplication`, so
/// only a connection can tell.
pub(crate) async fn require_replication(connection: &Connection) -> Result<()> {
    let mut walsender = Walsender::new(connection.replication_socket().await?);
    walsender.identify().await?;
    Ok(())
}
