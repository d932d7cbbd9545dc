//! Repeats runs in turn, and prints medians with their spread as Markdown.

use postrider_testkit::Result;

use crate::{
    Options,
    arena::{Arena, Mover, Run, Sample},
    chart::Panel,
};

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

pub(crate) fn median(values: impl Iterator<Item = f64>) -> f64 {
    let values = sorted(values);
    (values[values.len() / 2] + values[(values.len() - 1) / 2]) / 2.0
}

/// The median, with the least and the most.
pub(crate) fn spread(values: impl Iterator<Item = f64> + Clone, decimals: usize) -> String {
    match (median(values.clone()), &sorted(values)[..]) {
        (middle, [least, .., most]) => {
            format!("{middle:.decimals$} ({least:.decimals$}–{most:.decimals$})")
        }
        (middle, _) => format!("{middle:.decimals$}"),
    }
}

fn rate(sample: &Sample) -> f64 {
    sample.events as f64 / sample.seconds
}

/// A run's name, and what each round measured.
pub(crate) type Row = (&'static str, Vec<Sample>);

fn panel<'a>(
    title: String,
    decimals: usize,
    rows: impl Iterator<Item = &'a Row>,
    figure: fn(&Sample) -> f64,
) -> Panel {
    Panel {
        title,
        decimals,
        bars: rows
            .map(|(name, samples)| (*name, median(samples.iter().map(figure))))
            .collect(),
    }
}

pub(crate) fn rates(title: &str, rows: &[Row]) -> Panel {
    panel(
        format!("{title}: events per second (more is better)"),
        0,
        rows.iter(),
        rate,
    )
}

/// Ceilings are left out: they have no process of their own.
pub(crate) fn costs(rows: &[Row]) -> [Panel; 2] {
    let movers = || {
        rows.iter()
            .filter(|(_, samples)| samples[0].peak_mebibytes > 0.0)
    };
    [
        panel(
            "Own CPU per event, µs (less is better)".into(),
            1,
            movers(),
            |sample| sample.cpu_micros(0),
        ),
        panel(
            "Peak memory, MiB (less is better)".into(),
            0,
            movers(),
            |sample| sample.peak_mebibytes,
        ),
    ]
}

pub(crate) fn print(rows: &[Row]) {
    println!(
        "\n| Run | Events | Events/s | Of first row | Own CPU, µs | Postgres, µs | Broker, µs | Peak MiB |\n|---|---|---|---|---|---|---|---|"
    );
    for (name, samples) in rows {
        let cpu = |process: usize| median(samples.iter().map(|sample| sample.cpu_micros(process)));
        let (rates, memory) = (
            samples.iter().map(rate),
            median(samples.iter().map(|sample| sample.peak_mebibytes)),
        );
        let ratio = median(rates.clone()) / median(rows[0].1.iter().map(rate));
        let [own, memory] = [cpu(0), memory].map(|figure| {
            if memory > 0.0 {
                format!("{figure:.1}")
            } else {
                "–".into()
            }
        });
        println!(
            "| {name} | {} | {} | {ratio:.2} | {own} | {:.1} | {:.1} | {memory} |",
            samples[0].events,
            spread(rates, 0),
            cpu(1),
            cpu(2)
        );
    }
}

pub(crate) async fn compare(
    arena: &mut Arena,
    options: &Options,
    mut runs: Vec<Run>,
) -> Result<Vec<Row>> {
    runs.retain(|run| {
        run.name.contains(&options.only)
            && !(options.no_debezium
                && matches!(run.mover, Mover::Debezium | Mover::DebeziumToNowhere))
    });
    let mut rows: Vec<_> = runs.iter().map(|run| (run.name, Vec::new())).collect();
    for _ in 0..options.rounds {
        for (run, (_, samples)) in runs.iter().zip(&mut rows) {
            let sample = arena
                .measure(&Run {
                    events: (run.events as f64 * options.scale) as usize,
                    ..run.clone()
                })
                .await?;
            eprintln!("{}: {:.0} events/s", run.name, rate(&sample));
            samples.push(sample);
        }
    }
    print(&rows);
    Ok(rows)
}
