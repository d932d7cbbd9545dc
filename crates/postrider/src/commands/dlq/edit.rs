//! `edit`: changes the row that a replay will use.

use std::{io::IsTerminal, path::Path};

use postrider_admin::operator::{self, Edited, Filter};
use postrider_event::{Cell, ColumnKind, Fault, FaultKind, Record, Result, Tuple};
use postrider_routing::Field;

use super::session::{Session, WHILE_BEING_SENT, no_such_letter};
use crate::{
    cli::Edit,
    exit::usage_error,
    output,
    rows::{self, JsonRow},
};

/// A new value for a column.
struct Assignment {
    column: String,
    /// None is NULL.
    value: Option<Vec<u8>>,
}

fn refused(what: String) -> Fault {
    Fault::new(FaultKind::Refused, what).with_fix("Nothing was changed.")
}

pub(super) async fn edit(session: &Session, edit: Edit) -> Result<()> {
    let id = edit.id;
    let filter = Filter::one(session.slot(), id);
    let stored = operator::records(&session.connection, &filter, 0, 1)
        .await?
        .pop()
        .ok_or_else(|| no_such_letter(id))?;
    let tuple = if edit.revert {
        None
    } else {
        let assignments = assignments(session, &stored.record, edit)?;
        Some(apply(&stored.record, &assignments)?)
    };
    match operator::edit(&session.connection, &filter.slot, id, tuple.as_ref()).await? {
        Edited::Saved => {}
        Edited::Gone => return Err(no_such_letter(id)),
        Edited::BeingSent => {
            let what = format!(
                "dead letter {id} was not edited, because the relay is sending it as it is"
            );
            return Err(Fault::new(FaultKind::Refused, what).with_fix(WHILE_BEING_SENT));
        }
    }
    if session.wants_json() {
        output::json(&serde_json::json!({ "id": id, "edited": tuple.is_some() }));
    } else {
        let done = if tuple.is_some() {
            "is edited, and its original is kept"
        } else {
            "is as it was at first"
        };
        output::line(format!(
            "Dead letter {id} {done}. Next: postrider dlq replay {id}"
        ));
    }
    Ok(())
}

fn assignments(session: &Session, record: &Record, edit: Edit) -> Result<Vec<Assignment>> {
    let mut assignments = Vec::new();
    for column in edit.null {
        assignments.push(Assignment {
            column,
            value: None,
        });
    }
    for pair in &edit.set {
        let Some((column, value)) = pair.split_once('=') else {
            usage_error("--set takes COLUMN=VALUE")
        };
        assignments.push(Assignment {
            column: column.into(),
            value: Some(value.into()),
        });
    }
    let payload = match &edit.payload_file {
        Some(path) => Some(read(path)?),
        None => edit.payload.map(String::into_bytes),
    };
    if let Some(payload) = payload {
        let binding = session.dispatcher().binding(record)?;
        let column = binding.column_name(Field::Payload).unwrap_or_default();
        let stored = if kind_of(record, column) == ColumnKind::Bytea {
            format!("\\x{}", const_hex::encode(payload)).into_bytes()
        } else {
            let without_mark = payload.strip_prefix("\u{feff}".as_bytes());
            without_mark.unwrap_or(&payload).to_vec()
        };
        assignments.push(Assignment {
            column: column.into(),
            value: Some(stored),
        });
    }
    if assignments.is_empty() {
        in_editor(record)
    } else {
        Ok(assignments)
    }
}

fn kind_of(record: &Record, column: &str) -> ColumnKind {
    let relation = &record.relation;
    relation
        .column(column)
        .map_or(ColumnKind::Text, |place| relation.columns[place].kind)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let path = if path == Path::new("-") {
        Path::new("/dev/stdin")
    } else {
        path
    };
    std::fs::read(path).map_err(|error| refused(format!("can't read {}: {error}", path.display())))
}

fn in_editor(record: &Record) -> Result<Vec<Assignment>> {
    let chosen = ["VISUAL", "EDITOR"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    let Some(editor) = chosen.or(std::io::stdin().is_terminal().then(|| "vi".into())) else {
        usage_error(
            "say what to change with --set, --null, --payload or --payload-file, or set EDITOR",
        )
    };
    let before = rows::to_json(&record.relation, &record.tuple);
    let edited = || -> std::io::Result<Option<String>> {
        let file = tempfile::Builder::new().suffix(".json").tempfile()?;
        std::fs::write(
            &file,
            output::inert_json(&serde_json::to_string_pretty(&before)?),
        )?;
        let status = std::process::Command::new("sh")
            .args(["-c", &format!("{editor} \"$1\""), "sh"])
            .arg(file.path())
            .status()?;
        status
            .success()
            .then(|| std::fs::read_to_string(file.path()))
            .transpose()
    };
    let text = edited().map_err(|error| refused(format!("can't run the editor: {error}")))?;
    let text = text.ok_or_else(|| refused("the editor failed".into()))?;
    let after: JsonRow = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| refused(format!("the edited row is not a JSON object: {error}")))?;
    let mut assignments = Vec::new();
    for (column, member) in after {
        if before
            .get(&column)
            .is_some_and(|old| old.get() == member.get())
        {
            continue;
        }
        let value = rows::column_text(kind_of(record, &column), &member).map(String::into_bytes);
        assignments.push(Assignment { column, value });
    }
    Ok(assignments)
}

fn apply(record: &Record, assignments: &[Assignment]) -> Result<Tuple> {
    let columns = &record.relation.columns;
    let mut values: Vec<Cell<'_>> = record.tuple.cells().collect();
    for Assignment {
        column: name,
        value,
    } in assignments
    {
        let found = record.relation.column(name).or_else(|| {
            columns
                .iter()
                .position(|column| column.name.eq_ignore_ascii_case(name))
        });
        let Some(column) = found.filter(|&column| column < values.len()) else {
            let names: Vec<_> = columns.iter().map(|column| &*column.name).collect();
            return Err(refused(format!(
                "the row has no column {name:?}; it has {}",
                names.join(", ")
            )));
        };
        if columns[column].kind == ColumnKind::Json
            && let Some(Err(error)) = value
                .as_deref()
                .map(serde_json::from_slice::<&serde_json::value::RawValue>)
        {
            return Err(refused(format!(
                "column {name} takes JSON, and the new value is not: {error}"
            )));
        }
        values[column] = value.as_deref().map_or(Cell::Null, Cell::Text);
    }
    Ok(Tuple::from_cells(values.into_iter()))
}
