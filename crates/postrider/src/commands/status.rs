//! A relay as the database sees it, whether or not it is running.

use indicatif::HumanBytes;
use postrider_admin::{Purpose, can_run};
use postrider_event::{Fault, Result, Retry};

use crate::{config::Config, measurements::Measurements, output};

/// A leader saves every ten seconds even when idle, as long as it can settle what it reads.
const STALLED_SECONDS: f64 = 30.0;

pub(super) async fn status(config: &Config, json: bool) -> Result<()> {
    let relay = config.source()?;
    let connection = relay.postgres.connect().await?;
    let measured = Measurements::take(&connection, &relay.slot).await?;
    let checked = async {
        can_run(
            &connection,
            &relay.plan(&connection).await?,
            Purpose::Report,
        )
        .await
    };
    let (state, reason) = match checked.await {
        Err(fault) if fault.retry() == Retry::AfterDecision => ("halted", Some(fault)),
        _ if !measured.active => (
            "stopped",
            Some(
                Fault::transient("no relay is reading the slot")
                    .with_fix("Start one with `postrider run`, or see its log."),
            ),
        ),
        _ if measured.checkpoint_age_seconds > STALLED_SECONDS && measured.slot_lag_bytes > 0 => (
            "blocked",
            Some(
                Fault::transient("a relay holds the slot but is not getting on")
                    .with_fix("Its log and its status page say why."),
            ),
        ),
        _ => ("streaming", None),
    };
    let reason = reason.map(|fault| fault.to_string());
    if json {
        let mut report = serde_json::json!(measured);
        (report["state"], report["reason"]) = (state.into(), reason.into());
        output::json(&report);
        return Ok(());
    }
    let headroom = measured
        .wal_headroom_bytes
        .map_or("no limit".into(), |bytes| {
            format!(
                "{} more until the slot is lost",
                HumanBytes(bytes.max(0) as u64)
            )
        });
    let letters: Vec<_> = measured
        .dead_letters
        .iter()
        .map(|(state, count)| format!("{count} {state}"))
        .collect();
    let rows = [
        ("State", Some(state.into())),
        ("Why", reason),
        ("Slot", Some(measured.slot)),
        (
            "Checkpoint",
            Some(format!(
                "{}, saved {:.0} s ago",
                measured.checkpoint_lsn, measured.checkpoint_age_seconds
            )),
        ),
        (
            "Lag",
            Some(format!("{} of WAL", HumanBytes(measured.slot_lag_bytes))),
        ),
        (
            "Retained WAL",
            Some(format!(
                "{} ({headroom})",
                HumanBytes(measured.retained_wal_bytes)
            )),
        ),
        (
            "Existing rows",
            (measured.existing_rows_left > 0)
                .then(|| format!("{} left to send", measured.existing_rows_left)),
        ),
        ("Dead letters", Some(letters.join(", "))),
    ];
    output::table(
        rows.into_iter()
            .filter_map(|(label, value)| Some([label.into(), value?])),
    );
    Ok(())
}
