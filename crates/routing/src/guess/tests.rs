use super::*;

fn column(name: &str, value_type: ValueType, samples: &[&str]) -> ColumnFacts {
    let sample = |value: &&str| (*value != "NULL").then(|| value.to_string());
    ColumnFacts {
        samples: samples.iter().map(sample).collect(),
        ..ColumnFacts::new(name, value_type)
    }
}

fn text(name: &str, samples: &[&str]) -> ColumnFacts {
    column(name, ValueType::Text, samples)
}

fn unique(column: ColumnFacts) -> ColumnFacts {
    ColumnFacts {
        uniqueness: Uniqueness::Alone,
        ..column
    }
}

/// The field's column, or `?` and the suggestion.
fn outcome(field: Field, columns: &[ColumnFacts]) -> String {
    let guess = Guess::new(&TableConfig::default(), columns);
    if let Some(question) = guess.questions.iter().find(|asked| asked.field == field) {
        return format!("?{}", question.suggestion.names().concat());
    }
    let found = guess.reading.mapping.found.get(&field);
    found.map_or(String::new(), |columns| columns.names().concat())
}

#[test]
fn every_usual_name_is_among_the_known_ones() {
    for field in Field::ALL {
        for name in field.usual_names() {
            assert!(names::rank(field, name).is_some(), "{name}");
        }
    }
}

#[test]
fn a_column_called_event_is_the_payload_or_the_type_by_what_it_holds() {
    let documents = [text("event", &["{}"])];
    assert_eq!(outcome(Field::Payload, &documents), "event");
    assert_eq!(outcome(Field::Type, &documents), "");
    let names = [text("event", &["Paid"]), text("data", &["{}"])];
    assert_eq!(outcome(Field::Payload, &names), "data");
    assert_eq!(outcome(Field::Type, &names), "event");
    assert_eq!(outcome(Field::Payload, &[text("event", &[])]), "?event");
}

#[test]
fn an_empty_column_loses_to_one_with_values_and_is_not_taken_for_a_payload_unasked() {
    let types = [text("type", &["NULL"]), text("event_type", &["Paid"])];
    assert_eq!(outcome(Field::Type, &types), "event_type");
    assert_eq!(outcome(Field::Payload, &[text("body", &["NULL"])]), "?body");
}

#[test]
fn a_unique_column_is_no_key() {
    assert_eq!(outcome(Field::Key, &[text("key", &[])]), "key");
    assert_eq!(outcome(Field::Key, &[unique(text("key", &[]))]), "");
    assert_eq!(outcome(Field::Key, &[unique(text("order_id", &[]))]), "");
}

#[test]
fn a_likely_key_is_asked_about_with_a_tenant_last_and_a_trace_never() {
    let columns = ["tenant_id", "trace_id", "order_id"].map(|name| text(name, &[]));
    assert_eq!(outcome(Field::Key, &columns), "?order_id");
    assert_eq!(outcome(Field::Key, &columns[..2]), "?tenant_id");
    assert_eq!(outcome(Field::Key, &columns[1..2]), "");
}

#[test]
fn an_id_must_not_repeat_and_an_event_id_wins_only_if_it_is_unique() {
    let beside_id = |other| outcome(Field::Id, &[unique(text("id", &["1", "2"])), other]);
    assert_eq!(beside_id(unique(text("event_id", &["a", "b"]))), "event_id");
    assert_eq!(beside_id(text("event_id", &["a", "b"])), "?event_id");
    assert_eq!(beside_id(text("event_id", &["a", "a"])), "id");
    assert_eq!(outcome(Field::Id, &[text("id", &["1", "1"])]), "?");
}

#[test]
fn a_version_is_asked_about_if_it_seems_to_count_changes() {
    let version = |keys: &[&str], versions: &[&str]| {
        let version = column("version", ValueType::Integer, versions);
        outcome(Field::Version, &[text("aggregate_id", keys), version])
    };
    assert_eq!(version(&["a", "a", "b"], &["1", "2", "1"]), "?");
    assert_eq!(version(&["a"], &["0"]), "?");
    assert_eq!(version(&["a", "a", "a"], &["1", "2", "2"]), "version");
    assert_eq!(version(&["a", "b"], &["1", "2"]), "version");
    assert_eq!(version(&[], &[]), "version");
}

