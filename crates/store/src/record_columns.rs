//! Records as a statement's parameters, for the tables that keep one in each row.

use std::sync::Arc;

use postrider_event::{EventLabels, Record, Relation, Result};
use postrider_postgres::Connection;
use tokio_postgres::{
    Row,
    types::{PgLsn, ToSql, Type},
};

use crate::{large, letter_row::to_json};

/// What a table keeps beside each record, as one array per column.
pub(crate) struct FurtherColumns<'a> {
    /// The columns' names, separated by commas.
    pub names: &'a str,
    pub arrays: &'a [(&'a (dyn ToSql + Sync), Type)],
}

/// A set of records with their labels, as one array per column.
#[derive(Default)]
pub(crate) struct RecordColumns<'a> {
    ids: Vec<String>,
    aggregates: Vec<Option<String>>,
    keys: Vec<Option<String>>,
    kinds: Vec<Option<String>>,
    lsns: Vec<PgLsn>,
    ordinals: Vec<i64>,
    commit_times: Vec<i64>,
    /// Each record's place in `relations`, counted from 1 as in SQL.
    relation_numbers: Vec<i32>,
    /// Each relation once.
    relations: Vec<&'a Arc<Relation>>,
    /// None for a row that is sent in parts.
    tuples: Vec<Option<&'a [u8]>>,
}

impl<'a> RecordColumns<'a> {
    pub(crate) fn new(
        connection: &Connection,
        records: impl Iterator<Item = &'a Record>,
        labels: &[EventLabels],
    ) -> Self {
        // Text can't hold a zero, or a character that the database's encoding lacks.
        let is_unstorable = |letter| letter == '\0' || connection.lacks_character(letter);
        let storable = |text: &str| text.replace(is_unstorable, "?");
        let mut columns = Self::default();
        for (record, event) in records.zip(labels) {
            columns.ids.push(storable(&event.id));
            let aggregate = event.aggregate.as_deref();
            columns.aggregates.push(aggregate.map(storable));
            columns.keys.push(event.key.as_deref().map(storable));
            columns.kinds.push(event.kind.as_deref().map(storable));
            columns.lsns.push(record.position.lsn.0.into());
            columns.ordinals.push(record.position.ordinal as i64);
            columns.commit_times.push(record.committed_at);
            let relation_number = columns.relation_number(&record.relation);
            columns.relation_numbers.push(relation_number);
            columns.tuples.push(Some(record.tuple.bytes()));
        }
        columns
    }

    fn relation_number(&mut self, relation: &'a Arc<Relation>) -> i32 {
        let is_same = |known: &&Arc<Relation>| Arc::ptr_eq(known, relation);
        if let Some(place) = self.relations.iter().position(is_same) {
            return place as i32 + 1;
        }
        self.relations.push(relation);
        self.relations.len() as i32
    }

    /// Runs a statement that reads the records from a table named `records`. That has the columns `slot`,
    /// `event_id`, `aggregate`, `key`, `type`, `lsn`, `ordinal`, `committed_at`, `relation` and `tuple`, and
    /// counts its rows in `n`. It also has the `further` columns.
    pub(crate) async fn insert(
        mut self,
        connection: &Connection,
        slot: &str,
        further: FurtherColumns<'_>,
        statement: &str,
    ) -> Result<Vec<Row>> {
        for (tuple, number) in self.tuples.iter_mut().zip(1..) {
            if let Some(bytes) = tuple.take_if(|bytes| bytes.len() > large::PART_BYTES) {
                large::send(connection, number, &[bytes]).await?;
            }
        }
        let relations: Vec<String> = self.relations.iter().map(to_json).collect();
        let FurtherColumns { names, arrays } = further;
        let mut parameters = arrays.to_vec();
        parameters.extend([
            (&self.ids as _, Type::TEXT_ARRAY),
            (&self.aggregates as _, Type::TEXT_ARRAY),
            (&self.keys as _, Type::TEXT_ARRAY),
            (&self.kinds as _, Type::TEXT_ARRAY),
            (&self.lsns as _, Type::PG_LSN_ARRAY),
            (&self.ordinals as _, Type::INT8_ARRAY),
            (&self.commit_times as _, Type::INT8_ARRAY),
            (&self.relation_numbers as _, Type::INT4_ARRAY),
            (&self.tuples as _, Type::BYTEA_ARRAY),
        ]);
        let arrays = (1..=parameters.len()).map(|number| format!("${number}"));
        let arrays = Vec::from_iter(arrays).join(", ");
        parameters.push((&relations, Type::TEXT_ARRAY));
        let relations_number = parameters.len();
        parameters.push((&slot, Type::TEXT));
        let slot_number = parameters.len();
        let sql = format!(
            "WITH records AS (SELECT ${slot_number} AS slot, {names}, event_id, aggregate, key, type,
                    lsn, ordinal, n, timestamptz 'epoch' + micros * interval '1 microsecond' AS committed_at,
                    ${relations_number}[relation] AS relation, coalesce(tuple, {}) AS tuple
                FROM unnest({arrays}) WITH ORDINALITY
                    AS new({names}, event_id, aggregate, key, type, lsn, ordinal, micros, relation, tuple, n))
            {statement}",
            large::joined_sql("n"),
        );
        let rows = connection.rows(&sql, &parameters).await?;
        if self.tuples.contains(&None) {
            large::clear(connection).await?;
        }
        Ok(rows)
    }
}
