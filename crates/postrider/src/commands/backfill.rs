use postrider_admin::setup;
use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, Result};
use postrider_relay::{Backfilled, StatusBoard};

use crate::{config::Config, output};

pub(super) async fn backfill(config: &Config, condition: Option<String>, json: bool) -> Result<()> {
    let relay = config.relay()?;
    config.require_broker()?;
    let connection = relay.source.postgres.connect().await?;
    // Failures need somewhere to go.
    Checkpoint::require(&connection, &relay.source.slot).await?;
    setup::bring_up_to_date(&connection).await?;
    let plan = relay.source.plan(&connection).await?;
    if plan.outboxes.is_empty() {
        return Err(Fault::setup(
            "no outbox table is configured, and emitted events leave no rows",
            "Name a table with --table.",
        ));
    }
    // A condition that fits only some tables should fail before any is sent.
    for outbox in &plan.outboxes {
        let invalid = |fault: Fault| {
            fault
                .context(format_args!("can't select from {}", outbox.table.name()))
                .with_fix("Correct --where, or choose one table with --table.")
        };
        outbox
            .scan(condition.clone())
            .validate(&connection)
            .await
            .map_err(invalid)?;
    }
    let (board, mut all) = (StatusBoard::default(), Backfilled::default());
    for outbox in &plan.outboxes {
        let work = postrider_relay::backfill(
            &relay,
            &connection,
            &plan,
            outbox,
            condition.clone(),
            &board,
        );
        let done = output::with_progress(&board, work).await?;
        all = Backfilled {
            rows: all.rows + done.rows,
            published: all.published + done.published,
            dead_letters: all.dead_letters + done.dead_letters,
        };
    }
    if json {
        output::json(&all);
    } else {
        output::line(format!(
            "Read {} rows, published {} messages, and made {} dead letters.",
            all.rows, all.published, all.dead_letters
        ));
    }
    Ok(())
}
