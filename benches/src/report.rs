//! Prints medians with their spread as Markdown, and picks the figures for the chart.

use crate::{chart::Panel, usage::Sample};

/// A run's name, and what each round measured.
pub(crate) struct Row {
    name: &'static str,
    samples: Vec<Sample>,
}

impl Row {
    pub(crate) fn new(name: &'static str) -> Self {
        Self {
            name,
            samples: Vec::new(),
        }
    }

    /// Adds a round, and shows it as progress.
    pub(crate) fn add(&mut self, sample: Sample) {
        eprintln!("{}: {:.0} events/s", self.name, sample.rate());
        self.samples.push(sample);
    }

    /// None if the run does not measure this figure.
    fn median(&self, figure: Figure) -> Option<f64> {
        let values: Option<Vec<f64>> = self.samples.iter().map(figure).collect();
        Some(median(values?))
    }

    fn cell(&self, figure: Figure) -> String {
        match self.median(figure) {
            Some(value) => format!("{value:.1}"),
            None => "–".into(),
        }
    }

    fn rates(&self) -> impl Iterator<Item = f64> {
        self.samples.iter().map(Sample::rate)
    }
}

type Figure = fn(&Sample) -> Option<f64>;

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let values = sorted(values);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

/// The median, with the least and the most.
pub(crate) fn spread(values: impl IntoIterator<Item = f64>, decimals: usize) -> String {
    let values = sorted(values);
    let middle = median(values.iter().copied());
    match values[..] {
        [least, .., most] => format!("{middle:.decimals$} ({least:.decimals$}–{most:.decimals$})"),
        _ => format!("{middle:.decimals$}"),
    }
}

/// Runs that don't measure the figure are left out.
fn panel(title: &str, decimals: usize, rows: &[Row], figure: Figure) -> Panel {
    let bar = |row: &Row| Some((row.name, row.median(figure)?));
    Panel {
        title: title.into(),
        decimals,
        bars: rows.iter().filter_map(bar).collect(),
    }
}

pub(crate) fn rates(title: &str, rows: &[Row]) -> Panel {
    let title = format!("{title}: events per second (more is better)");
    panel(&title, 0, rows, |sample| Some(sample.rate()))
}

pub(crate) fn costs(rows: &[Row]) -> [Panel; 2] {
    let cpu_title = "Own CPU per event, µs (less is better)";
    let memory_title = "Peak memory, MiB (less is better)";
    [
        panel(cpu_title, 1, rows, Sample::own_micros_per_event),
        panel(memory_title, 0, rows, |sample| sample.peak_mebibytes),
    ]
}

pub(crate) fn print_heading(columns: &[&str]) {
    println!();
    print_cells(columns);
    println!("|{}", "---|".repeat(columns.len()));
}

pub(crate) fn print_cells(cells: &[&str]) {
    println!("| {} |", cells.join(" | "));
}

pub(crate) fn print(rows: &[Row]) {
    print_heading(&[
        "Run",
        "Events",
        "Events/s",
        "Of first row",
        "Own CPU, µs",
        "Postgres, µs",
        "Broker, µs",
        "Peak MiB",
    ]);
    for row in rows {
        let ratio = median(row.rates()) / median(rows[0].rates());
        print_cells(&[
            row.name,
            &row.samples[0].events.to_string(),
            &spread(row.rates(), 0),
            &format!("{ratio:.2}"),
            &row.cell(Sample::own_micros_per_event),
            &row.cell(|sample| Some(sample.micros_per_event(sample.cpu.postgres))),
            &row.cell(|sample| Some(sample.micros_per_event(sample.cpu.broker))),
            &row.cell(|sample| sample.peak_mebibytes),
        ]);
    }
}
