//! Finds the column that stands for each field: by the config first, and otherwise by its name.

use postrider_event::{EMITTED, Fault, FaultKind, Relation, Result};

use crate::{
    fields::{Field, is_same_name},
    table_config::TableConfig,
};

/// The index of each field's column, in the order of [`Field::ALL`].
pub(crate) type FieldColumns = [Option<usize>; Field::ALL.len()];

pub(crate) fn find_columns(relation: &Relation, config: &TableConfig) -> Result<FieldColumns> {
    let mut configured = FieldColumns::default();
    for (&field, name) in &config.columns {
        if !config.turns_off(field) {
            configured[field as usize] = Some(configured_column(relation, field, name)?);
        }
    }
    let mut columns = configured;
    for field in Field::ALL {
        if !config.columns.contains_key(&field) {
            columns[field as usize] = recognised_column(relation, field, &configured)?;
        }
    }
    if relation.table == EMITTED {
        columns[Field::DeliverAt as usize] = relation.column(Field::DeliverAt.name());
    }
    if columns[Field::Payload as usize].is_none() {
        let what = format!("table {} has no payload column", relation.table);
        let fix = format!(
            "Name it under [[outbox]] with columns = {{ payload = \"...\" }}. \
             The table's rows have: {}.",
            column_list(relation)
        );
        return Err(Fault::new(FaultKind::Config, what).with_fix(fix));
    }
    Ok(columns)
}

/// The column that the config names. An exact match wins over one in another spelling.
fn configured_column(relation: &Relation, field: Field, name: &str) -> Result<usize> {
    let in_other_spelling = || names(relation).position(|column| is_same_name(column, name));
    relation
        .column(name)
        .or_else(in_other_spelling)
        .ok_or_else(|| {
            let table = &relation.table;
            let field = field.name();
            let what =
                format!("table {table} has no column {name:?}, which `columns` gives for {field}");
            let fix = format!(
                "Correct `columns`. The table's rows have: {}.",
                column_list(relation)
            );
            Fault::new(FaultKind::Config, what).with_fix(fix)
        })
}

/// The only column with one of the field's usual names, leaving out those that the config has `taken`.
fn recognised_column(
    relation: &Relation,
    field: Field,
    taken: &FieldColumns,
) -> Result<Option<usize>> {
    let mut candidates = names(relation)
        .enumerate()
        .filter(|&(index, name)| field.recognises(name) && !taken.contains(&Some(index)));
    let Some((index, first)) = candidates.next() else {
        return Ok(None);
    };
    if let Some((_, second)) = candidates.next() {
        let table = &relation.table;
        let field = field.name();
        let what = format!(
            "columns {first:?} and {second:?} of table {table} could both be the event's {field}"
        );
        let fix = format!("Choose one under [[outbox]]: columns = {{ {field} = {second:?} }}");
        return Err(Fault::new(FaultKind::Config, what).with_fix(fix));
    }
    Ok(Some(index))
}

fn names(relation: &Relation) -> impl Iterator<Item = &str> {
    relation.columns.iter().map(|column| &*column.name)
}

fn column_list(relation: &Relation) -> String {
    names(relation).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use postrider_event::{Column, ColumnKind};

    use super::*;

    fn table(names: &str) -> Relation {
        let columns = names.split(' ').map(|name| Column {
            name: name.into(),
            kind: ColumnKind::Text,
        });
        Relation {
            table: "public.outbox".into(),
            source: String::new(),
            columns: columns.collect(),
            backfill: None,
        }
    }

    fn config(columns: &[(Field, &str)]) -> TableConfig {
        TableConfig {
            columns: columns
                .iter()
                .map(|&(field, name)| (field, name.into()))
                .collect(),
            source: None,
        }
    }

    /// Lists what was found as `field=column`.
    fn found(names: &str, configured: &[(Field, &str)]) -> Result<String> {
        let relation = table(names);
        let columns = find_columns(&relation, &config(configured))?;
        let mut pairs = Vec::new();
        for (field, column) in Field::ALL.into_iter().zip(columns) {
            if let Some(column) = column {
                pairs.push(format!(
                    "{}={}",
                    field.name(),
                    relation.columns[column].name
                ));
            }
        }
        Ok(pairs.join(" "))
    }

    #[test]
    fn usual_names_are_recognised_in_any_case_and_with_or_without_underscores() {
        assert_eq!(
            found(
                "id aggregatetype aggregateid type payload tracingspancontext tenant",
                &[]
            )
            .unwrap(),
            "id=id aggregate=aggregatetype key=aggregateid type=type payload=payload \
             traceparent=tracingspancontext"
        );
        assert_eq!(
            found("MessageId EventType Payload Metadata", &[]).unwrap(),
            "id=MessageId type=EventType payload=Payload headers=Metadata"
        );
    }

    #[test]
    fn two_candidates_for_a_field_are_refused_until_the_config_chooses() {
        let fault = found("id event_id payload", &[]).unwrap_err();
        assert_eq!(fault.kind, FaultKind::Config);
        assert!(
            fault
                .to_string()
                .ends_with(r#"columns = { id = "event_id" }"#),
            "{fault}"
        );
        assert_eq!(
            found("id event_id payload", &[(Field::Id, "event_id")]).unwrap(),
            "id=event_id payload=payload"
        );
    }

    #[test]
    fn a_configured_column_is_not_also_recognised_but_can_be_configured_twice() {
        assert_eq!(
            found("id payload", &[(Field::Key, "id")]).unwrap(),
            "key=id payload=payload"
        );
        assert_eq!(
            found("id payload", &[(Field::Key, "id"), (Field::Id, "id")]).unwrap(),
            "id=id key=id payload=payload"
        );
    }

    #[test]
    fn a_configured_name_prefers_its_exact_spelling() {
        let configured = [(Field::Payload, "body")];
        assert_eq!(found("Body body", &configured).unwrap(), "payload=body");
        assert_eq!(found("Body", &configured).unwrap(), "payload=Body");
    }

    #[test]
    fn an_empty_name_turns_a_field_off() {
        assert_eq!(
            found("version payload", &[(Field::Version, "")]).unwrap(),
            "payload=payload"
        );
    }

    #[test]
    fn a_missing_payload_or_configured_column_is_refused_with_the_tables_columns() {
        for configured in [&[][..], &[(Field::Payload, "data")]] {
            let fault = found("id body", configured).unwrap_err();
            assert!(
                fault
                    .to_string()
                    .ends_with("The table's rows have: id, body."),
                "{fault}"
            );
        }
    }

    #[test]
    fn an_older_shape_falls_back_on_recognition_for_a_column_that_it_lacks() {
        let older = table("id payload");
        let config = config(&[(Field::Payload, "body"), (Field::Id, "")]);
        let config = config.without_columns_absent_from(&older);
        assert_eq!(
            config.column_among(Field::Payload, &older.columns),
            Some("payload")
        );
        assert_eq!(config.column_among(Field::Id, &older.columns), None);
    }
}
