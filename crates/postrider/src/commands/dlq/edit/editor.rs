//! Opens one row in the operator's editor.

use std::io::IsTerminal;

use postrider_event::{Record, Result};

use super::change::{Assignment, kind_of, refused};
use crate::{
    exit::usage_error,
    output,
    rows::{self, JsonRow},
};

pub(super) const WHAT_TO_CHANGE: &str =
    "say what to change with --set, --null, --payload, --payload-file or --payload-template";

/// The changes that the operator makes to the row.
pub(super) fn in_editor(record: &Record) -> Result<Vec<Assignment>> {
    let chosen = ["VISUAL", "EDITOR"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    let Some(editor) = chosen.or(std::io::stdin().is_terminal().then(|| "vi".into())) else {
        usage_error(&format!("{WHAT_TO_CHANGE}, or set EDITOR"))
    };
    let before = rows::to_json(&record.relation, &record.tuple);
    let edited = || -> std::io::Result<Option<String>> {
        let file = tempfile::Builder::new().suffix(".json").tempfile()?;
        std::fs::write(
            &file,
            output::inert_json(&serde_json::to_string_pretty(&before)?),
        )?;
        let status = std::process::Command::new("sh")
            .args(["-c", &format!("{editor} \"$1\""), "sh"])
            .arg(file.path())
            .status()?;
        status
            .success()
            .then(|| std::fs::read_to_string(file.path()))
            .transpose()
    };
    let text = edited().map_err(|error| refused(format!("can't run the editor: {error}")))?;
    let text = text.ok_or_else(|| refused("the editor failed".into()))?;
    let after: JsonRow = serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .map_err(|error| refused(format!("the edited row is not a JSON object: {error}")))?;
    let mut assignments = Vec::new();
    for (column, member) in after {
        if before
            .get(&column)
            .is_some_and(|old| old.get() == member.get())
        {
            continue;
        }
        let value =
            rows::column_text(kind_of(&record.relation, &column), &member).map(String::into_bytes);
        assignments.push(Assignment { column, value });
    }
    Ok(assignments)
}
