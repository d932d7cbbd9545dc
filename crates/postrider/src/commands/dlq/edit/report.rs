//! Counts what an edit changes, and says so.

use postrider_admin::operator::{Candidate, NewRow};
use postrider_event::{LetterId, Record};
use serde::Serialize;
use serde_json::{json, value::RawValue};

use crate::{commands::dlq::forecast::Forecast, output, rows};

/// For how many events a dry run shows the changes.
const EXAMPLES: u64 = 3;

/// One value that an edit would change.
#[derive(Serialize)]
struct Difference {
    id: LetterId,
    column: String,
    /// None if the row lacks the column.
    before: Option<Box<RawValue>>,
    after: Option<Box<RawValue>>,
}

#[derive(Default, Serialize)]
pub(super) struct Tally {
    pub events: u64,
    pub letters: u64,
    examples: Vec<Difference>,
}

impl Tally {
    pub(super) fn count(&mut self, letter: &Candidate) {
        self.letters += 1;
        self.events += u64::from(letter.is_first_of_event);
    }

    /// Notes the changes to a letter that has been counted, if it is of one of the first events.
    pub(super) fn note_example(&mut self, letter: &Candidate, new: &NewRow) {
        if !letter.is_first_of_event || self.events > EXAMPLES {
            return;
        }
        let Record {
            relation, tuple, ..
        } = &letter.stored.record;
        let mut before = rows::to_json(relation, tuple);
        let mut after = rows::to_json(&new.relation, &new.tuple);
        let mut columns: Vec<String> = before.keys().chain(after.keys()).cloned().collect();
        columns.sort();
        columns.dedup();
        for column in columns {
            let before = before.remove(&column);
            let after = after.remove(&column);
            if before.as_deref().map(RawValue::get) != after.as_deref().map(RawValue::get) {
                self.examples.push(Difference {
                    id: new.id,
                    column,
                    before,
                    after,
                });
            }
        }
    }

    pub(super) fn print_dry_run_as_json(&self, forecast: &Forecast<'_>) {
        #[derive(Serialize)]
        struct Report<'a> {
            dry_run: bool,
            #[serde(flatten)]
            tally: &'a Tally,
            outcomes: serde_json::Value,
        }
        output::json(&Report {
            dry_run: true,
            tally: self,
            outcomes: json!(forecast.outcomes()),
        });
    }

    pub(super) fn print_dry_run(&self, forecast: &Forecast<'_>) {
        let Self {
            events,
            letters,
            examples,
        } = self;
        output::line(format!(
            "Would edit {events} events, in {letters} dead letters. Nothing was changed."
        ));
        let shown = |value: &Option<Box<RawValue>>| match value {
            Some(value) => output::abridged(value.get()),
            None => "no such column".into(),
        };
        for Difference {
            id,
            column,
            before,
            after,
        } in examples
        {
            output::line(format!("Dead letter {id}, column {column}"));
            output::line(format!("  before  {}", shown(before)));
            output::line(format!("  after   {}", shown(after)));
        }
        if *letters > 0 {
            output::line("A replay would then give:");
            forecast.print_outcomes();
        }
    }
}
