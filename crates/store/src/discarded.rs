//! The events whose dead letters were discarded.

use postrider_outbox::Outbox;
use postrider_postgres::{quote_identifier, quote_literal};

/// A condition that holds for the rows of such events. None if the table has no id to know them by.
pub fn is_discarded_sql(slot: &str, outbox: &Outbox) -> Option<String> {
    let table = &outbox.table;
    let id = quote_identifier(outbox.id_column.as_ref()?);
    let hash = |source: &str| quote_literal(source.rsplit('@').next().unwrap_or_default());
    let hashes: Vec<String> = table.identity.sources().map(hash).collect();
    Some(format!(
        "EXISTS (SELECT FROM postrider.discarded_events discarded
            WHERE discarded.slot = {} AND discarded.source_hash IN ({})
                AND discarded.event_id = format('%s', {}.{id}))",
        quote_literal(slot),
        hashes.join(", "),
        table.sql_name
    ))
}
