//! OpenTelemetry, configured by the standard `OTEL_*` variables. Spans are exported from a thread of
//! their own, through a bounded queue that drops them when it is full.

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{Protocol, SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{SdkTracer, SdkTracerProvider},
};

use crate::http_client::{self, TlsFiles};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// The HTTP client that the binary already has. It blocks, as the exporter's thread expects.
#[derive(Debug)]
struct Client(ureq::Agent);

#[async_trait::async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
    }
}

/// Dropping it exports what is left, for at most half a second.
pub(crate) struct Traces(SdkTracerProvider);

/// An `OTEL_` variable that is set and not empty.
fn variable(name: &str) -> Option<String> {
    let value = std::env::var(format!("OTEL_{name}")).ok();
    value.filter(|value| !value.is_empty())
}

fn is_set_to(name: &str, wanted: &str) -> bool {
    variable(name).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
}

/// A setting of the exporter. The one for traces wins over the general one.
fn setting(name: &str) -> Option<String> {
    variable(&format!("EXPORTER_OTLP_TRACES_{name}")).or(variable(&format!("EXPORTER_OTLP_{name}")))
}

/// Fails with the problem and its fix.
fn exporter() -> Result<SpanExporter, String> {
    if setting("PROTOCOL").is_some_and(|protocol| protocol != "http/protobuf") {
        let problem = "the only protocol is OTLP over HTTP. \
            Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf, and \
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT to a URL such as http://collector:4318/v1/traces";
        return Err(problem.into());
    }
    let timeout = setting("TIMEOUT").and_then(|text| text.parse().ok());
    let timeout = timeout.map_or(DEFAULT_TIMEOUT, Duration::from_millis);
    let files = TlsFiles {
        authorities: setting("CERTIFICATE"),
        certificate: setting("CLIENT_CERTIFICATE"),
        key: setting("CLIENT_KEY"),
    };
    let agent = http_client::agent(timeout, &files)?;
    let builder = SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary)
        .with_http_client(Client(agent));
    // The library's error may quote a URL with its password.
    let invalid = "the OTEL_EXPORTER_OTLP_* variables are not valid";
    builder.build().map_err(|_| invalid.into())
}

impl Traces {
    /// None unless the environment asks for traces. These variables are often set for a whole
    /// cluster, so one that does not suit the relay costs only its traces.
    pub(crate) fn start() -> Option<Self> {
        let is_asked_for = setting("ENDPOINT").is_some() || is_set_to("TRACES_EXPORTER", "otlp");
        let is_turned_off =
            is_set_to("SDK_DISABLED", "true") || is_set_to("TRACES_EXPORTER", "none");
        if !is_asked_for || is_turned_off {
            return None;
        }
        let exporter = exporter()
            .inspect_err(|problem| tracing::warn!("no traces are exported: {problem}"))
            .ok()?;
        let is_named = variable("SERVICE_NAME")
            .or(variable("RESOURCE_ATTRIBUTES").filter(|pairs| pairs.contains("service.name=")))
            .is_some();
        let resource = if is_named {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("postrider")
        };
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(exporter)
            .build();
        Some(Self(provider))
    }

    pub(crate) fn tracer(&self) -> SdkTracer {
        self.0.tracer("postrider")
    }
}

impl Drop for Traces {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(Duration::from_millis(500));
    }
}
