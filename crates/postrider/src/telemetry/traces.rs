//! OpenTelemetry, configured by the standard `OTEL_*` variables. Spans are exported from a thread of
//! their own, through a bounded queue that drops them when it is full.

use std::time::Duration;

use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::{
    Resource,
    trace::{SdkTracer, SdkTracerProvider},
};
use postrider_event::{Fault, FaultKind, Result};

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

impl Traces {
    /// None unless the environment asks for traces.
    pub(crate) fn start() -> Result<Option<Self>> {
        let variable = |name: &str| {
            std::env::var(format!("OTEL_{name}"))
                .ok()
                .filter(|value| !value.is_empty())
        };
        let is = |name, wanted: &str| {
            variable(name).is_some_and(|value| value.eq_ignore_ascii_case(wanted))
        };
        let exporter = |setting| {
            variable(&format!("EXPORTER_OTLP_TRACES_{setting}"))
                .or(variable(&format!("EXPORTER_OTLP_{setting}")))
        };
        let is_asked_for = exporter("ENDPOINT").is_some() || is("TRACES_EXPORTER", "otlp");
        let is_turned_off = is("SDK_DISABLED", "true") || is("TRACES_EXPORTER", "none");
        if !is_asked_for || is_turned_off {
            return Ok(None);
        }
        if exporter("PROTOCOL").is_some_and(|protocol| protocol != "http/protobuf") {
            let fix = "Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, \
                and use the collector's HTTP port, usually 4318.";
            return Err(Fault::new(
                FaultKind::Config,
                "traces are exported only as OTLP over HTTP with protobuf",
            )
            .with_fix(fix));
        }
        let timeout = Duration::from_millis(
            exporter("TIMEOUT")
                .and_then(|text| text.parse().ok())
                .unwrap_or(10_000),
        );
        let exporter = SpanExporter::builder()
            .with_http()
            .with_http_client(Client(crate::http_client::agent(timeout)))
            .build();
        let exporter = exporter.map_err(|_| {
            Fault::new(
                FaultKind::Config,
                "the OTLP exporter's settings are not valid",
            )
            .with_fix("Correct the OTEL_EXPORTER_OTLP_* variables.")
        })?;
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
        Ok(Some(Self(provider)))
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
