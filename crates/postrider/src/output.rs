//! What commands print.

use std::io::Write;

use serde::Serialize;

const WIDEST_CELL: usize = 40;
/// A longer value is cut short, except in JSON.
const SHOWN_BYTES: usize = 4096;

/// How a command reports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Format {
    Text,
    Json,
}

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
    let is_bidi_mark = matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}');
    let is_bidi_control = matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let is_separator = matches!(letter, '\u{2028}' | '\u{2029}');
    letter.is_control() || is_bidi_mark || is_bidi_control || is_separator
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
    let mut safe = String::with_capacity(text.len());
    for letter in text.chars() {
        if is_unsafe(letter) {
            safe.extend(letter.escape_default());
        } else {
            safe.push(letter);
        }
    }
    safe
}

/// Hides the login of a URL that was given in the wrong place, and is quoted as a path or a name.
pub(crate) fn without_login(text: &str) -> String {
    if let Some((before, rest)) = text.split_once("://")
        && let Some((_login, after)) = rest.rsplit_once('@')
    {
        return format!("{before}://...@{after}");
    }
    text.to_owned()
}

pub(crate) fn abridged(value: &str) -> String {
    if value.len() <= SHOWN_BYTES {
        return value.into();
    }
    let start = &value[..value.floor_char_boundary(SHOWN_BYTES)];
    format!(
        "{start}… ({} bytes in all, which --json prints)",
        value.len()
    )
}

pub(crate) fn line(text: impl AsRef<str>) {
    raw(&(inert(text.as_ref()) + "\n"));
}

/// A remark for the person at the terminal, which stays out of piped output.
pub(crate) fn note(text: impl AsRef<str>) {
    eprintln!("{}", inert(text.as_ref()));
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
            text += if self.started { ",\n" } else { "[" };
            text += &to_json(&item);
            self.started = true;
        }
        raw(&text);
    }

    pub(crate) fn finish(self) {
        raw(if self.started { "]\n" } else { "[]\n" });
    }
}

/// Labelled values, one on each line.
#[derive(Default)]
pub(crate) struct Fields(Vec<[String; 2]>);

impl Fields {
    pub(crate) fn add(&mut self, label: &str, value: impl ToString) {
        self.0.push([label.into(), value.to_string()]);
    }

    pub(crate) fn add_if_any(&mut self, label: &str, value: Option<String>) {
        if let Some(value) = value {
            self.add(label, value);
        }
    }

    pub(crate) fn print(self) {
        table(self.0);
    }
}

/// Prints rows in aligned columns. Long cells are cut, except in the last column.
pub(crate) fn table<const N: usize>(rows: Vec<[String; N]>) {
    raw(&aligned(rows));
}

fn aligned<const N: usize>(mut rows: Vec<[String; N]>) -> String {
    let mut widths = [0; N];
    for row in &mut rows {
        for (column, cell) in row.iter_mut().enumerate() {
            *cell = inert(cell);
            if column + 1 == N {
                continue;
            }
            if cell.chars().count() > WIDEST_CELL {
                *cell = cell.chars().take(WIDEST_CELL - 1).chain(['…']).collect();
            }
            widths[column] = widths[column].max(cell.chars().count());
        }
    }
    let mut text = String::new();
    for row in &rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(widths) {
            line += &format!("{cell:width$}  ");
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn characters_that_a_terminal_acts_on_are_escaped() {
        assert_eq!(inert("é\u{1b}[2J\n\u{202e}"), r"é\u{1b}[2J\n\u{202e}");
    }

    #[test]
    fn json_is_made_safe_without_changing_its_value() {
        let value = serde_json::json!({ "key": "a\u{202e}\u{9b}b" });
        let text = to_json(&value);
        assert!(text.is_ascii());
        assert_eq!(
            serde_json::from_str::<serde_json::Value>(&text).unwrap(),
            value
        );
    }

    #[test]
    fn a_login_is_hidden_up_to_its_last_at_sign() {
        assert_eq!(
            without_login("can't read amqp://me:p@ss@host/x"),
            "can't read amqp://...@host/x"
        );
        assert_eq!(without_login("me@example.org"), "me@example.org");
    }

    #[test]
    fn columns_line_up_and_only_the_last_may_be_long() {
        let long = "x".repeat(50);
        let text = aligned(vec![
            ["é".into(), long.clone()],
            [long.clone(), String::new()],
        ]);
        let first = format!("é{}{long}", " ".repeat(41));
        assert_eq!(text, format!("{first}\n{}…\n", &long[..39]));
    }
}
