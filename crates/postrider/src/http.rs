//! The read-only HTTP endpoints. Nothing served holds a payload or a secret.

use std::{collections::VecDeque, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::{Html, IntoResponse},
    routing::get,
};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use postrider_event::{Fault, Result};
use postrider_relay::State as RelayState;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

use crate::{output, telemetry::Telemetry};

/// Each connection takes a file, and the relay needs files to reach its servers.
const MAX_CONNECTIONS: usize = 64;
/// For a client to send its request and to take the response.
const CONNECTION_TIME: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 64 << 10;
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; \
    style-src 'self'; connect-src 'self'; img-src data:";
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Binds at once, and serves in the background.
pub(crate) async fn serve(address: SocketAddr, telemetry: Arc<Telemetry>) -> Result<()> {
    let unusable = |error| {
        let fix = "Choose another address with --listen, or `listen` under [http].";
        Fault::setup(format!("can't listen on {address}: {error}"), fix)
    };
    let listener = TcpListener::bind(address).await.map_err(unusable)?;
    // Port 0 has only now become a real one.
    let address = listener.local_addr().map_err(unusable)?;
    let routes = Router::new()
        .route("/", get(page))
        .route("/page.css", get(style))
        .route("/page.js", get(script))
        .route("/livez", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/status", get(status))
        .with_state(telemetry);
    tracing::info!("serving the status page and /metrics at http://{address}");
    tokio::spawn(accept(listener, routes));
    Ok(())
}

/// At the limit, a new client displaces the oldest one. Making it wait instead would let idle
/// connections fail a liveness probe.
async fn accept(listener: TcpListener, routes: Router) {
    let mut connections: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        connections.retain(|connection| !connection.is_finished());
        if connections.len() >= MAX_CONNECTIONS
            && let Some(oldest) = connections.pop_front()
        {
            oldest.abort();
            // Its socket is closed only once the task has ended.
            let _ = oldest.await;
        }
        connections.push_back(tokio::spawn(answer(socket, routes.clone())));
        // This lets a request that has arrived be answered before a burst of newer clients displaces it.
        tokio::task::yield_now().await;
    }
}

/// Answers one request. Without keep-alive, one deadline covers every way to be slow.
async fn answer(socket: TcpStream, routes: Router) {
    let exchange = hyper::server::conn::http1::Builder::new()
        .keep_alive(false)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(socket), TowerToHyperService::new(routes));
    // A client's failure is no fault of the relay's, and logging it would let clients fill the log.
    let _ = tokio::time::timeout(CONNECTION_TIME, exchange).await;
}

async fn page() -> impl IntoResponse {
    let headers = [(header::CONTENT_SECURITY_POLICY, PAGE_POLICY)];
    (headers, Html(include_str!("page/page.html")))
}

async fn style() -> impl IntoResponse {
    let headers = [(header::CONTENT_TYPE, "text/css; charset=utf-8")];
    (headers, include_str!("page/page.css"))
}

async fn script() -> impl IntoResponse {
    let headers = [(header::CONTENT_TYPE, "text/javascript; charset=utf-8")];
    (headers, include_str!("page/page.js"))
}

async fn readiness(State(telemetry): State<Arc<Telemetry>>) -> impl IntoResponse {
    let state = telemetry.state();
    let code = match state {
        RelayState::Streaming | RelayState::Standby => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (code, format!("{}\n", state.name()))
}

async fn metrics(State(telemetry): State<Arc<Telemetry>>) -> impl IntoResponse {
    let headers = [(header::CONTENT_TYPE, PROMETHEUS_TEXT)];
    (headers, telemetry.metrics())
}

async fn status(State(telemetry): State<Arc<Telemetry>>) -> impl IntoResponse {
    let headers = [(header::CONTENT_TYPE, "application/json")];
    (headers, output::to_json(&telemetry.status()))
}
