//! `replay --from-table`: gives letters today's rows, and then replays them.

use std::{collections::BTreeMap, process::ExitCode, time::Duration};

use postrider_admin::operator::{
    self, Effect, Filter, NewRow, NotRead, Reach, Repair, Stored, TableRows,
};
use postrider_event::{LetterId, Result};

use super::{
    forecast::Forecast,
    request::{self, LeftOut, Waiting},
    session::Session,
};
use crate::{cli::Selection, output};

/// The selected letters whose rows were not read for one reason.
struct Unread {
    count: u64,
    first_id: LetterId,
}

pub(super) async fn replay(
    session: &Session,
    selection: &Selection,
    spacing: Duration,
    waiting: Waiting,
) -> Result<ExitCode> {
    let connection = &session.connection;
    let filter = session.filter(selection).await?;
    let repair_and_request = async {
        let left_out = read_anew(session, &filter, Effect::Write, |_, _| {}).await?;
        let letters = operator::replay_repaired(connection, &filter, spacing).await?;
        Ok((letters, left_out))
    };
    let (letters, left_out) = connection.atomically(Box::pin(repair_and_request)).await?;
    request::follow(session, &letters, waiting, &left_out).await
}

pub(super) async fn dry_run(session: &Session, selection: &Selection) -> Result<()> {
    let filter = session.filter(selection).await?;
    let mut forecast = Forecast::new(session);
    let count = |letter: &Stored, row: &NewRow| forecast.add_with_row(letter, row);
    let read = read_anew(session, &filter, Effect::DryRun, count);
    let left_out = session.connection.atomically(Box::pin(read)).await?;
    if session.wants_json() {
        let mut report = forecast.to_json();
        report["refused"] = left_out.count.into();
        output::json(&report);
    } else {
        forecast.print();
        left_out.explanations.iter().for_each(output::line);
    }
    Ok(())
}

/// Shows each letter whose row was found to `see`.
async fn read_anew(
    session: &Session,
    filter: &Filter,
    effect: Effect,
    mut see: impl FnMut(&Stored, &NewRow),
) -> Result<LeftOut> {
    let connection = &session.connection;
    let tables = TableRows::open(connection, &session.relay.source).await?;
    let mut repair = Repair::begin(connection, filter, Reach::EventsAndHeld, effect).await?;
    let mut unread = BTreeMap::new();
    while let Some(page) = repair.next_page().await? {
        let letters: Vec<&Stored> = page.iter().map(|letter| &letter.stored).collect();
        let mut rows = Vec::new();
        for (letter, outcome) in page.iter().zip(tables.read(&letters).await?) {
            match outcome {
                Ok(row) => {
                    see(&letter.stored, &row);
                    rows.push(row);
                }
                Err(why) if letter.is_selected => {
                    let first_id = letter.stored.id;
                    unread
                        .entry(why)
                        .or_insert(Unread { count: 0, first_id })
                        .count += 1;
                }
                Err(_) => {}
            }
        }
        repair.write(&rows).await?;
    }
    Ok(LeftOut {
        count: unread.values().map(|letters| letters.count).sum(),
        explanations: unread
            .iter()
            .map(|(why, letters)| explain(*why, letters))
            .collect(),
    })
}

fn explain(why: NotRead, Unread { count, first_id }: &Unread) -> String {
    let cause = match why {
        NotRead::NoTable => "they come from no table of this config",
        NotRead::OtherTable => "their table was made anew, so its rows may be other events",
        NotRead::NoKey => "no key or id tells their rows from the others",
        NotRead::Gone => "their rows are no longer in the table",
    };
    format!(
        "{count} can't be read from the table, because {cause}. The first is dead letter {first_id}. \
         Use `postrider dlq edit` on these, or replay them without --from-table."
    )
}
