//! `postrider status`.

use indicatif::HumanBytes;
use postrider_admin::{Measurements, ObservedState};
use postrider_event::Result;

use crate::{
    config::Config,
    output::{self, Fields, Format},
};

pub(super) async fn status(config: &Config, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let measured = Measurements::take(&connection, &source.slot).await?;
    let state = ObservedState::find(&connection, &source, &measured).await;
    match format {
        Format::Text => print(&state, &measured),
        Format::Json => {
            let mut report = serde_json::json!(measured);
            report["state"] = state.name().into();
            report["reason"] = state.reason().into();
            output::json(&report);
        }
    }
    Ok(())
}

fn print(state: &ObservedState, measured: &Measurements) {
    let mut fields = Fields::default();
    fields.add("State", state.name());
    fields.add_if_any("Why", state.reason());
    fields.add("Slot", &measured.slot);

    let lsn = measured.checkpoint_lsn;
    let age = measured.checkpoint_age_seconds;
    fields.add("Checkpoint", format!("{lsn}, saved {age:.0} s ago"));
    let lag = HumanBytes(measured.slot_lag_bytes);
    fields.add("Lag", format!("{lag} of WAL"));

    let retained = HumanBytes(measured.retained_wal_bytes);
    let headroom = match measured.wal_headroom_bytes {
        Some(bytes) => format!(
            "{} more until the slot is lost",
            HumanBytes(bytes.max(0) as u64)
        ),
        None => "no limit".into(),
    };
    fields.add("Retained WAL", format!("{retained} ({headroom})"));
    if let rows @ 1.. = measured.existing_rows_left {
        fields.add("Existing rows", format!("{rows} left to send"));
    }

    let letters: Vec<_> = measured
        .dead_letters
        .iter()
        .map(|(state, count)| format!("{count} {state}"))
        .collect();
    fields.add("Dead letters", letters.join(", "));
    fields.print();
}
