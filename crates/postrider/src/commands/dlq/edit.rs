//! `edit`: changes the rows that a replay will use.

mod change;
mod editor;
mod report;

use std::{path::Path, sync::Arc};

use postrider_admin::operator::{self, Effect, Filter, NewRow, Reach, Repair, Rewrite, Stored};
use postrider_event::{Column, DAMAGED, Record, Relation, Result};
use postrider_relay::Dispatcher;
use postrider_routing::{Field, PayloadTemplate};

use self::{
    change::{Assignment, assign, refused},
    editor::{WHAT_TO_CHANGE, in_editor},
    report::Tally,
};
use super::{forecast::Forecast, session::Session};
use crate::{cli::Edit, exit::usage_error, output};

/// What an edit does to each row.
enum Change {
    Revert,
    Assign {
        assignments: Vec<Assignment>,
        payload: Option<Payload>,
        /// The columns that the outbox tables have today.
        today: Vec<Column>,
    },
}

enum Payload {
    Fixed(Vec<u8>),
    /// It sees the row with its other changes made.
    Template(Box<PayloadTemplate>),
}

pub(super) async fn edit(session: &Session, edit: Edit) -> Result<()> {
    let connection = &session.connection;
    let filter = session.filter(&edit.selection).await?;
    let change = Change::from_flags(session, &filter, &edit).await?;
    let effect = if edit.dry_run {
        Effect::DryRun
    } else {
        Effect::Write
    };
    let mut dispatcher = session.dispatcher();
    let mut forecast = Forecast::new(session);
    let mut tally = Tally::default();
    let work = async {
        let mut repair = Repair::begin(connection, &filter, Reach::Events, effect).await?;
        while let Some(page) = repair.next_page().await? {
            let mut rows = Vec::new();
            for letter in &page {
                let stored = &letter.stored;
                let row = change
                    .apply(stored, &mut dispatcher)
                    .map_err(|fault| fault.context(format_args!("dead letter {}", stored.id)))?;
                tally.count(letter);
                if effect == Effect::DryRun {
                    tally.note_example(letter, &row);
                    forecast.add_with_row(stored, &row);
                }
                rows.push(row);
            }
            repair.write(&rows).await?;
        }
        Ok(())
    };
    connection.atomically(Box::pin(work)).await?;
    match effect {
        Effect::DryRun if session.wants_json() => tally.print_dry_run_as_json(&forecast),
        Effect::DryRun => tally.print_dry_run(&forecast),
        Effect::Write => print_done(session, &edit, &tally),
    }
    Ok(())
}

fn print_done(session: &Session, edit: &Edit, tally: &Tally) {
    let Tally {
        events, letters, ..
    } = *tally;
    let only_id = match edit.selection.ids[..] {
        [id] => Some(id),
        _ => None,
    };
    if session.wants_json() {
        output::json(&serde_json::json!({
            "id": only_id,
            "edited": !edit.revert,
            "events": events,
            "letters": letters,
        }));
        return;
    }
    let verb = if edit.revert { "Reverted" } else { "Edited" };
    let done = format!("{verb} {events} events, in {letters} dead letters.");
    output::line(match only_id {
        _ if letters == 0 => "No dead letters match.".into(),
        Some(id) if letters == 1 => {
            format!("{verb} dead letter {id}. Next: postrider dlq replay {id}")
        }
        Some(id) => format!(
            "{verb} dead letter {id}, and the same event on {} other routes. \
             Next: postrider dlq replay, with the --event-id that `dlq show {id}` gives",
            letters - 1
        ),
        None => format!("{done} Next: postrider dlq replay, with the same selection"),
    });
}

impl Change {
    async fn from_flags(session: &Session, filter: &Filter, edit: &Edit) -> Result<Self> {
        if edit.revert {
            return Ok(Self::Revert);
        }
        let mut assignments = assignments(edit);
        let payload = Payload::from_flags(edit)?;
        if assignments.is_empty() && payload.is_none() {
            if edit.selection.ids.len() != 1 {
                usage_error(&format!(
                    "{WHAT_TO_CHANGE}; only one id can be opened in an editor"
                ));
            }
            if let Some(letter) = operator::records(&session.connection, filter, 0, 1)
                .await?
                .pop()
            {
                assignments = in_editor(&letter.record)?;
            }
        }
        Ok(Self::Assign {
            assignments,
            payload,
            today: session.outbox_columns().await?,
        })
    }

    fn apply(&self, letter: &Stored, dispatcher: &mut Dispatcher<'_>) -> Result<NewRow> {
        let mut record = letter.record.clone();
        if record.relation.table == DAMAGED {
            return Err(refused(
                "its row is damaged, so restore or discard it first".into(),
            ));
        }
        match self {
            Self::Revert => {
                record.tuple = letter.first_tuple().clone();
                record.relation = Arc::new(Relation {
                    columns: letter.first_columns().to_vec(),
                    ..Relation::clone(&record.relation)
                });
            }
            Self::Assign {
                assignments,
                payload,
                today,
            } => {
                assign(&mut record, assignments, today)?;
                if let Some(payload) = payload {
                    let assignment = payload.for_record(&record, dispatcher)?;
                    assign(&mut record, &[assignment], today)?;
                }
            }
        }
        Ok(NewRow {
            id: letter.id,
            relation: record.relation,
            tuple: record.tuple,
            rewrite: Rewrite::KeepOriginal,
        })
    }
}

fn assignments(edit: &Edit) -> Vec<Assignment> {
    let mut assignments = Vec::new();
    for column in &edit.null {
        assignments.push(Assignment {
            column: column.clone(),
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
    assignments
}

impl Payload {
    fn from_flags(edit: &Edit) -> Result<Option<Self>> {
        if let Some(source) = &edit.payload_template {
            let template = PayloadTemplate::new("--payload-template", source).map_err(refused)?;
            return Ok(Some(Self::Template(Box::new(template))));
        }
        let bytes = match &edit.payload_file {
            Some(path) => Some(read(path)?),
            None => edit.payload.clone().map(String::into_bytes),
        };
        Ok(bytes.map(Self::Fixed))
    }

    fn for_record(&self, record: &Record, dispatcher: &mut Dispatcher<'_>) -> Result<Assignment> {
        let binding = dispatcher.binding(record)?;
        let column = binding.column_name(Field::Payload).unwrap_or_default();
        let assignment = |payload: &[u8]| Assignment::of_payload(&record.relation, column, payload);
        match self {
            Self::Fixed(bytes) => Ok(assignment(bytes)),
            Self::Template(template) => {
                let rendered = template.render(&binding, &Arc::new(record.clone()));
                let text = rendered.map_err(|failure| refused(failure.detail))?;
                Ok(assignment(text.as_bytes()))
            }
        }
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let path = if path == Path::new("-") {
        Path::new("/dev/stdin")
    } else {
        path
    };
    std::fs::read(path).map_err(|error| refused(format!("can't read {}: {error}", path.display())))
}
