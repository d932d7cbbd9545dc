//! `postrider run`.

mod reloads;

use std::{pin::pin, sync::Arc};

use postrider_event::{Fault, FaultKind, Result};
use postrider_relay::{Mode, RelayConfig, Restarts, StatusBoard, Wish};
use postrider_store::existing::ExistingRows;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    sync::watch,
};

use self::reloads::Reloads;
use crate::{
    cli::Global,
    config::Config,
    http,
    output::{self, Format},
    progress,
    telemetry::{Telemetry, traces::Traces},
};

pub(super) async fn run(
    global: &Global,
    mode: Mode,
    existing_rows: Option<ExistingRows>,
    format: Format,
) -> Result<()> {
    let once = mode == Mode::Once;
    let wishes = stop_on_signal()?;
    let hangups = listen_for(SignalKind::hangup())?;
    let mut config = Arc::new(Config::load(global)?);
    let traces = Traces::start();
    let relay_config = |config: &Config| {
        let relay = RelayConfig {
            existing_rows,
            tracer: traces.as_ref().map(Traces::tracer),
            ..config.relay()?
        };
        config.require_broker().map(|()| relay)
    };
    let mut relay = relay_config(&config)?;
    let board = StatusBoard::default();
    let mut telemetry = None;
    if !once || config.listen_is_explicit {
        let started =
            Telemetry::start(config.clone(), relay.source.postgres.clone(), board.clone());
        http::serve(config.listen, started.clone()).await?;
        telemetry = Some(started);
    }

    let mut reloads = Reloads::new(global, hangups);
    let mut restarts = Restarts::new(mode);
    loop {
        let next = {
            let work = postrider_relay::run(&relay, &mut restarts, &board, wishes.subscribe());
            let mut work = pin!(progress::show_during(&board, Box::pin(work)));
            let next = tokio::select! {
                outcome = &mut work => break outcome?,
                next = reloads.next_accepted(&config, relay_config), if !once => next,
            };
            change_wish(&wishes, Wish::Run, Wish::Reload);
            work.await?;
            next
        };
        if !change_wish(&wishes, Wish::Reload, Wish::Run) {
            break;
        }
        config = Arc::new(next.config);
        relay = next.relay;
        if let Some(telemetry) = &telemetry {
            telemetry.reload(config.clone(), relay.source.postgres.clone());
        }
        reloads.report_applied(&config);
    }
    let status = board.read();
    if !once {
        tracing::info!(published = status.published, "stopped");
    } else if format == Format::Json {
        output::json(
            &serde_json::json!({ "published": status.published, "dead_letters": status.parked }),
        );
    } else {
        output::line(format!(
            "Published {} messages, and made {} dead letters.",
            status.published, status.parked
        ));
    }
    if once && *wishes.borrow() == Wish::Stop {
        return Err(Fault::new(
            FaultKind::Refused,
            "a signal stopped the drain before its end",
        )
        .with_fix("Run it again to go on."));
    }
    Ok(())
}

/// Returns false if something else is wished for than `from`, as when a stop has come in between.
fn change_wish(wishes: &watch::Sender<Wish>, from: Wish, to: Wish) -> bool {
    wishes.send_if_modified(|wish| {
        let is_expected = *wish == from;
        if is_expected {
            *wish = to;
        }
        is_expected
    })
}

fn listen_for(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| {
        let what = format!("can't listen for signals: {error}");
        Fault::new(FaultKind::Unknown, what)
    })
}

fn stop_on_signal() -> Result<watch::Sender<Wish>> {
    let mut terminate = listen_for(SignalKind::terminate())?;
    let mut interrupt = listen_for(SignalKind::interrupt())?;
    let wishes = watch::Sender::new(Wish::Run);
    let sender = wishes.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        sender.send_replace(Wish::Stop);
    });
    Ok(wishes)
}
