//! `postrider tail`: shows events as they commit, and what today's routes make of them.
//!
//! It reads a temporary slot of its own, which Postgres drops as soon as the connection ends. It never
//! touches the relay's slot, checkpoint or broker.

mod display;

use std::sync::Arc;

use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Record, Result};
use postrider_relay::Dispatcher;
use postrider_replication::Beginning;

use self::display::Sighting;
use super::temporary_slot::{Events, Sources, TemporarySlot};
use crate::{
    cli::{Global, Tail},
    config::Config,
    output::{self, Format},
};

pub(super) async fn tail(global: Global, wanted: Tail, format: Format) -> Result<()> {
    let only_table = global.table.clone();
    let config = Config::load_with_all_tables(global)?;
    require_routes(&config, &wanted.routes)?;
    let relay = config.relay()?;
    let connection = relay.source.postgres.connect().await?;
    let checkpoint = Checkpoint::require(&connection, &config.slot).await?;
    let plan = relay.source.plan(&connection).await?;
    let sources = Sources::choose(&connection, &plan, &checkpoint, only_table.as_deref()).await?;

    let mut slot = TemporarySlot::create(&connection, &plan, Beginning::Now).await?;
    output::note(format!(
        "Showing events of {sources} as they commit. Ctrl-C ends it."
    ));
    let watchdog = slot.until_too_far_behind(&connection, wanted.max_lag_bytes);
    let mut events = Events::new(&connection, &plan, sources);
    let mut dispatcher = Dispatcher::new(&relay, &checkpoint);
    let show = async {
        let mut left = wanted.limit.unwrap_or(u64::MAX);
        while left > 0 {
            let mut text = String::new();
            for record in slot.next(&mut events).await? {
                let Some(sighting) = sight(record, &wanted, &mut dispatcher)? else {
                    continue;
                };
                text += &sighting.to_lines(format, &config.delivery);
                left -= 1;
                if left == 0 {
                    break;
                }
            }
            print(text).await;
            slot.release_wal();
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = show => outcome,
        fault = watchdog => Err(fault),
    };
    slot.close().await;
    outcome
}

fn require_routes(config: &Config, wanted: &[String]) -> Result<()> {
    let names: Vec<&str> = config
        .router
        .routes()
        .map(|(route, _)| &*route.name)
        .collect();
    match wanted.iter().find(|name| !names.contains(&name.as_str())) {
        None => Ok(()),
        Some(unknown) => {
            let fault = Fault::new(FaultKind::Refused, format!("there is no route {unknown:?}"));
            Err(fault.with_fix(format!("The routes are: {}.", names.join(", "))))
        }
    }
}

/// None if the filters leave nothing of the event.
fn sight(
    record: Record,
    wanted: &Tail,
    dispatcher: &mut Dispatcher<'_>,
) -> Result<Option<Sighting>> {
    let allows = |values: &[String], value: Option<&String>| {
        values.is_empty() || value.is_some_and(|value| values.contains(value))
    };
    let binding = dispatcher.binding(&record)?;
    let labels = binding.labels(&record);
    if !allows(&wanted.kinds, labels.kind.as_ref()) || !allows(&wanted.keys, labels.key.as_ref()) {
        return Ok(None);
    }
    let record = Arc::new(record);
    let mut dispatches = Vec::new();
    dispatcher.dispatch(&binding, &record, &mut dispatches);
    dispatches.retain(|dispatch| allows(&wanted.routes, Some(&dispatch.route.name)));
    Ok((!dispatches.is_empty()).then_some(Sighting {
        deliver_at: binding.deliver_at(&record),
        record,
        labels,
        dispatches,
    }))
}

/// A pager may stop reading for hours. Only a thread of its own then waits, so the lag is still watched,
/// and the program can still end.
async fn print(text: String) {
    if text.is_empty() {
        return;
    }
    let (report, printed) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        output::raw(&text);
        let _ = report.send(());
    });
    let _ = printed.await;
}
