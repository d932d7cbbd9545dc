//! `contract diff`.

use std::{path::Path, process::ExitCode};

use postrider_event::Result;
use postrider_routing::contract::{self, Compatibility};

use crate::{
    config::read_schema,
    output::{self, Format},
};

pub(super) fn diff(old: &Path, new: &Path, format: Format) -> Result<ExitCode> {
    let changes = contract::diff(&read_schema(old)?.value, &read_schema(new)?.value);
    let verdict = changes
        .iter()
        .map(|change| change.compatibility)
        .max()
        .unwrap_or(Compatibility::Additive);
    if format == Format::Json {
        output::json(&serde_json::json!({ "compatibility": verdict, "changes": changes }));
    } else {
        let rows = changes.into_iter().map(|change| {
            [
                format!("{:?}", change.compatibility).to_lowercase(),
                format!("{}: {}", change.field, change.what),
            ]
        });
        output::table(rows.collect());
        output::line(match verdict {
            Compatibility::Additive => "The change is additive: existing consumers go on working.",
            Compatibility::Unknown => {
                "Can't tell whether the change is safe. Check it by hand, or give it a new version."
            }
            Compatibility::Breaking => "The change breaks consumers. Give it a new version.",
        });
    }
    Ok(if verdict == Compatibility::Additive {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}
