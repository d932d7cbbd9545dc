//! What an edit does to one row. There is no I/O here.

use std::sync::Arc;

use postrider_event::{
    Cell, Column, ColumnKind, Fault, FaultKind, Record, Relation, Result, Tuple,
};
use postrider_routing::Field;
use serde_json::value::RawValue;

/// A new value for a column.
pub(super) struct Assignment {
    pub column: String,
    /// None is NULL.
    pub value: Option<Vec<u8>>,
}

impl Assignment {
    /// Stores `payload` as Postgres would print it in this column.
    pub(super) fn of_payload(relation: &Relation, column: &str, payload: &[u8]) -> Self {
        let value = if kind_of(relation, column) == ColumnKind::Bytea {
            format!("\\x{}", const_hex::encode(payload)).into_bytes()
        } else {
            let without_mark = payload.strip_prefix("\u{feff}".as_bytes());
            without_mark.unwrap_or(payload).to_vec()
        };
        Self {
            column: column.into(),
            value: Some(value),
        }
    }
}

pub(super) fn refused(what: String) -> Fault {
    Fault::new(FaultKind::Refused, what).with_fix("Nothing was changed.")
}

pub(super) fn kind_of(relation: &Relation, column: &str) -> ColumnKind {
    let place = relation.column(column);
    place.map_or(ColumnKind::Text, |place| relation.columns[place].kind)
}

/// An exact match wins over one in another letter case.
fn find(columns: &[Column], name: &str) -> Option<usize> {
    let in_other_case = || {
        columns
            .iter()
            .position(|column| column.name.eq_ignore_ascii_case(name))
    };
    columns
        .iter()
        .position(|column| column.name == name)
        .or_else(in_other_case)
}

/// Makes the assignments in order. A column that the row lacks is added if it is among the outbox's
/// columns `today`, or if its name stands for a field. Any other name is taken for a slip.
pub(super) fn assign(
    record: &mut Record,
    assignments: &[Assignment],
    today: &[Column],
) -> Result<()> {
    let tuple = record.tuple.clone();
    let mut cells: Vec<Cell<'_>> = tuple.cells().collect();
    for Assignment { column, value } in assignments {
        let place = match find(&record.relation.columns, column) {
            Some(place) => place,
            None => add_column(&mut record.relation, column, today)?,
        };
        if record.relation.columns[place].kind == ColumnKind::Json
            && let Some(value) = value
            && let Err(error) = serde_json::from_slice::<&RawValue>(value)
        {
            let what = format!("column {column} takes JSON, and the new value is not: {error}");
            return Err(refused(what));
        }
        cells.resize(record.relation.columns.len(), Cell::Null);
        cells[place] = value.as_deref().map_or(Cell::Null, Cell::Text);
    }
    record.tuple = Tuple::from_cells(cells.into_iter());
    Ok(())
}

/// Returns the column's place. A table's mapping would ignore a new column with a usual name, so a field gets one
/// that overrides the mapping. An earlier edit may have added that already.
fn add_column(relation: &mut Arc<Relation>, name: &str, today: &[Column]) -> Result<usize> {
    let field = Field::ALL.into_iter().find(|field| field.recognises(name));
    let of_field = |field: Field, kind| Column {
        name: field.edited_column(),
        kind,
    };
    let column = match (find(today, name), field) {
        (Some(place), _) => today[place].clone(),
        (None, Some(Field::Headers)) => of_field(Field::Headers, ColumnKind::Json),
        (None, Some(field)) => of_field(field, ColumnKind::Text),
        (None, None) => {
            let names: Vec<_> = relation
                .columns
                .iter()
                .map(|column| &*column.name)
                .collect();
            return Err(refused(format!(
                "the row has no column {name:?}, nor has any outbox table; the row has {}",
                names.join(", ")
            )));
        }
    };
    if let Some(place) = relation.column(&column.name) {
        return Ok(place);
    }
    Arc::make_mut(relation).columns.push(column);
    Ok(relation.columns.len() - 1)
}

#[cfg(test)]
mod tests {
    use postrider_event::Position;

    use super::*;
    use crate::{output, rows};

    fn column(name: &str, kind: ColumnKind) -> Column {
        Column {
            name: name.into(),
            kind,
        }
    }

    /// The row `{"Type": "A", "payload": 1}` after one assignment, in a table that has gained `tenant`.
    fn assigned(name: &str, value: &str) -> Result<String> {
        let relation = Relation {
            table: "public.outbox".into(),
            source: String::new(),
            columns: vec![
                column("Type", ColumnKind::Text),
                column("payload", ColumnKind::Json),
            ],
            backfill: None,
        };
        let mut record = Record {
            relation: Arc::new(relation),
            position: Position::default(),
            committed_at: 0,
            xid: None,
            tuple: Tuple::from_values(&[Some("A"), Some("1")]),
        };
        let assignment = Assignment {
            column: name.into(),
            value: Some(value.into()),
        };
        assign(
            &mut record,
            &[assignment],
            &[column("tenant", ColumnKind::Number)],
        )?;
        Ok(output::to_json(&rows::to_json(
            &record.relation,
            &record.tuple,
        )))
    }

    #[test]
    fn a_column_is_found_in_any_letter_case() {
        assert_eq!(
            assigned("type", "B").unwrap(),
            r#"{"Type":"B","payload":1}"#
        );
    }

    #[test]
    fn a_column_of_todays_table_or_of_a_field_is_added_with_its_kind() {
        assert_eq!(
            assigned("tenant", "7").unwrap(),
            r#"{"Type":"A","payload":1,"tenant":7}"#
        );
        assert_eq!(
            assigned("headers", "{}").unwrap(),
            r#"{"Type":"A","payload":1,"postrider.headers":{}}"#
        );
    }

    #[test]
    fn a_misspelt_column_and_broken_json_are_refused() {
        assert!(
            assigned("tennant", "7")
                .unwrap_err()
                .what
                .ends_with("the row has Type, payload")
        );
        assert!(
            assigned("payload", "{")
                .unwrap_err()
                .what
                .contains("takes JSON")
        );
    }
}
