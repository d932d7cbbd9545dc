//! Exponential back-off with jitter.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_millis(1500);

/// The growing pauses between attempts to reconnect.
pub struct Pauses(ExponentialBackoff);

impl Default for Pauses {
    fn default() -> Self {
        let builder = ExponentialBuilder::new()
            .with_min_delay(SHORTEST)
            .with_max_delay(LONGEST)
            .with_jitter()
            .without_max_times();
        Self(builder.build())
    }
}

impl Pauses {
    /// Waits out the next pause.
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or_default()).await;
    }
}
