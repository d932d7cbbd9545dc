//! `${NAME}` and `${file:PATH}` in the config's strings. They are replaced after parsing, so no value
//! can change the file's structure.

use std::path::Path;

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

/// A string that could not be substituted.
pub(super) struct Failure {
    /// Where it starts in the file.
    pub offset: usize,
    pub problem: String,
}

/// The keys of a section that keep their `${...}`, so that each connection reads its files again.
const READ_FOR_EACH_CONNECTION: [&str; 4] = ["url", "stream_url", "user", "password"];

/// Whether a command connects to any server.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Servers {
    Needed,
    /// The settings of a server are left out if their files or variables are missing.
    NotNeeded,
}

/// Substitutes the strings of every section, and returns the failures that `servers` excuses. Paths are
/// relative to `folder`.
pub(super) fn substitute_sections(
    document: &mut DeTable<'_>,
    folder: &Path,
    servers: Servers,
) -> Result<Vec<Failure>, Failure> {
    let mut excused = Vec::new();
    for (_, value) in document.iter_mut() {
        let sections = match value.get_mut() {
            DeValue::Array(sections) => sections.as_mut(),
            _ => std::slice::from_mut(value),
        };
        for section in sections {
            if let DeValue::Table(section) = section.get_mut() {
                excused.extend(substitute_section(section, folder, servers)?);
            }
        }
    }
    Ok(excused)
}

fn substitute_section(
    section: &mut DeTable<'_>,
    folder: &Path,
    servers: Servers,
) -> Result<Vec<Failure>, Failure> {
    let mut excused = Vec::new();
    let mut left_out = Vec::new();
    for (key, value) in section.iter_mut() {
        let key: &str = key.get_ref();
        let is_read_again = READ_FOR_EACH_CONNECTION.contains(&key);
        let outcome = if is_read_again {
            // A trial finds a mistake now, while its line is known.
            substitute_value(&mut value.clone(), folder)
        } else {
            substitute_value(value, folder)
        };
        let Err(failure) = outcome else { continue };
        let is_for_a_server = is_read_again || key == "management_url";
        if servers == Servers::Needed || !is_for_a_server {
            return Err(failure);
        }
        excused.push(failure);
        left_out.push(key.to_owned());
    }
    for key in left_out {
        section.remove(key.as_str());
    }
    Ok(excused)
}

fn substitute_value(value: &mut Spanned<DeValue<'_>>, folder: &Path) -> Result<(), Failure> {
    let offset = value.span().start;
    match value.get_mut() {
        DeValue::String(text) => {
            let result = substitute(text, folder).map_err(|problem| Failure { offset, problem })?;
            *text = result.into();
        }
        DeValue::Array(items) => {
            for item in items.iter_mut() {
                substitute_value(item, folder)?;
            }
        }
        DeValue::Table(table) => {
            for (_, member) in table.iter_mut() {
                substitute_value(member, folder)?;
            }
        }
        _ => {}
    }
    Ok(())
}

pub(super) fn substitute(mut text: &str, folder: &Path) -> Result<String, String> {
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
    read_text(&folder.join(path)).map_err(|error| format!("can't read {path}: {error}"))
}

/// A file's text, without a byte order mark or its final line break.
pub(super) fn read_text(path: &Path) -> std::io::Result<String> {
    let content = std::fs::read_to_string(path)?;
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
        "a `${...}` names no environment variable that is set; \
        write `$${` for the characters themselves"
            .into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plain(text: &str) -> Result<String, String> {
        substitute(text, Path::new(""))
    }

    #[test]
    fn a_variable_is_replaced_where_it_stands() {
        let path = std::env::var("PATH").unwrap();
        assert_eq!(plain("<${PATH}>"), Ok(format!("<{path}>")));
    }

    #[test]
    fn a_file_loses_its_byte_order_mark_and_line_end_and_is_not_substituted_again() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("secret"), "\u{feff}a${B}\r\n").unwrap();
        assert_eq!(
            substitute("${file:secret}", folder.path()).unwrap(),
            "a${B}"
        );
    }

    #[test]
    fn an_escape_and_a_dollar_before_a_template_stay_as_text() {
        assert_eq!(plain("$${NAME}").unwrap(), "${NAME}");
        assert_eq!(plain("${{ price }}").unwrap(), "${{ price }}");
    }

    #[test]
    fn an_unset_variable_is_named_only_if_it_looks_like_one() {
        assert!(
            plain("${NOT_SET_ANYWHERE}")
                .unwrap_err()
                .contains("NOT_SET_ANYWHERE")
        );
        assert!(
            !plain("${URL:-amqp://me:hunter2@host}")
                .unwrap_err()
                .contains("hunter2")
        );
    }

    #[test]
    fn an_unclosed_reference_is_refused() {
        assert!(plain("${NAME").unwrap_err().contains("is not closed"));
    }
}
