//! What a relay is told to do.

use std::sync::Arc;

use postrider_admin::SourceConfig;
use postrider_engine::{Limits, Routes};
use postrider_store::existing::ExistingRows;

/// All that a relay needs to know.
pub struct RelayConfig {
    /// The database, the tables and the routes.
    pub source: SourceConfig,
    /// Changes whenever the same event might become different messages.
    pub routing_hash: u64,
    /// The brokers.
    pub delivery: Arc<postrider_delivery::Brokers>,
    /// The bounds.
    pub limits: Limits,
    /// What a first run does with rows that already exist.
    pub existing_rows: Option<ExistingRows>,
    /// Makes a span for each message. Without one, trace context passes through untouched.
    pub tracer: Option<opentelemetry_sdk::trace::SdkTracer>,
}

impl RelayConfig {
    /// The routes, as they are grouped while nothing is known of the bindings.
    pub(crate) fn routes(&self) -> Routes {
        let router = &self.source.router;
        let configured = router.policies().cloned().collect();
        Routes::new(configured, router.unmatched().clone(), |_, _| true)
    }
}
