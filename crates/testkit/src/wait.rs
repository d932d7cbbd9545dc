//! Waits for conditions.

use std::time::{Duration, Instant};

use anyhow::Result;

/// Waits for a condition, for at most `seconds`.
pub async fn within(
    seconds: u64,
    what: &str,
    mut condition: impl AsyncFnMut() -> Result<bool>,
) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(seconds);
    loop {
        let outcome = condition().await;
        if matches!(outcome, Ok(true)) {
            return Ok(());
        }
        anyhow::ensure!(
            Instant::now() < deadline,
            "waited {seconds} s for {what}; last saw {outcome:?}"
        );
        tokio::time::sleep(Duration::from_millis(25)).await;
    }
}

/// Waits for a condition on which no deadline is promised.
pub async fn eventually(what: &str, condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    within(90, what, condition).await
}
