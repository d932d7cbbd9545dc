//! `postrider status`.

use indicatif::HumanBytes;
use postrider_admin::{Measurements, ObservedState};
use postrider_event::Result;
use postrider_relay::{BusyKey, busiest_keys};
use postrider_store::spool::Summary;

use crate::{
    config::Config,
    output::{self, Fields, Format},
};

pub(super) async fn status(config: &Config, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let measured = Measurements::take(&connection, &source.slot).await?;
    let state = ObservedState::find(&connection, &source, &measured).await;
    let keys = busiest_keys(&config.relay()?, &connection).await?;
    match format {
        Format::Text => {
            print(&state, &measured);
            print_spool(&measured.spool, &keys);
        }
        Format::Json => {
            let mut report = serde_json::json!(measured);
            report["state"] = state.name().into();
            report["reason"] = state.reason().into();
            report["busiest_keys"] = serde_json::json!(keys);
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
    let spool = &measured.spool;
    let size = HumanBytes(spool.bytes);
    fields.add("Spooled", format!("{} events, {size}", spool.messages()));
    super::recover::add_holes(&mut fields, &measured.holes);
    fields.print();
}

fn print_spool(spool: &Summary, keys: &[BusyKey]) {
    if !spool.groups.is_empty() {
        let mut rows = vec![["SPOOLED", "ROUTE", "OLDEST", "BECAUSE"].map(String::from)];
        for group in &spool.groups {
            rows.push([
                group.events.to_string(),
                group.route.clone(),
                format!("{:.0} s", group.oldest_age_seconds),
                group.why.into(),
            ]);
        }
        output::line("");
        output::table(rows);
    }
    if !keys.is_empty() {
        let mut rows = vec![["WAITING", "AGGREGATE", "KEY"].map(String::from)];
        for key in keys {
            rows.push([
                key.waiting.to_string(),
                key.aggregate.clone().unwrap_or_default(),
                key.key.clone().unwrap_or_default(),
            ]);
        }
        output::line("");
        output::table(rows);
    }
}
