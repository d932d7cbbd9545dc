//! Deletes rows past their `retention`.

use std::{convert::Infallible, time::Duration};

use postrider_event::Result;
use postrider_outbox::{
    Plan,
    cleanup::{self, Expiry},
};
use postrider_postgres::{Target, within};

/// Sweeps on a connection of its own, so that saves never wait for it.
pub(crate) async fn expire_rows(database: &Target, plan: &Plan) -> Infallible {
    let Some(shortest) = plan
        .outboxes
        .iter()
        .filter_map(|outbox| outbox.retention)
        .min()
    else {
        return std::future::pending().await;
    };
    loop {
        let sweep = async {
            let connection = database.connect().await?;
            for outbox in &plan.outboxes {
                while within(
                    Duration::from_secs(300),
                    "deleting old rows",
                    cleanup::expire(&connection, outbox),
                )
                .await?
                    == Expiry::Partial
                {}
            }
            Result::<()>::Ok(())
        };
        if let Err(fault) = sweep.await {
            tracing::warn!("can't delete rows past their retention: {fault}");
        }
        tokio::time::sleep((shortest / 2).clamp(Duration::from_secs(1), Duration::from_secs(60)))
            .await;
    }
}
