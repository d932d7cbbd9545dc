//! `postrider status`.

use std::time::Duration;

use indicatif::{HumanBytes, HumanDuration};
use postrider_admin::{Measurements, ObservedState, Presence, Recorded};
use postrider_event::{Fault, Result};
use postrider_relay::{BusyKey, Status, busiest_keys};
use postrider_store::{
    backfill::{self, Unfinished},
    spool::Summary,
};
use serde_json::json;

use crate::{
    config::Config,
    output::{self, Fields, Format},
    telemetry::{
        one_look,
        problems::{Level, Problem},
    },
};

/// All that the command has found.
struct Report {
    observed: ObservedState,
    /// The state is worth having without them, as while the slot is being created.
    measured: Result<Measurements>,
    keys: Vec<BusyKey>,
    backfills: Vec<Unfinished>,
    problems: Vec<Problem>,
}

pub(super) async fn status(config: &Config, format: Format) -> Result<()> {
    let report = Report::take(config).await?;
    match format {
        Format::Text => report.print(),
        Format::Json => output::json(&report.to_json()),
    }
    Ok(())
}

impl Report {
    async fn take(config: &Config) -> Result<Self> {
        let source = config.source()?;
        let connection = source.postgres.connect().await?;
        let observed = ObservedState::find(&connection, &source).await?;
        let measured = Measurements::take(&connection, &source.slot).await;
        let mut keys = Vec::new();
        let mut backfills = Vec::new();
        match &measured {
            Ok(_) => {
                keys = busiest_keys(&config.relay()?, &connection).await?;
                backfills = backfill::list(&connection, &source.slot).await?;
            }
            Err(fault) if observed.state().is_none() => return Err(fault.clone()),
            Err(_) => {}
        }
        let status = Status {
            state: observed.state().unwrap_or_default(),
            reason: observed.reason(),
            ..Status::default()
        };
        let problems = one_look::problems(config, &status, measured.clone().ok()).await;
        Ok(Self {
            observed,
            measured,
            keys,
            backfills,
            problems,
        })
    }

    fn to_json(&self) -> serde_json::Value {
        let observed = &self.observed;
        let mut report = match &self.measured {
            Ok(measured) => json!(measured),
            Err(fault) => json!({ "not_measured": fault.to_string() }),
        };
        let reason = observed.reason();
        report["state"] = observed.name().into();
        report["reason"] = json!(reason.as_ref().map(|fault| &fault.what));
        report["fix"] = json!(reason.and_then(|fault| fault.fix));
        report["relay_answers"] = matches!(observed.presence, Presence::Answering(_)).into();
        report["stale_answer"] = json!(observed.stale_answer().map(|recorded| {
            json!({
                "state": recorded.answer.state.name(),
                "reason": recorded.answer.reason.as_ref().map(|fault| &fault.what),
                "age_seconds": recorded.age_seconds,
            })
        }));
        report["other_hole"] = json!(observed.other_hole().map(Fault::to_string));
        report["problems"] = json!(self.problems);
        report["busiest_keys"] = json!(self.keys);
        report["backfills"] = json!(self.backfills);
        report
    }

    fn print(&self) {
        let observed = &self.observed;
        let mut fields = Fields::default();
        match (&observed.presence, observed.state()) {
            (Presence::Absent { .. }, Some(state)) => {
                fields.add(
                    "State",
                    format!("{}, and no relay is running", state.name()),
                );
            }
            _ => fields.add("State", observed.name()),
        }
        for problem in &self.problems {
            add_problem(&mut fields, problem);
        }
        fields.add_if_any("Hole", observed.other_hole().map(Fault::to_string));
        fields.add_if_any("Stale answer", observed.stale_answer().map(in_words));
        match &self.measured {
            Ok(measured) => {
                add_measurements(&mut fields, measured);
                super::backfill::add_unfinished(&mut fields, &measured.slot, &self.backfills);
            }
            Err(fault) => fields.add("Not measured", fault),
        }
        fields.print();
        if let Ok(measured) = &self.measured {
            print_spool(&measured.spool, &self.keys);
        }
    }
}

fn add_problem(fields: &mut Fields, problem: &Problem) {
    let label = match problem.level {
        Level::Error => "Problem",
        Level::Warning => "Warning",
    };
    fields.add(label, &problem.what);
    if !problem.fix.is_empty() {
        fields.add("", format!("fix: {}", problem.fix));
    }
    // The page refers to this command for the keys, which follow below.
    let commands = problem.commands.iter();
    for command in commands.filter(|command| !command.starts_with("postrider status")) {
        fields.add("", format!("run: {command}"));
    }
}

fn in_words(recorded: &Recorded) -> String {
    let state = recorded.answer.state.name();
    let said = format!("{state}, recorded {:.0} s ago", recorded.age_seconds);
    match &recorded.answer.reason {
        Some(fault) => format!("{said}: {}", fault.what),
        None => said,
    }
}

fn add_measurements(fields: &mut Fields, measured: &Measurements) {
    fields.add("Slot", &measured.slot);

    let lsn = measured.checkpoint_lsn;
    let age = measured.checkpoint_age_seconds;
    fields.add("Checkpoint", format!("{lsn}, saved {age:.0} s ago"));
    let lag = HumanBytes(measured.slot_lag_bytes);
    fields.add("Lag", format!("{lag} of WAL"));

    let retained = HumanBytes(measured.retained_wal_bytes);
    let headroom = match measured.wal_headroom_bytes {
        Some(bytes) => format!(
            "{} more until the slot is lost",
            HumanBytes(bytes.max(0) as u64)
        ),
        None => "no limit".into(),
    };
    fields.add("Retained WAL", format!("{retained} ({headroom})"));
    if let rows @ 1.. = measured.existing_rows_left {
        fields.add("Existing rows", format!("{rows} left to send"));
    }

    let letters: Vec<_> = measured
        .dead_letters
        .iter()
        .map(|(state, count)| format!("{count} {state}"))
        .collect();
    fields.add("Dead letters", letters.join(", "));
    let spool = &measured.spool;
    let size = HumanBytes(spool.bytes);
    fields.add("Spooled", format!("{} events, {size}", spool.messages()));
    if let Some(seconds) = measured.scheduled.first_due_in_seconds {
        let time = HumanDuration(Duration::from_secs_f64(seconds.abs()));
        let first = if seconds < 0.0 {
            format!("has been due for {time}")
        } else {
            format!("is due in {time}")
        };
        let events = measured.scheduled.events;
        fields.add("Scheduled", format!("{events} events; the first {first}"));
    }
    super::recover::add_holes(fields, &measured.holes);
}

fn print_spool(spool: &Summary, keys: &[BusyKey]) {
    if !spool.groups.is_empty() {
        let mut rows = vec![["SPOOLED", "ROUTE", "OLDEST", "BECAUSE"].map(String::from)];
        for group in &spool.groups {
            rows.push([
                group.events.to_string(),
                group.route.clone(),
                format!("{:.0} s", group.oldest_age_seconds),
                group.why.into(),
            ]);
        }
        output::line("");
        output::table(rows);
    }
    if !keys.is_empty() {
        let mut rows = vec![["WAITING", "AGGREGATE", "KEY"].map(String::from)];
        for key in keys {
            rows.push([
                key.waiting.to_string(),
                key.aggregate.clone().unwrap_or_default(),
                key.key.clone().unwrap_or_default(),
            ]);
        }
        output::line("");
        output::table(rows);
    }
}
