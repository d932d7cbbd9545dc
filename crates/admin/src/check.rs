//! The findings of `postrider check`. Every problem comes with its fix, and no check changes anything.

mod broker;
mod columns;
mod findings;
mod holes;
mod leader;
mod new_tables;
mod relay;
mod server;

use postrider_event::Result;
use postrider_replication::slot::Slot;
use postrider_routing::Router;

pub use self::{
    broker::rabbitmq,
    findings::{Finding, Findings, Level},
};
use crate::SourceConfig;

/// Warns of routes that no event can reach.
pub fn routes(router: &Router, findings: &mut Findings) {
    for (route, earlier) in router.shadowed() {
        let message = format!(
            "route {route:?} is shadowed: route {earlier:?} comes first and takes all its events"
        );
        let fix =
            format!("Move it up, or give {earlier:?} a narrower `when` or `continue = true`.");
        findings.warn("routes", message, fix);
    }
}

/// Checks the server, the relay's own set-up, and what a running relay says. It fails where it can't go on checking.
pub async fn postgres(config: &SourceConfig, findings: &mut Findings) -> Result<()> {
    let connection = config.postgres.connect().await?;
    let version = connection.version();
    findings.ok(
        "postgres",
        format!("connected to the primary, Postgres {version}"),
    );
    let slot = Slot::find(&connection, &config.slot).await?;
    let set_up = async {
        server::check(&connection, &config.slot, slot.as_ref(), findings).await?;
        relay::check(&connection, config, slot.as_ref(), findings).await
    };
    if let Err(fault) = set_up.await {
        findings.fail("postgres", fault);
    }
    leader::check(&connection, &config.slot, findings).await;
    Ok(())
}
