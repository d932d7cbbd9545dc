//! `${NAME}` and `${file:PATH}` in the config's strings. They are replaced after parsing, so no value
//! can change the file's structure.

use std::path::Path;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// An error comes with its offset in the file.
pub(super) fn substitute_all(
    table: &mut DeTable<'_>,
    folder: &Path,
) -> Result<(), (usize, String)> {
    table
        .iter_mut()
        .try_for_each(|(_, value)| substitute_value(value, folder))
}

fn substitute_value(
    value: &mut Spanned<DeValue<'_>>,
    folder: &Path,
) -> Result<(), (usize, String)> {
    let offset = value.span().start;
    match value.get_mut() {
        DeValue::String(text) => {
            *text = substitute(text, folder)
                .map_err(|problem| (offset, problem))?
                .into()
        }
        DeValue::Array(items) => items
            .iter_mut()
            .try_for_each(|item| substitute_value(item, folder))?,
        DeValue::Table(table) => substitute_all(table, folder)?,
        _ => {}
    }
    Ok(())
}

fn substitute(mut text: &str, folder: &Path) -> Result<String, String> {
    let mut result = String::new();
    while let Some((before, rest)) = text.split_once("${") {
        result += before;
        text = rest;
        if before.ends_with('$') {
            result.push('{');
        } else if rest.starts_with('{') {
            // A dollar sign before a template's `{{`.
            result += "${";
        } else {
            let (name, after) = rest
                .split_once('}')
                .ok_or("`${` is not closed; write `$${` for the characters themselves")?;
            result += &lookup(name, folder)?;
            text = after;
        }
    }
    Ok(result + text)
}

fn lookup(name: &str, folder: &Path) -> Result<String, String> {
    let Some(path) = name.strip_prefix("file:") else {
        return std::env::var(name).map_err(|_| not_set(name));
    };
    let content = std::fs::read_to_string(folder.join(path))
        .map_err(|error| format!("can't read {path}: {error}"))?;
    Ok(content
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n'])
        .into())
}

/// Names the variable only if it looks like one. Other text may be a piece of a password that holds `${`,
/// or a shell's `${NAME:-default}` with a URL as its default.
fn not_set(name: &str) -> String {
    if name
        .bytes()
        .all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'))
    {
        format!("the environment variable {name} is not set")
    } else {
        "a `${...}` names no environment variable that is set; write `$${` for the characters themselves"
            .into()
    }
}
