//! The dry run: rows in, messages out.

use std::{
    io::{BufRead, BufReader},
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
};

use futures_util::TryStreamExt;
use postrider_event::{
    ColumnKind, Fault, FaultKind, Lsn, Position, Record, Relation, Result, Tuple,
};
use postrider_routing::{
    Binding, Reading, TableConfig,
    guess::{ColumnFacts, Guess, ValueType},
};

use crate::{
    config::Config,
    output::{self, Format, JsonArray},
    rows::{self, JsonRow},
};

struct Printer<'a> {
    config: &'a Config,
    array: Option<JsonArray>,
    rows: u64,
    failures: u64,
}

impl Printer<'_> {
    fn print(&mut self, relation: &Arc<Relation>, binding: &Binding, tuple: Tuple) {
        let position = Position {
            lsn: Lsn(0),
            ordinal: self.rows,
        };
        let record = Arc::new(Record {
            relation: relation.clone(),
            position,
            committed_at: 0,
            xid: None,
            tuple,
        });
        let mut dispatches = Vec::new();
        self.config.router.route(binding, &record, &mut dispatches);
        self.config.delivery.judge(&mut dispatches);
        self.rows += 1;
        for dispatch in &dispatches {
            self.failures += u64::from(dispatch.message.is_err());
            let mut shown = rows::dispatch_json(dispatch, &self.config.delivery);
            shown["row"] = self.rows.into();
            match &mut self.array {
                Some(array) => array.extend([shown]),
                None => output::json(&shown),
            }
        }
    }
}

pub(super) async fn route(
    config: &Config,
    file: Option<PathBuf>,
    sample: Option<u64>,
    format: Format,
) -> Result<ExitCode> {
    let mut printer = Printer {
        config,
        array: (format == Format::Json).then(JsonArray::default),
        rows: 0,
        failures: 0,
    };
    match sample {
        Some(limit) => from_tables(&mut printer, limit).await?,
        None => from_lines(&mut printer, file)?,
    }
    if let Some(array) = printer.array {
        array.finish();
    }
    if printer.failures > 0 {
        eprintln!("{} messages would become dead letters.", printer.failures);
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

async fn from_tables(printer: &mut Printer<'_>, limit: u64) -> Result<()> {
    let source = printer.config.source()?;
    let connection = source.postgres.connect().await?;
    let plan = source.plan(&connection).await?;
    for outbox in &plan.outboxes {
        // Any rows will do, and sorting a large table for them would take long.
        let scan = postrider_outbox::Scan {
            order: None,
            limit: Some(limit),
            ..outbox.scan(None)
        };
        let mut rows = std::pin::pin!(scan.rows(&connection).await?);
        while let Some(tuple) = rows.try_next().await? {
            printer.print(&outbox.table.relation, &outbox.binding, tuple);
        }
    }
    Ok(())
}

fn from_lines(printer: &mut Printer<'_>, file: Option<PathBuf>) -> Result<()> {
    let unreadable = |error| {
        Fault::new(FaultKind::Refused, format!("can't read the rows: {error}"))
            .with_fix("Give a UTF-8 file with one JSON object on each line.")
    };
    let input: Box<dyn BufRead> = match file.filter(|path| path.as_os_str() != "-") {
        Some(path) => Box::new(BufReader::new(
            std::fs::File::open(path).map_err(unreadable)?,
        )),
        None => Box::new(std::io::stdin().lock()),
    };
    let outbox = printer.config.outboxes.first();
    let unmapped = TableConfig::default();
    let configured = outbox.map_or(&unmapped, |outbox| &outbox.reading);
    let table = outbox.map_or(postrider_event::EMITTED.into(), |outbox| {
        match outbox.table.replace('"', "") {
            qualified if qualified.contains('.') => qualified,
            bare => format!("public.{bare}"),
        }
    });
    for (line, number) in input.lines().zip(1..) {
        let line = line.map_err(unreadable)?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        let row: JsonRow = serde_json::from_str(line).map_err(|error| {
            let what = format!(
                "line {number} is not one whole JSON object (column {})",
                error.column()
            );
            Fault::new(FaultKind::Refused, what)
                .with_fix("Put each row on a line of its own, as `jq -c` does.")
        })?;
        let columns = rows::guess_columns(&row);
        let values: Vec<_> = columns
            .iter()
            .zip(row.values())
            .map(|(column, member)| rows::column_text(column.kind, member))
            .collect();
        let relation = Arc::new(Relation {
            table: table.clone(),
            source: table.clone(),
            columns,
            backfill: None,
        });
        let binding = reading_of(&relation, &values, configured)
            .bind(&relation)
            .map_err(|fault| fault.context(format_args!("line {number}")))?;
        printer.print(&relation, &binding, Tuple::from_values(&values));
    }
    Ok(())
}

/// Recognises a line's columns as a set-up would. One row is too few to speak against a column, so it
/// only gives the types, and the usual names settle whatever is left.
fn reading_of(relation: &Relation, values: &[Option<String>], config: &TableConfig) -> Reading {
    let is_time = |text: &str| {
        text.parse::<jiff::civil::DateTime>().is_ok() || text.parse::<jiff::Timestamp>().is_ok()
    };
    let mut facts = Vec::new();
    for (column, value) in relation.columns.iter().zip(values) {
        let value_type = match column.kind {
            ColumnKind::Json => ValueType::Json,
            ColumnKind::Bytea => ValueType::Bytes,
            ColumnKind::Number => ValueType::Integer,
            ColumnKind::Boolean => ValueType::Boolean,
            ColumnKind::Text if value.as_deref().is_some_and(is_time) => ValueType::Time,
            ColumnKind::Text => ValueType::Text,
        };
        facts.push(ColumnFacts::new(&column.name, value_type));
    }
    let mut reading = Guess::new(config, &facts).reading;
    reading
        .mapping
        .found
        .retain(|_, columns| !columns.is_none());
    reading
}
