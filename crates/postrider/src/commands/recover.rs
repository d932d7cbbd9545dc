//! `postrider recover`.

use postrider_admin::recovery::{self, Recovery};
use postrider_checkpoint::record::{HoleRecord, HoleState};
use postrider_event::Result;
use serde_json::json;

use crate::{
    config::Config,
    output::{self, Fields, Format},
};

pub(super) async fn recover(config: &Config, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let recovery = recovery::recover(&connection, &source).await?;
    let ending = format!(
        "Recovered. The relay sends {} rows ahead of newer events, and a halted one goes on by itself.",
        recovery.rows
    );
    report(&recovery, &ending, format);
    Ok(())
}

pub(super) async fn preview(config: &Config, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let recovery = recovery::preview(&connection, &source).await?;
    let ending = format!(
        "Nothing was changed. `postrider recover` would send {} rows ahead of newer events.",
        recovery.rows
    );
    report(&recovery, &ending, format);
    Ok(())
}

pub(super) async fn dismiss(config: &Config, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let gaps = recovery::dismiss(&connection, &source).await?;
    match format {
        Format::Json => output::json(&json!({ "dismissed": gaps })),
        Format::Text => output::line(format!(
            "Dismissed {gaps} gaps. Rows that have been missed so far stay unsent."
        )),
    }
    Ok(())
}

fn report(recovery: &Recovery, ending: &str, format: Format) {
    if format == Format::Json {
        return output::json(recovery);
    }
    if recovery.is_empty() {
        return output::line("There is no hole, and nothing to recover.");
    }
    let mut fields = Fields::default();
    for hole in &recovery.holes {
        fields.add("Hole", format!("since {}: {}", hole.since, hole.cause));
    }
    let slot = if recovery.kept_slot {
        "kept, with its backlog"
    } else {
        "made anew"
    };
    fields.add("Slot", slot);
    for table in &recovery.tables {
        fields.add("Rows", format!("{} of {}", table.rows, table.table));
    }
    for kind in &recovery.beyond_recovery {
        fields.add("Can't recover", format!("any {kind}"));
    }
    for warning in &recovery.warnings {
        fields.add("Warning", warning);
    }
    fields.print();
    output::line(ending);
}

/// Adds every gap to a status, and the last hole if that is closed.
pub(super) fn add_holes(fields: &mut Fields, holes: &[HoleRecord]) {
    for gap in holes.iter().filter(|hole| hole.is_gap()) {
        let text = format!(
            "events committed since {} and before {} may be missing: {}. \
            Run `postrider recover`, or `postrider recover --dismiss`.",
            gap.since, gap.until, gap.cause
        );
        fields.add("Gap", text);
    }
    let Some(last) = holes.last() else { return };
    let outcome = match last.state {
        HoleState::Accepted => return,
        HoleState::Dismissed => "dismissed".into(),
        HoleState::Recovered => format!(
            "recovered with {} rows, but without any {}",
            last.rows_sent.unwrap_or(0),
            last.beyond_recovery.join(" or ")
        ),
    };
    fields.add("Last hole", format!("until {}, {outcome}", last.until));
}