#[test]
fn headers_are_taken_unless_most_values_are_no_objects() {
    let headers = |value_type, samples: &[&str]| {
        outcome(Field::Headers, &[column("metadata", value_type, samples)])
    };
    assert_eq!(headers(ValueType::Text, &["{}", "[]", "v2"]), "metadata");
    assert_eq!(headers(ValueType::Text, &["v2"]), "");
    assert_eq!(headers(ValueType::Bytes, &["\\x7b7d"]), "metadata");
    assert_eq!(headers(ValueType::Bytes, &["\\x0408"]), "");
    assert_eq!(headers(ValueType::Json, &["5"]), "metadata");
    assert_eq!(headers(ValueType::Json, &["[1]"; 3]), "");
    assert_eq!(headers(ValueType::Other, &[]), "");
}

#[test]
fn an_entity_type_is_the_aggregate_only_of_an_entity_id() {
    let beside = |key| {
        outcome(
            Field::Aggregate,
            &[text(key, &[]), text("entity_type", &[])],
        )
    };
    assert_eq!(beside("entity_id"), "entity_type");
    assert_eq!(beside("aggregate_id"), "");
}

#[test]
fn a_time_that_every_row_is_inserted_with_is_not_published_at_and_none_is_deliver_at() {
    let mut sent = column("sent_at", ValueType::Time, &[]);
    assert_eq!(outcome(Field::PublishedAt, &[sent.clone()]), "sent_at");
    sent.starts_null = false;
    assert_eq!(outcome(Field::PublishedAt, &[sent]), "");
    let due = column("deliver_at", ValueType::Time, &[]);
    assert_eq!(outcome(Field::DeliverAt, &[due]), "");
}

#[test]
fn all_questions_are_answered_by_one_line_that_keeps_the_configs_entries() {
    let config = TableConfig {
        columns: [(Field::Payload, "blob".into())].into(),
        source: None,
    };
    let columns = ["blob", "customer_id", "action"].map(|name| text(name, &[]));
    let guess = Guess::new(&config, &columns);
    let fix = guess.require_answers("t").unwrap_err().fix.unwrap();
    let line = r#"columns = { key = "customer_id", type = "action", payload = "blob" }"#;
    assert!(fix.ends_with(line), "{fix}");
}

#[test]
fn an_id_beside_a_tenant_is_asked_about_unless_a_sequence_or_the_rows_show_it_unique() {
    let in_primary_key = |name, samples: &[&str]| ColumnFacts {
        uniqueness: Uniqueness::WithOthers,
        ..column(name, ValueType::Integer, samples)
    };
    let id = in_primary_key("id", &["1", "2"]);
    let serial = ColumnFacts {
        is_serial: true,
        ..id.clone()
    };
    let beside = |id: &ColumnFacts, tenants| {
        outcome(
            Field::Id,
            &[in_primary_key("tenant_id", tenants), id.clone()],
        )
    };
    assert_eq!(beside(&id, &["7", "7"]), "?");
    assert_eq!(beside(&id, &["7", "8"]), "id");
    assert_eq!(beside(&serial, &["7", "7"]), "id");
}

#[test]
fn a_key_that_is_always_empty_or_a_type_that_is_a_number_raises_a_question() {
    let keys = [
        text("partition_key", &["NULL"]),
        text("customer_id", &["7"]),
    ];
    assert_eq!(outcome(Field::Key, &keys), "?customer_id");
    assert_eq!(outcome(Field::Key, &keys[..1]), "partition_key");
    let kind = column("kind", ValueType::Integer, &["3"]);
    assert_eq!(outcome(Field::Type, &[kind]), "?kind");
}
