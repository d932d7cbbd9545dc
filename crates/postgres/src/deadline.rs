//! Deadlines for work that waits for Postgres.

use std::time::Duration;

use postrider_event::{Fault, FaultKind, Result};

/// Gives up on a server that has gone silent. `doing` completes "… while" in the fault's text.
pub fn within<T>(
    limit: Duration,
    doing: &str,
    work: impl Future<Output = Result<T>>,
) -> impl Future<Output = Result<T>> {
    // An async function holds its argument twice, so nested ones would double in size at each level.
    let work = Box::pin(work);
    async move {
        match tokio::time::timeout(limit, work).await {
            Ok(outcome) => outcome,
            Err(_) => {
                let seconds = limit.as_secs();
                let what = format!("Postgres gave no answer within {seconds} s while {doing}");
                Err(Fault::new(FaultKind::ConnectionLost, what))
            }
        }
    }
}
