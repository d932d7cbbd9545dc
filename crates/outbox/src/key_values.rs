//! The keys of delivered rows, as their records have them.

use std::collections::HashSet;

use postrider_event::{Record, Result};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use crate::Table;

/// Replaces the list in `postrider.values` with those of its values that the type in
/// `postrider.type` refuses. Postgres has `pg_input_is_valid` only from version 16 on.
const FIND_UNFIT_SQL: &str = "DO $$
    DECLARE
        value text;
        unfit text[] := '{}';
    BEGIN
        FOREACH value IN ARRAY current_setting('postrider.values')::text[] LOOP
            BEGIN
                EXECUTE 'SELECT $1::' || current_setting('postrider.type') USING value;
            EXCEPTION WHEN data_exception THEN
                unfit := unfit || value;
            END;
        END LOOP;
        PERFORM set_config('postrider.values', unfit::text, true);
    END $$";

/// One list for each column of a table's row key, with one value for each record. None matches
/// no row.
pub(crate) struct KeyValues {
    pub columns: Vec<Vec<Option<String>>>,
}

impl KeyValues {
    /// The records' values in the columns that are the table's row key today.
    pub(crate) fn of(table: &Table, records: &[&Record]) -> Self {
        let value = |record: &Record, name: &str| {
            let place = record
                .relation
                .column_later_called(name, &table.relation.columns)?;
            let text = str::from_utf8(record.tuple.value(place)?).ok()?;
            Some(text.to_owned())
        };
        let mut columns = Vec::new();
        for column in &table.row_key {
            columns.push(
                records
                    .iter()
                    .map(|record| value(record, &column.name))
                    .collect(),
            );
        }
        Self { columns }
    }

    /// Blanks the values that their column's type does not accept any more, and returns how many
    /// those are. It must run in a transaction.
    pub(crate) async fn blank_unfit(
        &mut self,
        connection: &Connection,
        table: &Table,
    ) -> Result<usize> {
        let mut blanked = 0;
        for (column, values) in table.row_key.iter().zip(&mut self.columns) {
            // A DO block takes no parameters and returns nothing, so settings carry both.
            let sql = "SELECT set_config('postrider.values', $1::text, true),
                set_config('postrider.type', $2, true)";
            let parameters = [
                (&*values as _, Type::TEXT_ARRAY),
                (&column.sql_type as _, Type::TEXT),
            ];
            connection.rows(sql, &parameters).await?;
            connection.run(FIND_UNFIT_SQL).await?;
            let sql = "SELECT current_setting('postrider.values')::text[] AS unfit";
            let unfit: Vec<String> = connection.row(sql, &[]).await?.get("unfit");
            let unfit: HashSet<String> = unfit.into_iter().collect();
            for value in values {
                if value.as_ref().is_some_and(|text| unfit.contains(text)) {
                    *value = None;
                    blanked += 1;
                }
            }
        }
        Ok(blanked)
    }
}
