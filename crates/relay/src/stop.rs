//! The request to stop.

use tokio::sync::watch;

/// Turns true once, on a signal.
#[derive(Clone)]
pub(crate) struct Stop(pub watch::Receiver<bool>);

impl Stop {
    /// Resolves once a stop is requested.
    pub(crate) async fn requested(mut self) {
        let _ = self.0.wait_for(|is_requested| *is_requested).await;
    }

    /// Gives `work` up if a stop is requested first.
    pub(crate) async fn or<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.clone().requested() => None,
            outcome = work => Some(outcome),
        }
    }
}
