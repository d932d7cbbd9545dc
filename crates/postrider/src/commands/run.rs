//! `postrider run`.

use std::sync::Arc;

use postrider_event::{Fault, FaultKind, Result};
use postrider_relay::{Mode, StatusBoard};
use postrider_store::existing::ExistingRows;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use crate::{
    config::Config,
    http,
    output::{self, Format},
    progress,
    telemetry::{Telemetry, traces::Traces},
};

pub(super) async fn run(
    config: Config,
    mode: Mode,
    existing_rows: Option<ExistingRows>,
    format: Format,
) -> Result<()> {
    let once = mode == Mode::Once;
    let stop = stop_on_signal().map_err(|error| {
        Fault::new(
            FaultKind::Unknown,
            format!("can't listen for signals: {error}"),
        )
    })?;
    let traces = Traces::start();
    let relay = postrider_relay::RelayConfig {
        existing_rows,
        tracer: traces.as_ref().map(Traces::tracer),
        ..config.relay()?
    };
    config.require_broker()?;
    let board = StatusBoard::default();
    if !once || config.listen_is_explicit {
        let listen = config.listen;
        let postgres = relay.source.postgres.clone();
        let telemetry = Telemetry::start(Arc::new(config), postgres, board.clone());
        http::serve(listen, telemetry).await?;
    }

    let work = postrider_relay::run(&relay, mode, &board, stop.clone());
    progress::show_during(&board, Box::pin(work)).await?;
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
    if once && *stop.borrow() {
        return Err(Fault::new(
            FaultKind::Refused,
            "a signal stopped the drain before its end",
        )
        .with_fix("Run it again to go on."));
    }
    Ok(())
}

fn stop_on_signal() -> std::io::Result<watch::Receiver<bool>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (send, stop) = watch::channel(false);
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        send.send_replace(true);
    });
    Ok(stop)
}
