//! Deadlines for work that waits for Postgres.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Result};

/// Gives up on a server that has gone silent. `doing` completes "… while" in the fault's text.
pub async fn within<T>(
    limit: Duration,
    doing: &str,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    match tokio::time::timeout(limit, work).await {
        Ok(outcome) => outcome,
        Err(_) => {
            let seconds = limit.as_secs();
            let what = format!("Postgres gave no answer within {seconds} s while {doing}");
            Err(Fault::new(FaultKind::ConnectionLost, what))
        }
    }
}
