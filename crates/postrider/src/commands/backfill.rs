//! `postrider backfill`.

use postrider_admin::setup;
use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Result};
use postrider_relay::{Backfilled, StatusBoard};

use crate::{
    config::Config,
    output::{self, Format},
    progress,
};

pub(super) async fn backfill(
    config: &Config,
    condition: Option<String>,
    format: Format,
) -> Result<()> {
    let relay = config.relay()?;
    config.require_broker()?;
    let connection = relay.source.postgres.connect().await?;
    // Failures become dead letters, which need a relay that is set up.
    Checkpoint::require(&connection, &relay.source.slot).await?;
    setup::bring_up_to_date(&connection).await?;
    let plan = relay.source.plan(&connection).await?;
    if plan.outboxes.is_empty() {
        let what = "no outbox table is configured, and emitted events leave no rows";
        return Err(Fault::new(FaultKind::Config, what).with_fix("Name a table with --table."));
    }
    // A condition that fits only some tables should fail before any is sent.
    for outbox in &plan.outboxes {
        if let Err(fault) = outbox.scan(condition.clone()).validate(&connection).await {
            let fault = fault.context(format_args!("can't select from {}", outbox.table.name()));
            return Err(fault.with_fix("Correct --where, or choose one table with --table."));
        }
    }
    drop(connection);
    let board = StatusBoard::default();
    let mut all = Backfilled::default();
    for outbox in &plan.outboxes {
        let condition = condition.clone();
        let work = postrider_relay::backfill(&relay, &plan, outbox, condition, &board);
        let done = progress::show_during(&board, Box::pin(work)).await?;
        all.rows += done.rows;
        all.published += done.published;
        all.dead_letters += done.dead_letters;
    }
    match format {
        Format::Json => output::json(&all),
        Format::Text => output::line(format!(
            "Read {} rows, published {} messages, and made {} dead letters.",
            all.rows, all.published, all.dead_letters
        )),
    }
    Ok(())
}
