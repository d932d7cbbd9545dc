//! Tries a new config against the servers, while the relay goes on with its old one.

use futures_util::future::try_join_all;
use postrider_admin::{Purpose, can_run};
use postrider_checkpoint::Checkpoint;
use postrider_delivery::{Broker, Settings};
use postrider_event::{FaultKind, Result};
use postrider_postgres::within;

use crate::{config::RelayConfig, dispatcher::Dispatcher, takeover::STEP_DEADLINE};

/// Fails if a relay with this config would halt or be refused. It declares the config's queues and exchanges,
/// since only that shows whether the broker accepts them.
pub async fn try_config(config: &RelayConfig) -> Result<()> {
    let database = Box::pin(try_database(config));
    within(STEP_DEADLINE, "trying the new config", database).await?;
    let trials = config.delivery.in_use().map(async |settings| {
        let broker = Box::pin(try_broker(settings));
        match within(STEP_DEADLINE, "trying the new config", broker).await {
            Err(fault) if fault.needs_a_person() => Err(fault),
            // An outage says nothing against the config, and a reload may be meant to ease it.
            Err(_) | Ok(()) => Ok(()),
        }
    });
    try_join_all(trials).await.map(|_| ())
}

async fn try_database(config: &RelayConfig) -> Result<()> {
    let connection = config.source.postgres.connect().await?;
    let plan = config.source.plan(&connection).await?;
    let Some(checkpoint) = Checkpoint::load(&connection, &plan.slot).await? else {
        // The relay has yet to set itself up.
        return Ok(());
    };
    Dispatcher::for_plan(config, &checkpoint, &plan, connection.flushed_wal().await?)?;
    match can_run(&connection, &plan, Purpose::Act).await {
        // The old config meets the same hole, and the new one may say to recover from it.
        Err(fault) if fault.kind == FaultKind::Hole => Ok(()),
        outcome => outcome.map(|_| ()),
    }
}

async fn try_broker(settings: &Settings) -> Result<()> {
    settings.try_login().await?;
    if settings.uses_amqp {
        declare(settings)
            .await
            .map_err(|fault| settings.blame(fault))?;
    }
    Ok(())
}

async fn declare(settings: &Settings) -> Result<()> {
    let broker = Broker::connect(&settings.nodes).await?;
    broker.declare(settings).await?;
    broker.close().await;
    Ok(())
}
