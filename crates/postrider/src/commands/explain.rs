//! `postrider explain`: what became of some events.
//!
//! Nothing is written when an event is delivered. So this looks in every place where an event can wait,
//! and takes a row that is in none of them for delivered. The report says which is which.

mod cases;
mod marks;
mod report;
mod search;
mod verdict;

use std::{collections::BTreeMap, process::ExitCode, sync::Arc};

use futures_util::future::join_all;
use postrider_delivery::Settings;
use postrider_event::{BrokerId, Result};
use postrider_management::{Management, Topology};

use self::{report::Reporter, search::Search};
use crate::{
    cli::{Explain, Global},
    config::Config,
    output::{self, Format},
};

pub(super) async fn explain(global: Global, wanted: Explain, format: Format) -> Result<ExitCode> {
    let only_table = global.table.clone();
    let config = Config::load_with_all_tables(global)?;
    let relay = config.relay()?;
    let connection = relay.source.postgres.connect().await?;
    let search = Search::new(&connection, &relay, &wanted, only_table.as_deref()).await?;
    let found = Box::pin(search.run()).await?;
    let topologies = read_topologies(&config).await;

    let mut reporter = Reporter::new(&connection, &relay, &found, &topologies);
    let mut events = Vec::new();
    for case in found.cases.in_order() {
        events.push(reporter.describe(case).await?);
    }
    match format {
        Format::Json => output::json(&events),
        Format::Text => report::print(&events),
    }
    if let Some(doubt) = &found.doubt {
        output::note(format!("The relay's slot can't be seen whole: {doubt}"));
    }
    if found.cases.has_left_out_some {
        output::note("There are more events. Raise --limit, or ask for one with --id.");
    }
    if events.is_empty() {
        output::note(
            "No such event is in a table or waits to be sent. It was never committed, or it has left \
             no trace: it was emitted or its row was deleted, and it was delivered or discarded.",
        );
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

/// Those of the brokers that can be seen.
async fn read_topologies(config: &Config) -> BTreeMap<BrokerId, Arc<Topology>> {
    let readings = config
        .delivery
        .in_use()
        .map(async |settings| Some((settings.name.id(), read_topology(settings).await?)));
    join_all(readings).await.into_iter().flatten().collect()
}

/// The answer is useful without the broker too, so a failure here is only remarked on.
async fn read_topology(settings: &Settings) -> Option<Arc<Topology>> {
    let read = async {
        let Some(management) = Management::of(settings)? else {
            return Ok(None);
        };
        let topology = management.read().await;
        management.disconnect().await;
        topology.map(Some)
    };
    Box::pin(read).await.unwrap_or_else(|fault| {
        output::note(format!("Queues are left out: {}", settings.blame(fault)));
        None
    })
}
