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

/// Substitutes every string in `table`. Paths are relative to `folder`.
pub(super) fn substitute_all(table: &mut DeTable<'_>, folder: &Path) -> Result<(), Failure> {
    for (_, value) in table.iter_mut() {
        substitute_value(value, folder)?;
    }
    Ok(())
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
