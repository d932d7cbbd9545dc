//! Routes letters as a replay would, and counts what would come of them.

use std::{collections::BTreeMap, sync::Arc};

use postrider_admin::operator::{self, NewRow, Stored};
use postrider_event::{LetterId, Record, Result};
use postrider_relay::Dispatcher;
use serde::Serialize;
use serde_json::json;

use super::session::Session;
use crate::{cli::Selection, output};

const PAGE: u64 = 500;

/// The messages of one route to which a replay would do the same.
#[derive(Serialize)]
pub(super) struct Outcome {
    count: u64,
    first_id: LetterId,
    outcome: &'static str,
    route: String,
}

pub(super) struct Forecast<'a> {
    dispatcher: Dispatcher<'a>,
    letters: u64,
    outcomes: BTreeMap<(String, &'static str), Outcome>,
}

impl<'a> Forecast<'a> {
    pub(super) fn new(session: &'a Session) -> Self {
        Self {
            dispatcher: session.dispatcher(),
            letters: 0,
            outcomes: BTreeMap::new(),
        }
    }

    /// Counts a letter as if it had this row.
    pub(super) fn add_with_row(&mut self, letter: &Stored, row: &NewRow) {
        let record = Record {
            relation: row.relation.clone(),
            tuple: row.tuple.clone(),
            ..letter.record.clone()
        };
        self.add(letter, record);
    }

    fn add(&mut self, letter: &Stored, record: Record) {
        self.letters += 1;
        let record = Arc::new(record);
        for dispatch in self
            .dispatcher
            .replay(&record, &letter.route, &letter.other_routes)
        {
            let route = &dispatch.route.name;
            let outcome = match &dispatch.message {
                Ok(_) => "would be published",
                Err(failure) => failure.reason.name(),
            };
            let first = || Outcome {
                count: 0,
                first_id: letter.id,
                outcome,
                route: route.clone(),
            };
            let entry = self.outcomes.entry((route.clone(), outcome));
            entry.or_insert_with(first).count += 1;
        }
    }

    pub(super) fn outcomes(&self) -> Vec<&Outcome> {
        self.outcomes.values().collect()
    }

    pub(super) fn print_outcomes(&self) {
        if self.outcomes.is_empty() {
            return;
        }
        let mut rows = vec![["COUNT", "ROUTE", "OUTCOME", "FIRST ID"].map(String::from)];
        for outcome in self.outcomes.values() {
            rows.push([
                outcome.count.to_string(),
                outcome.route.clone(),
                outcome.outcome.into(),
                outcome.first_id.to_string(),
            ]);
        }
        output::table(rows);
    }

    /// The report of `replay --dry-run`.
    pub(super) fn to_json(&self) -> serde_json::Value {
        json!({ "dry_run": true, "matched": self.letters, "outcomes": self.outcomes() })
    }

    /// The same as text.
    pub(super) fn print(&self) {
        let letters = self.letters;
        output::line(format!(
            "Would replay {letters} dead letters. Nothing was changed."
        ));
        self.print_outcomes();
    }
}

pub(super) async fn dry_run_replay(session: &Session, selection: &Selection) -> Result<()> {
    let filter = session.filter(selection).await?;
    let mut forecast = Forecast::new(session);
    let mut after = 0;
    loop {
        let page = operator::records(&session.connection, &filter, after, PAGE).await?;
        let Some(last) = page.last() else { break };
        after = last.id;
        for letter in &page {
            forecast.add(letter, letter.record.clone());
        }
    }
    if session.wants_json() {
        output::json(&forecast.to_json());
    } else {
        forecast.print();
    }
    Ok(())
}
