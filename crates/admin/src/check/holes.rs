//! The checks for events that a relay has gone past.

use postrider_checkpoint::{Checkpoint, record};
use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;

use super::findings::Findings;
use crate::{OnHole, SourceConfig, recovery};

const FIX: &str = "Run `postrider recover` to send them, \
    or `postrider recover --dismiss` to leave them unsent.";

/// For a relay that can run. A role that may not look gets a warning.
pub(super) async fn check(
    connection: &Connection,
    config: &SourceConfig,
    plan: &Plan,
    findings: &mut Findings,
) {
    if let Err(fault) = look(connection, config, plan, findings).await {
        findings.warn_of("holes", fault.context("can't look for missed rows"));
    }
}

async fn look(
    connection: &Connection,
    config: &SourceConfig,
    plan: &Plan,
    findings: &mut Findings,
) -> Result<()> {
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    if !checkpoint.has_recovery_tables {
        return Ok(());
    }
    for hole in record::list(connection, &checkpoint).await? {
        if hole.is_gap() {
            let message = format!(
                "events committed since {} and before {} may be missing: {}",
                hole.since, hole.until, hole.cause
            );
            findings.warn("holes", message, FIX);
        }
    }
    for stray in recovery::count_strays(connection, plan).await? {
        let what = format!(
            "the relay has gone past {} rows of {} that are neither delivered nor stored",
            stray.rows, stray.table
        );
        findings.fail("holes", Fault::new(FaultKind::Hole, what).with_fix(FIX));
    }
    if config.on_hole == OnHole::Halt && recovery::would_be_whole(connection, config).await? {
        findings.ok(
            "holes",
            "the tables keep all that a hole could miss, \
            so `on_hole = \"recover\"` under [postgres] would spare you a halt",
        );
    }
    Ok(())
}
