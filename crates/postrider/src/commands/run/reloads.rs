//! Loads the config again on SIGHUP, and refuses one that would not work.

use metrics::{Counter, counter};
use postrider_event::{Fault, FaultKind, Result};
use postrider_relay::{RelayConfig, try_config};
use tokio::signal::unix::Signal;

use crate::{cli::Global, config::Config};

/// A config that has passed every check.
pub(super) struct Accepted {
    pub config: Config,
    pub relay: RelayConfig,
}

pub(super) struct Reloads<'a> {
    global: &'a Global,
    hangups: Signal,
    applied: Counter,
    refused: Counter,
}

impl<'a> Reloads<'a> {
    pub(super) fn new(global: &'a Global, hangups: Signal) -> Self {
        let [applied, refused] = ["success", "failure"]
            .map(|result| counter!("postrider_config_reloads_total", "result" => result));
        applied.increment(0);
        refused.increment(0);
        Self {
            global,
            hangups,
            applied,
            refused,
        }
    }

    /// Waits for a signal whose config can take the place of the `current` one.
    pub(super) async fn next_accepted(
        &mut self,
        current: &Config,
        relay_config: impl Fn(&Config) -> Result<RelayConfig>,
    ) -> Accepted {
        loop {
            self.hangups.recv().await;
            let attempt = async {
                let config = Config::load(self.global)?;
                require_same_relay(current, &config)?;
                let relay = relay_config(&config)?;
                try_config(&relay).await?;
                Result::<_>::Ok(Accepted { config, relay })
            };
            match Box::pin(attempt).await {
                Ok(accepted) => return accepted,
                Err(fault) => {
                    tracing::error!("the new config is refused, and the old one stays: {fault}");
                    self.refused.increment(1);
                }
            }
        }
    }

    pub(super) fn report_applied(&self, config: &Config) {
        tracing::info!(config_hash = config.hash, "the config is reloaded");
        self.applied.increment(1);
    }
}

/// These say which relay this is, to its standbys and to whoever watches it.
fn require_same_relay(current: &Config, new: &Config) -> Result<()> {
    let database =
        |config: &Config| Result::<_>::Ok(config.source()?.postgres.database().to_owned());
    let changes = [
        ("the database", database(current)? != database(new)?),
        ("`slot`", current.slot != new.slot),
        ("`publication`", current.publication != new.publication),
        ("`listen`", current.listen != new.listen),
    ];
    match changes.into_iter().find(|(_, has_changed)| *has_changed) {
        Some((what, _)) => {
            let fault = Fault::new(FaultKind::Config, format!("a reload can't change {what}"));
            Err(fault.with_fix("Restart the relay for that."))
        }
        None => Ok(()),
    }
}
