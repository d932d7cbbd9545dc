//! Finds the columns that stand for each field: by the config first, and otherwise by their usual names.

use postrider_event::{Column, EMITTED, Fault, FaultKind, Relation, Result};

use crate::{
    fields::Field,
    table_config::{TableConfig, place_of},
};

/// The places of each field's columns, in the order of [`Field::ALL`].
pub(crate) type FieldColumns = [Vec<usize>; Field::ALL.len()];

pub(crate) fn find_columns(relation: &Relation, config: &TableConfig) -> Result<FieldColumns> {
    let mut columns = FieldColumns::default();
    for (&field, named) in &config.columns {
        for name in named.names() {
            columns[field as usize].push(configured_column(relation, field, name)?);
        }
    }
    for field in Field::ALL {
        if let Some(edited) = relation.column(&field.edited_column()) {
            columns[field as usize] = vec![edited];
        } else if !config.columns.contains_key(&field) {
            columns[field as usize].extend(recognised_column(relation, field, config)?);
        }
    }
    if columns[Field::Payload as usize].is_empty() {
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

fn configured_column(relation: &Relation, field: Field, name: &str) -> Result<usize> {
    place_of(name, &relation.columns).ok_or_else(|| {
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

/// The places of the columns with one of the field's usual names, leaving out those that the config takes.
pub(crate) fn usual_columns(field: Field, columns: &[Column], config: &TableConfig) -> Vec<usize> {
    let named = config.columns.values().flat_map(|named| named.names());
    let taken: Vec<usize> = named.filter_map(|name| place_of(name, columns)).collect();
    (0..columns.len())
        .filter(|place| field.recognises(&columns[*place].name) && !taken.contains(place))
        .collect()
}

fn recognised_column(
    relation: &Relation,
    field: Field,
    config: &TableConfig,
) -> Result<Option<usize>> {
    // A table's `deliver_at` must be configured, since a column of that name may have any meaning.
    if field == Field::DeliverAt && relation.table == EMITTED {
        return Ok(relation.column(field.name()));
    }
    match usual_columns(field, &relation.columns, config)[..] {
        [] => Ok(None),
        [only] => Ok(Some(only)),
        [first, second, ..] => {
            let table = &relation.table;
            let first = &relation.columns[first].name;
            let second = &relation.columns[second].name;
            let field = field.name();
            let what = format!(
                "columns {first:?} and {second:?} of table {table} could both be the event's {field}"
            );
            let fix = format!("Choose one under [[outbox]]: columns = {{ {field} = {second:?} }}");
            Err(Fault::new(FaultKind::Config, what).with_fix(fix))
        }
    }
}

fn column_list(relation: &Relation) -> String {
    let names = relation.columns.iter().map(|column| &*column.name);
    names.collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
pub(crate) mod tests {
    use postrider_event::ColumnKind;

    use super::*;

    pub(crate) fn table(names: &str) -> Relation {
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

    pub(crate) fn config(columns: &[(Field, &str)]) -> TableConfig {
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
        for (field, columns) in Field::ALL.into_iter().zip(columns) {
            for column in columns {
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
    fn deliver_at_is_recognised_only_in_emitted_events() {
        assert_eq!(found("payload deliver_at", &[]).unwrap(), "payload=payload");
        let emitted = Relation {
            table: EMITTED.into(),
            ..table("payload deliver_at")
        };
        let columns = find_columns(&emitted, &TableConfig::default()).unwrap();
        assert_eq!(columns[Field::DeliverAt as usize], [1]);
    }

    #[test]
    fn a_column_that_an_edit_has_added_gives_a_field_that_is_off() {
        assert_eq!(
            found("payload postrider.type", &[(Field::Type, "")]).unwrap(),
            "type=postrider.type payload=payload"
        );
    }
}
