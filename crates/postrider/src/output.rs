//! What commands print.

use std::{io::Write, time::Duration};

use indicatif::{ProgressBar, ProgressStyle};
use postrider_relay::StatusBoard;
use serde::Serialize;

/// Writes to standard output. A reader that has gone, as `head` does, ends the program quietly.
pub(crate) fn raw(text: &str) {
    match std::io::stdout().write_all(text.as_bytes()) {
        Ok(()) => {}
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => {
            eprintln!("error: can't write the output: {error}");
            std::process::exit(1)
        }
    }
}

/// Whether a terminal or a log viewer may act on this character, by moving, breaking or reversing text.
fn is_unsafe(letter: char) -> bool {
    let is_bidi = matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_separator = matches!(letter, '\u{2028}' | '\u{2029}');
    letter.is_control() || is_bidi || is_separator
}

/// Makes JSON text safe for a terminal, without changing its value.
pub(crate) fn inert_json(json: &str) -> String {
    let mut safe = String::with_capacity(json.len());
    for letter in json.chars() {
        // Strings have the characters below a space escaped already, so such a one is between values.
        if letter > ' ' && is_unsafe(letter) {
            safe += &format!("\\u{:04x}", u32::from(letter));
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Makes text from rows and servers safe for a terminal.
pub(crate) fn inert(text: &str) -> String {
    text.chars()
        .map(|letter| {
            if is_unsafe(letter) {
                letter.escape_default().to_string()
            } else {
                letter.into()
            }
        })
        .collect()
}

/// Hides the login of a URL that was given in the wrong place, and is quoted as a path or a name.
pub(crate) fn without_login(text: &str) -> String {
    let around_login = text
        .split_once("://")
        .and_then(|(before, rest)| Some((before, rest.rsplit_once('@')?.1)));
    around_login.map_or_else(
        || text.to_owned(),
        |(before, after)| format!("{before}://...@{after}"),
    )
}

pub(crate) fn line(text: impl AsRef<str>) {
    raw(&(inert(text.as_ref()) + "\n"));
}

pub(crate) fn to_json(value: &impl Serialize) -> String {
    inert_json(&serde_json::to_string(value).expect("reports have only string keys"))
}

pub(crate) fn json(value: &impl Serialize) {
    raw(&(to_json(value) + "\n"));
}

/// One JSON array, printed as it grows.
#[derive(Default)]
pub(crate) struct JsonArray {
    started: bool,
}

impl JsonArray {
    pub(crate) fn extend(&mut self, items: impl IntoIterator<Item = impl Serialize>) {
        let mut text = String::new();
        for item in items {
            text += if std::mem::replace(&mut self.started, true) {
                ",\n"
            } else {
                "["
            };
            text += &to_json(&item);
        }
        raw(&text);
    }

    pub(crate) fn finish(self) {
        raw(if self.started { "]\n" } else { "[]\n" });
    }
}

/// Prints rows in aligned columns. Long cells are cut, except in the last column.
pub(crate) fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) {
    const WIDEST: usize = 40;
    let fit = |column: usize, cell: &str| match inert(cell) {
        long if column + 1 < N && long.chars().count() > WIDEST => {
            long.chars().take(WIDEST - 1).chain(['…']).collect()
        }
        cell => cell,
    };
    let rows: Vec<[String; N]> = rows
        .into_iter()
        .map(|row| std::array::from_fn(|n| fit(n, &row[n])))
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .filter(|_| column + 1 < N)
    };
    let widths: [usize; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let lines = rows.iter().map(|row| {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect();
        cells.join("  ").trim_end().to_owned() + "\n"
    });
    raw(&lines.collect::<String>());
}

/// A bar on standard error, if that is a terminal.
pub(crate) fn progress_bar(total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%  {msg}  {eta} left")
        .expect("the template is valid");
    ProgressBar::new(total)
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear)
}

/// Shows the board's drain while `work` runs: as a bar, or without a terminal as a log line now and then.
pub(crate) async fn with_progress<T>(board: &StatusBoard, work: impl Future<Output = T>) -> T {
    let show = async {
        let mut bar = None;
        for tick in 1_u64.. {
            tokio::time::sleep(Duration::from_millis(200)).await;
            let status = board.read();
            let Some(drain) = status.drain else {
                bar = None;
                continue;
            };
            let bar = bar.get_or_insert_with(|| progress_bar(drain.total));
            bar.set_length(drain.total);
            bar.set_position(drain.done);
            bar.set_message(format!("{} published", status.published));
            if bar.is_hidden() && tick % 25 == 0 {
                tracing::info!(
                    percent = (drain.done * 100 / drain.total.max(1)).min(100),
                    published = status.published,
                    "draining"
                );
            }
        }
        unreachable!("the ticks never end")
    };
    tokio::select! {
        outcome = work => outcome,
        never = show => never,
    }
}
