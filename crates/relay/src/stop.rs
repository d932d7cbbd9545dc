//! The request to stop, or to make way for a new config.

use tokio::sync::watch;

/// What the process wants of a running relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wish {
    /// Go on.
    Run,
    /// Settle what has been read and return, so that a relay with another config can go on.
    Reload,
    /// Stop publishing, save the answers and return.
    Stop,
}

#[derive(Clone)]
pub(crate) struct Stop(pub watch::Receiver<Wish>);

impl Stop {
    /// Resolves once this is wished for.
    pub(crate) async fn wished(mut self, wanted: Wish) {
        if self.0.wait_for(|wish| *wish == wanted).await.is_err() {
            std::future::pending().await
        }
    }

    /// Gives `work` up if a stop or a reload is wished for first.
    pub(crate) async fn or<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut wishes = self.0.clone();
        tokio::select! {
            biased;
            _ = wishes.wait_for(|wish| *wish != Wish::Run) => None,
            outcome = work => Some(outcome),
        }
    }
}
